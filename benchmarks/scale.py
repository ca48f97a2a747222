"""Many waiting conversations."""

import asyncio
import gc
import logging
import threading
from unittest import mock

import sqlalchemy as sa
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool

from adk_longrun import Harness, JobAgent, long_running
from adk_longrun._store.database import Database
from adk_longrun.testing import call

from .common import Forgetful, idle_share, memory_mb, row

IDLE_SECONDS = 5
MANY = 10_000
gates = []


@long_running(check_ins=None)
async def work() -> None:
    """A quiet job."""
    gates.append(gate := asyncio.get_running_loop().create_future())
    await gate


def decide(request):
    return call("work") if request.contents[-1].parts[0].text == "hold" else "ok"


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
        one, thousand, half, many = [await idle(harness, n) for n in (1, 1000, MANY // 2, MANY)]

    def load(sample):
        return f"{sample[0]:.1%} of a core, {sample[1]} threads, {sample[2]:.0f} queries/s"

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
    ]


def run():
    logging.getLogger("adk_longrun").disabled = True  # It would report each job left at exit.
    return asyncio.run(measure())
