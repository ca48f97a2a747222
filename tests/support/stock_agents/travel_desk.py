"""An agent under two plugins: a guardrail on the user's message, and a cache of responses."""

import asyncio
import re

from google.adk.agents import Agent
from google.adk.apps import App
from google.adk.models import LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.tools import ToolContext
from google.genai import types

from adk_longrun.testing import MockGemini, call


async def find_fare(city: str, tool_context: ToolContext) -> dict:
    """Find the lowest fare."""
    await asyncio.sleep(2.5)
    tool_context.state["searches"] = [*tool_context.state.get("searches", []), city]
    return {"fare": f"{10 * len(city)} euros"}


class Guardrail(BasePlugin):
    async def before_model_callback(self, *, callback_context, llm_request):
        if not re.search(r"card \d", llm_request.contents[-1].parts[0].text or ""):
            return None
        callback_context.state["blocked"] = callback_context.state.get("blocked", 0) + 1
        return LlmResponse(content=types.ModelContent("Never send me a card's number."))


class Cache(BasePlugin):
    async def before_tool_callback(self, *, tool, tool_args, tool_context):
        return tool_context.state.get(f"app:fare to {tool_args['city']}")

    async def after_tool_callback(self, *, tool, tool_args, tool_context, result):
        tool_context.state[f"app:fare to {tool_args['city']}"] = result


def answer(request):
    last = request.contents[-1].parts[-1]
    heard = last.text or str(last.function_response.response)
    if fare := re.search(r"\d+ euros", heard):
        return f"It costs {fare[0]}."
    if city := re.fullmatch(r"A flight to (\w+)", heard):
        return call("find_fare", city=city[1])
    return "I am looking it up."


root_agent = Agent(name="travel_desk", model=MockGemini(then=answer), tools=[find_fare])
app = App(name="travel_desk", root_agent=root_agent, plugins=[Guardrail("guard"), Cache("cache")])
