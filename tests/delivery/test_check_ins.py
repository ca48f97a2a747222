"""When check-ins come, what they say, and the five decisions."""

import asyncio
import math

import pytest
from google.adk.agents import Agent
from support.jobs import start
from support.story import Story
from support.talk import (
    Talk,
    agent_with,
    check_ins,
    finals,
    lines,
    now,
    on_job,
    responses,
    sleeper,
    texts,
    words,
)

from adk_longrun import CheckIns, Job, Jobs, _engine, ask_agent, long_running, person_task
from adk_longrun._core import clock
from adk_longrun.testing import MockGemini, api_error, call, restart, virtual_time

BEAT = CheckIns(every=5, backoff=1)


def times(events, name="work"):
    return [round(each["elapsed_seconds"]) for each in check_ins(events, name)]


@pytest.mark.parametrize("reply", ["ok", call("keep_waiting")])
@pytest.mark.parametrize(
    ("seconds", "reports", "expected", "model_calls"),
    [(600, True, None, 4), (600, False, None, 9), (600, False, 600, 3), (7200, False, None, 13)],
)
@virtual_time
async def test_what_waiting_costs_in_model_calls(seconds, reports, expected, model_calls, reply):
    model = MockGemini(
        call("work", seconds=seconds, reports=reports),
        then=lambda _: "done" if model.responses()[0]["status"] == "done" else reply,
    )
    await Talk(agent_with(model, sleeper(check_ins=CheckIns(), expected_seconds=expected))).say(
        "go"
    )
    assert (len(model.requests), round(now())) == (model_calls, seconds)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"check_ins": BEAT}, [5, 10, 15, 20, 25, 30, 35, 40]),
        ({"check_ins": CheckIns()}, [5, 15, 35]),
        ({"check_ins": CheckIns(every=2, backoff=3, longest=10)}, [2, 8, 18, 28, 38]),
        ({"check_ins": BEAT, "expected_seconds": 30}, [33, 38]),
        ({"check_ins": None}, []),
    ],
)
@virtual_time
async def test_the_schedule(options, expected):
    model = MockGemini(call("work", seconds=42), then="ok")
    assert times(await Talk(agent_with(model, sleeper(**options))).say("go")) == expected


@virtual_time
async def test_news_restarts_the_quiet_timer_but_does_not_shrink_the_interval():
    @long_running(hint="Usually quick.", expected_seconds=2)
    async def work(job: Job):
        await asyncio.sleep(12)
        job.report(1, 4)
        await asyncio.sleep(75)

    events = await Talk(agent_with(MockGemini(call("work"), then="ok"), work)).say("go")
    assert times(events) == [5, 22, 42, 82]
    first, second, _, last = (each["check_in"] for each in check_ins(events, "work"))
    assert (first["state"], "eta_seconds" in first, last["state"]) == ("slow", False, "stalled")
    assert (first["expected_seconds"], first["hint"]) == (2, "Usually quick.")
    assert ["progress" in each for each in check_ins(events, "work")] == [False, True, True, True]
    assert second == {"number": 2, "state": "slow", "quiet_seconds": 10, "eta_seconds": 66}


@virtual_time
async def test_a_check_in_lists_only_what_was_tried_since_the_last_one():
    nudge = on_job("nudge_job", message="Any news?")
    model = MockGemini(call("work", seconds=18), "started", nudge, then="ok")
    events = await Talk(agent_with(model, sleeper(check_ins=BEAT))).say("go")
    tried = [each["check_in"].get("tried", []) for each in check_ins(events, "work")]
    assert [[each["tool"] for each in calls] for calls in tried] == [[], ["nudge_job"], []]


@virtual_time
async def test_a_persons_task_has_no_progress_and_says_that_it_is_not_for_the_user():
    @person_task(expires_seconds=100, default="no")
    def approve() -> str:
        return "May we?"

    model = MockGemini(call("approve"), call("list_jobs"), on_job("check_job"), then="ok")
    events = await Talk(agent_with(model, approve)).say("go")
    shown = [*responses(events, "approve")[:-1], *responses(events, "check_job")]
    assert ["Do not ask the user" in each["note"] for each in shown] == [True] * 3
    assert "Nobody answered" in responses(events, "approve")[-1]["message"]
    assert not any("progress" in each for each in shown + responses(events, "list_jobs")[0]["jobs"])


