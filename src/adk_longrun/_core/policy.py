"""When a job earns the model a turn: its news, its check-ins and its usual time. All is pure."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .limits import require_positive
from .record import Finding, Record
from .retrying import backoff

Reason = Literal["final", "question", "finding", "milestone", "check_in", "unknown"]

# A timer can fire a hair before the clock reaches the time it was set for.
TIMER_SLACK = 1e-3
_LATE_SECONDS = 10
_STOP_SECONDS = 2
#: How long an update waits for others, to share a turn with them.
GATHER_SECONDS = 0.15
# Each turn on a job's findings in the last ten minutes doubles the pause before the next.
_FLOOD_SECONDS = 600
_LONGEST_PAUSE = 30
MAX_UNREAD = 1000
MAX_UNREAD_CHARS = 100_000
#: For a job that goes by its usual time: the least silence before a check-in.
_SOONEST_SECONDS = 10
#: The silence before its first one, if it has no history.
_UNKNOWN_SECONDS = 60
_GAP_GROWTH = 4
#: Fewer reports than this do not show a pace.
_REPORTS_OF_A_PACE = 3
_WAITS = {"sleep": "sleeping", "receive": "waiting_for_signal", "retry": "retrying"}


@dataclass(frozen=True)
class CheckIns:
    """When a quiet job earns the model a turn.

    The first check-in comes after `every` quiet seconds. Each one multiplies the interval by
    `backoff`, up to `longest` seconds. `CheckIns(every=5, backoff=1)` is a fixed beat.

    With these default values, a session's jobs share their check-ins, a job gets none while it is
    in a `job.sleep`, and one that waits for a person gets few.
    """

    every: float = 5
    backoff: float = 2
    longest: float = 3600

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_positive(f"CheckIns.{name}", value)
        if self.backoff < 1:
            raise ValueError(f"CheckIns.backoff must be 1 or more, not {self.backoff!r}.")


@dataclass(frozen=True)
class DefaultCheckIns(CheckIns):
    """Stands for no `check_ins` at all. With no `expected_seconds`, the usual time then decides."""


_SHARED = CheckIns()
_FOR_A_PERSON = CheckIns(every=60, backoff=6, longest=86400)


@dataclass
class Delivered:
    """What the model has heard of one job."""

    milestone: float = 0
    #: The time of each check-in.
    check_ins: list[float] = field(default_factory=list)
    at: float = 0
    #: The id of the last question.
    question: str | None = None
    #: The number of the last finding, and the time of each update that had some.
    finding: int = 0
    findings_at: tuple[float, ...] = ()

    @property
    def checked_in_at(self) -> float:
        return self.check_ins[-1] if self.check_ins else 0


def news(record: Record, delivered: Delivered, now: float) -> Reason | None:
    """Why the model should get a turn about this job now, or None. Check-ins are decided apart."""
    if record.damaged:
        return "unknown"
    if record.final:
        return "final" if now + TIMER_SLACK >= complete_at(record) else None
    # A person's task gives its question in the first response.
    if (
        record.question
        and not record.options.for_person
        and record.question.id != delivered.question
    ):
        return "question"
    if now + TIMER_SLACK >= findings_due_at(record, delivered):
        return "finding"
    return "milestone" if record.progress.milestone > delivered.milestone else None


def untold(record: Record, delivered: Delivered) -> list[Finding]:
    """The findings that the model has not been given."""
    return [each for each in record.delivery.findings if each.number > delivered.finding]


def findings_due_at(record: Record, delivered: Delivered) -> float:
    """When the waiting findings get a turn. The more turns they have had, the longer they wait."""
    waiting = untold(record, delivered)
    if not waiting:
        return math.inf
    if len(waiting) > MAX_UNREAD / 2 or sum(each.size for each in waiting) > MAX_UNREAD_CHARS / 2:
        return -math.inf  # A pause of our own must not make the job fail.
    last = max(delivered.findings_at, default=-math.inf)
    turns = sum(at > last - _FLOOD_SECONDS for at in delivered.findings_at)
    pause = backoff(turns, longest=_LONGEST_PAUSE)
    return max(waiting[0].at + GATHER_SECONDS, last + pause)


def complete_at(record: Record) -> float:
    """When a job's end can be told. A stopped job gets a moment to attach files and undo steps."""
    return 0 if record.over else (record.ended_at or 0) + _STOP_SECONDS


