"""A body's clean-up: the steps in its `finally` blocks, which run once, at the job's real end.

A body that is running when it is stopped cleans up as it unwinds. Any other is replayed up to where
it had got, and the cancel is raised there.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from .._core.errors import JobError
from .._core.journal import Entry
from . import failures, finally_blocks, timeouts
from .channel import StopReason
from .history import settle
from .replay import Replay

#: How long the whole clean-up of a stopped body may take.
CLEANUP_SECONDS = 300

T = TypeVar("T")


class Cleanup:
    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._steps: set[asyncio.Task[Any]] = set()
        self._changed = asyncio.Event()
        self._limit: asyncio.TimerHandle | None = None
        self._is_late = False

    def stop_reason(self) -> StopReason | None:
        """`Job.stop_reason`. It is "parked" for code that will run again."""
        run_state = self._replay.run_state
        cause = None
        if run_state.stop_reason:
            run_state.notice_stop()
        if run_state.inside is None:
            cause = finally_blocks.cause()
        is_repeated = run_state.inside is None or run_state.stop_reason == "shutdown"
        if run_state.runs_again and is_repeated and (run_state.stop_reason or cause):
            return "parked"
        if cause == "error":  # A failing body reads this only to decide on its clean-up.
            run_state.note_cleanup()
        return run_state.stop_reason

    def refuse_wait(self, what: str) -> None:
        """Refuse a wait in the clean-up of a stopped job, which cannot park."""
        replay = self._replay
        has_stopped = replay.run_state.stop_reason or replay.outcome
        if has_stopped and replay.is_ending and finally_blocks.cause():
            self._begin()
            raise JobError(
                f"{what} cannot be used in the clean-up of a stopped job. Do the waiting in a step."
            )

    @contextmanager
    def protecting(self, name: str) -> Iterator[None]:
        """Inside this block, a stop does not cancel the clean-up step of this name."""
        self._replay.run_state.cleanup_steps.add(name)
        try:
            yield
        finally:
            self._replay.run_state.cleanup_steps.discard(name)
            self._changed.set()

    async def run_step(self, name: str, step: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run a step that begins when the run is already ending.

        A body that is unwinding often cancels its tasks again, and that must not end their
        clean-up. Only a timeout does, or the stop of the process.
        """
        replay = self._replay
        if self._is_late:
            raise asyncio.CancelledError
        self._begin()
        with self.protecting(name), timeouts.outside_the_body():
            task = asyncio.create_task(step())
            self._steps.add(task)
            while not task.done():
                expiries = replay.timeouts.expiries
                try:
                    await asyncio.wait([task])
                except asyncio.CancelledError:
                    if replay.run_state.runs_again or replay.timeouts.expiries > expiries:
                        task.cancel()
                        raise
            return task.result()

    async def finish(self) -> None:
        """Wait until no task of the body is cleaning up."""
        await settle()
        while self._replay.run_state.cleanup_steps:
            self._changed.clear()
            await self._changed.wait()
            await settle()

    def close(self) -> None:
        if self._limit:
            self._limit.cancel()

    def note_error(self, error: BaseException) -> None:
        """Take the exception that ended the body as a clean-up error, if the clean-up had begun."""
        if self._limit and isinstance(error, Exception):
            self.note_problem(failures.cause_of(error, self._replay.secrets))

    def note_problem(self, problem: str | None) -> None:
        journal = self._replay.journal
        journal.cleanup_error = journal.cleanup_error or problem

    def _begin(self) -> None:
        loop = asyncio.get_running_loop()
        self._limit = self._limit or loop.call_later(CLEANUP_SECONDS, self._give_up)

    def _give_up(self) -> None:
        self._is_late = True
        self.note_problem(f"It took over {CLEANUP_SECONDS} seconds, and was cut off.")
        for task in filter(None, [self._replay.task, *self._steps]):
            task.cancel()

    # The replay of a stopped job, which only cleans up

    async def reached(self, entry: Entry) -> None:
        """The replay has come to this entry.

        It waits here for the cancel, unless the body had got past it.
        """
        is_unread = entry.kind == "ask" and entry.left is None
        if entry.abandoned:
            return
        if not entry.ended or entry.stopped or (is_unread and not self._replay.journal.interrupted):
            await asyncio.get_running_loop().create_future()

    async def raise_the_stop(self) -> None:
        """Cancel the body once it has replayed its history, so that its `finally` blocks run."""
        replay = self._replay
        assert replay.after_stop is not None
        assert replay.task is not None
        await replay.history.catch_up()
        await self.finish()
        replay.run_state.stop(replay.after_stop.reason)
        replay.run_state.only_replays = replay.run_state.replaying = False
        replay.run_state.resume_log()
        self._begin()
        replay.task.cancel()
