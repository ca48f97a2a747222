"""Validates users' messages, and keeps those from the HTTP router until they are answered."""

from google.adk.events import Event
from google.genai import types
from pydantic import ValidationError

from .. import _adk, _engine
from .._delivery.loop import Cause, UserMessage
from .._delivery.new_run import NewRun, Turn, turn_in
from .._delivery.plan import FailedTry
from .._delivery.reading import is_empty, responds_in
from .._delivery.transcript import Transcript
from .outbox import Outbox
from .state import HarnessState

# A message is dropped after this many failed turns, or this many tries that a crash cut short,
# since it may be their cause.
_MAX_FAILURES = 3
_MAX_TRIES = 5


def as_content(message: object) -> types.Content:
    parts = message.parts if isinstance(message, types.Content) else None
    parts = [types.Part(text=message)] if isinstance(message, str) else parts
    content = types.Content(role="user", parts=parts)
    if is_empty(Event(author="user", content=content)):
        raise ValueError("A message must be text that is not blank, or a Content that holds some.")
    return content


class Inbox:
    """One session's messages that the router has accepted. They are kept in the job store."""

    def __init__(self, harness: HarnessState, outbox: Outbox, transport: NewRun) -> None:
        #: Whether the store may have a message. After a failure, the sweeper sets this again.
        self.has_message = False
        #: How many tries the current message has had, or 0 if none is being answered.
        self.tries = 0
        self._harness = harness
        self._outbox = outbox
        self._transport = transport
        self._scope = transport.backlog.cache.scope
        self._reads_a_result = False

    async def post(self, content: types.Content, message_id: str) -> None:
        """Store a message. A function response in it must answer an open request of ADK's."""
        parts = as_content(content).parts or []
        if 0 < sum(bool(part.function_response) for part in parts) < len(parts):
            raise ValueError("A message holds either answers or other parts, not both.")
        if await self._answers_no_request(content):
            raise ValueError("There is no open confirmation or credential request with that id.")
        engine = await _engine.get()
        text = content.model_dump_json(exclude_none=True)
        await engine.sessions.owed.accept(self._scope, message_id, text)
        self.has_message = True

    async def take(self) -> Cause | None:
        """Begin the turn of the oldest message, or go on where that turn stopped."""
        engine = await _engine.get()
        self.has_message = False
        message = await engine.sessions.owed.next_message(self._scope)
        if not message:
            return None
        self.tries = message.tries
        self._reads_a_result = bool(self._transport.backlog.unread())
        self._transport.begin(Turn(id=message.id), is_tagged=True)
        earlier = await self._stored() if message.tries > 1 else []
        self._transport.turn.events += earlier
        if _is_finished(earlier):
            return None
        if message.tries > _MAX_TRIES:
            await self._drop(f"The message was cut short {_MAX_TRIES} times, and is dropped.")
            return None
        if earlier:
            return earlier[0]
        try:
            content = types.Content.model_validate_json(message.content)
        except ValidationError:
            await self._drop("The message was damaged in the job store. Send it again.")
            return None
        self._transport.turn.cause = Event(author="user", content=content)
        # A double click sends the same confirmation twice.
        is_stale = await self._answers_no_request(content)
        return None if is_stale else UserMessage(content, sent_at=message.sent_at)

    async def end(self, failure: FailedTry | None) -> bool:
        """The message's turn has ended. False means that it stays in the inbox."""
        engine = await _engine.get()
        turn = self._transport.turn
        tries = self.tries
        self.tries = 0
        if failure and failure.kind == "superseded":
            return True
        if failure and failure.raised and not await self._has_error_event(failure.raised, tries):
            return False
        stored = (self._transport.backlog.transcript.updates.get(event.id) for event in turn.events)
        has_result = self._reads_a_result or any(each and each.mark.final for each in stored)
        for_on_turn = has_result and self._harness.has_on_turn
        await engine.sessions.owed.answered(self._scope, turn.id, for_on_turn)
        if for_on_turn:
            self._outbox.send(self._scope)
        self.has_message = True
        return True

    async def _answers_no_request(self, content: types.Content) -> bool:
        """Whether it holds a function response for which no request is open."""
        answers = [part.function_response for part in content.parts or () if part.function_response]
        session = await self._harness.session(self._scope) if answers else None
        calls = Transcript(session).unanswered() if session else ()
        asked = {(call.id, call.name) for call in calls if call.name in _adk.CLIENT_REQUESTS}
        return not asked.issuperset((each.id, each.name) for each in answers)

    async def _has_error_event(self, error: Exception, tries: int) -> bool:
        """Whether the session now has an error event for the turn, so that the user can try again.

        After `_MAX_FAILURES` tries, this stores such an event.
        """
        try:
            if any(event.error_code for event in (await self._stored())[-1:]):
                return True
            if tries >= _MAX_FAILURES:
                await self._drop(f"The message failed with {type(error).__name__}.")
        except Exception:  # The session service is down, which is not the message's fault.
            engine = await _engine.get()
            await engine.sessions.owed.refund_try(self._scope, self._transport.turn.id)
            return False
        return tries >= _MAX_FAILURES

    async def _drop(self, why: str) -> None:
        error = Event(
            author=self._harness.runner.agent.name, error_code="DROPPED", error_message=why
        )
        await self._transport.append([error], self._transport.context())

    async def _stored(self) -> list[Event]:
        """The current turn's events that are in the session."""
        session = await self._harness.session(self._scope)
        events = turn_in(session, self._transport.turn.id).events if session else []
        return [event for event in events if event.error_code != _adk.ABORTED]


def _is_finished(events: list[Event]) -> bool:
    """Whether these events of a turn include its end."""
    said = [event for event in events if event.content or event.error_code]
    if not said or said[-1].author == "user":
        return False
    last = said[-1]
    if last.get_function_calls():
        return any(call.name in _adk.CLIENT_REQUESTS for call in last.get_function_calls())
    is_status = bool(last.content and last.content.role == "user") and not responds_in(last)
    return bool(last.error_code) or (last.is_final_response() and not is_status)
