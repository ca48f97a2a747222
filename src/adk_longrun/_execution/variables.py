"""Notices when a step, a check or a branch changes one of its body's variables.

A replay skips finished work, and so would lose the change. The body may be running meanwhile, so
the event loop says when each of its turns begins and ends. A change within one is the body's own.
"""

import asyncio
import dis
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, is_dataclass
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from .._core.values import is_model
from .finally_blocks import task_frames

_CONTAINERS = (list, dict, set)
_LIBRARY = __name__.partition(".")[0] + "."


@dataclass
class Captures:
    #: The values that the function reads from the body's variables, by name.
    values: dict[str, Any] = field(default_factory=dict)
    #: What it could change, by name: cells that it assigns to, containers and models.
    changeable: list[tuple[str, Any]] = field(default_factory=list)


def captures_of(
    function: Callable[..., Any], args: Sequence[Any], tasks: Sequence[asyncio.Task[Any]]
) -> Captures:
    """What a function takes from the body's variables. Call it from the body.

    `tasks` are those of the body and of the branch that the caller is in.
    """
    reached = list(args)
    while isinstance(function, functools.partial):
        reached += [*function.args, *function.keywords.values()]
        function = function.func
    reached.append(getattr(function, "__self__", None))
    found = Captures()
    has_closure = isinstance(function, FunctionType) and function.__closure__
    if not (has_closure or any(map(_is_mutable, reached))):
        return found
    stacks = [_stack_of(task) for task in tasks]
    if asyncio.current_task() not in tasks:
        stacks.append([None, *_stack_of(asyncio.current_task())])
    codes = [frame.f_code for stack in stacks for frame in stack if frame]
    for holder, name, cell in _cells(function, set()):
        if any(_is_variable_of(code, holder.__code__, name) for code in codes):
            if name in _assigned(holder.__code__):
                found.changeable.append((name, cell))
            with suppress(ValueError):  # It has no value yet.
                if _makes_calls(holder.__code__):
                    found.values[name] = cell.cell_contents
        with suppress(ValueError):
            reached.append(cell.cell_contents)
    mutable = {id(each) for each in reached if _is_mutable(each)}
    if mutable:
        own = [(name, value) for name, value in _locals(stacks) if id(value) in mutable]
        # A method's object outlives the run, and other jobs may change it.
        found.changeable += [each for each in own if each[0] != "self"]
        # These belong to others, who may change them.
        shared = mutable - {id(value) for _, value in own}
        found.values = {name: each for name, each in found.values.items() if id(each) not in shared}
    return found


def _is_mutable(value: Any) -> bool:
    return isinstance(value, _CONTAINERS) or is_model(value)


def _stack_of(task: asyncio.Task[Any] | None) -> list[FrameType | None]:
    """The user's frames in a task, outermost first."""
    if task is None or task is asyncio.current_task():
        frames = list(task_frames())[::-1]
    else:
        frames = []
        awaited: Any = task.get_coro()
        while frame := getattr(awaited, "cr_frame", None):
            frames.append(frame)
            awaited = awaited.cr_await
    return [each for each in frames if not each.f_globals.get("__name__", "").startswith(_LIBRARY)]


def _locals(stacks: list[list[FrameType | None]]) -> Iterator[tuple[str, Any]]:
    """The variables of these frames.

    A helper's parameters are left out, as its caller owns them.
    """
    for stack in stacks:
        for depth, frame in enumerate(stack):
            if frame:
                code = frame.f_code
                parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
                others = {*code.co_freevars, *(parameters if depth else ())}
                yield from (each for each in frame.f_locals.items() if each[0] not in others)


def _cells(function: Any, seen: set[int]) -> Iterator[tuple[FunctionType, str, CellType]]:
    """The cells of a closure, and of the closures that it holds."""
    if not isinstance(function, FunctionType) or id(function) in seen:
        return
    seen.add(id(function))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield function, name, cell
        with suppress(ValueError):
            yield from _cells(cell.cell_contents, seen)


def _is_variable_of(outer: CodeType, inner: CodeType, name: str) -> bool:
    is_nested = inner.co_qualname.startswith(f"{outer.co_qualname}.")
    return is_nested and inner.co_filename == outer.co_filename and name not in outer.co_freevars


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from nested_code(constant)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for each in nested_code(code):
        yield from dis.get_instructions(each)


@functools.lru_cache(maxsize=1024)
def _assigned(code: CodeType) -> frozenset[str]:
    return frozenset(each.argval for each in _instructions(code) if each.opname == "STORE_DEREF")


@functools.lru_cache(maxsize=1024)
def _makes_calls(code: CodeType) -> bool:
    """A function that calls nothing has no effect.

    As a step it only pins a value, which may differ.
    """
    return any(each.opname.startswith("CALL") for each in _instructions(code))


#: No more variables than this are watched at once, since each turn of the body looks at them all.
_MAX_WATCHED = 100
#: A longer list or dict is known only by its length, for the same reason.
_MAX_ITEMS = 100

#: The variables of the running body. None inside a step or a check.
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
class VariableWatch:
    #: The name of a variable that was changed. It is set when the watch ends.
    changed: str | None = None


class Variables:
    def __init__(self) -> None:
        self._watched: dict[int, _Variable] = {}
        self._is_body_running = False

    def run_body(self, callback: Callable[..., Any], *args: Any) -> None:
        """One turn of one of the body's tasks."""
        self._check_for_changes()
        self._is_body_running = True
        try:
            callback(*args)
        finally:
            self._check_for_changes()
            self._is_body_running = False

    @contextmanager
    def watching(self, changeable: Sequence[tuple[str, Any]]) -> Iterator[VariableWatch]:
        """Watch these for changes by this task, or by the threads and tasks that it starts."""
        self._check_for_changes()
        self._is_body_running = False
        watched = []
        for name, holder in changeable:
            if id(holder) in self._watched or len(self._watched) < _MAX_WATCHED:
                new = _Variable(holder, _state_of(holder))
                variable = self._watched.setdefault(id(holder), new)
                variable.watchers += 1
                watched.append((name, variable, variable.changes))
        watch = VariableWatch()
        token = current.set(None)
        try:
            yield watch
        finally:
            with suppress(ValueError):  # The task was left behind, and is being collected.
                current.reset(token)
            self._check_for_changes()
            for name, variable, changes in watched:
                if variable.changes > changes:
                    watch.changed = watch.changed or name
                variable.watchers -= 1
                if not variable.watchers:
                    del self._watched[id(variable.holder)]

    def _check_for_changes(self) -> None:
        for variable in self._watched.values():
            if variable.has_changed() and not self._is_body_running:
                variable.changes += 1


def _state_of(holder: Any) -> _State:
    """What a cell, a container or a model holds, and the lengths of the containers among that."""
    items = []
    if isinstance(holder, CellType):
        with suppress(ValueError):  # It has no value yet.
            items = [holder.cell_contents]
    elif not isinstance(holder, _CONTAINERS):
        kind = type(holder)
        names = kind.__dataclass_fields__ if is_dataclass(kind) else kind.model_fields
        items = [vars(holder).get(name) for name in names if not name.startswith("_")]
    elif len(holder) <= _MAX_ITEMS:
        items = list(holder.values() if isinstance(holder, dict) else holder)
    lengths = [len(each) for each in (holder, *items) if isinstance(each, list | dict | set)]
    return _State(list(map(id, items)), lengths, items)
