"""The handle that a job's body holds."""

import asyncio
import math
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from .._model.record import Progress

_NEXT_REPORT = -math.inf


class Job:
    """A running job, as its body sees it. Annotate a parameter with `Job` to receive one."""

    def __init__(
        self,
        id: str,
        milestones: Sequence[float] = (),
        on_news: Callable[[bool], None] = lambda urgent: None,
    ) -> None:
        self.id = id
        self._ahead = sorted(milestones)
        self._on_news = on_news
        self._lock = threading.Lock()
        self._latest: tuple[float, float, str | None] = (0, 0, None)
        self._milestone: float = 0
        # `report` does real work only once `done / total` reaches this.
        self._threshold = _NEXT_REPORT
        self._stopped = False
        self._files: list[str] = []
        self._nudges: list[str] = []
        self._nudges_read = 0

    def report(self, done: float, total: float, message: str | None = None) -> None:
        """Say how far the work has come. Cheap enough to call for every row.

        Raises `asyncio.CancelledError` once the job has been cancelled or is past its deadline.
        """
        try:
            if 0 <= done < total * self._threshold:
                self._latest = (done, total, message)
                return
        except TypeError:
            pass
        self._report_now(done, total, message)

    def attach(self, path: str | os.PathLike[str]) -> None:
        """Hand a file to the user with the job's result or failure, as an ADK artifact."""
        file = Path(path).absolute()
        if not file.is_file():
            raise FileNotFoundError(f"Cannot attach {file}: there is no such file.")
        if str(file) not in self._files:
            self._files.append(str(file))

    def nudges(self) -> list[str]:
        """The messages that the agent has sent with `nudge_job` since the last call."""
        with self._lock:
            unread = self._nudges[self._nudges_read :]
            self._nudges_read += len(unread)
        return unread

    def _report_now(self, done: float, total: float, message: str | None) -> None:
        try:
            valid = 0 <= done < math.inf and 0 <= total < math.inf
        except TypeError:
            valid = False
        if not valid:
            raise ValueError(f"report() needs two numbers of 0 or more, not {done!r}, {total!r}.")
        with self._lock:
            if self._stopped:
                raise asyncio.CancelledError
            self._latest = (done, total, message)
            awaited, before = self._threshold == _NEXT_REPORT, self._milestone
            while self._ahead and done < total and done * 100 >= float(total) * self._ahead[0]:
                self._milestone = self._ahead.pop(0)
            ahead = self._ahead and done < total
            self._threshold = self._ahead[0] / 100 - 1e-9 if ahead else 1.0
        if awaited or self._milestone > before:
            self._on_news(self._milestone > before)

    def _take_progress(self) -> Progress:
        """The newest report. The one after it calls `on_news` again."""
        with self._lock:
            self._threshold = _NEXT_REPORT
            done, total, message = self._latest
        if not math.isfinite(total):
            done = total = 0
        text = None if message is None else str(message)[:2000]
        return Progress(float(min(done, total)), float(total), text, self._milestone)

    def _stop(self) -> None:
        with self._lock:
            self._stopped, self._threshold = True, _NEXT_REPORT
