"""A server with 1,000 open event streams: its idle load, and a result's way to one reader."""

import asyncio
import socket
import subprocess
import time
from contextlib import AsyncExitStack

import httpx
import psutil
import uvicorn
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool

from adk_longrun import Harness, JobAgent, long_running
from adk_longrun.testing import call
from tests.support.serving import app_of, new_session, say, stream_of

from .apart import command
from .common import Forgetful, median_ms, row

STREAMS = 1000
# One round of the streams' keep-alive comments.
IDLE_SECONDS = 15


@long_running(check_ins=None)
async def work() -> float:
    """Returns the time at which it ended, by a clock that Linux shares between processes."""
    await asyncio.sleep(0.15)
    return time.perf_counter()


def decide(request):
    return call("work") if request.contents[-1].parts[0].text == "go" else "ok"


async def serve(descriptor):
    agent = JobAgent(name="agent", model=Forgetful(decide), tools=[LongRunningFunctionTool(work)])
    config = uvicorn.Config(app_of(Harness(InMemoryRunner(agent))), log_config=None)
    await uvicorn.Server(config).serve([socket.socket(fileno=descriptor)])


def result_in(event):
    parts = event.get("content", {}).get("parts", [{}])
    return parts[0].get("functionResponse", {}).get("response", {}).get("result")


async def result_ms(client):
    times = []
    for _ in range(25):
        session = await new_session(client)
        async with stream_of(client, session) as stream:
            await say(client, session, "go")
            ended = result_in(await stream.until("event", result_in))
            times.append(time.perf_counter() - ended)
            await stream.until_said("ok")
    return median_ms(times)


async def measure(url, server):
    def new_client():
        options = {"headers": {"x-user": "u"}, "timeout": 60, "verify": False}
        return stack.enter_async_context(httpx.AsyncClient(base_url=url, **options))

    async with AsyncExitStack() as stack:
        client = await new_client()
        lone = await result_ms(client)
        for _ in range(STREAMS):  # A client each, since one with 1,000 connections is slow.
            reader = await new_client()
            await stack.enter_async_context(stream_of(reader, await new_session(client)))
        await asyncio.sleep(1)
        before = sum(server.cpu_times()[:2])
        await asyncio.sleep(IDLE_SECONDS)
        share = (sum(server.cpu_times()[:2]) - before) / IDLE_SECONDS
        return share, lone, await result_ms(client)


def run():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        with psutil.Popen(
            command("streams.serve", descriptor), pass_fds=[descriptor], stdout=subprocess.DEVNULL
        ) as server:
            try:
                share, lone, among = asyncio.run(measure(url, server))
            finally:
                server.kill()
    return [
        row(
            f"{STREAMS:,} open event streams",
            f"{share:.1%} of a core; a result reaches its reader in {among:.1f} ms, "
            f"and a lone stream's in {lone:.1f} ms: {among / lone:.2f}x",
            "10%; 2x",
            share < 0.1 and among <= 2 * lone,
        )
    ]
