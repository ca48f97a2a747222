"""What a job brings to the session: its payload and, once it has ended, its files and state."""

from collections.abc import Sequence
from typing import Any

from google.adk.events import Event, EventActions
from google.adk.events.ui_widget import UiWidget
from google.adk.sessions import Session
from google.adk.tools import ToolContext
from pydantic_core import to_jsonable_python

from .. import _engine
from .._core import clock
from .._core.ids import digest
from .._core.payload import payload_of
from .._core.record import Late, Record
from . import long_results, trees
from .artifacts import Artifacts
from .memo import memo_of, transcript_of
from .prompt import pictures
from .screen import after_error_callbacks, screen_for_tool
from .transcript import Call, Transcript

_UNKNOWN = (
    "The job store has no readable record of this job, so its outcome is unknown and no update "
    "may come. Its work may have been done: ask the user before you repeat it."
)
_INNER_JOBS = (
    "Its outcome is unknown. Its agent had started these jobs, whose work may have been done or "
    "may still go on: ask the user before you repeat it."
)


async def payload_and_changes(
    record: Record,
    artifacts: Artifacts,
    session: Session,
    now: float,
    unstored: Sequence[Event] = (),
) -> tuple[dict[str, Any], EventActions]:
    """The job's payload, and its changes to the state and the artifacts.

    `unstored` are the updates that will be stored just before this one.
    """
    if record.damaged:
        return {"job_id": record.id, "status": "unknown", "message": _UNKNOWN}, EventActions()
    payload = payload_of(record, now)
    files = await artifacts.save_all()
    if files:
        payload["files"] = files
    state = dict(record.outcome.state_delta) if record.state == "done" else {}
    changes = EventActions(state_delta=state, artifact_delta=dict(artifacts.versions))
    if record.outcome.late and record.state == "done":
        transcript = transcript_of(session)
        call = transcript.calls[record.calls[-1]]
        not_applied = _apply_late_changes(
            record.outcome.late, call, transcript, session, unstored, changes
        )
        if not_applied:
            payload["not_applied"] = not_applied
    elif record.outcome.late and record.final and record.outcome.late.inner_jobs:
        payload["inner_jobs"] = await _inner_jobs(record.outcome.late)
        payload["note"] = _INNER_JOBS
    return payload, changes


async def _inner_jobs(outer: Late) -> list[dict[str, str]]:
    """The inner agent's jobs, without their own text, which its callbacks have not seen."""
    engine = await _engine.get()
    jobs = await engine.store.get_many(list(outer.inner_jobs))
    return [{"job_id": job.id, "name": job.name, "status": job.status} for job in jobs]


async def inline_response(
    record: Record, args: dict[str, Any], context: ToolContext
) -> dict[str, Any] | None:
    """The first response for a job that has ended already. ADK runs the after-tool callbacks.

    None if the outcome must come as an update, because it has a picture, a long result, findings,
    or a file that could not be saved.
    """
    ctx = context.get_invocation_context()
    gets_updates = trees.gets_updates(ctx)
    artifacts = Artifacts(record, ctx)
    has_pictures = pictures.named_in({"result": record.outcome.result}, record)
    needs_more = long_results.is_cut(record) or has_pictures or record.delivery.findings
    if gets_updates and needs_more and not record.delivery.delivered:
        memo_of(context.session).show(record)  # The update then comes before the next model call.
        return None
    payload, changes = await payload_and_changes(record, artifacts, ctx.session, clock.now())
    if gets_updates and artifacts.unsaved:
        return None
    if record.delivery.findings:
        payload["emitted"] = [each.data for each in record.delivery.findings]
    context.state.update(changes.state_delta)
    context.actions.artifact_delta.update(changes.artifact_delta)
    if gets_updates:
        memo = memo_of(context.session)
        call_id = context.function_call_id or ""
        memo.inline[record.id, call_id] = record.delivery.revision
        if artifacts.versions:
            memo.name_files[call_id] = artifacts.apply_renames
    elif not artifacts.unsaved:  # This agent gets no updates, so no loop will mark the job later.
        engine = await _engine.get()
        await engine.mark_delivered(record.id, record.delivery.revision)
    # ADK's callbacks would see only the cut payload, so screen the whole one here.
    if long_results.is_cut(record):
        return long_results.cut(await screen_for_tool(context, record, args, payload), record)
    return await after_error_callbacks(context, args, payload, record.name)


