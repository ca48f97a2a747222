"""A process on a store with 100,000 timers, which are parked jobs, beside one with none."""

import asyncio
import os
import statistics
import time

import psycopg
from google.adk.runners import InMemoryRunner

from adk_longrun import Harness, JobAgent, Timers
from adk_longrun._core.queries import Filter
from adk_longrun.offline import Situation
from adk_longrun.testing import call

from . import direct
from .apart import apart, each_store, in_turns, take_turns
from .common import Forgetful, idle_share, memory_mb, row

COUNT = 100_000
UNITS = {
    "idle": "{:.1%} of a core",
    "memory": "{:.0f} MiB",
    "start-up": "{:.2f} s",
    "a job": "{:.1f} ms",
}


async def set_timers(harness, *seconds):
    """Each in a session of its own, which is then closed."""
    for each in seconds:
        conversation = await harness.open(user_id="u")
        await conversation.send(str(each))
        await conversation.close()


def runner_with_timers(on_firing=lambda due: None):
    def decide(request):
        now = Situation.of(request)
        if now.said:
            return call("set_timer", note=str(time.time() + float(now.said)), seconds=now.said)
        for firing in now.news[0].response.get("emitted", ()):
            on_firing(float(firing["note"]))
        return "Noted."

    return InMemoryRunner(JobAgent(name="agent", model=Forgetful(decide), tools=[Timers()]))


async def lateness():
    """From when a timer is due until the model is called, with nobody connected."""
    late = asyncio.Queue()
    runner = runner_with_timers(lambda due: late.put_nowait(time.time() - due))
    async with Harness(runner, on_turn=lambda conversation, turn: None) as harness:
        await set_timers(harness, *(5 + 1.3 * number for number in range(10)))
        return sorted([await late.get() for _ in range(10)])


async def fill():
    engine = await direct.serving()
    async with Harness(runner_with_timers()) as harness:
        await set_timers(harness, 86400)
    while not (parked := engine.store.find.blocking(Filter(states=["parked"]))):
        await asyncio.sleep(0.05)
    direct.store_copies(engine, parked[0], COUNT)
    if "://" in (url := os.environ["LONGRUN_DATABASE_URL"]):
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("VACUUM ANALYZE")  # Or the server would, during the measurement.


async def start_up():
    began = time.perf_counter()
    await direct.serving()
    return time.perf_counter() - began


async def side():
    engine = await direct.serving()

    async def load():
        job = await direct.no_op_ms(engine, samples=10)
        return {"idle": await idle_share(2), "memory": memory_mb(), "a job": job}

    await take_turns(load)


def run():
    rows = []
    for store, urls in each_store(2):
        apart("parked.start_up", url=urls[0])  # It makes the empty store.
        apart("parked.fill", url=urls[1])
        starts = [[apart("parked.start_up", url=url) for url in urls] for _ in range(3)]
        with in_turns(*(("parked.side", url) for url in urls)) as measure:
            turns = [measure() for _ in range(5)]
        none, many = (
            {key: statistics.median(turn[n][key] for turn in turns) for key in turns[0][n]}
            | {"start-up": statistics.median(pair[n] for pair in starts)}
            for n in range(2)
        )
        ratios = {key: many[key] / none[key] for key in UNITS}
        text = "; ".join(f"{k} {UNITS[k].format(many[k])}: {ratios[k]:.2f}x" for k in UNITS)
        measure = f"{COUNT:,} timers beside none, {store}"
        rows.append(row(measure, text, "1.5x each", max(ratios.values()) <= 1.5))
        late = apart("parked.lateness", url=urls[1])
        text = f"{statistics.median(late):.2f} s, and {late[-1]:.2f} s at worst"
        rows.append(row(f"A timer's lateness among them, {store}", text, "1 s", late[-1] <= 1))
    return rows
