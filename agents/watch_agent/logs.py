"""Reads on in a log from a stored position, though the file may have been rotated meanwhile."""

import codecs
import gzip
import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from adk_longrun import JobError

LINES_AT_ONCE = 100_000
MATCHES_AT_ONCE = 50
LONGEST_LINE_BYTES = 1 << 20
LONGEST_ENTRY_LINES = 1000
SHOWN_CHARS = 1000
SHOWN_LINES = 30
#: How long a writer gets to finish a traceback.
TRACEBACK_SECONDS = 5

COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")
TRACEBACK = re.compile(r"(Exception Group )?Traceback \(most recent call last\):$")
CHAINED = re.compile(r"During handling of the above exception|The above exception was the direct")
JAVA_FRAME = re.compile(r"\s+at \S|\s+\.\.\. \d+ |Caused by: |[\w.$]+\.\w+(Exception|Error)(: |$)")


class Position(BaseModel):
    """A place in a file, which is known by its inode and the bytes before it, not by its name."""

    offset: int
    length: int
    digest: str
    inode: int
    modified_ns: int
    #: The place in the file before this one, which a writer may still have open.
    behind: "Position | None" = None


class News(BaseModel):
    #: Each entry that has the text, and the position after it.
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
            if line.startswith(b"\0"):  # The hole that a writer leaves after a truncation.
                offset = self.stream.seek(offset + len(line) - len(line.lstrip(b"\0")))
                continue
            is_whole = line.endswith(b"\n") or len(line) == LONGEST_LINE_BYTES
            if not (is_whole or self.is_rotated):  # Its writer has yet to finish it.
                return
            offset += len(line)
            yield line, offset


def end_of(file: str) -> Position:
    path = _path(file)
    if not path.is_file():
        known = sorted(each.name for each in _folder().glob("*") if each.is_file())[:20]
        raise JobError(f"There is no log {file}. The folder has: {', '.join(known) or 'nothing'}.")
    with ExitStack() as stack:
        log = _open_live(path, stack)
        log.stream.seek(max(0, log.facts.st_size - 1000))
        before = log.stream.read()
        return log.position(log.stream.tell(), before)


def read(file: str, text: str, at: Position) -> News | None:
    """None if no entry has been added."""
    matches = []
    end = None
    count = 0
    has_more = False
    wanted = re.compile(re.escape(text), re.IGNORECASE)
    with ExitStack() as stack:
        for lines, end in _entries(_lines(_family(_path(file), at, stack), at)):
            if any(map(wanted.search, lines)):
                matches.append((_excerpt(lines, wanted), end))
            count += len(lines)
            has_more = count >= LINES_AT_ONCE or len(matches) == MATCHES_AT_ONCE
            if has_more:
                break
    return News(matches=matches, end=end, has_more=has_more) if end else None


def _entries(lines: Iterable[tuple[bytes, Position]]) -> Iterator[tuple[list[str], Position]]:
    """Each line, together with any Python or Java traceback that follows it."""
    entry: list[str] = []
    end = None
    in_traceback = False
    for data, after in lines:
        line = COLOUR_CODE.sub("", data.decode("utf-8-sig", errors="replace")).rstrip()
        begins = bool(TRACEBACK.search(line))
        goes_on = (
            in_traceback or begins or not line or CHAINED.match(line) or JAVA_FRAME.match(line)
        )
        # A traceback that follows a whole one is another, unless they are chained.
        is_second = begins and any(map(TRACEBACK.search, entry)) and entry[-1] != ""
        if end and (not goes_on or is_second or len(entry) == LONGEST_ENTRY_LINES):
            yield entry, end
            entry = []
        entry.append(line)
        end = after
        in_traceback = begins or (in_traceback and line.startswith(" "))
    if end and not (in_traceback and time.time() < end.modified_ns / 1e9 + TRACEBACK_SECONDS):
        yield entry, end


