"""Cancels a job when ADK would have cancelled its tool.

A `ParallelAgent` stops its other branches when one escalates or fails, and an unhandled error stops
the other calls of its reply.
"""

from contextlib import suppress

from google.adk.agents import BaseAgent, InvocationContext, ParallelAgent

from .. import _engine
from .._core.errors import JobError
from .._core.record import Record
from . import trees
from .backlog import Backlog
from .faults import TakenOver

#: The `cancelled_by` of such a job. The program has moved on, so its end gets no model turn.
PROGRAM = "program"


async def after_agent(agent: BaseAgent, ctx: InvocationContext) -> None:
    """Cancel a `ParallelAgent`'s jobs if a branch has escalated.

    ADK also calls this when the client leaves, which must cancel nothing.
    """
    if not isinstance(agent, ParallelAgent):
        return
    branches = {each.name for each in agent.sub_agents}
    if any(
        event.actions.escalate and event.author in branches
        for event in ctx.session.events
        if event.invocation_id == ctx.invocation_id
    ):
        await _cancel_jobs(agent, ctx)


async def after_error(agent: BaseAgent, ctx: InvocationContext, error: Exception) -> None:
    """Cancel a `ParallelAgent`'s jobs if a branch has failed, unless a newer run has taken over."""
    errors = error.exceptions if isinstance(error, ExceptionGroup) else [error]
    if isinstance(agent, ParallelAgent) and not any(isinstance(each, TakenOver) for each in errors):
        await _cancel_jobs(agent, ctx)


async def _cancel_jobs(agent: ParallelAgent, ctx: InvocationContext) -> None:
    backlog = Backlog(ctx.session)
    await backlog.load()
    calls = backlog.transcript.calls
    for record in backlog.cache.records():
        call = calls.get(record.calls[-1])
        if call is None or call.event.invocation_id != ctx.invocation_id:
            continue
        if trees.find(agent, call.event.author):
            await cancel(record)


async def cancel(record: Record) -> None:
    """Cancel the job, with no model turn about it."""
    engine = await _engine.get()
    with suppress(JobError):  # The job has been deleted.
        if not record.final:
            await engine.cancel(record.id, PROGRAM)
        elif record.caller.awaits:  # As ADK does, drop a result that waited for its siblings.
            await engine.mark_delivered(record.id, record.delivery.revision)
