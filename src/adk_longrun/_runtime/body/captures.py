"""Finds which of a body's own variables a step, a check or a map's function can reach."""

import asyncio
import dis
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from ..._model.values import is_model
from .finally_blocks import task_frames

_CONTAINERS = (list, dict, set)
_LIBRARY = __name__.partition(".")[0] + "."


@dataclass
class Captures:
    #: The values that the function reads from the body's variables, by name.
    values: dict[str, Any] = field(default_factory=dict)
    #: What it could change, by name: cells that it assigns to, and lists, dicts and sets.
    changeable: list[tuple[str, Any]] = field(default_factory=list)


def captures_of(
    function: Callable[..., Any], args: Sequence[Any], tasks: Sequence[asyncio.Task[Any]]
) -> Captures:
    """Call it from the body. `tasks` run the body, and the branch that the caller is in."""
    reached = list(args)
    while isinstance(function, functools.partial):
        reached += [*function.args, *function.keywords.values()]
        function = function.func
    reached.append(getattr(function, "__self__", None))
    found = Captures()
    has_closure = isinstance(function, FunctionType) and function.__closure__
    if not (has_closure or any(isinstance(each, _CONTAINERS) for each in reached)):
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
    if mutable := {id(each) for each in reached if isinstance(each, _CONTAINERS) or is_model(each)}:
        own = [(name, value) for name, value in _locals(stacks) if id(value) in mutable]
        found.changeable += [each for each in own if isinstance(each[1], _CONTAINERS)]
        shared = mutable - {id(value) for _, value in own}  # Anybody may change those.
        found.values = {name: each for name, each in found.values.items() if id(each) not in shared}
    return found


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
    """A helper's parameters are left out: they are its caller's, and may be nobody's own."""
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
    """A function that calls nothing has no effect. As a step, it is there to pin a value."""
    return any(each.opname.startswith("CALL") for each in _instructions(code))