def check_in_times(jobs: Sequence[tuple[Record, Delivered]], spoke_at: float) -> list[float]:
    """When each of a session's jobs next gets a check-in. `spoke_at` is the user's last message."""
    times = [_own_time(record, delivered, spoke_at) for record, delivered in jobs]
    for plan in (_SHARED, _FOR_A_PERSON):
        sharing = [n for n, job in enumerate(jobs) if _shared_plan(*job) is plan]
        last = max((jobs[n][1].checked_in_at for n in sharing), default=0)
        turn_at = max(min((times[n] for n in sharing), default=math.inf), last + plan.every)
        for n in sharing:
            quiet_at = max(_quiet_since(*jobs[n]) + plan.every, _overdue_at(jobs[n][0]))
            times[n] = turn_at if quiet_at <= turn_at + TIMER_SLACK else times[n]
    return times


def _own_time(record: Record, delivered: Delivered, spoke_at: float) -> float:
    """When one job's next check-in is due, before it is aligned with those of other jobs."""
    if record.final or record.options.check_ins is None:
        return math.inf
    asked_at = _asked_time(record, delivered)
    if record.options.uses_usual_time and not record.question:
        at, interval = _by_usual_time(record, delivered)
        at = asked_at or at
    else:
        plan = _default_plan(record) or CheckIns(**record.options.check_ins)
        interval = _interval(plan, len(delivered.check_ins))
        at = max(asked_at or _quiet_since(record, delivered) + interval, _overdue_at(record))
    # A message that comes when a check-in is due has given the model its turn.
    return at if at > spoke_at else spoke_at + interval


def _by_usual_time(record: Record, delivered: Delivered) -> tuple[float, float]:
    """The time of the next check-in, and the gap before it.

    A healthy job gets its first soon after its usual time, or with no history after a minute of
    silence. One in trouble gets it after ten seconds, and each gap is four times the last.
    """
    # Check-ins during a wait for a slot or a person must not put off the news that the work hangs.
    began_at = _work_began_at(record)
    so_far = sum(began_at is None or at > began_at for at in delivered.check_ins)

    def gap_after(first: float) -> float:
        return _interval(CheckIns(first, _GAP_GROWTH), so_far, at_most=_SHARED.longest)

    usual = record.options.usual_seconds
    if usual is None or began_at is None:
        gap = gap_after(_UNKNOWN_SECONDS)
    else:
        gap = gap_after(max(usual, _SOONEST_SECONDS)) if so_far else _SOONEST_SECONDS
    if_healthy = max(_quiet_since(record, delivered) + gap, _overdue_at(record))
    short_gap = gap_after(_SOONEST_SECONDS)
    if_troubled = max(_trouble_at(record), delivered.at + short_gap)
    return min((if_healthy, gap), (if_troubled, short_gap))


def _trouble_at(record: Record) -> float:
    """When the job will have looked unwell for long enough to tell, if nothing changes."""
    activity = record.activity
    run = record.run
    if record.state == "orphaned":
        return record.changed_state_at + _SOONEST_SECONDS
    if record.state == "queued":
        is_limited = record.options.limits.names and not record.is_past_limits
        return math.inf if is_limited else (run.queued_at or 0) + _SOONEST_SECONDS
    if record.wait:
        has_failed_twice = activity.failing_since and activity.failed_checks > 1
        return (activity.failing_since or 0) + _SOONEST_SECONDS if has_failed_twice else math.inf
    done, total, *_ = record.progress
    if activity.reports < _REPORTS_OF_A_PACE or (total and done >= total):
        return math.inf
    return record.news_at + max(_stall_seconds(record), _SOONEST_SECONDS)


def _stall_seconds(record: Record) -> float:
    """Three times the average gap between its reports."""
    if record.activity.is_uneven or not (record.activity.reports and record.run.started_at):
        return math.inf
    return 3 * (record.news_at - record.run.started_at) / record.activity.reports


def _default_plan(record: Record) -> CheckIns | None:
    if record.final or record.options.check_ins != vars(_SHARED):
        return None
    return _FOR_A_PERSON if record.question else _SHARED


