"""`Job.map`: runs a branch for each item, a few at a time, and parks when all of those wait."""

import asyncio
import copy
import inspect
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MappingView, Set
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from itertools import islice
from typing import Any

from pydantic import BaseModel

from .._core import clock
from .._core.errors import JobError
from .._core.ids import branch_tag
from .._core.journal import (
    RETURNED,
    STOPPED,
    WAITING,
    AskEntry,
    Entry,
    MapEntry,
    RunOutcome,
    StepEntry,
    label_of,
    map_of,
    steps_among,
)
from .._core.record import Activity, Wait, WaitKind
from .._core.stored import Stored
from .._core.values import ReturnCodec
from . import failures, purposes, timeouts, variables
from .channel import AfterStop, StopReason
from .finally_blocks import Unwind
from .operations import Operations, running
from .replay import Replay, size_of
from .run_state import BranchState, in_branch
from .steps import check_name
from .variables import Captures

_SHOWN_ITEM_CHARS = 60


class BranchWait(Stored):
    """What a parked branch waits for, so that a wake-up need replay only those that are due."""

    wait: Wait
    signals_seen: int
    activity: Activity


class Branch:
    """One item of a map, with a journal and a `Job` of its own.

    `call` takes the branch's operations, and returns the map's function bound to its arguments.
    """

    def __init__(
        self,
        parent: Operations,
        key: str,
        call: "Callable[[Operations], partial[Any]]",
        codec: ReturnCodec,
        captures: Captures,
        item: Any,
    ) -> None:
        self._captures = captures
        self._item = item
        self.key = key
        self._parent = parent
        self._call = call
        self._codec = codec
        self._journal = parent.replay.journal
        self.entries = self._journal.branches.setdefault(key, {})
        noted = self.entries.get(WAITING)
        self.waiting = BranchWait.model_validate(noted.value) if noted else None
        #: `is_dirty` means that `waiting` is not stored yet. After `has_emitted` it must be stored
        #: at once, or the next check would be taken for a rerun, and its findings dropped.
        self.is_dirty = self.has_emitted = False
        self.task: asyncio.Task[RunOutcome] | None = None
        self.error: Exception | None = None
        self.tag = branch_tag(self._journal.round, key)
        self._operations: Operations | None = None
        #: Whether a sync function has returned without seeing a stop, so that its value is
        #: complete.
        self._is_whole = False

    @property
    def question(self) -> AskEntry | None:
        """The entry of the question that it is parked on, which may have its answer by now."""
        wait = self.waiting.wait if self.waiting and not self.task else None
        entry = self.entries.get(wait.entry) if wait and wait.question else None
        return entry if isinstance(entry, AskEntry) else None

    def note(self) -> Entry:
        """The entry that stores what the branch waits for."""
        assert self.waiting is not None
        self.is_dirty = self.has_emitted = False
        value = self.waiting.model_dump(mode="json", exclude_defaults=True)
        self.entries[WAITING] = StepEntry(
            name=WAITING, branch=self.key, state="done", began_at=0, value=value
        )
        return self.entries[WAITING]

    def start(self, after_stop: AfterStop | None = None) -> asyncio.Task[RunOutcome]:
        parent = self._parent
        journal = self._journal
        stored = self.waiting.activity if self.waiting else Activity()
        run_state = BranchState(parent.run_state, self.key, journal.secrets, stored)
        url = parent.callback_url and f"{parent.callback_url}-{self.tag}"
        replay = Replay(run_state, journal, after_stop)
        operations = Operations(replay, parent.attachments, url, parent=parent)
        self._operations = operations
        if parent.run_state.stop_reason and not after_stop:
            operations.stop(parent.run_state.stop_reason, must_wait=parent.run_state.runs_again)
        operations.parking.signals = parent.parking.last_signal(self.tag)
        parent.parking.branches[self.tag] = operations.parking
        self.task = parent.steps.start_task(self._run(operations, run_state))
        return self.task

    def stop(self, reason: StopReason, *, parent_runs_again: bool = False) -> None:
        operations = self._operations
        if self.task and operations and not operations.is_stopped:
            operations.stop(reason, must_wait=parent_runs_again)
            operations.interrupt()

    async def _run(self, operations: Operations, run_state: BranchState) -> RunOutcome:
        in_branch.set(run_state)
        running.set(operations)
        try:
            with self._parent.replay.variables.watching(self._captures.changeable) as watch:
                outcome = await operations.run(
                    partial(self._body, operations),
                    lambda value: RunOutcome(kind="done", result=value),
                )
            if outcome.kind == "done" and (self._is_whole or not run_state.knows_of_stop):
                with suppress(asyncio.CancelledError):  # The job has moved to another process.
                    await self._keep(outcome.result, watch.changed)
                    return self.failure_for_variable(watch.changed) if watch.changed else outcome
            if not run_state.runs_again and self.entries and self._journal.restartable:
                await self._note_stopped()
        finally:
            del self._parent.parking.branches[self.tag]
        if operations.is_stopped or outcome.kind == "done":
            return RunOutcome(kind="stopped")
        if watch.changed and (outcome.wait or self.error):
            self.error = None  # The body could catch the branch's own error and go on.
            return self.failure_for_variable(watch.changed)
        if outcome.wait:
            seen = outcome.signals_seen
            self.is_dirty = True
            self.has_emitted = run_state.has_emitted
            self.waiting = BranchWait(
                wait=outcome.wait, signals_seen=seen, activity=run_state.activity
            )
        return outcome

    def failure_for_variable(self, variable: str) -> RunOutcome:
        error = variables.advice(f"Branch {label_of(self.key)}", variable)
        return RunOutcome(kind="failed", error=error)

    async def _body(self, operations: Operations) -> Any:
        call = self._call(operations)
        try:
            if inspect.iscoroutinefunction(call):
                value = await call()
            else:
                value = await self._on_thread(call)
                self._is_whole = not (
                    inspect.isawaitable(value) or operations.run_state.knows_of_stop
                )
            return self._codec.store(await value if inspect.isawaitable(value) else value)
        except Exception as error:
            self.error = error
            raise

    async def _on_thread(self, call: Callable[[], Any]) -> Any:
        """Run a sync function to its end.

        A thread cannot be interrupted, so a stop waits for it.
        """
        future = asyncio.ensure_future(self._journal.threads.in_thread(call))
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        return future.result()

    async def _note_stopped(self) -> None:
        """Store that the branch has cleaned up, so that no replay does it again."""
        note = StepEntry(name=STOPPED, branch=self.key, state="done", began_at=0)
        self.entries[STOPPED] = note
        async with self._journal.saving:
            await self._journal.store([note])

    def _shown_item(self) -> str | None:
        if not isinstance(self._item, str | int):
            return None
        return str(self._journal.secrets.hide(str(self._item)))[:_SHOWN_ITEM_CHARS]

    async def _keep(self, value: Any, changed: str | None) -> None:
        """Store the branch's value. It replaces the branch's entries, unless one has an undo."""
        journal = self._journal
        entries = self.entries
        now = clock.now()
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


