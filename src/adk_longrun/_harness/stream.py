"""One session's events and job summaries, kept once for all of its readers in this process.

Each reader keeps only its position. So a slow one costs no memory, and misses no stored event.
"""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, suppress

from google.adk.events import Event
from google.adk.sessions import Session

from .. import _engine
from .._core.text import one_line
from .._delivery import services
from .._delivery.new_run import NewRun
from .state import HarnessState
from .summaries import Summaries, Summary

_KEPT_PIECES = 1000
_PROGRESS_SECONDS = 0.1
_RETRY_SECONDS = 2

logger = logging.getLogger("adk_longrun")


class Stream:
    def __init__(self, harness: HarnessState, transport: NewRun) -> None:
        self.readers: set[asyncio.Event] = set()
        self._harness = harness
        self._transport = transport
        self._cache = transport.backlog.cache
        self._reading = asyncio.Lock()
        self._follower: asyncio.Task[None] | None = None
        self._is_closed = False
        self._forget()

    def _forget(self) -> None:
        """Drop all that is kept. This is the state while nobody reads."""
        self._session: Session | None = None
        self._ids: set[str] = set()
        self._is_gone = False
        self._is_behind = True
        #: Partial events: each with a serial number, and the number of events that were stored
        #: before it.
        self._pieces: deque[tuple[int, int, Event]] = deque(maxlen=_KEPT_PIECES)
        self._serial = 0
        self._summaries = Summaries(self._transport)
        self._shown = dict[str, Summary]()

    async def read(
        self, after: str | None, is_over: Callable[[], bool]
    ) -> AsyncGenerator[Event | Summary, None]:
        """Yield the events after the one with the id `after`, and each change of a job.

        An id that is not in the session gives all its events, so that none is missed.
        """
        woken = asyncio.Event()
        self.readers.add(woken)
        try:
            self._follower = self._follower or self._harness.spawn(self._follow())
            await self._read_session()
            events = self._session.events if self._session else []
            position = next((n + 1 for n, each in enumerate(events) if each.id == after), 0)
            serial = max((n for n, at, _ in self._pieces if at < len(events)), default=0)
            seen: dict[str, Summary] = {}
            last_turns: dict[str, int] = {}
            turns = itertools.count()
            while True:
                woken.clear()
                pieces = [each for each in self._pieces if each[0] > serial and each[1] == position]
                if pieces:
                    for serial, _, piece in pieces:  # noqa: B007
                        yield piece
                elif position < len(events):
                    position += 1
                    yield events[position - 1]
                elif changed := [key for key, job in self._shown.items() if seen.get(key) != job]:
                    # Jobs take turns, or a busy one would hide the others from a slow reader.
                    job_id = min(changed, key=lambda key: last_turns.get(key, -1))
                    last_turns[job_id] = next(turns)
                    seen[job_id] = self._shown[job_id]
                    yield self._summaries.as_of_now(seen[job_id])
                elif self._is_gone or self._is_closed or is_over():
                    return
                else:
                    await woken.wait()
        finally:
            self.readers.discard(woken)
            if not self.readers and self._follower:
                self._follower.cancel()
                self._follower = None
                self._forget()

    async def add(self, event: Event) -> None:
        """Called by the turn that has just stored or streamed this event."""
        if not event.partial:
            await self.catch_up()
        elif event.content and self._session:
            self._serial += 1
            self._pieces.append((self._serial, len(self._session.events), event))
            self.wake_readers()

    async def catch_up(self) -> None:
        """Read new events for the readers.

        A failure only delays them, and does not fail the turn.
        """
        if self.readers:
            with suppress(Exception):
                await self._read_session()
            self._cache.wake()

    def close(self) -> None:
        self._is_closed = True
        self.wake_readers()

    def wake_readers(self) -> None:
        for woken in self.readers:
            woken.set()

    async def _read_session(self) -> None:
        async with self._reading:
            self._is_behind = True
            session = self._session
            config = services.since(session) if session else None
            fresh = await self._harness.session(self._cache.scope, config)
            if session is not self._session or not self.readers:
                return  # The last reader has left meanwhile.
            self._is_gone = fresh is None
            self._is_behind = False
            if fresh:
                self._session = session = session or fresh.model_copy(update={"events": []})
                session.events.extend(each for each in fresh.events if each.id not in self._ids)
                session.state = fresh.state
                self._ids.update(each.id for each in fresh.events)
        self.wake_readers()

    async def _follow(self) -> None:
        """Keep up with other processes' events and with the jobs.

        It wakes only on a notification.
        """
        watch = None
        with self._cache.wakeup() as wakeup, ExitStack() as stack:
            while True:
                try:
                    if self._cache.loaded and not watch:
                        sessions = (await _engine.get()).sessions
                        watch = stack.enter_context(sessions.watch(self._cache.scope.key, wakeup))
                        self._is_behind = True
                    if (watch and watch.take_news()) or self._is_behind:
                        await self._read_session()
                    if self._session and self._cache.loaded:
                        shown = self._shown
                        self._shown = await self._summaries.all(self._session)
                        if shown != self._shown:
                            self.wake_readers()
                            await asyncio.sleep(_PROGRESS_SECONDS)
                except Exception as error:
                    session = self._cache.scope.session
                    cause = one_line(str(error))
                    logger.warning("The readers of session %s are behind: %s", session, cause)
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    await wakeup.wait()
