"""Makes the events that put updates into a session."""

from collections.abc import Sequence
from typing import Any

from google.adk.agents import InvocationContext, LlmAgent
from google.adk.events import Event
from google.genai import types

from .._core import clock, policy
from .._core.marks import SHOWN, Line, Speech, Update
from .._core.payload import payload_of
from .._core.record import File, Record
from .._core.text import bounded, one_line
from . import long_results, outcomes, stops, trees
from .artifacts import Artifacts
from .backlog import Backlog
from .events import event_like, response_event
from .plan import FailedTry, FollowedJob
from .prompt import pictures
from .prompt.quoting import PREFIX
from .screen import Screened, screen
from .status_lines import line_event, status_line
from .transcript import Call, StoredResponse, Transcript

_NO_REPLY = f"{PREFIX} The model did not reply. The job's updates are kept."
_SHOWN = "Finished. The user has been shown this result."
_SPENT = f"{PREFIX} The model calls for this message are used up. Send a message to go on."


def line_of(record: Record, payload: dict[str, Any] | None = None) -> str:
    """The job's status line."""
    return status_line(record.name, record.id, payload or payload_of(record, clock.now()))


def needs_a_turn(record: Record, ctx: InvocationContext) -> bool:
    """Whether the model replies to this job's update.

    It does not if the program has cancelled the job, or the tool has set `skip_summarization`. A
    live session ignores that flag, since only the model can speak there.
    """
    is_only_shown = (
        record.outcome.late and record.outcome.late.skips_summary and not ctx.live_request_queue
    )
    return not (is_only_shown or record.outcome.cancelled_by == stops.PROGRAM)


async def events(
    backlog: Backlog,
    ctx: InvocationContext,
    jobs: Sequence[FollowedJob],
    *,
    goes_first: bool = False,
) -> list[Event]:
    """One event per response, screened, and then one with the status lines.

    Args:
        goes_first: Whether the updates were due before the user's last message, which is stored
            already. The prompt then puts them before that message.
    """
    update = _UpdateBuilder(backlog, ctx, goes_first)
    for job in jobs:
        if not needs_a_turn(job.record, ctx):
            payload = await update.add(job)
            await update.add_status_lines()
            if job.record.outcome.late and job.record.outcome.late.is_reply:
                update.made.append(_as_reply(ctx, job.calls[-1], payload["result"]))
    for job in jobs:
        if needs_a_turn(job.record, ctx):
            await update.add(job)
    await update.add_status_lines()
    return update.made


class _UpdateBuilder:
    """Builds the events of one batch of updates."""

    def __init__(self, backlog: Backlog, ctx: InvocationContext, goes_first: bool) -> None:
        self.made: list[Event] = []
        self._backlog = backlog
        self._ctx = ctx
        self._goes_first = goes_first
        self._now = clock.now()
        #: The lines and the pictures for the next status event.
        self._lines: list[str] = []
        self._pictures: list[tuple[Record, File]] = []

    async def add(self, job: FollowedJob) -> dict[str, Any]:
        """Make a response for the job's last call. If the job has ended, make one for every call.

        A job has several calls when equal calls have joined it. Returns the payload, uncut.
        """
        record = job.record
        artifacts = Artifacts(record, self._ctx)
        session = self._backlog.session
        payload, changes = await outcomes.payload_and_changes(
            record, artifacts, session, self._now, self.made
        )
        payload = await long_results.whole(record, payload)
        if job.reason == "milestone":
            payload["progress"] = f"{record.progress.milestone:g}%"
        elif job.reason == "check_in":
            context = _check_in_context(self._backlog.transcript, record.id, job.calls[0])
            payload["check_in"] = policy.evidence(record, job.delivered, self._now) | context
        if job.findings:
            payload["emitted"] = [each.data for each in job.findings]
        is_shown = not needs_a_turn(record, self._ctx)
        if is_shown and record.state == "done":
            payload["message"] = _SHOWN

        for call in job.calls[:-1] if record.final else ():
            screened = await screen(self._ctx, call, payload, record)
            await self._respond(job, call, payload, screened, artifacts)
        call = job.calls[-1]
        screened = await screen(self._ctx, call, payload, record, changes)
        if screened.is_withheld:
            await artifacts.withhold()
        else:
            await artifacts.apply_renames(screened.response, screened.actions.artifact_delta)
        if not self._ctx.live_request_queue:
            delta = screened.actions.artifact_delta
            kept = {name: file for name, file in record.outcome.files.items() if name in delta}
            named = pictures.named_in(screened.response, record.with_outcome(files=kept))
            self._pictures += [(record, file) for file in named]
        await self._respond(job, call, payload, screened, artifacts)

        if record.final:
            for call in job.calls:
                self._backlog.memo.variables.pop(call.id, None)
        if artifacts.unsaved:
            self._backlog.files_failed_at = clock.now()
        self._lines.append(line_of(record, payload))
        return payload

    async def _respond(
        self,
        job: FollowedJob,
        call: Call,
        payload: dict[str, Any],
        screened: Screened,
        artifacts: Artifacts,
    ) -> None:
        record = job.record
        response = screened.response
        delta = screened.actions.artifact_delta
        names = [name for name in delta if name not in artifacts.versions]
        if record.outcome.late and names:
            response["files"] = [*response.get("files", ()), *({"artifact": n} for n in names)]
        response = await long_results.cut_and_save(response, record, self._ctx, delta)
        mark = Update(
            job=record.id,
            call=call.id,
            reason=job.reason if needs_a_turn(record, self._ctx) else SHOWN,
            job_status=payload["status"],
            question=record.question.id if record.question else None,
            final=record.final and not record.damaged,
            milestone=record.progress.milestone,
            at=self._now,
            revision=record.delivery.revision,
            goes_first=self._goes_first or None,
            emitted=job.findings[-1].number if job.findings else None,
            unsaved=(call is job.calls[-1] and artifacts.unsaved) or None,
        )
        event = response_event(call, response, mark.signed(record.delivery.seal))
        event.actions = screened.actions
        if mark.reason == SHOWN and record.state == "done":
            event.actions.skip_summarization = True
        self.made.append(event)

    async def add_status_lines(self) -> None:
        """End the responses so far with an event that has their status lines and pictures."""
        if not self._lines:
            return
        line = line_event(self.made[-1], self._lines)
        text = types.Part(text="\n".join(self._lines))
        shown = await pictures.parts_of(self._pictures)
        line.content = types.Content(role="user", parts=[text, *shown])
        self.made.append(line)
        self._lines = []
        self._pictures = []


