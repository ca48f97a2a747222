"""Checks a store, and creates one."""

from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from .._core.errors import StoreUnavailable
from .._core.text import one_line
from .database import Database
from .tables import FORMAT, TABLES, meta, new_meta, schema

# Checking reads the whole file, which would slow every start on a large store.
_CHECKED_BYTES = 32 << 20


def name_if_missing(url: sa.URL) -> str | None:
    """The name of a SQLite file or a PostgreSQL database that does not exist."""
    if url.drivername == "sqlite":
        return None if Path(str(url.database)).exists() else url.database
    with closing(Database(url)) as database:
        return None if has_database(database) else database.name


def has_database(database: Database) -> bool:
    try:
        with database.read():
            return True
    except StoreUnavailable as error:
        if f'database "{database.url.database}" does not exist' not in str(error):
            raise
        return False


def inspect(database: Database) -> tuple[int | None, str | None]:
    """The store's format, or None if it is empty, and the version of the queue's tables.

    A newer or damaged store is refused, and nothing is written.
    """
    with database.read() as connection:
        if database.is_sqlite and Path(database.name).stat().st_size <= _CHECKED_BYTES:
            verdict = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar()
            if verdict != "ok":
                raise database.refusal(f"is damaged: {one_line(str(verdict))}")
        tables = set(sa.inspect(connection).get_table_names()) & set(schema.tables)
        if not tables:
            return None, None
        everything = f"SELECT * FROM {meta.name}"
        rows = (
            connection.exec_driver_sql(everything).mappings().all() if meta.name in tables else []
        )
        # Another process may have migrated the store since the tables were listed.
        tables = set(sa.inspect(connection).get_table_names())
    found = rows[0].get("format") if len(rows) == 1 else None
    if isinstance(found, int) and found > FORMAT:
        raise database.refusal(
            f"has format {found}, which is newer than this release's format {FORMAT}: "
            "upgrade adk-longrun"
        )
    if found not in TABLES or not tables >= TABLES[found]:
        raise database.refusal("is damaged: a table or its format version is missing")
    return found, rows[0].get("queue_version")


def create(database: Database) -> None:
    if database.is_sqlite:
        with database.read() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
    with database.write() as connection:
        schema.create_all(connection)
        connection.execute(new_meta())


def note_queue_version(database: Database, version: str) -> None:
    with database.write() as connection:
        connection.execute(meta.update().values(queue_version=version))
