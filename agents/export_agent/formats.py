"""Writes rows as CSV or JSON. The agent's README says how each kind of value comes out."""

import base64
import datetime
import itertools
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from types import NoneType
from typing import Any, BinaryIO

Batch = Sequence[Sequence[Any]]
SUFFIXES = {"csv": "csv", "json": "json", "jsonl": "jsonl", "excel": "xlsx"}
NAMES = tuple(SUFFIXES)

_FORMULA = re.compile(r"[\t\r\n]| *[=+\-@]")
_ANY_FORMULA = re.compile(r"\0[\t\r\n =+\-@]")
_NUMBER = re.compile(r" *[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)? *", re.ASCII)
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


@dataclass
class JsonText:
    """A JSON value as the database spells it. Parsing it would round its numbers."""

    text: str


@dataclass
class Written:
    rows: int
    #: What the user should know about the file, if anything.
    note: str = ""


def parse_name(name: str) -> str:
    if (cleaned := name.strip().lower()) not in NAMES:
        raise ValueError(f"{name[:40]!r} is not a format. The formats are: {', '.join(NAMES)}")
    return cleaned


def write_json(
    file: BinaryIO, columns: list[str], batches: Iterable[Batch], lines: bool
) -> Written:
    """One array, or with `lines` an object on each line."""
    count = 0
    file.write(b"" if lines else b"[")
    for batch in batches:
        for row in batch:
            text = _json_text(dict(zip(columns, map(_json_value, row), strict=True)))
            # JSON allows these three raw, but many readers take them for line breaks.
            for separator in () if text.isascii() else "\x85\u2028\u2029":
                text = text.replace(separator, f"\\u{ord(separator):04x}")
            file.write((f"{text}\n" if lines else f"{',' if count else ''}\n{text}").encode())
            count += 1
    file.write(b"" if lines else b"\n]\n")
    return Written(count)


def write_csv(
    file: BinaryIO, columns: list[str], batches: Iterable[Batch], escape: bool
) -> Written:
    """With `escape`, text that a spreadsheet would run gets a ' before it.

    The bytes are those of `csv.writer`. Working on a column at a time is much quicker.
    """
    count, marked = -1, 0  # The header is not a row.
    for batch in itertools.chain([[columns]], batches):
        by_column = []
        for values in zip(*batch, strict=True):
            cells, marks = _csv_column(values, escape)
            by_column.append(cells)
            marked += marks
        # Readers skip a blank line, so a row of one empty cell is quoted.
        lines = [",".join(row) or '""' for row in zip(*by_column, strict=True)]
        file.write("\r\n".join([*lines, ""]).encode())
        count += len(batch)
    note = (
        f"{counted(marked, 'cell')} gained a ' in front, so that a spreadsheet runs no formula. "
        "The Excel and JSON formats need no such mark."
    )
    return Written(count, note if marked else "")


def as_text(value: Any) -> str:
    plain = _json_value(value)
    return plain if isinstance(plain, str) else _json_text(plain)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _csv_column(values: Sequence[Any], escape: bool) -> tuple[Sequence[str], int]:
    """The cells, and how many gained a mark. Most need no change, which one search can tell."""
    kinds = set(map(type, values))
    if kinds <= {int, float, NoneType}:
        return ["" if value is None else repr(value) for value in values], 0
    cells = values if kinds == {str} else list(map(_csv_text, values))
    together, marks = "\0" + "\0".join(cells), 0
    if escape and _ANY_FORMULA.search(together):
        risky = list(map(_is_formula, values, cells))
        cells = [f"'{cell}" if mark else cell for cell, mark in zip(cells, risky, strict=True)]
        marks = sum(risky)
    if _needs_quotes(together):
        cells = ['"' + c.replace('"', '""') + '"' if _needs_quotes(c) else c for c in cells]
    return cells, marks


def _csv_text(value: Any) -> str:
    if value is None:
        return ""
    return str(value) if type(value) in (str, int, float) else as_text(value)


def _is_formula(value: Any, text: str) -> bool:
    # A spreadsheet has nothing to run in a number or in base64, and a mark would spoil both.
    if isinstance(value, float | Decimal | bytes | bytearray | memoryview):
        return False
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def _needs_quotes(text: str) -> bool:
    return "," in text or '"' in text or "\n" in text or "\r" in text


def _json_text(value: Any) -> str:
    if isinstance(value, JsonText):
        return re.sub(r"[\r\n]", " ", value.text)  # Inside JSON's strings these are escaped.
    try:
        return _encode(value)
    except TypeError:  # There is a JsonText somewhere inside.
        if isinstance(value, list):
            return f"[{', '.join(map(_json_text, value))}]"
        members = (f"{_encode(key)}: {_json_text(item)}" for key, item in value.items())
        return f"{{{', '.join(members)}}}"


def _json_value(value: Any) -> Any:
    match value:
        case None | str() | int() | JsonText():
            return value
        case float():
            return value if math.isfinite(value) else json.dumps(value)
        case Decimal():
            return format(value, "f")
        case bytes() | bytearray() | memoryview():
            return base64.b64encode(value).decode()
        case datetime.date() | datetime.time():
            return value.isoformat()
        case dict():
            return {str(key): _json_value(item) for key, item in value.items()}
        case list() | tuple():
            return [_json_value(item) for item in value]
    return str(value)
