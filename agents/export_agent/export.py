"""One export: rows from the source, through a format, into a file that appears only when whole."""

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from pydantic import Field, TypeAdapter

from adk_longrun import Job, JobError

from . import formats, source, workbook

BUNDLED_SECONDS = 6
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def list_tables() -> dict[str, Any]:
    """The names, and the table that is exported when none is given."""
    names, schema = [source.BUNDLED_TABLE], None
    if location := _setting("EXPORT_SOURCE"):
        with source.connect(location) as connection:
            names, schema = list(source.tables(connection)), connection.dialect.default_schema_name
    try:
        return {"tables": names, "default": source.pick(names, _setting("EXPORT_TABLE"), schema)}
    except JobError:
        return {"tables": names, "default": None}


def export_table(export_type: str, name: str | None, job: Job) -> dict[str, Any]:
    location = _setting("EXPORT_SOURCE")
    folder = Path(_setting("EXPORT_DIR") or "exports").expanduser().absolute()
    escape_formulas = _typed_setting("EXPORT_ESCAPE_FORMULAS", bool, "true or false") is not False
    rate = _typed_setting("EXPORT_ROWS_PER_SECOND", Rate, "a number, 0 or more")
    with source.connect(location) as connection:
        table = source.Table(connection, name or _setting("EXPORT_TABLE"))
        if rate is None:
            rate = 0 if location else table.count / BUNDLED_SECONDS
        stem = re.sub(r"[^\w-]+", "_", table.name).strip("_-")[:40] or "table"
        # The job's id makes the name unique, and lets a rerun find what its first try published.
        path = folder / f"{stem}-{job.id}.{formats.SUFFIXES[export_type]}"
        try:
            with _whole_file(path) as file:
                batches = _paced(table.read(rate), table.count, rate, job)
                if export_type == "excel":
                    scratch = path.with_name(f".{path.name}.parts")
                    written = workbook.write(file, table.columns, table.dated(batches), scratch)
                elif export_type == "csv":
                    written = formats.write_csv(file, table.columns, batches, escape_formulas)
                else:
                    lines = export_type == "jsonl"
                    written = formats.write_json(file, table.columns, batches, lines)
                job.report(written.rows, written.rows)  # The last chance to notice a cancel.
        except OSError as error:
            raise JobError(f"Cannot write the export to {folder}: {error.strerror}.") from error
    job.attach(path)
    result = {"table": table.name, "format": export_type, "rows": written.rows, "path": str(path)}
    return {**result, "note": written.note} if written.note else result


def _paced(
    batches: Iterable[formats.Batch], total: int, rate: float, job: Job
) -> Iterator[formats.Batch]:
    done, began = 0, time.monotonic()
    for batch in batches:
        while rate and (early := began + (done + len(batch)) / rate - time.monotonic()) > 0:
            time.sleep(min(early, 0.2))
            job.report(done, total)
        yield batch
        done += len(batch)
        job.report(done, total)


@contextmanager
def _whole_file(path: Path) -> Iterator[BinaryIO]:
    """Write a file with no name, so that not even `kill -9` leaves a part of it behind.

    Where the system cannot do that, the file has a hidden name, which a rerun uses again.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    hidden = path.with_name(f".{path.name}.partial")
    try:
        flags = os.O_TMPFILE | os.O_WRONLY  # type: ignore[attr-defined, unused-ignore]
        descriptor, nameless = os.open(path.parent, flags, 0o666), True
    except (AttributeError, OSError):
        descriptor = os.open(hidden, os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o666)
        nameless = False
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
            if nameless:
                path.unlink(missing_ok=True)
                # With a folder descriptor, which an absolute path ignores, link() follows /proc.
                os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
        if not nameless:
            hidden.replace(path)  # Windows cannot rename a file while it is open.
    finally:
        hidden.unlink(missing_ok=True)


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip()


def _typed_setting(name: str, kind: Any, in_words: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(_setting(name)) if _setting(name) else None
    except ValueError:
        raise JobError(f"{name} must be {in_words}, not {_setting(name)!r}.") from None
