"""Gives every call in a request one response, in call order, as every provider demands."""

from typing import Any

from google.genai import types

from .ledger import Ledger


def pair_responses(contents: list[types.Content], ledger: Ledger) -> None:
    """ADK orders responses by when they last changed, and sends none for a silent tool."""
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
