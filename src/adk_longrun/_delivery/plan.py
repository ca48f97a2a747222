"""Chooses the delivery loop's next action from a `View` of the session and the time.

Everything here is pure. It is the only place that decides to take a turn, to retry, or to give up.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from .._core import policy
from .._core.policy import GATHER_SECONDS, TIMER_SLACK, Delivered, Reason
from .._core.record import Finding, Record
from .._core.retrying import backoff
from .transcript import NEWS, Call, StoredResponse

DAY = 86400
#: How many times a turn is tried after an outage or an empty reply, before the user is told.
TRIES = 5
_MAX_ASKED_SECONDS = 120
_MAX_PAUSE_SECONDS = 300
#: A turn whose `wait` was interrupted for a message resumes if the message has not come after this
#: long.
_MESSAGE_SECONDS = 3


@dataclass(frozen=True)
class FollowedJob:
    """A job, and its calls that have yet to get their final response."""

    record: Record
    calls: list[Call]
    #: What the model has read about the job so far.
    delivered: Delivered
    #: Why it has an update due, if it has one.
    reason: Reason | None

    @property
    def has_news(self) -> bool:
        """Whether it has a result, a new question or findings, which cannot wait."""
        return self.reason in NEWS

    @property
    def findings(self) -> list[Finding]:
        return policy.untold(self.record, self.delivered)

    @property
    def findings_at(self) -> float:
        return policy.findings_due_at(self.record, self.delivered)

    @property
    def agent(self) -> str:
        return self.calls[-1].event.author


@dataclass(frozen=True)
class FailedTry:
    """Why a turn ended with no reply."""

    #: - "outage": the model is down.
    #: - "empty": it has said nothing.
    #: - "blocked": its reply has an error code.
    #: - "refusal": the error is permanent, or a retry could repeat a tool's work.
    #: - "spent": the budget of model calls is used up.
    #: - "superseded": another run or process has the session.
    #: - "fault": something else has failed, such as the session service.
    kind: Literal["outage", "empty", "blocked", "refusal", "spent", "superseded", "fault"]
    agent: str = ""
    code: str | None = None
    error: Exception | None = None
    #: How long the provider has asked us to wait.
    asked_seconds: float = 0
    #: How many tries in a row have failed, and when the last one did.
    count: int = 1
    at: float = 0
    #: Whether the turn still has a step to come: a retry, or a notice to the user.
    is_open: bool = False

    @property
    def may_pass(self) -> bool:
        """Whether the same turn may succeed later."""
        return self.kind in ("outage", "fault", "spent")

    @property
    def raised(self) -> Exception | None:
        """The error, if it is one that the turn's caller should get."""
        return self.error if self.kind in ("refusal", "fault") else None

    @property
    def retry_at(self) -> float:
        pause = backoff(self.count, longest=_MAX_PAUSE_SECONDS)
        return self.at + max(pause, min(self.asked_seconds, _MAX_ASKED_SECONDS))


@dataclass(frozen=True)
class Budget:
    """The model calls that a session may make until its user next speaks."""

    #: 0 or less is no limit.
    limit: int
    #: The time of each call so far, oldest first. Each counts for `window` seconds.
    calls: tuple[float, ...] = ()
    window: float = DAY
    #: Whether the user has been told that it is spent.
    is_told: bool = False

    def left(self, now: float) -> float:
        used = sum(at + self.window > now + TIMER_SLACK for at in self.calls)
        return max(self.limit - used, 0) if self.limit > 0 else math.inf

    def free_at(self, share: float = 1) -> float:
        """The time from which less than this share of the limit is in use."""
        allowed = math.ceil(self.limit * share)
        is_full = 0 < allowed <= len(self.calls)
        return self.calls[-allowed] + self.window if is_full else -math.inf


@dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """What the loop's owner wants of it."""

    budget: Budget
    has_message: bool = False
    #: Which updates get turns. "news" is results, questions and findings.
    wants: Literal["all", "news", "nothing"] = "all"
    #: With nothing to do, the loop sleeps until this time, and then stops.
    stays_until: float = math.inf
    #: Whether an owed turn is retried for as long as an outage lasts.
    retries_forever: bool = False
    #: Whether the client has been asked something, so that no turn may come before its answer.
    is_paused: bool = False
    #: Whether the loop must stop at once.
    must_stop: bool = False
    #: When a `Workflow` can be resumed, after a crash or because the job that it waits for has
    #: news.
    resumes_at: float = math.inf


@dataclass(frozen=True, kw_only=True)
class View:
    """All that a decision may depend on."""

    options: LoopOptions
    jobs: tuple[FollowedJob, ...] = ()
    #: The newest stored update that is still owed its turn.
    unread: StoredResponse | None = None
    failure: FailedTry | None = None
    #: When the user last spoke.
    spoke_at: float = 0
    #: When another job's update last became due. The loop then waits briefly, so that updates can
    #: share a turn.
    gathered_at: float = -math.inf
    #: When to try again to save the files that a result came without.
    files_at: float = math.inf
    #: Whether the store has yet to hear that a result has been read.
    needs_acknowledging: bool = False
    #: Whether a message, in any process, waits for the session's lock.
    is_wanted: bool = False
    #: If a `wait` was interrupted for a message that has not come yet: its agent, and the time.
    interrupted_wait: tuple[str, float] | None = None


@dataclass(frozen=True)
class Answer:
    """Answer the oldest message.

    If no model calls are left, an injected response is only stored.
    """

    has_budget: bool


@dataclass(frozen=True)
class Deliver:
    """Store one agent's updates, and give its model a turn if it `has_budget`."""

    jobs: tuple[FollowedJob, ...]
    has_budget: bool


@dataclass(frozen=True)
class Reply:
    """Give the model its turn on an update that is stored already."""

    update: StoredResponse


@dataclass(frozen=True)
class Retry:
    """Call the model again, to continue a turn that was cut short."""

    agent: str


@dataclass(frozen=True)
class GiveUp:
    """Tell the user that the model has not replied."""

    failure: FailedTry


@dataclass(frozen=True)
class Resume:
    """Resume a `Workflow`."""


@dataclass(frozen=True)
class SaveFiles:
    """Try again to save the files that a result came without."""


@dataclass(frozen=True)
class Acknowledge:
    """Tell the store what the model has read."""


@dataclass(frozen=True)
class Sleep:
    """Wait until this time, or until something changes."""

    until: float


@dataclass(frozen=True)
class Stop:
    """End the loop."""


Work = Answer | Deliver | Reply | Retry | Resume | GiveUp | SaveFiles | Acknowledge
Action = Work | Sleep | Stop
#: "no turn" means that the model was not called.
TurnOutcome = Literal["replied", "no turn"] | FailedTry


def next_action(view: View, now: float) -> Action:
    """The first action that applies. The checks below are in order of priority."""
    options = view.options
    failure = view.failure
    soon = now + TIMER_SLACK
    has_budget = soon >= options.budget.free_at()
    if options.must_stop:
        return Stop()
    if failure and failure.is_open:
        return _retry_or_give_up(view, failure, has_budget, soon)
    # A fault may be the session service's, and then nothing can be stored.
    resumes_at = failure.retry_at if failure and failure.kind == "fault" else -math.inf
    is_active = options.wants != "nothing" and not options.is_paused
    if options.has_message:
        return Answer(has_budget)
    graph_at = math.inf if options.wants == "nothing" else options.resumes_at
    if soon >= graph_at:
        at = max(resumes_at, options.budget.free_at())
        return Resume() if soon >= at else _sleep_or_stop(view, at, soon)
    if not is_active:
        return _sleep_or_stop(view, graph_at, soon)
    if failure and soon < resumes_at:
        stays = view.unread and failure.count < TRIES
        return Sleep(resumes_at) if stays else _sleep_or_stop(view, resumes_at, soon)

    due, next_at = _due(view, soon)
    if due:
        return Deliver(tuple(job for job in due if job.agent == due[0].agent), has_budget)
    if view.unread and not has_budget and not options.budget.is_told:
        return GiveUp(FailedTry("spent", view.unread.event.author))
    if view.unread and (not failure or (failure.may_pass and options.retries_forever)):
        reply_at = max(options.budget.free_at(), failure.retry_at if failure else -math.inf)
        if soon >= reply_at:
            return Reply(view.unread)
        next_at = min(next_at, reply_at)
    if view.interrupted_wait and has_budget and not failure:
        agent, at = view.interrupted_wait
        if soon >= at + _MESSAGE_SECONDS:
            return Retry(agent)
        return Sleep(min(next_at, at + _MESSAGE_SECONDS))
    if soon >= view.files_at:
        return SaveFiles()
    if view.needs_acknowledging:
        return Acknowledge()
    # Even a loop that is about to stop waits for news that is due in a moment.
    moment = soon + GATHER_SECONDS
    if any(job.record.final or job.has_news or job.findings_at <= moment for job in view.jobs):
        return Sleep(next_at)
    return _sleep_or_stop(view, min(next_at, view.files_at, graph_at), soon)


