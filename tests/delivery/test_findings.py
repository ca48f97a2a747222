"""`job.emit`: each finding reaches the model once, and in order."""

import asyncio
import time
from itertools import chain, pairwise

import pytest
from google.adk.agents import Agent, RunConfig
from support import isolated
from support.jobs import durable, ended, reaches, start
from support.story import Story
from support.talk import (
    Talk,
    agent_with,
    emitted,
    finals,
    now,
    on_job,
    responses,
    runner_of,
    stored,
    texts,
)

from adk_longrun import Harness, Job, JobError, Jobs, _engine, long_running
from adk_longrun.offline import Situation
from adk_longrun.testing import MockGemini, api_error, call, restart, virtual_time


def flat(events, name="work"):
    return list(chain(*emitted(events, name)))


def unread(job_id):
    return [each.data for each in _engine.current().get.blocking(job_id).delivery.findings]


@virtual_time
async def test_each_finding_earns_a_turn_and_those_due_together_share_one(way):
    @durable
    async def work(job: Job):
        for day in range(3):
            await job.sleep(200)
            job.emit({"day": day})
            job.emit("all is well")
        await job.sleep(200)
        job.emit("the last")

    model = MockGemini(call("work"), then="noted")
    async with Story(way, model, work) as story:
        events = await story.finish("go")
    days = [[{"day": day}, "all is well"] for day in range(3)]
    assert emitted(events, "work") == [*days, ["the last"]]
    assert (len(model.requests), finals(events, "work")[0]["emitted"]) == (6, ["the last"])


@virtual_time
async def test_a_flood_is_paced_and_loses_nothing(way):
    @long_running(check_ins=None)
    async def work(job: Job):
        for number in range(600):
            job.emit(number)
            await asyncio.sleep(0.3)

    async with Story(way, MockGemini(call("work"), then="noted"), work) as story:
        events = await story.finish("go", 400)
    times = [each["elapsed_seconds"] for each in responses(events, "work") if "emitted" in each]
    assert flat(events) == list(range(600))
    assert [round(b - a) for a, b in pairwise(times)][:7] == [1, 2, 4, 8, 16, 30, 30]


@pytest.mark.parametrize("seconds_apart", [100, 0.1])
@virtual_time
async def test_findings_reach_on_turn_with_the_session_closed(seconds_apart):
    @durable
    async def work(job: Job):
        await job.sleep(100)
        for number in range(20):
            job.emit(number)
            await job.sleep(seconds_apart)
        await job.receive()

    async def on_turn(conversation, turn):
        turns.append(turn)

    turns, runner = [], runner_of(agent_with(MockGemini(call("work"), then="noted"), work))
    async with Harness(runner) as harness:
        await (await harness.open(user_id="u", session_id="s")).send("go")
    async with Harness(runner, on_turn=on_turn):
        await asyncio.sleep(101)
        assert turns
        await asyncio.sleep(2500)
    assert flat([event for turn in turns for event in turn.events]) == list(range(20))
    assert flat(await stored(runner)) == list(range(20))
    assert unread((await Jobs().list())[0]["job_id"]) == []


@virtual_time
async def test_findings_that_nobody_was_there_for_come_with_the_next_message():
    @durable
    async def work(job: Job):
        for day in range(5):
            await job.sleep(86400)
            job.emit(day)

    talk = Talk(agent_with(MockGemini(call("work"), then="noted"), work))
    await talk.say("go")
    await asyncio.sleep(3.5 * 86400)
    assert emitted(await talk.say("Any news?"), "work") == [[0, 1, 2]]
    assert emitted(await talk.say("And now?"), "work") == []


@virtual_time
async def test_a_run_that_hands_back_first_tells_what_the_job_has_just_found():
    @durable
    async def work(job: Job):
        await job.sleep(60)
        job.emit("today")
        await job.sleep(86400)

    talk = Talk(agent_with(MockGemini(call("work"), then="noted"), work))
    assert (flat(await talk.say("go")), round(now())) == (["today"], 60)


@virtual_time
async def test_a_rerun_skips_a_finding_only_if_its_place_and_its_data_match():
    runs = iter([["a", "b", "a"], ["a", "c", "a", "a"]])

    async def look(job):
        for each in next(runs):
            job.emit(each)
        await asyncio.sleep(10)

    @durable
    async def work(job: Job):
        job.emit("a")
        await job.step("look", look, job)
        job.emit("a")
        await job.sleep(100)
        await job.receive()

    job_id = await start(work)
    await asyncio.sleep(5)
    await restart()
    await asyncio.sleep(500)
    assert unread(job_id) == ["a", "a", "b", "a", "c", "a", "a"]


