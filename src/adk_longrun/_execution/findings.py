"""`Job.emit`: numbers a body's findings, and leaves out those that a rerun repeats."""

import json
import threading
from collections import deque
from typing import Any

from .._core import clock
from .._core.errors import JobError
from .._core.ids import digest
from .._core.policy import MAX_UNREAD, MAX_UNREAD_CHARS
from .._core.record import Finding
from .._core.redaction import Redactor
from .._core.text import MAX_SHOWN_CHARS, bounded
from .._core.values import as_json
from .channel import RunInput

MAX_PER_ROUND = 10_000
_HALF = 16


class Findings:
    """The findings of one run. Safe from any thread."""

    def __init__(self, secrets: Redactor, run_input: RunInput | None = None) -> None:
        self.job_id = run_input.job_id if run_input else ""
        self._secrets = secrets
        self._lock = threading.Lock()
        keys = run_input.finding_keys if run_input else []
        #: A finding's key is two hashes: of its data with its place in the body, and of its data
        #: with how often that has been emitted.
        self._placed = {key[:_HALF] for key in keys}
        self._counted = {key[_HALF:] for key in keys}
        self._unread = deque(run_input.snapshot.findings if run_input else ())
        self._count = self._stored = run_input.control.emitted if run_input else 0

    @property
    def unread_since(self) -> float | None:
        with self._lock:
            return self._unread[0].at if self._unread else None

    def shown(self, data: Any) -> Any:
        """The finding as the model will read it. Raises `JobError` if it is too large."""
        shown, is_cut = bounded(self._secrets.hide(as_json(data, "finding")))
        if is_cut:
            raise JobError(
                f"A finding can have {MAX_SHOWN_CHARS:,} characters of JSON, nested 20 deep. "
                "Emit a summary, and attach the rest as a file."
            )
        return shown

    def add(self, shown: Any, place: Any, repeat: Any, *, is_replaying: bool) -> bool:
        """Add a finding unless an earlier run has stored it. Returns whether it is new.

        Tasks that run side by side may emit at other places on a replay. So while replaying, a
        finding also counts as stored if the same data has been emitted as many times before.
        """
        placed, counted = (digest([each, shown])[:_HALF] for each in (place, repeat))
        size = len(json.dumps(shown, ensure_ascii=False))
        with self._lock:
            if placed in self._placed or (is_replaying and counted in self._counted):
                return False
            self._check_room(size)
            self._placed.add(placed)
            self._counted.add(counted)
            self._count += 1
            facts: dict[str, Any] = {"data": shown, "size": size, "key": placed + counted}
            self._unread.append(Finding(number=self._count, at=clock.now(), **facts))
        return True

    def _check_room(self, size: int) -> None:
        if len(self._placed) >= MAX_PER_ROUND:
            raise JobError(
                f"The job has emitted {MAX_PER_ROUND:,} findings, which is the limit. "
                "An endless job calls job.start_over(), which begins the count anew."
            )
        chars = size + sum(each.size for each in self._unread)
        if len(self._unread) >= MAX_UNREAD or chars > MAX_UNREAD_CHARS:
            raise JobError(
                f"{len(self._unread):,} findings are waiting for the model to read them. The limit "
                f"is {MAX_UNREAD:,}, or {MAX_UNREAD_CHARS:,} characters. Sum them up in fewer."
            )

    def note(self, stored: int, read: int) -> None:
        """Note how many findings have been stored, and how many the model has read."""
        with self._lock:
            self._stored = max(self._stored, stored)
            while self._unread and self._unread[0].number <= read:
                self._unread.popleft()

    def unstored(self) -> tuple[Finding, ...]:
        with self._lock:
            return tuple(each for each in self._unread if each.number > self._stored)
