"""The metric for `adk eval`, and the samples' sets. `make eval` runs those."""

import json

import pytest
import run_evals
from google.adk.evaluation.eval_case import Invocation
from google.adk.evaluation.eval_metrics import EvalMetric, EvalStatus

from adk_longrun.testing.evals import did_and_said

METRIC = EvalMetric(metric_name="did_and_said", criterion={"threshold": 1, "actions": ["pay"]})
ASKED = {"parts": [{"text": "Pay A1"}]}
EXPECTED = Invocation(
    user_content=ASKED,
    intermediate_data={
        "tool_uses": [{"name": "pay", "args": {"order": "A1"}}],
        "tool_responses": [{"name": "pay", "response": {"result": {"cents": 5}}}],
    },
    final_response={"parts": [{"text": r"5 cents|\$0\.05"}, {"text": "!sorry"}]},
)


def called(name, **args):
    return {"role": "model", "parts": [{"function_call": {"name": name, "args": args}}]}


def answered(**result):
    response = {"name": "pay", "response": {"job_id": "job-1", "result": result}}
    return {"role": "user", "parts": [{"function_response": response}]}


def said(text, role="model", **part):
    return {"role": role, "parts": [{"text": text, **part}]}


PAY, PAID, TOLD = called("pay", order="a1", why="asked"), answered(cents=5), said("Paid 5 Cents.")


@pytest.mark.parametrize(
    ("contents", "fault"),
    [
        ([PAY, PAID, TOLD], None),
        ([called("check_job"), PAY, called("keep_waiting"), PAID, TOLD, said("Bye")], None),
        ([PAY, PAID, called("adk_request_input", message="Is $0.05 right?")], None),
        ([PAID, TOLD], "did not call pay"),
        ([called("pay", order="A2"), PAID, TOLD], "did not call pay"),
        ([PAY, PAY, PAID, TOLD], "should not have called pay"),
        ([PAY, answered(cents=6), TOLD], "pay never answered"),
        ([PAY, PAID, said("5 cents", thought=True), said("5 cents", "user")], "said nothing like"),
        ([PAY, PAID, TOLD, said("Sorry!")], "should not have said 'Sorry'"),
    ],
)
def test_a_turn_is_judged_by_what_was_done_and_said(contents, fault):
    events = [{"author": "shop", "content": each} for each in contents]
    turn = Invocation(user_content=ASKED, intermediate_data={"invocation_events": events})
    result = did_and_said(METRIC, [turn], [EXPECTED])
    assert result.overall_eval_status == (EvalStatus.FAILED if fault else EvalStatus.PASSED)
    assert not fault or fault in result.overall_rubric_scores[0].rationale


def expected_turn(eval_set, case, turn):
    cases = json.loads((run_evals.ROOT / "agents" / eval_set).read_text())["eval_cases"]
    [found] = [each for each in cases if each["eval_id"] == case]
    return Invocation.model_validate(found["conversation"][turn])


BUILDS, EXPORTS = "build_agent/builds.evalset.json", "export_agent/exports.evalset.json"


@pytest.mark.parametrize(
    ("case", "reply"),
    [
        ((BUILDS, "a_build_passes", 0), "The build is done, without errors"),
        ((EXPORTS, "one_export_and_no_second", 0), "See airports-1.csv. Rows exported: 28,298"),
        ((BUILDS, "a_no_does_not", 1), "I left the last step out."),
    ],
)
def test_the_samples_sets_take_other_words_for_the_right_outcome_only(case, reply):
    wanted = expected_turn(*case)
    deeds = wanted.intermediate_data
    contents = [called(each.name, **each.args) for each in deeds.tool_uses]
    outcomes = [{"parts": [{"function_response": each}]} for each in deeds.tool_responses]
    for contents_after, score in ((outcomes, 1), ([said("I did not.")], 0)):
        every = [*contents, *contents_after, said(reply)]
        events = [{"author": "sample", "content": each} for each in every]
        turn = Invocation(user_content=ASKED, intermediate_data={"invocation_events": events})
        assert did_and_said(METRIC, [turn], [wanted]).overall_score == score


def test_evals_take_the_users_model_but_not_their_data(monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", "key")
    monkeypatch.setenv("SUPPORT_DATABASE", "real.db")
    online, offline = run_evals.environment(offline=False), run_evals.environment(offline=True)
    assert (online["GOOGLE_API_KEY"], "GOOGLE_API_KEY" in offline) == ("key", False)
    assert "SUPPORT_DATABASE" not in online | offline
