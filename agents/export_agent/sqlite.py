"""What a SQLite source needs."""

import sqlite3
from typing import cast

import sqlalchemy as sa

from adk_longrun import JobError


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


def _select(connection: sa.Connection, table: sa.TableClause) -> str:
    return str(sa.select(sa.text("*")).select_from(table).compile(connection))