def _excerpt(lines: list[str], wanted: re.Pattern[str]) -> str:
    """The entry's start and end, and always its first match."""
    first = next(number for number, line in enumerate(lines) if wanted.search(line))
    shown = []
    for number, line in enumerate(lines):
        if number in (0, first) or number >= len(lines) - SHOWN_LINES:
            found = wanted.search(line)
            width = SHOWN_CHARS if number in (0, first, len(lines) - 1) else SHOWN_CHARS // 5
            start = found.start() - width // 2 if found and found.end() > width else 0
            shown.append(line[max(0, start) :][:width])
        elif shown[-1] != "...":
            shown.append("...")
    return "\n".join(shown).strip("\n")


def _lines(family: list[Opened], at: Position) -> Iterator[tuple[bytes, Position]]:
    """Each whole line after the position, with the position after it."""
    if at.behind and (old := _renamed(family, at.behind, at)):
        family = [log for log in family if log is not old]
        for line, offset in old.lines(at.behind.offset):
            at = at.model_copy(update={"behind": old.position(offset, line)})
            yield line, at
    first, unread = _unread(family, at)
    for log in unread:
        is_same = log.facts.st_ino == at.inode
        behind = at.behind if is_same else at.model_copy(update={"behind": None})
        for line, offset in log.lines(at.offset if log is first else 0):
            at = log.position(offset, line, behind)
            yield line, at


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
    newer = [
        log
        for log in family[:-1]
        if log.facts.st_mtime_ns > at.modified_ns or (log.facts.st_ino, 0) == (at.inode, at.offset)
    ]
    return None, newer + family[-1:]


def _family(path: Path, at: Position, stack: ExitStack) -> list[Opened]:
    """The log's recent rotations in order, and then the log.

    The file that was being read is known by its inode or its content, whatever its name. One that
    came and went between two reads was never seen, so only its name can tell.
    """
    live = []
    with suppress(FileNotFoundError):  # It has just been rotated.
        live.append(_open_live(path, stack))
    is_in_place = any(log.facts.st_ino == at.inode and log.has(at) for log in live)
    places = [place for place in (at, at.behind) if place]
    stamp = r"[._-](\d[\dT._:-]*|old|bak)"
    name, stem, suffix = map(re.escape, (path.name, path.stem, path.suffix))
    rotation = re.compile(rf"({name}{stamp}|{stem}{stamp}{suffix})(\.gz)?")
    rotated = []
    for each in [*path.parent.glob("*"), *path.parent.glob("*/*")]:
        with suppress(OSError, EOFError), ExitStack() as trial:  # It has gone, or is half written.
            facts = each.stat()
            is_known = any(facts.st_ino == place.inode for place in places)
            if not is_known and (is_in_place or facts.st_mtime_ns < at.modified_ns):
                continue
            is_twin = each.suffix == ".gz" and each.with_suffix("").exists()
            is_live = any(os.path.samestat(facts, log.facts) for log in live)
            if is_twin or is_live or each.resolve() != each or not each.is_file():
                continue
            log = _open(each, trial, is_rotated=True)
            was_empty = any((facts.st_ino, 0) == (place.inode, place.offset) for place in places)
            has_place = log.has(at) or (is_known and any(map(log.has, places)))
            is_recent = facts.st_mtime_ns >= at.modified_ns
            if has_place or was_empty or (is_recent and rotation.fullmatch(each.name)):
                stack.push(trial.pop_all())
                rotated.append(log)
    return sorted(rotated, key=lambda log: log.facts.st_mtime_ns) + live


def _open_live(path: Path, stack: ExitStack) -> Opened:
    log = _open(path, stack)
    if log.stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        raise JobError(f"{path.name} is in UTF-16, and I read UTF-8. Have its writer use that.")
    return log


def _open(path: Path, stack: ExitStack, *, is_rotated: bool = False) -> Opened:
    file = stack.enter_context(path.open("rb"))
    stream = gzip.GzipFile(fileobj=file) if path.suffix == ".gz" else file
    return Opened(stream, os.fstat(file.fileno()), is_rotated)


def _folder() -> Path:
    return Path(os.environ.get("WATCH_DIR") or "logs").resolve()


def _path(file: str) -> Path:
    path = (_folder() / file).resolve()
    if not path.is_relative_to(_folder()):
        raise JobError(f"{file} is outside the folder of logs.")
    return path
