"""Starts, stores, watches, signals and recovers jobs.

A process has one engine, opened on first use. SQLAlchemy and DBOS are not imported before that.
"""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .board import Board, boards

if TYPE_CHECKING:
    from .core import Engine

_current: "Engine | None" = None
_opening = threading.Lock()


async def get() -> "Engine":
    return _current or await asyncio.to_thread(_open)


async def serving(board: Board) -> "Engine":
    """The engine, ready to start jobs and keeping `board` current."""
    engine = await get()
    if not board.loaded:
        await engine.call(engine.serve)
        await engine.call(engine.load, board)
    return engine


def _open() -> "Engine":
    global _current
    with _opening:
        if _current is None:
            from .durable import DurableEngine

            _current = DurableEngine()
        return _current


def close() -> None:
    global _current
    engine, _current = _current, None
    boards.clear()
    if engine:
        engine.close()


@contextmanager
def using(engine: "Engine", drain_seconds: float = 0) -> Iterator[None]:
    """Put another engine in charge for a while, and close it afterwards."""
    global _current
    previous, _current = _current, engine
    boards.clear()
    try:
        yield
    finally:
        engine.close(drain_seconds)
        _current = previous
        boards.clear()
