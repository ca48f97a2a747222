"""The functions of the workers that share limits. Linux shares `perf_counter` between processes."""

import asyncio
import os
import time

from adk_longrun import Job, JobAgent, RateLimit, long_running

VENDOR = RateLimit("vendor", 20, seconds=1)


@long_running(name="serve", check_ins=None, concurrency=20, per_tenant=3)
async def serve(seconds: float) -> float:
    """Returns the time at which it began."""
    began = time.perf_counter()
    await asyncio.sleep(seconds)
    return began


async def request() -> float:
    return time.perf_counter()


@long_running(name="make_requests", check_ins=None, restartable=True)
async def make_requests(count: int, job: Job) -> dict:
    """Returns the time at which each request began, and the process that made them."""
    times = [await job.step(f"request {number}", request, limit=VENDOR) for number in range(count)]
    return {"times": times, "process": os.getpid()}


root_agent = JobAgent(name="limited_agent", tools=[serve, make_requests])
