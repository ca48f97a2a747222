"""The one hook on every change to a record. Logs and metrics subscribe to it."""

import logging
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

from .._model.record import Record
from .._model.text import printable

logger = logging.getLogger("adk_longrun")


class Announcement(NamedTuple):
    #: None for a new job.
    before: Record | None
    after: Record
    traceback: str | None = None

    def events(self) -> list[str]:
        """What it adds to the job's history."""
        last = self.before.history[-1] if self.before and self.before.history else None
        new = takewhile(lambda entry: entry is not last, reversed(self.after.history))
        return [event for _, event in new][::-1]


def announce(announced: Announcement) -> None:
    """Called after the commit, in the process that made the change."""
    for subscriber in subscribers:
        try:
            subscriber(announced)
        except Exception:
            logger.exception("%s failed on a change to a record.", subscriber)


def _log(announced: Announcement) -> None:
    record = announced.after
    for event in announced.events():
        level, text = logging.INFO, event
        if event == "failed":
            level, text = (
                logging.ERROR,
                f"failed: {record.outcome.error}\n{announced.traceback or ''}",
            )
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
