"""Writes the progress of all running jobs together, at a rate that the store can bear."""

import asyncio
import contextvars
import math
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol

from .._core.record import Activity, Record
from .job_cache import Wakeup

#: The least time between two writes that are not urgent.
_BATCH_SECONDS = 0.1

Report = tuple[Record, Activity]


class Reporting(Protocol):
    """An attempt, as the reporter sees it."""

    @property
    def report_seconds(self) -> float: ...

    def take_report(self) -> Report | None: ...


class Reporter:
    def __init__(
        self,
        write: Callable[[list[Report]], Awaitable[None]],
        in_background: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        self._write = write
        self._in_background = in_background
        self._due: dict[Reporting, float] = {}
        self._written_at: weakref.WeakKeyDictionary[Reporting, float] = weakref.WeakKeyDictionary()
        self._last_write = -math.inf
        #: Set while the writing task runs.
        self._wakeup: Wakeup | None = None

    def note(self, attempt: Reporting, urgent: bool, loop: asyncio.AbstractEventLoop) -> None:
        """Schedule a write of the attempt's progress. Safe from any thread."""
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self._note, attempt, urgent, context=contextvars.Context())

    def _note(self, attempt: Reporting, urgent: bool) -> None:
        earliest = self._written_at.get(attempt, -math.inf) + attempt.report_seconds
        due = -math.inf if urgent else max(earliest, 0)
        self._due[attempt] = min(due, self._due.get(attempt, math.inf))
        if self._wakeup is None:
            self._wakeup = Wakeup()
            self._in_background(self._write_until_quiet(self._wakeup))
        elif urgent or len(self._due) == 1 or earliest < self._last_write + _BATCH_SECONDS:
            self._wakeup.wake()

    async def _write_until_quiet(self, wakeup: Wakeup) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self._due:
                at = min(self._due.values())
                at = at if at == -math.inf else max(at, self._last_write + _BATCH_SECONDS)
                if at - loop.time() > 1e-3:
                    await wakeup.wait(at - loop.time())
                    continue
                self._last_write = now = loop.time()
                ready = [attempt for attempt, due in self._due.items() if due <= now + 1e-3]
                for attempt in ready:
                    del self._due[attempt]
                    self._written_at[attempt] = now
                reports = list(filter(None, (attempt.take_report() for attempt in ready)))
                if reports:
                    await self._write(reports)
        finally:
            self._wakeup = None
