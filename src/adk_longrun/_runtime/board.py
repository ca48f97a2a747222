"""What one process knows of one session's jobs, and the means to wait for that to change."""

import asyncio
import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .._model.record import Record, Scope

boards: "weakref.WeakValueDictionary[Scope, Board]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Bell:
    """Wakes one task, from any thread. A ring while nobody waits is kept for the next wait."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._rung = asyncio.Event()

    def ring(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._rung.set)

    async def wait(self, seconds: float = math.inf) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                await self._rung.wait()
        self._rung.clear()


class Board:
    """A session's undelivered jobs, kept current by the engine for as long as anyone holds it."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.loaded = False
        self._records: dict[str, Record] = {}
        self._versions: dict[str, int] = {}
        self._bells: set[Bell] = set()

    @staticmethod
    def of(scope: Scope) -> "Board":
        with _lock:
            return boards.setdefault(scope, Board(scope))

    def records(self) -> list[Record]:
        with _lock:
            return sorted(self._records.values(), key=lambda record: record.created_at)

    def post(self, record: Record) -> None:
        with _lock:
            if record.version <= self._versions.get(record.id, -1):
                return
            self._versions[record.id] = record.version
            self._records[record.id] = record
            if record.delivered:
                del self._records[record.id]
        self.ring()

    def knows(self, job_id: str, version: int) -> bool:
        return version <= self._versions.get(job_id, -1)

    def ring(self) -> None:
        for bell in list(self._bells):
            bell.ring()

    @contextmanager
    def bell(self) -> Iterator[Bell]:
        bell = Bell()
        self._bells.add(bell)
        try:
            yield bell
        finally:
            self._bells.discard(bell)
