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
    #: The place in the file before this one, which a writer may still have open.
    behind: "Position | None" = None


class News(BaseModel):
    #: Each line that has the text, and the position after it.
    matches: list[tuple[str, Position]]
    end: Position
    has_more: bool


class Opened(NamedTuple):
    stream: BufferedIOBase
    facts: os.stat_result
    is_rotated: bool

    def position(self, offset: int, before: bytes, behind: Position | None = None) -> Position:
        return Position(
            offset=offset,
            length=len(before),
            digest=hashlib.sha256(before).hexdigest()[:16],
            inode=self.facts.st_ino,
            modified_ns=self.facts.st_mtime_ns,
            behind=behind,
        )

    def has(self, at: Position) -> bool:
        self.stream.seek(at.offset - at.length)
        return at.offset > 0 and self.position(0, self.stream.read(at.length)).digest == at.digest

    def lines(self, offset: int) -> Iterator[tuple[bytes, int]]:
        """Each line from here on, with the offset at its end."""
        self.stream.seek(offset)
        while line := self.stream.readline(LONGEST_LINE_BYTES):
            is_whole = line.endswith(b"\n") or len(line) == LONGEST_LINE_BYTES
            if not (is_whole or self.is_rotated):  # Its writer has yet to finish it.
                return
            yield line, (offset := offset + len(line))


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
    matches, end, has_more = [], None, False
    with ExitStack() as stack:
        for count, (line, end) in enumerate(_lines(_family(_path(file), at, stack), at), 1):
            if text.casefold() in (words := line.decode(errors="replace")).casefold():
                matches.append((words.rstrip()[:SHOWN_CHARS], end))
            if has_more := count == LINES_AT_ONCE or len(matches) == MATCHES_AT_ONCE:
                break
    return News(matches=matches, end=end, has_more=has_more) if end else None


def _lines(family: list[Opened], at: Position) -> Iterator[tuple[bytes, Position]]:
    """Each whole line after the position, with the position after it."""
    if at.behind and (old := _renamed(family, at.behind, at)):
        family = [log for log in family if log is not old]
        for line, offset in old.lines(at.behind.offset):
            yield line, (at := at.model_copy(update={"behind": old.position(offset, line)}))
    first, unread = _unread(family, at)
    for log in unread:
        is_same = log.facts.st_ino == at.inode
        behind = at.behind if is_same else at.model_copy(update={"behind": None})
        for line, offset in log.lines(at.offset if log is first else 0):
            yield line, (at := log.position(offset, line, behind))


def _renamed(family: list[Opened], behind: Position, at: Position) -> Opened | None:
    """The very file that was left behind. An inode alone may be a deleted file's, used again."""
    for log in family:
        if log.is_rotated and log.facts.st_ino == behind.inode:
            return log if (log.has(behind) if behind.offset else not log.has(at)) else None
    return None


def _unread(family: list[Opened], at: Position) -> tuple[Opened | None, list[Opened]]:
    """The file that has the position, and the files to read, in order."""
    # While a file is being copied, both it and its copy have the position.
    holding = [log for log in family if log.has(at)]
    first = min(holding, key=lambda log: log.facts.st_ino != at.inode, default=None)
    if first:
        return first, family[family.index(first) :]
    # It was empty, or has been truncated or deleted.
    newer = [log for log in family[:-1] if log.facts.st_mtime_ns > at.modified_ns]
    return None, newer + family[-1:]


def _family(path: Path, at: Position, stack: ExitStack) -> list[Opened]:
    """The recent rotations, such as app.log.1 or app.log-20300131.gz, in order; then the log."""
    live = []
    with suppress(FileNotFoundError):  # It has just been rotated.
        live.append(_open(path, stack))
    rotated = [
        _open(each, stack, is_rotated=True)
        for each in path.parent.glob(f"{glob.escape(path.name)}[.-][0-9]*")
        if not each.is_symlink()
        and each.stat().st_mtime_ns >= at.modified_ns
        and not (each.suffix == ".gz" and each.with_suffix("").exists())
    ]
    rotated = [
        log for log in rotated if not any(os.path.samestat(log.facts, e.facts) for e in live)
    ]
    return sorted(rotated, key=lambda log: log.facts.st_mtime_ns) + live


def _open(path: Path, stack: ExitStack, *, is_rotated: bool = False) -> Opened:
    file = stack.enter_context(path.open("rb"))
    stream = gzip.GzipFile(fileobj=file) if path.suffix == ".gz" else file
    return Opened(stream, os.fstat(file.fileno()), is_rotated)


def _folder() -> Path:
    return Path(os.environ.get("WATCH_DIR") or "logs").resolve()


def _path(file: str) -> Path:
    if not (path := (_folder() / file).resolve()).is_relative_to(_folder()):
        raise JobError(f"{file} is outside the folder of logs.")
    return path
