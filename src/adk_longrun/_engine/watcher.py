"""Reads the change feed, and keeps this process's job caches and attempts current."""

import time

from .._core import clock
from .._core.queries import Change
from .._store.feed import open_feed
from .dispatcher import Dispatcher
from .job_cache import job_caches

_RESYNC_SECONDS = 5
#: Covers a slow commit, and the difference between two machines' clocks.
_OVERLAP_SECONDS = 10


class Watcher:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._feed = open_feed(dispatcher.store.database)
        self._synced_at = clock.now()
        self._resync_at = time.monotonic() + _RESYNC_SECONDS

    def read(self) -> float:
        """Apply the next notices.

        It reads all their jobs in one query, however many sessions wait.
        """
        dispatcher = self._dispatcher
        changes = [each for each in self._feed.read() if each.origin != dispatcher.store.origin]
        if time.monotonic() >= self._resync_at:
            changes.append(Change("resync"))
        try:
            self._refresh(changes)
        except Exception:
            self._resync_at = 0  # These notices are lost, so resync at once.
            raise
        for change in changes:
            dispatcher.notify(change)
        return 0

    def _refresh(self, changes: list[Change]) -> None:
        dispatcher = self._dispatcher
        now = clock.now()
        resyncs = any(change.topic == "resync" for change in changes)
        if resyncs and (job_caches or dispatcher.attempts):
            changes = changes + dispatcher.store.changed_since(self._synced_at - _OVERLAP_SECONDS)
        stale = {change.job_id for change in changes if self._is_news(change)}
        for record in dispatcher.store.get_many.blocking(list(stale)):
            dispatcher.publish(record)
        for change in changes:
            if change.topic == "deleted":
                dispatcher.forget(change)
        if resyncs:
            self._synced_at = now
            self._resync_at = time.monotonic() + _RESYNC_SECONDS

    def _is_news(self, change: Change) -> bool:
        cache = job_caches.get(change.scope_key)
        if change.topic == "activity":
            record = cache and cache.record(change.job_id)
            return bool(record and record.activity.serial < change.version)
        if change.topic != "job":
            return False
        return bool(cache and not cache.knows(change.job_id, change.version)) or any(
            not attempt.record or attempt.record.version < change.version
            for attempt in self._dispatcher.attempts_of(change.job_id)
        )

    def close(self) -> None:
        self._feed.close()
