"""The 30 functions of the benchmarks' worker."""

import asyncio
import time

from google.adk.tools import LongRunningFunctionTool

from adk_longrun import JobAgent, long_running


@long_running(check_ins=None)
async def work(seconds: float) -> float:
    """Returns the time at which it ended, by a clock that Linux shares between processes."""
    await asyncio.sleep(seconds)
    return time.perf_counter()


def spare(number):
    @long_running(name=f"spare-{number}")
    async def unused() -> int:
        """It is never called."""
        return number


for number in range(29):
    spare(number)

root_agent = JobAgent(name="timed_agent", tools=[LongRunningFunctionTool(work)])
