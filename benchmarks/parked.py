"""A process on a store with 100,000 parked jobs, beside one on a store with none."""

import os
import statistics
import time
from pathlib import Path

import psycopg

from adk_longrun import Job, long_running

from . import direct
from .apart import apart, on_each_store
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


async def load():
    engine = await direct.serving()
    job = await direct.no_op_ms(engine)
    return {"idle": await idle_share(5), "memory": memory_mb(), "a job": job}


def compare():
    url = os.environ["LONGRUN_DATABASE_URL"]
    url = url if "://" in url else str(Path(url).absolute())

    def sample():
        figures = apart("parked.load", url=url)
        starts = [apart("parked.start_up", url=url) for _ in range(2)]
        return figures | {"start-up": statistics.mean(starts)}

    none = sample()
    apart("parked.fill", url=url)
    return none, sample()


def run():
    rows = []
    for store, (none, many) in on_each_store("parked.compare"):
        ratios = {key: many[key] / none[key] for key in UNITS}
        text = "; ".join(f"{k} {UNITS[k].format(many[k])}: {ratios[k]:.2f}x" for k in UNITS)
        measure = f"{COUNT:,} parked jobs beside none, {store}"
        rows.append(row(measure, text, "1.5x each", max(ratios.values()) <= 1.5))
    return rows
