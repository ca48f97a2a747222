"""`Conversation`: one session, whose messages, injections and updates take turns."""

import asyncio
import json
import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from google.adk.events import Event
from google.genai import types

from ..._delivery import adk, retries
from ..._delivery.ledger import FINAL_SPELLINGS, Call, Stored, status_of
from ..._model import clock, marks
from ..._model.text import one_line
from .writer import Turn, Writer

_MAX_UNREAD_TURNS = 1000
_CLOSE_SECONDS = 5

logger = logging.getLogger("adk_longrun")


class Conversation:
    """A session under a `Harness`. Its sends, injections and pushed updates take turns."""

    def __init__(self, writer: Writer, on_close: Callable[[], object]) -> None:
        self.session_id = writer.delivery.session.id
        self._writer, self._on_close = writer, on_close
        self._board, self._desk = writer.delivery.board, writer.delivery.desk
        self._writing = asyncio.Lock()
        self._unread: deque[Turn] = deque(maxlen=_MAX_UNREAD_TURNS)
        self._readable = asyncio.Event()
        self._closed = False
        self._tries = retries.OwedTurn()
        self._pusher: asyncio.Task[None] | None = asyncio.create_task(self._push_updates())

    async def send(self, text: str) -> Turn:
        """Send the user's message, and return the turn that answers it."""
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"A message must be text that is not blank, not {text!r}.")
        async with self._next_in_line():
            await self._writer.say(turn := Turn(), types.Part(text=text))
            return turn

    async def pending(self) -> list[Call]:
        """The open long-running calls in call order, each with `id`, `name` and `args`."""
        return await self._writer.stored_calls()

    def jobs(self) -> list[dict[str, Any]]:
        """The payload and `name` of each open job, from memory. Poll it to draw progress."""
        records = [record for record in self._board.records() if not record.final]
        return [{"name": record.name, **record.payload(clock.now())} for record in records]

    async def inject(
        self, call_id: str, response: dict[str, Any], final: bool | None = None
    ) -> Turn | None:
        """Add a function response to a long-running call, and return the model's turn on it.

        `final` says whether it closes the call; by default its `status` does. Returns None, with
        no model call, for a repeat or for anything after the final one. Raises `ValueError` for
        an id that is not a long-running call of this session.
        """
        if not isinstance(response, dict):
            raise TypeError(f"A response must be a dict, not {type(response).__name__}.")
        try:  # As the session will give it back, so that a repeat is known after a restart too.
            response = json.loads(
                json.dumps(response, allow_nan=False, ensure_ascii=False).encode()
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"The response is not JSON: {error}.") from None
        closes = status_of(response) in FINAL_SPELLINGS if final is None else final
        # Look before queueing, so that what will be dropped does not cut a `wait` short.
        known = self._writer.delivery.ledger.calls.get(call_id)
        if known and _is_old_news(known, response, closes):
            return None
        async with self._next_in_line():
            await self._writer.catch_up()
            delivery = self._writer.delivery
            call, open_calls = delivery.ledger.calls.get(call_id), delivery.open_calls()
            if call is None or not (call.long_running or call.job_id or call in open_calls):
                listed = ", ".join(f"{each.id} ({each.name})" for each in open_calls) or "none"
                raise ValueError(
                    f"There is no long-running call {call_id!r}. Open calls: {listed}."
                )
            if call not in open_calls or _is_old_news(call, response, closes):
                return None
            await self._writer.inject(turn := Turn(), call, response, closes)
            return turn

    async def updates(self) -> AsyncIterator[Turn]:
        """The turns that jobs' updates have caused, each once, until the conversation is closed."""
        while self._unread or not self._closed:
            if self._unread:
                yield self._unread.popleft()
            else:
                self._readable.clear()
                await self._readable.wait()

    async def close(self) -> None:
        """Stop pushing to this session and free its memory. Its jobs go on."""
        if self._pusher is None:
            return
        pusher, self._pusher = self._pusher, None
        try:
            with suppress(TimeoutError):  # A turn under way gets a moment to finish.
                async with asyncio.timeout(_CLOSE_SECONDS), self._next_in_line():
                    pusher.cancel()
        finally:
            self._finish()
            pusher.cancel()
            await asyncio.wait([pusher])

    @asynccontextmanager
    async def _next_in_line(self) -> AsyncIterator[None]:
        """Become the session's writer. While we queue, a `wait` in the current turn ends."""
        self._desk.queued += 1
        if self._writing.locked():
            self._board.ring()
        try:
            await self._writing.acquire()
        finally:
            self._desk.queued -= 1
        try:
            if self._closed:
                raise RuntimeError("This conversation is closed.")
            yield
        finally:
            self._writing.release()
            self._board.ring()

    async def _push_updates(self) -> None:
        """Deliver what is due, and take each turn that is owed."""
        with self._board.bell() as bell:
            async with self._writing:  # A crash can fall between an update and the turn on it.
                if unread := self._writer.delivery.ledger.unread:
                    await self._push(unread[-1])
                await self._writer.delivery.settle()
            while not self._closed:  # ADK can swallow a cancellation while it cleans up a run.
                if self._writing.locked() or self._is_asking():
                    await bell.wait()
                    continue
                delivery, tries = self._writer.delivery, self._tries
                if not (delivery.unread() or delivery.due()):
                    tries.reset()
                await delivery.wait(bell, tries.seconds_left() if delivery.unread() else math.inf)
                is_owed = delivery.unread() and tries.seconds_left() < 1e-3
                if not self._writing.locked() and (is_owed or delivery.due()):
                    async with self._writing:
                        turn = await self._push()
                    if not turn.events and self._writer.delivery.due():  # Nothing could be stored.
                        await asyncio.sleep(min(tries.seconds_left(), 30))

    def _is_asking(self) -> bool:
        """An update's turn would come between a question to the client and its answer."""
        calls = self._writer.delivery.ledger.unanswered()
        return any(call.name in adk.CLIENT_REQUESTS for call in calls)

    async def _push(self, owed: Stored | None = None) -> Turn:
        """Nobody awaits a pushed turn, so its failure is reported as the turn's last event."""
        turn, writer, outage = Turn(), self._writer, False
        try:
            if not await writer.catch_up():
                logger.warning(
                    "Session %s was deleted, so its jobs are cancelled.", self.session_id
                )
                self._finish()
            elif self._is_asking():
                pass
            elif updates := writer.delivery.next_turn():
                await writer.deliver(turn, updates)
            elif owed := next(reversed(writer.delivery.unread()), owed):
                await writer.take_owed_turn(turn, owed)
        except Exception as error:
            cause, outage = one_line(str(error)), not writer.is_the_models(error)
            logger.error("An update of session %s failed: %s", self.session_id, cause)
            if turn.events and not turn.events[-1].error_code:
                author, code = turn.events[-1].author, type(error).__name__
                turn.events.append(Event(author=author, error_code=code, error_message=cause))
        outage |= any(event.error_code in retries.TRANSIENT for event in turn.events)
        self._tries.note(outage=outage)
        if turn.events:
            self._unread.append(turn)
            self._readable.set()
        return turn

    def _finish(self) -> None:
        if not self._closed:
            self._closed = True
            self._readable.set()
            self._on_close()


def _is_old_news(call: Call, response: dict[str, Any], closes: bool) -> bool:
    if not (call.long_running or call.job_id):
        return False
    is_repeat = response in call.responses or marks.digest(response) in call.digests
    return call.closed or (is_repeat and (not closes or bool(call.job_id)))
