"""Connections and transactions, on SQLite or PostgreSQL."""

import asyncio
import logging
import math
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from .._core.errors import StoreError, StoreFull, StoreUnavailable
from .._core.offloading import PATIENCE_SECONDS
from .._core.redaction import scrub
from .._core.retrying import backoff, retry
from .._core.text import one_line
from . import forks

# Set after connecting, since PgBouncer refuses them as start-up options.
_POSTGRES_SETTINGS = (
    # The server ends the transaction of a process that froze, and so frees its locks.
    "SET idle_in_transaction_session_timeout = 5000",
    # A process that freezes while it sends a big value keeps its row locked. Others give up on it.
    "SET lock_timeout = 7000",
    # The server also notices a machine that vanished without closing its sockets.
    "SET tcp_keepalives_idle = 5",
    "SET tcp_keepalives_interval = 2",
    "SET tcp_keepalives_count = 5",
)
_LIBPQ = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 4,
}
_SQLITE_SETTINGS = ("PRAGMA foreign_keys = ON", "PRAGMA secure_delete = ON")
_OUR_LOCKS = 1819242087
_DISK_FULL = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "53100")
_READ_ONLY = "25006"
_PAST_A_LIMIT = "54"
_FAILURES_BEFORE_WARNING = 4
_THREADS = 3
#: One for each of those threads, and one for the engine's own. A burst may open more for a moment.
_CONNECTIONS = _THREADS + 1

logger = logging.getLogger("adk_longrun")
T = TypeVar("T")


