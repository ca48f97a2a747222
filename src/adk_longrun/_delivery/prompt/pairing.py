"""Gives every call in a request one response, in call order, as every provider demands."""

from copy import deepcopy
from typing import Any

from google.adk.models import LlmRequest
from google.genai import types

from ..events import response_part
from ..transcript import Transcript

WAITING = {"status": "pending", "message": "No response has arrived yet."}


def pair_responses(contents: list[types.Content], transcript: Transcript) -> None:
    """Sort each content's responses into call order, and add a placeholder for a missing one.

    ADK orders responses by when they last changed, and has none for a tool that returned nothing.
    """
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
            expected = _responses_in_order(transcript, calls, answers) or expected
        others = [part for part in parts if not part.function_response] if answers else []
        end = index + 2 if answers else index + 1
        ordered = [_take(answers, *each) for each in zip(calls, expected, strict=True)]
        contents[index + 1 : end] = [types.Content(role="user", parts=ordered + others)]


def resend_awaited_responses(request: LlmRequest, transcript: Transcript) -> None:
    """For Gemini's Interactions API, resend the responses that the server still waits for.

    ADK sends that API only what follows the model's last content. That leaves out the responses of
    a turn that ended with no model call, as a turn with `keep_waiting` does.
    """
    chained = (e for e in transcript.events if e.interaction_id == request.previous_interaction_id)
    calls = [call for event in chained for call in event.get_function_calls()]
    contents = request.contents
    start = next((n + 1 for n, c in reversed(list(enumerate(contents))) if c.role == "model"), 0)
    sent = (part.function_response for each in contents[start:] for part in each.parts or ())
    if calls and not any(each and each.id == calls[0].id for each in sent):
        known = filter(None, (transcript.calls.get(call.id or "") for call in calls))
        answers = [response_part(each, deepcopy((each.returned or [WAITING])[0])) for each in known]
        contents[start:start] = [
            types.ModelContent([types.Part(function_call=call) for call in calls]),
            types.UserContent(answers),
        ]


_UNANSWERED = object()


def _responses_in_order(
    transcript: Transcript, calls: list[types.FunctionCall], answers: list[types.Part]
) -> list[Any] | None:
    """The session's response for each of these calls, or None if the calls are not found there."""
    wanted = [(call.name, call.args or {}) for call in calls]
    given = [part.function_response.response or {} for part in answers if part.function_response]
    turns: dict[int, list[Any]] = {}
    for call in transcript.calls.values():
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
    """Remove and return the call's response from `answers`, or make a placeholder."""
    for index, part in enumerate(answers):
        answer = part.function_response
        assert answer is not None
        if (answer.id, answer.name) == (call.id, call.name) and (
            expected is None or expected == (answer.response or {})
        ):
            return answers.pop(index)
    return types.Part(
        function_response=types.FunctionResponse(id=call.id, name=call.name, response={**WAITING})
    )
