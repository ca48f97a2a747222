"""When a `JobAgent` ends its run though jobs are open, and the short form of a job tool."""

import asyncio
import math

import pytest
from google.adk.agents import Agent, SequentialAgent
from support.jobs import durable
from support.story import Story, sent
from support.talk import Talk, agent_with, finals, now, sleeper, texts

from adk_longrun import Job, JobAgent
from adk_longrun.testing import MockGemini, call, virtual_time


@durable
async def nap(seconds: int, job: Job):
    await job.sleep(seconds)


@pytest.mark.parametrize(
    ("follow_seconds", "said"),
    [(0, ["started"]), (7, ["started", "half"]), (60, ["started", "half", "done"])],
)
@virtual_time
async def test_follow_seconds_ends_the_run_and_the_result_comes_with_the_next_message(
    follow_seconds, said
):
    model = MockGemini(call("work", seconds=10, reports=True), *said, then="ok")
    talk = Talk(agent_with(model, sleeper(), follow_seconds=follow_seconds))
    assert (texts(await talk.say("go")), round(now())) == (said, min(follow_seconds, 10))
    await asyncio.sleep(60)
    await talk.say("and?")
    assert (len(finals(await talk.stored(), "work")), model.responses()[0]["status"]) == (1, "done")


@pytest.mark.parametrize(
    ("seconds", "follow_seconds", "followed"),
    [(590, None, 590), (700, None, 0), (700, 800, 700), (900, 800, 0), (9000, math.inf, 9000)],
)
@virtual_time
async def test_the_turn_is_handed_back_before_a_long_sleep(seconds, follow_seconds, followed):
    model = MockGemini(call("nap", seconds=seconds), then="ok")
    agent = agent_with(model, nap, follow_seconds=follow_seconds, status_lines=True)
    events = await Talk(agent).say("go")
    assert round(now()) == followed
    is_told = "with your next message" in str(events[-1].content)
    assert is_told == (follow_seconds is None and not followed)


@virtual_time
async def test_a_step_never_hands_back():
    first = agent_with(
        MockGemini(call("nap", seconds=9000), "started", "slept"), nap, follow_seconds=0
    )
    steps = [first, Agent(name="next", model=MockGemini("published"))]
    events = await Talk(SequentialAgent(name="both", sub_agents=steps)).say("go")
    assert (texts(events), round(now())) == (["started", "slept", "published"], 9000)


def test_follow_seconds_cannot_be_negative():
    with pytest.raises(ValueError, match="follow_seconds"):
        JobAgent(name="worker", follow_seconds=-1)


@virtual_time
async def test_a_bare_job_function_is_the_same_tool_as_a_wrapped_one(way):
    work, seen = sleeper(), []
    for wrapped, bare in (([work], []), ([], [work])):
        with MockGemini(call("work", seconds=10, reports=True), "started", "half", "done") as model:
            async with Story(way, model, *wrapped, tools=bare, job_tools=False) as story:
                events = await story.finish("go")
        seen.append((sent(model.requests[0]), [bool(e.long_running_tool_ids) for e in events]))
    assert seen[0] == seen[1]
