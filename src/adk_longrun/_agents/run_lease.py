"""How a `JobAgent` outside a harness takes turns with the runs of other processes."""

import asyncio
import math
import time
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from google.adk.agents import InvocationContext
from google.adk.events import Event
from google.adk.sessions import InMemorySessionService

from .._delivery import adk
from .._delivery.lease import Lease, LeaseLost
from .._delivery.ledger import mark_of
from .._delivery.updates import Delivery
from .._model.marks import Update
from .._model.record import Scope
from .._runtime.board import Board

#: An update is stored without another look at the session if the last one is this recent.
_FRESH_SECONDS = 0.01

_newest: "weakref.WeakValueDictionary[Scope, RunLease]" = weakref.WeakValueDictionary()


class RunLease:
    """The agents of one run share it, and it is held while any branch is in a turn.

    A runner stores the user's message before any agent can ask for the lease. So the holder looks
    for such a message before each write, and leaves the session to the run that sent it.
    """

    def __init__(self, ctx: InvocationContext, delivery: Delivery) -> None:
        #: Whether a newer run, or a process that found this one frozen, has the session now.
        self.superseded = False
        #: Whether the last holder was cut off, and may have left a result unread.
        self.took_over = False
        self._service, self.session = ctx.session_service, ctx.session
        self._board: Board = delivery.board
        # No other process can see a session in memory, and a harness has a lease of its own.
        self._is_needed = not (
            delivery.desk.pushing or isinstance(ctx.session_service, InMemorySessionService)
        )
        self._lease: Lease | None = None
        self._branches: set[str | None] = set()
        self._changing = asyncio.Lock()
        self._looked_at, self._exists = -math.inf, True
        self.loop = asyncio.get_running_loop()

    @staticmethod
    async def of(ctx: InvocationContext, delivery: Delivery) -> "RunLease":
        older = _newest.get(delivery.board.scope)
        if older and older.session is ctx.session:
            return older
        _newest[delivery.board.scope] = newer = RunLease(ctx, delivery)
        if older and older.loop is newer.loop:
            await older.release()
        return newer

    async def take(self, branch: str | None, *, urgent: bool, seconds: float = math.inf) -> bool:
        """Hold the lease, with the snapshot up to date. False if that took too long."""
        if not self._is_needed:
            return True
        was_held = self._lease is not None
        if (holds := await self._hold(branch, urgent, seconds)) and not was_held:
            await self._catch_up()
        return holds

    async def _hold(self, branch: str | None, urgent: bool, seconds: float = math.inf) -> bool:
        async with self._changing:
            if not self._lease:
                lease = Lease(self._board)
                try:
                    if await lease.take(lambda: urgent, seconds):
                        self._lease, self.took_over = lease, lease.took_over
                finally:
                    if self._lease is not lease:
                        await lease.release()
                if not self._lease:
                    return False
                await lease.fence(self._service, self.session)
            self._branches.add(branch)
        return True

    async def before_storing(self, event: Event, branch: str | None) -> None:
        if event.partial or not self._is_needed:
            return
        await self._hold(branch, urgent=True)
        if lease := self._lease:
            try:
                await lease.check()
            except LeaseLost:
                self.superseded = True
            is_looked_at = self._is_fresh() and isinstance(mark_of(event), Update)
            # Parallel branches write to the snapshot at the same time.
            if branch is None and not is_looked_at:
                await self._catch_up()

    async def session_exists(self) -> bool:
        """Bring the snapshot up to date, unless `take` has just done so."""
        if not self._is_fresh():
            self._exists = await adk.catch_up(self._service, self.session)
        return self._exists

    def _is_fresh(self) -> bool:
        return time.monotonic() < self._looked_at + _FRESH_SECONDS

    @contextmanager
    def stalled(self) -> Iterator[None]:
        """A client that stops reading holds the run still, which must not block other runs."""
        if lease := self._lease:
            lease.stalls += 1
        try:
            yield
        finally:
            self._looked_at = -math.inf  # The client may have written to the session in reply.
            if lease:
                lease.stalls -= 1

    @asynccontextmanager
    async def leaving(self, branch: str | None) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await self.leave(branch)

    async def leave(self, branch: str | None) -> None:
        self._branches.discard(branch)
        if not self._branches:
            await self.release()

    async def _catch_up(self) -> None:
        known = len(self.session.events)
        self._exists = await adk.catch_up(self._service, self.session)
        self._looked_at = time.monotonic()
        added = self.session.events[known:]
        self.superseded |= any(each.author == "user" and each.content for each in added)

    async def release(self) -> None:
        lease, self._lease, self.took_over = self._lease, None, False
        self._looked_at = -math.inf
        if lease:
            await lease.release()
