"""What passes between a body and its attempt. All of it is JSON, so it can cross to a process."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from .._core.function import Private
from .._core.journal import AnyEntry, Entry, RunOutcome, Snapshot
from .._core.limits import RateRequest, RateTurn
from .._core.record import Scope
from .._core.stored import Stored

StopReason = Literal["cancelled", "deadline", "shutdown", "parked"]


class Control(Stored):
    """What a running body is told from outside: nudges, signals, a stop. Each replaces the last."""

    nudges: tuple[str, ...] = ()
    #: How many signals have ever come.
    signals: int = 0
    signalled: dict[str, int] = {}  # noqa: RUF012  (pydantic copies a default)
    #: How many findings have been stored, and how many of those the model has read.
    emitted: int = 0
    findings_read: int = 0
    stop: StopReason | None = None


class AfterStop(Stored):
    """Why the body of a job that has ended is replayed."""

    to: Literal["undo", "clean up"]
    reason: StopReason


class RunInput(Stored):
    """Everything that a body starts from."""

    job_id: str
    scope: Scope
    tenant: str
    args: dict[str, Any]
    private: Private
    round: int
    entries: Sequence[AnyEntry]
    finding_keys: list[str]
    snapshot: Snapshot
    control: Control
    milestones: tuple[float, ...]
    restartable: bool
    #: Whether the last run was cut off.
    interrupted: bool
    after_stop: AfterStop | None
    #: Where the body puts its copies of attached files. It does not exist until then.
    folder: str
    callback_token: str
    public_url: str | None
    trace: dict[str, str] | None


class Channel(Protocol):
    """The attempt, as its body sees it."""

    def note_activity(self, urgent: bool) -> None:
        """Tell the attempt that there is a new snapshot to store. Safe from any thread."""

    async def save(self, entries: list[Entry]) -> dict[str, Any] | None:
        """Store entries with the body's snapshot. Returns None if the job was stopped or has moved.

        A `receive` whose signal has come, or an `ask` whose answer has, is stored as done. The
        result has that signal's data or that answer, under the entry's name.
        """

    async def ask_rate(self, request: RateRequest) -> RateTurn:
        """Ask for a turn under a `RateLimit`, or pause it."""


class Executor(Protocol):
    """The body, as its attempt sees it. All but `run` are safe from any thread."""

    async def run(self) -> RunOutcome: ...

    def tell(self, control: Control) -> None: ...

    def snapshot(self) -> Snapshot: ...
