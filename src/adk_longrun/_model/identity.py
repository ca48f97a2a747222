"""Names a function so that the name means the same code and the same data in every process."""

import dataclasses
import datetime
import enum
import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any, Generic, TypeVar
from uuid import UUID

import pydantic

from .record import digest

_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_PLAIN = (str, bytes, int, float, PurePath, enum.Enum, Decimal, UUID, re.Pattern, *_TIMES)
_MAX_DEPTH = 8
_MAX_ITEMS = 1000

T = TypeVar("T")


class Unhashed(Generic[T]):
    """Holds a value, such as a credential, that may change without making a function another."""

    def __init__(self, value: T) -> None:
        self._value = value

    def __call__(self) -> T:
        return self._value


def qualified_name(body: Callable[..., Any]) -> str:
    module = body.__module__
    if module == "__main__":
        module = Path(getattr(sys.modules[module], "__file__", module)).stem
    return f"{module}.{body.__qualname__}"


def identity(body: Callable[..., Any]) -> str:
    """The qualified name, and for one of many such functions a hash of what this one holds."""
    name = qualified_name(body)
    if not is_made(body):
        return name
    return f"{name}#{digest(_held(body, _package(body), _MAX_DEPTH, True))[:12]}"


def unhashed(body: Callable[..., Any]) -> list[Unhashed[Any]]:
    """What a closure or its `self` keeps out of its identity."""
    held = list(_attributes(body.__self__).values()) if inspect.ismethod(body) else _cells(body)
    return [each for each in held if isinstance(each, Unhashed)]


def _cells(function: Any) -> list[Any]:
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return values


def is_made(body: Callable[..., Any]) -> bool:
    """Whether it was made by a factory or bound to an object, so that it can have namesakes."""
    if "<locals>" in body.__qualname__ or inspect.ismethod(body):
        return True
    # A `functools.wraps` wrapper takes the name of the function that it wraps. If the module still
    # has that function under the name, a factory may have made other wrappers of it.
    named = getattr(sys.modules.get(body.__module__), body.__qualname__, None)
    if named is None or named is body or not hasattr(body, "__wrapped__"):
        return False
    return inspect.unwrap(body, stop=lambda inner: inner is named) is named


def _package(thing: Any) -> str:
    return str(thing.__module__).partition(".")[0]


def _held(value: Any, package: str, depth: int, opens_objects: bool) -> Any:
    """The plain data in a value, as JSON.

    Objects of the body's own `package` are opened wherever they are. A library's are opened one
    level only: deeper down, clients and pools hold ids that differ from process to process.
    """

    def inside(item: Any, opens: bool = opens_objects) -> Any:
        return _held(item, package, depth - 1, opens)

    if value is None or isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, pydantic.SecretStr | pydantic.SecretBytes):
        return repr(value.get_secret_value())
    if inspect.isclass(value) or inspect.ismodule(value):
        return value.__name__
    if not depth or isinstance(value, Unhashed):
        return None
    if inspect.ismethod(value):
        return [inside(value.__func__), inside(value.__self__)]
    if inspect.isfunction(value) and hasattr(value, "job_function"):
        return inside(value.job_function.body)
    if inspect.isfunction(value):
        cells = list(map(inside, _cells(value)))
        return [value.__qualname__, cells, inside(value.__defaults__), inside(value.__kwdefaults__)]
    if isinstance(value, functools.partial):
        return [inside(value.func), inside(value.args), inside(value.keywords)]
    if isinstance(value, dict | list | tuple | set | frozenset) and len(value) > _MAX_ITEMS:
        return None
    if isinstance(value, dict):
        return sorted(([inside(key), inside(item)] for key, item in value.items()), key=repr)
    if isinstance(value, set | frozenset):
        return sorted(map(inside, value), key=repr)
    if isinstance(value, list | tuple):
        return list(map(inside, value))
    if dataclasses.is_dataclass(value) or isinstance(value, pydantic.BaseModel):
        return [type(value).__name__, inside(_attributes(value), False)]
    is_opened = opens_objects or _package(type(value)) == package
    return [type(value).__name__, inside(_attributes(value), False) if is_opened else None]


def _attributes(value: object) -> Mapping[str, Any]:
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    own = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return own | dict(getattr(value, "__dict__", {}))
