"""Users' messages: what one may hold, and the inbox that keeps it until it has been answered."""

import logging
from typing import TYPE_CHECKING

from google.adk.events import Event
from google.genai import types

from ... import _runtime
from ..._delivery import adk
from ..._delivery.ledger import Ledger, is_empty, responds_in
from ..._model.text import one_line
from .handover import turn_in
from .writer import Turn

if TYPE_CHECKING:
    from .attendant import Attendant

# A message may itself be what makes its turn fail, or what crashes its process.
_MAX_FAILURES = 3
_MAX_TRIES = 5
# ADK notes this when a run is cancelled, as it is when its server stops.
_ABORTED = "INVOCATION_ABORTED"

logger = logging.getLogger("adk_longrun")


def as_content(message: object) -> types.Content:
    parts = message.parts if isinstance(message, types.Content) else None
    parts = [types.Part(text=message)] if isinstance(message, str) else parts
    content = types.Content(role="user", parts=parts)
    if is_empty(Event(author="user", content=content)):
        raise ValueError("A message must be text that is not blank, or a Content that holds some.")
    return content


async def post(attendant: "Attendant", content: types.Content, message_id: str) -> None:
    """Put a client's message in the inbox. It may answer only what ADK has asked the client."""
    scope, parts = attendant.scope, as_content(content).parts or []
    if 0 < sum(bool(part.function_response) for part in parts) < len(parts):
        raise ValueError("A message holds either answers or other parts, not both.")
    if await _answers_nothing(attendant, content):
        raise ValueError("There is no open confirmation or credential request with that id.")
    engine = await _runtime.get()
    text = content.model_dump_json(exclude_none=True)
    await engine.call(engine.sessions.owed.accept, scope, message_id, text)


async def _answers_nothing(attendant: "Attendant", content: types.Content) -> bool:
    """Whether it answers a request that has been answered or talked past, or was never made."""
    answers = [part.function_response for part in content.parts or () if part.function_response]
    session = await attendant.host.session(attendant.scope) if answers else None
    calls = Ledger(session).unanswered() if session else ()
    asked = {(call.id, call.name) for call in calls if call.name in adk.CLIENT_REQUESTS}
    return not asked.issuperset((each.id, each.name) for each in answers)


async def answer_next(attendant: "Attendant") -> bool:
    """Take the turn of the oldest message, as the writer. False if there is none.

    If this raises, the message is still in the inbox, and its turn will go on where it stopped.
    """
    engine, writer, scope = await _runtime.get(), attendant.writer, attendant.scope
    owed = engine.sessions.owed
    if not (message := await engine.call(owed.next_message, scope)):
        return False
    turn = writer.tags_turn = Turn(id=message.id)
    content = types.Content.model_validate_json(message.content)
    reads_a_result = bool(writer.delivery.unread())
    earlier = await _stored(attendant, turn) if message.tries > 1 else []
    try:
        if _is_finished(earlier):
            pass
        elif message.tries > _MAX_TRIES:
            await writer.give_up(
                turn, f"The message was cut short {_MAX_TRIES} times, and is dropped."
            )
        elif earlier:
            await writer.resume(turn, earlier[0])
        elif not await _answers_nothing(attendant, content):  # It may be a double click's second.
            await writer.say(turn, content, sent_at=message.sent_at)
    except Exception as error:
        if not await _is_told_of(error, attendant, turn, message.tries):
            raise
        logger.error("A message of session %s failed: %s", scope.session, one_line(str(error)))
    updates = writer.delivery.ledger.updates
    stored = (updates.get(event.id) for event in [*earlier, *turn.events])
    reads_a_result |= any(each and each.mark.final for each in stored)
    for_on_turn = reads_a_result and attendant.host.has_on_turn
    await engine.call(owed.answered, scope, message.id, for_on_turn)
    if for_on_turn:
        attendant.pusher.handover.start()
    return True


async def _is_told_of(error: Exception, attendant: "Attendant", turn: Turn, tries: int) -> bool:
    """Whether the session now says that the turn failed, so that the user may send it again."""
    try:
        if any(event.error_code for event in (await _stored(attendant, turn))[-1:]):
            return True
        if tries >= _MAX_FAILURES:
            await attendant.writer.give_up(turn, f"The message failed with {type(error).__name__}.")
    except Exception:  # The session service is down, which is not the message's fault.
        engine = await _runtime.get()
        await engine.call(engine.sessions.owed.refund_try, attendant.scope, turn.id)
        return False
    return tries >= _MAX_FAILURES


async def _stored(attendant: "Attendant", turn: Turn) -> list[Event]:
    session = await attendant.host.session(attendant.scope)
    events = turn_in(session, turn.id).events if session else []
    return [event for event in events if event.error_code != _ABORTED]


def _is_finished(events: list[Event]) -> bool:
    said = [event for event in events if event.content or event.error_code]
    if not said or said[-1].author == "user":
        return False
    last = said[-1]
    if last.get_function_calls():
        return any(call.name in adk.CLIENT_REQUESTS for call in last.get_function_calls())
    is_status = bool(last.content and last.content.role == "user") and not responds_in(last)
    return bool(last.error_code) or (last.is_final_response() and not is_status)
