"""The slow colleague: an ordinary agent that takes its time."""

import asyncio
import os

from google.adk.agents import Agent
from google.adk.agents.callback_context import CallbackContext

from adk_longrun import JobError
from adk_longrun.offline import choose_model


async def think_it_over(callback_context: CallbackContext) -> None:
    if callback_context.state.get("has_thought"):
        return
    callback_context.state["has_thought"] = True
    delay = os.environ.get("COLLEAGUE_DELAY_SECONDS", "").strip() or "30"
    if not delay.replace(".", "", 1).isdecimal():
        raise JobError(f"COLLEAGUE_DELAY_SECONDS must be a number, 0 or more, not {delay!r}.")
    await asyncio.sleep(float(delay))


colleague = Agent(
    name="colleague",
    model=choose_model(lambda now: "42", announce=False),
    instruction="Answer the question in one sentence.",
    before_agent_callback=think_it_over,
)
