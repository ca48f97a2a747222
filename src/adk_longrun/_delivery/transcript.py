"""Reads a session: which calls were made, what was delivered for them, and what is unread."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from google.adk.events import Event, get_active_events
from google.adk.sessions import Session

from .. import _adk
from .._core import policy
from .._core.marks import SHOWN, FindingsMark, Line, Mark, Update
from .._core.policy import MAX_UNREAD, MAX_UNREAD_CHARS, Delivered
from .._core.record import FINAL, Finding, Record, Scope
from .reading import (
    as_list,
    ends_turn,
    from_model,
    from_user,
    has_words,
    heard_in,
    is_model_call,
    job_id_in,
    mark_of,
    reads,
    resumes,
    status_of,
    text_of,
)

FINAL_SPELLINGS = frozenset(
    [
        *FINAL,
        *("complete", "completed", "finished", "success", "succeeded", "successful"),
        *("error", "failure", "canceled", "aborted", "expired", "timeout", "timed_out"),
        *("approved", "rejected", "denied"),
    ]
)
#: The prefix of the id of an event that is made only for a prompt, and never stored.
UNSTORED = "longrun-unstored-"
#: In a message's metadata: when it was sent, which under a harness may be long before it is stored.
SENT_KEY = "longrun_sent_at"
#: In an event's metadata: the id of its turn, if a harness may have to find that again.
TURN_KEY = "longrun_turn"
#: The reasons for an update that cannot wait, as progress can.
NEWS = ("final", "question", "finding", "unknown")
_WAIT_LISTS = ("ended", "still_running")


def scope_of(session: Session) -> Scope:
    return Scope(session.app_name, session.user_id, session.id)


@dataclass
class Call:
    """A function call in a session."""

    id: str
    name: str
    args: dict[str, Any]
    event: Event = field(repr=False)
    position: int = field(repr=False)
    #: Every response, including updates and those that a client has sent.
    responses: list[dict[str, Any]] = field(default_factory=list, repr=False)
    #: The responses that the tool itself has returned.
    returned: list[dict[str, Any]] = field(default_factory=list, repr=False)
    #: The digests of injected responses that a callback has replaced, to recognise a repeat.
    digests: set[str] = field(default_factory=set, repr=False)
    #: Whether it has had its final response.
    closed: bool = field(default=False, repr=False)
    job_id: str | None = field(default=None, repr=False)
    #: The position of its tool's last response, if it has given one.
    returned_at: int | None = field(default=None, repr=False)
    #: Whether that response is the call's outcome: no placeholder, and no request to the client.
    has_outcome: bool = field(default=False, repr=False)

    @property
    def began_at(self) -> int:
        """Orders calls by when their tools ran. The calls of one reply have the same."""
        return self.position if self.returned_at is None else self.returned_at

    @property
    def long_running(self) -> bool:
        return self.id in (self.event.long_running_tool_ids or ())

    @property
    def shows_jobs(self) -> bool:
        """Whether its tool has answered with a job, or with a list of jobs."""
        return bool(self.job_id) or any(
            job_id_in(item)
            for response in self.returned[:1]
            for key in (*_WAIT_LISTS, "jobs")
            for item in as_list(response.get(key))
        )

    def note(self, response: dict[str, Any], event: Event, mark: Update | None) -> None:
        """Record one more response. `mark` is set if the response is a genuine update."""
        first = not self.responses
        by_agent = event.author != "user"
        self.responses.append(response)
        if mark:
            is_retry = mark.job not in (None, self.job_id)
            self.job_id = mark.job or self.job_id
            self.closed = mark.final or (self.closed and not is_retry)
            self.digests.update([mark.digest] if mark.digest else ())
            return
        if event.error_code:  # The Stop button gives open calls an error, but their work goes on.
            return
        if by_agent:
            self.returned.append(response)
            actions = event.actions
            asked = (*actions.requested_tool_confirmations, *actions.requested_auth_configs)
            is_open = job_id_in(response) and status_of(response) not in FINAL
            self.has_outcome = not (self.id in asked or is_open)
            self.job_id = self.job_id or job_id_in(response)
        if not self.job_id:
            refused = first and "error" in response and "status" not in response
            # ADK's tools say "success" by convention, even of work that has only begun.
            began = first and by_agent and status_of(response) == "success"
            ended = status_of(response) in FINAL_SPELLINGS and not began
            self.closed |= ended or refused or self.name in _adk.CLIENT_REQUESTS


class StoredResponse(NamedTuple):
    """An update that is in the session."""

    position: int
    event: Event
    call: Call
    response: dict[str, Any]
    mark: Update

    @property
    def facts(self) -> dict[str, Any]:
        """What its status line is made from."""
        return {"status": self.mark.job_status} if self.mark.job_status else self.response


class Transcript:
    """An index of one session's calls and updates, built in one pass over its events.

    `records` are the session's undelivered jobs. A mark for one of them counts only if it has that
    job's signature.
    """

    def __init__(self, session: Session, records: Iterable[Record] = ()) -> None:
        active = get_active_events(session.events)
        self.events = [event for event in active if not event.id.startswith(UNSTORED)]
        self.calls: dict[str, Call] = {}
        #: Every update, by the id of its event.
        self.updates: dict[str, StoredResponse] = {}
        #: Each job's updates.
        self.of_job: dict[str, list[StoredResponse]] = {}
        #: The updates on which the model has yet to finish a turn.
        self.unread: list[StoredResponse] = []
        #: The calls that started or joined a job, as opposed to those that looked at one.
        self.job_calls: set[str] = set()
        #: The position and the time of the user's last message.
        self.last_message = -1
        self.spoke_at = 0.0
        #: In a live session: the position of the model's last words, and of its last words before
        #: the user last spoke.
        self._voiced_at = -1
        self._voiced_before = math.inf
        #: One event for each model call since the user's last message.
        self.model_calls: list[Event] = []
        #: The reasons that the user has been given since then for a missing reply. See
        #: `Line.gave_up`.
        self.gave_up: set[str] = set()
        #: When a graph's node took the outcome of each of its jobs.
        self.node_ends: dict[str, float] = {}
        #: For each node's job, the number and the time of each showing of its findings.
        self._node_findings: dict[str, list[tuple[int, float]]] = {}
        #: The ids of the files that were saved after their result.
        self._saved_late: set[str] = set()
        self._records = {record.id: record for record in records if not record.damaged}
        self._jobs = {call: each.id for each in self._records.values() for call in each.calls}
        #: For each call, the last response that a client has sent, with its position.
        self._from_client: dict[str, tuple[int, Event]] = {}
        #: For each job, the findings that a rewind has removed from the session.
        self._rewound: dict[str, list[Finding]] = {}
        if len(active) < len(session.events):
            kept = {event.id for event in active}
            gone = [event for event in session.events if event.id not in kept]
            self._rewound = {id: findings_in(gone, r) for id, r in self._records.items()}
        for position, event in enumerate(self.events):
            self._read(position, event)

    def with_rewound_findings(self, record: Record) -> Record:
        """The record, plus the findings that a rewind has made unread again.

        The store drops a finding once it is read, so these come from the rewound events.
        """
        first = record.delivery.findings[0].number if record.delivery.findings else math.inf
        earlier = [each for each in self._rewound.get(record.id, ()) if each.number < first]
        findings = (*earlier, *record.delivery.findings)
        return record.with_delivery(findings=findings) if earlier else record

    def _read(self, position: int, event: Event) -> None:
        mark = mark_of(event)
        heard = heard_in(event)
        is_speech = event.author == "user" and has_words(event.input_transcription)
        if is_speech or (
            event.author == "user"
            and event.content
            and not (event.node_info.path or resumes(event.content))
        ):
            self.spoke_at = event.timestamp
            self.model_calls = []
            self.gave_up = set()
        elif is_model_call(event, mark):
            self.model_calls.append(event)
        if is_speech:
            self.last_message = position
            self._voiced_before = self._voiced_at
        elif from_user(event):
            self._voiced_before = math.inf
        elif (
            heard or has_words(event.output_transcription) or (from_model(event) and text_of(event))
        ):
            self._voiced_at = position
        if heard:
            self.unread = [each for each in self.unread if each.event.id not in heard]
        if not event.content or not event.content.parts:
            return
        for part in event.content.parts:
            made = part.function_call
            if made and made.id and event.author != "user":
                self._add(Call(made.id, made.name or "", made.args or {}, event, position))
            elif given := part.function_response:
                call = self.calls.get(given.id or "")
                if call and (event.author == "user" or given.name == call.name):
                    self._note(position, event, call, given.response or {}, mark)
        if event.author == "user":
            if from_user(event):
                self.last_message = position
        elif isinstance(mark, FindingsMark):
            shown = self._node_findings.setdefault(mark.findings_of, [])
            shown.append((mark.emitted, event.timestamp))
        elif isinstance(mark, Line):
            self._read_line(mark)
            if mark.node_job:
                self.node_ends[mark.node_job] = event.timestamp
        elif self.unread and heard is None and event.id not in self.updates and ends_turn(event):
            self.unread = [each for each in self.unread if not reads(event, each.event)]

    def _add(self, call: Call) -> None:
        # Some providers use an id again. A job's call must not lose its place to another tool's.
        earlier = self.calls.get(call.id)
        if earlier and earlier.id in self.job_calls and earlier.name != call.name:
            return
        self.calls[call.id] = call
        job = self._jobs.get(call.id)
        if job and self._records[job].name == call.name:
            call.job_id = job
            self.job_calls.add(call.id)

    def _note(
        self, position: int, event: Event, call: Call, response: dict[str, Any], mark: Mark | None
    ) -> None:
        update = mark if isinstance(mark, Update) and self._is_genuine(mark, call) else None
        call.note(response, event, update)
        if update:
            self._store(StoredResponse(position, event, call, response, update))
        elif event.author == "user":
            self._from_client[call.id] = (position, event)
        else:
            call.returned_at = position

    @property
    def has_slow_calls(self) -> bool:
        """Whether any call is a job's, or may get more responses than one."""
        own = (call for call in self.calls.values() if call.name not in _adk.CLIENT_REQUESTS)
        return bool(self.updates) or any(call.shows_jobs or call.long_running for call in own)

    def is_from_client(self, event: Event, call: Call) -> bool:
        """Whether a client has sent this response, for a call that only the library may answer."""
        if event.author != "user" or event.id in self.updates:
            return False
        return call.id in self.job_calls or (call.shows_jobs and not call.long_running)

    def _is_genuine(self, mark: Update, call: Call) -> bool:
        """Whether the library has written this mark, and no client has forged it."""
        if mark.job is None:  # An injected response never closes a job's call.
            return not (mark.final and call.id in self.job_calls)
        if mark.call != call.id:
            return False
        record = self._records.get(mark.job)
        if record:
            return call.id in record.calls and mark.is_signed_by(record.delivery.seal)
        # The job has been delivered, so we have no seal to check. ADK copies a client's metadata
        # only onto a call's first response, so a mark on a later one is ours.
        return call.id not in self._jobs or bool(call.responses)

    def _store(self, update: StoredResponse) -> None:
        self.updates[update.event.id] = update
        if update.mark.reason != SHOWN:
            self.unread.append(update)
        self.gave_up &= {"spent"}  # The model gets a new chance with each update.
        if update.mark.job:
            self.of_job.setdefault(update.mark.job, []).append(update)
            self.job_calls.add(update.call.id)

    def _read_line(self, line: Line) -> None:
        self._saved_late.update(line.saved)
        self.gave_up.update(filter(None, [line.gave_up]))
        if line.seen:
            self.unread = []
        if line.closes in self._from_client and line.closes not in self.job_calls:
            call = self.calls[line.closes]
            position, event = self._from_client[line.closes]
            call.closed = True
            self._store(
                StoredResponse(position, event, call, call.responses[-1], Update(final=True))
            )

    def is_closed(self, record: Record, call: Call) -> bool:
        """Whether the call has the job's final response: in an update, or as its first one."""
        marks = (each.mark for each in self.of_job.get(record.id, ()) if each.call is call)
        if any(mark.final and mark.revision >= record.delivery.revision for mark in marks):
            return True
        if record.caller.awaits and call.has_outcome:
            return True
        facts = (record.id, record.status, record.elapsed(0))
        return (
            record.final
            and not (record.delivery.revision or policy.untold(record, self.delivered(record.id)))
            and any(
                (job_id_in(each), each.get("status"), each.get("elapsed_seconds")) == facts
                for each in call.returned
            )
        )

    def unsaved_files(self, job_id: str) -> dict[str, str]:
        """The name for each file that the job's result came without, by the file's id."""
        finals = [each.mark for each in self.of_job.get(job_id, ()) if each.mark.final]
        unsaved = (finals[-1].unsaved if finals else None) or {}
        return {id: name for id, name in unsaved.items() if id not in self._saved_late}

    def awaited(self) -> dict[str, Call]:
        """By job id, the call of each job whose start is in the session and whose end is not."""
        found = {
            call.job_id: call
            for call in self.calls.values()
            # A response with a `name` comes from a tool that only shows the job, such as
            # `check_job`.
            if call.job_id and not call.closed and "name" not in (call.returned or [{}])[0]
        }
        for each in self._shown() if found else ():
            if each.get("status") not in ("in-progress", "pending"):
                found.pop(each["job_id"], None)
        return {
            job_id: call
            for job_id, call in found.items()
            if not any(each.mark.reason == "unknown" for each in self.of_job.get(job_id, ()))
        }

    def delivered(self, job_id: str) -> Delivered:
        """What the session's updates have told the model about this job."""
        delivered = Delivered()
        shown = self._node_findings.get(job_id)
        if shown:
            delivered.finding = shown[-1][0]
            delivered.findings_at = tuple(at for _, at in shown[-10:])
        for mark in (each.mark for each in self.of_job.get(job_id, ())):
            delivered.at = mark.at
            delivered.milestone = max(delivered.milestone, mark.milestone)
            delivered.question = mark.question or delivered.question
            if mark.emitted:
                delivered.finding = mark.emitted
                delivered.findings_at = (*delivered.findings_at[-9:], mark.at)
            if mark.reason == "check_in":
                delivered.check_ins.append(mark.at)
        return delivered

    def owed(self) -> list[StoredResponse]:
        """The unread updates that must have their turn: results, questions and findings."""
        return [
            each
            for each in self.unread
            if each.mark.final or each.mark.reason in NEWS or each.mark.emitted
        ]

    def last_line(self) -> Event | None:
        """The event with the last status lines, if no reply or tool call has followed it."""
        said = (e for e in reversed(self.events) if e.content or e.actions.end_of_agent)
        last = next(said, None)
        mark = mark_of(last) if last else None
        is_line = isinstance(mark, Line) and replace(mark, text=None, goes_first=False) == Line()
        return last if is_line or (isinstance(mark, Update) and mark.lines) else None

    def interrupted_wait(self) -> Event | None:
        """The response of a `wait` that was interrupted for a message, if it is the last event."""
        for event in reversed(self.events):
            is_fence = not (event.content or event.input_transcription or event.error_code)
            if not (is_fence or event.actions.end_of_agent or event.actions.compaction):
                responses = (each.response or {} for each in event.get_function_responses())
                is_wait = any("waited_seconds" in each for each in responses)
                return event if is_wait and event.actions.skip_summarization else None
        return None

    def last_by(self, agent: str) -> Event:
        theirs = (event for event in reversed(self.events) if event.author == agent)
        return next(theirs, None) or Event(author=agent)

    def user_spoke_since(self, job_id: str, question_id: str) -> bool:
        """Whether the user has sent a message since this question entered the conversation.

        Speech is transcribed late, so it counts only if the model has spoken between the two.
        """
        asked = (each for each in self.of_job.get(job_id, ()) if each.mark.question == question_id)
        metadata = self.events[self.last_message].custom_metadata if self.events else None
        sent_at = (metadata or {}).get(SENT_KEY)
        return any(
            each.position < min(self.last_message, self._voiced_before)
            and not (isinstance(sent_at, float) and sent_at < each.mark.at)
            for each in asked
        )

    def unanswered(self) -> list[Call]:
        """The long-running calls since the user's last message that have no response yet."""
        return [
            call
            for call in self.calls.values()
            if call.position > self.last_message and not call.responses and call.long_running
        ]

    def awaits_client(self) -> bool:
        """Whether ADK has asked the client for a confirmation, a credential or input."""
        return any(call.name in _adk.CLIENT_REQUESTS for call in self.unanswered())

    def about_a_job(self) -> bool:
        """Whether a job or an update has come up since the user last spoke."""
        return bool(self.unread) or any(
            mark_of(event) or any(map(self._is_of_a_job, event.get_function_responses()))
            for event in self.events[self.last_message + 1 :]
        )

    def _is_of_a_job(self, response: Any) -> bool:
        return response.id in self.job_calls or bool(job_id_in(response.response))

    def was_reported(self, record: Record) -> bool:
        """Whether any tool's response has shown the job's end, its question and its findings."""
        facts = (record.id, record.status, record.question and record.question.id)
        return any(
            (each["job_id"], each.get("status"), each.get("question_id")) == facts
            and each.get("emitted_count", 0) == record.delivery.emitted
            for each in self._shown()
        )

    def _shown(self) -> list[dict[str, Any]]:
        """Every job's payload in a tool's own response."""
        shown: list[Any] = [each for call in self.calls.values() for each in call.returned]
        shown += [item for each in shown for key in _WAIT_LISTS for item in as_list(each.get(key))]
        return list(filter(job_id_in, shown))


def findings_in(rewound: Iterable[Event], record: Record) -> list[Finding]:
    """The job's findings in these rewound events, cut to the limit on unread findings.

    The newest are kept. Of a timer's firings, only the last is.
    """
    by_number: dict[int, Finding] = {}
    for event in rewound:
        mark = mark_of(event)
        if not (isinstance(mark, Update) and mark.job == record.id and mark.emitted):
            continue
        if not mark.is_signed_by(record.delivery.seal):
            continue
        response = event.get_function_responses()[0].response or {}
        found = as_list(response.get("emitted"))
        for number, data in enumerate(found, start=mark.emitted - len(found) + 1):
            size = len(json.dumps(data, ensure_ascii=False, default=str))
            by_number[number] = Finding(number=number, at=mark.at, data=data, size=size, key="")

    kept: list[Finding] = []
    room = MAX_UNREAD_CHARS
    for number in sorted(by_number, reverse=True)[: 1 if record.is_timer else MAX_UNREAD]:
        room -= by_number[number].size
        if room < 0:
            break
        kept.append(by_number[number])
    return kept[::-1]
