"""Matches a running body's steps and waits with its journal, and stores the new entries."""

import asyncio
import inspect
import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from .._core import clock
from .._core.errors import JobError
from .._core.ids import digest
from .._core.journal import BRANCH_NOTES, Entry, ReceiveEntry, RunOutcome, by_branch, steps_among
from .._core.redaction import Redactor
from . import failures, purposes, timeouts
from .channel import AfterStop, Channel, RunInput, StopReason
from .finally_blocks import Unwind
from .history import History
from .run_state import RunState
from .threads import Threads
from .variables import Variables


class Journal:
    """The entries of a body and its branches.

    With no `run_input`, as for a bare `Job`, none is stored.
    """

    def __init__(
        self,
        secrets: Redactor,
        threads: Threads,
        run_input: RunInput | None = None,
        channel: Channel | None = None,
    ) -> None:
        self.secrets = secrets
        self.threads = threads
        self.is_bare = run_input is None
        self.restartable = run_input is None or run_input.restartable
        #: Whether the last run was cut off, and so may have got further than the journal shows.
        self.interrupted = bool(run_input and run_input.interrupted)
        self.round = run_input.round if run_input else 0
        entries = run_input.entries if run_input else []
        self.branches = by_branch(entries)
        #: Whether a cancel would have a step to undo.
        self.has_undo = any(each.undoable for each in steps_among(entries))
        #: The first thing that went wrong in the clean-up of the body or of a branch.
        self.cleanup_error: str | None = None
        self.bytes = size_of([each.value for each in entries])
        #: Held while a batch is put together and stored.
        self.saving = asyncio.Lock()
        self.channel = channel

    async def store(self, entries: list[Entry]) -> dict[str, Any] | None:
        """As `Channel.save`. The caller holds `saving`."""
        return await self.channel.save(entries) if self.channel else {}


def size_of(value: Any) -> int:
    return len(json.dumps(value))


MAX_ENTRIES = 10_000
MAX_JOURNAL_BYTES = 16 << 20

_ADVICE = (
    "It has run nothing new. If the code has changed, put back the code that began this job and "
    "retry it. Otherwise put whatever can differ between runs in a step."
)
_ARGUMENT_ADVICE = (
    "Its stored value may be wrong for that, so it has run nothing new. Fetch whatever changes "
    "inside the step, or in a step of its own. "
    "Any clean-up waits until the job is cancelled or retried. "
    "To go on regardless, retry with --force (force=True)."
)

E = TypeVar("E", bound=Entry)


