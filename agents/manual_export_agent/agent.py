import uuid

from google.adk.agents import Agent
from google.adk.tools import LongRunningFunctionTool

from .offline import choose_model


def export_data(export_type: str) -> dict[str, str]:
    """Ask an outside system to export the user's data as csv or json. Returns a ticket."""
    return {"status": "in-progress", "progress": "0%", "ticket": uuid.uuid4().hex[:8]}


root_agent = Agent(
    name="manual_export_agent",
    model=choose_model(),
    description="Shows LongRunningFunctionTool with stock ADK alone.",
    instruction="Start an export when the user asks for one, and tell them of each response.",
    tools=[LongRunningFunctionTool(func=export_data)],
)