MAX_ITEMS = 10_000
#: The values of this many finished items are stored as one entry, since every wake-up reads them.
_BATCH = 100


class Map:
    """One call of `job.map`. `handle` makes the `Job` of a branch."""

    def __init__(
        self,
        parent: Operations,
        handle: Callable[[Operations], Any],
        name: str,
        function: Callable[..., Any],
        items: Iterable[Any],
        concurrency: int,
    ) -> None:
        check_name(name, "map", 'job.map("name", function, items)')
        if not callable(function):
            raise JobError(f"Map {name!r} takes a function of an item and a job.")
        if type(concurrency) is not int or concurrency < 1:
            raise JobError(f"concurrency must be a whole number of 1 or more, not {concurrency!r}.")
        self._parent = parent
        self._replay = parent.replay
        self._handle = handle
        self._name = name
        self._function = function
        self._concurrency = concurrency
        self._items = _listed(items)
        self._fingerprint = self._fingerprint_of_items()
        self._captures = parent.captures(function)
        self._codec = ReturnCodec(function, f"value of map {name!r}")
        #: The branches that have begun and not ended.
        self._open: list[Branch] = []
        #: How many signals had come at the last look for an answer.
        self._looked_at = -1
        self._error: Exception | None = None

    async def run(self) -> list[Any]:
        purpose = f"{purposes.of_function(self._function)}, items {self._fingerprint}"
        new = MapEntry(
            name=f"#map {self._name}",
            purpose=purpose,
            arguments={},
            began_at=clock.now(),
        )
        try:
            values: list[Any] = await self._parent.waits.map(
                new, self._work, self._values, self._undo
            )
        except (asyncio.CancelledError, Unwind):
            if self._replay.run_state.stop_reason or self._replay.outcome:
                await self._stop_branches()
            else:  # The body has given up on the map, as at a timeout, and does not wait for it.
                self._start_stopping_branches()
            raise
        except Exception as stored:
            await self._stop_branches()
            if self._error and (isinstance(self._error, JobError) or not self._replay.restartable):
                raise self._error from self._error.__cause__
            raise stored from self._error  # As a replay will give it.
        return values

    def _fingerprint_of_items(self) -> str:
        """A hash of the items.

        It is in the branches' ids, so a map from format 3 keeps its old one.
        """
        journal = self._replay.journal
        name = f"#map {self._name}"
        fingerprint = purposes.of_items(self._items, journal.secrets)
        stored = self._replay.entries.get(name)
        if stored:
            known = {(stored.purpose or "").rpartition(" ")[2]}
        else:  # A retry keeps the branches of a map that failed.
            keys = filter(None, journal.branches)
            known = {key.rpartition("@")[2] for key in keys if map_of(key) == name}
        if known and fingerprint not in known:
            earlier = purposes.of_items_in_format_3(self._items)
            return earlier if earlier in known else fingerprint
        return fingerprint

    def _key(self, index: int) -> str:
        return f"{self._name}[{index}]@{self._fingerprint}"

    def _entries(self, index: int) -> dict[str, Entry]:
        return self._replay.journal.branches.get(self._key(index), {})

    def _returned_by(self, index: int) -> StepEntry | None:
        entry = self._entries(index).get(RETURNED)
        return entry if isinstance(entry, StepEntry) else None

    def _batches(self) -> Iterator[tuple[range, StepEntry | None]]:
        """The indexes of each batch, with its entry if all its values are in one."""
        for first in range(0, len(self._items), _BATCH):
            entry = self._returned_by(first)
            indexes = range(first, min(first + _BATCH, len(self._items)))
            yield indexes, entry if entry and entry.batch else None

    def _unbatched(self) -> list[int]:
        return [index for indexes, entry in self._batches() if not entry for index in indexes]

    def _values(self, _: Any) -> list[Any]:
        values: list[Any] = []
        for indexes, entry in self._batches():
            values += entry.value if entry else [self._entries(n)[RETURNED].value for n in indexes]
        return list(map(self._codec.load, values))

    async def _store_batches(self) -> None:
        """Merge each full batch of values into one entry, unless a branch has an undo."""
        branches = self._replay.journal.branches
        for indexes, batch in self._batches():
            if batch or len(indexes) < _BATCH:
                continue
            if all(self._entries(index).keys() == {RETURNED} for index in indexes):
                ends = [self._entries(index)[RETURNED] for index in indexes]
                merged = ends[0].but(value=[each.value for each in ends], batch=_BATCH, item=None)
                dropped = [each.but(state="dropped", value=None) for each in ends[1:]]
                await self._store([merged, *dropped])
                branches[merged.branch][RETURNED] = merged
                for each in dropped:
                    del branches[each.branch]

    def _branch(self, index: int) -> Branch:
        def call(operations: Operations) -> "partial[Any]":
            item = (
                _copy_item(self._items[index]) if self._replay.restartable else self._items[index]
            )
            return partial(self._function, item, self._handle(operations))

        key = self._key(index)
        return Branch(self._parent, key, call, self._codec, self._captures, self._items[index])

    # Running

    async def _work(self, entry: Entry) -> dict[str, Any]:
        parking = self._parent.parking
        count = len(self._items)
        left = deque[int]()
        for index in self._unbatched():
            returned = self._returned_by(index)
            if not returned:
                left.append(index)
            elif returned.changed:
                self._replay.end(self._branch(index).failure_for_variable(returned.changed))
        parking.active_steps += 1  # This keeps the job from parking, except in `_pause`.
        try:
            await self._store_batches()
            while not (failure := self._collect()):
                while left and len(self._open) < self._concurrency:
                    self._open.append(self._branch(left.popleft()))
                finished = count - len(left) - len(self._open)
                self._parent.run_state.report(
                    finished, count, f"{finished:,} of {count:,} are done."
                )
                if not self._open:
                    return {"state": "done"}
                signals_seen = parking.signals
                await self._start_those_due()
                await self._pause(entry, signals_seen)
            return self._failed(*failure)
        finally:
            self._stop_all()
            parking.active_steps -= 1
            parking.wake()

    def _collect(self) -> tuple[Branch, RunOutcome] | None:
        """Take in the branches' runs that have ended. Returns the first that has failed."""
        for branch in [each for each in self._open if each.task and each.task.done()]:
            assert branch.task is not None
            outcome = branch.task.result()
            branch.task = None
            if outcome.kind == "done":
                self._open.remove(branch)
                self._replay.check_size()
            elif outcome.kind != "parked":
                return branch, outcome
        return None

    def _stop_all(self) -> None:
        run_state = self._parent.run_state
        for branch in self._open:
            branch.stop(
                run_state.stop_reason or "cancelled", parent_runs_again=run_state.runs_again
            )

    def _failed(self, branch: Branch, outcome: RunOutcome) -> dict[str, Any]:
        if outcome.kind == "stopped" or self._parent.run_state.stop_reason:
            raise asyncio.CancelledError
        self._parent.run_state.add_to_log(f"{label_of(branch.key)} failed.", is_placed=False)
        if branch.error is None or outcome.code_differs:
            self._replay.end(outcome)
        self._error = branch.error
        return {
            "state": "failed",
            "failure": failures.to_failure(branch.error, self._replay.secrets),
        }

    async def _start_those_due(self) -> None:
        await self._update_shown_question()
        for branch in self._open:
            if not branch.task and not _is_shown(branch) and self._is_due(branch):
                branch.start()

    def _is_due(self, branch: Branch) -> bool:
        waiting = branch.waiting
        if not waiting or (branch.question and branch.question.ended):
            return True
        last_signal = self._parent.parking.last_signal(branch.tag)
        is_heard = waiting.wait.kind in ("poll", "receive") and last_signal > waiting.signals_seen
        return is_heard or (waiting.wait.until or math.inf) <= clock.now() + 1e-3

    async def _pause(self, entry: Entry, signals_seen: int) -> None:
        parking = self._parent.parking
        parked = [each for each in self._open if not each.task]
        waits = [each.waiting.wait for each in parked if each.waiting]
        must_note = len(parked) == len(self._open) or any(each.has_emitted for each in parked)
        dirty = [each for each in parked if each.is_dirty]
        if must_note and dirty:
            await self._store([each.note() for each in dirty])
        wait = Wait(
            kind=_kind_of({each.kind for each in waits}),
            entry=entry.name,
            until=min(filter(None, (each.until for each in waits)), default=None),
            every=max(filter(None, (each.every for each in waits)), default=None),
            reason=next(filter(None, (each.reason for each in waits)), None),
        )
        parking.active_steps -= 1
        try:
            await parking.pause(wait, clock.now(), signals_seen, self._has_an_ended_run)
        finally:
            parking.active_steps += 1

    def _has_an_ended_run(self) -> bool:
        return any(each.task and each.task.done() for each in self._open)

    async def _store(self, entries: list[Entry]) -> dict[str, Any]:
        async def store() -> dict[str, Any] | None:
            async with self._replay.journal.saving:
                return await self._replay.journal.store(entries)

        answers = await asyncio.shield(store())
        if answers is None:
            raise asyncio.CancelledError
        return answers

    # Questions

    async def _update_shown_question(self) -> None:
        """Show one branch's question at a time, until it has its answer or its time is up."""
        signals = self._parent.parking.signals
        for branch in filter(_is_shown, self._open):
            if self._is_due(branch):
                await self._save_question(branch, shows=None)
            elif self._looked_at < signals:
                await self._save_question(branch)
        self._looked_at = signals
        for branch in () if any(map(_is_shown, self._open)) else self._open:
            question = branch.question
            if question and branch.waiting and not self._is_due(branch):
                wait = branch.waiting.wait
                until = question.until
                if question.lasts and until is None:
                    until = clock.now() + question.lasts
                    wait = wait.but(until=min(until, wait.until or math.inf))
                    branch.waiting = branch.waiting.but(wait=wait)
                await self._save_question(branch, shows=wait.question, until=until)
                if _is_shown(branch):
                    return

    async def _save_question(self, branch: Branch, **changes: Any) -> None:
        assert branch.question is not None
        entry = branch.question.but(**changes)
        for answer in (await self._store([entry, branch.note()])).values():
            entry = entry.but(state="done", value=answer, ended_at=clock.now(), shows=None)
        branch.entries[entry.name] = entry

    # Cleaning up

    async def _stop_branches(self) -> None:
        stopping = self._start_stopping_branches()
        if stopping:
            await asyncio.wait([stopping])

    def _start_stopping_branches(self) -> asyncio.Task[None] | None:
        """After a failure or a stop, have the branches clean up, unless the map will run again."""
        if self._parent.run_state.runs_again:
            return None
        with timeouts.outside_the_body():
            return self._parent.steps.start_task(self._clean_up())

    async def _clean_up(self) -> None:
        with self._parent.cleanup.protecting(f"#map {self._name}"):
            # A sync function has no steps, and a stopped body does not wait for its thread.
            has_failed = self._error is not None
            running = [
                each.task for each in self._open if each.task and (has_failed or each.entries)
            ]
            if running:
                await asyncio.wait(running)
            if self._replay.restartable and not self._replay.is_bare:
                await self._replay_to_clean_up()

    async def _replay_to_clean_up(self) -> None:
        after_stop = AfterStop(
            to="clean up", reason=self._parent.run_state.stop_reason or "cancelled"
        )
        await asyncio.gather(
            *(
                self._branch(index).start(after_stop)
                for index in range(len(self._items))
                if self._entries(index) and not self._entries(index).keys() & {RETURNED, STOPPED}
            )
        )

    # Undoing

    async def _undo(self) -> None:
        """Undo the branches, beginning with the one whose step ended last."""
        ends = {}
        for index in range(len(self._items)):
            steps = steps_among(self._entries(index).values())
            times = [step.ended_at or 0 for step in steps if step.needs_undo]
            if times:
                ends[index] = max(times)
        for index in sorted(ends, key=lambda each: (ends[each], each), reverse=True):
            branch = self._branch(index)
            try:
                await asyncio.wait([branch.start(self._replay.after_stop)])
            finally:
                branch.stop("shutdown")


