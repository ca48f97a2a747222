"""The machinery of every engine: changing a record, enqueueing it, and running its attempts."""

import asyncio
import hashlib
import hmac
import logging
import math
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from .._model import clock, transitions
from .._model.errors import JobNotFound, StoreError
from .._model.function import JobFunction
from .._model.offloading import offloaded
from .._model.queries import Change
from .._model.record import Activity, Record, Scope
from .._store.rows import notice_of
from .._store.store import Inputs, Store
from .._store.transaction import Transaction
from .announcements import Announcement, announce
from .attempt import Attempt, Claim
from .body.channel import Brief, Channel, Executor
from .edit import Edit, Transition
from .job_cache import job_caches
from .registry import registry
from .reporter import Reporter
from .sessions import Sessions

logger = logging.getLogger("adk_longrun")


class Dispatcher(ABC):
    is_worker = False
    #: Serves for callback URLs when no public URL is set.
    stand_in_url: str | None = None

    def __init__(self, store: Store, process_id: str) -> None:
        self.store, self.process_id = store, process_id
        self.database = store.database
        #: A secret that every process on this store shares.
        self.signing_key = store.secret()
        #: By ticket.
        self.attempts: dict[str, Attempt] = {}
        self._by_job: dict[str, list[Attempt]] = {}
        self._listing = threading.Lock()
        #: The local functions of jobs that have yet to begin, which must not be freed.
        self._kept: dict[str, JobFunction] = {}
        self.reporter = Reporter(self._store_reports, self.in_background)
        self.sessions = Sessions(store.database, self.write)
        self._tasks: set[asyncio.Task[Any]] = set()

    # What a kind of engine supplies

    @abstractmethod
    def executor(self, function: JobFunction, brief: Brief, channel: Channel) -> Executor:
        """What runs one body."""

    @abstractmethod
    def room(self, ticket: str | None = None) -> float:
        """How many more jobs this process would run now, leaving this ticket's out of the count."""

    @abstractmethod
    def enqueue(
        self,
        transaction: Transaction,
        record: Record,
        function: JobFunction,
        inputs: Inputs | None = None,
    ) -> Record:
        """Give the job a ticket, and arrange for an attempt on it if the transaction commits.

        With a new job's `inputs` at hand, the ticket may be claimed at once.
        """

    @abstractmethod
    def keep_leases(self) -> None:
        """Call `sessions.renew_due` for as long as it asks to be called."""

    def is_addressee(self, record: Record) -> bool:
        """Whether this process may take the job's ticket."""
        return True

    def in_background(self, work: Coroutine[Any, Any, Any]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    # Changing a job

    @contextmanager
    def write(self, scope: Scope | None = None) -> Iterator[Transaction]:
        """A transaction. Once it commits, this process and every other hears of what it did."""
        transaction, is_committed = None, False
        try:
            with self.store.write(scope) as transaction:
                yield transaction
            is_committed = True
            for record in transaction.saved:
                self.publish(record)
            for notice in transaction.notices:
                self.notify(notice)
        finally:
            for work in reversed(transaction.afterwards) if transaction else ():
                work(is_committed)

    @contextmanager
    def editing(self, job_id: str) -> Iterator[Edit]:
        """Lock a job. A deadline or a wake-up time that has passed is applied first."""
        with self.write() as transaction:
            before, now = transaction.lock(job_id), clock.now()
            yield (edit := Edit(transaction, transitions.tick(before, now), now))
            self._save(edit, before)
        if edit.record is before:
            self.publish(before)

    def _save(self, edit: Edit, before: Record) -> None:
        transaction, record = edit.transaction, edit.record
        if _ends_inner_jobs(before, record):
            self._end_inner_jobs(edit)
            record = transitions.set_inner_sessions(record, ())
        record = self._tidy(transaction, self.take_on(transaction, record))
        edit.record = before if record is before else transaction.save(record)
        if edit.record is not before:
            announce_on_commit(transaction, Announcement(before, edit.record, edit.traceback))

    def _end_inner_jobs(self, edit: Edit) -> None:
        """They end in the job's own transaction, so that no crash leaves one running."""
        transaction = edit.transaction
        for session in edit.record.inner_sessions:
            for job_id in transaction.job_ids(edit.record.scope._replace(session=session)):
                with suppress(JobNotFound):
                    inner = transaction.lock(job_id)
                    ended = transitions.abandon(inner, edit.now)
                    self._save(Edit(transaction, ended, edit.now), inner)

    @offloaded
    def apply(self, job_id: str, transition: Transition, known: Record | None = None) -> Record:
        """Given a copy that is likely to be current, it first tries to do without the lock."""
        if known and (saved := self._swap(known, transition)):
            return saved
        with self.editing(job_id) as edit:
            edit.record = transition(edit.record, edit.now)
        return edit.record

    def _swap(self, before: Record, transition: Transition) -> Record | None:
        """One statement in place of a transaction, where only the record changes."""
        now = clock.now()
        record = transition(transitions.tick(before, now), now)
        if record is before or record.needs_process or _is_untidy(record):
            return None
        if (
            _ends_inner_jobs(before, record)
            or _has_unused_files(record)
            or _has_unused_values(record)
        ):
            return None
        if saved := self.store.swap(before, record):
            self.publish(saved)
            self.notify(notice_of(saved))
            announce(Announcement(before, saved))
        return saved

    def look_at(self, job_id: str) -> None:
        """Let time take its effect on a job, and enqueue it if it is ready and ours to run."""
        with suppress(JobNotFound), self.editing(job_id):
            pass

    def take(self, job_id: str, function: JobFunction) -> None:
        """Begin a job that is ready, unless another process gets there first."""
        self.look_at(job_id)

    def function_for(self, record: Record) -> JobFunction | None:
        """The function with which this process may take a job on."""
        return None if record.for_workers and not self.is_worker else registry.find(record)

    def keep_alive(self, record: Record, function: JobFunction) -> None:
        if record.tied:
            self._kept[record.id] = function

    def take_on(self, transaction: Transaction, record: Record) -> Record:
        if record.needs_process and self.room() > 0 and (function := self.function_for(record)):
            return self.enqueue(transaction, record, function)
        return record

    def _tidy(self, transaction: Transaction, record: Record) -> Record:
        if _has_unused_files(record):
            transaction.drop_files(record.id)
            record = transitions.forget_files(record)
        if _has_unused_values(record):
            transaction.drop_values(record.id)
            record = transitions.forget_values(record)
        if _is_untidy(record):
            transaction.drop_blobs(record.id, "private")
            return transitions.forget_private(record)
        return record

    async def _store_reports(self, reports: Sequence[tuple[Record, Activity]]) -> None:
        """Progress that is refused is dropped, so that it does not hold up that of other jobs."""
        try:
            await self.database.call(partial(self.report, reports), math.inf)
        except StoreError as error:
            logger.warning("Progress could not be stored: %s", error)

    def report(self, reports: Sequence[tuple[Record, Activity]]) -> None:
        for notice in self.store.report(reports):
            self.notify(notice)
        for record, activity in reports:
            if cache := job_caches.get(record.scope.key):
                cache.post(record.but(activity=activity))

    # Telling those in this process who care

    def publish(self, record: Record) -> None:
        if record.final:
            self._kept.pop(record.id, None)
        if cache := job_caches.get(record.scope.key):
            cache.post(record)
        for attempt in self.attempts_of(record.id):
            attempt.observe(record)

    def notify(self, change: Change) -> None:
        self.sessions.hear(change)

    # Running a job

    def attempts_of(self, job_id: str) -> list[Attempt]:
        """Usually none or one. An attempt that has lost its ticket may still be stopping."""
        return list(self._by_job.get(job_id, ()))

    async def run(self, job_id: str, ticket: str) -> None:
        """Claim a ticket that a queue has handed over, and run its job."""
        if ticket not in self.attempts:
            await self._run(self._new_attempt(job_id, ticket))

    def _new_attempt(self, job_id: str, ticket: str, *, is_new: bool = False) -> Attempt:
        """From now on it hears of every change to its job. Safe from any thread."""
        with self._listing:
            attempt = self.attempts[ticket] = Attempt(self, job_id, ticket, is_new)
            self._by_job.setdefault(job_id, []).append(attempt)
        return attempt

    async def _run(self, attempt: Attempt, claim: Claim | None = None) -> None:
        try:
            await attempt.run(claim)
        finally:
            with self._listing:
                del self.attempts[attempt.ticket]
                self._by_job[attempt.job_id].remove(attempt)
                if not self._by_job[attempt.job_id]:
                    del self._by_job[attempt.job_id]

    @offloaded
    def claim(self, job_id: str, ticket: str, is_new: bool) -> Claim | None:
        """With `is_new`, the job is ready and has no ticket yet. One write then does both."""
        known, inputs = self.store.get_with_inputs(job_id)
        function = self.function_for(known)
        # An edit could enqueue the job, fail, and lead here again.
        if known.ticket != ticket and not (is_new and function and known.needs_process):
            return None

        def transition(record: Record, now: float) -> Record:
            if function and (record.tied or self.room(ticket) > 0):
                if is_new and record.needs_process:
                    record = transitions.dispatch(record, ticket, self.process_id, now)
                return transitions.claim(record, ticket, self.process_id, now)
            return transitions.hand_back(record, ticket)

        record = self.apply.blocking(job_id, transition, known)
        is_ours = record.held_by(ticket) and record.worker == self.process_id
        if is_ours and record.round != known.round:  # Another process has run a round meanwhile.
            inputs = self.store.get_with_inputs(job_id)[1]
        return Claim(record, function, inputs) if function and is_ours else None

    def callback_token(self, job_id: str) -> str:
        """It is computed, so that the store, which operators read, does not hold it."""
        proof = hmac.new(self.signing_key, f"callback {job_id}".encode(), hashlib.sha256)
        return f"{job_id}-{proof.hexdigest()[:40]}"


def announce_on_commit(transaction: Transaction, announced: Announcement) -> None:
    """It comes before the start of a job that the same transaction has enqueued."""
    transaction.afterwards.append(lambda committed: announce(announced) if committed else None)


def _is_untidy(record: Record) -> bool:
    """Whether it has private inputs that are of no more use. A failed job's serve a retry."""
    return record.has_private and record.over and not record.may_be_retried


def _has_unused_files(record: Record) -> bool:
    """Once its session is gone, nobody can be given them."""
    has_files = any(file.is_stored for file in record.files.values())
    return has_files and record.abandoned and record.over


def _has_unused_values(record: Record) -> bool:
    """Whether nothing can replay an abandoned job. Its values may hold an inner agent's files."""
    if not (record.abandoned and record.over and record.activity.has_steps):
        return False
    may_replay = {record.undo, record.cleanup} & {"possible", "failed"}
    return not (may_replay or record.values_dropped or record.damaged)


def _ends_inner_jobs(before: Record, record: Record) -> bool:
    """Its clean-up may ask an agent again, so this happens when it ends and when it is over."""
    return bool(record.inner_sessions) and record.final and (record.over or not before.final)


def new_process_id() -> str:
    return secrets.token_hex(7)


_ticketing, _last_ticket_at = threading.Lock(), 0


def new_ticket(job_id: str) -> str:
    # The time comes first because DBOS breaks ties in a queue's order by id. It always rises,
    # although the clock of Windows may stand still for 16 ms.
    global _last_ticket_at
    with _ticketing:
        _last_ticket_at = max(time.time_ns(), _last_ticket_at + 1)
        return f"{_last_ticket_at:020d}-{job_id}"
