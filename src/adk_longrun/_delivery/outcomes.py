"""What a job brings to the session: its payload and, once it has ended, its files and state."""

from collections.abc import Sequence
from typing import Any

from google.adk.events import Event, EventActions
from google.adk.sessions import Session
from google.adk.tools import ToolContext

from .. import _runtime
from .._model import clock
from .._model.payload import payload_of
from .._model.record import Late, Record
from . import late, long_results, pictures, trees
from .files import Artifacts
from .memo import memo_of, transcript_of
from .screen import after_error_callbacks, screen_for_tool

_UNKNOWN = (
    "The job store has no readable record of this job, so its outcome is unknown and no update "
    "may come. Its work may have been done: ask the user before you repeat it."
)
_INNER_JOBS = (
    "Its outcome is unknown. Its agent had started these jobs, whose work may have been done or "
    "may still go on: ask the user before you repeat it."
)


async def of(
    record: Record,
    artifacts: Artifacts,
    session: Session,
    now: float,
    unstored: Sequence[Event] = (),
) -> tuple[dict[str, Any], EventActions]:
    """`unstored` are the updates that will be stored just before this one."""
    if record.damaged:
        return {"job_id": record.id, "status": "unknown", "message": _UNKNOWN}, EventActions()
    payload = payload_of(record, now)
    if files := await artifacts.save_all():
        payload["files"] = files
    state = dict(record.outcome.state_delta) if record.state == "done" else {}
    changes = EventActions(state_delta=state, artifact_delta=dict(artifacts.versions))
    if record.outcome.late and record.state == "done":
        transcript = transcript_of(session)
        call = transcript.calls[record.calls[-1]]
        if not_applied := late.apply(
            record.outcome.late, call, transcript, session, unstored, changes
        ):
            payload["not_applied"] = not_applied
    elif record.outcome.late and record.final and record.outcome.late.inner_jobs:
        payload["inner_jobs"] = await _inner_jobs(record.outcome.late)
        payload["note"] = _INNER_JOBS
    return payload, changes


async def _inner_jobs(outer: Late) -> list[dict[str, str]]:
    """With nothing that they have worded, since their callbacks are not at hand."""
    engine = await _runtime.get()
    jobs = await engine.store.get_many(list(outer.inner_jobs))
    return [{"job_id": job.id, "name": job.name, "status": job.status} for job in jobs]


async def inline(
    record: Record, args: dict[str, Any], context: ToolContext
) -> dict[str, Any] | None:
    """The first response of a job that has ended already. ADK runs the after-tool callbacks.

    None if it needs what only an update has: a picture, a long result, findings, or another try
    for a file.
    """
    ctx = context.get_invocation_context()
    gets_updates, artifacts = trees.gets_updates(ctx), Artifacts(record, ctx)
    has_pictures = pictures.named_in({"result": record.outcome.result}, record)
    needs_more = long_results.is_cut(record) or has_pictures or record.delivery.findings
    if gets_updates and needs_more and not record.delivery.delivered:
        memo_of(context.session).show(record)  # The update then comes before the next model call.
        return None
    payload, changes = await of(record, artifacts, ctx.session, clock.now())
    if gets_updates and artifacts.unsaved:
        return None
    if record.delivery.findings:
        payload["emitted"] = [each.data for each in record.delivery.findings]
    context.state.update(changes.state_delta)
    context.actions.artifact_delta.update(changes.artifact_delta)
    if gets_updates:
        memo, call_id = memo_of(context.session), context.function_call_id or ""
        memo.inline[record.id, call_id] = record.delivery.revision
        if artifacts.versions:
            memo.name_files[call_id] = artifacts.obey
    elif not artifacts.unsaved:  # Nothing will look at the session later.
        engine = await _runtime.get()
        await engine.mark_delivered(record.id, record.delivery.revision)
    if long_results.is_cut(record):  # ADK shows its callbacks only what the model is to get.
        return long_results.cut(await screen_for_tool(context, record, args, payload), record)
    return await after_error_callbacks(context, args, payload, record.name)


async def with_findings(payload: dict[str, Any], context: ToolContext) -> dict[str, Any]:
    """An agent that is sent no updates gets a job's findings from the tool that looks at it."""
    if not payload.get("emitted_count") or trees.gets_updates(context.get_invocation_context()):
        return payload
    engine = await _runtime.get()
    if not (findings := (await engine.get(payload["job_id"])).delivery.findings):
        return payload
    await engine.mark_read(payload["job_id"], findings[-1].number)
    return payload | {"emitted": [each.data for each in findings]}


async def name_inline_files(session: Session, event: Event) -> None:
    """The callbacks have seen a first response, and it is about to be stored."""
    for given in event.get_function_responses():
        if obey := memo_of(session).name_files.pop(given.id or "", None):
            await obey(given.response or {}, event.actions.artifact_delta)
