"""The state of `background` calls that overlap each other, or the user's next message."""

import asyncio
import time

import pytest
from google.adk.agents import Agent
from google.adk.tools import AgentTool, ToolContext
from support.story import Story
from support.talk import finals

from adk_longrun import background
from adk_longrun.testing import MockGemini, call, virtual_time


def quiet(tool, seconds=2):
    return background(tool, seconds, check_ins=None)


def notes(events, name):
    return [each.get("not_applied", []) for each in finals(events, name)]


async def in_two_messages(way, tool, first, second):
    """Gives the state and the events, once both calls have ended."""
    model = MockGemini(first, "started", second, then="ok")
    async with Story(way, model, tools=[tool]) as story:
        await story.say("one")
        events = await story.finish("two")
        return await story.state(), events


@pytest.mark.parametrize("lengths", [(10, 20, 30), (30, 20, 10), (10, 10, 10)])
@virtual_time
async def test_three_slow_calls_of_one_reply_each_add_to_a_list(way, lengths):
    async def add(name: str, seconds: float, tool_context: ToolContext) -> str:
        await asyncio.sleep(seconds)
        tool_context.state["pets"] = [*tool_context.state.get("pets", []), name]
        return name

    made = [call("add", name=name, seconds=s) for name, s in zip("abc", lengths, strict=True)]
    async with Story(way, MockGemini(made, then="ok"), tools=[quiet(add)]) as story:
        events = await story.finish("go")
        assert sorted((await story.state())["pets"]) == ["a", "b", "c"]
    assert notes(events, "add") == [[], [], []]


@pytest.mark.parametrize("patience", [0, 60])
@virtual_time
async def test_sync_calls_of_one_reply_take_turns_with_the_state(way, patience):
    def add(name: str, tool_context: ToolContext) -> str:
        cart = tool_context.state.get("cart", [])
        time.sleep(0.02)
        tool_context.state["cart"] = [*cart, name]
        return name

    model = MockGemini([call("add", name=name) for name in "abc"], then="ok")
    async with Story(way, model, tools=[quiet(add, patience)]) as story:
        await story.finish("go")
        assert await story.state() == {"cart": ["a", "b", "c"]}


async def query(year: int, seconds: float, tool_context: ToolContext) -> int:
    await asyncio.sleep(seconds)
    tool_context.state["rows"] = year
    return year


@pytest.mark.parametrize(("seconds", "is_named"), [(60, False), (10, True), (0, True)])
@virtual_time
async def test_the_later_call_wins_a_key_whichever_ends_first(way, seconds, is_named):
    first = call("query", year=2024, seconds=30)
    state, events = await in_two_messages(
        way, quiet(query), first, call("query", year=2025, seconds=seconds)
    )
    assert state == {"rows": 2025}
    assert ("'rows' has changed meanwhile" in str(notes(events, "query"))) == is_named


@virtual_time
async def test_the_later_call_of_an_agent_wins_its_output_key(way):
    async def slowly(request):
        await asyncio.sleep(30)
        return request.contents[0].parts[0].text

    analyst = AgentTool(Agent(name="analyst", model=MockGemini(then=slowly), output_key="rows"))
    first, second = (call("analyst", request=year) for year in ("2024", "2025"))
    state, events = await in_two_messages(way, quiet(analyst), first, second)
    assert state == {"rows": "2025"}
    assert "set by an earlier call meanwhile" in notes(events, "analyst")[1][0]


async def count(reads_first: bool, tool_context: ToolContext) -> str:
    await asyncio.sleep(0 if reads_first else 30)
    before = tool_context.state.get("n", 0)
    await asyncio.sleep(30 if reads_first else 0)
    tool_context.state["n"] = before + 1
    return "counted"


@virtual_time
async def test_a_later_call_reads_what_an_earlier_one_has_written_by_then(way):
    made = call("count", reads_first=False)
    state, events = await in_two_messages(way, quiet(count), made, made)
    assert (state, notes(events, "count")) == ({"n": 2}, [[], []])


@virtual_time
async def test_a_write_that_rests_on_a_stale_read_is_named_though_the_values_are_equal(way):
    made = call("count", reads_first=True)
    state, events = await in_two_messages(way, quiet(count), made, made)
    assert state == {"n": 1}
    assert "'n' has changed meanwhile" in notes(events, "count")[1][0]


@virtual_time
async def test_a_call_that_has_read_a_key_too_early_says_so(way):
    async def use(is_writer: bool, tool_context: ToolContext) -> str:
        found = None if is_writer else tool_context.state.get("project")
        await asyncio.sleep(30)
        tool_context.state["project" if is_writer else "report"] = str(found)
        return "used"

    first, second = (call("use", is_writer=each) for each in (True, False))
    _, events = await in_two_messages(way, quiet(use), first, second)
    assert "read the state's 'project' before an earlier call" in notes(events, "use")[1][0]


@virtual_time
async def test_temp_state_whose_run_has_ended_is_named_and_never_stored():
    async def fetch(tool_context: ToolContext) -> str:
        await asyncio.sleep(30)
        tool_context.state["temp:token"] = "hush"
        return "fetched"

    async with Story("following", MockGemini(call("fetch"), then="ok"), tools=[quiet(fetch)]) as it:
        await it.say("go")
        await asyncio.sleep(60)
        events = await it.finish("and?")
    assert "'temp:token' lasts for one run" in notes(events, "fetch")[0][0]
    assert "hush" not in str(events)
