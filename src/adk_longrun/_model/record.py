"""The job record. `transitions.py` has every change to it.

These fields are the store's format. See docs/architecture.md before changing one.
"""

import functools
from collections.abc import Iterable, Set
from datetime import datetime
from typing import Any, Literal, NamedTuple

from .ids import digest
from .stored import Stored

State = Literal["queued", "running", "parked", "orphaned", "pending", "done", "failed", "cancelled"]
WaitKind = Literal["sleep", "poll", "receive", "ask", "retry"]
OPEN = ("queued", "running", "parked", "orphaned", "pending")
FINAL = ("done", "failed", "cancelled")

#: The function of every job that is a `background` tool's call.
BACKGROUND = "background"
#: Release 0.3.0 stored the jobs of every agent behind `ask_agent` under this app and user.
SHARED_APP = "longrun"
SHARED_USER = "caller"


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
    #: The time and the `done` of the first progress since the job began, or was last interrupted.
    paced_from: tuple[float, float] | None = None
    log: tuple[str, ...] = ()
    #: Where in the body the last line was logged: (operations before it, lines since then).
    log_position: tuple[int, int] = (0, 0)
    log_lines_cut: int = 0
    nudges_read: int = 0
    #: Whether the body has begun a step or a wait. If so, its next run is a replay.
    has_steps: bool = False
    #: Whether it has cleaned up after an error or a stop, so that a retry needs force.
    cleaned_up: bool = False
    #: While the job polls: when the service last answered, and why the last check failed.
    answered_at: float | None = None
    poll_error: str | None = None
    #: When the poll's checks began to fail, and how many have failed since.
    failing_since: float | None = None
    failed_checks: int = 0
    #: How many signals had come when its last check began.
    signals_checked: int = 0
    #: How many checks its polls have made.
    checks: int = 0
    #: For a timer, in ISO form. Its progress message has it in words.
    next_firing: str | None = None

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
    #: The branch of a `map` that the entry belongs to.
    branch: str | None = None
    #: When the job goes on even if nothing wakes it.
    until: float | None = None
    #: For a poll, the seconds between checks.
    every: float | None = None
    question: Question | None = None
    #: Why the library itself makes the job wait, in words for an operator.
    reason: str | None = None


class Finding(Stored):
    """What a body has given to `job.emit`."""

    #: Counts from 1, over the job's whole life.
    number: int
    at: float
    data: Any = None
    #: The characters in its JSON.
    size: int
    #: Fingerprints of its place and its data, by which a rerun's repeat is known.
    key: str


class File(Stored):
    """An attached file. Its bytes are stored apart, under its `id`."""

    id: str
    #: Where it was copied from, unless it was given as bytes. It is never read from there again.
    path: str | None = None
    mime_type: str | None = None
    #: Whether it is too large to become an artifact.
    is_large: bool = False
    is_stored: bool = True
    #: Why it is not stored, or what else its reader should know.
    note: str | None = None
    #: The step that attached it, and how many steps and waits had ended by then.
    step: str | None = None
    position: int = -1


class Late(Stored):
    """What a `background` tool did with its context. It enters the session with the result."""

    state: dict[str, Any] = {}  # noqa: RUF012
    #: What each of those keys held before, so that a newer value is not overwritten.
    state_before: dict[str, Any] = {}  # noqa: RUF012
    #: A digest of the value of each key that it read.
    read: dict[str, str] = {}  # noqa: RUF012
    #: The written keys that it may have read, since it copied the whole state.
    copied: tuple[str, ...] = ()
    #: The calls of the same reply whose writes its own take in.
    merged_calls: tuple[str, ...] = ()
    #: Whether it ended before its reply's first responses were stored. Those take in its writes.
    ended_first: bool = False
    #: The `temp:` keys that it wrote. Their values are never stored.
    temp_keys: tuple[str, ...] = ()
    widgets: tuple[dict[str, Any], ...] = ()
    #: Whether its result gets no model turn, and whether it is then the agent's reply.
    skips_summary: bool = False
    is_reply: bool = False
    #: The jobs that an agent inside it has started. They are noted while it runs.
    inner_jobs: tuple[str, ...] = ()
    #: The version of each artifact that it saved.
    artifacts: dict[str, int] = {}  # noqa: RUF012
    #: What it asked for that cannot be done once its turn has ended.
    not_applied: tuple[str, ...] = ()
    #: Set by release 0.3.0: whether its result held a model or a dataclass.
    had_objects: bool = False


