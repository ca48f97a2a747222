"""An agent whose job returns a card number, and whose callback masks it."""

import asyncio
import re

from google.adk.tools import LongRunningFunctionTool

from adk_longrun import JobAgent, JobTools, long_running
from adk_longrun.offline import OfflineModel, call


@long_running
async def find_card() -> str:
    """Find the customer's card."""
    await asyncio.sleep(1)
    return "4111 1111 1111 1234"


def mask(tool, args, tool_context, tool_response):
    if tool.name == "find_card" and "result" in tool_response:
        return tool_response | {"result": re.sub(r"\d{4} ", "xxxx ", tool_response["result"])}
    return None


def rules(now):
    if now.said == "check":
        return call("check_job", job_id=now.calls[0].response["job_id"])
    if now.said:
        return call("find_card")
    return f"{now.news[-1].name} says {now.news[-1].response.get('result', 'nothing yet')}"


root_agent = JobAgent(
    name="cards",
    model=OfflineModel(rules=rules, announce=False),
    tools=[LongRunningFunctionTool(find_card), JobTools()],
    after_tool_callback=mask,
)
