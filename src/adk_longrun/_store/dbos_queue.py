"""The queues, on DBOS. No other module imports it.

DBOS is never launched, so an app may run a DBOS of its own. Its client enqueues within our
transaction. It has no public way to dequeue or delete within one, or to take only as many as a
process has room for, so those use its private names. That is what makes a job's slot and its
record change together, whenever a process dies. pyproject.toml allows only the DBOS that is tested.
"""

import copy
import random
from collections import Counter
from contextlib import nullcontext
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, WorkflowSerializationFormat
from dbos import Queue as DbosQueueOptions
from dbos._queue import _INTERNAL_QUEUE_CONSTRUCTION

from .._core.ids import digest
from .._core.limits import Limits
from .._core.record import Place, Record
from .database import Database
from .queue import QueueBusy
from .transaction import Transaction

VERSION = version("dbos")

_APP = "adk-longrun"
_SCHEMA = "longrun_dbos"
_WORKFLOW = "adk_longrun.job"
# DBOS hands a row only to a process of its application version. Any of ours may take any job.
_ANY_PROCESS = "any"


def migrate(database: Database) -> None:
    """Create or upgrade DBOS's tables, and on PostgreSQL the database itself."""
    DBOS.migrate(database.url.render_as_string(hide_password=False), schema=_SCHEMA)


class DbosQueue:
    def __init__(self, database: Database, process_id: str) -> None:
        self._process_id = process_id
        self._client = DBOSClient(
            system_database_engine=database.engine,
            dbos_system_schema=_SCHEMA,
            serializer=DBOSPortableJSONSerializer(),
            application_name=_APP,
            retry_connection_errors=False,
            lazy=True,
        )
        self._system = self._client._sys_db
        self._rows = rows = self._system.tables.workflow_status
        this = rows.c.workflow_uuid == sa.bindparam("id")
        self._lock_if_free = sa.select(rows.c.workflow_uuid).where(this)
        self._lock_if_free = self._lock_if_free.with_for_update(skip_locked=True)
        self._move = rows.update().where(this)
        # DBOS runs none of our rows, so its other tables hold nothing for them.
        self._deletes = [
            table.delete().where(table.c.workflow_uuid == sa.bindparam("id"))
            for table in (rows, self._system.tables.workflow_input)
        ]

    def put(self, transaction: Transaction, place: Place, record: Record) -> None:
        self._client.enqueue_in_transaction(
            transaction.connection,
            {
                "workflow_name": _WORKFLOW,
                "workflow_id": place.id,
                "queue_name": place.queue,
                # Every row has one, so that a limit for each tenant can be added at any time.
                "queue_partition_key": digest(record.tenant),
                "priority": 1 if record.run.interrupted else 2,
                "app_version": _ANY_PROCESS,
                "serialization_type": WorkflowSerializationFormat.PORTABLE,
            },
        )

    def take(self, transaction: Transaction, name: str, limits: Limits, room: int) -> list[str]:
        system = self._within(transaction)
        taken: list[str] = []
        for tenant in self._tenants(transaction, name, limits) if limits.per_tenant else [None]:
            options = DbosQueueOptions(name, token=_INTERNAL_QUEUE_CONSTRUCTION)
            options._concurrency = limits.concurrency
            options._partition_concurrency = limits.per_tenant
            options._worker_concurrency = room - len(taken)
            try:
                ids, stopped_by = system.start_queued_workflows(
                    options, self._process_id, _ANY_PROCESS, tenant, is_latest_version=False
                )
            except sa.exc.DBAPIError as error:
                if system.is_lock_conflict(error):
                    raise QueueBusy from None
                raise
            taken += ids
            if stopped_by == "claim_lock" and not taken:
                raise QueueBusy
            if stopped_by in ("concurrency", "worker_concurrency"):
                break
        return taken

    def _tenants(self, transaction: Transaction, name: str, limits: Limits) -> list[str]:
        """The tenants with a waiting job and a free slot.

        The one with the fewest slots comes first.
        """
        system = self._within(transaction)
        slots = sa.select(self._rows.c.queue_partition_key).where(
            system._queue_pending_filter(name)
        )
        counts = Counter(transaction.connection.scalars(slots))
        waiting = system.get_queue_partitions(name)
        random.shuffle(waiting)
        free = [each for each in waiting if not limits.reached(counts.total(), counts[each])]
        return sorted(free, key=lambda each: counts[each])

    def remove(self, transaction: Transaction, place: Place, *, is_slot: bool) -> None:
        self._within(transaction)
        # `take` locks the place and then the job. Our caller has locked the job, so waiting for the
        # place could deadlock.
        if is_slot or transaction.connection.scalar(self._lock_if_free, {"id": place.id}):
            for delete in self._deletes:
                transaction.connection.execute(delete, {"id": place.id})

    def move(self, transaction: Transaction, slot: Place, name: str) -> None:
        self._within(transaction)
        transaction.connection.execute(self._move, {"id": slot.id, "queue_name": name})

    def clear(self, transaction: Transaction) -> None:
        """Delete every place and slot."""
        system = self._within(transaction)
        connection = transaction.connection
        while ids := connection.scalars(sa.select(self._rows.c.workflow_uuid).limit(500)).all():
            system._delete_workflow_rows(connection, ids)

    def _within(self, transaction: Transaction) -> Any:
        """DBOS's database, made to use our transaction wherever it would begin one."""
        connection = transaction.connection

        def begin(*_: object) -> Any:
            return nullcontext(connection)

        system: Any = copy.copy(self._system)
        system._apply_caller_schema(connection)
        system.engine = SimpleNamespace(dialect=connection.dialect, begin=begin)
        system._begin = begin
        return system
