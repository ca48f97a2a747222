"""The real engine: a database, DBOS, and threads that watch for other processes' doings."""

import atexit
import enum
import logging
import math
import os
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

from .._model import clock, transitions
from .._model.errors import JobNotFound, StoreError
from .._model.function import JobFunction
from .._model.queries import Change
from .._model.record import OPEN, Record
from .._model.text import one_line
from .._model.timing import timing
from .._store import setup
from .._store.database import Database
from .._store.location import is_temporary, locate
from .._store.locks import Locks, locks_for
from .._store.processes import Processes
from .._store.store import Inputs, Store
from .._store.tables import FORMAT
from .._store.transaction import Transaction
from . import queues, telemetry
from .attempt import Attempt, Claim
from .body.channel import Brief, Channel, Executor
from .body.local import LocalExecutor
from .dispatcher import new_process_id, new_ticket
from .engine import Engine
from .isolation.parent import ProcessExecutor
from .loop import EngineLoop
from .registry import registry
from .routine import Routine
from .settings import settings
from .supervisor import Supervisor
from .watcher import Watcher

_STOP_SECONDS = 2

logger = logging.getLogger("adk_longrun")


class _Phase(enum.Enum):
    #: It reads and steers jobs, and runs none.
    OPEN = enum.auto()
    SERVING = enum.auto()
    DRAINING = enum.auto()
    STOPPING = enum.auto()


