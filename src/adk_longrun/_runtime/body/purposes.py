"""Says what a step, a poll or a map is for, in words that stay the same while its code does."""

import json
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ..._model.ids import JOB_ID, digest
from ..._model.text import scrub


def of_step(function: Callable[..., Any]) -> str:
    """Without its module, so that code may move. A lambda is known by the names that it uses."""
    while isinstance(function, partial):
        function = function.func
    name = str(getattr(function, "__qualname__", type(function).__name__))
    if name.endswith("<lambda>"):
        code = function.__code__
        return f"a lambda of {', '.join(sorted({*code.co_names, *code.co_freevars}))}"[:200]
    return name.rpartition("<locals>.")[2][:200]


def of_poll(check: Callable[..., Any], args: Sequence[Any]) -> str:
    """A poll has no name, so its arguments count too, as far as they are JSON."""
    held: list[Any] = [check.args, check.keywords] if isinstance(check, partial) else []
    if getattr(check, "__name__", "") == "<lambda>":
        held = [each for each in check.__code__.co_consts if isinstance(each, str | int)]
    return f"{of_step(check)}, arguments {_fingerprint([*held, *args], _kind)[:6]}"


def of_items(items: Sequence[Any]) -> str:
    """Models, paths and dates count by their values."""
    return _fingerprint(items, _value)[:12]


def _kind(value: Any) -> str:
    return type(value).__name__


def _value(item: Any) -> Any:
    if isinstance(item, Set):
        return sorted(_fingerprint(each, _value) for each in item)
    if isinstance(item, BaseModel) or (is_dataclass(item) and hasattr(item, "__dict__")):
        return vars(item)
    if isinstance(item, Iterator):  # To look at it would use it up.
        return _kind(item)
    return to_jsonable_python(item, bytes_mode="base64", fallback=_kind)


def _fingerprint(value: Any, default: Callable[[Any], Any]) -> str:
    try:
        text = json.dumps(value, default=default, skipkeys=True)
    except (ValueError, RecursionError):
        text = ""
    # A retry has another id, and a key in the environment may be renewed.
    return digest(JOB_ID.sub("", scrub(text, wide=False)))
