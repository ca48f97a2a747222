"""Tells a dead process from a busy one. Each holds a lock that only its death releases."""

import json
import math
import selectors
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa
from filelock import FileLock, Timeout

from .._core.errors import StoreUnavailable
from .database import Database
from .tables import processes


class FileLocks:
    """For SQLite: lock files in a folder beside the database."""

    #: How long a lock must be free before its process counts as dead.
    grace_seconds = 0.0
    check_seconds = 0.25

    def __init__(self, database: Database, process_id: str) -> None:
        self._database = database
        self._folder = Path(f"{database.name}-locks")
        self._mine = self._lock(process_id)

    def _lock(self, name: str) -> FileLock:
        # Names come from the database, so keep them from being paths.
        return FileLock(self._folder / f"{Path(name).name}.lock", thread_local=False)

    @contextmanager
    def _in_folder(self) -> Iterator[None]:
        """The folder is open to those who may read the database, and to nobody else."""
        try:
            if not self._folder.is_dir():
                mode = Path(self._database.name).stat().st_mode & 0o666
                self._folder.mkdir(mode | (mode & 0o444) >> 2, exist_ok=True)
            yield
        except OSError as error:
            raise self._database.unavailable(error) from None

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        with self._in_folder(), self._lock("setup"):
            yield

    def hold(self) -> bool:
        """Take this process's lock if it is not held. Returns whether it had to be taken."""
        if self._mine.is_locked:
            return False
        with self._in_folder():
            self._mine.acquire()
        return True

    def free(self, connection: sa.Connection, process_ids: list[str]) -> set[str]:
        """Those of the processes whose lock nobody holds."""
        found = set()
        for process_id in process_ids:
            with (
                self._in_folder(),
                suppress(Timeout),
                self._lock(process_id).acquire(blocking=False),
            ):
                found.add(process_id)
        return found

    def forget(self, process_id: str) -> None:
        with suppress(OSError):
            Path(self._lock(process_id).lock_file).unlink()

    def release(self) -> None:
        self._mine.release()


class AdvisoryLocks:
    """For PostgreSQL: a session lock on a connection kept for the purpose."""

    check_seconds = 0.5

    # Longer than a try to connect, which may have begun just before the server came back.
    _RECOVERY_SECONDS = 6
    _SETUP_KEY = 0x6C6F6E6772756E
    _FREE = sa.text(
        "SELECT key FROM unnest(CAST(:keys AS bigint[])) key "
        "WHERE pg_try_advisory_xact_lock_shared(key)"
    )

    def __init__(self, database: Database, process_id: str) -> None:
        self._database = database
        self._key = int(process_id, 16)
        self._connection: sa.Connection | None = None
        self._stack = ExitStack()
        self._demotions = 0

    @property
    def grace_seconds(self) -> float:
        """A live process needs a moment to lock again, and longer after an outage."""
        is_recovering = time.monotonic() < self._database.failed_at + self._RECOVERY_SECONDS
        return math.inf if is_recovering else 0.75

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        # DBOS builds indexes concurrently, which waits for every open transaction and statement.
        with ExitStack() as stack:
            connection = self._database.hold_connection(stack)
            while not self._try_lock(connection, self._SETUP_KEY):
                time.sleep(0.05)
            yield

    def hold(self) -> bool:
        if self._connection is not None:
            # The server says nothing on this connection, unless to end it.
            is_ended = _has_input(self._connection.connection.driver_connection)
            if not is_ended and self._demotions == self._database.demotions:
                return False
            self.release()
        self._demotions = self._database.demotions
        with ExitStack() as stack:
            connection = self._database.hold_connection(stack)
            if not self._try_lock(connection, self._key):
                raise StoreUnavailable(f"The job store {self._database.name} has our old lock.")
            self._connection = connection
            self._stack = stack.pop_all()
        return True

    def free(self, connection: sa.Connection, process_ids: list[str]) -> set[str]:
        keys = {int(each, 16): each for each in process_ids}
        found = connection.scalars(self._FREE, {"keys": list(keys)}) if keys else ()
        return {keys[key] for key in found}

    def forget(self, process_id: str) -> None:
        pass

    def release(self) -> None:
        self._connection = None
        self._stack.close()

    def _try_lock(self, connection: sa.Connection, key: int) -> bool:
        with self._database.translating_errors():
            return bool(connection.scalar(sa.select(sa.func.pg_try_advisory_lock(key))))


def _has_input(connection: Any) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(0))


Locks = FileLocks | AdvisoryLocks


def locks_for(database: Database, process_id: str) -> Locks:
    return (FileLocks if database.is_sqlite else AdvisoryLocks)(database, process_id)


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
    """The table of the processes that run jobs."""

    def __init__(self, database: Database, locks: Locks, process_id: str) -> None:
        self._database = database
        self._locks = locks
        self._id = process_id

    def beat(self, description: dict[str, Any], *, leaving: bool = False) -> None:
        """Write this process's heartbeat, which also lists it among those that others watch."""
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
