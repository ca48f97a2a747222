"""Job records as JSON rows, in SQLite or PostgreSQL."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import sqlalchemy as sa

from .._model.errors import StoreError, StoreUnavailable
from .._model.record import Progress, Record, Scope
from .._model.text import one_line

FORMAT = 1

_schema = sa.MetaData()
meta = sa.Table(
    "longrun_meta",
    _schema,
    sa.Column("format", sa.Integer, nullable=False),
    sa.Column("version", sa.BigInteger, nullable=False),
)
# `record` is the truth. The other columns repeat parts of it for the queries below.
jobs = sa.Table(
    "longrun_jobs",
    _schema,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("version", sa.BigInteger, nullable=False, index=True),
    sa.Column("scope", sa.Text, nullable=False, index=True),
    sa.Column("function", sa.Text, nullable=False),
    sa.Column("state", sa.Text, nullable=False, index=True),
    sa.Column("worker", sa.Text),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("expires_at", sa.Double, index=True),
    sa.Column("ended_at", sa.Double),
    sa.Column("delivered", sa.Boolean, nullable=False),
    sa.Column("record", sa.Text, nullable=False),
)
processes = sa.Table("longrun_processes", _schema, sa.Column("id", sa.Text, primary_key=True))

OPEN = jobs.c.state.in_(["queued", "running", "orphaned", "pending"])
_NEXT_VERSION = meta.update().values(version=meta.c.version + 1).returning(meta.c.version)
_GET = sa.select(jobs.c.id, jobs.c.record).where(jobs.c.id == sa.bindparam("job_id"))
_PUT = jobs.update().where(jobs.c.id == sa.bindparam("job_id"))
_CHANGES = (
    sa.select(jobs.c.id, jobs.c.version, jobs.c.scope, jobs.c.function, jobs.c.state)
    .where(jobs.c.version > sa.bindparam("since"))
    .order_by(jobs.c.version)
)


class Change(NamedTuple):
    id: str
    version: int
    scope: Scope
    function: str
    state: str


def in_scope(scope: Scope | None) -> sa.ColumnElement[bool]:
    return sa.true() if scope is None else jobs.c.scope == json.dumps(scope)


class Store:
    def __init__(self, database: sa.Engine, name: str) -> None:
        self.database = database
        self.name = name
        self._writing = threading.Lock()

    def refusal(self, cause: str) -> StoreError:
        return StoreError(f"The job store {self.name} {cause}. It has been left as it is.")

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        with self.translating_errors(), self.database.connect() as connection:
            yield connection

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turn the database's failures into StoreErrors, with no SQL or parameters in them."""
        try:
            yield
        except (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.TimeoutError) as error:
            raise self._unavailable(error) from None
        except sa.exc.DBAPIError as error:
            if error.connection_invalidated:
                raise self._unavailable(error) from None
            cause = one_line(str(error.orig))
            raise self.refusal(f"is damaged or cannot be used: {cause}") from None

    def _unavailable(self, error: Exception) -> StoreUnavailable:
        cause = one_line(str(getattr(error, "orig", error)))
        return StoreUnavailable(f"The job store {self.name} is unavailable: {cause}")

    def exists(self) -> bool:
        with self.connect() as connection:
            return sa.inspect(connection).has_table(meta.name)

    def verify(self) -> None:
        """Refuse a newer or damaged store, without writing."""
        with self.connect() as connection:
            if connection.dialect.name == "sqlite":
                verdict = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar()
                if verdict != "ok":
                    raise self.refusal(f"is damaged: {one_line(str(verdict))}")
            found = set(sa.inspect(connection).get_table_names()) & set(_schema.tables)
            if not found:
                return
            formats = []
            if meta.name in found:
                formats = list(connection.scalars(sa.select(meta.c.format)))
        if formats and isinstance(formats[0], int) and formats[0] > FORMAT:
            raise self.refusal(
                f"has format {formats[0]}, which is newer than this release's format {FORMAT}: "
                "upgrade adk-longrun"
            )
        if formats != [FORMAT] or found != set(_schema.tables):
            raise self.refusal("is damaged: a table or its format version is missing")

    def create(self) -> None:
        with self.connect() as connection:
            if connection.dialect.name == "sqlite":
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
                # The driver would otherwise commit each CREATE, and a crash leave half a store.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            _schema.create_all(connection)
            connection.execute(meta.insert().values(format=FORMAT, version=0))
            connection.commit()

    @contextmanager
    def write(self) -> Iterator["Transaction"]:
        """One writer at a time, across processes: taking the next version is the lock.

        Versions are therefore committed in order, and `changes` can never skip one.
        """
        with self._writing, self.connect() as connection:
            transaction = Transaction(connection)
            yield transaction
            if transaction.saved:
                connection.commit()

    def get(self, job_id: str) -> Record | None:
        with self.connect() as connection:
            return self.read(connection, job_id)

    def read(self, connection: sa.Connection, job_id: str) -> Record | None:
        row = connection.execute(_GET, {"job_id": job_id}).first()
        return self._decode(*row) if row else None

    def find(
        self,
        *conditions: sa.ColumnElement[bool],
        newest: int | None = None,
        connection: sa.Connection | None = None,
    ) -> list[Record]:
        """Matching records, oldest first."""
        if connection is None:
            with self.connect() as connection:
                return self.find(*conditions, newest=newest, connection=connection)
        query = sa.select(jobs.c.id, jobs.c.record).where(*conditions)
        rows = connection.execute(query.order_by(jobs.c.created_at.desc()).limit(newest)).all()
        return [self._decode(*row) for row in reversed(rows)]

    def ids(self, *conditions: sa.ColumnElement[bool]) -> Sequence[str]:
        with self.connect() as connection:
            return connection.scalars(sa.select(jobs.c.id).where(*conditions)).all()

    def version(self) -> int:
        with self.connect() as connection:
            return int(connection.execute(sa.select(meta.c.version)).scalar_one())

    def changes(self, since: int) -> list[Change]:
        with self.connect() as connection:
            rows = connection.execute(_CHANGES, {"since": since}).all()
        return [Change(*row)._replace(scope=Scope(*json.loads(row.scope))) for row in rows]

    def execute(self, statement: sa.Executable) -> None:
        with self.connect() as connection:
            connection.execute(statement)
            connection.commit()

    def _decode(self, job_id: str, text: str) -> Record:
        try:
            fields = json.loads(text)
            fields.update(scope=Scope(*fields["scope"]), progress=Progress(*fields["progress"]))
            return Record(**fields)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise self.refusal(f"is damaged: the record of {job_id} cannot be read") from None


class Transaction:
    """Saves one record."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.version: int = connection.execute(_NEXT_VERSION).scalar_one()
        self.saved = False

    def save(self, record: Record) -> None:
        is_new, record.version = not record.version, self.version
        row: dict[str, Any] = {
            "version": record.version,
            "state": record.state,
            "worker": record.worker,
            "expires_at": None if record.final else record.deadline_at,
            "ended_at": record.ended_at,
            "delivered": record.delivered,
            "record": json.dumps(vars(record), allow_nan=False),
        }
        if is_new:
            row.update(id=record.id, scope=json.dumps(record.scope), function=record.function)
            self.connection.execute(jobs.insert(), {**row, "created_at": record.created_at})
        else:
            self.connection.execute(_PUT, {**row, "job_id": record.id})
        self.saved = True
