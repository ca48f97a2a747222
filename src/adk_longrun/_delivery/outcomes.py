"""What a job brings to the session: its payload and, once it has ended, its files and state."""

from typing import Any

from google.adk.events import Event, EventActions
from google.adk.sessions import Session
from google.adk.tools import ToolContext
from pydantic_core import to_jsonable_python

from .. import _runtime
from .._model import clock
from .._model.payload import payload_of
from .._model.record import Late, Record
from . import long_results, pictures, trees
from .files import Artifacts
from .memo import memo_of
from .screen import after_error_callbacks, screen_for_tool

_UNKNOWN = (
    "The job store has no readable record of this job, so its outcome is unknown and no update "
    "may come. Its work may have been done: ask the user before you repeat it."
)


async def of(
    record: Record, artifacts: Artifacts, session: Session, now: float
) -> tuple[dict[str, Any], EventActions]:
    if record.damaged:
        return {"job_id": record.id, "status": "unknown", "message": _UNKNOWN}, EventActions()
    payload = payload_of(record, now)
    if files := await artifacts.save_all():
        payload["files"] = files
    state = dict(record.state_delta) if record.state == "done" else {}
    changes = EventActions(state_delta=state, artifact_delta=dict(artifacts.versions))
    if record.late and (not_applied := _apply(record.late, session, changes)):
        payload["not_applied"] = not_applied
    return payload, changes


def _apply(late: Late, session: Session, changes: EventActions) -> list[str]:
    """Add a `background` tool's changes, and say which of them come too late."""
    changes.artifact_delta.update(late.artifacts)
    not_applied = list(late.not_applied)
    for key, value in late.state.items():
        if plain(session.state.get(key)) in (late.state_before.get(key), value):
            changes.state_delta[key] = value
        else:
            not_applied.append(f"The state's {key!r} has changed meanwhile, and keeps that value.")
    return not_applied


def plain(value: Any) -> Any:
    """A value of the state, as a session service that stores JSON gives it back."""
    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=str)


async def inline(
    record: Record, args: dict[str, Any], context: ToolContext
) -> dict[str, Any] | None:
    """The first response of a job that has ended already. ADK runs the after-tool callbacks.

    None if it needs what only an update has: a picture, a long result, findings, or another try
    for a file.
    """
    ctx = context.get_invocation_context()
    gets_updates, artifacts = trees.gets_updates(ctx), Artifacts(record, ctx)
    has_pictures = pictures.named_in({"result": record.result}, record)
    needs_more = long_results.is_cut(record) or has_pictures or record.findings
    if gets_updates and needs_more and not record.delivered:
        memo_of(context.session).show(record)  # The update then comes before the next model call.
        return None
    payload, changes = await of(record, artifacts, ctx.session, clock.now())
    if gets_updates and artifacts.unsaved:
        return None
    if record.findings:
        payload["emitted"] = [each.data for each in record.findings]
    context.state.update(changes.state_delta)
    context.actions.artifact_delta.update(changes.artifact_delta)
    if gets_updates:
        memo, call_id = memo_of(context.session), context.function_call_id or ""
        memo.inline[record.id, call_id] = record.revision
        if artifacts.versions:
            memo.name_files[call_id] = artifacts.obey
    elif not artifacts.unsaved:  # Nothing will look at the session later.
        engine = await _runtime.get()
        await engine.mark_delivered(record.id, record.revision)
    if long_results.is_cut(record):  # ADK shows its callbacks only what the model is to get.
        return long_results.cut(await screen_for_tool(context, record, args, payload), record)
    return await after_error_callbacks(context, args, payload, record.name)


async def with_findings(payload: dict[str, Any], context: ToolContext) -> dict[str, Any]:
    """An agent that is sent no updates gets a job's findings from the tool that looks at it."""
    if not payload.get("emitted_count") or trees.gets_updates(context.get_invocation_context()):
        return payload
    engine = await _runtime.get()
    if not (findings := (await engine.get(payload["job_id"])).findings):
        return payload
    await engine.mark_read(payload["job_id"], findings[-1].number)
    return payload | {"emitted": [each.data for each in findings]}


async def name_inline_files(session: Session, event: Event) -> None:
    """The callbacks have seen a first response, and it is about to be stored."""
    for given in event.get_function_responses():
        if obey := memo_of(session).name_files.pop(given.id or "", None):
            await obey(given.response or {}, event.actions.artifact_delta)
