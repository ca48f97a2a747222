import asyncio
import sys
from math import inf, nan

import pytest
from google.adk.agents import Agent
from support.talk import Talk, agent_with, finals, now, responses, sleeper

from adk_longrun import CheckIns, WaitTool
from adk_longrun.testing import MockGemini, call, virtual_time


@pytest.mark.parametrize(
    ("seconds", "message"),
    [
        (30, "Waited 30 seconds."),
        (1.0, "Waited 1 second."),
        (" 2.5 ", "Waited 2.5 seconds."),
        (100, "Waited 100 seconds."),
        (-0.0, "Waited 0 seconds."),
        (1e-7, "Waited 0.0000001 seconds."),
    ],
)
@virtual_time
async def test_the_message_spells_the_time_plainly(seconds, message):
    assert await WaitTool().arun(seconds) == message
    assert now() == pytest.approx(float(seconds), abs=1e-3)


@pytest.mark.parametrize(
    ("seconds", "named"), [(1e21, "1" + "0" * 21), (inf, "infinite"), (10**400, "infinite")]
)
@virtual_time
async def test_a_request_over_the_cap_is_capped_not_refused(seconds, named):
    assert await WaitTool(60).arun(seconds, "a rollout") == (
        f"Waited 60 seconds. The request for {named} seconds was capped at 60 seconds; "
        "call again if more time is needed. Reason: a rollout"
    )


@pytest.mark.parametrize("seconds", [-1, nan, "nan", "soon", None, True, [1], -inf])
@virtual_time
async def test_bad_seconds_raise_in_python_and_are_an_error_for_the_model(seconds):
    with pytest.raises(ValueError, match="0 or more"):
        WaitTool().run(seconds)
    with MockGemini(call("wait", seconds=seconds), "sorry") as model:
        await Talk(Agent(name="a", model=model, tools=[WaitTool()])).say("go")
    assert "0 or more" in model.responses()[0]["error"]


@pytest.mark.parametrize("cap", [0, -1, inf, nan, "5", None])
def test_the_cap_must_be_finite_and_above_zero(cap):
    with pytest.raises(ValueError, match="max_seconds"):
        WaitTool(cap)


def test_the_description_states_the_current_cap():
    tool = WaitTool()
    assert "300 seconds" in tool.description
    tool.max_seconds = 0.01
    assert "0.01 seconds" in tool.description
    assert tool.run(5).startswith("Waited 0.01 seconds.")


def test_a_plain_agent_waits_without_the_job_store(processes, tmp_path):
    script = """
import asyncio, sys
from google.adk.agents import Agent
from google.adk.runners import InMemoryRunner
from adk_longrun import WaitTool
from adk_longrun.testing import MockGemini, call
model = MockGemini(call("wait", seconds=0.01), "ok")
asyncio.run(InMemoryRunner(Agent(name="a", model=model, tools=[WaitTool()])).run_debug("go"))
print(model.responses(), "dbos" in sys.modules)
"""
    output = processes.run(sys.executable, "-c", script, cold=True)
    assert (
        "[{'message': 'Waited 0.01 seconds.', 'waited_seconds': 0.01, 'capped': False}] False"
        in output
    )
    assert not list(tmp_path.glob("*.db"))


async def test_a_job_agent_with_no_jobs_opens_no_store(job_store):
    with MockGemini(call("wait", seconds=0), "ok") as model:
        await Talk(agent_with(model)).say("go")
    assert not job_store.exists()


@virtual_time
async def test_a_wait_can_be_cancelled():
    talk = Talk(Agent(name="a", model=MockGemini(call("wait", seconds=300)), tools=[WaitTool()]))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(talk.say("go"), 2)
    assert now() < 3


@virtual_time
async def test_a_wait_ends_with_the_job_and_the_exchange_is_three_model_calls():
    with MockGemini(
        call("work", seconds=42, reports=True), call("wait", seconds=300), "done"
    ) as model:
        events = await Talk(agent_with(model, sleeper(check_ins=CheckIns(every=0.5)))).say("go")
    [waited] = responses(events, "wait")
    assert (waited["waited_seconds"], waited["ended"][0]["result"]["slept"]) == (42, 42)
    assert waited["message"].startswith("Waited 42 seconds.")
    assert len(finals(events, "work")) == 1


@virtual_time
async def test_a_wait_in_the_same_turn_as_the_start_ends_with_the_job():
    with MockGemini([call("wait", seconds=300), call("work", seconds=7)], "done") as model:
        await Talk(agent_with(model, sleeper())).say("go")
    assert model.responses()[0]["waited_seconds"] == 7


@virtual_time
async def test_on_expiry_it_lists_what_still_runs_and_no_stale_milestone_follows():
    steps = [call("work", seconds=100, reports=True), call("wait", seconds=60.7), "not yet", "done"]
    with MockGemini(*steps) as model:
        events = await Talk(agent_with(model, sleeper())).say("go")
    [running] = responses(events, "wait")[0]["still_running"]
    assert (running["progress"], running["elapsed_seconds"]) == ("60%", 60.7)


@virtual_time
async def test_in_a_plain_agent_a_job_ends_only_one_wait():
    steps = [
        call("work", seconds=5),
        call("wait", seconds=60),
        "done",
        call("wait", seconds=60),
        "ok",
    ]
    with MockGemini(*steps) as model:
        talk = Talk(agent_with(model, sleeper(), kind=Agent))
        events = await talk.say("go") + await talk.say("wait again")
    assert [each["waited_seconds"] for each in responses(events, "wait")] == [5, 60]
