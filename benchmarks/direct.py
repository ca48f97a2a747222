"""Starts jobs straight on the engine, for the measurements that ADK's own work would swamp."""

import asyncio
import secrets
import time

from adk_longrun import _engine, long_running
from adk_longrun._core import clock
from adk_longrun._core.function import Private
from adk_longrun._core.ids import digest, new_job_id
from adk_longrun._core.record import Code, Delivery, InputDigests, Record, Scope
from adk_longrun._engine.job_cache import JobCache
from adk_longrun._store.rows import changing_columns, fixed_columns
from adk_longrun._store.tables import jobs

from .common import median_ms


@long_running(check_ins=None)
async def no_op(number: int) -> int:
    """Do nothing."""
    return number


async def serving():
    engine = await _engine.get()
    await engine.serve()
    return engine


def new_scope(user="u"):
    return Scope("app", user, secrets.token_hex(16))


async def start(engine, tool, scope=None, **args):
    """What a call of the tool stores. With no `scope`, the job has a session to itself."""
    function = tool.job_function
    scope = scope or new_scope()
    record = Record(
        id=new_job_id(),
        scope=scope,
        tenant=scope.user,
        name=function.name,
        calls=[f"adk-{secrets.token_hex(18)}"],
        created_at=clock.now(),
        function=function.key,
        code=Code(instance=function.instance, process_local=function.is_local),
        inputs=InputDigests(args_digest=digest(args), private_digest=digest(None)),
        options=function.stored_options(),
        delivery=Delivery(seal=secrets.token_hex(16)),
    )
    return await engine.start(record, args, Private())


async def until(engine, tool, condition, **args):
    """Start a job, and give its record once the condition holds of it."""
    cache = JobCache.of(new_scope())
    with cache.wakeup() as wakeup:
        job_id = (await start(engine, tool, cache.scope, **args)).id
        while not condition(record := cache.record(job_id)):
            assert not record.final, record.outcome.error
            await wakeup.wait()
    return record


async def no_op_ms(engine, samples=40):
    """The median time from a no-op job's start until its result is stored."""
    times = []
    for number in range(samples):
        began = time.perf_counter()
        await until(engine, no_op, lambda record: record.final, number=number)
        times.append(time.perf_counter() - began)
        await asyncio.sleep(0.037)  # Out of step with every periodic write.
    return median_ms(times)


def store_copies(engine, record, count):
    """Fill the store with copies of a job's row, each in a session of its own."""
    for _ in range(count // 1000):
        copies = [record.but(id=new_job_id(), scope=new_scope()) for _ in range(1000)]
        rows = [fixed_columns(each) | changing_columns(each) | {"changed_at": 0} for each in copies]
        with engine.store.database.write() as connection:
            connection.execute(jobs.insert(), rows)
