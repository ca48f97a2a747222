"""The list of the processes that run jobs."""

import json
import time
from typing import Any, NamedTuple

import sqlalchemy as sa

from .database import Database
from .locks import Locks
from .tables import processes

_ALL = sa.select(processes.c.id, processes.c.beat_at, processes.c.leaving)
# One query, since an idle worker asks twice a second. After a restart of the server, processes
# get a few seconds to lock again.
_ALL_WITH_LOCKS = sa.text(
    "SELECT id, beat_at, leaving, now() - pg_postmaster_start_time() > interval '4 seconds' AND "
    "pg_try_advisory_xact_lock_shared(CAST(CAST('x' || lpad(id, 16, '0') AS bit(64)) AS bigint)) "
    "FROM longrun_processes WHERE id != :me"
)


class Peer(NamedTuple):
    id: str
    beat_at: float
    #: It has begun an orderly stop.
    leaving: bool
    lock_is_free: bool


class Processes:
    def __init__(self, database: Database, locks: Locks, process_id: str) -> None:
        self._database, self._locks, self._id = database, locks, process_id

    def beat(self, description: dict[str, Any], *, leaving: bool = False) -> None:
        """Be on the list of those whose death or silence the others look out for."""
        row = {"beat_at": time.time(), "leaving": leaving, "description": json.dumps(description)}
        # With no transaction, a process that freezes here holds no lock.
        with self._database.read() as connection:
            mine = processes.update().where(processes.c.id == self._id)
            if not connection.execute(mine, row).rowcount:
                connection.execute(processes.insert(), {**row, "id": self._id})

    def others(self) -> list[Peer]:
        with self._database.read() as connection:
            if not self._database.is_sqlite:
                return [Peer(*row) for row in connection.execute(_ALL_WITH_LOCKS, {"me": self._id})]
            rows = [row for row in connection.execute(_ALL) if row.id != self._id]
            free = self._locks.free(connection, [row.id for row in rows])
        return [Peer(row.id, row.beat_at, row.leaving, row.id in free) for row in rows]

    def remove(self, process_id: str) -> None:
        with self._database.write() as connection:
            connection.execute(processes.delete().where(processes.c.id == process_id))
        self._locks.forget(process_id)
