"""The `excel` format, read back by another library than the one that wrote it."""

import asyncio
import errno
import os
import sqlite3
import tempfile
import zipfile
from contextlib import closing
from datetime import date, datetime, time
from pathlib import Path

import openpyxl
import pytest
from export_agent import export, workbook
from openpyxl.utils.escape import unescape

from adk_longrun import Job, JobError


@pytest.fixture
def fill(monkeypatch):
    def fill(values, declared=""):
        with closing(sqlite3.connect("shop.db")) as database, database:
            database.execute(f'CREATE TABLE t ("=value" {declared})')
            database.executemany("INSERT INTO t VALUES (?)", [[value] for value in values])

    monkeypatch.setenv("EXPORT_SOURCE", "shop.db")
    return fill


def exported(job=None):
    """The cells of each sheet, and the result's note."""
    result = export.export_table("excel", None, job or Job("job-1"))
    assert list(Path("exports").absolute().iterdir()) == [Path(result["path"])]
    sheets = [
        [cell for row in sheet for cell in row] for sheet in openpyxl.load_workbook(result["path"])
    ]
    return sheets, result.get("note")


def values(cells):
    return [cell.value for cell in cells]


def test_text_stays_text(fill):
    texts = ["00501", "340434161094015902", "12E3", "=1+1", "{=A1}", "https://example.com/?a&b"]
    texts += ["+1 415 555 0100", "2031-02-03", " a\r\nb ", "nul\0", "<r>x</r>", "_x0041_", "表😀"]
    fill(texts)
    [cells], note = exported()
    assert [unescape(cell.value) for cell in cells] == ["=value", *texts]
    assert ({(cell.data_type, cell.hyperlink) for cell in cells}, note) == ({("s", None)}, None)


def test_a_number_is_text_only_where_excel_would_change_it(fill):
    held = [0, -999_999_999_999_999, None, 1.5, 1e300]
    fill([*held, 10**15, -(2**63), float("inf"), 5e-324, b"\x00\xff"])
    [cells], note = exported()
    texts = ["1000000000000000", "-9223372036854775808", "Infinity", "5e-324", "AP8="]
    assert values(cells[1:]) == [*held, *texts]
    assert "4 values as text" in note


def test_a_sqlite_column_that_is_declared_as_dates(fill):
    kept = ["1899-12-31", "2031-02-30", "2031-02-03T04:05:06Z", "soon", 20310203]
    fill(["2031-02-03", "2031-02-03 04:05:06.250", "04:05", *kept], declared="datetime")
    [cells], _ = exported()
    moments = [datetime(2031, 2, 3), datetime(2031, 2, 3, 4, 5, 6, 250_000), time(4, 5)]
    assert values(cells[1:]) == [*moments, *kept]


def test_postgresql_types(postgres, monkeypatch):
    cases = {
        "19.90": 19.9,
        "0.1234567890123456": "0.1234567890123456",
        "'NaN'::numeric": "NaN",
        "true": True,
        "DATE '1900-03-01'": datetime.combine(date(1900, 3, 1), time()),
        "DATE 'infinity'": "infinity",
        "TIMESTAMP '1815-12-10 04:05'": "1815-12-10T04:05:00",
        "TIMESTAMP '9999-12-31 23:59:59.999999'": "9999-12-31T23:59:59.999999",
        "TIMETZ '04:05+02'": "04:05:00+02:00",
        "'[1]'::jsonb": "[1]",
    }
    columns = ", ".join(f"{sql} AS c{number}" for number, sql in enumerate(cases))
    postgres.execute(f"CREATE TABLE t AS SELECT {columns}")
    monkeypatch.setenv("EXPORT_SOURCE", postgres.url)
    [cells], _ = exported()
    row = cells[len(cases) :]
    assert (values(row), row[0].number_format) == (list(cases.values()), "0.00")


@pytest.mark.parametrize(
    ("count", "expected"), [(0, [[]]), (2, [[0, 1]]), (5, [[0, 1], [2, 3], [4]])]
)
def test_rows_beyond_a_sheet_go_on_the_next(fill, monkeypatch, count, expected):
    monkeypatch.setattr(workbook, "SHEET_ROWS", 2)
    fill(range(count))
    sheets, note = exported()
    assert list(map(values, sheets)) == [["=value", *rows] for rows in expected]
    assert note == ("The rows fill 3 sheets of 2 at most." if count > 2 else None)


@pytest.mark.parametrize("text", ["x" * 32_768, "😀" * 16_384], ids=["letters", "emoji"])
def test_a_cell_that_is_too_long_is_refused_by_name(fill, text):
    fill(["x" * 32_767, text])
    with pytest.raises(JobError, match=r"Row 2 is too long .* '=value'.* CSV or JSON"):
        exported()
    assert list(Path("exports").iterdir()) == []


def test_too_many_columns_are_refused(fill, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_COLUMNS", 0)
    fill([1])
    with pytest.raises(JobError, match="columns, and Excel holds"):
        exported()


@pytest.mark.parametrize("at_report", [1, 4], ids=["among the rows", "after the last"])
def test_a_cancel_leaves_no_file_anywhere(fill, monkeypatch, at_report):
    class Cancelled(Job):
        def report(self, *progress):
            reports.append(progress)
            if len(reports) == at_report:
                raise asyncio.CancelledError

    reports = []
    fill(range(3))
    Path("temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", "temp")
    with pytest.raises(asyncio.CancelledError):
        exported(Cancelled("job-1"))
    assert [*Path("exports").iterdir(), *Path("temp").iterdir()] == []


def test_a_disk_that_fills_while_the_workbook_is_packed(fill, monkeypatch):
    def full(archive, *names):
        archive.close()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fill([1])
    monkeypatch.setattr(zipfile.ZipFile, "write", full)
    with pytest.raises(JobError, match="No space left"):
        exported()
    assert list(Path("exports").iterdir()) == []


def test_a_rerun_clears_what_a_crash_left(fill):
    fill([1])
    Path("exports/.t-job-1.xlsx.parts").mkdir(parents=True)
    Path("exports/.t-job-1.xlsx.parts/rows").touch()
    assert values(exported()[0][0]) == ["=value", 1]
