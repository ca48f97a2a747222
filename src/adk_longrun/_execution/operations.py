"""The parts behind one `Job`, and one run of the code that holds it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any

from .._core.journal import RunOutcome
from .._core.redaction import Redactor
from . import failures, finally_blocks, timeouts, variables
from .attachments import Attachments
from .channel import StopReason
from .cleanup import Cleanup
from .notes import Notes
from .parking import Parking
from .replay import Journal, Replay
from .run_state import RunState
from .steps import Steps
from .threads import Threads
from .undo import Undo
from .variables import Captures, captures_of
from .waits import Waits


class Operations:
    """The steps, waits, undo and clean-up of one run of a body, or of one branch of a map.

    `next_round` makes the outcome of `job.start_over`. A branch has a `parent` instead.
    """

    def __init__(
        self,
        replay: Replay,
        attachments: Attachments,
        callback_url: str | None,
        next_round: Callable[[dict[str, Any]], RunOutcome] | None = None,
        parent: "Operations | None" = None,
    ) -> None:
        self.replay = replay
        self.run_state = replay.run_state
        self.callback_url = callback_url
        self.attachments = attachments
        self.parking = Parking(replay)
        self.undo = Undo(replay)
        self.cleanup = Cleanup(replay)
        parts = (replay, self.parking, self.undo, self.cleanup)
        self.steps = Steps(*parts)
        self.waits = Waits(*parts)
        self.notes = Notes(*parts)
        self._parent = parent
        self.next_round = next_round
        #: Why the run has been told to stop.
        self._stopped_by: StopReason | None = None

    @property
    def is_stopped(self) -> bool:
        return self._stopped_by is not None

    @staticmethod
    def bare() -> "Operations":
        secrets = Redactor()
        run_state = RunState((), lambda urgent: None, secrets)
        replay = Replay(run_state, Journal(secrets, Threads()))
        return Operations(
            replay, Attachments(run_state, None), "https://job.invalid/callbacks/test"
        )

    def captures(self, function: Callable[..., Any], args: Sequence[Any] = ()) -> Captures:
        """What a step's function takes from the body.

        Changes are watched only in a restartable job.
        """
        if self.replay.is_bare:
            return Captures()
        tasks = [each.replay.task for each in (self._parent, self) if each and each.replay.task]
        found = captures_of(function, args, tasks)
        return found if self.replay.restartable else Captures(values=found.values)

    async def run(
        self, begin: Callable[[], Awaitable[Any]], done: Callable[[Any], RunOutcome]
    ) -> RunOutcome:
        """Run async code to its end, with the steps that it leaves behind."""
        replay = self.replay
        replay.task = task = asyncio.create_task(self._awaited(begin, done))
        stopping = (
            asyncio.create_task(self.cleanup.raise_the_stop()) if replay.cleaning_up else None
        )
        await asyncio.wait([task])
        if stopping:
            stopping.cancel()
        outcome = RunOutcome(kind="stopped") if task.cancelled() else task.result()
        outcome = replay.outcome or replay.check_end(outcome)
        await self._end_other_tasks()
        if self.run_state.runs_again and self._stopped_by in ("cancelled", "deadline"):
            await replay.save_position()
        if not replay.after_stop:
            return outcome
        if self.is_stopped:
            return RunOutcome(kind="stopped")
        if replay.cleaning_up:
            if outcome.code_differs or (replay.outcome and replay.outcome.kind == "failed"):
                self.cleanup.note_problem(outcome.error)
            return RunOutcome(kind="cleaned up")
        try:
            return await self.undo.run(outcome.error)
        except asyncio.CancelledError:  # Another process has taken over.
            return RunOutcome(kind="stopped")

    async def _end_other_tasks(self) -> None:
        """Let running steps finish, cancel the other operations, and await their clean-up."""
        replay = self.replay
        replay.history.close()
        if self.run_state.stop_reason and (self.is_stopped or replay.cleaning_up):
            replay.close()  # A cancel does not reach the tasks of `as_completed` or `wait`.
        await self.steps.finish()
        replay.has_ended = True
        if replay.close() or (self.run_state.stop_reason and replay.is_ending):
            await self.cleanup.finish()
            await self.steps.finish()
        self.cleanup.close()

    async def _awaited(
        self, begin: Callable[[], Awaitable[Any]], done: Callable[[Any], RunOutcome]
    ) -> RunOutcome:
        try:
            if self.is_stopped:
                raise asyncio.CancelledError
            timeouts.current.set(self.replay.timeouts)
            variables.current.set(self.replay.variables)
            finally_blocks.inherited.set(None)
            result = await begin()
            self.run_state.knows_of_stop |= self.is_stopped  # It may have swallowed the cancel.
            return done(result)
        except BaseException as error:
            self.cleanup.note_error(error)
            return self.replay.outcome or failures.outcome_of(error, self.replay.secrets)

    def stop(self, reason: StopReason, *, must_wait: bool = False) -> None:
        """Tell the run to stop, from any thread.

        With `must_wait`, a later replay does its clean-up.

        The clean-up is also left to a replay if the body is still replaying, or is in the middle of
        a `finally`, whose remaining steps a cancel would skip.
        """
        replay = self.replay
        run_state = self.run_state
        if reason in ("shutdown", "parked"):
            runs_again = True
        else:
            is_mid_replay_or_cleanup = run_state.replaying or bool(run_state.cleanup_steps)
            runs_again = bool(replay.entries) and (must_wait or is_mid_replay_or_cleanup)
        self._stopped_by = reason
        run_state.stop(reason, runs_again=runs_again and replay.restartable and not replay.is_bare)

    def interrupt(self) -> None:
        """Cancel the body's task. Call it on the body's loop, after `stop`."""
        replay = self.replay
        task = self.replay.task
        replay.interrupted_by = self._stopped_by
        # A task group that is already ending would not pass the cancel on.
        if task and (not task.cancel() or self.run_state.runs_again):
            replay.close()
        self.undo.stop()


#: The operations of the branch that the calling code is part of.
running: ContextVar[Operations | None] = ContextVar("running", default=None)
