"""The job that a worker runs for the `other_process` benchmark."""

import asyncio
import time

from google.adk.tools import LongRunningFunctionTool

from adk_longrun import JobAgent, long_running


@long_running(check_ins=None)
async def work(seconds: float) -> float:
    """Returns the time at which it ended."""
    await asyncio.sleep(seconds)
    return time.time()


root_agent = JobAgent(name="timed_agent", tools=[LongRunningFunctionTool(work)])
