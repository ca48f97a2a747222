"""A tool that asks for a confirmation, beside one that can be slow, in each kind of tree."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from google.adk.agents import Agent, SequentialAgent
from google.adk.apps import ResumabilityConfig
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import FunctionTool, ToolContext
from google.adk.workflow import Workflow
from google.genai import types
from support.talk import Talk, by_hand, calls, texts

from adk_longrun import Harness, JobAgent, background
from adk_longrun.offline import Situation
from adk_longrun.testing import MockGemini, call, virtual_time


async def unused() -> None:
    """With a `background` tool, the library shapes the agent's requests."""


def pay_if_confirmed() -> dict:
    return {"paid": True}


def pay_after_asking(tool_context: ToolContext) -> dict:
    if not tool_context.tool_confirmation:
        tool_context.request_confirmation(hint="Pay?")
        return {"status": "asked"}
    return {"paid": tool_context.tool_confirmation.confirmed}


PAY = {
    "required": FunctionTool(pay_if_confirmed, require_confirmation=True),
    "requested": FunctionTool(pay_after_asking),
}


class Payer(BaseLlm):
    """Unlike `MockGemini`, it takes the call straight after a summary that stock ADK may send."""

    model: str = "payer"
    tool: str
    read: list | None = None

    async def generate_content_async(self, llm_request, stream=False):
        reply = call(self.tool) if self.read is None else "Well."
        self.read = [each.response for each in Situation.of(llm_request).calls]
        yield LlmResponse(content=types.ModelContent(reply))


def root_of(tree, kind, model, tools):
    payer = kind(name="payer", model=model, tools=tools)
    if tree == "single":
        return payer
    clerk = kind(name="clerk", model=MockGemini(then="Filed."))
    if tree == "sequence":
        return SequentialAgent(name="root", sub_agents=[payer, clerk])
    return Workflow(name="root", edges=[("START", payer, clerk)])


async def play(way, tree, asking, is_confirmed, **app):
    """After each message: the replies, the responses last read, and the number of summaries.

    With `is_confirmed=None` the user ignores the request.
    """
    model = Payer(tool=PAY[asking].name)
    kind = JobAgent if way in ("following", "pushed") else Agent
    tools = [PAY[asking], unused if way == "stock" else background(unused)]
    talk = Talk(root_of(tree, kind, model, tools), **app)
    seen = []
    async with AsyncExitStack() as stack:
        chat = None
        if way.startswith("pushed"):
            harness = await stack.enter_async_context(Harness(talk.runner))
            chat = await harness.open(**talk.ids)

        async def send(part):
            await (chat.send(types.UserContent(part)) if chat else talk.say(part))
            await asyncio.sleep(60)
            events = await talk.stored()
            summaries = sum(bool(event.actions.compaction) for event in events)
            seen.append((texts(events), model.read, summaries))

        await send(types.Part(text="Pay."))
        [request] = calls(await talk.stored(), "adk_request_confirmation")
        if is_confirmed is not None:
            await send(by_hand(request.id, request.name, {"confirmed": is_confirmed}))
        for text in ("Thanks.", "Bye."):
            await send(types.Part(text=text))
    return seen


@pytest.mark.parametrize(("is_resumable", "is_confirmed"), [(True, True), (False, False)])
@pytest.mark.parametrize("asking", PAY)
@pytest.mark.parametrize("tree", ["single", "sequence", "workflow"])
@virtual_time
async def test_the_turns_around_a_confirmation_are_stocks(
    way, tree, asking, is_resumable, is_confirmed
):
    case = (tree, asking, is_confirmed)
    app = {"resumability_config": ResumabilityConfig(is_resumable=is_resumable)}
    assert await play(way, *case, **app) == await play("stock", *case, **app)


@pytest.mark.parametrize("asking", PAY)
@virtual_time
async def test_a_request_that_the_user_ignores_does_not_stop_compaction(way, asking):
    summarizer = LlmEventSummarizer(llm=MockGemini(then="In short, nothing was paid."))
    config = EventsCompactionConfig(summarizer=summarizer, compaction_interval=1, overlap_size=0)
    case = ("single", asking, None)
    stock = await play("stock", *case, events_compaction_config=config)
    assert stock[-1][-1] > 1
    assert await play(way, *case, events_compaction_config=config) == stock
