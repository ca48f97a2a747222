"""The parts behind one `Job`, and one run of the code that holds it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from ..._model.journal import Outcome
from . import failures, timeouts
from .attachments import Attachments
from .journal import Journal
from .notes import Notes
from .parking import Parking
from .places import Places
from .replay import Replay
from .secrets import Secrets
from .steps import Steps
from .tally import Tally
from .undo import Undo
from .waits import Waits


class Operations:
    """`next_round` makes the outcome of `job.start_over` from its arguments."""

    def __init__(
        self,
        replay: Replay,
        attachments: Attachments,
        callback_url: str | None,
        next_round: Callable[[dict[str, Any]], Outcome] | None = None,
        turn_to_ask: asyncio.Lock | None = None,
    ) -> None:
        self.replay, self.tally, self.callback_url = replay, replay.tally, callback_url
        self.attachments, self.parking, self.undo = attachments, Parking(replay), Undo(replay)
        self.steps = Steps(replay, self.parking, self.undo)
        self.waits = Waits(replay, self.parking, self.undo)
        self.notes = Notes(replay, self.parking, self.undo, turn_to_ask or asyncio.Lock())
        self.next_round = next_round
        #: Whether the run has been told to stop.
        self.is_stopped = False

    @staticmethod
    def bare() -> "Operations":
        secrets = Secrets()
        tally = Tally((), lambda urgent: None, secrets)
        replay = Replay(tally, Journal(secrets, Places()))
        return Operations(replay, Attachments(tally, None), "https://job.invalid/callbacks/test")

    async def run(
        self, begin: Callable[[], Awaitable[Any]], done: Callable[[Any], Outcome]
    ) -> Outcome:
        """Run async code to its end, with the steps that it leaves behind."""
        replay = self.replay
        replay.task = task = asyncio.create_task(self._awaited(begin, done))
        await asyncio.wait([task])
        outcome = Outcome(kind="stopped") if task.cancelled() else task.result()
        outcome = replay.outcome or replay.check_end(outcome)
        replay.history.close()
        if self.is_stopped:  # Its cancel does not reach the tasks of `as_completed` or `wait`.
            replay.close()
        await self.steps.finish()
        replay.close()
        if replay.undoing and not self.is_stopped:
            with suppress(asyncio.CancelledError):  # Another process has taken over.
                return await self.undo.run(outcome.error)
        return Outcome(kind="stopped") if replay.undoing else outcome

    async def _awaited(
        self, begin: Callable[[], Awaitable[Any]], done: Callable[[Any], Outcome]
    ) -> Outcome:
        try:
            if self.is_stopped:
                raise asyncio.CancelledError
            timeouts.current.set(self.replay.timeouts)
            result = await begin()
            self.tally.knows_of_stop |= self.is_stopped  # It may have swallowed the cancel.
            return done(result)
        except BaseException as error:
            return self.replay.outcome or failures.outcome_of(error, self.replay.secrets)

    def interrupt(self) -> None:
        """Call it on the body's loop, once the run `is_stopped`."""
        if (task := self.replay.task) and not task.cancel():
            self.replay.close()
        self.undo.stop()
