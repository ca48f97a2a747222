"""What one job costs the process: its CPU time, its progress writes, and a big result."""

import asyncio
import os
import statistics
import time
from contextlib import closing
from functools import partial

from adk_longrun import Job, _runtime, long_running
from adk_longrun._runtime import announcements
from adk_longrun._runtime.durable import DurableEngine

from . import direct
from .apart import each_store, in_turns, on_each_store, take_turns
from .common import median_ms, row

#: How many jobs make a turn, and the pause after each start.
PACES = {"one at a time": (20, 0.04), "in a burst": (400, 0)}
TURNS = 5
BIG = "x" * 500_000


@long_running(check_ins=None, concurrency=1000)
async def limited(number: int) -> int:
    """Do nothing, after a wait in DBOS's queue."""
    return number


async def each_ms(engine, tool, count, pause, starter=None):
    ended = []

    def note(change):
        if change.after.final:
            ended.append(None)

    announcements.subscribers.append(note)
    began = time.process_time()
    for number in range(count):
        await direct.start(starter or engine, tool, number=number)
        await asyncio.sleep(pause)
    while len(ended) < count or engine.attempts:
        await asyncio.sleep(0.02)
    announcements.subscribers.remove(note)
    return (time.process_time() - began) / count * 1000


async def plain_side():
    await take_turns(partial(each_ms, await direct.serving(), direct.no_op))


async def worker_side():
    """One process both enqueues the jobs and runs them, as on the bare side.

    It has two engines, so that each job reaches the worker through the store.
    """
    with _runtime.using(DurableEngine(worker=True)):
        worker = await direct.serving()
        os.environ["LONGRUN_ENQUEUE_ONLY"] = "true"
        with closing(DurableEngine()) as starter:
            await take_turns(partial(each_ms, worker, direct.no_op, starter=starter))


async def limited_side():
    await take_turns(partial(each_ms, await direct.serving(), limited))


def cpu():
    rows = []
    sides = [*(f"job_cost.{way}_side" for way in ("plain", "worker", "limited")), "bare_dbos.side"]
    for store, urls in each_store(len(sides)):
        with in_turns(*zip(sides, urls, strict=True)) as measure:
            measure(20, 0)
            for pace, how in PACES.items():
                turns = [measure(*how) for _ in range(TURNS)]
                ours, *queued, bare = map(statistics.median, zip(*turns, strict=True))
                text = f"{ours:.1f} ms; a bare DBOS workflow {bare:.1f} ms: {ours / bare:.2f}x"
                slower = [f"{each:.1f} ms: {each / bare:.2f}x" for each in queued]
                rows += [
                    row(f"CPU for a no-op job, {pace}, {store}", text, "1.5x", ours <= 1.5 * bare),
                    row("The same on a worker", slower[0], "1.5x", queued[0] <= 1.5 * bare),
                    row("The same with a `concurrency`, which the bare queue lacks", slower[1]),
                ]
    return rows


@long_running(check_ins=None)
async def quiet(text: str) -> None:
    """Run for ever."""
    await asyncio.Event().wait()


@long_running(check_ins=None)
async def chatty(text: str, job: Job) -> None:
    """Report ten times a second."""
    for done in range(1_000_000):
        job.report(done)
        await asyncio.sleep(0.1)


async def progress_ms():
    engine = await direct.serving()
    jobs = [await direct.until(engine, quiet, lambda r: r.claimed, text=t) for t in ("x", BIG)]
    writes = [[], []]
    for serial in range(1, 301):
        for record, times in zip(jobs, writes, strict=True):
            began = time.perf_counter()
            engine.report([(record, record.activity.but(serial=serial, reports=serial))])
            times.append(time.perf_counter() - began)
    no_ops = [await direct.no_op_ms(engine)]
    for text in ("x", BIG):
        others = [await direct.start(engine, chatty, text=text) for _ in range(200)]
        while not all(job.activity.reports for job in engine.store.get_many([others[-1].id])):
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)
        no_ops.append(await direct.no_op_ms(engine))
        for job in others:
            engine.cancel(job.id)
    for job in jobs:
        engine.cancel(job.id)
    while engine.attempts:
        await asyncio.sleep(0.1)
    return [*map(median_ms, writes), *no_ops]


def progress():
    rows = []
    for store, (small, big, idle, busy, busy_big) in on_each_store("job_cost.progress_ms"):
        rows += [
            row(
                f"A progress write with 500 KB of arguments, {store}",
                f"{big:.2f} ms; small ones {small:.2f} ms: {big / small:.2f}x",
                "1.2x",
                big <= 1.2 * small,
            ),
            row(
                f"A no-op job while 200 others report, {store}",
                f"{busy:.1f} ms, and {busy_big:.1f} with big arguments; "
                f"idle {idle:.1f} ms: {max(busy, busy_big) / idle:.2f}x",
                "2x",
                max(busy, busy_big) <= 2 * idle,
            ),
        ]
    return rows


async def big_result():
    table = [{"id": n, "name": f"Airport number {n}", "lat": n / 7} for n in range(150_000)]

    @long_running(check_ins=None)
    def fetch() -> dict:
        """Return 11 MB."""
        return {"rows": table}

    engine, pauses = await direct.serving(), []
    for _ in range(5):
        job = asyncio.create_task(direct.until(engine, fetch, lambda record: record.final))
        pauses.append(0)
        while not job.done():
            began = time.perf_counter()
            await asyncio.sleep(0.001)
            pauses[-1] = max(pauses[-1], time.perf_counter() - began)
        assert job.result().state == "done"
    return [
        row("The agent's loop's longest pause for an 11 MB result", f"{median_ms(pauses):.0f} ms")
    ]
