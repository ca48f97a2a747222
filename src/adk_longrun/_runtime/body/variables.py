"""Notices when a step, a check or a branch changes one of its body's variables.

A replay skips finished work, and so would lose the change. The body may be running meanwhile, so
the event loop says when each of its turns begins and ends. A change within one is the body's own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import CellType
from typing import Any

#: No more variables than this are watched at once, since each turn of the body looks at them all.
_MAX_WATCHED = 100

#: Those of the body that is running, or None inside a step or a check.
current: ContextVar["Variables | None"] = ContextVar("variables", default=None)


def advice(who: str, name: str) -> str:
    return (
        f"{who} changed {name!r}, a variable of the body. A replay skips finished work, and would "
        f"lose that. Return the value, and let the body put it in {name!r}."
    )


@dataclass
class _Variable:
    holder: Any
    seen: Any
    #: How often it has changed outside the body's turns.
    changes: int = 0
    watchers: int = 0

    def has_changed(self) -> bool:
        before, self.seen = self.seen, _state_of(self.holder)
        if isinstance(self.holder, CellType):
            return before is not self.seen
        return bool(before != self.seen)


@dataclass
class Watch:
    #: The name of a variable that was changed. It is set when the watch ends.
    changed: str | None = None


class Variables:
    def __init__(self) -> None:
        self._watched: dict[int, _Variable] = {}
        self._is_body_running = False

    def run_body(self, callback: Callable[..., Any], *args: Any) -> None:
        """One turn of one of the body's tasks."""
        self._look()
        self._is_body_running = True
        try:
            callback(*args)
        finally:
            self._look()
            self._is_body_running = False

    @contextmanager
    def watching(self, changeable: Sequence[tuple[str, Any]]) -> Iterator[Watch]:
        """What runs meanwhile in this task, and in its threads and tasks, is not the body."""
        self._look()
        self._is_body_running = False
        watched = []
        for name, holder in changeable:
            if id(holder) in self._watched or len(self._watched) < _MAX_WATCHED:
                new = _Variable(holder, _state_of(holder))
                variable = self._watched.setdefault(id(holder), new)
                variable.watchers += 1
                watched.append((name, variable, variable.changes))
        watch = Watch()
        token = current.set(None)
        try:
            yield watch
        finally:
            with suppress(ValueError):  # The task was left behind, and is being collected.
                current.reset(token)
            self._look()
            for name, variable, changes in watched:
                if variable.changes > changes:
                    watch.changed = watch.changed or name
                variable.watchers -= 1
                if not variable.watchers:
                    del self._watched[id(variable.holder)]

    def _look(self) -> None:
        for variable in self._watched.values():
            if variable.has_changed() and not self._is_body_running:
                variable.changes += 1


def _state_of(holder: Any) -> Any:
    if not isinstance(holder, CellType):
        return len(holder)
    with suppress(ValueError):  # It has no value yet.
        return holder.cell_contents
    return None
