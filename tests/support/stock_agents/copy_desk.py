"""A pipeline with a loop: a writer and a critic revise a text, and a third agent publishes it."""

import asyncio

from google.adk.agents import Agent, LoopAgent, SequentialAgent
from google.adk.tools import ToolContext

from adk_longrun.testing import MockGemini, call


async def check_facts(tool_context: ToolContext) -> dict:
    """Check the draft, and end the revisions if it is sound."""
    await asyncio.sleep(2.5)
    state = tool_context.state
    state["checked"] = [*state.get("checked", []), state["draft"]]
    if len(state["checked"]) < 2:
        return {"problem": "The date is wrong."}
    state["temp:stamp"] = "approved"
    tool_context.actions.escalate = True
    return {"problem": None}


def publish(request):
    is_approved = "It is approved." in request.config.system_instruction
    return "Published." if is_approved else "Held back."


writer = Agent(
    name="writer",
    model=MockGemini("We open on 1 May.", "We open on 2 May.", then="One draft too many."),
    output_key="draft",
)
critic = Agent(
    name="critic",
    model=MockGemini(call("check_facts"), "Mend the date.", call("check_facts"), then="Sound."),
    tools=[check_facts],
    output_key="criticism",
)
publisher = Agent(
    name="publisher",
    model=MockGemini(then=publish),
    instruction="Publish {draft} It is {temp:stamp}.",
    output_key="outcome",
)
revisions = LoopAgent(name="revisions", sub_agents=[writer, critic], max_iterations=5)
root_agent = SequentialAgent(name="copy_desk", sub_agents=[revisions, publisher])
