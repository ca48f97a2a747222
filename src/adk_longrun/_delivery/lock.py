"""The right to write to a session, for one turn at a time."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from google.adk.errors import StaleSessionError
from google.adk.events import Event
from google.adk.sessions import BaseSessionService, InMemorySessionService, Session

from .._runtime.job_cache import JobCache
from . import services
from .lease import Lease, Superseded
from .memo import memo_of
from .transcript import scope_of

#: An update is stored without another look at the session if the last one is this recent.
_FRESH_SECONDS = 0.01


class SessionLock:
    """A run's lock on a session, or a harness's. All agents that write to one snapshot share it.

    It is held while any of them is in a turn. Within a process, the newest run supersedes the
    older ones. Between processes, and between harnesses, a lease decides.

    Args:
        has_mail: For a harness, whether a message waits in this process.
    """

    def __init__(
        self,
        service: BaseSessionService,
        session: Session,
        has_mail: Callable[[], bool] | None = None,
    ) -> None:
        self.service, self.session = service, session
        self.is_harness, self.is_superseded = has_mail is not None, False
        #: A model's error that a `JobAgent` has left for its harness to act on.
        self.deferred: Exception | None = None
        self._has_mail = has_mail or (lambda: False)
        self._cache, self._loop = JobCache.of(scope_of(session)), asyncio.get_running_loop()
        self._holders: set[object] = set()
        self._lease: Lease | None = None
        self._changing = asyncio.Lock()
        self._looked_at = -math.inf
        memo_of(session).locks.add(self)

    @staticmethod
    def find(session: Session) -> "SessionLock | None":
        """The lock of the run that writes to this snapshot."""
        return next((each for each in memo_of(session).locks if each.session is session), None)

    async def begin_run(self, session: Session) -> None:
        """A run has loaded this snapshot, so that those of the older runs are stale."""
        self.session, locks = session, memo_of(session).locks
        older = [each for each in locks if each is not self and not each.is_harness]
        for each in () if self.is_superseded else older:
            await each.step_aside()

    async def step_aside(self) -> None:
        self.is_superseded = True
        self._cache.wake()
        if self._loop is asyncio.get_running_loop():
            await self._release_lease()

    @property
    def is_wanted(self) -> bool:
        """Whether a message, in any process, waits for the current turn to end."""
        return self._has_mail() or bool(self._lease and self._lease.is_wanted)

    @property
    def is_shared(self) -> bool:
        """Whether a runner in another process could write to the session at any time."""
        return not (self.is_harness or isinstance(self.service, InMemorySessionService))

    async def take(self, holder: object, *, urgent: bool = False) -> None:
        """If it is `urgent`, a `wait` in the turn of the present holder ends early."""
        self._holders.add(holder)
        async with self._changing:
            if self._lease or not self._cache.loaded or not (self.is_harness or self.is_shared):
                return
            services.make_appends_persist(self.service)
            services.end_jobs_on_delete(self.service)
            self._lease = lease = Lease(self._cache)
            await lease.take(lambda: urgent or self._has_mail())
            # After a takeover, write first. The old holder's snapshot is then stale, if it wakes.
            while lease.took_over and await self.catch_up():
                with suppress(StaleSessionError):
                    fence = Event(author="user", invocation_id="takeover")
                    await self.service.append_event(self.session, fence)
                    return

    async def release(self, holder: object) -> None:
        self._holders.discard(holder)
        if not self._holders:
            await self._release_lease()

    async def _release_lease(self) -> None:
        lease, self._lease, self._looked_at = self._lease, None, -math.inf
        if lease:
            await lease.release()

    async def catch_up(self) -> bool:
        """Read what others have written. False means that the session has been deleted.

        A runner stores a message before any agent can ask for the lock. So a run that finds one
        here leaves the session to the run that sent it.
        """
        known = len(self.session.events)
        exists = await services.catch_up(self.service, self.session)
        self._looked_at, added = time.monotonic(), self.session.events[known:]
        if not self.is_harness and any(each.author == "user" and each.content for each in added):
            self.is_superseded = True
        return exists

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() < self._looked_at + _FRESH_SECONDS

    async def check(self) -> None:
        """Call it before each write. Raises `Superseded`."""
        if self.is_superseded:
            raise Superseded("A newer run has taken this session over, so this turn ends.")
        if self._lease:
            await self._lease.check()

    async def is_lost(self) -> bool:
        return bool(self._lease and await self._lease.is_lost())

    def announce(self) -> None:
        """Tell the session's readers, in any process, that it has a new event."""
        if self._lease:
            self._lease.announce()

    @contextmanager
    def stalled(self) -> Iterator[None]:
        """A client that stops reading holds its run still, which must not block other runs."""
        if lease := None if self.is_harness else self._lease:
            lease.stalls += 1
        try:
            yield
        finally:
            self._looked_at = -math.inf  # The client may have written to the session in reply.
            if lease:
                lease.stalls -= 1
