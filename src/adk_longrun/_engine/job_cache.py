"""What one process knows of one session's jobs, and the means to wait for that to change."""

import asyncio
import math
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .._core.record import Activity, Record, Scope

#: The caches of the sessions that are open in this process, by `Scope.key`.
job_caches: "weakref.WeakValueDictionary[str, JobCache]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Wakeup:
    """Wakes one task, from any thread. A call while nobody waits is kept for the next wait."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()

    def wake(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._woken.set)

    async def wait(self, seconds: float = math.inf) -> bool:
        """Wait for a `wake`, or until the time is up. Returns whether it was woken."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                await self._woken.wait()
        was_woken = self._woken.is_set()
        self._woken.clear()
        return was_woken


class JobCache:
    """A session's undelivered jobs, kept current by the engine for as long as anyone holds it."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.loaded = False
        #: What delivery keeps for the session. It lives as long as the cache.
        self.memo: object = None
        #: Grows whenever a job comes or goes, or gains a call.
        self.generation = 0
        self._records: dict[str, Record] = {}
        self._versions: dict[str, int] = {}
        self._wakeups: dict[Wakeup, None] = {}  # In order, so that virtual time is repeatable.

    @staticmethod
    def of(scope: Scope) -> "JobCache":
        with _lock:
            return job_caches.setdefault(scope.key, JobCache(scope))

    def records(self) -> list[Record]:
        with _lock:
            return sorted(self._records.values(), key=lambda record: record.created_at)

    def record(self, job_id: str) -> Record | None:
        return self._records.get(job_id)

    def knows(self, job_id: str, version: int) -> bool:
        return version <= self._versions.get(job_id, -1)

    def post(self, record: Record) -> None:
        """Take in a copy of a record. Copies come in any order, and the newest stays."""
        with _lock:
            known = self._records.get(record.id)
            if self.knows(record.id, record.version):
                if not known or not self._take_activity(known, record.run.ticket, record.activity):
                    return
            else:
                self._versions[record.id] = record.version
                self._records[record.id] = record
                if known:
                    self._take_activity(record, known.run.ticket, known.activity)
                if record.delivery.delivered:
                    del self._records[record.id]
                if record.delivery.delivered or not known or known.calls != record.calls:
                    self.generation += 1
        self.wake()

    def _take_activity(self, record: Record, ticket: str | None, activity: Activity) -> bool:
        is_newer = record.held_by(ticket or "") and activity.serial > record.activity.serial
        if is_newer:
            self._records[record.id] = record.but(activity=activity)
        return is_newer

    def drop(self, job_id: str) -> None:
        """The job has been deleted."""
        with _lock:
            self._records.pop(job_id, None)
            self.generation += 1
        self.wake()

    def wake(self) -> None:
        for wakeup in list(self._wakeups):
            wakeup.wake()

    @contextmanager
    def wakeup(self) -> Iterator[Wakeup]:
        wakeup = Wakeup()
        self._wakeups[wakeup] = None
        try:
            yield wakeup
        finally:
            del self._wakeups[wakeup]


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    job_caches.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
