"""Makes the events that put updates into a session."""

from collections.abc import Sequence
from typing import Any

from google.adk.agents import InvocationContext
from google.adk.events import Event
from google.genai import types

from .._model import clock, policy
from .._model.marks import Line, Update
from .._model.payload import payload_of
from .._model.record import Record
from .._model.text import one_line
from . import check_ins, long_results, outcomes, pictures
from .backlog import Backlog
from .events import line_event, response_event, status_line
from .files import Artifacts
from .plan import Failure, Followed
from .screen import screen
from .transcript import Stored
from .wire import PREFIX

_NO_REPLY = f"{PREFIX} The model did not reply. The job's updates are kept."
_SPENT = f"{PREFIX} The model calls for this message are used up. Send a message to go on."


def line_of(record: Record, payload: dict[str, Any] | None = None) -> str:
    return status_line(record.name, record.id, payload or payload_of(record, clock.now()))


async def events(backlog: Backlog, ctx: InvocationContext, jobs: Sequence[Followed]) -> list[Event]:
    """One event per response, screened, and then one with the status lines."""
    made, lines, shown, now = [], [], [], clock.now()
    # Each job's changes to the state are checked against those of the jobs before it.
    session = backlog.session.model_copy(update={"state": dict(backlog.session.state)})
    for job in jobs:
        record, artifacts = job.record, Artifacts(job.record, ctx)
        payload, changes = await outcomes.of(record, artifacts, session, now)
        payload = await long_results.whole(record, payload)
        if job.reason == "milestone":
            payload["progress"] = f"{record.progress.milestone:g}%"
        elif job.reason == "check_in":
            context = check_ins.context(backlog.transcript, record.id, job.calls[0])
            payload["check_in"] = policy.evidence(record, job.told, now) | context
        if findings := job.findings:
            payload["emitted"] = [each.data for each in findings]
        for call in job.calls if record.final else job.calls[-1:]:
            is_last = call is job.calls[-1]
            screened = await screen(ctx, call, payload, changes if is_last else None)
            if is_last and screened.is_withheld:
                await artifacts.withhold()
            elif is_last:
                await artifacts.obey(screened.response, screened.actions.artifact_delta)
            delta, response = screened.actions.artifact_delta, screened.response
            if is_last and not ctx.live_request_queue:
                kept = {name: file for name, file in record.files.items() if name in delta}
                named = pictures.named_in(response, record.but(files=kept))
                shown += await pictures.parts_of(record, named) if named else []
            if record.late and (names := [n for n in delta if n not in artifacts.versions]):
                response["files"] = [*response.get("files", ()), *({"artifact": n} for n in names)]
            response = await long_results.cut_and_save(response, record, ctx, delta)
            mark = Update(
                job=record.id,
                call=call.id,
                reason=job.reason,
                job_status=payload["status"],
                question=record.question.id if record.question else None,
                final=record.final and not record.damaged,
                milestone=record.progress.milestone,
                at=now,
                revision=record.revision,
                emitted=findings[-1].number if findings else None,
                unsaved=(is_last and artifacts.unsaved) or None,
            )
            made.append(response_event(call, response, mark.signed(record.seal)))
            made[-1].actions = screened.actions
            session.state.update(screened.actions.state_delta)
        if artifacts.unsaved:
            backlog.files_failed_at = clock.now()
        lines.append(line_of(record, payload))
    if not made:
        return []
    line = line_event(made[-1], lines)
    line.content = types.Content(role="user", parts=[types.Part(text="\n".join(lines)), *shown])
    return [*made, line]


async def late_file_events(backlog: Backlog, ctx: InvocationContext) -> list[Event]:
    """Try again to save the files that results came without. Their lines need no model turn."""
    made, transcript = [], backlog.transcript
    for record in backlog.late_files():
        names, artifacts = transcript.unsaved_files(record.id), Artifacts(record, ctx)
        owed = (file for file in record.files.values() if file.id in names)
        if saved := [
            file.id for file in owed if await artifacts.save(file, names[file.id], once=True)
        ]:
            line = line_of(record, {"status": record.status}) + ", files saved"
            origin = transcript.of_job[record.id][-1].event
            made.append(line_event(origin, [line], Line(saved=tuple(saved))))
            made[-1].actions.artifact_delta = artifacts.versions
    backlog.files_failed_at = clock.now()
    return made


def reminder(update: Stored) -> Event:
    """The status line of an unread update once more, so that a turn can begin with it."""
    call = update.call
    return line_event(
        call.event, [status_line(call.name, update.mark.job or call.id, update.facts)]
    )


def apology(backlog: Backlog, failure: Failure) -> list[Event]:
    """Tells the user why the model has not replied, unless they have been told already."""
    transcript = backlog.transcript
    why = failure.kind if failure.may_pass else "silence"
    if why in transcript.gave_up or (failure.raised and not backlog.unread()):
        return []
    origin, mark = transcript.last_by(failure.agent), Line(gave_up=why)
    if why == "spent":
        goes_on = [f"{line_of(job.record)}. The job goes on." for job in backlog.followed()]
        return [line_event(origin, [*goes_on, _SPENT], mark)]
    cause = one_line(str(failure.error or "The model's reply was empty."))
    code = failure.code or type(failure.error).__name__
    error = Event(author=origin.author, branch=origin.branch, error_code=code, error_message=cause)
    return [line_event(origin, [_NO_REPLY], mark), error]
