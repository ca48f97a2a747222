"""Undoes the steps of a job that was cancelled, or that passed its deadline.

An `undo` is a function in the body, so the body is replayed to find it. The undoing happens before
the body unwinds, while the clients that it has opened are still open.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any

from .._core.errors import JobError
from .._core.journal import Entry, RunOutcome, StepEntry, label_of, map_of, steps_among
from .._core.retrying import retry
from .._core.values import ReturnCodec
from . import failures
from .pacing import retry_pause
from .replay import Replay

_TRIES = 8
_TRY_SECONDS = 120


#: Undoes one step, or all the branches of one map, and stores how that went.
Undoing = Callable[[], Awaitable[None]]


class Undo:
    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._owed = {
            map_of(entry.branch) if entry.branch and not replay.run_state.branch else entry.name
            for entry in (self._steps() if replay.undoing else ())
            if entry.needs_undo
        }
        self._found: list[tuple[Entry, Undoing]] = []
        self._running: asyncio.Task[RunOutcome] | None = None

    def _steps(self) -> list[StepEntry]:
        """The steps to consider. For the body, those of its branches too."""
        replay = self._replay
        groups = [replay.entries] if replay.run_state.branch else replay.journal.branches.values()
        return steps_among(entry for group in groups for entry in group.values())

    @property
    def needs_body(self) -> bool:
        return bool(self._owed)

    def of_step(
        self, name: str, undo: Callable[[Any], Any] | None, codec: ReturnCodec
    ) -> Undoing | None:
        async def undoing() -> None:
            assert undo is not None
            error = await self._undo(self._replay.entries[name], undo, codec)
            if error:
                await self._replay.save(name, undo_error=error)
            else:
                await self._replay.save(name, state="undone")

        return undoing if undo else None

    async def reached(self, entry: Entry, undoing: Undoing | None = None) -> None:
        """The replay has come to an entry.

        Once every undo has been found, run them and end the run.
        """
        if entry.name in self._owed and undoing:
            self._found.append((entry, undoing))
        if len(self._found) < len(self._owed):
            if entry.ended or entry.abandoned:
                return
            await self._replay.history.catch_up()  # Steps that run side by side are found too.
        self._replay.end(await self.run())

    async def run(self, problem: str | None = None) -> RunOutcome:
        """Run the undos, newest first.

        `problem` is the error that ended the replay early, if any.
        """
        self._running = self._running or asyncio.create_task(self._run(problem))
        return await asyncio.shield(self._running)

    def stop(self) -> None:
        """Stop undoing. Another run will do what is left."""
        if self._running:
            self._running.cancel()

    async def _run(self, problem: str | None) -> RunOutcome:
        replay = self._replay
        assert replay.after_stop is not None
        replay.run_state.stop(replay.after_stop.reason)
        replay.history.close()
        replay.run_state.resume_log()
        for _, undoing in sorted(self._found, key=lambda each: _end_of(each[0]), reverse=True):
            await undoing()
        unreached = f"the replay did not reach it. {problem or ''}".strip()
        undone = []
        not_undone = []
        for entry in sorted(self._steps(), key=lambda each: (each.began_at, each.branch or "")):
            name = f"{label_of(entry.branch)} {entry.name}" if entry.branch else entry.name
            if entry.state == "undone":
                undone.append(name)
            elif entry.undo_error or entry.needs_undo:
                not_undone.append(f"{name}: {entry.undo_error or unreached}")
            elif entry.undoable and not entry.ended and entry.until is None:
                not_undone.append(f"{name}: it was cut off before it returned a value")
        return RunOutcome(kind="undone", undone=tuple(undone), not_undone=tuple(not_undone))

    async def _undo(
        self, entry: Entry, undo: Callable[[Any], Any], codec: ReturnCodec
    ) -> str | None:
        """Returns the error, if every try has failed."""

        async def try_once() -> None:
            async with asyncio.timeout(_TRY_SECONDS):
                await self._replay.call(entry.name, undo, codec.load(entry.value))

        try:
            await retry(try_once, _pause_after)
        except Exception as error:
            return failures.cause_of(error, self._replay.secrets)
        return None


def _pause_after(error: Exception, failed_tries: int) -> float | None:
    if failed_tries == _TRIES or isinstance(error, JobError):
        return None
    return retry_pause(failed_tries)


def _end_of(entry: Entry) -> tuple[float, int]:
    """The sort key for undoing. A map that never ended counts as the newest."""
    return entry.ended_at or entry.left_at or math.inf, entry.position
