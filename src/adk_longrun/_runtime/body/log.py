"""The tail of a job's log.

A line's position is the number of steps and waits before it, and of lines since the last of those.
A replay comes by the same positions again, and those lines are left out.
"""

from collections import deque

from ..._model import clock
from ..._model.record import Activity
from ..._model.redaction import Redactor, scrub
from ..._model.text import printable

MAX_LINES = 200
MAX_CHARS = 8000
_MAX_LINE_CHARS = 1000


class Log:
    def __init__(self, stored_position: tuple[int, int], secrets: Redactor) -> None:
        self._position, self._logged_to, self._secrets = (0, 0), stored_position, secrets
        self._new: deque[str] = deque(maxlen=MAX_LINES)
        self._count = 0

    def add(self, text: str, *, is_placed: bool = True) -> bool:
        """Says whether these are the first new lines since `onto`. A branch's have no position."""
        had_none = not self._count
        if len(text) > _MAX_LINE_CHARS or "\n" in text:  # It may be cut before `onto` masks it.
            text = scrub(self._secrets.hide(text))
        for line in text.splitlines() or [""]:
            self._position = (self._position[0], self._position[1] + is_placed)
            if self._position > self._logged_to or not is_placed:
                self._new.append(line[:_MAX_LINE_CHARS])
                self._logged_to, self._count = max(self._position, self._logged_to), self._count + 1
        return had_none and bool(self._count)

    def next_operation(self) -> None:
        self._position = (self._position[0] + 1, 0)

    def catch_up(self) -> None:
        self._position = max(self._position, self._logged_to)

    def onto(self, activity: Activity) -> Activity:
        """The activity with the new lines added, masked and cut to the limits."""
        if not self._count:
            return activity
        masked = printable(scrub(self._secrets.hide("\n".join(self._new)))).split("\n")
        lines = deque([*activity.log, *(line[:_MAX_LINE_CHARS] for line in masked)], MAX_LINES)
        chars = sum(len(line) + 1 for line in lines)
        while chars > MAX_CHARS:
            chars -= len(lines.popleft()) + 1
        cut = activity.log_lines_cut + len(activity.log) + self._count - len(lines)
        self._new.clear()
        self._count = 0
        return activity.but(
            log=tuple(lines),
            log_position=self._logged_to,
            log_lines_cut=cut,
            reported_at=clock.now(),
        )
