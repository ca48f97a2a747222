"""The policy, on generated views and with no event loop."""

import math
from dataclasses import replace
from itertools import pairwise

from google.adk.events import Event
from hypothesis import given, settings
from hypothesis import strategies as st

from adk_longrun import CheckIns
from adk_longrun._core import policy
from adk_longrun._core.marks import Update
from adk_longrun._core.record import Activity, Progress, Question, Record, Scope, Wait
from adk_longrun._delivery import plan
from adk_longrun._delivery.plan import Budget, FailedTry, FollowedJob, LoopOptions, View
from adk_longrun._delivery.transcript import Call, StoredResponse

NOW = 1_000_000.0
SEEDED = settings(max_examples=400)
CALLS = {name: Call("id", "work", {}, Event(author=name), 0) for name in ("ann", "bob")}
UNREAD = StoredResponse(1, Event(author="ann"), CALLS["ann"], {}, Update(final=True))
WAITS = {
    "parked": Wait(kind="sleep", entry="", until=NOW + 500),
    "pending": Wait(kind="ask", entry="", question=Question(id="q1", text="Well?")),
}

pasts = st.sampled_from([0, 0.1, 1, 4, 30, 4000, 90000]).map(lambda ago: NOW - ago)


@st.composite
def jobs(draw):
    state = draw(st.sampled_from(["running", "parked", "pending", "done", "cancelled"]))
    check_ins = draw(st.sampled_from([None, vars(CheckIns()), vars(CheckIns(5, 1))]))
    record = Record(
        **{"id": "job", "scope": Scope("a", "u", "s"), "name": "work", "function": "work"},
        calls=["id"],
        created_at=NOW - 90000,
        changed_state_at=(changed_at := draw(pasts)),
        ended_at=changed_at if state in ("done", "cancelled") else None,
        state=state,
        ticket="stopping" if state == "cancelled" else None,
        wait=WAITS.get(state),
        check_ins=check_ins,
        activity=Activity(progress=Progress(milestone=draw(st.sampled_from([0, 50])))),
    )
    at, question = draw(pasts), draw(st.sampled_from([None, "q1"]))
    told = policy.Delivered(check_ins=[at] * draw(st.integers(0, 3)), at=at, question=question)
    return FollowedJob(
        record, [CALLS[draw(st.sampled_from(list(CALLS)))]], told, policy.news(record, told, NOW)
    )


def failed(kind, count, at):
    before = FailedTry(kind, count=count - 1) if count > 1 else None
    return plan.next_failure(before, plan.Reply(UNREAD), FailedTry(kind, "ann"), at)


KINDS = st.sampled_from(["outage", "empty", "blocked", "refusal", "spent", "fault"])
views = st.builds(
    View,
    options=st.builds(
        LoopOptions,
        budget=st.builds(
            Budget,
            limit=st.integers(-1, 6),
            calls=st.lists(pasts, max_size=7).map(sorted).map(tuple),
            is_told=st.booleans(),
        ),
        has_message=st.sampled_from([False, False, True]),
        wants=st.sampled_from(["all", "all", "news", "nothing"]),
        stays_until=st.sampled_from([-math.inf, NOW + 60, math.inf]),
        retries_forever=st.booleans(),
        is_paused=st.sampled_from([False, False, False, True]),
    ),
    jobs=st.lists(jobs(), max_size=4).map(tuple),
    unread=st.sampled_from([None, UNREAD]),
    failure=st.none() | st.builds(failed, KINDS, st.integers(1, 8), pasts),
    spoke_at=pasts,
    gathered_at=pasts,
    files_at=st.sampled_from([math.inf, math.inf, NOW - 1, NOW + 30]),
    needs_acknowledging=st.booleans(),
    is_wanted=st.booleans(),
)


def with_terms(view, **changes):
    return replace(view, options=replace(view.options, **changes))


def calls_the_model(action):
    return isinstance(action, plan.Reply | plan.Retry) or (
        isinstance(action, plan.Deliver) and action.has_budget
    )


@SEEDED
@given(views)
def test_a_superseded_loop_writes_nothing(view):
    assert plan.next_action(with_terms(view, must_stop=True), NOW) == plan.Stop()


@SEEDED
@given(views)
def test_a_sleep_ends_in_the_future_so_the_loop_never_spins(view):
    action = plan.next_action(view, NOW)
    assert not isinstance(action, plan.Sleep) or action.until > NOW


@SEEDED
@given(views)
def test_no_update_or_retry_comes_before_a_message(view):
    action = plan.next_action(with_terms(view, has_message=True), NOW)
    assert isinstance(action, plan.Answer | plan.GiveUp)


@SEEDED
@given(views)
def test_nothing_is_stored_between_a_confirmation_and_its_answer(view):
    view = with_terms(replace(view, failure=None), is_paused=True, has_message=False)
    assert isinstance(plan.next_action(view, NOW), plan.Sleep | plan.Stop)


@SEEDED
@given(views)
def test_the_model_is_called_only_within_the_budget_and_for_progress_within_half(view):
    action, budget = plan.next_action(view, NOW), view.options.budget
    used = sum(at > NOW - plan.DAY for at in budget.calls)
    if budget.limit > 0 and calls_the_model(action):
        assert used < budget.limit
    if isinstance(action, plan.Deliver) and not all(job.has_news for job in action.jobs):
        assert view.options.wants == "all"
        assert budget.limit <= 0 or used < budget.limit / 2


@SEEDED
@given(views)
def test_a_result_is_stored_at_once_whatever_the_budget_and_one_agent_gets_the_turn(view):
    view = replace(view, failure=None, gathered_at=0, files_at=math.inf)
    action = plan.next_action(
        with_terms(view, wants="news", has_message=False, is_paused=False), NOW
    )
    news = [job for job in view.jobs if job.has_news]
    assert isinstance(action, plan.Deliver) == bool(news)
    if news:
        assert list(action.jobs) == [job for job in news if job.agent == news[0].agent]


@SEEDED
@given(views)
def test_a_sleeping_job_gets_no_check_in_on_default_settings(view):
    for job in getattr(plan.next_action(view, NOW), "jobs", ()):
        is_asleep = job.record.state == "parked" and job.record.check_ins == vars(CheckIns())
        assert not (is_asleep and job.reason == "check_in")


@SEEDED
@given(st.lists(KINDS, min_size=1, max_size=30), st.booleans())
def test_tries_are_spaced_out_and_only_a_patient_loop_makes_more_than_five(kinds, retries_forever):
    view, now = (
        View(options=LoopOptions(budget=Budget(0), retries_forever=retries_forever), unread=UNREAD),
        NOW,
    )
    tried_at = []
    while kinds[len(tried_at) :] and now < math.inf:
        match action := plan.next_action(view, now):
            case plan.Sleep(until):
                now = until
                continue
            case plan.GiveUp(outcome):
                pass
            case _:
                outcome = FailedTry(kinds[len(tried_at)], "ann")
                tried_at.append(now)
        view = replace(view, failure=plan.next_failure(view.failure, action, outcome, now))
    pauses = [late - early for early, late in pairwise(tried_at)]
    assert pauses == [min(2**n, 300) for n in range(len(pauses))]
    assert retries_forever or len(tried_at) <= plan.TRIES