def next_failure(
    before: FailedTry | None, action: Action, outcome: TurnOutcome, now: float
) -> FailedTry | None:
    """The `failure` of the next view, given the last one and this action's outcome."""
    if isinstance(outcome, str):
        is_mended = before and before.kind == "fault" and not isinstance(action, Answer)
        return None if outcome == "replied" or is_mended else before
    if outcome.kind == "superseded":
        return None
    if isinstance(action, GiveUp) and outcome is action.failure:
        return replace(outcome, is_open=False)
    if isinstance(action, Answer) and outcome.kind == "fault":
        return before  # The message's sender gets the error, and updates are not delayed.
    is_new_turn = isinstance(action, Answer | Deliver) and outcome.kind != "fault"
    count = before.count + 1 if before and not is_new_turn else 1
    if (
        outcome.kind == "fault"
        and isinstance(action, Reply)
        and count >= TRIES
        and not outcome.code
    ):
        # Give up. If the notice can be stored, the session service is up and the fault is
        # permanent.
        outcome = replace(outcome, kind="refusal", agent=action.update.event.author)
    is_open = count <= TRIES if outcome.kind == "outage" else outcome.kind != "fault"
    return replace(outcome, count=count, at=now, is_open=is_open)


def _retry_or_give_up(view: View, failure: FailedTry, has_budget: bool, now: float) -> Action:
    """Retry a failed turn or give it up.

    It is given up for a waiting message, whose turn reads the update too.
    """
    again: Action | None = Retry(failure.agent) if failure.kind == "outage" else None
    if failure.kind == "empty" and view.unread:
        again = Reply(view.unread)
    is_displaced = view.options.has_message or view.is_wanted
    if not again or failure.count >= TRIES or is_displaced or not has_budget:
        return GiveUp(failure)
    return again if now >= failure.retry_at else Sleep(failure.retry_at)


def _due(view: View, now: float) -> tuple[list[FollowedJob], float]:
    """The updates to deliver now, and otherwise when time alone will make one due."""
    times = policy.check_in_times([(job.record, job.delivered) for job in view.jobs], view.spoke_at)
    # Progress may use half of the budget, so that results have the rest.
    progress_at = view.options.budget.free_at(1 / 2) if view.options.wants == "all" else math.inf
    due = []
    next_at = math.inf
    for job, check_in_at in zip(view.jobs, times, strict=True):
        if job.has_news:
            at = -math.inf
        elif job.record.final:
            at = policy.complete_at(job.record)
        else:
            at = max(progress_at, -math.inf if job.reason else check_in_at)
        if now >= at:
            due.append(job if job.reason else replace(job, reason="check_in"))
        else:
            next_at = min(next_at, at, math.inf if job.record.final else job.findings_at)
    if 0 < len(due) < len(view.jobs) and now < (at := view.gathered_at + GATHER_SECONDS):
        return [], at
    return due, next_at


def _sleep_or_stop(view: View, until: float, now: float) -> Sleep | Stop:
    stays_until = view.options.stays_until
    return Sleep(min(until, stays_until)) if now < stays_until else Stop()
