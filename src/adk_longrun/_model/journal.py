"""What a body has done so far, and how its run ended."""

from typing import Any, Literal

from .record import Activity, Wait
from .stored import Stored


class Failure(Stored):
    """An exception, as much of it as JSON can hold."""

    #: The full names of its class and of that one's bases.
    kinds: list[str]
    cause: str
    args: list[Any]
    attributes: dict[str, Any]


class Entry(Stored):
    """One step or wait. A step is known by its name, and a wait by its number, as in "#1"."""

    name: str
    kind: Literal["step", "sleep", "poll", "receive", "ask"]
    state: Literal["began", "done", "failed", "undone"] = "began"
    began_at: float
    ended_at: float | None = None
    #: Its place in the journal.
    position: int = 0
    #: When a wait expires, or a step is tried again.
    until: float | None = None
    value: Any = None
    failure: Failure | None = None
    failed_tries: int = 0
    undoable: bool = False
    undo_error: str | None = None
    question: str | None = None
    answered_by: str | None = None

    @property
    def ended(self) -> bool:
        return self.state != "began"

    @property
    def needs_undo(self) -> bool:
        return self.undoable and self.state == "done" and self.undo_error is None


def carried_over(entries: list[Entry]) -> list[Entry]:
    """What a retry keeps: the finished steps, and the waits that came before any gap.

    A wait has only a number, and may have been about a step that will now run again.
    """
    kept: list[Entry] = []
    for count, entry in enumerate(entries):
        if entry.state == "done" and (entry.kind == "step" or len(kept) == count):
            kept.append(entry.but(undo_error=None))
    return kept


class Snapshot(Stored):
    """What a body has reported, attached and set."""

    activity: Activity
    files: list[str]
    state: dict[str, Any]


class Outcome(Stored):
    """How one run of a body ended."""

    kind: Literal["done", "failed", "parked", "stopped", "undone"]
    result: Any = None
    error: str | None = None
    details: Any = None
    traceback: str | None = None
    wait: Wait | None = None
    signals_seen: int = 0
    undo_problems: tuple[str, ...] = ()