def _shared_plan(record: Record, delivered: Delivered) -> CheckIns | None:
    return None if _asked_time(record, delivered) else _default_plan(record)


def _asked_time(record: Record, delivered: Delivered) -> float | None:
    """The time that the model gave to `keep_waiting`, until that check-in has come."""
    at = record.delivery.next_check_in_at
    return at if at and at > delivered.checked_in_at + TIMER_SLACK else None


def _quiet_since(record: Record, delivered: Delivered) -> float:
    return max(record.news_at, delivered.at, record.asleep_until if _default_plan(record) else 0)


def _overdue_at(record: Record) -> float:
    """When the job will have taken longer than expected. No check-in comes before that."""
    options = record.options
    run = record.run
    if options.expected_seconds:
        return (run.started_at or record.created_at) + _with_grace(options.expected_seconds)
    if not options.uses_usual_time or record.question:
        return 0
    soonest = record.created_at + _SOONEST_SECONDS
    began_at = _work_began_at(record)
    if options.usual_seconds is None or began_at is None:
        return soonest
    return max(soonest, began_at + _with_grace(options.usual_seconds))


def _work_began_at(record: Record) -> float | None:
    """When a working job would have begun, had it worked without a break. None for any other."""
    run = record.run
    return None if run.working_since is None else run.working_since - run.worked_seconds


def _with_grace(seconds: float) -> float:
    return seconds + min(max(1.0, seconds / 10), 30.0)


def _interval(plan: CheckIns, so_far: int, at_most: float | None = None) -> float:
    longest = at_most or max(plan.longest, plan.every)
    try:
        return min(plan.every * float(plan.backoff) ** so_far, longest)
    except OverflowError:
        return longest


def evidence(record: Record, delivered: Delivered, now: float) -> dict[str, Any]:
    """The part of a check-in that comes from the record."""
    facts = {
        "number": len(delivered.check_ins) + 1,
        "state": _diagnosis(record, now),
        "quiet_seconds": round(now - record.news_at, 1),
        "eta_seconds": record.eta(now),
        "last_error": record.activity.poll_error,
    }
    if not delivered.check_ins:  # These never change.
        facts["expected_seconds"] = record.options.expected_seconds
        facts["usual_seconds"] = record.options.usual_seconds
        facts["hint"] = record.options.hint
    return {key: value for key, value in facts.items() if value is not None}


def _diagnosis(record: Record, now: float) -> str:
    """One word for why the job is quiet, which the model reads as the check-in's `state`."""
    activity = record.activity
    wait = record.wait
    if record.state == "orphaned" or record.question:
        return "worker_gone" if record.state == "orphaned" else "waiting_for_person"
    # A polling job is queued for a moment before each check.
    just_woken = wait and now - (record.run.queued_at or 0) < _LATE_SECONDS
    if record.state == "queued" and not just_woken:
        return "queued"
    if wait and wait.kind == "poll":
        silence = now - (activity.answered_at or record.news_at)
        is_silent = activity.poll_error or silence > (wait.every or 0) + _LATE_SECONDS
        return "service_not_answering" if is_silent else "waiting_for_service"
    if wait and wait.kind != "ask":
        return _WAITS[wait.kind]
    return "stalled" if now - record.news_at > _stall_seconds(record) else "slow"


#: How many of the newest successful runs count.
RECENT_RUNS = 40
_FEWEST_RUNS = 3
_MARGIN = 1.2
_MINUTE = 60
_HOUR = 3600
_DAY = 86400
_STEPS = (1, 2, 3, 5, 7, 10, 15, 20, 30, 45)
_ROUND_TIMES = (
    *_STEPS,
    *(_MINUTE * each for each in (1, 1.5, *_STEPS[1:])),
    *(_HOUR * each for each in (1, 1.5, 2, 3, 5, 8, 12, 18)),
    *(_DAY * each for each in (1, 1.5, *_STEPS[1:], 90, 180, 365)),
)


def usual_seconds(lengths: Sequence[float]) -> int | None:
    """The 90th percentile with a margin, rounded up so that it shows no single job's length."""
    if len(lengths) < _FEWEST_RUNS:
        return None
    high = statistics.quantiles(lengths, n=10, method="inclusive")[-1] * _MARGIN
    return next((int(each) for each in _ROUND_TIMES if each >= high), None)
