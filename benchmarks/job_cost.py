"""The CPU time of one job in a burst."""

import asyncio
import os
import statistics
import time
from contextlib import closing
from functools import partial

from adk_longrun import _engine, long_running
from adk_longrun._engine.durable import durable_engine
from adk_longrun._execution import telemetry

from . import direct
from .apart import each_store, in_turns, take_turns
from .common import row

BURST, TURNS = 400, 5


@long_running(check_ins=None, concurrency=1000)
async def limited(number: int) -> int:
    """Do nothing, under a limit."""
    return number


async def each_ms(engine, tool, count, starter=None):
    ended = []

    def note(change):
        if change.after.final:
            ended.append(None)

    telemetry.subscribers.append(note)
    began = time.process_time()
    for number in range(count):
        await direct.start(starter or engine, tool, number=number)
        await asyncio.sleep(0)
    while len(ended) < count or engine.dispatcher.attempts:
        await asyncio.sleep(0.02)
    telemetry.subscribers.remove(note)
    return (time.process_time() - began) / count * 1000


async def plain_side():
    await take_turns(partial(each_ms, await direct.serving(), direct.no_op))


async def worker_side():
    """One process both enqueues the jobs and runs them.

    It has two engines, so that each job reaches the worker through a queue.
    """
    with _engine.using(durable_engine(worker=True)):
        worker = await direct.serving()
        os.environ["LONGRUN_ENQUEUE_ONLY"] = "true"
        with closing(durable_engine()) as starter:
            await take_turns(partial(each_ms, worker, direct.no_op, starter=starter))


async def limited_side():
    await take_turns(partial(each_ms, await direct.serving(), limited))


def cpu():
    rows = []
    sides = [f"job_cost.{way}_side" for way in ("plain", "worker", "limited")]
    for store, urls in each_store(len(sides)):
        with in_turns(*zip(sides, urls, strict=True)) as measure:
            measure(20)
            turns = [measure(BURST) for _ in range(TURNS)]
        plain, worker, limited = map(statistics.median, zip(*turns, strict=True))
        text = f"{plain:.1f} ms; on a worker {worker:.1f} ms; with a limit {limited:.1f} ms"
        rows.append(row(f"CPU for a no-op job in a burst, {store}", text))
    return rows
