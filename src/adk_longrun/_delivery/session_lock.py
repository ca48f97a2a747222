"""The right to write to a session, for one turn at a time.

Within a process, the newest run supersedes the older ones. Between processes, and wherever a
harness or a live call has the session, a lease in the job store decides.
"""

import asyncio
import logging
import math
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from google.adk.errors import StaleSessionError
from google.adk.events import Event
from google.adk.sessions import BaseSessionService, InMemorySessionService, Session

from .. import _engine
from .._core.clock import timing
from .._core.errors import StoreError
from .._engine.job_cache import JobCache, Wakeup
from . import services
from .memo import memo_of
from .transcript import scope_of

if TYPE_CHECKING:
    from .._engine.engine import Engine

# How often a waiter asks for the lease again. A release wakes it, but an expiry does not.
_ASK_AGAIN_SECONDS = 0.5
# How long to keep trying the store, before the turn goes on without a lease.
_PATIENCE_SECONDS = 2
# Events come in bursts. Waiting this long lets one notification cover a whole burst.
_ANNOUNCE_SECONDS = 0.03
#: If the session was read this recently, an update is stored without reading it again.
_FRESH_SECONDS = 0.01

logger = logging.getLogger("adk_longrun")


class Superseded(Exception):
    """The turn is no longer ours to finish, as when another process has taken the session over."""


