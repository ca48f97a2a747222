"""Writes rows to an Excel workbook. A value that Excel would change is written as text."""

import datetime
import functools
import itertools
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

from xlsxwriter import Workbook
from xlsxwriter.exceptions import FileCreateError

from adk_longrun import JobError

from .formats import Batch, Written, as_text, counted

SHEET_ROWS = 1_048_575  # Below the header.
MAX_COLUMNS = 16_384
MAX_CELL_LENGTH = 32_767
MAX_DIGITS = 15
MAX_WIDTH = 60
# Excel has no days before 1900, and its calendar is wrong until this one.
FIRST_DAY = datetime.date(1900, 3, 1)
_TYPED = (int, float, Decimal, datetime.date, datetime.time)


def write(file: BinaryIO, columns: list[str], batches: Iterable[Batch], scratch: Path) -> Written:
    """Rows wait in the folder `scratch`, not in memory. It is gone afterwards."""
    if len(columns) > MAX_COLUMNS:
        raise JobError(
            f"The table has {len(columns):,} columns, and Excel holds {MAX_COLUMNS:,}. "
            "Export it as CSV or JSON."
        )
    count = 0
    with _workbook(file, scratch) as book:
        sheets = _Sheets(book, columns)
        for count, row in enumerate(itertools.chain.from_iterable(batches), 1):
            sheets.append(count, row)
        sheets.fit_columns()
    notes = []
    if count > SHEET_ROWS:
        notes.append(f"The rows fill {len(book.worksheets())} sheets of {SHEET_ROWS:,} at most.")
    if sheets.made_text:
        values = counted(sheets.made_text, "value")
        notes.append(f"The workbook has {values} as text, which Excel cannot hold exactly.")
    return Written(count, " ".join(notes))


@contextmanager
def _workbook(file: BinaryIO, scratch: Path) -> Iterator[Workbook]:
    scratch.mkdir(mode=0o700, exist_ok=True)  # After a crash it is still there.
    book = Workbook(file, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True})
    try:
        yield book
        book.close()
    except FileCreateError as error:
        raise error.args[0] from None  # The OSError, such as a full disk.
    finally:
        try:
            for sheet in book.worksheets():
                sheet.row_data_fh.close()  # Windows cannot remove a file while it is open.
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


class _Sheets:
    """One table, on as many sheets as it needs. Each has the header."""

    def __init__(self, book: Workbook, columns: list[str]) -> None:
        self._book, self._columns = book, columns
        self._widths = [len(name) for name in columns]
        self._style = functools.cache(lambda pattern: book.add_format({"num_format": pattern}))
        #: How many numbers, dates and times had to be written as text.
        self.made_text = 0
        self._add_sheet()

    def append(self, number: int, row: Sequence[Any]) -> None:
        if self._line == SHEET_ROWS:
            self._add_sheet()
        self._line += 1
        for column, value in enumerate(row):
            if value is None:
                continue
            if pattern := _pattern(value):
                self._sheet.write(self._line, column, value, self._style(pattern))
                text = str(value)
            else:
                self.made_text += isinstance(value, _TYPED)
                text = as_text(value)
                if self._sheet.write_string(self._line, column, text, self._style("@")):
                    raise JobError(
                        f"Row {number:,} is too long for Excel in the column "
                        f"{self._columns[column]!r}: a cell holds {MAX_CELL_LENGTH:,} characters. "
                        "Export the table as CSV or JSON."
                    )
            self._widths[column] = max(self._widths[column], len(text))

    def fit_columns(self) -> None:
        """In a column that is too narrow, Excel shows a date or a number as ####."""
        for sheet in self._book.worksheets():
            for column, width in enumerate(self._widths):
                sheet.set_column(column, column, min(width + 3, MAX_WIDTH))

    def _add_sheet(self) -> None:
        self._sheet, self._line = self._book.add_worksheet(), 0
        self._sheet.freeze_panes(1, 0)
        bold = self._book.add_format({"bold": True, "num_format": "@"})
        for column, name in enumerate(self._columns):
            if self._sheet.write_string(0, column, name, bold):
                raise JobError(f"The name of column {column + 1} is too long for Excel.")


def _pattern(value: Any) -> str | None:
    """The number format of a value that Excel can hold. Any other value is text."""
    match value:
        case str():
            return None
        case bool():
            return "General"
        case int() if abs(value) < 10**MAX_DIGITS:
            return "0"
        case float() if _in_range(value):
            return "General"
        case Decimal() if value.is_finite() and _in_range(value) and _is_short(value):
            places = -int(value.as_tuple().exponent)
            return f"{0:.{places}f}" if 0 <= places <= MAX_DIGITS else "General"
        case datetime.datetime():
            day, time = _pattern(value.date()), _pattern(value.timetz())
            return day and time and f"{day} {time}"
        case datetime.date() if value >= FIRST_DAY:
            return "yyyy-mm-dd"
        case datetime.time() if value.tzinfo is None and value.microsecond % 1000 == 0:
            return "hh:mm:ss.000" if value.microsecond else "hh:mm:ss"
    return None


def _in_range(number: float | Decimal) -> bool:
    return number == 0 or 1e-307 < abs(float(number)) < 1e308


def _is_short(number: Decimal) -> bool:
    return abs(number) < 10**MAX_DIGITS and Decimal(f"{number:.{MAX_DIGITS}g}") == number