@virtual_time
async def test_the_same_finding_in_another_check_or_round_is_new():
    checks = []

    async def check(job):
        job.emit("still high")
        checks.append(1)
        return len(checks) % 2 == 0 or None

    @durable
    async def work(job: Job, rounds: int = 2):
        await job.poll(check, job, every=60)
        if rounds > 1:
            job.start_over(rounds=rounds - 1)

    assert unread((await ended(work))["job_id"]) == ["still high"] * 4


@virtual_time
async def test_a_retry_does_not_tell_again_what_the_failed_job_has_told():
    outcomes = iter([JobError("down"), None])

    @long_running(check_ins=None)
    async def work(job: Job):
        job.emit("before")
        if error := next(outcomes):
            raise error
        job.emit("after")

    failed = (await ended(work))["job_id"]
    again = await reaches((await Jobs().retry(failed))["job_id"], "done")
    assert (unread(failed), unread(again["job_id"])) == (["before"], ["after"])


@pytest.mark.parametrize(
    ("data", "count", "error", "kept"),
    [
        (0, 1001, "1,000 findings are waiting", 1000),
        ("x" * 15_000, 7, "100,000 characters", 6),
        ("x" * 16_001, 1, "16,000 characters", 0),
        (object(), 1, "not JSON", 0),
    ],
    ids=["count", "characters", "size", "kind"],
)
@virtual_time
async def test_past_a_limit_the_body_gets_an_error_and_the_rest_arrive(data, count, error, kept):
    @long_running(check_ins=None)
    async def work(job: Job):
        for _ in range(count):
            job.emit(data)

    events = await Talk(agent_with(MockGemini(call("work"), then="noted"), work)).say("go")
    assert error in finals(events, "work")[0]["error"]
    assert flat(events) == [data] * kept


def test_a_round_has_room_for_so_many_findings():
    job = Job("any")
    for number in range(10_000):
        job.emit(number)
        job._run_state.findings.note(number + 1, number + 1)
    with pytest.raises(JobError, match="start_over"):
        job.emit("one more")


@virtual_time
async def test_findings_pass_the_callbacks_and_hide_the_jobs_secrets():
    @long_running(check_ins=None, prepare=lambda ctx: {"token": "s3cr3t-token"})
    async def work(job: Job):
        job.emit(f"card 4111, with {job.context['token']}")
        await asyncio.sleep(5)

    def redact(tool, args, tool_context, tool_response):
        if "emitted" in tool_response:
            return tool_response | {"emitted": [tool_response["emitted"][0].replace("4111", "X")]}
        return None

    model = MockGemini(call("work"), then="noted")
    events = await Talk(agent_with(model, work, after_tool_callback=redact)).say("go")
    assert emitted(events, "work") == [["card X, with ***"]]


@virtual_time
async def test_a_finding_ends_a_wait_and_is_in_the_next_request():
    @long_running(check_ins=None)
    async def work(job: Job):
        await asyncio.sleep(20)
        job.emit("found")
        await asyncio.sleep(20)

    model = MockGemini(call("work"), call("wait", seconds=300), "told", "done")
    events = await Talk(agent_with(model, work)).say("go")
    assert round(responses(events, "wait")[0]["waited_seconds"]) == 20
    assert (model.responses(2)[0]["emitted"], flat(events)) == (["found"], ["found"])


@virtual_time
async def test_an_agent_that_gets_no_updates_has_each_finding_from_a_tool():
    @long_running(check_ins=None)
    async def work(job: Job):
        for number in range(2):
            await asyncio.sleep(20)
            job.emit(number)
        await asyncio.sleep(20)

    wait = call("wait", seconds=300)
    model = MockGemini(call("work"), wait, on_job("check_job"), wait, wait, "done")
    events = await Talk(agent_with(model, work, kind=Agent)).say("go")
    jobs = [(each.get("still_running") or each["ended"])[0] for each in responses(events, "wait")]
    assert [job.get("emitted") for job in jobs] == [[0], [1], None]
    assert emitted(events, "check_job") == []


@pytest.mark.parametrize("kind", [Agent, None])
@virtual_time
async def test_a_quick_job_keeps_its_findings(kind):
    @long_running(inline_seconds=5)
    async def work(job: Job):
        job.emit("found")

    fields = {"kind": kind} if kind else {}
    model = MockGemini(call("work"), "done")
    assert flat(await Talk(agent_with(model, work, **fields)).say("go")) == ["found"]


@virtual_time
async def test_a_finding_is_stored_once_and_gets_its_turn_after_an_outage(way):
    @long_running(check_ins=None)
    async def work(job: Job):
        await asyncio.sleep(5)
        job.emit("found")
        await asyncio.sleep(100)

    model = MockGemini(call("work"), "started", api_error(503), api_error(503), "told", "done")
    async with Story(way, model, work) as story:
        events = await story.finish("go")
    assert (flat(events), texts(events)) == (["found"], ["started", "told", "done"])


