"""Passes the questions of an inner agent's own jobs up to the job that runs that agent."""

import asyncio
import functools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from .. import _engine
from .._core import transitions
from .._core.errors import JobError, JobNotFound, JobRefused
from .._core.record import Question, Record
from .._engine.job_cache import JobCache
from .._execution.job import Job, operations_of
from . import asking


@asynccontextmanager
async def passing_up_questions(
    job: Job, who: str, inner: JobCache, operator_only: bool
) -> AsyncIterator[None]:
    ask = functools.partial(operations_of(job).notes.ask, operator_only=operator_only)
    watching = asyncio.create_task(_watch(job, ask, who, inner))
    try:
        yield
    finally:
        watching.cancel()
        await asyncio.wait([watching])


async def _watch(job: Job, ask: asking.Ask, who: str, inner: JobCache) -> None:
    """A question is withdrawn once it has expired, or an operator has answered it."""
    asked: dict[tuple[str, str], asyncio.Task[None]] = {}
    with inner.wakeup() as wakeup:
        try:
            while True:
                open_now = {
                    (record.id, question.id): (record, question)
                    for record in inner.records()
                    if (question := record.question)
                    and not (question.operator_only or record.options.for_person)
                }
                for key in open_now.keys() - asked.keys():
                    asked[key] = asyncio.create_task(_pass_up(job, ask, who, *open_now[key]))
                for key, task in asked.items():
                    if key not in open_now and not task.cancelling():
                        task.cancel()
                await wakeup.wait()
        finally:
            for task in asked.values():
                if not task.cancelling():
                    task.cancel()
            await asyncio.gather(*asked.values(), return_exceptions=True)


async def _pass_up(job: Job, ask: asking.Ask, who: str, record: Record, question: Question) -> None:
    engine = await _engine.get()
    schema = {"enum": question.choices}
    try:
        answer = await asking.request_input(ask, who, question.text, schema)
    except JobError:  # The user has declined, or cannot be asked.
        await engine.apply.persistently(
            record.id, lambda it, now: transitions.cancel(it, "user", now)
        )
    else:
        with suppress(JobRefused, JobNotFound):
            await engine.resolve.persistently(record.id, answer, question.id, who=job.id)
