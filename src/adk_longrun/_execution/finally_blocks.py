"""Tells whether the calling code is a body's clean-up: in a `finally`, or handling a cancel."""

import asyncio
import dis
import functools
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from itertools import pairwise
from types import CodeType, FrameType
from typing import Literal

#: Why clean-up code is running: its block has ended normally, or an exception is passing through.
Cause = Literal["exit", "error"]

#: Set in a task that clean-up code has started, as `shield` and `wait_for` do.
inherited: ContextVar[Cause | None] = ContextVar("inherited", default=None)

#: The instructions of an `except`, an `except*` and a `with`.
_NOT_FINALLY = ("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "WITH_EXCEPT_START")
#: The instructions that run a function, a coroutine or a property.
_CALLS = ("CALL", "SEND", "LOAD_ATTR")


class Unwind(BaseException):
    """Ends this run of the body, as when the job parks. Let it pass."""


def cause() -> Cause | None:
    """Why the calling code is cleaning up, or None if it is not clean-up code."""
    error = sys.exception()
    if _is_stop(error):
        return "error"
    if any(map(_is_in_finally, task_frames())):
        return "error" if error else inherited.get() or "exit"
    return inherited.get()


def task_frames() -> Iterator[FrameType]:
    """The calling task's stack, innermost first, without the event loop's own frames."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame and frame.f_globals.get("__name__") != "asyncio.events":
        yield frame
        frame = frame.f_back


def _is_stop(error: BaseException | None) -> bool:
    """Whether the error is a cancel, or was raised while one was being handled."""
    while error:
        if isinstance(error, BaseExceptionGroup):
            if error.subgroup((asyncio.CancelledError, Unwind)):
                return True
        elif isinstance(error, asyncio.CancelledError | Unwind):
            return True
        if isinstance(error, TimeoutError) and isinstance(error.__cause__, asyncio.CancelledError):
            error = error.__cause__  # That cancel was the timeout's own, and is over.
        error = error.__context__
    return False


def _is_in_finally(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_name == "__aexit__":
        return True
    return bool(code.co_exceptiontable) and frame.f_lasti in _finally_offsets(code)


@functools.lru_cache(maxsize=1024)
def _finally_offsets(code: CodeType) -> frozenset[int]:
    """The offsets of the bytecode that belongs to `finally` blocks.

    Python compiles such a block as an exception handler that tests nothing, and again for each way
    out of the `try`. All the copies have the same source positions. The source file cannot be
    asked, since a deploy may have changed it under a running process.
    """
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    # Where an exception at each offset leads. A handler is known by where its own exceptions lead.
    targets = {
        offset: entry.target
        for entry in bytecode.exception_entries  # type: ignore[attr-defined]
        for offset in range(entry.start, entry.end, 2)
    }
    starts = {
        first.offset
        for first, second in pairwise(instructions)
        if first.opname == "PUSH_EXC_INFO" and second.opname != "POP_TOP"  # A bare `except`.
    }
    handlers = {targets[offset] for offset in starts}
    handlers -= {targets.get(each.offset) for each in instructions if each.opname in _NOT_FINALLY}

    def is_inside(offset: int) -> bool:
        seen = set()
        while offset in targets and offset not in seen:
            seen.add(offset)
            if targets[offset] in handlers and offset not in starts:
                return True
            offset = targets[offset]
        return False

    calls = [each for each in instructions if each.opname.startswith(_CALLS)]
    positions = {each.positions for each in calls if is_inside(each.offset)}
    return frozenset(2 * n for n, each in enumerate(code.co_positions()) if each in positions)
