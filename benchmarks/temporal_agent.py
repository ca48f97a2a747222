"""Temporal's side of `temporal.py`. It runs in an environment of its own."""

import asyncio
import os
import sys
import time
import uuid
from datetime import timedelta

from google.adk import Agent
from google.adk.runners import InMemoryRunner
from google.genai import types
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.google_adk import GoogleAdkPlugin, TemporalModel
from temporalio.google_adk.workflow import activity_as_tool
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

ends = []


@activity.defn
async def work() -> dict:
    """Do the work."""
    await asyncio.sleep(0.15)
    ends.append(time.perf_counter())
    return {"rows": 10}


@workflow.defn
class Conversation:
    @workflow.run
    async def run(self) -> None:
        tool = activity_as_tool(work, start_to_close_timeout=timedelta(minutes=1))
        agent = Agent(name="agent", model=TemporalModel("gemini-3.8-flash"), tools=[tool])
        runner = InMemoryRunner(agent)
        runner.auto_create_session = True
        message = types.Content(role="user", parts=[types.Part(text="go")])
        async for _ in runner.run_async(user_id="u", session_id="s", new_message=message):
            pass


async def main():
    runtime = Runtime(telemetry=TelemetryConfig(logging=None))  # Its log would mix with the output.
    address = os.environ["TEMPORAL_ADDRESS"]
    client = await Client.connect(address, plugins=[GoogleAdkPlugin()], runtime=runtime)
    # The sandbox would import this file again for each conversation, which is not its fastest.
    options = {"workflows": [Conversation], "workflow_runner": UnsandboxedWorkflowRunner()}
    async with Worker(client, task_queue="bench", activities=[work], **options):
        while await asyncio.to_thread(sys.stdin.readline):
            await client.execute_workflow(Conversation.run, id=uuid.uuid4().hex, task_queue="bench")
            print(ends.pop(), flush=True)


asyncio.run(main())
