"""What a SQLite source needs."""

import datetime
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, cast

import sqlalchemy as sa

from adk_longrun import JobError

from .formats import Batch

_DAY, _TIME = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d(:\d\d(\.\d{1,6})?)?"
_MOMENTS = {
    re.compile(_DAY): datetime.date.fromisoformat,
    re.compile(_TIME): datetime.time.fromisoformat,
    re.compile(f"{_DAY}[ T]{_TIME}"): datetime.datetime.fromisoformat,
}


def without_lock(connection: sa.Connection, table: sa.TableClause, width: int) -> sa.TableClause:
    """The table, or a temporary copy where reading it would keep the owner from writing."""
    if connection.exec_driver_sql("PRAGMA journal_mode").scalar() != "delete":
        return table
    # Columns with no type take each value as it is.
    columns = [f"c{number}" for number in range(width)]
    original = sa.table(table.name, schema="main")
    connection.exec_driver_sql(f"CREATE TEMP TABLE export_copy ({', '.join(columns)})")
    connection.exec_driver_sql(f"INSERT INTO temp.export_copy {_select(connection, original)}")
    connection.commit()
    return sa.table("export_copy", schema="temp")


def refuse_bad_text(
    connection: sa.Connection, table: sa.TableClause, name: str, columns: list[str]
) -> None:
    """SQLite stores any bytes as text. Name the first cell that is not UTF-8, if there is one."""
    database = cast(sqlite3.Connection, connection.connection.driver_connection)
    database.text_factory = bytearray
    for number, row in enumerate(database.execute(_select(connection, table)), 1):
        for column, value in zip(columns, row, strict=True):
            try:
                if isinstance(value, bytearray):
                    value.decode()
            except UnicodeDecodeError:
                raise JobError(
                    f"Row {number:,} of {name} has text that is not UTF-8 in the column "
                    f"{column!r}: {bytes(value[:60])!r}. Correct it, and export again."
                ) from None


def with_dates(
    connection: sa.Connection, name: str, columns: list[str], batches: Iterable[Batch]
) -> Iterator[Batch]:
    """SQLite has no dates. Read them from the ISO text in columns declared as dates or times."""
    declared = connection.exec_driver_sql("SELECT name, type FROM pragma_table_xinfo(?)", (name,))
    dated = {column for column, kind in declared if re.search("DATE|TIME", kind.upper())}
    for batch in batches:
        yield [
            [
                _moment(value) if column in dated else value
                for column, value in zip(columns, row, strict=True)
            ]
            for row in batch
        ]


def _moment(value: Any) -> Any:
    for pattern, parse in _MOMENTS.items():
        if isinstance(value, str) and pattern.fullmatch(value):
            with suppress(ValueError):  # As for the 30th of February.
                return parse(value)
    return value


def _select(connection: sa.Connection, table: sa.TableClause) -> str:
    return str(sa.select(sa.text("*")).select_from(table).compile(connection))
