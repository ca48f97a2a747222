"""An export holds what the database holds, and leaves the database to its owner."""

import base64
import csv
import io
import json
import sqlite3
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest
from export_agent import export, formats
from hypothesis import given
from hypothesis import strategies as st

from adk_longrun import Job, JobError


@pytest.fixture
def database(monkeypatch):
    monkeypatch.setenv("EXPORT_SOURCE", "shop.db")
    with closing(sqlite3.connect("shop.db", timeout=0, isolation_level=None)) as connection:
        connection.execute("CREATE TABLE t (id, value)")
        yield connection


def exported(kind, table=None, job=None):
    return Path(export.export_table(kind, table, job or Job("job-1"))["path"])


def csv_rows(table=None):
    return list(csv.reader(exported("csv", table).read_text().splitlines(keepends=True)))[1:]


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_the_owner_writes_during_an_export_and_the_export_is_of_one_moment(database, journal):
    class Meddling(Job):
        def report(self, *progress):
            database.execute("INSERT INTO t VALUES (-1, 'new')")
            database.execute("UPDATE t SET value = 'new'")

    database.execute(f"PRAGMA journal_mode = {journal}")
    database.execute("PRAGMA synchronous = off")
    database.executemany("INSERT INTO t VALUES (?, 'old')", [[n] for n in range(50)])
    rows = json.loads(exported("json", job=Meddling("job-1")).read_text())
    assert rows == [{"id": n, "value": "old"} for n in range(50)]


def test_numbers_and_base64_are_not_marked_as_formulas(database):
    values = ["-12.5", "+7", "-1e-5", b"\xf8", "+1 415 555 0100", "-1+cmd|x", "+A=="]
    database.executemany("INSERT INTO t VALUES (0, ?)", [[value] for value in values])
    cells = [cell for _, cell in csv_rows()]
    assert cells == [*values[:3], "+A==", *(f"'{text}" for text in values[4:])]
    assert base64.b64decode(cells[3], validate=True) == b"\xf8"


CELLS = st.none() | st.integers() | st.floats() | st.text(',"\r\n\0 =aü', max_size=3)


@given(st.integers(1, 3).flatmap(lambda n: st.lists(st.tuples(*[CELLS] * n), min_size=1)))
def test_csv_is_byte_for_byte_what_the_standard_library_writes(rows):
    columns, ours, standard = ["a,b"] * len(rows[0]), io.BytesIO(), io.StringIO()
    formats.write_csv(ours, columns, [rows], escape=False)
    csv.writer(standard).writerows([columns, *rows])
    assert ours.getvalue().decode() == standard.getvalue()


def test_the_result_says_how_many_cells_gained_a_mark(database, monkeypatch):
    values = ["+1 415 555 0100", "'tis", "-5", None, "=A1"]
    database.executemany("INSERT INTO t VALUES ('@ada', ?)", [[value] for value in values])
    assert export.export_table("csv", None, Job("job-1"))["note"].startswith("7 cells gained a '")
    monkeypatch.setenv("EXPORT_ESCAPE_FORMULAS", "false")
    assert "note" not in export.export_table("csv", None, Job("job-2"))


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_collation_that_only_the_owner_has(database, journal):
    database.create_collation("LOCALIZED", lambda a, b: (a > b) - (a < b))
    database.execute(f"PRAGMA journal_mode = {journal}")
    database.execute("CREATE TABLE books (id, title text collate LOCALIZED unique, year)")
    database.execute("INSERT INTO books VALUES (1, 'Émile', 1762), (2, 'Candide', 1759)")
    assert csv_rows("books") == [["1", "Émile", "1762"], ["2", "Candide", "1759"]]


@pytest.mark.parametrize("row", [1, 2])
def test_a_cell_that_is_not_utf_8_is_named(database, row):
    database.executemany("INSERT INTO t VALUES (x'ff', 'ok')", [[]] * (row - 1))
    database.execute("INSERT INTO t VALUES (2, CAST(x'5afc72696368' AS TEXT))")
    with pytest.raises(JobError, match=rf"Row {row} of t .* column 'value': b'Z\\xfcrich'"):
        exported("csv")
    assert list(Path("exports").iterdir()) == []


def test_postgresql_schemas_views_and_values_that_python_cannot_hold(postgres, monkeypatch):
    number = "12345678901234567890.123456789"
    postgres.execute(
        f"""CREATE SCHEMA sales;
        CREATE TABLE orders AS SELECT 'public' AS home;
        CREATE TABLE sales.orders AS SELECT 'sales' AS home;
        CREATE MATERIALIZED VIEW sales.odd AS SELECT '{number}'::jsonb AS doc,
            ARRAY[E'{{"a":\\n{number}}}'::json] AS docs, INTERVAL '1 mon 2 days' AS span,
            TIMESTAMP 'infinity' AS at, DATE '0044-03-15 BC' AS day, TIME '24:00' AS midnight,
            tsrange('2031-01-01', 'infinity') AS during"""
    )
    monkeypatch.setenv("EXPORT_SOURCE", postgres.url)
    monkeypatch.setenv("EXPORT_TABLE", "public.ORDERS")
    names = ["orders", "sales.odd", "sales.orders"]
    assert export.list_tables() == {"tables": names, "default": "orders"}
    assert (csv_rows(), csv_rows("sales.orders")) == ([["public"]], [["sales"]])
    texts = ["1 mon 2 days", "infinity", "0044-03-15 BC", "24:00:00"]
    texts.append('["2031-01-01 00:00:00",infinity)')
    assert csv_rows("odd") == [[number, f'[{{"a": {number}}}]', *texts]]
    [line] = exported("jsonl", "sales.odd").read_text().splitlines()
    row = json.loads(line, parse_float=Decimal)
    assert list(row.values()) == [Decimal(number), [{"a": Decimal(number)}], *texts]