@pytest.mark.parametrize("trims", [False, True])
@virtual_time
async def test_findings_that_pile_up_in_an_outage_are_all_in_the_next_request(way, trims):
    @long_running(check_ins=None)
    async def work(job: Job):
        for number in range(3):
            await asyncio.sleep(20)
            job.emit(number)
        await asyncio.sleep(1000)

    def read(request):
        if now() < began + 100:
            return api_error(503)
        read_at_once.append(Situation.of(request).news[0].response.get("emitted"))
        return "noted"

    def trim(callback_context, llm_request):
        if trims:
            llm_request.contents = llm_request.contents[:1]

    model, began, read_at_once = MockGemini(call("work"), "started", then=read), now(), []
    async with Story(way, model, work, before_model_callback=trim) as story:
        await story.finish("go")
    assert read_at_once[0] == [0, 1, 2]


@virtual_time
async def test_a_finding_that_comes_with_a_milestone_is_owed_its_turn_too():
    @long_running(check_ins=None)
    async def work(job: Job):
        for number in range(8):
            await asyncio.sleep(40)
            job.emit(number)
        job.report(1, 2)
        await asyncio.sleep(5000)

    def read(request):
        [update] = Situation.of(request).news
        if update.response.get("progress") == "50%" and now() < began + 1000:
            return api_error(503)
        read_by.update(dict.fromkeys(update.response.get("emitted", ()), now() - began))
        return "noted"

    model, began, read_by = MockGemini(call("work"), "started", then=read), now(), {}
    async with Story("pushed", model, work) as story:
        await story.finish("go")
    assert 1000 < read_by[7] < 1400


@virtual_time
async def test_findings_past_the_budget_are_stored_and_cost_no_call():
    @long_running(check_ins=None)
    async def work(job: Job):
        for number in range(10):
            await asyncio.sleep(100)
            job.emit(number)

    model = MockGemini(call("work"), then="noted")
    async with Story("pushed", model, work, config=RunConfig(max_llm_calls=5)) as story:
        assert flat(await story.finish("go")) == list(range(10))
    assert len(model.requests) == 5


async def test_a_sync_body_emits_and_learns_of_a_cancel_there():
    @long_running(check_ins=None)
    def work(job: Job):
        for number in range(900):
            job.emit(number)
            time.sleep(0.05)

    model = MockGemini(call("work"), "started", on_job("cancel_job"), then="cancelled")
    events = await Talk(agent_with(model, work)).say("go")
    found = flat(events)
    assert (found, 0 < len(found) < 900) == (list(range(len(found))), True)
    assert finals(events, "work")[0]["status"] == "cancelled"


async def test_an_isolated_body_emits_maps_and_starts_over(each_database):
    model = MockGemini(call("telling"), then="noted")
    events = await Talk(agent_with(model, isolated.telling)).say("go")
    assert flat(events, "telling") == ["first round", 1, 2]
    assert finals(events, "telling")[0]["result"] == [2, 4]


@virtual_time
async def test_tasks_that_a_replay_runs_in_another_order_repeat_nothing():
    @durable
    async def work(job: Job):
        async def look(seconds):
            await job.step(f"look {seconds}", asyncio.sleep, seconds)
            await asyncio.sleep(0.1)
            job.emit(seconds)

        await asyncio.gather(*map(look, (1, 2, 3)))
        await job.sleep(60)

    assert unread((await ended(work))["job_id"]) == [1, 2, 3]


@pytest.mark.parametrize("stop", ["retry", "crash"])
@virtual_time
async def test_a_branchs_later_checks_are_not_taken_for_reruns(stop):
    checks = []

    async def check(job):
        checks.append(1)
        if len(checks) == 4 and stop == "retry":
            raise JobError("down")
        job.emit("high")
        return len(checks) == 8 or None

    async def branch(polls, job):
        await (job.poll(check, job, every=10) if polls else job.step("work", asyncio.sleep, 100))

    @durable
    async def work(job: Job):
        await job.map("all", branch, [True, False])

    ids = [await start(work)]
    await asyncio.sleep(35)
    if stop == "retry":
        ids.append((await Jobs().retry(ids[0]))["job_id"])
    else:
        await restart()
    await reaches(ids[-1], "done", seconds=600)
    assert sum(len(unread(each)) for each in ids) == 7 + (stop == "crash")


@virtual_time
async def test_the_pacing_does_not_make_a_quick_job_fail():
    @long_running(check_ins=None)
    async def work(job: Job):
        for number in range(4000):
            job.emit(number)
            await asyncio.sleep(0.005)

    events = await Talk(agent_with(MockGemini(call("work"), then="noted"), work)).say("go")
    assert flat(events) == list(range(4000))