class Replay:
    """One run of the body or of a branch. Every run is a replay: the first has an empty journal."""

    def __init__(
        self, run_state: RunState, journal: Journal, after_stop: AfterStop | None = None
    ) -> None:
        self.run_state = run_state
        self.journal = journal
        self.secrets = journal.secrets
        self.is_bare = journal.is_bare
        self.restartable = journal.restartable
        self.after_stop = after_stop
        self.undoing = bool(after_stop and after_stop.to == "undo")
        self.cleaning_up = bool(after_stop and after_stop.to == "clean up")
        #: Whether the body has returned or raised. Tasks that it has left behind may still run.
        self.has_ended = False
        self.entries = journal.branches.setdefault(run_state.branch, {})
        self.timeouts = timeouts.Timeouts()
        self.variables = Variables()
        self.history = History(self.entries.values(), self.timeouts, self._on_stuck_replay)
        if self.cleaning_up:
            self.history.forget_deadlines()
        #: The stop that has cancelled the body's task.
        self.interrupted_by: StopReason | None = None
        #: The task of the async body.
        self.task: asyncio.Task[Any] | None = None
        #: Set once the run has an outcome, whatever the body goes on to return.
        self.outcome: RunOutcome | None = None
        #: The tasks that are waiting for a thread, which no cancel can stop.
        self.on_threads: set[asyncio.Task[Any] | None] = set()
        last = max((each.position for each in self.entries.values()), default=0)
        self._positions = itertools.count(last + 1)
        self._not_replayed = self.entries.keys() - BRANCH_NOTES
        self._unsaved: set[str] = set()
        self._in_operations: set[asyncio.Task[Any] | None] = set()
        #: The operations that a stop has cut off.
        self._stopped: set[str] = set()
        run_state.replaying = bool(self._not_replayed)
        run_state.only_replays = bool(after_stop)
        run_state.runs_again = self.undoing

    @property
    def is_ending(self) -> bool:
        """Whether the job is ending for good, so that the body may clean up and do nothing else."""
        is_over = self.run_state.stop_reason or self.outcome or self.has_ended or self.cleaning_up
        return bool(is_over) and not self.run_state.runs_again

    def check_allowed(self, what: str, *, replays: bool) -> None:
        """Raise if a step or a wait cannot work here.

        With `replays`, the job must be restartable.
        """
        if self.run_state.inside is not None:
            raise JobError(
                f"{what} cannot be used inside a step or a check. Call it in the body, or in a "
                "map's function on the job that it is given."
            )
        if self.is_bare:
            return
        try:
            is_async = self.task is not None and self.task.get_loop() is asyncio.get_running_loop()
        except RuntimeError:
            is_async = False
        if not is_async:
            raise JobError(f"{what} needs an async body. Write the job with `async def`.")
        if replays and not self.restartable:
            raise JobError(f"{what} replays the body from its top, so it needs restartable=True.")

    @contextmanager
    def operation(self, new: E) -> Iterator[E]:
        """Enter a step or a wait. Yields its entry: the stored one, or `new`."""
        entry = self._enter(new)
        task = asyncio.current_task()
        was_cancelled = False
        self._in_operations.add(task)
        try:
            with timeouts.outside_the_body():
                yield entry
        except asyncio.CancelledError:
            was_cancelled = not (self.run_state.stop_reason or self.outcome)
            if not (
                was_cancelled
                or self.run_state.replaying
                or entry.name in self.run_state.cleanup_steps
            ):
                self._stopped.add(entry.name)
            raise
        finally:
            self._in_operations.discard(task)
            self.history.leave(entry.name, abandoned=was_cancelled)
            if was_cancelled:
                self._left(entry.name, abandoned=True)

    def question_id(self, id: str) -> str:
        """Add the round and the branch to the id, so that no answer reaches another question."""
        place = [self.journal.round, self.run_state.branch]
        return f"{id}-{digest(place)[:8]}" if any(place) else id

    def _enter(self, new: E) -> E:
        if self.outcome or (self.interrupted_by and self.run_state.runs_again):
            self._unwind()
        stored = self.entries.get(new.name)
        if stored and not _is_the_same(stored, new):
            self.fail_for_other_code(f"comes to {new.title}, where it had come to {stored.title}")
        if not stored:
            self.add(new)
        elif new.arguments != stored.arguments and not self.after_stop:
            self._compare_arguments(stored, new)
        self.history.enter(new.name)
        if not stored or stored.entered is None:
            number = self.history.next_number(new.name)
            expired = self.timeouts.take_expired()
            self.update(new.name, entered=number, expired=(expired, ()))
        return self.entry(new.name, type(new))

    def entry(self, name: str, kind: type[E]) -> E:
        """The newest copy of an entry that the body has come to."""
        entry = self.entries[name]
        assert isinstance(entry, kind)
        return entry

    def _compare_arguments(self, stored: Entry, new: Entry) -> None:
        """Fail the job if an argument's value has changed.

        An added or a removed argument is allowed.
        """
        if stored.kind == "step" and stored.state != "done":
            self.update(new.name, arguments=new.arguments, purpose=new.purpose)
            return
        before = stored.arguments or {}
        now = new.arguments or {}
        for words in before:
            if now.get(words, before[words]) != before[words]:
                error = f"On its replay the job gives {new.title} another value for its {words}."
                error = f"{error} {_ARGUMENT_ADVICE}"
                self.end(RunOutcome(kind="failed", error=error, code_differs=True))
        if not before and not stored.ended:
            self.update(new.name, arguments=new.arguments, purpose=new.purpose)

    def add(self, new: Entry) -> None:
        if len(self.entries) >= MAX_ENTRIES:
            self.fail(
                f"The job has had {MAX_ENTRIES:,} steps and waits, which is the limit. "
                "A long loop calls job.start_over()."
            )
        self.entries[new.name] = new.but(
            position=next(self._positions), branch=self.run_state.branch
        )

    def has_room_for_notes(self, more_bytes: int) -> bool:
        has_room = self.journal.bytes + more_bytes <= MAX_JOURNAL_BYTES // 2
        return has_room and len(self.entries) <= MAX_ENTRIES // 2

    def recall(self, name: str) -> Entry | None:
        """Look up an entry that is found by name and has no place in the history."""
        if name in self._not_replayed:
            self._mark_replayed(name)
        return self.entries.get(name)

    def _left(self, name: str, *, abandoned: bool) -> None:
        entry = self.entries[name]
        if entry.left is None:
            self.update(
                name,
                left=self.history.next_number(name),
                left_at=clock.now(),
                abandoned=abandoned,
                expired=(entry.expired[0], self.timeouts.take_expired()),
            )
        self._mark_replayed(name)

    def _mark_replayed(self, name: str) -> None:
        self._not_replayed.discard(name)
        if not self._not_replayed and not self.after_stop:
            self.run_state.replaying = False

    async def begin(self, entry: Entry) -> None:
        """Wait until an operation that has not ended may do real work."""
        await self.history.catch_up()
        if self.run_state.stop_reason:
            raise asyncio.CancelledError
        self.run_state.operation_began()
        if entry.name in self._not_replayed and (entry.kind != "step" or entry.until is not None):
            self.run_state.resume_log()

    async def hand_over(self, name: str, load: Callable[[Any], Any], *, live: bool) -> Any:
        """Return an ended operation's value, or raise its error, in the history's order."""
        entry = self.entries[name]
        await self.history.turn(entry)
        self.run_state.operation_ended(live=live)
        self._left(name, abandoned=False)
        if entry.failure:
            raise failures.to_exception(entry.failure)
        return load(entry.value)

    def update(self, name: str, **changes: Any) -> Entry:
        """Change an entry. It is stored with the next `save`."""
        if changes.get("state") in ("done", "failed"):
            self.journal.bytes += size_of(changes.get("value"))
            self.check_size()
            changes["ended_at"] = clock.now()
        self.entries[name] = self.entries[name].but(**changes)
        self._unsaved.add(name)
        return self.entries[name]

    def check_size(self) -> None:
        if self.journal.bytes > MAX_JOURNAL_BYTES:
            self.fail(f"The job's steps hold over {MAX_JOURNAL_BYTES:,} bytes, the limit.")

    @property
    def has_unsaved(self) -> bool:
        self._note_timers()
        return bool(self._unsaved)

    def _note_timers(self) -> None:
        name = self.history.newest
        timers = self.timeouts.lasting()
        if name and self.history.is_caught_up and self.entries[name].timers != timers:
            self.update(name, timers=timers)

    async def save(self, name: str | None = None, **changes: Any) -> None:
        """Store the changes to this entry, with all others that are unsaved."""
        if name:
            self.update(name, **changes)
        await asyncio.shield(self._save(name))

    async def save_position(self) -> None:
        """Store where the body was when it was stopped, so that a replay goes no further."""
        for name in self._stopped:
            self.update(name, stopped=True)
        with suppress(asyncio.CancelledError):  # The job has moved to another process.
            await self.save()

    async def _save(self, name: str | None) -> None:
        async with self.journal.saving:
            self._note_timers()
            # While the history is being replayed, new entries may come from changed code, so they
            # wait. A clean-up step is saved alone, since after a stop the store refuses unfinished
            # entries.
            is_alone = self.is_ending and name in self.run_state.cleanup_steps
            with_others = self.history.is_caught_up and not is_alone
            names = set(self._unsaved if with_others else filter(None, [name]))
            if not names:
                return
            self._unsaved -= names
            signalled = await self.journal.store([self.entries[each] for each in sorted(names)])
            if signalled is None:  # The job has been stopped, or has moved to another process.
                self._unsaved |= names
                raise asyncio.CancelledError
            for each, data in signalled.items():
                if not self.entries[each].ended:
                    self.update(each, state="done", value=data)
                    if self.entries[each].kind == "ask":  # The store has it, with who answered.
                        self._unsaved.discard(each)

    async def call(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        """Call a user's function, sync or async, as part of the operation of this name."""
        with self.run_state.entering(name):
            if inspect.iscoroutinefunction(function):
                return await function(*args)
            task = asyncio.current_task()
            self.on_threads.add(task)
            try:
                value = await self.journal.threads.in_thread(partial(function, *args))
            finally:
                self.on_threads.discard(task)
            may_go_on = self.undoing or name in self.run_state.cleanup_steps
            if inspect.iscoroutine(value) and self.run_state.stop_reason and not may_go_on:
                value.close()
                raise asyncio.CancelledError
            return await value if inspect.isawaitable(value) else value

    def check_end(self, outcome: RunOutcome) -> RunOutcome:
        """Fail a body that has ended without replaying all of its history."""
        expected = self.history.expected()
        if not expected:
            return outcome
        if outcome.kind in ("done", "started over"):
            return _other_code(f"ends without {expected.title}, which it had come to")
        return outcome.but(code_differs=True)

    def close(self) -> bool:
        """Cancel the operations that the body has left behind. False if there are none."""
        self.history.close()
        for task in filter(None, self._in_operations):
            task.cancel()
        return bool(self._in_operations)

    def _on_stuck_replay(self, expected: Entry) -> None:
        what = f"does not come to {expected.title} as it did before"
        new = [self.entries[name] for name in self._unsaved if name not in self._not_replayed]
        if new:
            what += f", and comes to {min(new, key=lambda each: each.position).title}"
        with suppress(Unwind, asyncio.CancelledError):
            self.fail_for_other_code(what)

    def fail_for_other_code(self, what: str) -> NoReturn:
        self.end(_other_code(what))

    def fail(self, message: str) -> NoReturn:
        """Fail the job in a way that the body cannot catch and ignore."""
        if self.is_bare:
            raise JobError(message)
        self.end(RunOutcome(kind="failed", error=message))

    def end(self, outcome: RunOutcome) -> NoReturn:
        """End the run with this outcome, by unwinding the body."""
        if not self.outcome and (outcome.kind == "parked" or outcome.code_differs):
            self.run_state.stop("parked", runs_again=True)  # A retry goes on once the code is back.
        is_first = not self.outcome
        self.outcome = self.outcome or outcome
        if is_first and self.task and self.task is not asyncio.current_task():
            self.task.cancel()
        self._unwind()

    def _unwind(self) -> NoReturn:
        """Raise `Unwind` in the body's task.

        Other tasks get a cancel, which asyncio does not log.
        """
        is_body = self.task is None or self.task is asyncio.current_task()
        raise Unwind if is_body else asyncio.CancelledError


def _is_the_same(stored: Entry, new: Entry) -> bool:
    """Whether a replay has come to the same operation. `Waits` deals with a reworded question."""
    if isinstance(stored, ReceiveEntry) and isinstance(new, ReceiveEntry):
        return stored.topic == new.topic
    return stored.kind == new.kind and (new.kind == "ask" or purposes.is_the_same(stored, new))


def _other_code(what: str) -> RunOutcome:
    error = f"On its replay the job {what}. {_ADVICE}"
    return RunOutcome(kind="failed", error=error, code_differs=True)
