"""`Job.emit`: numbers a body's findings, and leaves out those that a rerun repeats."""

import json
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

from ..._model import clock
from ..._model.errors import JobError
from ..._model.ids import digest
from ..._model.record import Finding
from ..._model.text import MAX_SHOWN_CHARS, bounded
from ..._model.values import as_json
from .secrets import Secrets

MAX_UNREAD, MAX_UNREAD_CHARS = 1000, 100_000
MAX_PER_ROUND = 10_000


class Findings:
    """Safe from any thread. `keys` are those of this round's findings so far."""

    def __init__(
        self,
        secrets: Secrets,
        unread: Iterable[Finding] = (),
        count: int = 0,
        keys: Iterable[str] = (),
    ) -> None:
        self._secrets, self._keys, self._lock = secrets, set(keys), threading.Lock()
        self._unread = deque((each, _size(each.data)) for each in unread)
        self._count = self._stored = count

    @property
    def unread_since(self) -> float | None:
        with self._lock:
            return self._unread[0][0].at if self._unread else None

    def add(self, data: Any, place: Any) -> bool:
        """Says whether it is new."""
        shown, is_cut = bounded(self._secrets.hide(as_json(data, "finding")))
        if is_cut:
            raise JobError(
                f"A finding can have {MAX_SHOWN_CHARS:,} characters of JSON, nested 20 deep. "
                "Emit a summary, and attach the rest as a file."
            )
        key, size = digest([place, shown]), _size(shown)
        with self._lock:
            if key in self._keys:
                return False
            self._check_room(size)
            self._keys.add(key)
            self._count += 1
            finding = Finding(number=self._count, at=clock.now(), data=shown, key=key)
            self._unread.append((finding, size))
        return True

    def _check_room(self, size: int) -> None:
        if len(self._keys) >= MAX_PER_ROUND:
            raise JobError(
                f"The job has emitted {MAX_PER_ROUND:,} findings, which is the limit. "
                "An endless job calls job.start_over(), which begins the count anew."
            )
        chars = size + sum(each for _, each in self._unread)
        if len(self._unread) >= MAX_UNREAD or chars > MAX_UNREAD_CHARS:
            raise JobError(
                f"{len(self._unread):,} findings are waiting for the model to read them. The limit "
                f"is {MAX_UNREAD:,}, or {MAX_UNREAD_CHARS:,} characters. Sum them up in fewer."
            )

    def note(self, stored: int, read: int) -> None:
        """So many have reached the store, and the model."""
        with self._lock:
            self._stored = max(self._stored, stored)
            while self._unread and self._unread[0][0].number <= read:
                self._unread.popleft()

    def unstored(self) -> tuple[Finding, ...]:
        with self._lock:
            return tuple(each for each, _ in self._unread if each.number > self._stored)


def _size(data: Any) -> int:
    return len(json.dumps(data, ensure_ascii=False))
