"""Each way to reach jobs, on an input of the usual size and on a far larger one."""

import asyncio
import logging
import time
from functools import partial

import httpx
from fastapi import FastAPI
from google.adk.runners import InMemoryRunner

from adk_longrun import Harness, Job, JobAgent, Jobs, JobTools, _engine, long_running
from adk_longrun._core.queries import Filter
from adk_longrun.http import router
from adk_longrun.testing import call, virtual_time

from . import direct
from .common import Forgetful, drain, median_ms, message, new_session, row


@long_running
async def nap(seconds: float) -> None:
    await asyncio.sleep(seconds)


async def rest(number: int, job: Job) -> int:
    await job.sleep(10)
    return number


@long_running(restartable=True, check_ins=None, milestones=())
async def rest_all(count: int, job: Job) -> int:
    return len(await job.map("rest", rest, range(count)))


def runner():
    """A message is a tool's name, and the value of its argument for each call."""

    def decide(request):
        text = request.contents[-1].parts[0].text or ""
        name, *values = text.split() or [""]
        if name == "list_jobs":
            return call(name)
        key = {"nap": "seconds", "rest_all": "count"}.get(name)
        return [call(name, **{key: int(each)}) for each in values] if key else "ok"

    tools = [nap, rest_all, JobTools()]
    return InMemoryRunner(JobAgent(name="agent", model=Forgetful(decide), tools=tools))


async def timed(work):
    times = []
    for _ in range(9):
        began = time.perf_counter()
        await work()
        times.append(time.perf_counter() - began)
    return median_ms(times)


async def with_history():
    """The time of each way, with 10 finished jobs of another user's and with 100,000."""
    app, engine = FastAPI(), await _engine.get()
    harness = Harness(runner())
    app.include_router(router(harness, user=lambda: "reader"))
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")

    async def run_a_job():
        await drain(following, (await new_session(following)).id, message("nap 0"))

    async def use_the_tool():
        await chat.send("list_jobs")

    async def delete_a_session():
        session = (await client.post("/sessions")).json()["id"]
        (await client.delete(f"/sessions/{session}")).raise_for_status()

    following = runner()
    ways = {
        "a job's turn": run_a_job,
        "`list_jobs`": use_the_tool,
        "`Jobs().list(user=)`": partial(Jobs().list, user="reader"),
        "`Jobs().list(tenant=)`": partial(Jobs().list, tenant="reader"),
        "`Jobs().list()` and `adk-longrun jobs`": partial(Jobs().list, 9),
        "`GET /jobs`": partial(client.get, "/jobs"),
        "deleting a session": delete_a_session,
        "the page's list of jobs": partial(engine.store.search, Filter(), [], 0, 9),
        "the page's search": partial(engine.store.search, Filter(), ["nothing"], 0, 9),
    }
    async with harness:
        chat = await harness.open(user_id="reader")
        await chat.send("nap 3600")
        small = {name: await timed(way) for name, way in ways.items()}
        [done] = await engine.store.find(Filter(states=["done"]), 1)
        direct.store_copies(engine, done.but(scope=done.scope._replace(app="app")), 100_000)
        return {name: (small[name], await timed(way)) for name, way in ways.items()}


@virtual_time
async def cpu_for(text):
    following = runner()
    began = time.process_time()
    await drain(following, (await new_session(following)).id, message(text))
    assert {job["state"] for job in await Jobs().list(None)} == {"done"}
    return time.process_time() - began


def compared(measure, small, large, target=None):
    cpu_for(small)
    before, big, after = map(cpu_for, (small, large, small))
    little = (before + after) / 2
    result = f"{big:.2f} s and {little:.2f} s: {big / little:.1f}x"
    return row(measure, result, f"{target}x" if target else "", target and big <= target * little)


def naps(count):
    return "nap " + " ".join(str(20 + number) for number in range(count))


def run():
    logging.getLogger("adk_longrun").disabled = True  # It would report the job left at exit.
    rows = [
        compared(
            "CPU for a `map` of 3,000 items that sleep, beside 300",
            "rest_all 300",
            "rest_all 3000",
            12,
        ),
        compared(
            "CPU for 100 jobs in one session, each with its turn, beside 10", naps(10), naps(100)
        ),
    ]
    times = asyncio.run(with_history())
    result = "; ".join(f"{name} {a:.0f} and {b:.0f}" for name, (a, b) in times.items())
    return [*rows, row("Milliseconds with 10 finished jobs, and with 100,000", result)]