def _as_reply(ctx: InvocationContext, call: Call, result: Any) -> Event:
    """An `AgentTool`'s answer as its caller's reply. As on stock ADK, it also sets `output_key`."""
    text = long_results.as_text(result)
    mark = Speech(hand_back=False, is_result=True)
    event = event_like(call.event, "model", types.Part(text=text), mark)
    caller = trees.find(getattr(ctx.agent, "root_agent", None), call.event.author)
    if isinstance(caller, LlmAgent) and caller.output_key and not caller.output_schema:
        event.actions.state_delta[caller.output_key] = text
    return event


async def late_file_events(backlog: Backlog, ctx: InvocationContext) -> list[Event]:
    """Try again to save the files that results came without. Their lines need no model turn."""
    made = []
    transcript = backlog.transcript
    for record in backlog.late_files():
        names = transcript.unsaved_files(record.id)
        artifacts = Artifacts(record, ctx)
        owed = (file for file in record.outcome.files.values() if file.id in names)
        saved = [file.id for file in owed if await artifacts.save(file, names[file.id], once=True)]
        if saved:
            line = line_of(record, {"status": record.status}) + ", files saved"
            origin = transcript.of_job[record.id][-1].event
            made.append(line_event(origin, [line], Line(saved=tuple(saved))))
            made[-1].actions.artifact_delta = artifacts.versions
    backlog.files_failed_at = clock.now()
    return made


def reminder(update: StoredResponse) -> Event:
    """The status line of an unread update once more, so that a turn can begin with it."""
    call = update.call
    return line_event(
        call.event, [status_line(call.name, update.mark.job or call.id, update.facts)]
    )


def failure_notice(backlog: Backlog, failure: FailedTry) -> list[Event]:
    """Events that tell the user why the model has not replied, unless they have been told."""
    transcript = backlog.transcript
    why = failure.kind if failure.may_pass else "silence"
    if why in transcript.gave_up or (failure.raised and not backlog.unread()):
        return []
    origin = transcript.last_by(failure.agent)
    mark = Line(gave_up=why)
    if why == "spent":
        goes_on = [f"{line_of(job.record)}. The job goes on." for job in backlog.followed()]
        return [line_event(origin, [*goes_on, _SPENT], mark)]
    cause = one_line(str(failure.error or "The model's reply was empty."))
    code = failure.code or type(failure.error).__name__
    error = Event(author=origin.author, branch=origin.branch, error_code=code, error_message=cause)
    return [line_event(origin, [_NO_REPLY], mark), error]


def _check_in_context(transcript: Transcript, job_id: str, started: Call) -> dict[str, Any]:
    """What the model has tried since the job's last check-in, and what has come meanwhile."""
    own = transcript.of_job.get(job_id, ())
    checked = max([started.position, *(u.position for u in own if u.mark.reason == "check_in")])
    tried: list[dict[str, Any]] = []
    for call in transcript.calls.values():
        attempt = {"tool": call.name, "args": call.args}
        is_new = call.position > checked and attempt not in tried
        if is_new and call.name != "keep_waiting":
            tried.append(attempt)
    since = max([started.position, *(each.position for each in own)])
    arrived: dict[int, dict[str, Any]] = {}
    for other, updates in transcript.of_job.items():
        news = [u for u in updates if u.position > since and u.mark.reason != "check_in"]
        if news:
            facts = {k: v for k, v in news[-1].response.items() if k in ("status", "progress")}
            arrived[news[-1].position] = {"job_id": other, "tool": news[-1].call.name, **facts}
    meanwhile = [arrived[position] for position in sorted(arrived)]
    lists = {"tried": tried, "meanwhile": meanwhile}
    return {key: bounded(items[-20:], 4000)[0] for key, items in lists.items() if items}
