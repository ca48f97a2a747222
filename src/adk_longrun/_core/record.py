"""The job record: all that the store knows of one job. `transitions.py` has every change to it.

These fields are the store's format. See docs/architecture.md before changing one.
"""

import functools
from collections.abc import Iterable, Set
from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import Field

from .ids import digest
from .limits import Limits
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

    #: Counts the writes. Of two copies, the one with the higher serial is newer.
    serial: int = 0
    progress: Progress = Progress()
    reports: int = 0
    reported_at: float = 0
    #: Whether its reports keep no pace, as an agent's do, so that a gap is no sign of trouble.
    is_uneven: bool = False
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
    #: It is opened when the job parks.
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
    #: Hashes of its data and of where in the body it was emitted, so that a rerun's repeat is
    #: dropped.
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
    """What a `background` tool changed through its context.

    It enters the session with the result.
    """

    state: dict[str, Any] = {}  # noqa: RUF012
    #: What each of those keys held before, so that a newer value is not overwritten.
    state_before: dict[str, Any] = {}  # noqa: RUF012
    #: A digest of the value of each key that it read.
    read: dict[str, str] = {}  # noqa: RUF012
    #: The written keys that it may have read, since it copied the whole state.
    copied: tuple[str, ...] = ()
    #: The other calls of the same reply whose writes are included in `state`.
    merged_calls: tuple[str, ...] = ()
    #: Whether it ended before its reply's first responses were stored, which then include its
    #: writes.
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
    #: Whether its result held a model or a dataclass. Only records of format 3 set it.
    had_objects: bool = False


class Node(Stored):
    """For a job that a graph's node has started: its call, since no event holds that."""

    #: The node's arguments, cut to fit.
    args: Any = None
    #: Whether a harness runs the graph, and so can resume it when the job ends.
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
    #: The names of the app's plugins. Records of format 3 have None.
    plugins: tuple[str, ...] | None = None
    #: Identifies the plugin objects themselves, which only the calling process has.
    plugins_id: str | None = None
    max_llm_calls: int | None = None
    #: Whether it passes the outcome through the app's callbacks before the job stores it.
    screens: bool = False
    #: Whether it may wait for the job in place, and give the outcome as the call's one response.
    awaits: bool = False


class Code(Stored):
    """Which object runs a job. `Record.function` is the name by which every process knows it."""

    #: Identifies the function object that was called, which only the calling process has.
    instance: str | None = None
    #: Whether only that object will do, as for a closure with no name.
    process_local: bool = False
    #: Whether it was migrated under a hashed name, which may be no function's any more.
    lacks_name: bool = False


class InputDigests(Stored):
    """Hashes of a job's inputs. A call joins an open job only if both hashes are equal."""

    args_digest: str = ""
    private_digest: str | None = None
    has_private: bool = False


class StoredOptions(Stored):
    """The options that are stored with each job, for the processes that lack its function."""

    #: Whether it is a `person_task`.
    for_person: bool = False
    restartable: bool = False
    max_attempts: int = 3
    #: Whether a retry keeps none of its steps, as for a task on an MCP or A2A server.
    retries_afresh: bool = False
    expected_seconds: float | None = None
    deadline_seconds: float | None = None
    check_ins: dict[str, float] | None = None
    #: Whether its check-ins are timed by how long its function's recent jobs took.
    uses_usual_time: bool = False
    #: That usual time, as it was when the job started. None if it is not known.
    usual_seconds: int | None = None
    hint: str | None = None
    #: Used only to word messages. The limits in force are those of the process that takes the job.
    limits: Limits = Limits.model_construct()


class Place(Stored):
    """A job's row in a queue. Once a process has taken the row, it counts as the job's slot."""

    id: str
    queue: str
    #: While it waits: whether the process that queued it could have run it.
    has_runner: bool = False
    #: Once it is a slot: whether the job keeps it through its waits.
    is_held: bool = False


class Run(Stored):
    """Which process runs a job or is to run it, and how its earlier runs went."""

    #: A fencing token. Only the attempt that has it may write to the job.
    ticket: str | None = None
    worker: str | None = None
    #: Its row in a queue, while it waits for a process to take it.
    place: Place | None = None
    #: The taken row that counts it against its function's limits.
    slot: Place | None = None
    #: The first run and each run after an interruption. Going on after a wait is not one.
    attempts: int = 0
    crashes: int = 0
    restarts: int = 0
    #: Whether the next run follows an interruption, and so may do some work again.
    interrupted: bool = False
    queued_at: float | None = None
    started_at: float | None = None
    #: Its working time, which leaves out queues and waits for a person: the total of the finished
    #: stretches, and the start of the current one.
    worked_seconds: float = 0
    working_since: float | None = None


class OpenQuestion(Stored):
    """An `ask` entry that has no answer yet. A person's task has no journal, and so no entry."""

    question: Question
    entry: str = ""
    branch: str | None = None
    until: float | None = None
    #: Whether it stays open from one run to the next, as a map's does. A replay reopens any other.
    outlasts_run: bool = False


