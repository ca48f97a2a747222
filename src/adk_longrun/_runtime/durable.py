"""The real engine: a database, DBOS, and one thread that watches for other processes' doings."""

import asyncio
import atexit
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import sqlalchemy as sa

from .._model import clock
from .._model.errors import StoreError, StoreUnavailable
from .._model.record import Record
from .._model.text import one_line
from .._store import database
from .._store.liveness import locks_for
from .._store.store import OPEN, Transaction, jobs, processes
from . import queues
from .board import boards
from .core import Engine, runnable
from .function import registry

_WATCH_SECONDS = 0.05
_SWEEP_SECONDS = 0.25
_STOP_SECONDS = 2

logger = logging.getLogger("adk_longrun")
T = TypeVar("T")


class DurableEngine(Engine):
    def __init__(self, *, worker: bool = False) -> None:
        location = database.location()
        super().__init__(database.connect(location))
        self._runs_jobs = worker or not database.enqueue_only()
        self._locks = locks_for(self.store, self.process_id)
        try:
            self._set_up(location)
        except BaseException:
            self.store.database.dispose()
            raise
        self._queues = queues.Queues(
            self.store, self.process_id, for_workers=worker or not self._runs_jobs
        )
        self._pool = ThreadPoolExecutor(4, thread_name_prefix="longrun-store")
        self._sweeping = threading.Lock()
        self._listed = self._launched = self._leaving = False
        self._seen = self.store.version()
        self._sweep()
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="longrun-watcher", daemon=True)
        self._watcher.start()
        atexit.register(self._at_exit)

    def _set_up(self, location: sa.URL) -> None:
        try:
            try:
                self.store.verify()
            except StoreUnavailable as error:
                if f'database "{location.database}" does not exist' not in str(error):
                    raise
                queues.migrate(location)
            with self._locks.setting_up():
                if not self.store.exists():
                    self.store.create()
                queues.migrate(location)
        except StoreError:
            raise
        except Exception as error:
            cause = one_line(str(getattr(error, "orig", error)))
            raise StoreError(f"The job store {self.store.name} cannot be set up: {cause}") from None

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._pool, work)

    async def in_thread(self, body: Callable[[], T]) -> T:
        # A pool's threads are joined at exit, and a body may run for hours.
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(body())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, name="longrun-job", daemon=True).start()
        return await asyncio.wrap_future(future)

    def serve(self) -> None:
        if self._launched or not self._runs_jobs:
            return
        with self._sweeping:
            if not self._launched:
                self._stay_listed()
                self._queues.launch(runnable(), self.run)
                self._launched = True
        self._sweep()

    def start(self, new: Record) -> Record:
        if self._runs_jobs and new.state == "queued":
            self._queues.register(registry[new.function])
        return super().start(new)

    def enqueue(self, transaction: Transaction, record: Record, ticket: str) -> None:
        self._queues.enqueue(transaction.connection, record, ticket)

    def dispatched(self, record: Record) -> None:
        self._queues.wake(record.function)

    def forget(self, job_ids: list[str]) -> None:
        records = self.store.find(jobs.c.id.in_(job_ids))
        self._queues.delete([record.ticket for record in records if record.ticket])

    def _watch(self) -> None:
        swept_at, last_problem = -math.inf, None
        while not self._closed.wait(_WATCH_SECONDS):
            try:
                if time.monotonic() - swept_at >= _SWEEP_SECONDS:
                    swept_at = time.monotonic()
                    self._sweep()
                self._read_changes()
                last_problem = None
            except Exception as error:
                if type(error) is not last_problem and not self._closed.is_set():
                    logger.warning("Still trying: %s", one_line(str(error)))
                last_problem = type(error)

    def _read_changes(self) -> None:
        """One query, however many conversations wait."""
        for change in self.store.changes(self._seen):
            board, run = boards.get(change.scope), self.runs.get(change.id)
            if (board and not board.knows(change.id, change.version)) or (
                run and run.version < change.version
            ):
                record = self.store.get(change.id)
                if record:
                    self.publish(record)
            if change.state == "queued":
                self._queues.wake(change.function)
            self._seen = change.version

    def _sweep(self) -> None:
        with self._sweeping:
            if self._launched:
                self._stay_listed()
            self.expire()
            with self.store.connect() as connection:
                others = set(connection.scalars(sa.select(processes.c.id))) - {self.process_id}
            for process_id in others:
                if self._locks.is_dead(process_id):
                    self._bury(process_id)
            if self._launched and not self._leaving:
                self._adopt_orphans()

    def _stay_listed(self) -> None:
        """Hold our lock, and be on the list of those whose death others look out for."""
        if self._locks.hold() or not self._listed:
            self._listed = False
            with self.store.connect() as connection:
                connection.execute(processes.delete().where(processes.c.id == self.process_id))
                connection.execute(processes.insert().values(id=self.process_id))
                connection.commit()
            self._listed = True

    def _bury(self, process_id: str) -> None:
        """Release a dead process's jobs and slots. It is safe to repeat, or to die halfway."""
        tickets = self._queues.held_by(process_id)

        def orphan(record: Record) -> bool:
            was_its = record.worker == process_id or record.ticket in tickets
            return was_its and record.orphan(clock.now())

        named = jobs.c.id.in_([ticket.partition("-")[2] for ticket in tickets])
        for job_id in self.store.ids(OPEN, (jobs.c.worker == process_id) | named):
            self.update(job_id, orphan)
        self._queues.cancel(tickets)
        self.store.execute(processes.delete().where(processes.c.id == process_id))
        self._locks.forget(process_id)

    def _adopt_orphans(self) -> None:
        # `DBOS.recover_workflows` would queue a job for the address of the process that died.
        mine = jobs.c.function.in_([function.key for function in runnable()])
        for job_id in self.store.ids(jobs.c.state == "orphaned", mine):
            self._queues.register(registry[self.get(job_id).function])
            with self.store.write() as transaction:
                record = self.store.read(transaction.connection, job_id)
                if record is None or record.state != "orphaned":
                    continue
                record.enter("queued", clock.now())
                self.dispatch(transaction, record)
                transaction.save(record)
            self.publish(record)
            self.dispatched(record)

    def _at_exit(self) -> None:
        """Let bodies clean up. Their records stay as they are, for the next process to settle."""
        self._closed.set()
        self._queues.silence()
        self._stop_runs()

    def _stop_runs(self) -> None:
        runs, until = list(self.runs.values()), time.monotonic() + _STOP_SECONDS
        for run in runs:
            run.stop()
        for run in runs:
            run.over.wait(max(0, until - time.monotonic()))

    def close(self, drain_seconds: float = 0) -> None:
        atexit.unregister(self._at_exit)
        self._leaving = True
        self._queues.close(drain_seconds)
        self._closed.set()
        self._watcher.join()
        self._pool.shutdown()
        self._locks.release()
        self.store.database.dispose()
