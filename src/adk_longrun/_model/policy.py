"""Given a record and the time: is a model turn due, and why? Everything here is pure."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from .record import Record

Reason = Literal["final", "milestone", "check_in"]

# A timer can fire a hair before the clock reaches the time it was set for.
_TIMER_SLACK = 1e-3


def require_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a finite number above zero, not {value!r}.")


@dataclass(frozen=True)
class CheckIns:
    """When a quiet job earns the model a turn.

    The first check-in comes after `every` quiet seconds. Each one multiplies the interval by
    `backoff`, up to `longest` seconds. `CheckIns(every=5, backoff=1)` is a fixed beat.
    """

    every: float = 5
    backoff: float = 2
    longest: float = 3600

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_positive(f"CheckIns.{name}", value)
        if self.backoff < 1:
            raise ValueError(f"CheckIns.backoff must be 1 or more, not {self.backoff!r}.")


@dataclass
class Told:
    """What the model has heard of one job."""

    milestone: float = 0
    check_ins: int = 0
    checked_in_at: float = 0
    at: float = 0


def due(record: Record, told: Told, now: float) -> Reason | None:
    if record.final:
        return "final"
    if record.progress.milestone > told.milestone:
        return "milestone"
    return "check_in" if now + _TIMER_SLACK >= next_check_in(record, told) else None


def next_check_in(record: Record, told: Told) -> float:
    if record.check_ins is None:
        return math.inf
    if record.next_check_in_at and record.next_check_in_at > told.checked_in_at + _TIMER_SLACK:
        at = record.next_check_in_at
    else:
        at = max(record.news_at, told.at) + _interval(CheckIns(**record.check_ins), told.check_ins)
    if expected := record.expected_seconds:
        grace = min(max(1.0, expected / 10), 30.0)
        at = max(at, (record.started_at or record.created_at) + expected + grace)
    return at


def _interval(plan: CheckIns, so_far: int) -> float:
    try:
        return min(plan.every * float(plan.backoff) ** so_far, max(plan.longest, plan.every))
    except OverflowError:
        return max(plan.longest, plan.every)


def evidence(record: Record, told: Told, now: float) -> dict[str, Any]:
    """The part of a check-in that comes from the record."""
    done, total, *_ = record.progress
    eta = None
    if record.started_at and 0 < done < total:
        eta = round((now - record.started_at) * (total - done) / done, 1)
    return {
        "number": told.check_ins + 1,
        "state": _diagnosis(record, now),
        "quiet_seconds": round(now - record.news_at, 1),
        "expected_seconds": record.expected_seconds,
        "eta_seconds": eta,
        "hint": record.hint,
    }


def _diagnosis(record: Record, now: float) -> str:
    if record.state != "running":
        others = {"orphaned": "worker_gone", "pending": "waiting_for_person"}
        return others.get(record.state, "queued")
    if record.reports and record.started_at:
        usual_gap = (record.news_at - record.started_at) / record.reports
        if now - record.news_at > 3 * usual_gap:
            return "stalled"
    return "slow"