class Received(Stored):
    """What others have sent to a job's body."""

    #: How many signals have ever come, and digests of the newest ones' delivery ids.
    signals: int = 0
    signal_ids: tuple[str, ...] = ()
    #: The number of the last signal to each branch, by its tag, and under "" to the whole job.
    signalled: dict[str, int] = {}  # noqa: RUF012  (pydantic copies a default)
    nudges: tuple[str, ...] = ()


class JobOutcome(Stored):
    """What a job has produced, and how it ended."""

    #: The result and the details as the model may see them: masked, and cut to fit.
    result: Any = None
    details: Any = None
    truncated: bool = False
    error: str | None = None
    cancelled_by: str | None = None
    #: For a person's task: the name of whoever answered, for operators.
    who: str | None = None
    #: Whether it failed only because the code has changed since its journal was written.
    code_differs: bool = False
    files: dict[str, File] = {}  # noqa: RUF012
    state_delta: dict[str, Any] = {}  # noqa: RUF012
    late: Late | None = None
    #: "possible" once a step with an `undo` has begun, and "owed" after a cancel or a deadline.
    undo: Literal["possible", "owed", "done", "failed"] | None = None
    #: The names of the steps that were undone, and what went wrong with the others.
    undone: tuple[str, ...] = ()
    not_undone: tuple[str, ...] = ()
    #: "owed" once it has ended and must be replayed to clean up. "possible" after `code_differs`:
    #: it then cleans up when its retry ends, or when it is cancelled.
    cleanup: Literal["possible", "owed", "failed"] | None = None
    cleanup_error: str | None = None
    retried_as: str | None = None
    #: Whether its steps' values have been deleted, since it was abandoned.
    values_dropped: bool = False


class Delivery(Stored):
    """What remains to be delivered to a job's session."""

    #: The secret that signs this job's marks. Jobs of format 1 have none.
    seal: str | None = None
    #: How many findings there have been, and those that the model has yet to read.
    emitted: int = 0
    findings: tuple[Finding, ...] = ()
    next_check_in_at: float | None = None
    #: Counts what has been added to its outcome since it ended: a file, or the end of an undo.
    revision: int = 0
    delivered: bool = False
    #: Its session is gone, so no conversation sees it any more.
    abandoned: bool = False


class GraphRole(Stored):
    """A job's part in a `Workflow`."""

    node: Node | None = None
    #: Whether it belongs to a graph that has not ended, so that another run may reuse its result.
    in_graph: bool = False
    #: Whether a harness runs that graph, and no error has ended the run. Until then the job stays
    #: undelivered, so that a harness finds the graph after a crash.
    graph_goes_on: bool = False
    #: Whether it has ever put a question to a person.
    has_asked: bool = False


class InnerAgents(Stored):
    """What the agents that a job's body asks have done."""

    #: The sessions in which they have jobs. Those jobs end when this one does.
    inner_sessions: tuple[str, ...] = ()
    #: Their recent model calls, in batches: the time of the last one, and their count.
    llm_calls: tuple[tuple[float, int], ...] = ()


