"""Lets processes share sessions: it renews this process's leases, and passes on others' notices."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Protocol

from .._core import clock
from .._core.errors import StoreError
from .._core.offloading import offloaded
from .._core.queries import Change
from .._store.database import Database
from .._store.leases import Leases
from .._store.session_work import SessionWork
from .._store.transaction import Transaction
from .job_cache import Wakeup

# A notice is lost only when a connection breaks, so the table need not be read often.
_RESYNC_SECONDS = 5
_CLOCK_SLACK_SECONDS = 10
_PRUNE_SECONDS = 3600
#: How often to look for leases that are due, while this process has any.
_RENEWAL_CHECK_SECONDS = 0.5


class Leaseholder(Protocol):
    """The holder of a lease. The store knows it by a token."""

    key: str

    def is_due(self, token: str) -> bool: ...

    def note_renewal(self, token: str, is_held: bool, is_asked_for: bool, age: float) -> None: ...


class SessionWatch:
    """Wakes a task when another writer announces something about a session."""

    def __init__(self, wakeup: Wakeup) -> None:
        self.wakeup = wakeup
        #: The last version of the session that was seen. A notice with the same one is ignored.
        self.version = 0
        self._has_news = False

    def on_change(self, version: int) -> None:
        """Version 0 stands for a new message, which always wakes the task."""
        if not version or version != self.version:
            self.version = version or self.version
            self._has_news = True
            self.wakeup.wake()

    def take_news(self) -> bool:
        has_news = self._has_news
        if has_news:  # Otherwise this could clear what another thread has just set.
            self._has_news = False
        return has_news


class SharedSessions:
    def __init__(
        self, database: Database, write: Callable[[], AbstractContextManager[Transaction]]
    ) -> None:
        self.database = database
        self.leases = Leases(database, write)
        self.owed = SessionWork(database, write)
        #: False for the in-memory store of virtual time, which no other process can reach.
        self.is_shared = not database.is_sqlite or bool(database.url.database)
        #: Woken whenever any job has changed.
        self.sweepers: list[Wakeup] = []
        self._watches: dict[str, list[SessionWatch]] = {}
        self._resynced_at = clock.now()
        self._pruned_at = -math.inf
        self._leaseholders = weakref.WeakValueDictionary[str, Leaseholder]()
        self._lock = threading.Lock()

    def keep(self, token: str, holder: Leaseholder) -> bool:
        """Have `renew_due` renew this lease. Returns whether it is the process's only one."""
        with self._lock:
            self._leaseholders[token] = holder
            return len(self._leaseholders) == 1

    def let_go(self, token: str) -> None:
        with self._lock:
            self._leaseholders.pop(token, None)

    def renew_due(self) -> float:
        """Renew the leases that are due. Returns the seconds until it should be called again."""
        with self._lock:
            holders = dict(self._leaseholders)
        due = {token: holder for token, holder in holders.items() if holder.is_due(token)}
        if due:
            with suppress(StoreError):  # The engine logs an outage.
                self.renew.blocking(due)
        return _RENEWAL_CHECK_SECONDS if holders else math.inf

    @offloaded
    def renew(self, holders: dict[str, Leaseholder]) -> None:
        asked_at = clock.now()
        wanted = self.leases.renew({token: holder.key for token, holder in holders.items()})
        age = max(clock.now() - asked_at, 0)
        for token, holder in holders.items():
            holder.note_renewal(token, token in wanted, wanted.get(token, False), age)

    @contextmanager
    def watch(self, key: str, wakeup: Wakeup) -> Iterator[SessionWatch]:
        watch = SessionWatch(wakeup)
        with self._lock:
            self._watches.setdefault(key, []).append(watch)
        try:
            yield watch
        finally:
            with self._lock:
                self._watches[key].remove(watch)
                if not self._watches[key]:
                    del self._watches[key]

    def on_change(self, change: Change) -> None:
        if change.topic == "session":
            with self._lock:
                for watch in self._watches.get(change.scope_key, ()):
                    watch.on_change(change.version)
        elif change.topic == "job":
            for wakeup in list(self.sweepers):
                wakeup.wake()
        elif change.topic == "resync":
            with suppress(StoreError):  # The next resync tries again.
                self._resync_and_prune(clock.now())

    def _resync_and_prune(self, now: float) -> None:
        if now >= self._resynced_at + _RESYNC_SECONDS:
            since = self._resynced_at - _CLOCK_SLACK_SECONDS
            for change in self.leases.changed_since(since) if self._watches else ():
                if change.version:
                    self.on_change(change)
            self._resynced_at = now
        if now >= self._pruned_at + _PRUNE_SECONDS:
            self.owed.prune()
            self._pruned_at = now
