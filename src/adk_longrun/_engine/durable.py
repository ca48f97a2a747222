"""The engine of a real process: a database, DBOS's queues, and the threads that watch them."""

import asyncio
import atexit
import contextvars
import enum
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .._core.clock import timing
from .._core.errors import StoreError
from .._core.function import JobFunction
from .._core.queries import Change
from .._core.record import OPEN
from .._core.text import one_line
from .._execution import telemetry
from .._execution.channel import Channel, Executor, RunInput
from .._execution.local import LocalExecutor
from .._execution.threads import SeparateThreads, Threads
from .._store import dbos_queue, setup, upgrades
from .._store.database import Database
from .._store.dbos_queue import DbosQueue
from .._store.liveness import Locks, Processes, locks_for
from .._store.location import locate
from .._store.tables import FORMAT
from .dispatcher import Dispatcher, new_process_id
from .engine import Engine
from .isolation.parent import ProcessExecutor
from .registry import registry
from .routine import Routine
from .settings import Settings, settings
from .supervisor import Supervisor
from .watcher import Watcher


class EngineLoop:
    """The thread and the event loop on which attempts run."""

    def __init__(self) -> None:
        # A loop keeps the context that it is made in. The caller's would keep an agent alive.
        self._loop = contextvars.Context().run(asyncio.new_event_loop)
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="longrun-engine", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())

    def soon(self, work: Callable[..., object], *args: Any) -> None:
        """Safe from any thread. `work` sees none of the caller's context variables."""
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(work, *args, context=contextvars.Context())

    def close(self) -> None:
        """Cancel what still runs."""
        self.soon(self._closing.set)
        self._thread.join(10)


_STOP_SECONDS = 2

logger = logging.getLogger("adk_longrun")


def durable_engine(*, worker: bool = False, max_jobs: int | None = None) -> Engine:
    host = ThreadedHost(worker, max_jobs)
    try:
        queue = DbosQueue(host.database, host.process_id)
        _set_up(host.database, host.locks, queue)
        engine = Engine(host, queue)
        host.watch(engine.dispatcher)
    except BaseException:
        host.database.close()
        raise
    return engine


class _Phase(enum.Enum):
    #: It reads and steers jobs, and runs none.
    OPEN = enum.auto()
    SERVING = enum.auto()
    DRAINING = enum.auto()
    STOPPING = enum.auto()


