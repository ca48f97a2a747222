"""The job record: its states, the moves between them, and the payload that the model sees.

The fields of `Record` are the store's format. See docs/production.md before changing one.
"""

import re
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .text import bounded, one_line

State = Literal["queued", "running", "orphaned", "pending", "done", "failed", "cancelled"]
FINAL = ("done", "failed", "cancelled")
JOB_ID = re.compile(r"job-[0-9a-f]{12}")
MAX_ATTEMPTS = 3


class Scope(NamedTuple):
    """The conversation that a job belongs to."""

    app: str
    user: str
    session: str


class Progress(NamedTuple):
    done: float = 0
    total: float = 0
    message: str | None = None
    milestone: float = 0


def new_job_id() -> str:
    return f"job-{secrets.token_hex(6)}"


@dataclass(kw_only=True)
class Record:
    """One job. A method that returns a bool is a move, and says whether it was allowed."""

    id: str
    scope: Scope
    function: str
    name: str
    args: dict[str, Any]
    calls: list[str]
    created_at: float
    state: State = "queued"
    version: int = 0
    seal: str | None = None

    # The author's options are copied here, so that a process without the function can apply them.
    restartable: bool = False
    expected_seconds: float | None = None
    deadline_seconds: float | None = None
    check_ins: dict[str, float] | None = None
    hint: str | None = None
    choices: list[str] | None = None
    default: Any = None

    # A ticket names one dispatch. Only its holder may write progress or an outcome.
    ticket: str | None = None
    worker: str | None = None
    attempts: int = 0
    started_at: float | None = None

    progress: Progress = field(default_factory=Progress)
    reports: int = 0
    news_at: float = 0
    next_check_in_at: float | None = None
    nudges: list[str] = field(default_factory=list)

    ended_at: float | None = None
    result: Any = None
    error: str | None = None
    details: Any = None
    traceback: str | None = None
    files: list[str] = field(default_factory=list)
    delivered: bool = False
    history: list[tuple[float, str]] = field(default_factory=list)

    @property
    def final(self) -> bool:
        return self.state in FINAL

    @property
    def status(self) -> str:
        return self.state if self.final or self.state == "pending" else "in-progress"

    @property
    def deadline_at(self) -> float | None:
        return None if self.deadline_seconds is None else self.created_at + self.deadline_seconds

    @property
    def percent(self) -> int:
        done, total, *_ = self.progress
        return 100 if self.state == "done" else int(done * 100 / total) if total else 0

    def elapsed(self, now: float) -> float:
        return round(max(0.0, (self.ended_at or now) - self.created_at), 1)

    def enter(self, state: State, now: float) -> None:
        self.state, self.news_at = state, now
        self.history.append((now, state))

    def claim(self, ticket: str, worker: str, now: float) -> bool:
        if self.state != "queued" or self.ticket != ticket:
            return False
        self.worker, self.started_at = worker, now
        self.attempts += 1
        self.enter("running", now)
        return True

    def held_by(self, ticket: str) -> bool:
        return self.state == "running" and self.ticket == ticket

    def report(self, progress: Progress, now: float) -> bool:
        if progress == self.progress:
            return False
        self.progress, self.news_at = progress, now
        self.reports += 1
        return True

    def end(self, state: State, now: float, **outcome: Any) -> bool:
        if self.final:
            return False
        vars(self).update(outcome, ended_at=now)
        self.enter(state, now)
        return True

    def answer(self, answer: Any, now: float, by: str = "person") -> bool:
        return self.end("done", now, result={"answer": answer, "answered_by": by})

    def expire(self, now: float) -> bool:
        """End the job if its deadline has passed."""
        if self.deadline_at is None or now < self.deadline_at:
            return False
        limit = f"{self.deadline_seconds:g} seconds"
        if self.state != "pending":
            return self.end("failed", now, error=f"The job passed its deadline of {limit}.")
        if self.default is None:
            return self.end("failed", now, error=f"Nobody answered within {limit}.")
        return self.answer(self.default, now, by="default")

    def orphan(self, now: float) -> bool:
        """Its process is gone: fail it, unless it is safe for another process to run it."""
        if self.state not in ("queued", "running"):
            return False
        if self.state == "running" and not self.restartable:
            error = "The job was interrupted when its process stopped. It may have partly run."
            return self.end("failed", now, error=error)
        if self.attempts >= MAX_ATTEMPTS:
            error = f"The job was interrupted {self.attempts} times and will not be run again."
            return self.end("failed", now, error=error)
        self.ticket = self.worker = self.started_at = None
        self.progress, self.reports = Progress(), 0
        self.enter("orphaned", now)
        return True

    def message(self) -> str:
        if self.final:
            return {"done": "Finished.", "failed": "Failed."}.get(self.state, "Cancelled.")
        if self.state == "orphaned":
            return (
                "Stuck: its process stopped, and no running process has the function "
                f"{self.function}. Start one that has it, or cancel the job."
            )
        if self.state == "queued":
            waits_for = "its turn" if self.worker else f"a free worker that has {self.function}"
            return f"Queued: waiting for {waits_for}."
        return self.progress.message or "Running."

    def payload(self, now: float) -> dict[str, Any]:
        """The function response for the job as it stands, bounded in size."""
        payload: dict[str, Any] = {
            "job_id": self.id,
            "status": self.status,
            "progress": f"{self.percent}%",
            "message": one_line(self.message()),
            "elapsed_seconds": self.elapsed(now),
        }
        was_cut = False
        if self.state == "done":
            payload["result"], was_cut = bounded(self.result)
        elif self.state == "failed":
            payload["error"] = self.error
            if self.details is not None:
                payload["details"], was_cut = bounded(self.details)
        elif self.state == "pending" and self.choices:
            payload["choices"] = self.choices
        if was_cut:
            payload["truncated"] = "Cut to fit. The job store has all of it."
        return payload
