"""Reads the change feed, and keeps this process's job_caches and attempts current."""

import time

from .._model import clock
from .._model.queries import Change
from .._store.feed import open_feed
from .engine import Engine
from .job_cache import job_caches

_RESYNC_SECONDS = 5
#: Covers a slow commit, and the difference between two machines' clocks.
_OVERLAP_SECONDS = 10


class Watcher:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._feed = open_feed(engine.store.database)
        self._synced_at, self._resync_at = clock.now(), time.monotonic() + _RESYNC_SECONDS

    def read(self) -> float:
        """One query at most, however many conversations wait."""
        engine = self._engine
        changes = [each for each in self._feed.read() if each.origin != engine.store.origin]
        if time.monotonic() >= self._resync_at:
            changes.append(Change("resync"))
        try:
            self._refresh(changes)
        except Exception:
            self._resync_at = 0  # These notices are lost.
            raise
        for change in changes:
            engine.notify(change)
        return 0

    def _refresh(self, changes: list[Change]) -> None:
        engine, now = self._engine, clock.now()
        resyncs = any(change.topic == "resync" for change in changes)
        if resyncs and (job_caches or engine.attempts):
            changes = changes + engine.store.changed_since(self._synced_at - _OVERLAP_SECONDS)
        stale = {change.job_id for change in changes if self._is_news(change)}
        for record in engine.store.get_many.blocking(list(stale)):
            engine.publish(record)
        for change in changes:
            if change.topic == "deleted":
                engine.forget(change)
        if resyncs:
            self._synced_at, self._resync_at = now, time.monotonic() + _RESYNC_SECONDS

    def _is_news(self, change: Change) -> bool:
        cache = job_caches.get(change.scope_key)
        if change.topic == "activity":
            record = cache and cache.record(change.job_id)
            return bool(record and record.activity.serial < change.version)
        if change.topic != "job":
            return False
        return bool(cache and not cache.knows(change.job_id, change.version)) or any(
            not attempt.record or attempt.record.version < change.version
            for attempt in self._engine.attempts_of(change.job_id)
        )

    def close(self) -> None:
        self._feed.close()
