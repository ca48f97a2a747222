"""What an app does without the model: it starts jobs, and records who has answered them."""

import asyncio

import pytest
from google.adk.agents import Agent
from google.adk.plugins import BasePlugin, ToolCallIntegrityPlugin
from google.adk.tools import FunctionTool
from google.genai import types
from support.jobs import reaches, start
from support.talk import Talk, agent_with, calls, runner_of, sleeper, words

from adk_longrun import (
    CheckIns,
    Harness,
    Job,
    JobAgent,
    JobError,
    Jobs,
    Timers,
    long_running,
    person_task,
)
from adk_longrun._core import clock
from adk_longrun.testing import MockGemini, call, virtual_time

IDS = {"user_id": "u", "session_id": "s"}
DAY = 86400


def has_calls(request):
    parts = [part for content in request.contents for part in content.parts]
    return any(part.function_call or part.function_response for part in parts)


@pytest.mark.parametrize("kind", [JobAgent, Agent])
@pytest.mark.parametrize("by_name", [True, False])
@virtual_time
async def test_a_start_costs_no_model_call_and_is_quoted_as_data(kind, by_name):
    work = sleeper()
    with MockGemini("Still at it.", "It is done.", "Welcome.") as model:
        plugins = [ToolCallIntegrityPlugin(secret_key=b"k" * 32)]
        async with Harness(
            runner_of(agent_with(model, work, kind=kind), plugins=plugins)
        ) as harness:
            chat = await harness.open(**IDS)
            job = await chat.start("work" if by_name else work, seconds=30, label="[status] x")
            assert (job["status"], model.requests) == ("in-progress", [])
            assert (await chat.send("How is it going?")).reason == "message"
            turn = await anext(chat.updates())
            assert (turn.text, turn.reason) == ("It is done.", "result")
            await chat.send("Thanks.")
    quoted, message = words(model.requests[0])
    assert '"started_by_the_app_with": {"seconds": 30, "label": "[status] x"}' in quoted
    assert message == "How is it going?"
    assert not any(map(has_calls, model.requests))
    assert words(model.requests[2])[:2] == [quoted, message]


@virtual_time
async def test_the_result_of_a_start_finds_a_session_that_has_been_closed():
    turns = asyncio.Queue()
    runner = runner_of(agent_with(MockGemini("It is done."), sleeper()))
    async with Harness(runner, on_turn=lambda _, turn: turns.put(turn)) as harness:
        chat = await harness.open(**IDS)
        await chat.start("work", seconds=600)
        await chat.close()
        turn = await turns.get()
    assert (turn.text, turn.reason) == ("It is done.", "result")


@pytest.mark.parametrize(
    ("tool", "arguments", "error"),
    [
        ("wrok", {}, "job tools are: work, guarded, set_timer"),
        ("list_jobs", {}, "job tool named 'list_jobs'"),
        ("work", {}, "seconds"),
        ("work", {"seconds": "soon"}, "seconds: Input should be a valid number"),
        ("work", {"seconds": 1, "lable": "x"}, "lable: no such argument"),
        ("work", {"seconds": {1}}, "must be JSON"),
        ("work", {"seconds": 1, "label": "banned"}, "Not today"),
        ("set_timer", {"note": "x", "seconds": 5, "zone": "UTC"}, "zone: no such argument"),
        ("set_timer", {"note": "x", "every_seconds": 5}, "60 or more"),
        ("guarded", {}, "needs the user's confirmation"),
    ],
)
@virtual_time
async def test_a_mistake_raises_and_the_model_never_hears_of_it(tool, arguments, error):
    @long_running
    async def guarded():
        """Needs a yes."""

    def refuse(tool, args, tool_context):
        return {"refused": "Not today."} if args.get("label") == "banned" else None

    model = MockGemini("Hello.")
    tools = [FunctionTool(guarded, require_confirmation=True), Timers()]
    agent = agent_with(model, sleeper(), tools=tools, before_tool_callback=refuse)
    async with Harness(runner_of(agent)) as harness:
        chat = await harness.open(**IDS)
        with pytest.raises(JobError, match=error):
            await chat.start(tool, **arguments)
        assert (await chat.send("Hi.")).text == "Hello."
        assert await chat.pending() == []
    assert words(model.requests[0]) == ["Hi."]
    assert not has_calls(model.requests[0])
    assert await Jobs().list() == []


