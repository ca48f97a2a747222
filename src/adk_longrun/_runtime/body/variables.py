"""Notices when a step, a check or a branch changes one of its body's variables.

A replay skips finished work, and so would lose the change. The body may be running meanwhile, so
the event loop says when each of its turns begins and ends. A change within one is the body's own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CellType
from typing import Any

#: No more variables than this are watched at once, since each turn of the body looks at them all.
_MAX_WATCHED = 100
#: A longer list or dict is known only by its length, for the same reason.
_MAX_ITEMS = 100

#: Those of the body that is running, or None inside a step or a check.
current: ContextVar["Variables | None"] = ContextVar("variables", default=None)


def advice(who: str, name: str) -> str:
    return (
        f"{who} changed {name!r}, a variable of the body. A replay skips finished work, and would "
        f"lose that. Return the value, and let the body put it in {name!r}."
    )


@dataclass(frozen=True)
class _State:
    ids: list[int]
    lengths: list[int]
    #: Kept alive, so that no other object gets one of those ids.
    items: list[Any] = field(compare=False)


@dataclass
class _Variable:
    holder: Any
    seen: _State
    #: How often it has changed outside the body's turns.
    changes: int = 0
    watchers: int = 0

    def has_changed(self) -> bool:
        before, self.seen = self.seen, _state_of(self.holder)
        return before != self.seen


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


def _state_of(holder: Any) -> _State:
    """What a cell, a list or a dict holds, and the lengths of the containers among that."""
    items = []
    if isinstance(holder, CellType):
        with suppress(ValueError):  # It has no value yet.
            items = [holder.cell_contents]
    elif len(holder) <= _MAX_ITEMS:
        items = list(holder.values() if isinstance(holder, dict) else holder)
    lengths = [len(each) for each in (holder, *items) if isinstance(each, list | dict | set)]
    return _State(list(map(id, items)), lengths, items)