class ThreadedHost:
    """The `Host` of a real process. Its threads beat, renew leases, read the feed and supervise."""

    def __init__(self, is_worker: bool, max_jobs: int | None) -> None:
        chosen = settings()
        self.opened_with: Settings | None = chosen
        self.database = Database(locate(chosen.database_url))
        self.process_id = new_process_id()
        self.locks = locks_for(self.database, self.process_id)
        self.threads: Threads = SeparateThreads()
        self.stand_in_url: str | None = None
        self.runs_jobs = is_worker or not chosen.enqueue_only
        self.max_jobs = max_jobs
        self._is_worker = is_worker
        self._pid = os.getpid()
        self._began_at = time.time()
        self._phase = _Phase.OPEN
        self._launching = threading.Lock()
        self._beating = threading.Lock()
        self._beaten_at = -math.inf
        self._processes = Processes(self.database, self.locks, self.process_id)

    def watch(self, dispatcher: Dispatcher) -> None:
        """Start the threads."""
        self._dispatcher = dispatcher
        self._watcher = Watcher(dispatcher)
        self._supervisor = Supervisor(dispatcher, self._processes, self.locks)
        self._routines = [
            self._supervisor.start(),
            Routine("watcher", self._watcher.read),
        ]
        self._lease_keeper = Routine("leases", dispatcher.sessions.renew_due)
        self._loop = EngineLoop()
        atexit.register(self._at_exit)

    @property
    def is_taking_jobs(self) -> bool:
        return self._phase is _Phase.SERVING

    def soon(self, work: Callable[[], object]) -> None:
        self._loop.soon(work)

    def executor(self, function: JobFunction, run_input: RunInput, channel: Channel) -> Executor:
        if function.options.isolation:
            return ProcessExecutor(function, run_input, channel)
        return LocalExecutor(function, run_input, channel, self.threads)

    def on_change(self, change: Change) -> None:
        self._supervisor.on_change(change)

    def serve(self) -> None:
        telemetry.count_open = partial(self._dispatcher.store.count.blocking, OPEN)
        with self._launching:
            if self._phase is not _Phase.OPEN or not self.runs_jobs:
                return
            self._beat()
            self._phase = _Phase.SERVING
            self._routines.append(Routine("heartbeat", self._heartbeat))
        self._supervisor.run_all_checks()

    # Heartbeats and leases

    def keep_leases(self) -> None:
        self._lease_keeper.wake()

    def _heartbeat(self) -> float:
        with self._beating:
            had_lost_lock = self.locks.hold()
        if had_lost_lock or time.monotonic() - self._beaten_at >= timing.heartbeat_seconds:
            self._beat()
        return 0.25

    def _beat(self) -> None:
        description: dict[str, Any] = {
            "kind": "worker" if self._is_worker else "agent",
            "host": socket.gethostname(),
            "pid": self._pid,
            "began_at": self._began_at,
            "max_jobs": self.max_jobs,
            "functions": list(registry.runnable()),
        }
        with self._beating:
            self.locks.hold()
            self._processes.beat(description, leaving=self._phase is _Phase.STOPPING)
            self._beaten_at = time.monotonic()

    # Stopping

    def _at_exit(self) -> None:
        if self._pid == os.getpid():
            self._shut_down(0)

    def take_no_more(self) -> None:
        if self._phase is _Phase.SERVING:
            self._phase = _Phase.DRAINING

    def _shut_down(self, drain_seconds: float) -> None:
        """Take no more jobs, and stop the running ones so that it does not count as a crash."""
        telemetry.count_open = None
        self.take_no_more()
        if self._phase is _Phase.DRAINING:
            self._wait_for_attempts(drain_seconds)
            self._phase = _Phase.STOPPING
            try:
                self._beat()
            except StoreError as error:
                logger.warning("Could not announce an orderly stop: %s", error)
            for attempt in list(self._dispatcher.attempts.values()):
                attempt.stop("shutdown")
            self._wait_for_attempts(_STOP_SECONDS)
        for routine in (*self._routines, self._lease_keeper):
            routine.stop()

    def _wait_for_attempts(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._dispatcher.attempts and time.monotonic() < until:
            time.sleep(0.01)

    def close(self, drain_seconds: float) -> None:
        atexit.unregister(self._at_exit)
        self._shut_down(drain_seconds)
        self._loop.close()
        for routine in (*self._routines, self._lease_keeper):
            routine.join()
        self._watcher.close()
        self.database.close()
        self.locks.release()


def _set_up(database: Database, locks: Locks, queue: DbosQueue) -> None:
    try:
        if not setup.has_database(database):
            dbos_queue.migrate(database)
        elif setup.inspect(database) == (FORMAT, dbos_queue.VERSION):
            return
        with locks.setting_up():
            found, queue_version = setup.inspect(database)
            if found is None:
                setup.create(database)
            elif found < FORMAT:
                with database.read() as connection:  # A refusal must come before any change.
                    upgrades.refuse_if_in_use(database, connection, locks, found)
            if queue_version != dbos_queue.VERSION:
                dbos_queue.migrate(database)
            if found is not None and found < FORMAT:
                upgrades.upgrade(database, locks, queue, found)
            setup.note_queue_version(database, dbos_queue.VERSION)
    except StoreError:
        raise
    except Exception as error:
        cause = one_line(str(getattr(error, "orig", error)))
        raise StoreError(f"The job store {database.name} cannot be set up: {cause}") from None
