"""Writes rows in one of the formats. The agent's README says how each kind of value comes out."""

import base64
import csv
import datetime
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from types import NoneType
from typing import Any, TextIO

Batch = Sequence[Sequence[Any]]
SUFFIXES = {"csv": "csv", "json": "json", "jsonl": "jsonl", "excel": "csv"}
NAMES = tuple(SUFFIXES)

_FORMULA = re.compile(r"[\t\r\n]| *[=+\-@]")
_ANY_FORMULA = re.compile(r"\0[\t\r\n =+\-@]")
_NUMBER = re.compile(r" *[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)? *", re.ASCII)
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


@dataclass
class JsonText:
    """A JSON value as the database spells it. Parsing it would round its numbers."""

    text: str


def parse_name(name: str) -> str:
    if (cleaned := name.strip().lower()) not in NAMES:
        raise ValueError(f"{name[:40]!r} is not a format. The formats are: {', '.join(NAMES)}")
    return cleaned


def write(
    name: str, file: TextIO, columns: list[str], batches: Iterable[Batch], escape_formulas: bool
) -> int:
    """Returns the number of rows written."""
    if SUFFIXES[name] == "csv":
        # Without a byte order mark, Excel reads the file in the system's own encoding.
        file.write("\ufeff" if name == "excel" else "")
        return _write_csv(file, columns, batches, escape_formulas)
    count, as_array = 0, name == "json"
    file.write("[" if as_array else "")
    for batch in batches:
        for row in batch:
            text = _json_text(dict(zip(columns, map(_json_value, row), strict=True)))
            # JSON allows these three raw, but many readers take them for line breaks.
            for separator in () if text.isascii() else "\x85\u2028\u2029":
                text = text.replace(separator, f"\\u{ord(separator):04x}")
            file.write(f"{',' if count else ''}\n{text}" if as_array else f"{text}\n")
            count += 1
    file.write("\n]\n" if as_array else "")
    return count


def _write_csv(file: TextIO, columns: list[str], batches: Iterable[Batch], escape: bool) -> int:
    writer, count = csv.writer(file), 0
    writer.writerow(_csv_column(columns, escape))
    for batch in batches:
        by_column = [_csv_column(values, escape) for values in zip(*batch, strict=True)]
        writer.writerows(zip(*by_column, strict=True))
        count += len(batch)
    return count


def _csv_column(values: Sequence[Any], escape: bool) -> Sequence[Any]:
    """Most columns need no change, and finding that out in bulk is far quicker than by cell."""
    kinds = set(map(type, values)) - {NoneType}
    if kinds <= {int, float}:
        return values
    if kinds == {str} and not _ANY_FORMULA.search("\0" + "\0".join(filter(None, values))):
        return values
    return [_csv_value(value, escape) for value in values]


def _csv_value(value: Any, escape: bool) -> Any:
    if value is None or type(value) in (int, float):
        return value
    plain = _json_value(value)
    text = plain if isinstance(plain, str) else _json_text(plain)
    # A spreadsheet has nothing to run in a number or in base64, and a mark would spoil both.
    if isinstance(value, Decimal | bytes | bytearray | memoryview) or _NUMBER.fullmatch(text):
        return text
    return f"'{text}" if escape and _FORMULA.match(text) else text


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
