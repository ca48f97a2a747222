"""Logs, spans and metrics for jobs. OpenTelemetry costs nothing unless the app sets up an SDK.

Spans and metrics hold names, ids and times, and never an argument, a result or an error's text.
"""

import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from itertools import takewhile
from typing import Any, NamedTuple

from opentelemetry import context, metrics, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .._core import clock
from .._core.journal import RunOutcome
from .._core.record import Record
from .._core.text import printable

logger = logging.getLogger("adk_longrun")


class Announcement(NamedTuple):
    """A committed change to a job."""

    #: None for a new job.
    before: Record | None
    after: Record
    traceback: str | None = None

    def events(self) -> list[str]:
        """The events that the change added to the job's history."""
        last = self.before.history[-1] if self.before and self.before.history else None
        new = takewhile(lambda entry: entry is not last, reversed(self.after.history))
        return [event for _, event in new][::-1]


def announce(announced: Announcement) -> None:
    """Log and measure a change.

    It is called after the commit, in the process that made the change.
    """
    for subscriber in subscribers:
        try:
            subscriber(announced)
        except Exception:
            logger.exception("%s failed on a change to a record.", subscriber)


def _log(announced: Announcement) -> None:
    record = announced.after
    for event in announced.events():
        level = logging.INFO
        text = event
        if event == "failed":
            level = logging.ERROR
            text = f"failed: {record.outcome.error}\n{announced.traceback or ''}"
        elif event == "orphaned" or event.startswith(("undo failed", "clean-up failed")):
            level = logging.WARNING
        if logger.isEnabledFor(level):
            facts = {
                "job_id": record.id,
                "job_function": record.function,
                "job_state": record.state,
                "job_event": event,
                "job_attempts": record.run.attempts,
                "job_error": record.outcome.error,
                **{f"job_{key}": value for key, value in record.scope._asdict().items()},
            }
            text = printable(text.rstrip())
            logger.log(level, "%s %s %s", record.id, record.function, text, extra=facts)


subscribers: list[Callable[[Announcement], None]] = [_log]


Trace = dict[str, str]

_tracer = trace.get_tracer("adk_longrun")
_meter = metrics.get_meter("adk_longrun")
_carrier = TraceContextTextMapPropagator()

#: Counts the open jobs by tool and state. The engine sets it while it serves agents or runs jobs.
count_open: Callable[[], dict[tuple[str, str], int]] | None = None
_series: set[tuple[str, str]] = set()


def current_trace(of: context.Context | None = None) -> Trace | None:
    carried: Trace = {}
    _carrier.inject(carried, of)
    return carried or None


def join(carried: Trace | None) -> None:
    """Make this trace the parent of the spans that the current context starts."""
    if carried:
        context.attach(_carrier.extract(carried, context.Context()))


def span(name: str) -> AbstractContextManager[trace.Span]:
    return _tracer.start_as_current_span(
        name, record_exception=False, set_status_on_exception=False
    )


class RunSpan:
    """One run of a body, in the trace of the call that started the job."""

    def __init__(self, record: Record) -> None:
        self._span = _tracer.start_span(
            f"{'undo' if record.final else 'job'} {record.name}",
            _carrier.extract(record.trace or {}, context.Context()),
            attributes={**_attributes(record), "longrun.job.attempt": record.run.attempts},
        )
        self.trace = current_trace(trace.set_span_in_context(self._span))
        self.outcome: RunOutcome | None = None

    def __enter__(self) -> "RunSpan":
        return self

    def __exit__(self, *_: object) -> None:
        kind = self.outcome.kind if self.outcome else "stopped"
        self._span.set_attribute("longrun.job.outcome", kind)
        if kind == "failed":
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


def note_update(record: Record) -> None:
    """Link the current span, that of an update's turn, to the trace of its job."""
    if record.trace:
        job = trace.get_current_span(_carrier.extract(record.trace, context.Context()))
        trace.get_current_span().add_link(job.get_span_context(), _attributes(record))


def _attributes(record: Record) -> dict[str, Any]:
    return {"longrun.job.id": record.id, "longrun.job.name": record.name}


def _observe_open(_: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
    """Count the open jobs.

    An emptied series is reported as 0, or a backend would keep its last value.
    """
    if count_open:
        counts = count_open()
        _series.update(counts)
        for name, state in list(_series):
            attributes = {"longrun.job.name": name, "longrun.job.state": state}
            yield metrics.Observation(counts.get((name, state), 0), attributes)


_meter.create_observable_gauge(
    "longrun.jobs.open", [_observe_open], "{job}", "The store's open jobs, by state"
)
_ended = _meter.create_counter("longrun.jobs.ended", "{job}", "Jobs that ended, by state")
_BUCKETS = [0.01, 0.05, 0.25, 1, 5, 15, 60, 300, 1800, 7200, 86400]
_wait, _run, _lag = (
    _meter.create_histogram(name, "s", about, explicit_bucket_boundaries_advisory=_BUCKETS)
    for name, about in (
        ("longrun.job.queue_time", "From being queued to being claimed"),
        ("longrun.job.run_time", "From a job's first start to its end"),
        ("longrun.job.delivery_lag", "From a job's end until the model has read its result"),
    )
)


def _measure(announced: Announcement) -> None:
    before = announced.before
    after = announced.after
    name = {"longrun.job.name": after.name}
    now = clock.now()
    is_a_check = after.wait and after.wait.kind == "poll"  # These would swamp the real waits.
    if (before is None or before.state == "queued") and after.state == "running" and not is_a_check:
        _wait.record(max(0, now - (after.run.queued_at or after.created_at)), name)
    if before is None:
        return
    if after.final and not before.final:
        outcome = name | {"longrun.job.state": after.state}
        _ended.add(1, outcome)
        if after.run.started_at:
            _run.record(max(0, now - after.run.started_at), outcome)
    if (
        after.delivery.delivered
        and not before.delivery.delivered
        and after.ended_at
        and not after.delivery.abandoned
    ):
        _lag.record(max(0, now - after.ended_at), name)


subscribers.append(_measure)
