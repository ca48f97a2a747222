"""A metric for `adk eval` that judges what an agent did and said, however long its jobs took."""

import re
from collections.abc import Iterator
from typing import Any

from google.adk.evaluation.eval_case import (
    Invocation,
    InvocationEvents,
    get_all_tool_calls,
    get_all_tool_responses,
)
from google.adk.evaluation.eval_metrics import EvalMetric, EvalStatus
from google.adk.evaluation.eval_rubrics import RubricScore
from google.adk.evaluation.evaluator import EvaluationResult, PerInvocationResult

from .. import _adk

__all__ = ["did_and_said"]


def did_and_said(
    metric: EvalMetric,
    actual: list[Invocation],
    expected: list[Invocation],
    scenario: object = None,
) -> EvaluationResult:
    """Pass a case only if each turn has the expected calls, responses and words.

    The criterion's `actions` names the tools that a turn may call only where it is expected to.
    """
    actions = getattr(metric.criterion, "actions", [])
    turns = []
    faults = []
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True), 1):
        found = [*_wrong_deeds(got, wanted, actions), *_wrong_words(got, wanted)]
        faults += [RubricScore(rubric_id=f"turn {number}", rationale=f, score=0) for f in found]
        turns.append(
            PerInvocationResult(
                actual_invocation=got,
                expected_invocation=wanted,
                score=float(not found),
                eval_status=EvalStatus.FAILED if found else EvalStatus.PASSED,
            )
        )
    return EvaluationResult(
        overall_score=float(not faults),
        overall_eval_status=EvalStatus.FAILED if faults else EvalStatus.PASSED,
        per_invocation_results=turns,
        overall_rubric_scores=faults,
    )


def _wrong_deeds(got: Invocation, wanted: Invocation, actions: list[str]) -> Iterator[str]:
    calls = list(get_all_tool_calls(got.intermediate_data))
    for call in get_all_tool_calls(wanted.intermediate_data):
        fitting = [c for c in calls if c.name == call.name and _has(c.args or {}, call.args or {})]
        if fitting:
            calls.remove(fitting[0])
        else:
            yield f"It did not call {call.name} with {call.args or 'any arguments'}."
    for call in calls:
        if call.name in actions:
            yield f"It should not have called {call.name} with {call.args}."
    responses = get_all_tool_responses(got.intermediate_data)
    for each in get_all_tool_responses(wanted.intermediate_data):
        if not any(r.name == each.name and _has(r.response, each.response) for r in responses):
            yield f"{each.name} never answered {each.response}."


def _has(value: Any, part: Any) -> bool:
    """A dict may have more keys than are expected, and text may have any case."""
    if isinstance(part, dict):
        return isinstance(value, dict) and all(k in value and _has(value[k], part[k]) for k in part)
    if isinstance(part, str) and isinstance(value, str):
        return value.casefold() == part.casefold()
    return bool(value == part)


def _wrong_words(got: Invocation, wanted: Invocation) -> Iterator[str]:
    """Each part of the expected response is a pattern to find, or after a `!` not to find."""
    said = "\n".join(_replies(got))
    for part in (wanted.final_response and wanted.final_response.parts) or []:
        pattern = part.text or ""
        found = re.search(pattern.removeprefix("!"), said, re.IGNORECASE)
        if pattern.startswith("!") and found:
            yield f"It should not have said {found[0]!r}."
        elif not pattern.startswith("!") and not found:
            yield f"It said nothing like {pattern!r}."


def _replies(turn: Invocation) -> Iterator[str]:
    """All that the agent said in a turn, since its last reply depends on which job ended last."""
    steps = turn.intermediate_data
    events = steps.invocation_events if isinstance(steps, InvocationEvents) else []
    for content in [*(event.content for event in events), turn.final_response]:
        if content and content.role == "model":  # A status line has another role.
            yield from (part.text for part in content.parts or [] if part.text and not part.thought)
    for call in get_all_tool_calls(steps):
        if call.name == _adk.INPUT:  # A graph asks in a form.
            yield str((call.args or {}).get("message"))
