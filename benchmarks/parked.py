"""A process on a store with 100,000 parked jobs, beside one on a store with none."""

import os
import statistics
import time

import psycopg

from adk_longrun import Job, long_running

from . import direct
from .apart import apart, each_store, in_turns, take_turns
from .common import idle_share, memory_mb, row

COUNT = 100_000
UNITS = {
    "idle": "{:.1%} of a core",
    "memory": "{:.0f} MiB",
    "start-up": "{:.2f} s",
    "a job": "{:.1f} ms",
}


@long_running(check_ins=None, restartable=True)
async def nap(job: Job) -> None:
    """Sleep for a day."""
    await job.sleep(86400)


async def fill():
    engine = await direct.serving()
    record = await direct.until(engine, nap, lambda record: record.state == "parked")
    direct.store_copies(engine, record, COUNT)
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
        measure = f"{COUNT:,} parked jobs beside none, {store}"
        rows.append(row(measure, text, "1.5x each", max(ratios.values()) <= 1.5))
    return rows
