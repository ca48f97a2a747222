"""Reads on in a log from a stored position, though the file may have been rotated meanwhile."""

import glob
import gzip
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from adk_longrun import JobError

LINES_AT_ONCE, MATCHES_AT_ONCE = 100_000, 50
LONGEST_LINE_BYTES, SHOWN_CHARS = 1 << 20, 1000


class Position(BaseModel):
    """A place in a file, which is known by the bytes before it, whatever its name is by now."""

    offset: int
    length: int
    digest: str
    inode: int
    modified_ns: int


class News(BaseModel):
    #: Each line that has the text, and the position after it.
    matches: list[tuple[str, Position]]
    end: Position
    has_more: bool


class Opened(NamedTuple):
    stream: BufferedIOBase
    facts: os.stat_result

    def position(self, offset: int, before: bytes) -> Position:
        return Position(
            offset=offset,
            length=len(before),
            digest=hashlib.sha256(before).hexdigest()[:16],
            inode=self.facts.st_ino,
            modified_ns=self.facts.st_mtime_ns,
        )

    def has(self, at: Position) -> bool:
        self.stream.seek(at.offset - at.length)
        return at.offset > 0 and self.position(0, self.stream.read(at.length)).digest == at.digest


def end_of(file: str) -> Position:
    if not (path := _path(file)).is_file():
        known = sorted(each.name for each in _folder().glob("*") if each.is_file())[:20]
        raise JobError(f"There is no log {file}. The folder has: {', '.join(known) or 'nothing'}.")
    with ExitStack() as stack:
        log = _open(path, stack)
        log.stream.seek(max(0, log.facts.st_size - 1000))
        before = log.stream.read()
        return log.position(log.stream.tell(), before)


def read(file: str, text: str, at: Position) -> News | None:
    """None if no line has been added."""
    matches, last, has_more = [], None, False
    with ExitStack() as stack:
        for count, last in enumerate(_lines(_family(_path(file), at, stack), at), 1):
            log, offset, line = last
            if text.casefold() in (words := line.decode(errors="replace")).casefold():
                matches.append((words.rstrip()[:SHOWN_CHARS], log.position(offset, line)))
            if has_more := count == LINES_AT_ONCE or len(matches) == MATCHES_AT_ONCE:
                break
    return last and News(matches=matches, end=last[0].position(*last[1:]), has_more=has_more)


def _lines(family: list[Opened], at: Position) -> Iterator[tuple[Opened, int, bytes]]:
    """Each whole line after the position, with its file and the offset at its end."""
    # While a file is being copied, both it and its copy have the position.
    holding = [log for log in family if log.has(at)]
    first = min(holding, key=lambda log: log.facts.st_ino != at.inode, default=None)
    if first:
        unread = family[family.index(first) :]
    else:  # It was empty, or has been truncated or deleted.
        unread = [log for log in family[:-1] if log.facts.st_mtime_ns > at.modified_ns]
        unread += family[-1:]
    for log in unread:
        offset = log.stream.seek(at.offset if log is first else 0)
        while line := log.stream.readline(LONGEST_LINE_BYTES):
            is_whole = line.endswith(b"\n") or len(line) == LONGEST_LINE_BYTES
            if not is_whole and log is family[-1]:  # Its writer has yet to finish it.
                return
            yield log, (offset := offset + len(line)), line


def _family(path: Path, at: Position, stack: ExitStack) -> list[Opened]:
    """The recent rotations, such as app.log.1 or app.log-20300131.gz, in order; then the log."""
    live = []
    with suppress(FileNotFoundError):  # It has just been rotated.
        live.append(_open(path, stack))
    rotated = [
        _open(each, stack)
        for each in path.parent.glob(f"{glob.escape(path.name)}[.-][0-9]*")
        if not each.is_symlink()
        and each.stat().st_mtime_ns >= at.modified_ns
        and not (each.suffix == ".gz" and each.with_suffix("").exists())
    ]
    rotated = [
        log for log in rotated if not any(os.path.samestat(log.facts, e.facts) for e in live)
    ]
    return sorted(rotated, key=lambda log: log.facts.st_mtime_ns) + live


def _open(path: Path, stack: ExitStack) -> Opened:
    file = stack.enter_context(path.open("rb"))
    stream = gzip.GzipFile(fileobj=file) if path.suffix == ".gz" else file
    return Opened(stream, os.fstat(file.fileno()))


def _folder() -> Path:
    return Path(os.environ.get("WATCH_DIR") or "logs").resolve()


def _path(file: str) -> Path:
    if not (path := (_folder() / file).resolve()).is_relative_to(_folder()):
        raise JobError(f"{file} is outside the folder of logs.")
    return path
