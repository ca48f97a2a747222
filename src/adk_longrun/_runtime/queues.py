"""The queues of the functions that have a `concurrency`, on DBOS. No other module imports it.

DBOS hands a workflow only to a process of the workflow's application version, so the version
serves as an address. An agent process has one of its own, and so runs only what it queued for
itself. Workers share one, and listen only to the queues of the functions that they have. Neither is
a hash of the code, so an edit or an upgrade strands nothing.
"""

import asyncio
import logging
import os
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, WorkflowSerializationFormat
from dbos import error as dbos_error

from .._model.errors import StoreError
from .._model.function import JobFunction
from .._store.database import Database
from .._store.transaction import Transaction
from .registry import registry

VERSION = version("dbos")

_APP = "adk-longrun"
_SCHEMA = "longrun_dbos"
_WORKFLOW = "adk_longrun.job"
_WORKERS = "workers"
# The supervisor wakes a queue that has work, so DBOS's own polling is only the last net.
_POLL_SECONDS = 600
# DBOS's listener has nothing of ours to read, but closing waits until it wakes.
_LISTENER_SECONDS = 0.05
_SHARED = (
    "DBOS allows one configuration per process. "
    "Set LONGRUN_ENQUEUE_ONLY=true here and run the jobs with `adk-longrun worker`."
)


def migrate(database: Database) -> None:
    """Create or upgrade DBOS's tables, and on PostgreSQL the database itself."""
    DBOS.migrate(database.url.render_as_string(hide_password=False), schema=_SCHEMA)


def job_of(ticket: str) -> str:
    return ticket.partition("-")[2]


def _queue_of(function: JobFunction) -> str:
    """Local functions of one name may have different limits."""
    return f"job:{function.key}" + f"/{function.concurrency}" * function.is_local


