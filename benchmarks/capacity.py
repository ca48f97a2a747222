"""What limits a store on PostgreSQL: one worker's pace, and the server's work for a job."""

import asyncio
import os
import time

import psutil
import psycopg

from adk_longrun import _engine
from adk_longrun._engine.durable import durable_engine

from . import direct
from .apart import apart, postgres
from .common import row

JOBS = 800
CLIENTS = 16
_SIZE = (
    "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE relname ~ '^longrun'"
)
_CONNECTIONS = "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'"


def server_seconds(pid):
    """The CPU time of the server's processes, with those that have ended."""
    server = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:4]) for each in (server, *server.children()))


async def as_a_worker(server_pid):
    with _engine.using(durable_engine(worker=True)):
        return await saturate(server_pid)


async def saturate(server_pid):
    engine = await direct.serving()

    async def one_after_another(count):
        for number in range(count):
            job = await direct.until(engine, direct.no_op, lambda job: job.final, number=number)
            await engine.mark_delivered(job.id, job.delivery.revision)

    await asyncio.gather(*(one_after_another(2) for _ in range(CLIENTS)))
    began, cpu = time.perf_counter(), server_seconds(server_pid)
    await asyncio.gather(*(one_after_another(JOBS // CLIENTS) for _ in range(CLIENTS)))
    rate, cpu = JOBS / (time.perf_counter() - began), server_seconds(server_pid) - cpu
    with psycopg.connect(os.environ["LONGRUN_DATABASE_URL"]) as connection:
        size, connections = (connection.execute(q).fetchone()[0] for q in (_SIZE, _CONNECTIONS))
    return rate, cpu / JOBS * 1000, int(size) / (JOBS + 2 * CLIENTS) / 1024, connections


def run():
    with postgres() as server:
        pid = int((server.folder / "data" / "postmaster.pid").read_text().split()[0])
        rate, cpu, size, connections = apart("capacity.as_a_worker", pid, url=server.url)
    return [
        row(
            "One busy worker on PostgreSQL",
            f"{rate:.0f} jobs/s on {connections} connections; "
            f"for each job the server uses {cpu:.1f} ms of CPU and keeps {size:.1f} KiB",
        ),
    ]