class SessionLock:
    """The lock of one run or one harness. All agents that write to the same snapshot share it.

    It is held while any of them is in a turn. The engine renews its lease from a thread, so that a
    tool which blocks the event loop does not lose it.

    Args:
        has_message: For a harness or a live session: whether a message waits in this process.
        suffix: Added to the lease's key, to lock other work than writing to the session.
    """

    def __init__(
        self,
        service: BaseSessionService,
        session: Session,
        has_message: Callable[[], bool] | None = None,
        suffix: str = "",
    ) -> None:
        self.service = service
        self.session = session
        self.is_harness = has_message is not None
        self.is_superseded = False
        #: A model error that a `JobAgent` has caught, so that its harness can retry the turn.
        self.deferred: Exception | None = None
        self.key = scope_of(session).key + suffix
        self._has_message = has_message or (lambda: False)
        self._cache = JobCache.of(scope_of(session))
        self._locks = memo_of(session).locks
        self._loop = asyncio.get_running_loop()
        self._looked_at = -math.inf
        #: The agents that are in a turn.
        self._holders: set[object] = set()
        #: Those of them that are suspended until the client reads their last event.
        self._stalls: Counter[object] = Counter()
        self._taking = asyncio.Lock()

        #: Identifies us as the lease's holder, from asking for it until releasing it. Each request
        #: makes a new one.
        self._token: str | None = None
        self._engine: Engine | None = None
        #: Keeps a request for the lease and its release in order, though they run in threads.
        self._in_store = threading.Lock()
        #: The task that runs `_notify_and_watch` while we have the lease.
        self._notifier: asyncio.Task[None] | None = None
        self._wakeup = Wakeup()
        self._renewed_at = -math.inf
        self._is_lost = False
        self._is_asked_for = False
        self._has_changed = False
        if not suffix:
            self._locks.add(self)

    @staticmethod
    def find(session: Session) -> "SessionLock | None":
        """The lock of the run that writes to this snapshot."""
        return next((each for each in memo_of(session).locks if each.session is session), None)

    async def begin_run(self, session: Session) -> None:
        """Adopt a new run's snapshot, and supersede this process's older runs of the session."""
        self.session = session
        if not self.is_superseded:
            for older in self._other_runs():
                await older.supersede()

    def _other_runs(self) -> "list[SessionLock]":
        return [each for each in self._locks if each is not self and not each.is_harness]

    async def supersede(self) -> None:
        """End this lock's run, because a newer run has the session."""
        self.is_superseded = True
        self._cache.wake()
        if self._loop is asyncio.get_running_loop():
            await self._release_lease()

    @property
    def is_wanted(self) -> bool:
        """Whether a message, in any process, waits for the current turn to end."""
        return self._has_message() or self._is_asked_for or self._is_lost

    @property
    def is_shared(self) -> bool:
        """Whether this is a run outside a harness, and another runner may write to its session."""
        if self.is_harness:
            return False
        if isinstance(self.service, InMemorySessionService):
            return any(each.is_harness for each in self._locks)
        return True

    # Taking and releasing

    async def take(
        self, holder: object, *, urgent: bool = False, seconds: float = math.inf
    ) -> bool:
        """Wait for the lock. Returns False if somebody else still has it after `seconds`.

        If the request is `urgent`, a `wait` tool in the present holder's turn ends early. If the
        store is down, the turn goes on, guarded only by the session service's check for stale
        writes.
        """
        self._holders.add(holder)
        return await self._take_lease(urgent, self._loop.time() + seconds)

    async def try_lease(self) -> bool:
        """For a `suffix`: take the lease if it is free. Call `release(None)` afterwards."""
        self._holders.add(None)
        self._engine = await _engine.serving(self._cache)
        self._token = secrets.token_hex(8)
        return await self._ask(self._engine, self._token, urgent=False) != "refused"

    async def _take_lease(self, urgent: bool, give_up_at: float = math.inf) -> bool:
        async with self._taking:
            is_needed = self._cache.loaded and (self.is_harness or self.is_shared)
            if self._token or self.is_superseded or not (is_needed and self._holders):
                return True
            services.retry_appends(self.service)
            services.end_jobs_on_delete(self.service)
            self._token = token = secrets.token_hex(8)
            try:
                if self.is_harness:
                    for run in self._other_runs():
                        await run.share()
                outcome = await self._wait_for_lease(token, urgent, give_up_at)
                if outcome == "taken over":
                    await self._fence()
            except BaseException:
                # Otherwise another holder would see the token, and assume that we have the lease.
                await self._release_lease()
                raise
            if outcome == "refused" and token == self._token:
                self._token = None
                return False
            return True

    async def share(self) -> None:
        """Take the lease in mid-turn, because a harness has just opened the session.

        A run on in-memory sessions needs no lease while it is the only writer.
        """
        if self._loop is asyncio.get_running_loop() and not self._token:
            await self._take_lease(urgent=False)

    async def _wait_for_lease(self, token: str, urgent: bool, give_up_at: float) -> str:
        """Ask until the lease is ours, the time is up, or a newer run has released our token."""
        self._engine = engine = await _engine.serving(self._cache)
        wakeup = Wakeup()
        with engine.sessions.watch(self.key, wakeup) as watch:
            while token == self._token:
                version = watch.version
                outcome = await self._ask(engine, token, urgent or self._has_message())
                if outcome != "refused" or self._loop.time() >= give_up_at:
                    return outcome
                until = self._loop.time() + _ASK_AGAIN_SECONDS
                while watch.version == version and self._loop.time() + 1e-3 < until:
                    await wakeup.wait(until - self._loop.time())
        return "refused"

    async def _ask(self, engine: "Engine", token: str, urgent: bool) -> str:
        """Ask the store for the lease once. Returns the store's answer, or "unavailable"."""

        def take() -> str:
            with self._in_store:
                if token != self._token:
                    return "refused"
                asked_at = self._loop.time()
                outcome = engine.sessions.leases.take(self.key, token, engine.process_id, urgent)
                if outcome != "refused":
                    self._renewed_at = asked_at
                    self._is_lost = self._is_asked_for = False
                    if engine.sessions.keep(token, self):
                        engine.host.keep_leases()
                return outcome

        try:
            outcome = await engine.database.call(take, patience=_PATIENCE_SECONDS)
        except StoreError as error:
            logger.warning("Session %s has no lease: %s", self.session.id, error)
            return "unavailable"
        if token != self._token:
            return "refused"
        if outcome != "refused":
            self._wakeup = Wakeup()
            self._notifier = asyncio.create_task(self._notify_and_watch(engine, token))
        return outcome

    async def _fence(self) -> None:
        """After a takeover, store an empty event, so that the old holder's next write is stale."""
        while await self.catch_up():
            with suppress(StaleSessionError):
                fence = Event(author="user", invocation_id="takeover")
                await self.service.append_event(self.session, fence)
                return

    async def release(self, holder: object) -> None:
        self._holders.discard(holder)
        if not self._holders:
            await self._release_lease()

    async def _release_lease(self) -> None:
        engine = self._engine
        token = self._token
        notifier = self._notifier
        self._token = None
        self._notifier = None
        self._looked_at = -math.inf
        self._is_lost = self._is_asked_for = self._has_changed = False
        if notifier:
            notifier.cancel()
        if not (engine and token):
            return

        def release() -> None:
            with self._in_store:
                engine.sessions.let_go(token)
                engine.sessions.leases.release(self.key, token, _new_version())

        # The release is shielded from our caller's cancellation, or the next holder would have to
        # wait. If it fails, the lease expires.
        releasing = engine.database.call(release, patience=0)
        await asyncio.shield(asyncio.gather(releasing, return_exceptions=True))
        if notifier:
            await asyncio.wait([notifier])

    # Keeping the lease

    def is_due(self, token: str) -> bool:
        """Whether to renew the lease now. Called from the engine's thread."""
        if token != self._token or self._is_lost or not self._is_active:
            return False
        return self._loop.time() + 1e-3 >= self._renewed_at + timing.lease_renewal_seconds

    @property
    def _is_active(self) -> bool:
        holders = list(self._holders)
        return self._loop.is_running() and any(not self._stalls[each] for each in holders)

    def note_renewal(self, token: str, is_held: bool, is_asked_for: bool, age: float) -> None:
        """Record the result of a renewal that was sent `age` seconds ago. Safe from any thread."""
        if token != self._token:
            return
        was_wanted = self._is_lost or self._is_asked_for
        self._renewed_at = self._loop.time() - age
        self._is_lost = not is_held
        self._is_asked_for = is_asked_for
        if was_wanted != (self._is_lost or self._is_asked_for):
            self._cache.wake()

    @contextmanager
    def stalled(self, holder: object) -> Iterator[None]:
        """Wraps a yield to the client.

        The lease is not renewed for a client that has stopped reading.
        """
        self._stalls[holder] += 1
        try:
            yield
        finally:
            self._looked_at = -math.inf  # The client may have written to the session in reply.
            self._stalls[holder] -= 1

    async def _notify_and_watch(self, engine: "Engine", token: str) -> None:
        """Notify other processes of our events, and learn at once when one wants the lease."""
        wakeup = self._wakeup
        with engine.sessions.watch(self.key, wakeup) as watch:
            while True:
                await wakeup.wait()
                if self._has_changed:
                    await asyncio.sleep(_ANNOUNCE_SECONDS)
                    self._has_changed = False
                    watch.version = _new_version()
                    with suppress(StoreError):
                        await engine.sessions.leases.announce.once(self.key, token, watch.version)
                if watch.take_news() and self._is_active:
                    await self._renew()

    def announce(self) -> None:
        """Tell the session's readers, in any process, that it has a new event."""
        if self._notifier:
            self._has_changed = True
            self._wakeup.wake()

    async def _renew(self) -> None:
        if self._engine and self._token and self._notifier and not self._is_lost:
            with suppress(StoreError):
                await self._engine.sessions.renew.once({self._token: self})

    async def is_lost(self) -> bool:
        await self._renew()
        return self._is_lost

    async def check(self) -> None:
        """Raise `Superseded` if the session is no longer ours. Call it before each write."""
        if self._loop.time() > self._renewed_at + 2 * timing.lease_renewal_seconds:
            await self._renew()
        if self.is_superseded:
            raise Superseded("A newer run has taken this session over, so this turn ends.")
        if self._is_lost:
            raise Superseded("Another process has taken this session over, so this turn ends.")

    # The snapshot

    async def catch_up(self) -> bool:
        """Read what others have written. False means that the session has been deleted.

        A runner stores a message before any agent can ask for the lock. So a new message here means
        that a newer run has begun, and supersedes this one.
        """
        known = len(self.session.events)
        exists = await services.catch_up(self.service, self.session)
        self._looked_at = self._loop.time()
        added = self.session.events[known:]
        if not self.is_harness and any(each.author == "user" and each.content for each in added):
            self.is_superseded = True
        return exists

    @property
    def is_fresh(self) -> bool:
        return self._loop.time() < self._looked_at + _FRESH_SECONDS


def _new_version() -> int:
    return secrets.randbits(52) + 1
