"""The journal: a stored entry for each step and wait of a body, and how a run ended.

A replay runs the body from its top, and takes the outcome of each finished entry from here.
"""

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

    #: The full names of its class and of all that class's bases.
    kinds: list[str]
    cause: str
    args: list[Any]
    attributes: dict[str, Any]


class StoredTimeout(NamedTuple):
    """An `asyncio` timeout that a body has set. A replay recognises it by its length."""

    seconds: float
    deadline: float


class Entry(Stored):
    """One step or wait. A step is known by its name, and a wait by its number, as in "#1"."""

    name: str
    kind: str
    #: For an entry of a `map`'s branch, that branch. Each has a history and names of its own.
    branch: str | None = None
    #: An entry that cannot be read is given as "damaged". Saving one as "dropped" deletes it.
    state: Literal["began", "done", "failed", "undone", "damaged", "dropped"] = "began"
    #: Names the function that it runs, so that a replay notices changed code. Format 2 has none.
    purpose: str | None = None
    #: Fingerprints of the values that it was given. Entries of earlier releases have none.
    arguments: dict[str, str] | None = None
    began_at: float
    ended_at: float | None = None
    #: Its place in the journal.
    position: int = 0

    # Starts and ends share one sequence number, so that a replay can repeat their order.
    #: The number of its start. None if a replay may skip the entry.
    entered: int | None = None
    #: The number of its end, when the body got its outcome or abandoned it. None until then.
    left: int | None = None
    left_at: float | None = None
    #: Whether the body stopped waiting for it, as at a timeout.
    abandoned: bool = False
    #: The body's timeouts that expired just before its start, and just before its end.
    expired: tuple[tuple[StoredTimeout, ...], tuple[StoredTimeout, ...]] = ((), ())
    #: The timeouts that were running when the job parked. They are read only from the entry with
    #: the newest start or end.
    timers: tuple[StoredTimeout, ...] = ()

    #: When a wait expires, or a step is tried again.
    until: float | None = None
    value: Any = None
    failure: Failure | None = None
    #: Whether the body was here when the job was stopped. The clean-up replay goes no further.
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
        """A copy for the job that retries this one, without the notes about the failed run."""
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
    #: The name of a variable of the body that the step has changed, which fails the job.
    changed: str | None = None
    #: On the entry for a branch's value: the branch's item, if that is a short text or a number.
    item: str | None = None
    #: If set, `value` is a list of what this many branches have returned, from this one on.
    batch: int = 0

    @property
    def needs_undo(self) -> bool:
        return self.undoable and self.state == "done" and self.undo_error is None

    @property
    def is_cut_off(self) -> bool:
        """Whether it began and never ended, so that it may have partly run."""
        return not (self.ended or self.abandoned) and self.until is None

    def _own_title(self) -> str:
        return f"step {self.name!r}"

    def for_retry(self) -> Self:
        return super().for_retry().but(undo_error=None)


class SleepEntry(Entry):
    kind: Literal["sleep"] = "sleep"


class PollEntry(Entry):
    kind: Literal["poll"] = "poll"
    #: The range of signal numbers that woke its last check: above the first, and up to the second.
    #: Until the poll ends, both are the number of signals that had come when it began.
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
    #: The answer to the first wording, if the body has acted on it. The list tells a null answer
    #: from none.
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
    """The name of the entry of the `map` that this branch belongs to."""
    return f"#map {branch.rpartition('[')[0]}"


def by_branch(entries: Iterable[Entry]) -> dict[str | None, dict[str, Entry]]:
    found: dict[str | None, dict[str, Entry]] = {}
    for entry in entries:
        found.setdefault(entry.branch, {})[entry.name] = entry
    return found


def carried_over(entries: list[Entry], *, keeps_failures: bool) -> list[Entry]:
    """The entries that a retry starts with.

    A branch with an undone step runs again, and so does its map.
    """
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
    """The entries of one history that a retry keeps.

    A step that failed, timed out or was undone runs again, and from that point the body may take
    another path. Everything before the point is kept as it is. Later steps keep their values, but
    the replay need not come to them. Later waits are dropped, since a wait has only a number and
    may have been about the step that now runs again.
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
    #: The findings that the body does not yet know to be stored.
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
