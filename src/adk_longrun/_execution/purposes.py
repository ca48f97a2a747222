"""Fingerprints of a step's, a poll's or a map's function and arguments.

A replay compares them with the stored ones, and fails if the code or its values have changed.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from .._core.ids import JOB_ID, digest
from .._core.journal import Entry
from .._core.redaction import Redactor, scrub
from .._core.values import is_model
from .variables import nested_code

_LAMBDA = "a lambda of "
#: A captured value with more parts than this is not compared, since every step may capture it.
_MAX_CAPTURED_PARTS = 200
#: A retry has another id, and another callback URL.
_OF_THE_JOB = re.compile(
    rf"https?://[^\s\"]{{1,300}}?/callbacks/{JOB_ID.pattern}-[0-9a-f]{{40}}|{JOB_ID.pattern}"
)


def of_function(function: Callable[..., Any]) -> str:
    """The function's name without its module, so that code may move.

    A lambda is known by the names that it uses.
    """
    while isinstance(function, partial):
        function = function.func
    name = str(getattr(function, "__qualname__", type(function).__name__))
    if name.endswith("<lambda>"):
        code = function.__code__
        # Up to Python 3.11, a comprehension has code of its own.
        names = {*code.co_freevars, *(n for each in nested_code(code) for n in each.co_names)}
        return f"{_LAMBDA}{', '.join(sorted(names))}"[:200]
    return name.rpartition("<locals>.")[2][:200]


def is_the_same(stored: Entry, new: Entry) -> bool:
    """Whether both are for the same function. Entries of format 2 do not say."""
    if stored.purpose is None or new.purpose is None or stored.arguments is not None:
        return stored.purpose in (None, new.purpose)
    # Format 3 put a poll's arguments in the purpose, and left out the names in a lambda's inner
    # code.
    old, _, old_items = stored.purpose.partition(", arguments ")[0].partition(", items ")
    function, _, items = new.purpose.partition(", items ")
    if not (old.startswith(_LAMBDA) and function.startswith(_LAMBDA)):
        return (old, old_items) == (function, items)
    old_names, names = (set(each.removeprefix(_LAMBDA).split(", ")) for each in (old, function))
    return old_items == items and (old_names - {""} <= names or len(function) == 200)


def of_arguments(
    function: Callable[..., Any],
    args: Sequence[Any],
    captured: Mapping[str, Any],
    secrets: Redactor,
) -> dict[str, str]:
    """A fingerprint of each value that the function is given, keyed by its name in errors."""
    given: dict[str, Any] = {}
    while isinstance(function, partial):
        args = [*function.args, *args]
        given = {f"argument {key!r}": each for key, each in function.keywords.items()} | given
        function = function.func
    given |= {f"argument {count}": each for count, each in enumerate(args, 1)}
    owner = getattr(function, "__self__", None)
    if isinstance(owner, os.PathLike):
        given["path"] = owner
    if getattr(function, "__name__", "") == "<lambda>":
        defaults = zip(
            function.__code__.co_varnames[: function.__code__.co_argcount][::-1],
            (function.__defaults__ or ())[::-1],
            strict=False,
        )
        captured = {**captured, **dict(defaults)}
    given |= {f"variable {key!r}": each for key, each in captured.items() if _is_small(each)}
    return {words: _fingerprint(each, secrets)[:8] for words, each in given.items()}


def of_poll(
    check: Callable[..., Any], args: Sequence[Any], captured: Mapping[str, Any], secrets: Redactor
) -> dict[str, str]:
    """As `of_arguments`. A poll has no name, so the strings in a lambda's code count too."""
    arguments = of_arguments(check, args, captured, secrets)
    if getattr(check, "__name__", "") == "<lambda>":
        constants = (each for code in nested_code(check.__code__) for each in code.co_consts)
        texts = sorted({each for each in constants if isinstance(each, str)})
        arguments["text"] = digest(texts)[:8]
    return arguments


def of_items(items: Sequence[Any], secrets: Redactor) -> str:
    return _fingerprint(items, secrets)[:12]


def of_items_in_format_3(items: Sequence[Any]) -> str:
    """The items' fingerprint as format 3 computed it.

    Its stored branches have that in their names.
    """

    def value(item: Any) -> Any:
        if isinstance(item, Set):
            return sorted(map(fingerprint, item))
        if isinstance(item, BaseModel) or (is_dataclass(item) and hasattr(item, "__dict__")):
            return vars(item)
        if isinstance(item, Iterator):
            return type(item).__name__
        return to_jsonable_python(item, bytes_mode="base64", fallback=lambda it: type(it).__name__)

    def fingerprint(item: Any) -> str:
        return digest(JOB_ID.sub("", scrub(_dumps(item, value), wide=False)))

    return fingerprint(items)[:12]


def _fingerprint(value: Any, secrets: Redactor) -> str:
    """Models, paths, dates and decimals count by their values. A client does not count."""
    text = _dumps(value, partial(_as_json, secrets))
    if "{" in text:
        text = json.dumps(json.loads(text), sort_keys=True)
    return digest(secrets.scrub(_OF_THE_JOB.sub("", text), wide=False))


def _as_json(secrets: Redactor, item: Any) -> Any:
    if isinstance(item, Set):
        return sorted(_fingerprint(each, secrets) for each in item)
    if is_model(item):
        return vars(item)
    if isinstance(item, BaseModel | Iterator | type):  # To look at an iterator would use it up.
        return None
    return to_jsonable_python(item, bytes_mode="base64", fallback=lambda _: None)


def _dumps(value: Any, default: Callable[[Any], Any]) -> str:
    try:
        return json.dumps(value, default=default, skipkeys=True)
    except (ValueError, RecursionError):
        return ""


def _is_small(value: Any) -> bool:
    room = _MAX_CAPTURED_PARTS
    left = [value]
    while left:
        item = left.pop()
        if is_model(item):
            item = vars(item)
        if isinstance(item, str | bytes):
            room -= len(item) // 100
        elif isinstance(item, list | tuple | Set | dict):
            room -= len(item)
            if room >= 0:
                left.extend(item.values() if isinstance(item, dict) else item)
        if room < 0:
            return False
    return True
