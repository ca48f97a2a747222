"""Reads a session: which calls were made, and what has been delivered for them.

Each event that we add carries a mark in its `custom_metadata`. A response and the proof of its
delivery are thus one write, and no crash can part them.
"""

from dataclasses import dataclass, field
from typing import Any

from google.adk.events import Event
from google.adk.sessions import Session

from .._model.policy import Told
from .._model.record import FINAL, JOB_ID, Scope
from . import adk

MARK = "longrun"
FINAL_SPELLINGS = frozenset(
    [
        *FINAL,
        *("complete", "completed", "finished", "success", "succeeded", "successful"),
        *("error", "failure", "canceled", "aborted", "expired", "timeout", "timed_out"),
        *("approved", "rejected", "denied"),
    ]
)


def scope_of(session: Session) -> Scope:
    return Scope(session.app_name, session.user_id, session.id)


def mark_of(event: Event) -> dict[str, Any]:
    # A client can put metadata on its own messages, so those never count.
    mark = event.custom_metadata.get(MARK) if event.custom_metadata else None
    return mark if isinstance(mark, dict) and event.author != "user" else {}


def text_of(event: Event) -> str:
    parts = event.content.parts if event.content else None
    return "".join(part.text for part in parts or () if part.text and not part.thought)


def from_model(event: Event) -> bool:
    return bool(event.content and event.content.role == "model" and not event.partial)


def from_user(event: Event) -> bool:
    """Whether this is a message of the user's, as opposed to a response sent by hand."""
    return event.author == "user" and bool(event.content) and not event.get_function_responses()


def status_of(response: dict[str, Any]) -> str:
    return str(response.get("status", "")).strip().lower()


def job_id_in(response: Any) -> str | None:
    """The job that this is a payload of, if it is one."""
    if not isinstance(response, dict) or "elapsed_seconds" not in response:
        return None
    job_id = response.get("job_id")
    return job_id if isinstance(job_id, str) and JOB_ID.fullmatch(job_id) else None


@dataclass
class Call:
    """A function call in a session."""

    id: str
    name: str
    args: dict[str, Any]
    event: Event = field(repr=False)
    position: int = field(repr=False)
    responses: list[dict[str, Any]] = field(default_factory=list, repr=False)
    answered: bool = field(default=False, repr=False)
    closed: bool = field(default=False, repr=False)
    job_id: str | None = field(default=None, repr=False)

    @property
    def long_running(self) -> bool:
        return self.id in (self.event.long_running_tool_ids or ())

    def note(self, response: dict[str, Any], event: Event) -> None:
        first, mark = not self.responses, mark_of(event)
        self.responses.append(response)
        self.answered |= not event.error_code
        if first and not self.job_id:
            self.job_id = job_id_in(response)
        self.job_id = mark.get("job", self.job_id)
        if "final" in mark:
            self.closed |= bool(mark["final"])
        elif not self.job_id and not event.error_code:  # Stop answers for a call, and ends nothing.
            refused = first and "error" in response and "status" not in response
            # ADK's tools say "success" by convention, even of work that has only begun.
            began = first and event.author != "user" and status_of(response) == "success"
            ended = status_of(response) in FINAL_SPELLINGS and not began
            self.closed |= ended or refused or self.name in adk.CLIENT_REQUESTS


class Ledger:
    def __init__(self, session: Session) -> None:
        self.events = adk.active_events(session)
        self.calls: dict[str, Call] = {}
        #: For each job, the marks of its delivered updates, each with its position.
        self.marks: dict[str, list[tuple[int, dict[str, Any]]]] = {}
        self.last_message = -1
        for position, event in enumerate(self.events):
            self._read(position, event)

    def _read(self, position: int, event: Event) -> None:
        if not event.content or not event.content.parts:
            return
        for part in event.content.parts:
            if (call := part.function_call) and call.id:
                self.calls[call.id] = Call(
                    call.id, call.name or "", call.args or {}, event, position
                )
            elif (response := part.function_response) and response.id in self.calls:
                self.calls[response.id].note(response.response or {}, event)
        if event.author == "user":
            self.last_message = position if from_user(event) else self.last_message
        elif event.custom_metadata:
            mark = mark_of(event)
            if "job" in mark:
                self.marks.setdefault(mark["job"], []).append((position, mark))
            elif mark.get("closes") in self.calls:
                self.calls[mark["closes"]].closed = True

    def may_have_jobs(self, job_tools: set[str]) -> bool:
        """A crash or Stop can come between the start of a job and its call's first response."""
        return any(
            call.job_id or (call.name in job_tools and not call.answered)
            for call in self.calls.values()
        )

    def told(self, job_id: str) -> Told:
        told = Told()
        for _, mark in self.marks.get(job_id, ()):
            told.at, told.milestone = mark["at"], max(told.milestone, mark["milestone"])
            if mark["reason"] == "check_in":
                told.check_ins, told.checked_in_at = told.check_ins + 1, mark["at"]
        return told

    def unanswered(self) -> list[Call]:
        """Calls, such as confirmations, that the client has yet to answer or to talk past."""
        return [
            call
            for call in self.calls.values()
            if call.position > self.last_message and not call.responses and call.long_running
        ]

    def reported_ended(self) -> set[str]:
        """The jobs that any tool's response has shown with a final status."""
        shown: list[Any] = [each for call in self.calls.values() for each in call.responses]
        shown += [item for each in shown for item in _list(each.get("ended"))]
        return {job for each in shown if (job := job_id_in(each)) and status_of(each) in FINAL}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
