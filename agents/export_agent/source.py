"""The database that is exported. It is only ever read."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import airportsdata
import sqlalchemy as sa

from adk_longrun import JobError

from .formats import Batch

MAX_BATCH_ROWS = 500


@contextmanager
def connect(location: str) -> Iterator[sa.Connection]:
    """Connect to a SQLite path or a SQLAlchemy URL, or with neither to the bundled airports."""
    try:
        with _engine(location).connect() as connection:
            yield connection.execution_options(postgresql_readonly=True)
    except (sa.exc.SQLAlchemyError, sqlite3.Error, ImportError) as error:
        cause = getattr(error, "orig", error)
        raise JobError(f"Cannot read EXPORT_SOURCE {location}: {cause}") from error


def _engine(location: str) -> sa.Engine:
    if not location:
        return sa.create_engine("sqlite://", creator=_airports, poolclass=sa.NullPool)
    if "://" in location:
        url = sa.make_url(location)
        if url.drivername in ("postgres", "postgresql"):
            url = url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() != "sqlite":
            return sa.create_engine(url, poolclass=sa.NullPool)
        location = (url.database or "").removeprefix("file:")
    path = Path(location).expanduser().absolute()
    if not path.is_file():
        raise JobError(f"EXPORT_SOURCE names {path}, but there is no such file.")
    return sa.create_engine(
        "sqlite://",
        creator=lambda: sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True),
        poolclass=sa.NullPool,
    )


def _airports() -> sqlite3.Connection:
    airports = list(airportsdata.load().values())
    columns = list(airports[0])
    database = sqlite3.connect(":memory:")
    database.execute(f"CREATE TABLE airports ({', '.join(columns)})")
    database.executemany(f"INSERT INTO airports VALUES (:{', :'.join(columns)})", airports)
    database.commit()
    return database


class Table:
    """A table or view. The name that was asked for only picks from the database's own list."""

    def __init__(self, connection: sa.Connection, wanted: str) -> None:
        inspector = sa.inspect(connection)
        names = sorted([*inspector.get_table_names(), *inspector.get_view_names()])
        matches = [name for name in names if name == wanted or not wanted] or [
            name for name in names if name.casefold() == wanted.strip().casefold()
        ]
        if len(matches) != 1:
            problem = f"There is no table {wanted[:100]!r}" if wanted else "Name a table"
            raise JobError(f"{problem}. The tables are: {', '.join(names) or 'none'}.")
        self.name = matches[0]
        self._connection = connection
        self._table = sa.table(sa.quoted_name(self.name, quote=True))
        self.count: int = connection.execute(
            sa.select(sa.func.count()).select_from(self._table)
        ).scalar_one()

    def read(self, rate: float) -> tuple[list[str], Iterator[Batch]]:
        """The column names, and the rows in batches small enough for smooth progress."""
        size = max(1, int(min(MAX_BATCH_ROWS, self.count / 100, rate / 10 or MAX_BATCH_ROWS)))
        # With no column types, values arrive as stored: SQLite's need not match their columns.
        everything = sa.select(sa.text("*")).select_from(self._table)
        result = self._connection.execute(everything, execution_options={"yield_per": size})
        return list(result.keys()), result.partitions(size)