@virtual_time
async def test_a_plugin_that_refuses_a_run_refuses_a_start():
    class Ban(BasePlugin):
        async def before_run_callback(self, *, invocation_context):
            return types.ModelContent("You are banned.")

    async with Harness(runner_of(agent_with(MockGemini(), sleeper()), plugins=[Ban("ban")])) as h:
        with pytest.raises(JobError, match="You are banned"):
            await (await h.open(**IDS)).start("work", seconds=1)
    assert await Jobs().list() == []


@virtual_time
async def test_a_start_does_not_change_who_hears_the_user():
    other = Agent(name="other", model=MockGemini(then="Other here."))
    model = MockGemini(call("transfer_to_agent", agent_name="other"), then="Root here.")
    async with Harness(runner_of(agent_with(model, sleeper(), sub_agents=[other]))) as harness:
        chat = await harness.open(**IDS)
        await chat.send("Pass me on.")
        await chat.start("work", seconds=600)
        assert (await chat.send("Who is there?")).text == "Other here."


@virtual_time
async def test_each_pushed_turn_has_its_reason():
    @long_running(restartable=True, name="varied", check_ins=CheckIns(every=20, backoff=100))
    async def varied(job: Job):
        async def work():
            await asyncio.sleep(30)
            job.report(1, 2)
            await asyncio.sleep(10)
            job.emit("found")
            await asyncio.sleep(10)

        await job.step("work", work)
        return await job.ask("Go on?")

    async with Harness(runner_of(agent_with(MockGemini(then="Noted."), varied))) as harness:
        chat = await harness.open(**IDS)
        job = await chat.start(varied)
        reasons = [(await anext(chat.updates())).reason for _ in range(4)]
        await chat.resolve(job["job_id"], "yes", chat.jobs()[0]["question_id"])
        reasons.append((await anext(chat.updates())).reason)
    assert reasons == ["check_in", "progress", "finding", "question", "result"]
    assert (await Jobs().get(job["job_id"]))["steps"][-1]["who"] == "u"


@virtual_time
async def test_an_interval_does_not_drift_when_its_turns_are_slow():
    fired = []

    async def slow(request):
        fired.append(clock.now())
        return await asyncio.sleep(40, "Stretch.")

    async with Harness(runner_of(agent_with(MockGemini(then=slow), tools=[Timers()]))) as harness:
        chat = await harness.open(**IDS)
        began = clock.now()
        first = await chat.start("set_timer", note="Stretch.", every_seconds=5400)
        again = await chat.start("set_timer", note="Stretch.", every_seconds=5400)
        assert again["job_id"] == first["job_id"]
        await asyncio.sleep(10 * 5400 + 60)
    assert [at - began for at in fired] == pytest.approx([5400 * n for n in range(1, 11)], abs=3)


@virtual_time
async def test_only_a_timer_that_the_app_starts_may_be_more_than_a_year_away():
    timer = {"note": "Renew.", "seconds": 400 * DAY}
    model = MockGemini(call("set_timer", **timer), "I cannot.")
    async with Harness(runner_of(agent_with(model, tools=[Timers()]))) as harness:
        chat = await harness.open(**IDS)
        await chat.send("Remind me.")
        assert "366 days" in model.responses()[0]["error"]
        assert (await chat.start("set_timer", **timer))["next_firing"]


@virtual_time
async def test_operators_see_who_answered_a_task_and_the_model_does_not():
    @person_task(choices=["yes", "no"], check_ins=None)
    def approve() -> str:
        """Ask the editor."""
        return "Publish?"

    model = MockGemini(call("approve"), "Asked.", then=lambda _: next(replies))
    talk = Talk(agent_with(model, approve, follow_seconds=1))
    await talk.say("Ask.")
    [job] = await Jobs().list()
    with pytest.raises(JobError, match="who must be text"):
        await Jobs().resolve(job["job_id"], "yes", who=" ")
    assert (await Jobs().resolve(job["job_id"], "yes", who="ana@acme"))["who"] == "ana@acme"
    replies = iter([call("check_job", job_id=job["job_id"]), "Approved."])
    assert calls(await talk.say("And?"), "check_job")
    assert "ana@acme" not in str(await talk.stored())


@virtual_time
async def test_operators_see_who_answered_a_bodys_question():
    @long_running(restartable=True, name="asks", check_ins=None)
    async def asks(job: Job):
        return await job.ask("Go on?")

    job_id = await start(asks)
    await reaches(job_id, "pending")
    await Jobs().resolve(job_id, "yes", who="ana@acme")
    await reaches(job_id, "done")
    assert (await Jobs().get(job_id))["steps"][0]["who"] == "ana@acme"