class Database:
    """The connections to one store. With no `url`, it is an in-memory SQLite for one thread."""

    def __init__(self, url: sa.URL | None) -> None:
        self.url = url or sa.URL.create("sqlite")
        self.is_sqlite = self.url.drivername == "sqlite"
        self.dialect = "sqlite" if self.is_sqlite else "postgresql"
        self.name = str(self.url.database or "in memory")
        if not self.is_sqlite:
            self.name = scrub(str(self.url.set(drivername="postgresql")))
            self.url = _choosing_the_primary(self.url)
        elif url:
            try:
                Path(self.name).parent.mkdir(parents=True, exist_ok=True)
                # SQLite gives the -wal and -shm files this mode too. A file that exists is not
                # opened here, since closing it would drop this process's locks on it.
                with suppress(FileExistsError):
                    Path(self.name).touch(0o600, exist_ok=False)
            except OSError as error:
                raise StoreError(f"The job store {self.name} cannot be created: {error}") from None
        #: When a connection last broke or could not be made, by `time.monotonic`.
        self.failed_at = -math.inf
        #: Counts the times that the server turned out to be read-only, as after a failover. A held
        #: connection from before then must be opened again.
        self.demotions = 0
        self._has_own_sessions = False
        # A read is one round trip, and `write` says for itself where a transaction begins.
        self.engine = self._new_engine(isolation_level="AUTOCOMMIT")
        # A pooled connection may lead to a server that has since stopped being the primary.
        self._unpooled = self._new_engine(isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        # Threads queue better on a lock than in SQLite's busy handler, which sleeps.
        self._writing = threading.Lock() if self.is_sqlite else nullcontext()
        self._threads = url and ThreadPoolExecutor(_THREADS, thread_name_prefix="longrun-store")

    async def call(
        self,
        work: Callable[[], T],
        patience: float = PATIENCE_SECONDS,
        retry_on: type[StoreError] = StoreUnavailable,
    ) -> T:
        """Do blocking work, and keep trying for `patience` seconds if the store is down."""
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + patience

        def pause_after(error: Exception, failures: int) -> float | None:
            if not isinstance(error, retry_on) or loop.time() >= give_up_at:
                return None
            if failures == _FAILURES_BEFORE_WARNING:
                logger.warning("Still trying: %s", error)
            return backoff(failures, first=0.1, longest=1)

        return await retry(lambda: self._on_a_thread(work), pause_after)

    async def _on_a_thread(self, work: Callable[[], T]) -> T:
        if not self._threads:
            return work()
        try:
            future = self._threads.submit(work)
        except RuntimeError:  # The interpreter is exiting, and stopped bodies have last writes.
            return work()
        return await asyncio.wrap_future(future)

    def _new_engine(self, **options: Any) -> sa.Engine:
        if self.is_sqlite:
            arguments: dict[str, Any] = {"timeout": 30, "isolation_level": "IMMEDIATE"}
        else:
            arguments = {key: value for key, value in _LIBPQ.items() if key not in self.url.query}
        if (self.url.database or not self.is_sqlite) and "poolclass" not in options:
            options |= {"pool_size": _CONNECTIONS, "pool_use_lifo": True}
        engine = sa.create_engine(self.url, connect_args=arguments, **options)

        @sa.event.listens_for(engine, "connect")
        def configure(connection: Any, _: object) -> None:
            if self.is_sqlite:
                connection.text_factory = _decode
            else:
                self._require_session_mode(connection, arguments)
                _require_primary(connection)
            for statement in _SQLITE_SETTINGS if self.is_sqlite else _POSTGRES_SETTINGS:
                connection.execute(statement)
            connection.commit()

        if not self.is_sqlite:
            sa.event.listen(engine, "handle_error", self._note_outage)
        forks.track(engine)
        return engine

    def _require_session_mode(self, connection: Any, arguments: dict[str, Any]) -> None:
        """Refuse a pooler in transaction mode, since our locks and LISTEN belong to a session."""
        if self._has_own_sessions:
            return
        first = _server_process(connection)
        if first != connection.info.backend_pid:  # A pooler announces a made-up process id.
            plain = sa.create_engine(self.url, connect_args=arguments, poolclass=sa.NullPool)
            with closing(plain.raw_connection()) as other:
                # While its transaction is open, `other` has a server process to itself.
                taken = other.execute("SELECT pg_backend_pid()").fetchone()[0]
                is_shared = taken == first or _server_process(connection) != first
            if is_shared:
                connection.close()
                raise self.refusal(
                    "is behind a pooler in transaction mode, such as PgBouncer, through which "
                    "processes would take each other for dead. Use the database's direct URL, or "
                    "pool_mode = session"
                )
        self._has_own_sessions = True

    def _note_outage(self, context: sa.engine.ExceptionContext) -> None:
        if getattr(context.original_exception, "sqlstate", None) == _READ_ONLY:
            # As for a lost connection, the pool is emptied, and the call is tried again.
            context.is_disconnect = True
            self.demotions += 1
        if context.is_disconnect or context.connection is None:
            self.failed_at = time.monotonic()

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """A connection on which each statement stands alone."""
        with self.translating_errors(), self.engine.connect() as connection:
            yield connection

    def rows(self, query: sa.Executable, **values: Any) -> Sequence[Any]:
        with self.read() as connection:
            return connection.execute(query, values).all()

    def poll(self, sql: str, *values: Any) -> Sequence[Any]:
        """As `rows`, but on SQLite's own driver.

        It is cheaper, for the query that an idle process repeats.
        """
        try:
            with closing(self.engine.raw_connection()) as connection:
                return connection.execute(sql, values).fetchall()  # type: ignore[no-any-return]
        except sqlite3.Error as error:
            raise self.unavailable(error) from None

    @contextmanager
    def write(self, lock: int | None = None) -> Iterator[sa.Connection]:
        """A transaction. On SQLite it is the only one; on PostgreSQL it must lock its rows.

        Where there is no row to lock yet, those that give the same `lock` take turns.
        """
        begin = "BEGIN IMMEDIATE" if self.is_sqlite else "BEGIN"
        if lock is not None and not self.is_sqlite:
            begin += f"; SELECT pg_advisory_xact_lock({_OUR_LOCKS}, {lock:d})"
        with self._writing, self.read() as connection:
            connection.exec_driver_sql(begin)
            yield connection
            connection.commit()

    def hold_connection(self, stack: ExitStack) -> sa.Connection:
        """A connection for a lock or a LISTEN, which ends with `stack` and is never pooled."""
        with self.translating_errors():
            connection = stack.enter_context(self._unpooled.connect())
        stack.callback(connection.invalidate)
        return connection

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown()
        self.engine.dispose()

    def refusal(self, cause: str) -> StoreError:
        return StoreError(f"The job store {self.name} {cause}. It has been left as it is.")

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turn the database's failures into StoreErrors, with no SQL or parameters in them."""
        try:
            yield
        except (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.TimeoutError) as error:
            raise self.unavailable(error) from None
        except sa.exc.DBAPIError as error:
            if error.connection_invalidated:
                raise self.unavailable(error) from None
            cause = one_line(str(error.orig))
            raise self.refusal(f"is damaged or cannot be used: {cause}") from None

    def unavailable(self, error: Exception) -> StoreError:
        cause = getattr(error, "orig", error)
        code = getattr(cause, "sqlite_errorname", None) or getattr(cause, "sqlstate", None)
        if str(code).startswith(_PAST_A_LIMIT):  # No later try would fare better.
            return self.refusal(f"cannot hold a value: {one_line(str(cause))}")
        kind = StoreFull if code in _DISK_FULL else StoreUnavailable
        return kind(f"The job store {self.name} is unavailable: {one_line(str(cause))}")


def insert(dialect: str, table: sa.Table) -> Any:
    """An INSERT that can say what to do on a conflict."""
    return (sqlite if dialect == "sqlite" else postgresql).insert(table)


def _choosing_the_primary(url: sa.URL) -> sa.URL:
    """Have libpq choose the primary among several hosts. It goes in the URL, which DBOS uses too.

    A single host is left alone. It may be PgBouncer, which always reports the role that its server
    had at first.
    """
    hosts = ",".join(url.normalized_query.get("host", [url.host or ""]))
    if "," not in hosts:
        return url
    return url.set(query={"target_session_attrs": "read-write", **url.query})


def _server_process(connection: Any) -> int:
    found: int = connection.execute("SELECT pg_backend_pid()").fetchone()[0]
    connection.commit()
    return found


def _require_primary(connection: Any) -> None:
    """Refuse a standby. It would grant our lock where no other process looks for it."""
    if connection.execute("SHOW transaction_read_only").fetchone()[0] == "on":
        with closing(connection):
            # Left in a transaction, a pooler drops its own connection to that server too.
            connection.execute("BEGIN")
        raise connection.OperationalError("the server is read-only, as a standby is")


def _decode(text: bytes) -> str:
    """Bad bytes are replaced, so that one damaged value does not fail a query of many rows."""
    return text.decode(errors="replace")
