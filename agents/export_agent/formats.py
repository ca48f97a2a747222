"""Writes rows as csv, json or jsonl. The agent's README says how each kind of value comes out."""

import base64
import csv
import datetime
import json
import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from types import NoneType
from typing import Any, TextIO

Batch = Sequence[Sequence[Any]]
NAMES = ("csv", "json", "jsonl")

_FORMULA = re.compile(r"[\t\r\n]| *[=+\-@]")
_ANY_FORMULA = re.compile(r"\0[\t\r\n =+\-@]")


def parse_name(name: str) -> str:
    if (cleaned := name.strip().lower()) not in NAMES:
        raise ValueError(f"{name[:40]!r} is not a format. The formats are: {', '.join(NAMES)}")
    return cleaned


def write(
    name: str, file: TextIO, columns: list[str], batches: Iterable[Batch], escape_formulas: bool
) -> int:
    """Returns the number of rows written."""
    if name == "csv":
        return _write_csv(file, columns, batches, escape_formulas)
    count, as_array = 0, name == "json"
    encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
    file.write("[" if as_array else "")
    for batch in batches:
        for row in batch:
            text = encode(dict(zip(columns, map(_json_value, row), strict=True)))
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
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return (
        f"'{text}" if escape and not isinstance(value, Decimal) and _FORMULA.match(text) else text
    )


def _json_value(value: Any) -> Any:
    match value:
        case None | str() | int():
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
