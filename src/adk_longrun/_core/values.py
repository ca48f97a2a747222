"""Turns users' values into JSON and back. Pydantic does the work, and nothing is pickled."""

import base64
import dataclasses
import functools
import inspect
import json
import typing
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from types import SimpleNamespace
from typing import Any

import pydantic
import pydantic_core

from .errors import JobError

MAX_RESULT_BYTES = 16 << 20
MAX_CONTEXT_BYTES = 20 << 20
MAX_STEP_BYTES = 1 << 20

_SLICE = 1000
_SPLIT_DEPTH = 4
_dumps = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def to_bytes(value: Any) -> bytes:
    """Encode JSON as UTF-8, in a form that `json.loads` reads back."""
    return _encode(value, _SPLIT_DEPTH).encode(errors="surrogatepass")


def _encode(value: Any, depth: int) -> str:
    """Long lists near the top are encoded in slices, since the encoder blocks all other threads."""
    if depth and type(value) is list and len(value) > _SLICE:
        slices = (value[start : start + _SLICE] for start in range(0, len(value), _SLICE))
        return f"[{', '.join(_dumps(each)[1:-1] for each in slices)}]"
    if depth and type(value) is dict and len(value) < _SLICE and set(map(type, value)) == {str}:
        pairs = (f"{_dumps(key)}: {_encode(each, depth - 1)}" for key, each in value.items())
        return f"{{{', '.join(pairs)}}}"
    return _dumps(value)


def as_json(value: Any, what: str, limit: int = MAX_RESULT_BYTES) -> Any:
    """A copy of `value` as the store will give it back, or a JobError that says what is wrong."""
    try:
        try:
            data = to_bytes(value)  # Pydantic would write a None key as "None", not "null".
        except (TypeError, ValueError):
            data = to_bytes(pydantic_core.to_jsonable_python(value, inf_nan_mode="null"))
    except (TypeError, ValueError, RecursionError) as error:
        raise JobError(f"The {what} is not JSON: {error}.") from None
    size = len(data)
    if size > limit:
        advice = " Write it to a file and attach that." if what == "result" else ""
        raise JobError(f"The {what} is {size:,} bytes; the limit is {limit:,}.{advice}")
    return json.loads(data, object_hook=lambda each: each)  # The hook lets other threads run.


def dump(adapter: pydantic.TypeAdapter[Any], value: Any) -> Any:
    """The JSON from which `adapter` makes the same value again, with its secrets readable."""
    options: dict[str, Any] = {"by_alias": True, "round_trip": True, "warnings": False}
    masked = adapter.dump_python(value, mode="json", **options)
    return _reveal(masked, adapter.dump_python(value, **options))


def _reveal(masked: Any, original: Any) -> Any:
    if hasattr(original, "get_secret_value"):
        return pydantic_core.to_jsonable_python(original.get_secret_value())
    if isinstance(masked, dict) and isinstance(original, dict) and len(masked) == len(original):
        return dict(zip(masked, map(_reveal, masked.values(), original.values()), strict=True))
    if isinstance(masked, list) and isinstance(original, list | tuple | set | frozenset):
        return list(map(_reveal, masked, original))
    return masked


def is_model(value: Any) -> bool:
    """Whether it is a pydantic model or a dataclass that holds data, and so counts by its fields.

    ADK's agents and models are pydantic models too, but they are clients.
    """
    is_kind = isinstance(value, pydantic.BaseModel) or dataclasses.is_dataclass(type(value))
    if not (is_kind and hasattr(value, "__dict__")):
        return False
    return not any(kind.__module__.startswith("google.adk.") for kind in type(value).__mro__)


def resolve_hints(
    owner: Any, annotations: dict[str, Any], names: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Some of a function's annotations, with those that are strings evaluated."""
    given = {key: hint for key, hint in annotations.items() if hint is not inspect.Signature.empty}
    owner = inspect.unwrap(owner.func if isinstance(owner, functools.partial) else owner)
    holder = SimpleNamespace(__annotations__=given)
    namespace = getattr(owner, "__globals__", {})
    return typing.get_type_hints(holder, namespace, names or {}, include_extras=True)


class ReturnCodec:
    """Turns a function's value into JSON for the journal and back, by its return annotation."""

    def __init__(self, function: Callable[..., Any], what: str) -> None:
        self._what = what
        is_lasting = inspect.isfunction(function) and "<" not in function.__qualname__
        hint = (_lasting_hint if is_lasting else _return_hint)(function)
        try:
            self._adapter = _adapter(hint)
        except (TypeError, pydantic.PydanticUserError):
            raise JobError(
                f"The {what} would be a {getattr(hint, '__name__', hint)}, which cannot be stored. "
                "Return JSON or a pydantic model, such as an id that finds the object again."
            ) from None

    def store(self, value: Any) -> Any:
        try:
            stored = dump(self._adapter, [value])[0]
        except ValueError as error:
            raise JobError(f"The {self._what} is not JSON: {error}.") from None
        # This only checks the size. Its copy would turn NaN into null.
        as_json(stored, self._what, MAX_STEP_BYTES)
        self.load(stored)
        return stored

    def load(self, stored: Any) -> Any:
        try:
            return self._adapter.validate_json(json.dumps([stored]))[0]
        except pydantic.ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise JobError(f"The {self._what} does not fit its annotation: {cause}.") from None


def _return_hint(function: Callable[..., Any]) -> Any:
    try:
        annotation = inspect.signature(function).return_annotation
        hint = resolve_hints(function, {"return": annotation}).get("return", Any)
    except (NameError, ValueError):  # Only a type checker knows it, or it is a builtin.
        hint = Any
    return typing.get_args(hint)[-1] if typing.get_origin(hint) in (Awaitable, Coroutine) else hint


#: Cached, since a replay asks for every step's hint. Closures skip it, or it would keep them alive.
_lasting_hint = functools.lru_cache(maxsize=1024)(_return_hint)


@functools.lru_cache(maxsize=256)
def _adapter(hint: Any) -> pydantic.TypeAdapter[Any]:
    # A model takes no config from outside, but a list of models does.
    config = pydantic.ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    return pydantic.TypeAdapter(list[hint], config=None if hint is Any else config)


def pack_context(context: Any) -> Any:
    """JSON for a value that may hold bytes.

    Dicts are wrapped too, so none is mistaken for bytes.
    """
    size = 0

    def pack(item: Any) -> Any:
        nonlocal size
        if isinstance(item, Mapping):
            size += sum(len(str(key)) for key in item)
            return {"dict": {str(key): pack(value) for key, value in item.items()}}
        if isinstance(item, list | tuple):
            return [pack(each) for each in item]
        if isinstance(item, bytes | bytearray):
            size += len(item)
        elif item is None or isinstance(item, str | int | float):
            size += len(to_bytes(item))
        else:
            raise TypeError(f"it holds a {type(item).__name__}")
        if size > MAX_CONTEXT_BYTES:
            raise JobError(f"The job's context is over the limit of {MAX_CONTEXT_BYTES:,} bytes.")
        if isinstance(item, bytes | bytearray):
            return {"bytes": base64.b64encode(item).decode()}
        return item

    try:
        return pack(context)
    except (TypeError, ValueError, RecursionError) as error:
        raise JobError(f"prepare must return JSON values and bytes, but {error}.") from None


def unpack_context(packed: Any) -> Any:
    if isinstance(packed, list):
        return [unpack_context(each) for each in packed]
    if not isinstance(packed, dict):
        return packed
    if "bytes" in packed:
        return base64.b64decode(packed["bytes"])
    return {key: unpack_context(value) for key, value in packed["dict"].items()}