async def with_findings(payload: dict[str, Any], context: ToolContext) -> dict[str, Any]:
    """Add a job's unread findings to a tool's response, if the agent gets no updates."""
    if not payload.get("emitted_count") or trees.gets_updates(context.get_invocation_context()):
        return payload
    engine = await _engine.get()
    findings = (await engine.get(payload["job_id"])).delivery.findings
    if not findings:
        return payload
    await engine.mark_read(payload["job_id"], findings[-1].number)
    return payload | {"emitted": [each.data for each in findings]}


async def name_inline_files(session: Session, event: Event) -> None:
    """Apply the callbacks' renames to the files of a first response, before it is stored."""
    for given in event.get_function_responses():
        apply_renames = memo_of(session).name_files.pop(given.id or "", None)
        if apply_renames:
            await apply_renames(given.response or {}, event.actions.artifact_delta)


_KEPT = "The state's {!r} has changed meanwhile, and keeps that value. This call's is lost."
_REPLACED = "The state's {!r} was set by an earlier call meanwhile. That value is lost."
_STALE = "It read the state's {!r} before an earlier call had set it, so it used the old value."
_EXPIRED = "The state's {!r} lasts for one run, which has ended."


def plain(value: Any) -> Any:
    """A state value, as a session service that stores JSON would give it back."""
    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=str)


def _apply_late_changes(
    late: Late,
    call: Call,
    transcript: Transcript,
    session: Session,
    unstored: Sequence[Event],
    changes: EventActions,
) -> list[str]:
    """Add a slow `background` call's changes to `changes`, and return the payload's `not_applied`.

    Stock ADK would have finished the call before anything that came later. So if a key was written
    meanwhile, a later call or the user wins it, and an earlier call loses it. Each write that is
    lost is named to the model.

    `unstored` are the updates that will be stored just before this one.
    """
    state = dict(session.state)
    for event in unstored:
        state.update(event.actions.state_delta)
    changes.artifact_delta.update(late.artifacts)
    changes.render_ui_widgets = [UiWidget.model_validate(each) for each in late.widgets] or None
    notes = list(late.not_applied)
    notes += [_EXPIRED.format(key) for key in late.temp_keys if key not in state]

    since = [*transcript.events[call.began_at :], *unstored]
    last_writes = {key: event for event in since for key in event.actions.state_delta}
    for key in {**late.state, **late.read}:
        now = plain(state.get(key))
        write = last_writes.get(key)
        writer = _call_answered_by(write, transcript) if write else None
        if write and plain(write.actions.state_delta[key]) != now:
            writer = None  # Another session has changed it since.
        is_earlier = writer is not None and writer.began_at < call.began_at
        is_sibling = writer is not None and writer.began_at == call.began_at
        is_first_response = writer is not None and write is transcript.events[call.began_at]
        is_stale = key in late.read and late.read[key] != digest(now)

        if key not in late.state:
            if is_earlier and is_stale:
                notes.append(_STALE.format(key))
            continue
        value = late.state[key]
        is_unchanged = now == late.state_before.get(key)
        # The calls of one reply share a state, so the last to end has the value that includes all
        # their changes.
        if is_first_response:
            if not late.ended_first:
                changes.state_delta[key] = value
        elif is_sibling:
            if writer and writer.id in late.merged_calls:
                changes.state_delta[key] = value
        elif (is_earlier and not is_stale) or (not write and is_unchanged):
            changes.state_delta[key] = value
            if key in late.copied and not is_unchanged and now != value:
                notes.append(_REPLACED.format(key))
        elif now != value or is_stale:
            notes.append(_KEPT.format(key))
    return notes


def _call_answered_by(event: Event, transcript: Transcript) -> Call | None:
    """The call whose response this event is, if it is a tool's."""
    responses = event.get_function_responses() if event.author != "user" else []
    return transcript.calls.get(responses[0].id or "") if responses else None
