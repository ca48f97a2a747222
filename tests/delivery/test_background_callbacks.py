"""What callbacks and plugins see of a slow call, and what its job then stores."""

import asyncio
import contextvars

import pytest
from google.adk.plugins import BasePlugin
from google.adk.tools import FunctionTool, ToolContext
from google.adk.tools.base_toolset import BaseToolset
from support.story import Story
from support.talk import Talk, agent_with, finals, on_job, sleeper

from adk_longrun import Jobs, _engine, background
from adk_longrun._core.record import Caller, Late
from adk_longrun.testing import MockGemini, call, virtual_time

CARD = "4111-1111"


async def find(tool_context: ToolContext) -> dict:
    await asyncio.sleep(30)
    tool_context.state["card"] = CARD
    return {"card": CARD}


def quiet(tool):
    return background(tool, check_ins=None)


def mask(tool, args, tool_context, tool_response):
    return {"card": tool_response["card"][-4:]} if tool.name == "find" else None


class Cache(BasePlugin):
    def __init__(self):
        super().__init__("cache")
        self.kept = {}

    async def before_tool_callback(self, *, tool, tool_args, tool_context):
        return self.kept.get(tool.name)

    async def after_tool_callback(self, *, tool, tool_args, tool_context, result):
        self.kept.setdefault(tool.name, result)


@virtual_time
async def test_a_caching_plugin_never_gets_the_placeholder(way):
    cache = Cache()
    model = MockGemini(call("find"), then="ok")
    async with Story(way, model, tools=[quiet(find)], app={"plugins": [cache]}) as story:
        await story.say("go")
        assert cache.kept == {}
        await asyncio.sleep(60)
    assert cache.kept == {"find": {"card": CARD}}


@virtual_time
async def test_the_job_stores_only_what_the_callbacks_pass_though_a_filter_hides_the_tool(way):
    class Once(BaseToolset):
        async def get_tools(self, readonly_context=None):
            return [] if len(model.requests) else [FunctionTool(find)]

    model = MockGemini(call("find"), then="ok")
    async with Story(way, model, tools=[quiet(Once())], after_tool_callback=mask) as story:
        await story.finish("go")
    [job] = await Jobs().list()
    assert job["result"] == model.responses()[0]["result"] == {"card": "1111"}


async def hangs(tool, args, tool_context, tool_response):
    await asyncio.sleep(1000)


def raises(tool, args, tool_context, tool_response):
    raise ValueError(f"Cannot check {tool_response}.")


@pytest.mark.parametrize("callback", [hangs, raises])
@virtual_time
async def test_if_a_callback_fails_nothing_is_kept_and_the_job_says_that_the_tool_ran(
    way, callback
):
    model = MockGemini(call("find"), then="ok")
    async with Story(way, model, tools=[quiet(find)], after_tool_callback=callback) as story:
        events = await story.finish("go")
        assert await story.state() == {}
    [final] = finals(events, "find")
    assert (final["status"], "The tool did run" in final["error"]) == ("failed", True)
    assert CARD not in str([events, await Jobs().get(final["job_id"])])


@virtual_time
async def test_the_error_callbacks_hear_of_a_cancel_once(way):
    heard = []
    model = MockGemini(call("find"), on_job("cancel_job"), then="ok")

    def on_error(tool, args, tool_context, error):
        heard.append(type(error))

    async with Story(way, model, tools=[quiet(find)], on_tool_error_callback=on_error) as story:
        await story.finish("go")
    assert heard == [asyncio.CancelledError]


@pytest.mark.parametrize(("had_objects", "shown"), [(False, "'1111'"), (True, "withheld")])
@virtual_time
async def test_a_result_that_was_stored_before_its_callbacks_ran_still_passes_them(
    had_objects, shown
):
    model = MockGemini(call("find"), then="ok")
    talk = Talk(agent_with(model, tools=[quiet(find)]))
    await talk.say_then_stop("go", at="ok")
    await asyncio.sleep(60)
    [job] = await Jobs().list()

    def as_released(record, _):
        return record.but(caller=Caller()).with_outcome(late=Late(had_objects=had_objects))

    await (await _engine.get()).apply(job["job_id"], as_released)

    talk.runner.agent.after_tool_callback = mask
    [final] = finals(await talk.say("and?"), "find")
    assert (CARD in str(final), shown in str(final)) == (False, True)


class Spans(BasePlugin):
    """Keeps a stack in a context variable, as `BigQueryAgentAnalyticsPlugin` does."""

    def __init__(self):
        super().__init__("spans")
        self.stack = contextvars.ContextVar("spans", default=())
        self.closed = []

    def _open(self, name):
        self.stack.set((*self.stack.get(), name))

    def _close(self, name):
        *rest, top = self.stack.get() or [None]
        self.stack.set(tuple(rest))
        self.closed.append((name, top))

    async def before_agent_callback(self, *, agent, callback_context):
        self._open(agent.name)

    async def after_agent_callback(self, *, agent, callback_context):
        self._close(agent.name)

    async def before_tool_callback(self, *, tool, tool_args, tool_context):
        self._open(tool.name)

    async def after_tool_callback(self, *, tool, tool_args, tool_context, result):
        self._close(tool.name)


@virtual_time
async def test_a_plugin_that_pairs_its_callbacks_closes_only_the_span_that_it_opened(way):
    spans = Spans()
    made = [call("work", seconds=10, reports=True), call("find")]
    model = MockGemini(made, on_job("check_job"), then="ok")
    async with Story(way, model, sleeper(), tools=[quiet(find)], app={"plugins": [spans]}) as story:
        await story.finish("go")
    assert [each for each in spans.closed if each[0] != each[1]] == []
    assert spans.closed.count(("find", "find")) == 1
    assert spans.closed.count(("work", "work")) > 2