class DurableEngine(Engine):
    def __init__(self, *, worker: bool = False, max_jobs: int | None = None) -> None:
        self.opened_with = chosen = settings()
        database, process_id = Database(locate(chosen.database_url)), new_process_id()
        self._locks = locks_for(database, process_id)
        try:
            _set_up(database, self._locks)
            super().__init__(Store(database), process_id)
            self._watcher = Watcher(self)
        except BaseException:
            database.close()
            raise
        self.is_worker, self._max_jobs = worker, max_jobs
        self.is_temporary = is_temporary(database.name)
        self._runs_jobs = worker or not chosen.enqueue_only
        self._pid, self._began_at = os.getpid(), time.time()
        self._launching, self._beating = threading.Lock(), threading.Lock()
        self._phase = _Phase.OPEN
        self._beaten_at = -math.inf
        self._loop = EngineLoop()
        self._queues = queues.Queues(
            database, process_id, for_workers=worker or not self._runs_jobs
        )
        self._processes = Processes(database, self._locks, process_id)
        self._supervisor = Supervisor(self, self._queues, self._processes, self._locks)
        self._routines = [self._supervisor.start(), Routine("watcher", self._watcher.read)]
        self._lease_keeper = Routine("leases", self.sessions.renew_due)
        atexit.register(self._at_exit)

    def executor(self, function: JobFunction, brief: Brief, channel: Channel) -> Executor:
        if function.isolation:
            return ProcessExecutor(function, brief, channel)
        return LocalExecutor(function, brief, channel, self.places)

    def room(self, ticket: str | None = None) -> float:
        if self._phase is not _Phase.SERVING:
            return 0
        if self._max_jobs is None:
            return math.inf
        tickets = list(self.attempts)  # In order of arrival, so that the first ones get the room.
        return self._max_jobs - (tickets.index(ticket) if ticket in tickets else len(tickets))

    def serve(self) -> None:
        telemetry.count_open = partial(self.store.count.blocking, OPEN)
        with self._launching:
            if self._phase is not _Phase.OPEN or not self._runs_jobs:
                return
            self._beat()
            self._phase = _Phase.SERVING  # DBOS may hand over a job before `launch` returns.
            try:
                self._loop.call(
                    partial(self._queues.launch, self.run, self._supervisor.look_in_queue)
                )
            except BaseException:
                self._phase = _Phase.OPEN
                raise
            self._routines.append(Routine("heartbeat", self._keep_beating))
        self._supervisor.look_around()

    def prepare_for(self, function: JobFunction) -> bool:
        # A worker's queues are shared, so it cannot queue a job for itself alone.
        runs_it = self._runs_jobs and not (
            self.is_worker and function.is_local and function.concurrency
        )
        if runs_it:
            self._queues.register(function)
        return runs_it

    def enqueue(
        self,
        transaction: Transaction,
        record: Record,
        function: JobFunction,
        inputs: Inputs | None = None,
    ) -> Record:
        is_limited = function.concurrency and not record.final  # A clean-up needs no slot.
        if not (is_limited or self._runs_jobs):
            return transitions.leave_to_workers(record)
        ticket, now = new_ticket(record.id), clock.now()
        is_for_any = is_limited and self._queues.for_workers and not record.tied
        record = transitions.dispatch(record, ticket, None if is_for_any else self.process_id, now)
        if is_limited:
            return self._queue_in_turn(transaction, record, function)
        attempt, is_claimed = self._new_attempt(record.id, ticket), inputs and self.room() > 0

        def begin(is_committed: bool) -> None:
            if not is_committed:
                work = partial(self._run_if_committed, attempt, record)
            elif inputs and is_claimed:
                work = partial(self._run, attempt, Claim(transaction.saved[0], function, inputs))
            else:
                work = partial(self._run, attempt)
            self._loop.soon(lambda: self.in_background(work()))

        transaction.afterwards.append(begin)
        return transitions.claim(record, ticket, self.process_id, now) if is_claimed else record

    def take(self, job_id: str, function: JobFunction) -> None:
        if function.concurrency:
            super().take(job_id, function)
        else:
            attempt = self._new_attempt(job_id, new_ticket(job_id), is_new=True)
            self._loop.soon(lambda: self.in_background(self._run(attempt)))

    def take_on(self, transaction: Transaction, record: Record) -> Record:
        if record.held and self.is_addressee(record) and (function := registry.find(record)):
            return self._queue_in_turn(transaction, record, function)
        return super().take_on(transaction, record)

    def is_addressee(self, record: Record) -> bool:
        return record.worker == self.process_id or (self.is_worker and not record.worker)

    def _queue_in_turn(
        self, transaction: Transaction, record: Record, function: JobFunction
    ) -> Record:
        """DBOS keeps order only within one address, so a job is held until its elders begin."""
        ahead = transaction.ahead_of(record) if function.concurrency else []
        others = {holder for holder, stage in ahead if holder != record.worker or stage == "held"}
        if others == {None} and record.worker and not self._has_worker_for(function):
            others = set()
        if not others and record.ticket:
            self._queues.enqueue(transaction, record.ticket, function)
        return transitions.hold(record, bool(others))

    def _has_worker_for(self, function: JobFunction) -> bool:
        workers = (each for each in self.store.processes() if each.get("kind") == "worker")
        return any(function.key in each["functions"] for each in workers)

    async def _run_if_committed(self, attempt: Attempt, record: Record) -> None:
        """A commit that failed may have got through, if only the server's answer was lost."""

        def wait_for_its_locks() -> None:
            is_new = not record.version
            with suppress(JobNotFound), self.write(record.scope) as transaction:
                transaction.lock((is_new and record.retry_of) or record.id)

        await self.database.call(wait_for_its_locks, math.inf)
        await self._run(attempt)

    def notify(self, change: Change) -> None:
        self._supervisor.hear(change)
        super().notify(change)

    async def _run(self, attempt: Attempt, claim: Claim | None = None) -> None:
        try:
            await super()._run(attempt, claim)
        finally:
            if self._max_jobs:
                self._supervisor.hurry()

    # Being seen to be alive

    def keep_leases(self) -> None:
        self._lease_keeper.wake()

    def _keep_beating(self) -> float:
        with self._beating:
            had_lost_lock = self._locks.hold()
        if had_lost_lock or time.monotonic() - self._beaten_at >= timing.heartbeat_seconds:
            self._beat()
        return 0.25

    def _beat(self) -> None:
        description: dict[str, Any] = {
            "kind": "worker" if self.is_worker else "agent",
            "host": socket.gethostname(),
            "pid": self._pid,
            "began_at": self._began_at,
            "max_jobs": self._max_jobs,
            "functions": list(registry.runnable()),
        }
        with self._beating:
            self._locks.hold()
            self._processes.beat(description, leaving=self._phase is _Phase.STOPPING)
            self._beaten_at = time.monotonic()

    # Stopping

    def _at_exit(self) -> None:
        if self._pid == os.getpid():
            self._queues.silence()
            self._leave(0)

    def take_no_more(self) -> None:
        if self._phase is _Phase.SERVING:
            self._phase, self._queues.is_taking = _Phase.DRAINING, False

    def _leave(self, drain_seconds: float) -> None:
        """Take no more jobs, and stop the running ones so that it does not count as a crash."""
        self.take_no_more()
        telemetry.count_open = None
        if self._phase is _Phase.DRAINING:
            self._wait_for_attempts(drain_seconds)
            self._phase = _Phase.STOPPING
            try:
                self._beat()
            except StoreError as error:
                logger.warning("Could not announce an orderly stop: %s", error)
            for attempt in list(self.attempts.values()):
                attempt.stop("shutdown")
            self._wait_for_attempts(_STOP_SECONDS)
        for routine in (*self._routines, self._lease_keeper):
            routine.stop()

    def _wait_for_attempts(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self.attempts and time.monotonic() < until:
            time.sleep(0.01)

    def close(self, drain_seconds: float = 0) -> None:
        atexit.unregister(self._at_exit)
        self._leave(drain_seconds)
        self._queues.close()
        self._loop.close()
        for routine in (*self._routines, self._lease_keeper):
            routine.join()
        self._watcher.close()
        self._locks.release()
        self.store.database.close()


def _set_up(database: Database, locks: Locks) -> None:
    try:
        if not setup.has_database(database):
            queues.migrate(database)
        elif setup.inspect(database) == (FORMAT, queues.VERSION):
            return
        with locks.setting_up():
            found, queue_version = setup.inspect(database)
            if found is None:
                setup.create(database)
            elif found < FORMAT:
                setup.migrate(database, locks, found)
            if queue_version != queues.VERSION:
                queues.migrate(database)
                setup.note_queue_version(database, queues.VERSION)
    except StoreError:
        raise
    except Exception as error:
        cause = one_line(str(getattr(error, "orig", error)))
        raise StoreError(f"The job store {database.name} cannot be set up: {cause}") from None
