"""Tells a dead process from a busy one. Each holds a lock that only its death releases."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa
from filelock import FileLock, Timeout

from .._model.errors import StoreUnavailable
from .store import Store


class FileLocks:
    """For SQLite: lock files in a folder beside the database."""

    def __init__(self, store: Store, process_id: str) -> None:
        self._folder = Path(f"{store.database.url.database}-locks")
        self._mine = self._lock(process_id)

    def _lock(self, name: str) -> FileLock:
        # Names come from the database, so keep them from being paths.
        return FileLock(self._folder / f"{Path(name).name}.lock", thread_local=False)

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        with self._lock("setup"):
            yield

    def hold(self) -> bool:
        """Make sure of this process's lock. Says whether it had to be taken."""
        if self._mine.is_locked:
            return False
        self._mine.acquire()
        return True

    def is_dead(self, process_id: str) -> bool:
        try:
            with self._lock(process_id).acquire(blocking=False):
                return True
        except Timeout:
            return False

    def forget(self, process_id: str) -> None:
        with suppress(OSError):
            Path(self._lock(process_id).lock_file).unlink()

    def release(self) -> None:
        self._mine.release()


class AdvisoryLocks:
    """For PostgreSQL: a session lock on a connection kept for the purpose."""

    _SETUP_KEY = 0x6C6F6E6772756E
    # A live process that lost its connection, or its server, needs a moment to lock again.
    _RECONNECT_SECONDS = 1.0
    _IS_FREE = sa.text(
        "SELECT now() - pg_postmaster_start_time() > interval '4 seconds' "
        "AND pg_try_advisory_xact_lock(:key)"
    )

    def __init__(self, store: Store, process_id: str) -> None:
        self._store = store
        self._key = int(process_id, 16)
        self._connection: sa.Connection | None = None
        self._stack = ExitStack()
        self._free_since: dict[str, float] = {}

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        # DBOS builds indexes concurrently, which waits for every open transaction and statement.
        with self._own_connection() as connection:
            while not _try_lock(connection, self._SETUP_KEY):
                time.sleep(0.05)
            yield

    @contextmanager
    def _own_connection(self) -> Iterator[sa.Connection]:
        with self._store.connect() as connection:
            try:
                yield connection.execution_options(isolation_level="AUTOCOMMIT")
            finally:
                connection.invalidate()  # Its lock must not go back into the pool.

    def hold(self) -> bool:
        if self._connection is not None:
            try:
                self._connection.exec_driver_sql("SELECT 1")
                return False
            except sa.exc.DBAPIError:
                self.release()
        self._free_since.clear()
        with ExitStack() as stack:
            connection = stack.enter_context(self._own_connection())
            # These make the server notice a machine that vanished without closing its socket.
            for name, value in (("idle", 5), ("interval", 2), ("count", 5)):
                connection.exec_driver_sql(f"SET tcp_keepalives_{name} = {value}")
            if not _try_lock(connection, self._key):
                raise StoreUnavailable(f"The job store {self._store.name} still has our old lock.")
            self._connection, self._stack = connection, stack.pop_all()
        return True

    def is_dead(self, process_id: str) -> bool:
        with self._store.connect() as connection:
            if not connection.scalar(self._IS_FREE, {"key": int(process_id, 16)}):
                self.forget(process_id)
                return False
        now = time.monotonic()
        return now - self._free_since.setdefault(process_id, now) >= self._RECONNECT_SECONDS

    def forget(self, process_id: str) -> None:
        self._free_since.pop(process_id, None)

    def release(self) -> None:
        self._connection = None
        self._stack.close()


def _try_lock(connection: sa.Connection, key: int) -> bool:
    return bool(connection.scalar(sa.select(sa.func.pg_try_advisory_lock(key))))


def locks_for(store: Store, process_id: str) -> FileLocks | AdvisoryLocks:
    kind = FileLocks if store.database.dialect.name == "sqlite" else AdvisoryLocks
    return kind(store, process_id)
