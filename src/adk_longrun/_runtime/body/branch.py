"""One branch of a `map`. It runs, parks and replays as a whole job does, with its own history."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..._model import clock
from ..._model.ids import branch_tag
from ..._model.journal import (
    RETURNED,
    STOPPED,
    WAITING,
    AskEntry,
    Entry,
    Outcome,
    StepEntry,
    label_of,
    steps_among,
)
from ..._model.record import Activity, Wait
from ..._model.stored import Stored
from ..._model.values import Returned
from . import variables
from .captures import Captures
from .channel import AfterStop, StopReason
from .journal import size_of
from .operations import Operations, running
from .replay import Replay
from .tally import BranchTally, in_branch

_SHOWN_ITEM_CHARS = 60


class Waiting(Stored):
    """What a parked branch waits for, so that a wake-up need replay only those that are due."""

    wait: Wait
    signals_seen: int
    activity: Activity


class Branch:
    """`call` takes the branch's operations, and gives the map's function with its arguments."""

    def __init__(
        self,
        parent: Operations,
        key: str,
        call: "Callable[[Operations], partial[Any]]",
        returned: Returned,
        captures: Captures,
        item: Any,
    ) -> None:
        self._captures = captures
        self._item = item
        self.key, self._parent, self._call, self._returned = key, parent, call, returned
        self._journal = parent.replay.journal
        self.entries = self._journal.branches.setdefault(key, {})
        noted = self.entries.get(WAITING)
        self.waiting = Waiting.model_validate(noted.value) if noted else None
        #: Whether `waiting` has changed since it was stored. If the branch has emitted, a later
        #: check must not be taken for a rerun of that one, so it cannot wait.
        self.is_dirty = self.has_emitted = False
        self.task: asyncio.Task[Outcome] | None = None
        self.error: Exception | None = None
        self.tag = branch_tag(self._journal.round, key)
        self._operations: Operations | None = None
        #: Whether a sync function has returned without hearing of a stop.
        self._is_whole = False

    @property
    def question(self) -> AskEntry | None:
        """The entry of the question that it is parked on, which may have its answer by now."""
        wait = self.waiting.wait if self.waiting and not self.task else None
        entry = self.entries.get(wait.entry) if wait and wait.question else None
        return entry if isinstance(entry, AskEntry) else None

    def note(self) -> Entry:
        assert self.waiting is not None
        self.is_dirty = self.has_emitted = False
        value = self.waiting.model_dump(mode="json", exclude_defaults=True)
        self.entries[WAITING] = StepEntry(
            name=WAITING, branch=self.key, state="done", began_at=0, value=value
        )
        return self.entries[WAITING]

    def start(self, after_stop: AfterStop | None = None) -> asyncio.Task[Outcome]:
        parent, journal = self._parent, self._journal
        stored = self.waiting.activity if self.waiting else Activity()
        tally = BranchTally(parent.tally, self.key, journal.secrets, stored)
        url = parent.callback_url and f"{parent.callback_url}-{self.tag}"
        replay = Replay(tally, journal, after_stop)
        operations = Operations(replay, parent.attachments, url, parent=parent)
        self._operations = operations
        if parent.tally.stop_reason and not after_stop:
            operations.stop(parent.tally.stop_reason, must_wait=parent.tally.runs_again)
        operations.parking.signals = parent.parking.last_signal(self.tag)
        parent.parking.branches[self.tag] = operations.parking
        self.task = parent.steps.at_work(self._run(operations, tally))
        return self.task

    def stop(self, reason: StopReason, *, parent_runs_again: bool = False) -> None:
        if self.task and (operations := self._operations) and not operations.is_stopped:
            operations.stop(reason, must_wait=parent_runs_again)
            operations.interrupt()

    async def _run(self, operations: Operations, tally: BranchTally) -> Outcome:
        in_branch.set(tally)
        running.set(operations)
        try:
            with self._parent.replay.variables.watching(self._captures.changeable) as watch:
                outcome = await operations.run(
                    partial(self._body, operations),
                    lambda value: Outcome(kind="done", result=value),
                )
            if outcome.kind == "done" and (self._is_whole or not tally.knows_of_stop):
                with suppress(asyncio.CancelledError):  # The job has moved to another process.
                    await self._keep(outcome.result, watch.changed)
                    return self.blame(watch.changed) if watch.changed else outcome
            if not tally.runs_again and self.entries and self._journal.restartable:
                await self._note_stopped()
        finally:
            del self._parent.parking.branches[self.tag]
        if operations.is_stopped or outcome.kind == "done":
            return Outcome(kind="stopped")
        if watch.changed and (outcome.wait or self.error):
            self.error = None  # The body could catch that, and go on.
            return self.blame(watch.changed)
        if outcome.wait:
            seen, self.is_dirty, self.has_emitted = outcome.signals_seen, True, tally.has_emitted
            self.waiting = Waiting(wait=outcome.wait, signals_seen=seen, activity=tally.activity)
        return outcome

    def blame(self, variable: str) -> Outcome:
        error = variables.advice(f"Branch {label_of(self.key)}", variable)
        return Outcome(kind="failed", error=error)

    async def _body(self, operations: Operations) -> Any:
        call = self._call(operations)
        try:
            if inspect.iscoroutinefunction(call):
                value = await call()
            else:
                value = await self._on_thread(call)
                self._is_whole = not (inspect.isawaitable(value) or operations.tally.knows_of_stop)
            return self._returned.store(await value if inspect.isawaitable(value) else value)
        except Exception as error:
            self.error = error
            raise

    async def _on_thread(self, call: Callable[[], Any]) -> Any:
        """A thread cannot be interrupted, so a stop waits for it as it does for a sync body."""
        future = asyncio.ensure_future(self._journal.places.in_thread(call))
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        return future.result()

    async def _note_stopped(self) -> None:
        """It has failed or been stopped, and has cleaned up. No replay is to do that again."""
        note = StepEntry(name=STOPPED, branch=self.key, state="done", began_at=0)
        self.entries[STOPPED] = note
        async with self._journal.saving:
            await self._journal.store([note])

    def _shown_item(self) -> str | None:
        if not isinstance(self._item, str | int):
            return None
        return str(self._journal.secrets.hide(str(self._item)))[:_SHOWN_ITEM_CHARS]

    async def _keep(self, value: Any, changed: str | None) -> None:
        """Its value takes the place of its history, unless that has a step to be undone."""
        journal, entries, now = self._journal, self.entries, clock.now()
        end = StepEntry(name=RETURNED, branch=self.key, state="done", began_at=now)
        end = end.but(value=value, changed=changed, item=self._shown_item())
        is_kept = any(each.undoable for each in steps_among(entries.values()))
        spent = [e for e in entries.values() if e.name == WAITING or not is_kept]
        async with journal.saving:
            dropped = [each.but(state="dropped", value=None) for each in spent]
            if await journal.store([*dropped, end]) is None:
                raise asyncio.CancelledError
        for each in spent:
            journal.bytes -= 0 if each.name == WAITING else size_of(each.value)
            del entries[each.name]
        entries[RETURNED] = end
        journal.bytes += size_of(value)