class Node(Stored):
    """What is known of a job that a graph's node has started, since no event holds its call."""

    #: Cut to fit.
    args: Any = None
    #: Whether a harness runs the graph, and so may make it go on.
    is_pushed: bool = False
    #: Whether the node has raised the job's failure, so that another attempt starts a new job.
    has_raised: bool = False


class Caller(Stored):
    """The run that started a job. An inner agent's jobs keep that of the conversation outside."""

    #: For an inner agent's job: the session of that conversation.
    session: str | None = None
    #: For a job behind `ask_agent`: the job that asked, and the one that the conversation started.
    job: str | None = None
    first_job: str | None = None
    #: Whether the job that asked had ended by then, and was undoing a step or cleaning up.
    is_cleanup: bool = False
    #: The names of the app's plugins. Jobs of release 0.3.0 have None.
    plugins: tuple[str, ...] | None = None
    #: Names those very objects, which only the calling process has.
    plugins_id: str | None = None
    max_llm_calls: int | None = None
    #: Whether it passes the outcome through the app's callbacks before the job stores it.
    screens: bool = False
    #: Whether it may wait for the job in place, and give the outcome as the call's one response.
    awaits: bool = False


class Record(Stored):
    """One job. Its arguments, context, whole result, files and journal are stored apart."""

    id: str
    scope: Scope
    name: str
    calls: list[str]
    created_at: float
    state: State = "queued"
    version: int = 0

    #: The name by which every process knows its function.
    function: str
    #: The very object that was called, which only the calling process has.
    instance: str | None = None
    #: Whether only that object will do, as for a closure with no name.
    tied: bool = False
    #: Whether it was migrated under a hashed name, which may be no function's any more.
    lacks_name: bool = False

    #: Digests of the arguments and of the private inputs. Calls join only if both are equal.
    args_digest: str = ""
    private_digest: str | None = None
    has_private: bool = False
    #: The secret that signs this job's marks. Jobs of format 1 have none.
    seal: str | None = None
    node: Node | None = None
    #: Whether it belongs to a graph that has not ended, so that another run may reuse its result.
    in_graph: bool = False
    #: Whether a harness runs that graph, and no error has ended the run. Until then the job stays
    #: undelivered, so that a harness finds the graph after a crash.
    graph_goes_on: bool = False
    #: Whether it has ever put a question to a person.
    has_asked: bool = False
    #: The W3C trace context of the call.
    trace: dict[str, str] | None = None
    caller: Caller = Caller.model_construct()
    #: The sessions in which its inner agents have jobs. Those jobs end when it does.
    inner_sessions: tuple[str, ...] = ()
    #: Its inner agents' recent model calls, in batches: the time of the last one, and their count.
    llm_calls: tuple[tuple[float, int], ...] = ()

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
    #: Whether the ticket is kept out of the queue, until older jobs of other processes have begun.
    held: bool = False
    worker: str | None = None
    #: Whether only a worker may give it its first ticket.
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

    activity: Activity = Activity.model_construct()
    wait: Wait | None = None
    #: A branch's question, which stays open while the other branches go on.
    asked: Wait | None = None
    #: How many times it has started over.
    round: int = 0
    #: How many findings there have been, and those that the model has yet to read.
    emitted: int = 0
    findings: tuple[Finding, ...] = ()
    #: How many signals have ever come, and digests of the newest ones' delivery ids.
    signals: int = 0
    signal_ids: tuple[str, ...] = ()
    #: The number of the last signal to each branch, by its tag, and under "" to the whole job.
    signalled: dict[str, int] = {}  # noqa: RUF012  (pydantic copies a default)
    next_check_in_at: float | None = None
    nudges: tuple[str, ...] = ()

    ended_at: float | None = None
    #: The result and the details as the model may see them: masked, and cut to fit.
    result: Any = None
    details: Any = None
    truncated: bool = False
    error: str | None = None
    cancelled_by: str | None = None
    #: Whether it failed only because its replay met other code.
    code_differs: bool = False
    files: dict[str, File] = {}  # noqa: RUF012
    state_delta: dict[str, Any] = {}  # noqa: RUF012
    late: Late | None = None
    #: "possible" once a step with an `undo` has begun, and "owed" after a cancel or a deadline.
    undo: Literal["possible", "owed", "done", "failed"] | None = None
    #: The names of the steps that were undone, and what went wrong with the others.
    undone: tuple[str, ...] = ()
    not_undone: tuple[str, ...] = ()
    #: "owed" once it has ended and must be replayed to clean up. "possible" if its replay met
    #: other code, so that it cleans up when its retry ends or it is cancelled.
    cleanup: Literal["possible", "owed", "failed"] | None = None
    cleanup_error: str | None = None
    #: Counts what has been added to its outcome since it ended: a file, or the end of an undo.
    revision: int = 0
    retry_of: str | None = None
    retried_as: str | None = None
    delivered: bool = False
    #: Its session is gone, so no conversation sees it any more.
    abandoned: bool = False
    #: Whether its steps' values have been deleted, since it was abandoned.
    values_dropped: bool = False
    history: tuple[tuple[float, str], ...] = ()
    #: Set on the stand-in for a record that cannot be read. It is never stored.
    damaged: bool = False

    @property
    def final(self) -> bool:
        return self.state in FINAL

    @property
    def is_background(self) -> bool:
        return self.tied and self.function == BACKGROUND

    @property
    def over(self) -> bool:
        """Whether it has ended and no process has anything left to do for it."""
        return self.final and self.ticket is None and not self.owes_replay

    @property
    def owes_replay(self) -> bool:
        """Whether it has ended, and its body has yet to undo its steps or to clean up."""
        return "owed" in (self.undo, self.cleanup)

    @property
    def can_replay(self) -> bool:
        return self.restartable and self.activity.has_steps

    @property
    def may_be_retried(self) -> bool:
        """Whether an operator's `retry` could still use its steps and its context."""
        is_open_to_it = self.state == "failed" and not (self.cancelled_by or self.abandoned)
        return not self.retried_as and (is_open_to_it or "failed" in (self.undo, self.cleanup))

    @property
    def has_news(self) -> bool:
        """Whether its session should be woken for it."""
        has_reader = not self.node or self.node.is_pushed
        is_owed = self.final or self.question or (self.findings and has_reader)
        return bool(is_owed) and not (self.delivered or self.abandoned)

    @property
    def needs_process(self) -> bool:
        """Whether it is ready to run, and waits for a process with its function to enqueue it."""
        return self.ticket is None and (self.state in ("queued", "orphaned") or self.owes_replay)

    @property
    def holder(self) -> str | None:
        """The process whose death would affect it."""
        return self.worker if self.ticket or (self.tied and not self.over) else None

    def twin_among(self, others: Iterable["Record"], siblings: Set[str]) -> "Record | None":
        """The open job that this one's call would join.

        That is never the job of one of its `siblings`, the other calls of the same reply. A job
        that was migrated may have no private digest.
        """
        for other in others:
            same_body = other.instance == self.instance if other.tied or self.tied else True
            if (
                not other.final
                and same_body
                and not (other.node or self.node)
                and siblings.isdisjoint(other.calls)
                and (other.function, other.args_digest) == (self.function, self.args_digest)
                and other.private_digest in (None, self.private_digest)
            ):
                return other
        return None

    def held_by(self, ticket: str) -> bool:
        return self.claimed and self.ticket == ticket

    @property
    def status(self) -> str:
        return self.state if self.final else "pending" if self.question else "in-progress"

    @property
    def progress(self) -> Progress:
        return self.activity.progress

    @property
    def question(self) -> Question | None:
        return self.asking.question if self.asking else None

    @property
    def asking(self) -> Wait | None:
        """The wait whose question is open."""
        is_own = self.wait and self.wait.question and self.state == "pending"
        return self.wait if is_own else self.asked

    @property
    def is_timer(self) -> bool:
        return self.activity.next_firing is not None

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
    def asleep_until(self) -> float:
        """When its `job.sleep` ends or its timer fires, or else 0."""
        if self.activity.next_firing and not self.final:
            return datetime.fromisoformat(self.activity.next_firing).timestamp()
        return (self.wait.until or 0) if self.wait and self.wait.kind == "sleep" else 0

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
        """The seconds left at its average pace, or after a restart at that of this run."""
        done, total, *_ = self.progress
        since, before = (self.restarts and self.activity.paced_from) or (self.started_at, 0)
        is_unknown = self.restarts and not self.activity.paced_from
        if self.final or is_unknown or not since or not before < done < total:
            return None
        return round((now - since) * (total - done) / (done - before), 1)
