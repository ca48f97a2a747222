"""The names by which every process knows a function."""

import functools
import hashlib
import inspect
import json
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from numbers import Number
from pathlib import Path, PurePath
from typing import Any, Self
from uuid import UUID

from pydantic import AnyUrl

from .values import is_model

_SCALARS = (type(None), str, bytes, Number, Enum, PurePath, UUID, AnyUrl, date, time, timedelta)
_MAX_DEPTH = 8


def check_name(name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name.strip()) <= 200 and name.isprintable()):
        raise ValueError(f"name must be 1 to 200 printable characters, not {name!r:.200}.")
    return name


def new_instance() -> str:
    return secrets.token_hex(8)


def qualified_name(body: Callable[..., Any]) -> str:
    module = body.__module__
    if module == "__main__":
        module = Path(getattr(sys.modules[module], "__file__", module)).stem
    return f"{module}.{body.__qualname__}"


def is_closure(body: Callable[..., Any]) -> bool:
    """Whether a factory made it or it is bound to an object, so that others can share its name."""
    if "<" in getattr(body, "__qualname__", "<") or inspect.ismethod(body):
        return True
    # A `functools.wraps` wrapper takes the name of the function that it wraps. If the module still
    # has that function under the name, a factory may have made other wrappers of it.
    named = getattr(sys.modules.get(body.__module__), body.__qualname__, None)
    if named is None or named is body or not hasattr(body, "__wrapped__"):
        return False
    return inspect.unwrap(body, stop=lambda inner: inner is named) is named


class Captured:
    """The values that a closure or a method holds. They tell it from others with the same code."""

    def __init__(self, body: Callable[..., Any]) -> None:
        self._held = _held_by(body)
        self._copies = {name: _plain(value, [id(body)]) for name, value in self._held.items()}

    def difference(self, other: Self) -> str | None:
        """The name of a value that differs between the two, or None.

        An object that both hold is skipped, since it may have changed between the two definitions.
        """
        for name in sorted(self._held.keys() & other._held.keys()):
            is_shared = self._held[name] is other._held[name]
            if not is_shared and self._copies[name] != other._copies[name]:
                return name
        return None


def _held_by(function: Any) -> dict[str, Any]:
    held: dict[str, Any] = {}
    if inspect.ismethod(function):
        owner = function.__self__
        slots = [n for kind in type(owner).__mro__ for n in vars(kind).get("__slots__", ())]
        fields = {name: getattr(owner, name, None) for name in slots if name[:2] != "__"}
        fields |= {} if isinstance(owner, type) else getattr(owner, "__dict__", {})
        held = {"self": owner if isinstance(owner, type) else type(owner)}
        held |= {f"self.{name}": value for name, value in fields.items()}
        function = function.__func__
    if inspect.isfunction(function):
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        held |= {each.name: each.default for each in parameters if each.default is not each.empty}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # It has no value yet.
                held[name] = cell.cell_contents
    return held


def _plain(value: Any, seen: list[int]) -> Any:
    """A copy to compare. Data counts by its value, and a client or other object by its type."""
    if isinstance(value, _SCALARS) or hasattr(type(value), "get_secret_value"):
        return value
    if isinstance(value, type):
        return f"the class {value.__qualname__}"
    if id(value) not in seen and len(seen) < _MAX_DEPTH:
        inner = [*seen, id(value)]
        if isinstance(value, functools.partial):
            return _plain([value.func, value.args, value.keywords], inner)
        if inspect.isfunction(value) or inspect.ismethod(value):
            return value.__qualname__, _plain(_held_by(value), inner)
        if is_model(value):
            return _plain(vars(value), inner)
        if isinstance(value, dict):
            return {_key(key): _plain(each, inner) for key, each in list(value.items())}
        if isinstance(value, list | tuple):
            return [_plain(each, inner) for each in value]
        if isinstance(value, set | frozenset):
            return set(map(_key, value))
    return type(value).__qualname__


def _key(value: Any) -> Any:
    return value if isinstance(value, _SCALARS) else repr(_plain(value, []))


def fingerprint(credentials: Any) -> str:
    """A hash of an adapter's credentials. It is stored, so it is made slow to guess."""
    text = json.dumps(credentials, sort_keys=True, default=str).encode()
    return hashlib.pbkdf2_hmac("sha256", text, b"adk-longrun", 50_000).hex()[:12]