class Queues:
    launched: "Queues | None" = None

    def __init__(self, database: Database, process_id: str, *, for_workers: bool) -> None:
        self._database, self._process_id, self.for_workers = database, process_id, for_workers
        #: Cleared when the process begins to stop, so that it leaves queued jobs to others.
        self.is_taking = True
        self._pid = os.getpid()
        self._address = _WORKERS if for_workers else process_id
        self._registered: dict[str, int | None] = {}
        #: The queues that this process takes each function's jobs from.
        self._of_function: dict[str, set[str]] = defaultdict(set)
        self._finished: deque[tuple[float, str]] = deque()
        # Our own connections, whose transactions the server ends if this process freezes.
        self._connections = database.new_engine()
        self._client = DBOSClient(
            system_database_engine=self._connections,
            dbos_system_schema=_SCHEMA,
            serializer=DBOSPortableJSONSerializer(),
            application_name=_APP,
            retry_connection_errors=False,
            lazy=True,
        )

    def serves(self, stored_name: str) -> bool:
        return stored_name in self._of_function

    def register(self, function: JobFunction) -> None:
        """A worker also listens for a function with no limit, which may have had one before."""
        queue, concurrency = _queue_of(function), function.concurrency
        is_needed = concurrency or (self.for_workers and not function.is_local)
        if is_needed and self._registered.get(queue, 0) != concurrency:
            with self._database.translating_errors():
                self._client.register_queue(
                    queue, global_concurrency=concurrency, polling_interval_sec=_POLL_SECONDS
                )
            self._registered[queue] = concurrency
            self._of_function[function.key] |= {queue}

    def launch(
        self, run: Callable[[str, str], Awaitable[None]], on_free_slot: Callable[[str], None]
    ) -> None:
        """Start running jobs. DBOS adopts the caller's event loop, and awaits `run` there."""
        if Queues.launched and Queues.launched.is_inherited():
            DBOS.destroy()
        _log_to_the_current_stderr()
        _OurDBOS(
            config={
                "name": _APP,
                "system_database_url": self._database.url.render_as_string(False),
                "system_database_engine": self._connections,
                "dbos_system_schema": _SCHEMA,
                "application_version": self._address,
                "executor_id": self._process_id,
                "serializer": DBOSPortableJSONSerializer(),
                "run_migrations": False,
                "use_listen_notify": False,
                "notification_listener_polling_interval_sec": _LISTENER_SECONDS,
                "max_executor_threads": 64,
                "log_level": "ERROR",
            }
        )
        if DBOS.executor_id != self._process_id:  # DBOS is a singleton, and we got another's.
            raise StoreError(f"This process already uses DBOS, and {_SHARED}")
        self._run, self._on_free_slot, Queues.launched = run, on_free_slot, self
        logging.getLogger("dbos").addFilter(_is_not_about_exiting)
        _register_workflow()
        try:
            for function in registry.runnable().values():
                self.register(function)
            if self.for_workers:
                DBOS.listen_queues(list(self._registered))
            with self._database.translating_errors():
                DBOS.launch()
        except BaseException:
            self._destroy()  # DBOS counts a failed launch as done, and would ignore the next one.
            raise

    def is_inherited(self) -> bool:
        """Whether it was made by the process that this one was forked from."""
        return self._pid != os.getpid()

    def enqueue(self, transaction: Transaction, ticket: str, function: JobFunction) -> None:
        self._client.enqueue_in_transaction(
            transaction.connection,
            {
                "workflow_name": _WORKFLOW,
                "workflow_id": ticket,
                "queue_name": _queue_of(function),
                "app_version": self._address,
                "serialization_type": WorkflowSerializationFormat.PORTABLE,
            },
            job_of(ticket),
            ticket,
            function.key,
        )

    async def serve_ticket(self, job_id: str, ticket: str, stored_name: str) -> None:
        def ended(_: object) -> None:
            self._finished.append((time.monotonic(), ticket))
            if any(map(self._registered.get, self._queues_of(stored_name))):
                self._on_free_slot(stored_name)

        if task := asyncio.current_task():  # The slot is free only when the whole task is over.
            task.add_done_callback(ended)
        await self._run(job_id, ticket)

    def wake(self, stored_name: str) -> None:
        """Have DBOS look at a function's queue now, and not at its next poll."""
        if Queues.launched is self and self.is_taking:
            for queue in self._queues_of(stored_name):
                with suppress(dbos_error.DBOSException):  # Shutting down, or not a queue of ours.
                    DBOS.wake_queue(queue)

    def _queues_of(self, stored_name: str) -> list[str]:
        return list(self._of_function.get(stored_name, ()))

    def tickets_of(self, process_id: str, *, open_only: bool = False) -> list[str]:
        """The tickets that a process has taken, and those that only it could take."""
        find = partial(self._client.list_workflows, load_input=False, load_output=False)
        with self._database.translating_errors():
            taken = find(status="PENDING" if open_only else None, executor_id=process_id)
            waiting = find(status="ENQUEUED", app_version=process_id)
        return [workflow.workflow_id for workflow in taken + waiting]

    def cancel(self, tickets: Sequence[str]) -> None:
        """Free their slots. Their process may still come back and find them."""
        with self._database.translating_errors():
            self._client.cancel_workflows(list(tickets))

    def delete(self, tickets: Sequence[str]) -> None:
        with self._database.translating_errors():
            for start in range(0, len(tickets), 500):
                self._client.delete_workflows(list(tickets[start : start + 500]))

    def delete_finished(self) -> None:
        """Each check of a poll is a workflow, and they must not pile up."""
        until = time.monotonic() - 1
        old = [ticket for at, ticket in list(self._finished) if at < until]
        self.delete(old)
        for _ in old:
            self._finished.popleft()

    def silence(self) -> None:
        """At exit DBOS's threads outlive its thread pool, and would log that as errors."""
        if Queues.launched is self:
            logging.getLogger("dbos").disabled = True

    def _destroy(self) -> None:
        if Queues.launched is self:
            DBOS.destroy()
            Queues.launched = None

    def close(self) -> None:
        self._destroy()
        self._connections.dispose()


def _log_to_the_current_stderr() -> None:
    """DBOS's own handler keeps the first stderr, and fails a launch once pytest has closed it."""
    logger = logging.getLogger("dbos")
    if not logger.handlers and logging.lastResort:
        logger.addHandler(logging.lastResort)
        logger.propagate = False


def _is_not_about_exiting(record: logging.LogRecord) -> bool:
    """Python closes thread pools before it calls exit handlers, and so before `silence`."""
    return "cannot schedule new futures" not in f"{record.getMessage()} {record.exc_info}"


class _OurDBOS(DBOS):
    """Any later `DBOS(...)` would silently get this instance, and so our store. It is refused."""

    def __init__(self, *, config: Any, **options: Any) -> None:
        if Queues.launched and not Queues.launched.is_inherited():
            raise StoreError(f"adk-longrun already runs jobs in this process, and {_SHARED}")
        super().__init__(config=config, **options)


@cache
def _register_workflow() -> None:
    # Not at import, where it would change the version hash of a host app that uses DBOS.
    @DBOS.workflow(name=_WORKFLOW)
    async def job(job_id: str, ticket: str, function: str) -> None:
        assert Queues.launched is not None
        await Queues.launched.serve_ticket(job_id, ticket, function)
