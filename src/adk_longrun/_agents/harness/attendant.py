"""What a harness keeps in memory of one session: the line of its writers, and who is listening."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from google.adk.events import Event

from ..._delivery.lease import Lease
from ..._model import clock
from .audience import Audience
from .pusher import Pusher
from .writer import Writer

if TYPE_CHECKING:
    from .conversation import Conversation, Tray
    from .host import Host

_CLOSE_SECONDS = 5
#: How long a session stays open after its last message or reader.
IDLE_SECONDS = 60


class Busy(Exception):
    """Another process has the session's lease."""


class Attendant:
    def __init__(self, host: "Host", writer: Writer) -> None:
        self.host, self.writer = host, writer
        self.board, self._desk = writer.delivery.board, writer.delivery.desk
        self.scope = self.board.scope
        #: The one that `Harness.open` has given out, until it is closed.
        self.conversation: Conversation | None = None
        self.tray: Tray | None = None
        self.audience: Audience | None = None
        self.pusher = Pusher(self)
        #: Held for each turn, and whenever else the writer's snapshot is changed.
        self.writing = asyncio.Lock()
        self.is_closed = False
        #: Whether a visit is on its way that has yet to look in the inbox.
        self.expects_visit = False
        self._is_loaded = False
        self._lease: Lease | None = None
        self._listeners = 0
        self._used_at = -math.inf
        self._pushing: asyncio.Task[None] | None = None
        writer.before_writing, writer.after_event = self._before_writing, self._after_event

    async def load(self) -> None:
        if not self._is_loaded or (self.host.is_serving and not self.board.loaded):
            await self.writer.load(self.host.is_serving)
            self._is_loaded = True

    def seconds_open(self) -> float:
        """For how much longer the session gets every update, and not only results and questions."""
        has_jobs = any(not record.final for record in self.board.records())
        # Without `on_turn`, nothing else would push to an opened session that has been let go.
        if self._listeners or (self.conversation and (has_jobs or not self.host.has_on_turn)):
            return math.inf
        return self._used_at + IDLE_SECONDS - clock.now()

    def wake(self) -> None:
        """Somebody is using the session."""
        self._used_at = clock.now()
        if not self.is_closed and (self._pushing is None or self._pushing.done()):
            self._pushing = self.host.spawn(self.pusher.run())
        self.board.ring()

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._listeners += 1
        self.wake()
        try:
            yield
        finally:
            self._listeners -= 1
            self._used_at = clock.now()
            self.board.ring()

    async def events(
        self, after: str | None, is_over: Callable[[], bool] = lambda: False
    ) -> AsyncGenerator[Event | dict[str, Any], None]:
        await self.load()
        audience = self.audience = self.audience or Audience(self.host, self.writer)
        try:
            with self.listening():
                stops = lambda: self.is_closed or is_over()  # noqa: E731
                async with aclosing(audience.read(after, stops)) as items:
                    async for item in items:
                        yield item
        finally:
            if not audience.readers and self.audience is audience:
                self.audience = None

    @asynccontextmanager
    async def turn(self, *, urgent: bool, seconds: float = math.inf) -> AsyncIterator[None]:
        """Be the session's one writer. An `urgent` turn cuts short a `wait` in the one before it.

        If another process takes the session over, the block ends quietly. Raises `Busy` if the
        lease cannot be had in this many seconds.
        """
        await self._next_in_line(urgent)
        try:
            if self.is_closed:
                raise RuntimeError("This conversation is closed.")
            await self.load()
            if self.board.loaded:
                await self._take_lease(lambda: urgent or self._desk.queued > 0, seconds)
            if self.audience:
                await self.audience.catch_up()
            try:
                yield
            except Exception:  # A stale write, or `LeaseLost` as ADK has wrapped it.
                if not await self.has_lost_lease():
                    raise
        finally:
            try:
                lease, self._lease = self._lease, None
                if lease:
                    await lease.release()
            finally:
                self.writing.release()
                self.board.ring()
            if urgent and (self.conversation or self.host.is_serving):
                self.wake()

    async def _next_in_line(self, urgent: bool) -> None:
        self._desk.queued += urgent
        if urgent and self.writing.locked():
            self.board.ring()
        try:
            await self.writing.acquire()
        finally:
            self._desk.queued -= urgent

    async def _take_lease(self, urgent: Callable[[], bool], seconds: float = math.inf) -> None:
        self._lease = lease = Lease(self.board)
        if not await lease.take(urgent, seconds):
            raise Busy
        await lease.fence(self.host.runner.session_service, self.writer.delivery.session)

    async def has_lost_lease(self) -> bool:
        return bool(self._lease and await self._lease.is_lost())

    async def _before_writing(self) -> None:
        if self._lease:
            await self._lease.check()

    async def _after_event(self, event: Event) -> None:
        if not event.partial:
            if self._lease:
                self._lease.announce()
            elif self.board.loaded:  # A toolset has just started the session's first job.
                await self._take_lease(lambda: True)
        if self.audience:
            await self.audience.add(event)

    async def leave(self) -> None:
        """The conversation is being closed. Pushing stops, unless a reader came by another way."""
        async with self._between_turns():
            self._end_conversation()
            if self._pushing and not self.audience and not self.host.is_serving:
                self._pushing.cancel()
        self._used_at = -math.inf
        self.board.ring()
        if self._pushing and self._pushing.cancelling():
            await asyncio.wait([self._pushing])
            if self.conversation:  # It has been opened again meanwhile.
                self.wake()

    async def close(self) -> None:
        give_up = clock.now() + _CLOSE_SECONDS
        try:
            async with self._between_turns():
                pass
            await self.pusher.handover.wait(give_up - clock.now())
        finally:
            self.finish()

    def finish(self) -> None:
        self.is_closed = True
        self._end_conversation()
        if self.audience:
            self.audience.wake_readers()
        self.board.ring()

    def _end_conversation(self) -> None:
        if self.tray:
            self.tray.close()
        self.conversation = self.tray = None

    @asynccontextmanager
    async def _between_turns(self) -> AsyncIterator[None]:
        """A turn under way gets a moment to finish."""
        is_ours = False
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._next_in_line(urgent=True)
                is_ours = True
        try:
            yield
        finally:
            if is_ours:
                self.writing.release()
