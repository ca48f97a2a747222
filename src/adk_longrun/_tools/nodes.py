"""A job as a `Workflow` node: it waits or pauses, and its output is the job's result."""

import json
import math
import secrets
from contextlib import suppress
from typing import Any

from google.adk.agents import InvocationContext
from google.adk.events import Event, RequestInput
from google.adk.tools import ToolContext
from google.genai import types

from .. import _adk, _engine
from .._core import clock, policy, transitions
from .._core.errors import JobError
from .._core.marks import FindingsMark, Line
from .._core.payload import payload_of
from .._core.record import Record
from .._delivery import graphs, outcomes, status_lines, trees
from .._delivery.artifacts import Artifacts
from .._delivery.events import event_like
from .._delivery.memo import transcript_of
from .._delivery.progress import STATE_KEY, summary_of
from .._delivery.screen import screen
from .._delivery.status_lines import line_event
from .._delivery.updates import line_of
from .._delivery.writer import KEEP_ALIVE_SECONDS
from .._engine.job_cache import JobCache
from .jobs import Jobs

_SHOW_EVERY_PERCENT = 10


class JobCancelled(JobError):
    """ADK makes this name the event's `error_code`, so a front end can tell it from a failure."""


async def output_of(record: Record, context: ToolContext, *, is_reused: bool) -> Any:
    """The job's result, or a request that pauses the graph."""
    ctx = context.get_invocation_context()
    cache = JobCache.of(record.scope)
    engine = await _engine.get()
    # A node that ADK does not run again would take the client's response for its output.
    can_pause = bool(context.node and context.node.rerun_on_resume)
    is_pushed = bool(record.graph.node and record.graph.node.is_pushed)
    await _take_answer(record, context)
    shown = None
    shown_at = clock.now()
    with cache.wakeup() as wakeup:
        while True:
            record = cache.record(record.id) or await engine.get(record.id)
            question = record.question
            now = clock.now()
            is_over = record.final and now + policy.TIMER_SLACK >= policy.complete_at(record)
            asks = bool(question and not question.operator_only)
            pauses = can_pause and not record.final and (is_pushed or asks)
            findings_at = policy.findings_due_at(
                record, transcript_of(ctx.session).delivered(record.id)
            )
            if is_over or pauses or now + policy.TIMER_SLACK >= findings_at:
                await _show_findings(record, ctx)
                findings_at = math.inf
            if is_over:
                await _show_progress(record, ctx, is_news=False)
                return await _take_outcome(record, context, is_reused)
            if pauses:
                return await _pause(record, ctx)
            progress = (record.status, record.percent // _SHOW_EVERY_PERCENT)
            if progress != shown or now + policy.TIMER_SLACK >= shown_at + KEEP_ALIVE_SECONDS:
                await _show_progress(
                    record, ctx, is_news=progress != shown and record.percent < 100
                )
                shown = progress
                shown_at = now
            until = policy.complete_at(record) if record.final else shown_at + KEEP_ALIVE_SECONDS
            await wakeup.wait(min(until, findings_at) - now)


async def _show_progress(record: Record, ctx: InvocationContext, *, is_news: bool) -> None:
    """Emit the progress as a partial event, which is not stored and keeps the stream open."""
    event = Event(author=record.name, branch=ctx.branch)
    if is_news and status_lines.are_shown(ctx):
        event = event_like(event, "model", types.Part(text=line_of(record) + " "), Line())
    if not trees.is_inner(ctx):  # An `AgentTool` would store it in its caller's state.
        records = [*JobCache.of(record.scope).records(), record]
        event.actions.state_delta = {STATE_KEY: {each.id: summary_of(each) for each in records}}
    await _adk.emit(ctx, event.model_copy(update={"partial": True}))


async def _show_findings(record: Record, ctx: InvocationContext) -> None:
    """Store new findings as a message from the node, in a code block, and mark them as read."""
    findings = policy.untold(record, transcript_of(ctx.session).delivered(record.id))
    call = graphs.call_of(record)
    if findings and call:
        payload = payload_of(record, clock.now()) | {"emitted": [each.data for each in findings]}
        shown = (await screen(ctx, call, payload, record)).response.get("emitted")
        text = f"{record.name} has findings, which a callback has withheld."
        if isinstance(shown, list):
            rows = "\n".join(json.dumps(each, ensure_ascii=False, default=str) for each in shown)
            text = f"{record.name} has found:\n```json\n{rows}\n```"
        origin = Event(author=record.name, branch=ctx.branch)
        mark = FindingsMark(findings_of=record.id, emitted=findings[-1].number)
        await _adk.emit(ctx, event_like(origin, "model", types.Part(text=text), mark))
    if record.delivery.findings:
        engine = await _engine.get()
        await engine.mark_read(record.id, record.delivery.findings[-1].number)


async def _pause(record: Record, ctx: InvocationContext) -> RequestInput:
    message = line_of(record) if status_lines.are_shown(ctx) else f"Waiting for {record.name}."
    question = record.question
    call = graphs.call_of(record)
    if question and call and not question.operator_only:
        shown = (await screen(ctx, call, payload_of(record, clock.now()), record)).response
        choices = f" ({' / '.join(map(str, shown['choices']))})" if shown.get("choices") else ""
        message = f"{shown.get('message', message)}{choices}"
    pause_id = f"{record.id}.{question.id if question else ''}.{secrets.token_hex(4)}"
    return RequestInput(interrupt_id=pause_id, message=message, response_schema=None)


async def _take_answer(record: Record, context: ToolContext) -> None:
    """Pass a client's response to a pause on as the answer to the job's question, if it has one."""
    question = record.question
    if not question:
        return
    calls = transcript_of(context.session).calls.values()
    asked = [call for call in calls if call.id.startswith(f"{record.id}.{question.id}.")]
    for response in filter(None, asked[-1].responses[-1:] if asked else ()):
        keys = [key for key in ("answer", "result", "response") if key in response]
        answer = response[keys[0]] if keys else response
        engine = await _engine.get()
        with suppress(JobError):  # The question is then put again.
            await engine.resolve(record.id, answer, question.id, "person")


async def _take_outcome(record: Record, context: ToolContext, is_reused: bool) -> Any:
    ctx = context.get_invocation_context()
    engine = await _engine.get()
    artifacts = Artifacts(record, ctx)
    _, changes = await outcomes.payload_and_changes(record, artifacts, ctx.session, clock.now())
    if artifacts.unsaved:
        raise JobError(f"The files of {record.id} could not be saved. Run the graph again.")
    line = line_of(record)
    if is_reused:
        line += ", reused from an earlier run"
    origin = Event(author=record.name, branch=ctx.branch)
    ended = line_event(origin, [line], Line(node_job=record.id))
    ended.actions.artifact_delta = changes.artifact_delta
    for event in status_lines.for_host(ctx, [ended]):
        await _adk.emit(ctx, event)
    if record.state != "done":
        # From now on the node may start a new job, if it is run again.
        await engine.apply(record.id, lambda job, _: transitions.raise_in_node(job))
        raise failure_of(record)
    context.state.update(changes.state_delta)
    return (await Jobs().get(record.id))["result"]


def failure_of(record: Record) -> JobError:
    outcome = record.outcome
    if record.state == "failed":
        return JobError(f"{record.name} has failed. {outcome.error}", outcome.details)
    return JobCancelled(f"{record.name} has been cancelled.", outcome.details)
