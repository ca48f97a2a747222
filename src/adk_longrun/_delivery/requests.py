"""Model callbacks that keep a request valid, and see an update's turn through an outage."""

import asyncio
from contextlib import aclosing
from typing import Any

import httpx
from google.adk.agents import LlmAgent
from google.adk.agents.callback_context import CallbackContext
from google.adk.models import LlmRequest, LlmResponse
from google.adk.sessions import Session
from google.genai import types

from .._model.text import one_line
from .ledger import Ledger, from_user, job_id_in, mark_of

_RETRY_PAUSES = (1, 2, 4, 8)
_TRANSIENT = (408, 429, 500, 502, 503, 504, 529)


def pair_responses(request: LlmRequest, session: Session) -> None:
    """Give every call one response, in call order.

    ADK orders responses by when they last changed, and sends none for a long-running tool that
    returned nothing.
    """
    contents, ledger = request.contents, None
    for index in reversed(range(len(contents))):
        calls = [part.function_call for part in contents[index].parts or () if part.function_call]
        if not calls:
            continue
        parts = (contents[index + 1].parts if index + 1 < len(contents) else None) or []
        answers = [part for part in parts if part.function_response]
        if len(calls) == len(answers) == 1:
            continue
        expected: list[Any] = [None] * len(calls)
        if len({(call.id, call.name) for call in calls}) < len(calls):
            # ADK has stripped the ids, so only the session knows which response is whose.
            ledger = ledger or Ledger(session)
            expected = _responses_in_order(ledger, calls, answers) or expected
        others = [part for part in parts if not part.function_response] if answers else []
        end = index + 2 if answers else index + 1
        ordered = [_take(answers, *each) for each in zip(calls, expected, strict=True)]
        contents[index + 1 : end] = [types.Content(role="user", parts=ordered + others)]


_UNANSWERED = object()


def _responses_in_order(
    ledger: Ledger, calls: list[types.FunctionCall], answers: list[types.Part]
) -> list[Any] | None:
    wanted = [(call.name, call.args or {}) for call in calls]
    given = [part.function_response.response or {} for part in answers if part.function_response]
    turns: dict[int, list[Any]] = {}
    for call in ledger.calls.values():
        turns.setdefault(call.position, []).append(call)
    for turn in turns.values():
        if [(call.name, call.args) for call in turn] == wanted:
            latest = [
                next((each for each in reversed(call.responses) if each in given), _UNANSWERED)
                for call in turn
            ]
            if sum(each is not _UNANSWERED for each in latest) == len(given):
                return latest
    return None


def _take(answers: list[types.Part], call: types.FunctionCall, expected: Any) -> types.Part:
    for index, part in enumerate(answers):
        answer = part.function_response
        assert answer is not None
        if (answer.id, answer.name) == (call.id, call.name) and (
            expected is None or expected == (answer.response or {})
        ):
            return answers.pop(index)
    waiting = {"status": "pending", "message": "No response has arrived yet."}
    return types.Part(
        function_response=types.FunctionResponse(id=call.id, name=call.name, response=waiting)
    )


async def retry_model(
    callback_context: CallbackContext, llm_request: LlmRequest, error: Exception
) -> LlmResponse | None:
    """On a turn about a job, retry with backoff, and then end the turn with an error event.

    Raising would end the following, and in `adk run` the process along with its jobs.
    """
    agent = callback_context.get_invocation_context().agent
    if not (
        _code(error) and isinstance(agent, LlmAgent) and _about_a_job(callback_context.session)
    ):
        return None
    for pause in _RETRY_PAUSES:
        await asyncio.sleep(pause)
        try:
            async with aclosing(
                agent.canonical_model.generate_content_async(llm_request)
            ) as stream:
                return [response async for response in stream][-1]
        except Exception as again:
            if not _code(error := again):
                raise
    return LlmResponse(error_code=_code(error), error_message=one_line(str(error)))


def _code(error: Exception) -> str | None:
    """A short name for an error that is worth retrying."""
    if isinstance(error, httpx.TransportError | ConnectionError | TimeoutError):
        return "UNREACHABLE"
    code = getattr(error, "status_code", None) or getattr(error, "code", None)
    return str(code) if code in _TRANSIENT else None


def _about_a_job(session: Session) -> bool:
    for event in reversed(session.events):
        if from_user(event):
            break
        responses = event.get_function_responses()
        if mark_of(event) or any(job_id_in(each.response) for each in responses):
            return True
    return False