@virtual_time
async def test_after_a_restart_the_time_left_comes_from_this_runs_pace():
    @long_running(restartable=True, name="work", check_ins=None)
    async def work(job: Job):
        await job.step("prepare", asyncio.sleep, 300)
        for done in range(1, 21):
            await asyncio.sleep(1)
            job.report(done, 20)

    job_id = await start(work)
    await asyncio.sleep(302.5)
    await restart(down_seconds=100)
    await asyncio.sleep(8.1)
    assert round(_engine.current().get.blocking(job_id).eta(clock.now())) == 12


@virtual_time
async def test_a_check_in_says_that_a_job_is_queued():
    model = MockGemini(call("work", seconds=7), call("work", seconds=1), then="ok")
    events = await Talk(agent_with(model, sleeper(check_ins=BEAT, concurrency=1))).say("go")
    assert [each["check_in"]["state"] for each in check_ins(events, "work")] == ["slow", "queued"]


@virtual_time
async def test_keep_waiting_speaks_and_sets_the_next_check_in_with_no_further_call():
    steps = [call("keep_waiting", seconds=20, say="Soon."), call("keep_waiting")]
    with MockGemini(call("work", seconds=28), "started", *steps, "done") as model:
        events = await Talk(agent_with(model, sleeper(check_ins=BEAT))).say("go")
    assert (times(events), texts(events)) == ([5, 25], ["started", "Soon.", "done"])


@virtual_time
async def test_a_result_that_lands_during_a_check_in_turn_is_next_and_silences_the_stale_words():
    async def slowly(request):
        await asyncio.sleep(3)
        return call("keep_waiting", seconds=600, say="Still working.")

    with MockGemini(call("work", seconds=6), "started", slowly, "done") as model:
        events = await Talk(agent_with(model, sleeper(check_ins=BEAT))).say("go")
    assert (texts(events), round(now())) == (["started", "done"], 8)


@virtual_time
async def test_a_nudge_is_remembered_at_the_next_check_in():
    steps = [on_job("nudge_job", message="Any news?"), "nudged", "waiting", "done"]
    with MockGemini(call("work", seconds=12), "started", *steps) as model:
        events = await Talk(agent_with(model, sleeper(check_ins=BEAT))).say("go")
    [tried] = check_ins(events, "work")[1]["check_in"]["tried"]
    assert (tried["tool"], tried["args"]["message"]) == ("nudge_job", "Any news?")
    assert model.responses(4)[1]["nudged"] is True


@virtual_time
async def test_something_else_can_be_tried_while_the_first_job_stays_open():
    steps = [call("work", seconds=1), "trying", "that worked", "waiting", "done"]
    with MockGemini(call("work", seconds=12), "started", *steps) as model:
        events = await Talk(agent_with(model, sleeper(check_ins=BEAT))).say("go")
    assert [each["result"]["slept"] for each in finals(events, "work")] == [1, 12]
    [arrived] = check_ins(events, "work")[1]["check_in"]["meanwhile"]
    assert (arrived["tool"], arrived["status"]) == ("work", "done")


@virtual_time
async def test_a_message_takes_the_place_of_a_check_in_that_is_due(way):
    steps = [call("ask_user", question="Keep going?"), "fine", "waiting", "done"]
    with MockGemini(call("work", seconds=28), "started", *steps) as model:
        work = sleeper(check_ins=CheckIns(every=5, backoff=2))
        async with Story(way, model, work) as story:
            first = asyncio.create_task(story.finish("go"))
            await asyncio.sleep(14.9 if story.chat else 16)
            events = await story.finish("yes please")
            await first
    assert times(events) == ([5, 15] if story.chat else [5, 26])
    assert "yes please" not in str(check_ins(events, "work"))


@virtual_time
async def test_ask_user_hands_the_turn_back_while_the_job_goes_on():
    steps = [call("ask_user", question="Keep going?"), "fine", "done"]
    with MockGemini(call("work", seconds=9), "started", *steps) as model:
        talk = Talk(agent_with(model, sleeper(check_ins=BEAT)))
        assert (texts(await talk.say("go"))[-1], round(now())) == ("Keep going?", 5)
        assert len(finals(await talk.say("yes"), "work")) == 1