class Record(Stored):
    """One job. Its arguments, context, whole result, files and journal are stored apart."""

    id: str
    scope: Scope
    tenant: str = ""
    name: str
    #: The name by which every process knows its function.
    function: str
    calls: list[str]
    retry_of: str | None = None
    #: The W3C trace context of the call.
    trace: dict[str, str] | None = None

    state: State = "queued"
    version: int = 0
    created_at: float
    changed_state_at: float = 0
    ended_at: float | None = None
    #: How many times it has started over.
    round: int = 0
    wait: Wait | None = None
    #: Oldest first.
    questions: tuple[OpenQuestion, ...] = ()
    history: tuple[tuple[float, str], ...] = ()
    #: Set on the stand-in for a record that cannot be read. It is never stored.
    damaged: bool = False

    caller: Caller = Caller.model_construct()
    code: Code = Code.model_construct()
    inputs: InputDigests = InputDigests.model_construct()
    options: StoredOptions = StoredOptions.model_construct()
    run: Run = Run.model_construct()
    activity: Activity = Activity.model_construct()
    received: Received = Field(default_factory=Received)
    outcome: JobOutcome = Field(default_factory=JobOutcome)
    delivery: Delivery = Delivery.model_construct()
    graph: GraphRole = GraphRole.model_construct()
    inner: InnerAgents = InnerAgents.model_construct()

    def with_inputs(self, **changes: Any) -> "Record":
        return self.but(inputs=self.inputs.but(**changes))

    def with_run(self, **changes: Any) -> "Record":
        return self.but(run=self.run.but(**changes))

    def with_outcome(self, **changes: Any) -> "Record":
        return self.but(outcome=self.outcome.but(**changes))

    def with_delivery(self, **changes: Any) -> "Record":
        return self.but(delivery=self.delivery.but(**changes))

    def with_graph(self, **changes: Any) -> "Record":
        return self.but(graph=self.graph.but(**changes))

    @property
    def final(self) -> bool:
        return self.state in FINAL

    @property
    def claimed(self) -> bool:
        """Whether an attempt is running it."""
        return self.run.ticket is not None

    @property
    def is_parked(self) -> bool:
        """Whether it waits with no attempt, for a time, a signal or an answer."""
        return self.state in ("parked", "pending") and not self.claimed

    @property
    def is_working(self) -> bool:
        """Whether time that passes now counts towards its function's usual time."""
        waits_for_turn = self.wait and self.wait.reason and not self.claimed
        return self.state in ("running", "parked") and not waits_for_turn

    @property
    def is_typical(self) -> bool:
        """Whether its length counts towards its function's usual time."""
        is_whole = not (self.retry_of or self.run.restarts)
        return self.state == "done" and self.options.uses_usual_time and is_whole

    @property
    def is_background(self) -> bool:
        return self.code.process_local and self.function == BACKGROUND

    @property
    def over(self) -> bool:
        """Whether it has ended and no process has anything left to do for it."""
        return self.final and not self.claimed and not self.owes_replay

    @property
    def owes_replay(self) -> bool:
        """Whether it has ended, and its body has yet to undo its steps or to clean up."""
        return "owed" in (self.outcome.undo, self.outcome.cleanup)

    @property
    def can_replay(self) -> bool:
        return self.options.restartable and self.activity.has_steps

    @property
    def may_be_retried(self) -> bool:
        """Whether an operator's `retry` could still use its steps and its context."""
        outcome = self.outcome
        if outcome.retried_as:
            return False
        if "failed" in (outcome.undo, outcome.cleanup):
            return True
        return self.state == "failed" and not (outcome.cancelled_by or self.delivery.abandoned)

    @property
    def has_news(self) -> bool:
        """Whether its session should be woken for it."""
        delivery = self.delivery
        if delivery.delivered or delivery.abandoned:
            return False
        has_reader = not self.graph.node or self.graph.node.is_pushed
        return bool(self.final or self.questions or (delivery.findings and has_reader))

    @property
    def is_runnable(self) -> bool:
        """Whether it needs an attempt, and has none."""
        return not self.claimed and (self.state in ("queued", "orphaned") or self.owes_replay)

    @property
    def is_past_limits(self) -> bool:
        """Whether it needs no new slot to run: it holds one, or has only to undo and clean up."""
        return self.final or self.run.slot is not None

    @property
    def holder(self) -> str | None:
        """The process whose death would interrupt it."""
        return (
            self.run.worker if self.claimed or (self.code.process_local and not self.over) else None
        )

    def duplicate_among(self, others: Iterable["Record"], siblings: Set[str]) -> "Record | None":
        """The open job with the same function and inputs, which this one's call would join.

        That is never the job of one of its `siblings`, the other calls of the same reply. A job
        that was migrated may have no private digest.
        """
        for other in others:
            is_local = other.code.process_local or self.code.process_local
            if (
                not other.final
                and (other.code.instance == self.code.instance or not is_local)
                and not (other.graph.node or self.graph.node)
                and siblings.isdisjoint(other.calls)
                and other.function == self.function
                and other.inputs.args_digest == self.inputs.args_digest
                and other.inputs.private_digest in (None, self.inputs.private_digest)
            ):
                return other
        return None

    def held_by(self, ticket: str) -> bool:
        return self.run.ticket == ticket

    @property
    def status(self) -> str:
        return self.state if self.final else "pending" if self.questions else "in-progress"

    @property
    def progress(self) -> Progress:
        return self.activity.progress

    @property
    def question(self) -> Question | None:
        """The oldest open one, which is the one that can be answered."""
        return self.questions[0].question if self.questions else None

    @property
    def is_timer(self) -> bool:
        return self.activity.next_firing is not None

    @property
    def news_at(self) -> float:
        """When it last changed its state or reported."""
        return max(self.changed_state_at, self.activity.reported_at)

    @property
    def deadline_at(self) -> float | None:
        seconds = self.options.deadline_seconds
        return None if seconds is None else self.created_at + seconds

    @property
    def wakes_at(self) -> float | None:
        return self.wait.until if self.wait and self.is_parked else None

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
        """The seconds left at its average pace, or after a restart at that of this run.

        A job that gives no total goes by its usual time.
        """
        done, total, *_ = self.progress
        usual = self.options.usual_seconds
        run = self.run
        if usual and not total and run.working_since is not None:
            left = usual - run.worked_seconds - (now - run.working_since)
            return round(left, 1) if left > 0 else None
        paced_from = self.activity.paced_from if self.run.restarts else (self.run.started_at, 0)
        if self.final or not paced_from:
            return None
        since, before = paced_from
        if not since or not before < done < total:
            return None
        return round((now - since) * (total - done) / (done - before), 1)
