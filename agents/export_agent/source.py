"""The database that is exported. It is only ever read."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import airportsdata
import sqlalchemy as sa

from adk_longrun import JobError

from . import sqlite
from .formats import Batch

MAX_BATCH_ROWS = 500
BUNDLED_TABLE = "airports"


@contextmanager
def connect(location: str) -> Iterator[sa.Connection]:
    """Connect to a SQLite path or a SQLAlchemy URL, or with neither to the bundled airports."""
    try:
        with _engine(location).connect() as connection:
            if connection.dialect.driver == "psycopg":
                from . import postgres  # Only those who use PostgreSQL wait for its driver.

                postgres.keep_values_as_stored(connection)
            yield connection.execution_options(postgresql_readonly=True)
    except (sa.exc.SQLAlchemyError, sqlite3.Error, ImportError) as error:
        cause = getattr(error, "orig", error)
        raise JobError(f"Cannot read EXPORT_SOURCE {location}: {cause}") from error


def _engine(location: str) -> sa.Engine:
    if not location:
        return sa.create_engine("sqlite://", creator=_airports, poolclass=sa.NullPool)
    if "://" in location:
        url = sa.make_url(location)
        if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
            url = url.set(drivername="postgresql+psycopg")
            url = url.update_query_dict({"client_encoding": "utf8"})
        if url.get_backend_name() != "sqlite":
            return sa.create_engine(url, poolclass=sa.NullPool)
        location = (url.database or "").removeprefix("file:")
    path = Path(location).expanduser().absolute()
    if not path.is_file():
        raise JobError(f"EXPORT_SOURCE names {path}, but there is no such file.")
    # `as_uri` would turn a Windows share into a host, which SQLite refuses.
    uri = f"file:{quote(bytes(path), safe='')}?mode=ro"
    return sa.create_engine(
        "sqlite://", creator=lambda: sqlite3.connect(uri, uri=True), poolclass=sa.NullPool
    )


def _airports() -> sqlite3.Connection:
    airports = list(airportsdata.load().values())
    columns = list(airports[0])
    database = sqlite3.connect(":memory:")
    database.execute(f"CREATE TABLE {BUNDLED_TABLE} ({', '.join(columns)})")
    insert = f"INSERT INTO {BUNDLED_TABLE} VALUES (:{', :'.join(columns)})"
    database.executemany(insert, airports)
    database.commit()
    return database


def tables(connection: sa.Connection) -> dict[str, sa.TableClause]:
    """Every table and view by name. One outside the default schema is `schema.name`."""
    inspector, found = sa.inspect(connection), {}
    schemas: set[str | None] = {None}
    listers = [inspector.get_table_names, inspector.get_view_names]
    if connection.dialect.name == "postgresql":
        schemas |= set(inspector.get_schema_names())
        schemas -= {"information_schema", inspector.default_schema_name or ""}
        listers.append(inspector.get_materialized_view_names)
    for schema in schemas:
        for name in (name for lister in listers for name in lister(schema)):
            found[f"{schema}.{name}" if schema else name] = sa.table(
                sa.quoted_name(name, quote=True),
                schema=schema and sa.quoted_name(schema, quote=True),
            )
    return dict(sorted(found.items()))


def pick(names: list[str], wanted: str, default_schema: str | None = None) -> str:
    """The name that was asked for only picks from the database's own list."""
    loose = wanted.strip().casefold().removeprefix(f"{default_schema}.")
    matches = (
        [name for name in names if name == wanted or not wanted]
        or [name for name in names if name.casefold() == loose]
        or [name for name in names if name.casefold().endswith(f".{loose}")]
    )
    if len(matches) != 1:
        problem = "Name a table" if matches else f"There is no table {wanted[:100]!r}"
        raise JobError(f"{problem}. The tables are: {', '.join(matches or names) or 'none'}.")
    return matches[0]


class Table:
    """A table or view, as it was at one moment."""

    def __init__(self, connection: sa.Connection, wanted: str) -> None:
        known = tables(connection)
        self.name = pick(list(known), wanted, connection.dialect.default_schema_name)
        self._connection, self._table = connection, known[self.name]
        with connection.execute(self._everything().where(sa.false())) as nothing:
            self.columns = list(nothing.keys())
        if connection.dialect.name == "sqlite":
            self._table = sqlite.without_lock(connection, self._table, len(self.columns))
        # For count(*), SQLite opens an index, whose collation may be known only to its owner.
        count = sa.select(sa.func.count(sa.literal_column("1"))).select_from(self._table)
        self.count: int = connection.execute(count).scalar_one()

    def read(self, rate: float) -> Iterator[Batch]:
        """The rows, in batches small enough for smooth progress."""
        size = max(1, int(min(MAX_BATCH_ROWS, self.count / 100, rate / 10 or MAX_BATCH_ROWS)))
        try:
            options = {"yield_per": size}  # With this, `execute` already fetches the first row.
            result = self._connection.execute(self._everything(), execution_options=options)
            yield from result.partitions(size)
        except sa.exc.OperationalError:
            if self._connection.dialect.name == "sqlite":
                sqlite.refuse_bad_text(self._connection, self._table, self.name, self.columns)
            raise

    def dated(self, batches: Iterable[Batch]) -> Iterable[Batch]:
        """The same rows, with dates and times where the database keeps those as text."""
        if self._connection.dialect.name != "sqlite":
            return batches
        return sqlite.with_dates(self._connection, self.name, self.columns, batches)

    def _everything(self) -> sa.Select[Any]:
        # With no column types, values arrive as stored: SQLite's need not match their columns.
        return sa.select(sa.text("*")).select_from(self._table)
