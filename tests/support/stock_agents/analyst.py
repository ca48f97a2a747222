"""An agent with an `AgentTool`, whose own tool blocks its thread."""

import re
import time
from pathlib import Path

from google.adk.agents import Agent
from google.adk.tools import AgentTool, ToolContext

from adk_longrun.testing import MockGemini, call


def run_query(year: int, tool_context: ToolContext) -> dict:
    """Sum up a year's sales."""
    time.sleep(2.5)
    while Path("locked").exists():
        time.sleep(0.05)
    tool_context.state["rows"] = [{"year": year, "sales": year - 2000}]
    tool_context.state["queries"] = tool_context.state.get("queries", 0) + 1
    return {"sales": year - 2000}


def query(request):
    last = request.contents[-1].parts[-1]
    if last.function_response:
        return f"{last.function_response.response['sales']} million"
    return call("run_query", year=int(last.text))


def answer(request):
    last = request.contents[-1].parts[-1]
    heard = last.text or str(last.function_response.response)
    if sales := re.search(r"\d+ million", heard):
        return f"Sales were {sales[0]}."
    if year := re.fullmatch(r"Sales in (\d+)\?", heard):
        return call("database", request=year[1])
    return "I am here." if heard == "Hello?" else "I am looking it up."


database = Agent(name="database", model=MockGemini(then=query), tools=[run_query], output_key="sum")
root_agent = Agent(name="analyst", model=MockGemini(then=answer), tools=[AgentTool(database)])