def _is_shown(branch: Branch) -> bool:
    return bool(branch.question and branch.question.shows)


def _listed(items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str | bytes | Set) and not isinstance(items, MappingView):
        raise JobError(
            f"job.map takes a list of items, not a {type(items).__name__}. "
            "Their order must be the same on every replay, so sort a set."
        )
    listed = list(islice(items, MAX_ITEMS + 1))
    if len(listed) > MAX_ITEMS:
        raise JobError(
            f"job.map takes {MAX_ITEMS:,} items at most. Map over batches, or use job.start_over."
        )
    return listed


def _copy_item(item: Any) -> Any:
    """Copy an item's data, so that a replay does not see an earlier run's changes.

    A client is shared.
    """
    if type(item) is dict:
        return {key: _copy_item(value) for key, value in item.items()}
    if type(item) in (list, tuple, set):
        return type(item)(map(_copy_item, item))
    if isinstance(item, BaseModel) or (is_dataclass(item) and hasattr(item, "__dict__")):
        item = copy.copy(item)
        vars(item).update(_copy_item(vars(item)))
    return item


def _kind_of(kinds: Set[WaitKind]) -> WaitKind:
    """The job's kind of wait, given its branches'. An answer counts as a signal."""
    if "poll" in kinds:
        return "poll"
    if kinds & {"receive", "ask"}:
        return "receive"
    return "retry" if "retry" in kinds else "sleep"
