"""A start in a store that is full of finished jobs, and many waiting conversations."""

import asyncio
import gc
import logging
import threading
import time
from unittest import mock

import sqlalchemy as sa
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool

from adk_longrun import Harness, JobAgent, long_running
from adk_longrun._model.queries import Filter
from adk_longrun._store.database import Database
from adk_longrun.testing import call

from . import direct
from .common import Forgetful, idle_share, median_ms, memory_mb, row

IDLE_SECONDS = 5
MANY = 10_000
gates = []
began = []


@long_running(check_ins=None)
async def work(hold: bool) -> None:
    """A quiet job."""
    began.append(time.perf_counter())
    if hold:
        gates.append(gate := asyncio.get_running_loop().create_future())
        await gate


def decide(request):
    said = request.contents[-1].parts[0].text
    return call("work", hold=said == "hold") if said in ("hold", "go") else "ok"


async def starts(harness):
    """The median time from the user's message to the first line of the body."""
    times = []
    for _ in range(50):
        conversation = await harness.open(user_id="u")
        sent = time.perf_counter()
        await conversation.send("go")
        await anext(conversation.updates())
        times.append(began[-1] - sent)
        await conversation.close()
        await asyncio.sleep(0.03)
    return median_ms(times)


async def idle(harness, count):
    while len(gates) < count:
        goal = min(count, len(gates) + 100)
        for _ in range(goal - len(gates)):
            await (await harness.open(user_id="u")).send("hold")
        while len(gates) < goal:
            await asyncio.sleep(0.05)
    await asyncio.sleep(2)
    gc.collect()
    queries = []

    def count_query(*_):
        queries.append(None)

    sa.event.listen(sa.Engine, "before_cursor_execute", count_query)
    with mock.patch.object(Database, "poll", autospec=True, side_effect=Database.poll) as poll:
        await asyncio.sleep(2)  # SQLAlchemy does not see these.
    sa.event.remove(sa.Engine, "before_cursor_execute", count_query)
    share = await idle_share(IDLE_SECONDS)
    return share, threading.active_count(), (len(queries) + poll.call_count) / 2, memory_mb()


async def measure():
    agent = JobAgent(name="agent", model=Forgetful(decide), tools=[LongRunningFunctionTool(work)])
    async with Harness(InMemoryRunner(agent)) as harness:
        empty = await starts(harness)
        engine = await direct.serving()
        direct.store_copies(engine, engine.store.find(Filter(delivered=True))[0], 10_000)
        full = await starts(harness)
        one, thousand, half, many = [await idle(harness, n) for n in (1, 1000, MANY // 2, MANY)]

    def load(sample):
        return f"{sample[0]:.1%} of a core, {sample[1]} threads, {sample[2]:.0f} queries/s"

    # The first thousand fill memory that the earlier measurements have freed.
    each = [(sample[3] - one[3]) * 1024 / n for sample, n in ((half, MANY // 2), (many, MANY))]
    flat = thousand[0] < 0.1 and thousand[1] < one[1] + 100 and thousand[2] < one[2] * 1.5
    return [
        row(
            "1,000 conversations waiting",
            f"{load(thousand)}; with one: {load(one)}",
            "10%; none per waiter",
            flat,
        ),
        row(
            f"{MANY:,} conversations waiting",
            f"{each[1]:.0f} KiB each, and {each[0]:.0f} at {MANY // 2:,}; {load(many)}",
            "linear memory",
            each[1] <= each[0] * 1.1,
        ),
        row(
            "A start with 10,000 finished jobs stored",
            f"{full:.1f} ms; empty {empty:.1f} ms: {full / empty:.2f}x",
            "2x",
            full <= 2 * empty,
        ),
    ]


def run():
    logging.getLogger("adk_longrun").disabled = True  # It would report each job left at exit.
    return asyncio.run(measure())
