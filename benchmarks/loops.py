"""What findings, `map` and `start_over` cost, in virtual time."""

import asyncio
import statistics
import time

import sqlalchemy as sa
from google.adk.runners import InMemoryRunner

from adk_longrun import Harness, Job, JobAgent, Jobs, long_running
from adk_longrun._core import clock
from adk_longrun._store.tables import blobs, jobs, journal
from adk_longrun.testing import call, virtual_time

from . import direct
from .common import Forgetful, row
from .model_calls import blind_wait, now

quiet = long_running(restartable=True, check_ins=None, milestones=())


@quiet
async def watch(job: Job, _minute: int = 1) -> None:
    await job.sleep(60)
    if _minute % 250 == 0:
        job.emit(f"Something happened in minute {_minute}.")
    if _minute < 1440:
        job.start_over(_minute=_minute + 1)


async def order(number: int) -> float:
    return now() + 25


async def check(ready_at: float) -> bool | None:
    return now() >= ready_at or None


async def buy(number: int, job: Job) -> bool:
    return await job.poll(check, await job.step("order", order, number))


@quiet
async def buy_all(count: int, job: Job) -> int:
    return sum(await job.map("buy", buy, range(count)))


@quiet
async def endless(job: Job) -> None:
    await job.step("order", order, 0)
    await job.sleep(10)
    job.start_over()


@quiet
async def counted(rounds: int, job: Job) -> None:
    for number in range(rounds):
        await job.step(f"order {number}", order, number)
        await job.sleep(10)


@virtual_time
async def calls_for(tool, **args):
    seen = []

    def decide(request):
        seen.append(request)
        return "Noted." if seen[1:] else call(tool.__name__, **args)

    runner = InMemoryRunner(JobAgent(name="agent", model=Forgetful(decide), tools=[tool]))
    async with Harness(runner) as harness:
        conversation = await harness.open(user_id="u")
        await conversation.send("go")
        await asyncio.sleep(90_000)
        assert [job["status"] for job in await Jobs().list()] == ["done"]
    return len(seen)


def calls():
    watched, mapped = calls_for(watch), calls_for(buy_all, count=20)
    hourly = blind_wait(3600, 60).calls - 2
    return [
        row(
            "Model calls for a day's watch with 5 findings, beside (a) at 60 s",
            f"{watched}; (a) {hourly} an hour, so {hourly * 24:,}",
            "8",
            watched <= 8,
        ),
        row("Model calls for 20 polled items through `map`", str(mapped), "3", mapped <= 3),
    ]


@virtual_time
async def cpu_for(tool, **args):
    engine, began = await direct.serving(), time.process_time()
    record = await direct.until(engine, tool, lambda record: record.final, **args)
    assert record.state == "done", record.outcome.error
    return time.process_time() - began


def tenfold(measure, tool, name, size, target=None):
    cpu_for(tool, **{name: 10})
    pairs = [[cpu_for(tool, **{name: n}) for n in (size, 10 * size)] for _ in range(3)]
    small, large = map(statistics.median, zip(*pairs, strict=True))
    result = f"{large:.2f} s and {small:.2f} s: {large / small:.1f}x"
    if target is None:
        return row(measure, result)
    return row(measure, result, f"{target}x", large <= target * small)


def stored(engine, job_id):
    """A job's rows, and their bytes."""
    queries = (
        sa.select(jobs.c.data + jobs.c.progress).where(jobs.c.id == job_id),
        sa.select(journal.c.entry).where(journal.c.job_id == job_id),
        sa.select(blobs.c.data).where(blobs.c.job_id == job_id),
    )
    values = [value for query in queries for (value,) in engine.store.database.rows(query)]
    return len(values), sum(map(len, values))


@virtual_time
async def rounds():
    """An old job and a young one, half a round apart, take turns."""
    engine = await direct.serving()
    old = (await direct.start(engine, endless)).id
    while engine.get.blocking(old).round < 9990:
        await asyncio.sleep(max(1, 9.9 * (9990 - engine.get.blocking(old).round)))
    await asyncio.sleep(engine.get.blocking(old).wakes_at + 5 - clock.now())
    young = (await direct.start(engine, endless)).id
    await asyncio.sleep(102.5)
    sizes, times = [stored(engine, each) for each in (old, young)], []
    for _ in range(100):
        began = time.process_time()
        await asyncio.sleep(5)
        times.append(time.process_time() - began)
    late, early = (statistics.median(times[n::2]) * 1000 for n in range(2))
    (rows, size), (early_rows, early_size) = sizes
    return row(
        "Round 10,000 of a loop with `start_over`, beside round 10",
        f"CPU {late:.1f} and {early:.1f} ms: {late / early:.2f}x; "
        f"{rows} rows of {size:,} bytes, and {early_rows} of {early_size:,}",
        "1.2x; no larger",
        late <= 1.2 * early and rows <= early_rows and size <= 1.02 * early_size,
    )


def cpu():
    return [
        tenfold("CPU for `map` over 1,000 polled items, beside 100", buy_all, "count", 100, 15),
        rounds(),
        tenfold("CPU for 300 rounds without `start_over`, beside 30", counted, "rounds", 30),
    ]
