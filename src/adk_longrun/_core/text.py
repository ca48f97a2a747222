"""Makes a job's text safe to show: no secrets, nothing unencodable, and a bounded size."""

import functools
import json
import re
from collections.abc import Callable
from itertools import islice
from typing import Any

from .redaction import MASK, SECRET_FIELD, Redactor, encodable, scrub

MAX_SHOWN_CHARS = 16_000
LINE_CHARS = 1000
#: Pydantic cannot read a stored event that is nested 200 deep.
_MAX_DEPTH = 100
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def one_line(text: str, limit: int = LINE_CHARS, *, wide: bool = True) -> str:
    """Mask the text and cut it to one line.

    It is masked before and after the lines are joined, since a secret may hold a line break, and a
    line break may split a pattern.
    """
    line = " ".join(scrub(text, wide=False).split())
    return printable(_cut(scrub(line, wide=wide), limit))


def printable(text: str) -> str:
    """Replace the control characters that a terminal would act on, but for tab and newline."""
    return _CONTROL.sub("\ufffd", text)


def bounded(
    value: Any, limit: int = MAX_SHOWN_CHARS, *, wide: bool = False, depth: int = _MAX_DEPTH
) -> tuple[Any, bool]:
    """Mask JSON and shrink it to `limit` characters. Also says whether anything was cut.

    Long strings and lists lose their middles, so their ends and the small fields beside them
    survive. Each text that is kept is masked whole, and only once.
    """
    if not isinstance(value, str | list | dict):
        return value, False
    mask = functools.cache(functools.partial(Redactor().scrub, wide=wide))
    room = limit

    def within(room: int) -> tuple[Any, bool] | None:
        # Masking can shorten the text, so a pass gives up only when it is far over the limit.
        attempt = _Shrinking(room, mask, wide, budget=2 * limit if depth else float("inf"))
        try:
            shown = attempt.shrink(value, depth)
        except OverflowError:
            return None
        fits = not depth or len(json.dumps(shown, ensure_ascii=False)) <= limit
        return (shown, attempt.was_cut) if fits else None

    while not (best := within(room)):
        room, depth = (room // 2, depth) if room > 8 else (room, depth // 2)
    step = room // 2 if best[1] and depth else 0
    while step:  # Twice the room was too much. Find how much more does fit.
        better = within(room + step)
        if better:
            best = better
            room = room + step
        step //= 2
    return best


class _Shrinking:
    """One pass that keeps `room` items of each collection, and `room * 8` characters of a text."""

    def __init__(self, room: int, mask: Callable[[str], str], wide: bool, budget: float) -> None:
        self._room = room
        self._mask = mask
        self._wide = wide
        self._budget = budget
        self.was_cut = False

    def shrink(self, item: Any, depth: int) -> Any:
        if isinstance(item, str):
            self._measure(item)
            return self._ends_of(item)
        self._spend(3)
        if not isinstance(item, list | dict):
            return item
        kept = min(len(item), self._room) if depth else 0
        self.was_cut |= kept < len(item)
        rest = f"[{len(item) - kept} more cut]"
        if isinstance(item, list):
            last = kept // 4 if kept < len(item) else 0
            head = [self.shrink(each, depth - 1) for each in item[: kept - last]]
            tail = [self.shrink(each, depth - 1) for each in item[len(item) - last :]]
            return head if kept == len(item) else [*head, rest, *tail]
        pairs = dict(self._pair(key, item[key], depth - 1) for key in islice(item, kept))
        return pairs if kept == len(item) else {**pairs, "...": rest}

    def _ends_of(self, text: str) -> str:
        room = self._room * 8
        text = self._mask(text)
        if len(text) <= room:
            return text
        head = text[: room - room // 4]
        tail = text[-(room // 4) :]
        return f"{head}[{len(text) - len(head) - len(tail)} characters cut]{tail}"

    def _pair(self, key: Any, value: Any, depth: int) -> tuple[Any, Any]:
        """A key is never masked: two masked keys would be one, and a field would be lost."""
        if isinstance(key, str):
            if self._wide and isinstance(value, str) and SECRET_FIELD.search(key[-20:]):
                value = MASK
            self._measure(key)
            key = encodable(_cut(key, self._room * 8))
        return key, self.shrink(value, depth)

    def _measure(self, text: str) -> None:
        self.was_cut |= len(text) > self._room * 8
        self._spend(2 + min(len(text), self._room * 8))

    def _spend(self, characters: int) -> None:
        self._budget -= characters
        if self._budget < 0:
            raise OverflowError


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}[{len(text) - limit} characters cut]"