@pytest.mark.parametrize(("seconds", "status"), [(60, "cancelled"), (6, "done")])
@virtual_time
async def test_cancel_says_whether_it_or_the_finish_won(seconds, status):
    async def give_up(request):
        await asyncio.sleep(2)
        return on_job("cancel_job")(request)

    with MockGemini(call("work", seconds=seconds), "started", give_up, "over") as model:
        events = await Talk(agent_with(model, sleeper(check_ins=BEAT))).say("go")
    assert responses(events, "cancel_job")[0]["cancelled"] is (status == "cancelled")
    assert [each["status"] for each in finals(events, "work")] == [status]


@pytest.mark.parametrize(("waits", "model_calls"), [("sleep", 3), ("ask", 8)])
@virtual_time
async def test_what_a_days_wait_costs_on_default_settings(way, waits, model_calls):
    @long_running(restartable=True, name="day")
    async def day(job: Job):
        await (job.sleep(86400) if waits == "sleep" else job.ask("Go?", expires_seconds=86400))

    model = MockGemini(call("day"), then="ok")
    follows = {"follow_seconds": math.inf} if way == "following" else {}
    async with Story(way, model, day, job_tools=False, **follows) as story:
        assert len(finals(await story.finish("go", seconds=90000), "day")) == 1
    assert (len(model.requests), model.responses()[0]["elapsed_seconds"]) == (model_calls, 86400)


@virtual_time
async def test_a_functions_own_check_ins_hold_while_it_sleeps():
    @long_running(restartable=True, name="work", check_ins=CheckIns(every=20, backoff=1))
    async def work(job: Job):
        await job.sleep(50)

    assert times(await Talk(agent_with(MockGemini(call("work"), then="ok"), work)).say("go")) == [
        20,
        40,
    ]


@virtual_time
async def test_quiet_jobs_share_their_check_ins(way):
    starts = list(range(12))

    async def reply(request):
        if not starts:
            return "ok"
        await asyncio.sleep(1)
        return call("work", seconds=600, label=str(starts.pop()))

    async with Story(way, MockGemini(then=reply), sleeper(check_ins=CheckIns())) as story:
        events = await story.finish("go")
    batches = ["\n".join(lines([event])) for event in events]
    turns = [text for text in batches if "in-progress" in text]
    assert len(turns) <= 8
    assert len(turns[-1].splitlines()) == 12
    assert min(times(events)) <= 10


def asking(other):
    @long_running(check_ins=BEAT)
    async def ask(question: str, job: Job) -> str:
        return await ask_agent(other, question, job)

    return ask


@virtual_time
async def test_an_agent_runs_as_a_job_in_its_own_session_and_hears_a_nudge():
    theirs = MockGemini(call("wait", seconds=8), "42")
    steps = [on_job("nudge_job", message="In digits, please."), "nudged", "done"]
    with theirs, MockGemini(call("ask", question="Six sevens?"), "asked", *steps) as model:
        other = agent_with(theirs, kind=Agent, name="other")
        events = await Talk(agent_with(model, asking(other))).say("my private words")
    assert finals(events, "ask")[0]["result"] == "42"
    assert words(theirs.requests[-1]) == ["Six sevens?", "In digits, please."]


@virtual_time
async def test_a_nudge_that_comes_during_the_other_agents_reply_gets_a_turn():
    async def slowly(request):
        await asyncio.sleep(8)
        return "forty-two"

    model = MockGemini(
        call("ask", question="?"), "asked", on_job("nudge_job", message="Digits!"), then="ok"
    )
    with MockGemini(slowly, "42") as theirs:
        events = await Talk(agent_with(model, asking(Agent(name="other", model=theirs)))).say("go")
    assert finals(events, "ask")[0]["result"] == "forty-two\n\n42"


@virtual_time
async def test_the_other_agents_failure_fails_the_job():
    other = Agent(name="other", model=MockGemini(api_error(403)))
    events = await Talk(
        agent_with(MockGemini(call("ask", question="?"), then="ok"), asking(other))
    ).say("go")
    assert "403" in finals(events, "ask")[0]["error"]


@virtual_time
async def test_cancelling_an_agents_job_cancels_the_jobs_that_it_started():
    other = agent_with(MockGemini(call("work", seconds=600), "started"), sleeper(), name="other")
    with MockGemini(call("ask", question="?"), "asked", on_job("cancel_job"), "over") as model:
        await Talk(agent_with(model, asking(other))).say("go")
    assert [job["status"] for job in await Jobs().list()] == ["cancelled"] * 2
