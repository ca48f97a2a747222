"""A request within a turn says how the jobs stand by then."""

import asyncio

import pytest
from support.story import Story, assert_only_grows
from support.talk import finals, sleeper

from adk_longrun import CheckIns
from adk_longrun.testing import MockGemini, call, virtual_time


async def look_up(seconds: int) -> dict:
    await asyncio.sleep(seconds)
    return {"service": "up"}


def last_response(request):
    return request.contents[-1].parts[-1].function_response.response


@pytest.mark.parametrize(
    ("seconds", "status", "elapsed"), [(4, "in-progress", 14), (9, "done", 15)]
)
@virtual_time
async def test_after_a_tool_call_at_a_check_in(way, seconds, status, elapsed):
    steps = [call("work", seconds=15), "Started.", call("look_up", seconds=seconds), "Hm.", "Done."]
    with MockGemini(*steps) as model:
        work = sleeper(check_ins=CheckIns(every=10))
        async with Story(way, model, work, tools=[look_up]) as story:
            events = await story.finish("go")
    [job] = last_response(model.requests[3])["jobs_now"]
    assert (job["name"], job["status"], round(job["elapsed_seconds"])) == ("work", status, elapsed)
    assert model.responses(3)[-1] == {"service": "up"}
    assert len(finals(events, "work")) == 1
    assert_only_grows(model.requests)


@pytest.mark.parametrize(("seconds", "told"), [(4, []), (20, ["done"])])
@virtual_time
async def test_in_any_other_turn_only_a_job_that_has_ended_is_named(way, seconds, told):
    steps = [call("work", seconds=15), call("look_up", seconds=seconds), "Started.", "Done."]
    with MockGemini(*steps) as model:
        async with Story(way, model, sleeper(), tools=[look_up]) as story:
            await story.finish("go")
    assert "jobs_now" not in last_response(model.requests[1])
    assert [job["status"] for job in last_response(model.requests[2]).get("jobs_now", ())] == told
