"""Put 50% and then done into a plain agent's conversation, each with a model turn of its own."""

import asyncio

from google.adk.agents import Agent
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool

from adk_longrun import Harness
from adk_longrun.offline import Reply, Situation, call, choose_model


def export_data(export_type: str) -> dict[str, str]:
    """Ask an outside system to export the user's data."""
    return {"status": "in-progress", "progress": "0%"}


def rules(now: Situation) -> Reply:
    if now.said:
        return call("export_data", export_type="csv")
    return "The export is {status}, at {progress}.".format(**now.calls[0].response)


async def main() -> None:
    tool = LongRunningFunctionTool(func=export_data)
    agent = Agent(name="exporter", model=choose_model(rules), tools=[tool])
    async with Harness(InMemoryRunner(agent)) as harness:
        conversation = await harness.open(user_id="user")
        print((await conversation.send("Export my data to CSV")).text)
        [export] = await conversation.pending()
        for status, progress in (("in-progress", "50%"), ("done", "100%"), ("in-progress", "75%")):
            turn = await conversation.inject(export.id, {"status": status, "progress": progress})
            print(turn.text if turn else f"({progress} came after the end, and was dropped.)")


if __name__ == "__main__":
    asyncio.run(main())
