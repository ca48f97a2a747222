"""Saves each change to a job, and gets the jobs that can run to a process.

There is one way to write a job: lock it, apply a transition, and save it. There are two ways for a
job to reach a process: it starts here if nothing limits it, and otherwise it goes in a queue.
"""

import asyncio
import hashlib
import hmac
import logging
import math
import secrets
import threading
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from .._core import clock, transitions
from .._core.errors import JobNotFound, StoreError
from .._core.function import JobFunction
from .._core.limits import Limits
from .._core.offloading import offloaded
from .._core.queries import Change
from .._core.record import Activity, Place, Record, Scope
from .._execution.telemetry import Announcement, announce
from .._store import queue as queues
from .._store.queue import Queue
from .._store.rates import Rates
from .._store.store import Store
from .._store.transaction import Edit, Transaction, Transition
from .attempt import Attempt
from .host import Host
from .job_cache import job_caches
from .registry import registry
from .reporter import Reporter
from .shared_sessions import SharedSessions

#: The most jobs that one transaction takes from a queue.
_BATCH = 50

logger = logging.getLogger("adk_longrun")


class Dispatcher:
    """Writes jobs, runs their attempts, and tells this process of each change."""

    def __init__(self, host: Host, queue: Queue) -> None:
        self.host = host
        self.database = host.database
        self.store = Store(host.database)
        self.rates = Rates(host.database)
        self.sessions = SharedSessions(host.database, self.write)
        self.reporter = Reporter(self._store_reports, self.in_background)
        #: The attempts that run in this process, by ticket.
        self.attempts: dict[str, Attempt] = {}
        self._queue = queue
        #: A secret that every process on this store shares.
        self._signing_key = self.store.secret()
        self._attempts_by_job: dict[str, list[Attempt]] = {}
        self._attempts_lock = threading.Lock()
        #: The closures of open jobs. The registry holds them weakly, so this keeps them alive.
        self._closures: dict[str, JobFunction] = {}
        #: The limits of the queues that this process has used. A closure has no name to look them
        #: up by.
        self._local_limits: dict[str, Limits] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    def in_background(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    # Changing a job

    @contextmanager
    def write(self, scope: Scope | None = None) -> Iterator[Transaction]:
        """A transaction.

        When it commits, its changes are announced to this process and all others.
        """
        transaction = None
        is_committed = False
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
        """Lock a job in a transaction of its own."""
        with self.write() as transaction, self.editing_in(transaction, job_id) as edit:
            yield edit
        if not transaction.saved:
            self.publish(edit.record)

    @contextmanager
    def editing_in(self, transaction: Transaction, job_id: str) -> Iterator[Edit]:
        """Lock a job, and save it afterwards.

        A deadline or wake-up that is due is applied first.
        """
        before = transaction.lock(job_id)
        now = clock.now()
        edit = Edit(transaction, transitions.tick(before, now), now)
        yield edit
        self.save(edit, before)

    @offloaded
    def apply(self, job_id: str, transition: Transition) -> Record:
        with self.editing(job_id) as edit:
            edit.record = transition(edit.record, edit.now)
        return edit.record

    def apply_due_times(self, job_id: str) -> None:
        """Apply a deadline or a wake-up time that has passed."""
        with suppress(JobNotFound), self.editing(job_id):
            pass

    def save(self, edit: Edit, before: Record | None) -> None:
        """Save a job, with all that follows from its change. `before` is None for a new one."""
        transaction = edit.transaction
        if before and _should_end_inner_jobs(before, edit.record):
            self._end_inner_jobs(edit)
        self._leave_queues(edit)
        if edit.record.is_runnable and not edit.record.run.place:
            self._dispatch(edit)
        _delete_unused_data(edit, before)
        if edit.record is before:
            return
        edit.record = transaction.save(transitions.count_work(edit.record, edit.now))
        announced = Announcement(before, edit.record, edit.traceback)
        # `afterwards` runs last first, so the change is announced before any attempt begins.
        transaction.afterwards.append(lambda committed: announce(announced) if committed else None)

    def _end_inner_jobs(self, edit: Edit) -> None:
        """End the jobs of its inner agents in the same transaction, so that a crash leaves none."""
        transaction = edit.transaction
        record = edit.record
        for session in record.inner.inner_sessions:
            for job_id in transaction.job_ids(record.scope._replace(session=session)):
                with suppress(JobNotFound), self.editing_in(transaction, job_id) as inner:
                    inner.record = transitions.abandon(inner.record, inner.now)
        edit.record = transitions.set_inner_sessions(record, ())

    def delete(self, job_ids: Sequence[str]) -> None:
        with self.write() as transaction:
            for slot in transaction.delete(job_ids):
                self._free(transaction, slot)
        for notice in transaction.notices:
            if notice.topic == "deleted":
                self.forget(notice)

    # Getting a job to a process

    def _dispatch(self, edit: Edit) -> None:
        """Start a runnable job here if nothing limits it, and otherwise put it in its queue."""
        record = edit.record
        function = registry.find(record)
        if function and record.code.process_local:
            self._closures[record.id] = function
        can_run = bool(function and (self.host.is_taking_jobs or record.code.process_local))
        if function and can_run:
            is_limited = function.options.limits.names and not record.is_past_limits
            # A worker with --max-jobs takes jobs in order, so its own go through the queue too.
            if not is_limited and (record.code.process_local or self.host.max_jobs is None):
                self._claim(edit, function)
                return
            self._local_limits[queues.slots_of(record)] = function.options.limits
        place = queues.new_place(record, has_runner=can_run)
        edit.record = transitions.enqueue(record, place, edit.now)
        self._queue.put(edit.transaction, place, edit.record)
        edit.transaction.notices.append(Change("queue", queue=place.queue))

    def _leave_queues(self, edit: Edit) -> None:
        """Give back the place and the slot that the job no longer needs."""
        transaction = edit.transaction
        record = edit.record
        slot = record.run.slot
        if slot and not (record.claimed or (slot.is_held and not record.over)):
            self._free(transaction, slot)
            record = record.with_run(slot=None)
        elif slot and slot.queue != queues.slots_of(record):  # It has been reassigned.
            self._queue.move(transaction, slot, queues.slots_of(record))
            transaction.notices.append(Change("queue", queue=slot.queue))
            record = record.with_run(slot=slot.but(queue=queues.slots_of(record)))
        place = record.run.place
        if place and not (record.is_runnable and place.queue == queues.queue_of(record)):
            self._queue.remove(transaction, place, is_slot=False)
            record = record.with_run(place=None)
        edit.record = record

    def _free(self, transaction: Transaction, slot: Place) -> None:
        self._queue.remove(transaction, slot, is_slot=True)
        transaction.notices.append(Change("queue", queue=slot.queue))

    def limits_of(self, queue: str) -> Limits | None:
        """None if this process does not have the queue's function."""
        function = None if queues.is_local(queue) else registry.named(queues.function_of(queue))
        if not function:
            return self._local_limits.get(queue)
        return Limits() if queues.is_unlimited(queue) else function.options.limits

    def can_take_from(self, queue: str) -> bool:
        return self._room(queue) > 0 and self.limits_of(queue) is not None

    def take_from(self, queue: str) -> bool:
        """Begin as many of a queue's jobs as there is room for. Says whether to try again at once.

        Only one thread may call it, or two could count on the same room.
        """
        limits = self.limits_of(queue)
        room = self._room(queue)
        if limits is None or room <= 0:
            return False
        with self.write() as transaction:
            taken = self._queue.take(transaction, queue, limits, room)
            begun = [each for each in taken if self._begin(transaction, each, queue)]
        return len(begun) < len(taken) or len(taken) == _BATCH

    def _room(self, queue: str) -> int:
        if queues.is_local(queue):  # No other process could run these.
            return _BATCH
        if not self.host.is_taking_jobs:
            return 0
        if self.host.max_jobs is None:
            return _BATCH
        return min(self.host.max_jobs - len(self.attempts), _BATCH)

    def _begin(self, transaction: Transaction, place_id: str, queue: str) -> bool:
        """Claim the job of a place that has been taken, unless the job has left it meanwhile."""
        slot = Place(id=place_id, queue=queue)
        is_claimed = False
        job_id = queues.job_of(place_id)
        with suppress(JobNotFound), self.editing_in(transaction, job_id) as edit:
            record = edit.record
            place = record.run.place
            if place and place.id == place_id and record.is_runnable:
                edit.record = record.with_run(place=None)
                function = registry.find(record)
                if function:
                    if not queues.is_unlimited(queue):
                        held = slot.but(is_held=function.options.limits.hold_slot)
                        edit.record = edit.record.with_run(slot=held)
                    self._claim(edit, function)
                    is_claimed = True
                else:
                    edit.record = transitions.fail_for_lack_of_name(edit.record, edit.now)
        if queues.is_unlimited(queue) or not is_claimed:
            self._queue.remove(transaction, slot, is_slot=True)
        return is_claimed

    def _claim(self, edit: Edit, function: JobFunction) -> None:
        """Give the job a ticket, and run it here once the transaction has committed."""
        ticket = secrets.token_hex(12)
        claimed = edit.record = transitions.claim(
            edit.record, ticket, self.host.process_id, edit.now
        )
        transaction = edit.transaction
        attempt = Attempt(self, claimed.id, ticket, function)
        with self._attempts_lock:  # From now on, `publish` passes it every change to its job.
            self.attempts[ticket] = attempt
            self._attempts_by_job.setdefault(claimed.id, []).append(attempt)

        def begin(is_committed: bool) -> None:
            saved = next((each for each in transaction.saved if each.held_by(ticket)), claimed)
            self.host.soon(lambda: self.in_background(self._run(attempt, saved, is_committed)))

        transaction.afterwards.append(begin)

    async def _run(self, attempt: Attempt, record: Record, is_committed: bool) -> None:
        try:
            with suppress(JobNotFound):  # It was never stored, or was cancelled and deleted.
                newest = record
                if not is_committed:
                    newest = await self._read_after_failed_commit.persistently(record)
                    attempt.observe(newest)
                if newest.held_by(attempt.ticket):
                    await attempt.run(record)
        finally:
            with self._attempts_lock:
                del self.attempts[attempt.ticket]
                self._attempts_by_job[attempt.job_id].remove(attempt)
                if not self._attempts_by_job[attempt.job_id]:
                    del self._attempts_by_job[attempt.job_id]
            if self.host.max_jobs:
                self.host.on_change(Change("queue"))

    @offloaded
    def _read_after_failed_commit(self, record: Record) -> Record:
        """Read the job once its locks are free, since a failed commit may yet get through."""
        with self.write(record.scope) as transaction:
            if record.retry_of and not record.version:
                transaction.lock(record.retry_of)
            return transaction.lock(record.id)

    def attempts_of(self, job_id: str) -> list[Attempt]:
        """Usually none or one. An attempt that has lost its ticket may still be stopping."""
        return list(self._attempts_by_job.get(job_id, ()))

    def callback_token(self, job_id: str) -> str:
        """The secret in a job's callback URL.

        It is computed, not stored, since operators read the store.
        """
        proof = hmac.new(self._signing_key, f"callback {job_id}".encode(), hashlib.sha256)
        return f"{job_id}-{proof.hexdigest()[:40]}"

    # Announcing changes within this process

    async def _store_reports(self, reports: Sequence[tuple[Record, Activity]]) -> None:
        """Progress that is refused is dropped, so that it does not hold up that of other jobs."""
        try:
            await self.database.call(partial(self._report, reports), math.inf)
        except StoreError as error:
            logger.warning("Progress could not be stored: %s", error)

    def _report(self, reports: Sequence[tuple[Record, Activity]]) -> None:
        self.store.report(reports)
        for record, activity in reports:
            cache = job_caches.get(record.scope.key)
            if cache:
                cache.post(record.but(activity=activity))

    def publish(self, record: Record) -> None:
        """Pass a saved record to its session's job cache and to its attempts."""
        if record.final:
            self._closures.pop(record.id, None)
        cache = job_caches.get(record.scope.key)
        if cache:
            cache.post(record)
        for attempt in self.attempts_of(record.id):
            attempt.observe(record)

    def notify(self, change: Change) -> None:
        self.host.on_change(change)
        self.sessions.on_change(change)

    def forget(self, deleted: Change) -> None:
        cache = job_caches.get(deleted.scope_key)
        if cache:
            cache.drop(deleted.job_id)
        for attempt in self.attempts_of(deleted.job_id):
            attempt.stop("cancelled")


def new_process_id() -> str:
    return secrets.token_hex(7)


def _delete_unused_data(edit: Edit, before: Record | None) -> None:
    transaction = edit.transaction
    record = edit.record
    if before and record.final and not before.final and record.activity.has_steps:
        transaction.drop_bookings(record.id)
    if _has_unused_files(record):
        transaction.drop_files(record.id)
        record = transitions.forget_files(record)
    if _has_unused_values(record):
        transaction.drop_values(record.id)
        record = transitions.forget_values(record)
    if _has_unused_inputs(record):
        transaction.drop_blobs(record.id, "private")
        record = transitions.forget_private(record)
    edit.record = record


def _should_end_inner_jobs(before: Record, record: Record) -> bool:
    """True when the job ends, and again after its clean-up, which may have asked an agent."""
    return bool(record.inner.inner_sessions) and record.final and (record.over or not before.final)


def _has_unused_inputs(record: Record) -> bool:
    """Whether its private inputs can go. A failed job keeps them for a retry."""
    return record.inputs.has_private and record.over and not record.may_be_retried


def _has_unused_files(record: Record) -> bool:
    """Whether its files can go, because its session has been deleted."""
    has_files = any(file.is_stored for file in record.outcome.files.values())
    return has_files and record.delivery.abandoned and record.over


def _has_unused_values(record: Record) -> bool:
    """Whether its steps' values can go, since its session is deleted and no replay can come."""
    if not (record.delivery.abandoned and record.over and record.activity.has_steps):
        return False
    outcome = record.outcome
    may_replay = {outcome.undo, outcome.cleanup} & {"possible", "failed"}
    return not (may_replay or outcome.values_dropped or record.damaged)
