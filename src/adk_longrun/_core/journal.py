"""What a body has done so far, and how its run ended."""

import json
import math
from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, Self

import pydantic

from .record import Activity, File, Finding, Late, Question, Wait
from .stored import Stored


class Failure(Stored):
    """An exception, as much of it as JSON can hold."""

    #: The full names of its class and of that one's bases.
    kinds: list[str]
    cause: str
    args: list[Any]
    attributes: dict[str, Any]


class StoredTimeout(NamedTuple):
    """One of a body's own timeouts. A replay knows it again by its length."""

    seconds: float
    deadline: float


class Entry(Stored):
    """One step or wait. A step is known by its name, and a wait by its number, as in "#1"."""

    name: str
    kind: str
    #: For an entry of a `map`'s branch, that branch. Each has a history and names of its own.
    branch: str | None = None
    #: "damaged" is the stand-in for an entry that cannot be read. A "dropped" one is to be deleted.
    state: Literal["began", "done", "failed", "undone", "damaged", "dropped"] = "began"
    #: What it is for, such as a poll's check. Entries of format 2 do not say.
    purpose: str | None = None
    #: Fingerprints of the values that it was given. Entries of earlier releases have none.
    arguments: dict[str, str] | None = None
    began_at: float
    ended_at: float | None = None
    #: Its place in the journal.
    position: int = 0

    # Starts and ends share one sequence number, so that a replay can repeat their order.
    #: When the body came to it. None if a replay need not come to it.
    entered: int | None = None
    #: When the body got its outcome, or abandoned it. None if it has done neither.
    left: int | None = None
    left_at: float | None = None
    #: Whether the body stopped waiting for it, as at a timeout.
    abandoned: bool = False
    #: The body's timeouts that expired between the moment before and its entering, or its leaving.
    expired: tuple[tuple[StoredTimeout, ...], tuple[StoredTimeout, ...]] = ((), ())
    #: The timeouts that the job has parked under. Only those of the newest moment's entry count.
    timers: tuple[StoredTimeout, ...] = ()

    #: When a wait expires, or a step is tried again.
    until: float | None = None
    value: Any = None
    failure: Failure | None = None
    #: Whether a stop found the body here. The replay that cleans up goes no further.
    stopped: bool = False

    @pydantic.model_serializer(mode="wrap")
    def _with_kind(self, dump: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Defaults are not stored, but the kind must be."""
        return {**dump(self), "kind": self.kind}

    @property
    def ended(self) -> bool:
        return self.state != "began"

    @property
    def timed_out(self) -> bool:
        return self.abandoned and bool(self.expired[1])

    @property
    def title(self) -> str:
        """How a message names it."""
        title = self._own_title()
        if self.branch:
            title += f" of {label_of(self.branch)}"
        return f"{title} ({self.purpose})" if self.purpose and self.kind != "ask" else title

    def _own_title(self) -> str:
        return f"{self.kind} {self.name}"

    def for_retry(self) -> Self:
        """Without what held only for the job that failed."""
        return self.but(stopped=False)


class StepEntry(Entry):
    """A step. The library's own notes are stored as finished steps."""

    kind: Literal["step"] = "step"
    failed_tries: int = 0
    #: Whether `until` is the step's turn under its `RateLimit`.
    waits_for_turn: bool = False
    #: Whether the step must not run again if it is cut off.
    once: bool = False
    undoable: bool = False
    undo_error: str | None = None
    #: Whether the step was clean-up after an error or a stop.
    cleanup: bool = False
    #: The variable of the body that it has changed, which fails the job.
    changed: str | None = None
    #: For what a branch has returned: its item, if that is a short text or a number.
    item: str | None = None
    #: If set, `value` is a list of what this many branches have returned, from this one on.
    batch: int = 0

    @property
    def needs_undo(self) -> bool:
        return self.undoable and self.state == "done" and self.undo_error is None

    @property
    def is_cut_off(self) -> bool:
        """Whether it began, and may have partly run."""
        return not (self.ended or self.abandoned) and self.until is None

    def _own_title(self) -> str:
        return f"step {self.name!r}"

    def for_retry(self) -> Self:
        return super().for_retry().but(undo_error=None)


class SleepEntry(Entry):
    kind: Literal["sleep"] = "sleep"


class PollEntry(Entry):
    kind: Literal["poll"] = "poll"
    #: The signals that are numbered above the first and up to the second woke the check that
    #: ended it. Until then, both are how many had come when it began.
    signals: tuple[int, int] | None = None


class ReceiveEntry(Entry):
    kind: Literal["receive"] = "receive"
    topic: str | None = None


class AskEntry(Entry):
    kind: Literal["ask"] = "ask"
    question: str | None = None
    answered_by: str | None = None
    #: The name of whoever answered, for operators.
    who: str | None = None
    #: Set if the question is open while the body runs. A map shows its branches' one at a time.
    shows: Question | None = None
    #: Whether the body waits for the answer without parking.
    in_place: bool = False
    #: For a branch's question: the seconds that it lasts, from when it is first shown.
    lasts: float | None = None
    #: Whether the question has been asked again in other words.
    reworded: bool = False
    #: The answer to its first wording, in a list, if the body has acted on that.
    acted_on: list[Any] | None = None

    def for_retry(self) -> Self:
        return super().for_retry().but(reworded=False)


class MapEntry(Entry):
    kind: Literal["map"] = "map"

    def _own_title(self) -> str:
        return self.name.removeprefix("#")


#: For a field that holds entries, so that each is read as its own type.
AnyEntry = Annotated[
    StepEntry | SleepEntry | PollEntry | ReceiveEntry | AskEntry | MapEntry,
    pydantic.Field(discriminator="kind"),
]


@cache
def _entry_reader() -> pydantic.TypeAdapter[Entry]:
    return pydantic.TypeAdapter(AnyEntry)


def decode_entry(text: str | bytes) -> Entry:
    return _entry_reader().validate_python(json.loads(text))


def steps_among(entries: Iterable[Entry]) -> list[StepEntry]:
    return [entry for entry in entries if isinstance(entry, StepEntry)]


#: The entries in which a `map` notes what a branch waits for, and what it has returned.
WAITING = "#waiting"
RETURNED = "#returned"
#: The entry that says that a branch has failed or been stopped, and has cleaned up.
STOPPED = "#stopped"
BRANCH_NOTES = {WAITING, RETURNED, STOPPED}


def label_of(branch: str) -> str:
    """A branch is "name[index]@fingerprint", where the fingerprint is that of all the items."""
    return branch.rpartition("@")[0]


def map_of(branch: str) -> str:
    """The name of its map's entry."""
    return f"#map {branch.rpartition('[')[0]}"


def by_branch(entries: Iterable[Entry]) -> dict[str | None, dict[str, Entry]]:
    found: dict[str | None, dict[str, Entry]] = {}
    for entry in entries:
        found.setdefault(entry.branch, {})[entry.name] = entry
    return found


def carried_over(entries: list[Entry], *, keeps_failures: bool) -> list[Entry]:
    """What a retry keeps. A branch with a step that was undone runs again, and so does its map."""
    kept = []
    undone = {e.branch for e in entries if e.branch and e.state == "undone"}
    maps = set(map(map_of, undone))
    for branch, its in by_branch(entries).items():
        stale = BRANCH_NOTES if branch in undone else {WAITING, STOPPED}
        history = [
            each.but(state="undone") if each.name in maps else each
            for each in its.values()
            if each.name not in stale
        ]
        kept += _history_carried_over(history, keeps_failures)
    return kept


def _history_carried_over(entries: list[Entry], keeps_failures: bool) -> list[Entry]:
    """The history before anything that runs again, and the later steps.

    From there on the body may take another way, so it need not come to those steps. The later
    waits go, since they have only a number and may have been about what now runs again. What
    timed out runs again as if it had failed.
    """

    def runs_again(entry: Entry) -> bool:
        if isinstance(entry, StepEntry):
            if entry.changed:
                return True
            if entry.cleanup and (entry.entered is None or not keeps_failures):
                return True
        return entry.state == "undone" or (entry.state == "failed" and not keeps_failures)

    forks = (e.left for e in entries if runs_again(e) or (e.timed_out and not keeps_failures))
    fork = min(filter(None, forks), default=math.inf)
    kept = []
    for entry in (each for each in entries if not runs_again(each)):
        later = entry.but(left=None, abandoned=False, expired=(entry.expired[0], ()))
        if entry.entered is None or entry.entered > fork:
            later = later.but(entered=None, expired=((), ()))
        is_still_met = later.entered is not None and (entry.ended or keeps_failures)
        if entry.left is not None and entry.left < fork:
            kept.append(entry)
        elif isinstance(later, StepEntry) and later.is_cut_off and later.once:
            kept.append(later.but(purpose=None))
        elif (entry.ended and entry.kind == "step") or is_still_met:
            kept.append(later)
    kept = [entry.for_retry() for entry in kept]
    return kept if keeps_failures else [entry.but(timers=()) for entry in kept]


class Snapshot(Stored):
    """What a body has reported, attached and set."""

    activity: Activity
    files: dict[str, File]
    state: dict[str, Any]
    #: Those that may not be stored yet.
    findings: tuple[Finding, ...] = ()


class RunOutcome(Stored):
    """How one run of a body ended."""

    kind: Literal["done", "failed", "parked", "stopped", "undone", "cleaned up", "started over"]
    #: What the next round starts from: its listed arguments, and its private inputs if they differ.
    args: dict[str, Any] | None = None
    private: dict[str, Any] | None = None
    result: Any = None
    error: str | None = None
    #: The error before it was cut to fit, for the callbacks that screen it.
    whole_error: str | None = None
    details: Any = None
    traceback: str | None = None
    #: Whether it failed because its replay met other code.
    code_differs: bool = False
    late: Late | None = None
    wait: Wait | None = None
    signals_seen: int = 0
    undone: tuple[str, ...] = ()
    not_undone: tuple[str, ...] = ()
    #: Whether the body has left its clean-up to a later run.
    owes_cleanup: bool = False
    cleanup_error: str | None = None
