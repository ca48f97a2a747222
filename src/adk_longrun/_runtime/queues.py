"""The queues, on DBOS. No other module imports it.

DBOS hands a workflow only to a process of the workflow's application version, so the version
serves as an address. An agent process has one of its own, and so runs only what it queued for
itself. Workers share one, and listen only to the queues of the functions that they have. Neither
is a hash of the code, so an edit or an upgrade strands nothing.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, WorkflowSerializationFormat
from dbos import error as dbos_error

from .._model.errors import StoreError
from .._model.record import Record
from .._store.store import Store
from .function import JobFunction, registry

_APP = "adk-longrun"
_SCHEMA = "longrun_dbos"
_WORKFLOW = "adk_longrun.job"
_WORKERS = "workers"
_UNLIMITED = "unlimited"


def migrate(url: sa.URL) -> None:
    """Create or upgrade DBOS's tables, and on PostgreSQL the database itself."""
    DBOS.migrate(url.render_as_string(hide_password=False), schema=_SCHEMA)


class Queues:
    launched: "Queues | None" = None

    def __init__(self, store: Store, process_id: str, *, for_workers: bool) -> None:
        self._store = store
        self._process_id = process_id
        self._for_workers = for_workers
        self._address = _WORKERS if for_workers else process_id
        self._registered: dict[str, int | None] = {}
        self._client = DBOSClient(
            system_database_engine=store.database,
            dbos_system_schema=_SCHEMA,
            serializer=DBOSPortableJSONSerializer(),
            application_name=_APP,
            retry_connection_errors=False,
            lazy=True,
        )

    def _queue_of(self, function: JobFunction) -> str:
        # Each queue costs a polling thread, so a function gets its own only where it needs one.
        return f"job:{function.key}" if self._for_workers or function.concurrency else _UNLIMITED

    def register(self, function: JobFunction) -> None:
        self._register(self._queue_of(function), function.concurrency)

    def _register(self, queue: str, concurrency: int | None) -> None:
        if self._registered.get(queue, 0) != concurrency:
            with self._store.translating_errors():
                self._client.register_queue(queue, global_concurrency=concurrency)
            self._registered[queue] = concurrency

    def launch(
        self, functions: list[JobFunction], run: Callable[[str, str, str], Awaitable[None]]
    ) -> None:
        """Start running jobs. Call it from a thread with no event loop, or DBOS adopts the loop."""
        DBOS(
            config={
                "name": _APP,
                "system_database_url": self._store.database.url.render_as_string(False),
                "dbos_system_schema": _SCHEMA,
                "application_version": self._address,
                "executor_id": self._process_id,
                "serializer": DBOSPortableJSONSerializer(),
                "run_migrations": False,
                "use_listen_notify": False,
                "max_executor_threads": 64,
                "sys_db_pool_size": 5,
                "log_level": "ERROR",
            }
        )
        if DBOS.executor_id != self._process_id:  # DBOS is a singleton, and we got another's.
            raise StoreError(
                "This process already uses DBOS, which allows one configuration per process. "
                "Set LONGRUN_ENQUEUE_ONLY=true here and run the jobs with `adk-longrun worker`."
            )
        self.run, Queues.launched = run, self
        _register_workflow()
        try:
            for function in functions:
                self.register(function)
            if self._for_workers:
                DBOS.listen_queues(list(self._registered))
            else:
                self._register(_UNLIMITED, None)
            with self._store.translating_errors():
                DBOS.launch()
        except BaseException:
            self.close(0)  # DBOS counts a failed launch as done, and would ignore the next one.
            raise

    def enqueue(self, connection: sa.Connection, record: Record, ticket: str) -> None:
        record.worker = None if self._for_workers else self._process_id
        self._client.enqueue_in_transaction(
            connection,
            {
                "workflow_name": _WORKFLOW,
                "workflow_id": ticket,
                "queue_name": self._queue_of(registry[record.function]),
                "app_version": self._address,
                "serialization_type": WorkflowSerializationFormat.PORTABLE,
            },
            record.id,
            ticket,
            record.function,
        )

    def wake(self, function: str) -> None:
        """Have DBOS look at a function's queue now, and not at its next poll."""
        if Queues.launched is self and function in registry:
            with suppress(dbos_error.DBOSException):  # Shutting down, or not a queue of ours.
                DBOS.wake_queue(self._queue_of(registry[function]))

    def held_by(self, process_id: str) -> list[str]:
        """The tickets that a process has taken, and those that only it could take."""
        find = self._client.list_workflows
        with self._store.translating_errors():
            taken = find(status="PENDING", executor_id=process_id, load_input=False)
            waiting = find(status="ENQUEUED", app_version=process_id, load_input=False)
        return [workflow.workflow_id for workflow in taken + waiting]

    def cancel(self, tickets: list[str]) -> None:
        with self._store.translating_errors():
            self._client.cancel_workflows(tickets)

    def delete(self, tickets: list[str]) -> None:
        with self._store.translating_errors():
            self._client.delete_workflows(tickets)

    def silence(self) -> None:
        """At exit DBOS's threads outlive its thread pool, and would log that as errors."""
        if Queues.launched is self:
            logging.getLogger("dbos").disabled = True

    def close(self, drain_seconds: float) -> None:
        if Queues.launched is self:
            DBOS.destroy(workflow_completion_timeout_sec=round(drain_seconds))
            Queues.launched = None


@cache
def _register_workflow() -> None:
    # Not at import, where it would change the version hash of a host app that uses DBOS.
    @DBOS.workflow(name=_WORKFLOW)
    async def job(job_id: str, ticket: str, function: str) -> None:
        queues, task = Queues.launched, asyncio.current_task()
        assert queues is not None
        assert task is not None
        if registry[function].concurrency:  # The slot is free only when the whole task is over.
            task.add_done_callback(lambda _: queues.wake(function))
        await queues.run(job_id, ticket, function)
