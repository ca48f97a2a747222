"""Marks: what the library notes, in an event's metadata, about each event that it adds.

An update and the proof of its delivery are thus one write, and no crash can part them. Marks are
stored in users' sessions, so a field may be added here but never renamed.
"""

import hashlib
import hmac
import json
from dataclasses import dataclass, replace
from typing import Any

KEY = "longrun"
#: The reason of an update that is only shown, and is owed no turn of the model's.
SHOWN = "shown"


@dataclass(frozen=True, kw_only=True)
class Update:
    """The mark on a further function response. With no `job`, the app has injected the response."""

    final: bool
    job: str | None = None
    call: str | None = None
    reason: str | None = None
    #: The record's status, since a callback may have replaced the response.
    job_status: str | None = None
    milestone: float = 0
    at: float = 0
    #: The id of the question that the job was asking.
    question: str | None = None
    #: A hash of an injected response before callbacks changed it, to recognise a repeat.
    digest: str | None = None
    #: The record's revision, which grows if more is known of a job after its end.
    revision: int = 0
    #: The artifact's name for each file that could not be saved yet, by the file's id.
    unsaved: dict[str, str] | None = None
    #: The number of the last finding in it, if it has any.
    emitted: int | None = None
    #: On the last update of a batch: the batch's status lines, if they have no event of their own.
    lines: str | None = None
    #: Whether it came before the user's message, though it was stored after it.
    goes_first: bool | None = None
    signature: str | None = None

    def signed(self, seal: str | None) -> "Update":
        return replace(self, signature=self._signature(seal)) if seal else self

    def is_signed_by(self, seal: str | None) -> bool:
        """A job that was migrated from store format 1 has no seal, and its marks no signature."""
        given = str(self.signature).encode(errors="replace")
        return not seal or hmac.compare_digest(given, self._signature(seal).encode())

    def _signature(self, seal: str) -> str:
        # Some session services give every number back as a float.
        numbers = [float(self.milestone), round(float(self.at), 3)]
        texts = [self.job, self.call, self.reason, self.job_status, self.question]
        more = [self.revision, self.unsaved] if self.revision or self.unsaved else []
        more += [self.emitted] if self.emitted else []
        facts = json.dumps([self.final, *texts, *numbers, *more], sort_keys=True)
        return hmac.new(seal.encode(), facts.encode(), hashlib.sha256).hexdigest()[:32]


@dataclass(frozen=True, kw_only=True)
class Line:
    """The mark on an event that holds status lines."""

    #: The call that the response before this line has closed, if that came as a user's message.
    closes: str | None = None
    #: The model had the updates from a tool, so they are owed no turn. Only older sessions say so.
    seen: bool = False
    #: The ids of the files that have been saved late, with this line.
    saved: tuple[str, ...] = ()
    #: Why the model has not replied, if the line says so: "outage", "silence" or "spent".
    gave_up: str | None = None
    #: The job whose outcome a graph's node has just taken.
    node_job: str | None = None
    #: The lines, if the event's content does not show them.
    text: str | None = None
    #: Whether it came before the user's message, though it was stored after it.
    goes_first: bool = False


@dataclass(frozen=True, kw_only=True)
class Speech:
    """The mark on words that the model gave to `keep_waiting` or `ask_user`, shown as its reply."""

    #: Whether the user is to answer.
    hand_back: bool
    #: Whether it is a job's result, shown as it is. No model has said it.
    is_result: bool | None = None


@dataclass(frozen=True)
class Interim:
    """The mark on a reply that is not the agent's output, because a job is still open."""


@dataclass(frozen=True, kw_only=True)
class FindingsMark:
    """The mark on the findings of a node's job. No model reads those, so the user is shown them."""

    findings_of: str
    #: The number of the last one.
    emitted: int


Mark = Update | Line | Speech | Interim | FindingsMark

_TEXTS = ("job", "call", "reason", "job_status", "question", "digest", "lines", "signature")


def encode(mark: Mark) -> dict[str, Any]:
    if isinstance(mark, Interim):
        return {"interim": True}
    if isinstance(mark, Line):
        saved = {"saved": list(mark.saved)} if mark.saved else {}
        return {"line": True} | {key: value for key, value in vars(mark).items() if value} | saved
    return {key: value for key, value in vars(mark).items() if value is not None}


def decode(stored: object) -> Mark | None:
    """Read a mark, or None if it is malformed. A client can put anything in an event's metadata."""
    if not isinstance(stored, dict):
        return None
    if "final" in stored:
        texts = {key: stored[key] for key in _TEXTS if isinstance(stored.get(key), str)}
        try:
            milestone = float(stored.get("milestone", 0))
            at = float(stored.get("at", 0))
            revision = int(stored.get("revision", 0))
            emitted = int(stored.get("emitted", 0))
            unsaved = {str(id): str(name) for id, name in dict(stored.get("unsaved", {})).items()}
        except (TypeError, ValueError, OverflowError):
            return None
        numbers: dict[str, Any] = {"milestone": milestone, "at": at, "revision": revision}
        numbers["emitted"] = emitted or None
        numbers["goes_first"] = bool(stored.get("goes_first")) or None
        return Update(final=bool(stored["final"]), unsaved=unsaved or None, **numbers, **texts)
    if stored.get("line"):
        closes = stored.get("closes")
        saved = stored.get("saved")
        return Line(
            closes=str(closes) if closes else None,
            seen=bool(stored.get("seen")),
            goes_first=bool(stored.get("goes_first")),
            node_job=str(stored.get("node_job") or "") or None,
            text=str(stored.get("text") or "") or None,
            gave_up=str(stored.get("gave_up") or "") or None,
            saved=tuple(map(str, saved)) if isinstance(saved, list) else (),
        )
    job = stored.get("findings_of")
    if isinstance(job, str):
        try:
            return FindingsMark(findings_of=job, emitted=int(stored.get("emitted", 0)))
        except (TypeError, ValueError, OverflowError):
            return None
    if "hand_back" in stored:
        return Speech(
            hand_back=bool(stored["hand_back"]), is_result=bool(stored.get("is_result")) or None
        )
    return Interim() if stored.get("interim") else None
