"""Limits across workers: a tenant behind another's backlog, and a shared `RateLimit`."""

import asyncio
import os
import statistics
import time
from bisect import bisect_left
from contextlib import ExitStack, contextmanager
from pathlib import Path

from adk_longrun._core.queries import Filter

from . import direct
from .apart import on_each_store
from .common import row
from .limited_workers.limited_agent.agent import VENDOR, make_requests, serve
from .worker import worker

AGENTS = Path(__file__).with_name("limited_workers")
BACKLOG, SAMPLES = 1000, 10
WORKERS, JOBS_EACH, REQUESTS = 3, 4, 50


@contextmanager
def workers(count, *options):
    os.environ["LONGRUN_ENQUEUE_ONLY"] = "true"
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(worker("--drain-seconds", "0", *options, agents=AGENTS))
        yield


async def result_of(engine, tool, **args):
    record = await direct.until(engine, tool, lambda record: record.final, **args)
    assert record.state == "done", record.outcome.error
    return record.outcome.result


async def waits_behind_a_backlog():
    with workers(1):
        engine, waits = await direct.serving(), []
        for _ in range(BACKLOG + 200):  # The worker gets through some of them meanwhile.
            await direct.start(engine, serve, direct.new_scope("big"), seconds=1)
        for _ in range(SAMPLES):
            called_at = time.perf_counter()
            waits.append(await result_of(engine, serve, seconds=0) - called_at)
            await asyncio.sleep(0.37)
        assert len(engine.store.ids(Filter(states=["queued"]))) >= BACKLOG
    return waits


def fairness():
    return [
        row(
            f"A tenant's job starts behind {BACKLOG:,} of another's, {store}",
            f"in {statistics.median(waits):.2f} s, and {max(waits):.2f} s at worst",
            "1 s",
            max(waits) <= 1,
        )
        for store, waits in on_each_store("limits.waits_behind_a_backlog")
    ]


async def request_times():
    with workers(WORKERS, "--max-jobs", str(JOBS_EACH)):
        engine = await direct.serving()
        results = await asyncio.gather(
            *(result_of(engine, make_requests, count=REQUESTS) for _ in range(WORKERS * JOBS_EACH))
        )
    assert len({each["process"] for each in results}) == WORKERS
    return sorted(at for each in results for at in each["times"])


def rate():
    rows = []
    for store, times in on_each_store("limits.request_times"):
        busiest = max(bisect_left(times, at + VENDOR.seconds) - n for n, at in enumerate(times))
        # The first window's requests wait for nothing, so they would flatter the rate.
        allowed = (times[-1] - times[VENDOR.count - 1]) / VENDOR.seconds * VENDOR.count
        used = (len(times) - VENDOR.count) / allowed
        rows.append(
            row(
                f"A `RateLimit` of {VENDOR.count} a second on {WORKERS} workers, {store}",
                f"{busiest} in the busiest second; {used:.0%} used",
                f"{VENDOR.count}; 90%",
                busiest <= VENDOR.count and used >= 0.9,
            )
        )
    return rows
