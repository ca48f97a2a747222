"""The job record, and the payload that the model sees. `moves.py` has every change to it.

These fields are the store's format. See docs/architecture.md before changing one.
"""

import functools
import hashlib
import json
import re
import secrets
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from .stored import Stored
from .text import one_line

State = Literal["queued", "running", "parked", "orphaned", "pending", "done", "failed", "cancelled"]
WaitKind = Literal["sleep", "poll", "receive", "ask", "retry"]
OPEN = ("queued", "running", "parked", "orphaned", "pending")
FINAL = ("done", "failed", "cancelled")
JOB_ID = re.compile(r"job-[0-9a-f]{12}")

SHOWN_LOG_CHARS = 2000
_WAITS = {
    "sleep": "Waiting for a set time.",
    "poll": "Waiting for an outside service.",
    "receive": "Waiting for a signal.",
    "retry": "Waiting to try a step again.",
}


def new_job_id() -> str:
    return f"job-{secrets.token_hex(6)}"


def digest(value: Any) -> str:
    """A short fingerprint of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class Scope(NamedTuple):
    """The conversation that a job belongs to."""

    app: str
    user: str
    session: str

    @property
    def key(self) -> str:
        """A name of fixed length, for indexes and for the change feed."""
        return _key(self)


@functools.lru_cache(maxsize=4096)
def _key(scope: Scope) -> str:
    return digest(scope)


class Progress(NamedTuple):
    done: float = 0
    #: 0 when it is unknown.
    total: float = 0
    message: str | None = None
    #: The highest milestone that has been passed.
    milestone: float = 0


class Activity(Stored):
    """The part of a job that changes often. It is written without the rest of the record."""

    #: Counts the writes, so that the newer of two copies can be told.
    serial: int = 0
    progress: Progress = Progress()
    reports: int = 0
    reported_at: float = 0
    log: tuple[str, ...] = ()
    #: Where in the body the last line was logged: (operations before it, lines since then).
    log_position: tuple[int, int] = (0, 0)
    log_lines_cut: int = 0
    nudges_read: int = 0
    #: Whether the body has begun a step or a wait. If so, its next run is a replay.
    has_steps: bool = False
    #: While the job polls: when the service last answered, and why the last check failed.
    answered_at: float | None = None
    poll_error: str | None = None

    def log_tail(self, chars: int | None = None) -> str:
        cut = [f"[{self.log_lines_cut} earlier lines cut]"] if self.log_lines_cut else []
        text = "\n".join([*cut, *self.log])
        return text if chars is None or len(text) <= chars else f"[...]{text[-chars:]}"


class Question(Stored):
    """What a `pending` job asks of a person."""

    id: str
    text: str
    choices: list[str] | None = None
    default: Any = None
    operator_only: bool = False


class Wait(Stored):
    """What a body is waiting for."""

    kind: WaitKind
    #: The name of its entry in the journal.
    entry: str
    #: When the job goes on even if nothing wakes it.
    until: float | None = None
    #: For a poll, the seconds between checks.
    every: float | None = None
    question: Question | None = None


class Record(Stored):
    """One job. Its arguments, context, whole result, files and journal are stored apart."""

    id: str
    scope: Scope
    name: str
    calls: list[str]
    created_at: float
    state: State = "queued"
    version: int = 0

    # Which function runs it. `_runtime/registry.py` explains the three.
    function: str
    instance: str | None = None
    tied: bool = False

    #: Digests of the arguments and of the private inputs. Calls join only if both are equal.
    args_digest: str = ""
    private_digest: str | None = None
    has_private: bool = False
    #: The secret that signs this job's marks. Jobs of format 1 have none.
    seal: str | None = None
    #: The W3C trace context of the call.
    trace: dict[str, str] | None = None

    # The author's options are copied here, so that a process without the function can apply them.
    for_person: bool = False
    restartable: bool = False
    max_attempts: int = 3
    retries_afresh: bool = False
    expected_seconds: float | None = None
    deadline_seconds: float | None = None
    check_ins: dict[str, float] | None = None
    hint: str | None = None

    #: Names one dispatch. Only the attempt that has claimed it may write to the job.
    ticket: str | None = None
    claimed: bool = False
    worker: str | None = None
    #: Set on a job of format 1 that was queued for workers, and has yet to get a new ticket.
    for_workers: bool = False
    #: The first run and each run after an interruption. Going on after a wait is not one.
    attempts: int = 0
    crashes: int = 0
    restarts: int = 0
    #: Whether the next run follows an interruption, and so may do some work again.
    interrupted: bool = False
    queued_at: float | None = None
    started_at: float | None = None
    changed_state_at: float = 0
    #: Why no process can run it, if one has found out.
    obstacle: str | None = None

    activity: Activity = Activity.model_construct()
    wait: Wait | None = None
    #: How many signals have ever come, and digests of the newest ones' delivery ids.
    signals: int = 0
    signal_ids: tuple[str, ...] = ()
    next_check_in_at: float | None = None
    nudges: tuple[str, ...] = ()

    ended_at: float | None = None
    #: The result and the details as the model may see them: masked, and cut to fit.
    result: Any = None
    details: Any = None
    truncated: bool = False
    error: str | None = None
    cancelled_by: str | None = None
    #: The path of each attached file, with None if the store has its bytes, or else why not.
    files: dict[str, str | None] = {}  # noqa: RUF012  (pydantic copies a default)
    state_delta: dict[str, Any] = {}  # noqa: RUF012
    #: "possible" once a step with an `undo` has begun, and "owed" after a cancel or a deadline.
    undo: Literal["possible", "owed", "done", "failed"] | None = None
    retry_of: str | None = None
    retried_as: str | None = None
    delivered: bool = False
    #: Its session is gone, so no conversation sees it any more.
    abandoned: bool = False
    history: tuple[tuple[float, str], ...] = ()

    @property
    def final(self) -> bool:
        return self.state in FINAL

    @property
    def over(self) -> bool:
        """Whether it has ended and no process has anything left to do for it."""
        return self.final and self.ticket is None and self.undo != "owed"

    @property
    def needs_process(self) -> bool:
        """Whether it is ready to run, and waits for a process with its function to enqueue it."""
        return self.ticket is None and (self.state in ("queued", "orphaned") or self.undo == "owed")

    @property
    def holder(self) -> str | None:
        """The process whose death would affect it."""
        return self.worker if self.ticket or (self.tied and not self.over) else None

    def twin_among(self, others: Iterable["Record"]) -> "Record | None":
        """The open job that this one's call would join. One of format 1 has no private digest."""
        for other in others:
            same_body = other.instance == self.instance if other.tied or self.tied else True
            if (
                not other.final
                and same_body
                and (other.function, other.args_digest) == (self.function, self.args_digest)
                and other.private_digest in (None, self.private_digest)
            ):
                return other
        return None

    def held_by(self, ticket: str) -> bool:
        return self.claimed and self.ticket == ticket

    @property
    def status(self) -> str:
        return self.state if self.final or self.state == "pending" else "in-progress"

    @property
    def progress(self) -> Progress:
        return self.activity.progress

    @property
    def question(self) -> Question | None:
        return self.wait.question if self.wait and self.state == "pending" else None

    @property
    def news_at(self) -> float:
        return max(self.changed_state_at, self.activity.reported_at)

    @property
    def deadline_at(self) -> float | None:
        return None if self.deadline_seconds is None else self.created_at + self.deadline_seconds

    @property
    def wakes_at(self) -> float | None:
        return self.wait.until if self.wait and self.state in ("parked", "pending") else None

    @property
    def due_at(self) -> float | None:
        """When the passing of time next changes it."""
        times = [at for at in (self.deadline_at, self.wakes_at) if at is not None]
        return None if self.final else min(times, default=None)

    @property
    def percent(self) -> int:
        done, total, *_ = self.progress
        return 100 if self.state == "done" else int(done * 100 / total) if total else 0

    def elapsed(self, now: float) -> float:
        return round(max(0.0, (self.ended_at or now) - self.created_at), 1)

    def eta(self, now: float) -> float | None:
        """The seconds left at its average pace."""
        done, total, *_ = self.progress
        if self.final or not self.started_at or not 0 < done < total:
            return None
        return round((now - self.started_at) * (total - done) / done, 1)

    def message(self) -> str:
        if self.final:
            return {"done": "Finished.", "failed": "Failed."}.get(self.state, "Cancelled.")
        if self.question:
            return self.question.text
        if self.wait and self.wait.question and self.state == "queued":
            return "Going on after its question."
        if self.obstacle:
            return f"Stuck: {self.obstacle}"
        # Such a name depends on the values that a closure holds, which may differ by process.
        advice = ""
        if "#" in self.function:
            advice = f' If one has it, holding other values, give it name="{self.function}".'
        if self.state == "orphaned":
            return (
                "Stuck: its process stopped, and no running process has the function "
                f"{self.function}. Start one that has it, or cancel the job.{advice}"
            )
        if self.state == "queued":
            if self.worker and self.ticket:
                return "Queued: waiting for its turn."
            return f"Queued: waiting for a free slot on a worker that has {self.function}.{advice}"
        done, total, message, _ = self.progress
        if self.state == "parked" and self.wait and not message:
            return _WAITS[self.wait.kind]
        usual = f"{done:,.0f} so far." if done and not total else "Running."
        return one_line(message or usual, wide=False)

    def payload(self, now: float) -> dict[str, Any]:
        """The function response for the job as it stands, bounded in size."""
        payload: dict[str, Any] = {
            "job_id": self.id,
            "status": self.status,
            "progress": f"{self.percent}%",
            "message": self.message(),
            "elapsed_seconds": self.elapsed(now),
        }
        if self.state == "done":
            payload["result"] = self.result
        question, stopped = self.question, self.state in ("failed", "cancelled")
        unread = len(self.nudges) - self.activity.nudges_read if self.final else 0
        optional = {
            "error": self.error,
            "question_id": question and question.id,
            "choices": question and question.choices,
            "operator_only": question and question.operator_only,
            "cancelled_by": self.cancelled_by,
            "restarts": self.restarts,
            "log": stopped and self.activity.log_tail(SHOWN_LOG_CHARS),
            "unread_nudges": unread,
            "retry_of": self.retry_of,
            "truncated": self.truncated and "Cut to fit. The job store has all of it.",
        }
        payload.update((key, value) for key, value in optional.items() if value)
        if self.details is not None:
            payload["details"] = self.details
        return payload
