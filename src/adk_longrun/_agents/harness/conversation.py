"""`Conversation`: one session, with one writer."""

import asyncio
import json
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Self

from google.adk.agents import BaseAgent, InvocationContext, RunConfig
from google.adk.agents.invocation_context import new_invocation_context_id
from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.sessions import Session
from google.genai import types

from ..._delivery import adk
from ..._delivery.events import line_event, response_event, response_part, speech, status_line
from ..._delivery.ledger import (
    FINAL_SPELLINGS,
    Call,
    from_model,
    mark_of,
    scope_of,
    status_of,
    text_of,
)
from ..._delivery.updates import Delivery, Followed
from ..._model import clock
from ..._model.text import one_line
from ..._runtime.board import Board
from .plugin import HarnessPlugin
from .routing import runner_for

_MAX_UNREAD_TURNS = 1000
_CLOSE_SECONDS = 5

logger = logging.getLogger("adk_longrun")


@dataclass
class Turn:
    """The events that one message or update added to the conversation."""

    events: list[Event] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The model's words, without status lines or thoughts."""
        return "\n".join(filter(None, (text_of(each) for each in self.events if from_model(each))))


class Conversation:
    """A session under a `Harness`. Its sends, injections and pushed updates take turns."""

    def __init__(
        self, runner: Runner, session: Session, plugin: HarnessPlugin, run_config: RunConfig | None
    ) -> None:
        self.session_id = session.id
        self._runner, self._plugin, self._run_config = runner, plugin, run_config
        self._board = Board.of(scope_of(session))
        self._delivery = self._delivery_for(session)
        self._writing = asyncio.Lock()
        self._unread: deque[Turn] = deque(maxlen=_MAX_UNREAD_TURNS)
        self._readable = asyncio.Event()
        self._closed = False
        self._on_close: Callable[[], object] = lambda: None
        self._pusher: asyncio.Task[None] | None = None

    @classmethod
    async def _open(cls, *args: Any) -> Self:
        self = cls(*args)
        await self._delivery.load()
        self._pusher = asyncio.create_task(self._push_updates())
        return self

    async def send(self, text: str) -> Turn:
        """Send the user's message, and return the turn that answers it."""
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"A message must be text that is not blank, not {text!r}.")
        async with self._next_in_line():
            return await self._run(Turn(), message=types.Part(text=text))

    async def pending(self) -> list[Call]:
        """The open long-running calls in call order, each with `id`, `name` and `args`."""
        app, user, session_id = self._board.scope
        session = await self._runner.session_service.get_session(
            app_name=app, user_id=user, session_id=session_id
        )
        return _open_calls(self._delivery_for(session)) if session else []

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
        known = self._delivery.ledger.calls.get(call_id)
        if known and _is_old_news(known, response, closes):
            return None
        async with self._next_in_line():
            await self._catch_up()
            call, open_calls = self._delivery.ledger.calls.get(call_id), _open_calls(self._delivery)
            if call is None or not (call.long_running or call.job_id or call in open_calls):
                listed = ", ".join(f"{each.id} ({each.name})" for each in open_calls) or "none"
                raise ValueError(
                    f"There is no long-running call {call_id!r}. Open calls: {listed}."
                )
            if call not in open_calls or _is_old_news(call, response, closes):
                return None
            return await self._inject(call, response, closes)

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
            self._closed = True
            self._readable.set()
            self._on_close()
            pusher.cancel()
            await asyncio.wait([pusher])

    def _delivery_for(self, session: Session) -> Delivery:
        return Delivery(session, self._board, self._runner.artifact_service)

    async def _catch_up(self) -> None:
        await adk.catch_up(self._runner.session_service, self._delivery.session)

    @asynccontextmanager
    async def _next_in_line(self) -> AsyncIterator[None]:
        """Become the session's writer. While we queue, a `wait` in the current turn ends."""
        self._board.queued += 1
        if self._writing.locked():
            self._board.ring()
        try:
            await self._writing.acquire()
        finally:
            self._board.queued -= 1
        try:
            if self._closed:
                raise RuntimeError("This conversation is closed.")
            yield
        finally:
            self._writing.release()
            self._board.ring()

    async def _inject(self, call: Call, response: dict[str, Any], closes: bool) -> Turn:
        if call.name in adk.CLIENT_REQUESTS:
            return await self._run(Turn(), message=response_part(call, response))
        if results := await self._delivery.answer(call.id, response):
            return await self._deliver(Turn(), results)
        jobs = [job for job in self._delivery.followed() if call in job.calls]
        closes = closes and not jobs  # Only its own end closes a job's call.
        line = jobs[0].line() if jobs else status_line(call.name, call.id, response)
        if closes and not isinstance(self._runner.agent, BaseAgent):
            # A workflow moves on only for a response that arrives as the message.
            closing = line_event(call.event, [line], closes=call.id)
            return await self._run(Turn(), message=response_part(call, response), then=closing)
        events = [response_event(call, response, final=closes), line_event(call.event, [line])]
        return await self._turn_on(Turn(), events, closes)

    async def _deliver(self, turn: Turn, updates: list[Followed]) -> Turn:
        events = await self._delivery.events(updates)
        return await self._turn_on(turn, events, any(job.record.final for job in updates))

    async def _turn_on(self, turn: Turn, events: list[Event], final: bool) -> Turn:
        """Store an update's events, and give the agent that made the call a turn."""
        invocation_id = new_invocation_context_id()
        await self._append(turn, events, invocation_id)
        # A pipeline moves on when the last of its step's calls has closed.
        author = events[-1].author
        final = final and not any(
            call.event.author == author for call in _open_calls(self._delivery)
        )
        return await self._run(
            turn, runner=runner_for(self._runner, events[-1], final), on=events[-1]
        )

    async def _append(self, turn: Turn, events: list[Event], invocation_id: str) -> None:
        for event in events:
            event.invocation_id, event.timestamp = invocation_id, Event(author="").timestamp
            await self._runner.session_service.append_event(self._delivery.session, event)
            turn.events.append(event)

    async def _run(
        self,
        turn: Turn,
        *,
        runner: Runner | None = None,
        message: types.Part | None = None,
        on: Event | None = None,
        then: Event | None = None,
    ) -> Turn:
        """Run the agent for a `message` (with `then` stored after it), or `on` a stored line."""

        async def before_run(ctx: InvocationContext) -> None:
            # The run's snapshot becomes ours, which saves loading the session for each update.
            self._delivery = self._delivery_for(ctx.session)
            if on:
                ctx.user_content = on.content
            if then:
                await self._append(turn, [then], ctx.invocation_id)

        board = self._board
        run = (runner or self._runner).run_async(
            user_id=board.scope.user,
            session_id=self.session_id,
            invocation_id=on.invocation_id if on else None,
            new_message=types.Content(role="user", parts=[message]) if message else None,
            run_config=self._run_config,
        )
        self._plugin.before_run[board.scope], board.pushing = before_run, True
        try:
            async with aclosing(run) as events:
                async for event in events:
                    if not event.partial:
                        turn.events.append(event)
        finally:
            self._plugin.before_run.pop(board.scope, None)
            board.pushing = False
        await self._finish(turn)
        return turn

    async def _finish(self, turn: Turn) -> None:
        """Do for a plain agent what a `JobAgent` has done within its turn."""
        if last := next((event for event in reversed(turn.events) if event.content), None):
            if spoken := speech(last):
                await self._append(turn, [spoken], last.invocation_id)
            elif from_model(last) and not mark_of(last):
                seen = await self._delivery.events(self._delivery.shown_finals(), seen=True)
                await self._append(turn, seen, last.invocation_id)
        await self._delivery.settle()

    async def _push_updates(self) -> None:
        with self._board.bell() as bell:
            async with self._writing:
                await self._push(self._take_missed_turn)
            while not self._closed:  # ADK can swallow a cancellation while it cleans up a run.
                if self._writing.locked() or self._is_asking():
                    await bell.wait()
                    continue
                await self._delivery.wait(bell)
                if self._delivery.due():
                    async with self._writing:
                        worked = await self._push(self._push_due)
                    if not worked:
                        await asyncio.sleep(1)

    def _is_asking(self) -> bool:
        """Answering a confirmation makes ADK forget, for that turn, whatever came in between."""
        return any(call.name in adk.CLIENT_REQUESTS for call in self._delivery.ledger.unanswered())

    async def _push_due(self, turn: Turn) -> None:
        await self._catch_up()
        if not self._is_asking() and (updates := self._delivery.next_turn()):
            await self._deliver(turn, updates)

    async def _take_missed_turn(self, turn: Turn) -> None:
        """A crash can fall between storing an update and the model's turn on it."""
        events = [event for event in self._delivery.ledger.events if event.content][-2:]
        marks = [mark_of(event) for event in events]
        if marks and "final" in marks[-1]:
            [answer] = events[-1].get_function_responses()
            name = marks[-1].get("job") or answer.id or ""
            line = status_line(answer.name or "", name, answer.response or {})
            await self._turn_on(turn, [line_event(events[-1], [line])], marks[-1]["final"])
        elif len(marks) == 2 and "final" in marks[0] and marks[1] == {"line": True}:
            runner = runner_for(self._runner, events[1], marks[0]["final"])
            await self._run(turn, runner=runner, on=events[1])
        await self._delivery.settle()

    async def _push(self, step: Callable[[Turn], Coroutine[Any, Any, None]]) -> bool:
        """Nobody awaits a pushed turn, so its failure is reported as the turn's last event."""
        turn, worked = Turn(), True
        try:
            await step(turn)
        except Exception as error:
            worked, cause = False, one_line(str(error))
            logger.error("An update of session %s failed: %s", self.session_id, cause)
            if turn.events and not turn.events[-1].error_code:
                author, code = turn.events[-1].author, type(error).__name__
                turn.events.append(Event(author=author, error_code=code, error_message=cause))
        if turn.events:
            self._unread.append(turn)
            self._readable.set()
        return worked


def _open_calls(delivery: Delivery) -> list[Call]:
    owed = {call.id for job in delivery.followed() for call in job.calls}
    calls = delivery.ledger.calls.values()
    return [
        call
        for call in calls
        if call.id in owed or (call.long_running and not call.closed and not call.job_id)
    ]


def _is_old_news(call: Call, response: dict[str, Any], closes: bool) -> bool:
    if not (call.long_running or call.job_id):
        return False
    return call.closed or (response in call.responses and (not closes or bool(call.job_id)))
