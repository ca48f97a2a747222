"""Turns an exception into words for the model, or into JSON for the journal and back."""

import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .._core.errors import JobError
from .._core.journal import Failure, RunOutcome
from .._core.redaction import Redactor
from .._core.text import LINE_CHARS, one_line
from .._core.values import MAX_STEP_BYTES, as_json

_TRACEBACK_CHARS = 20_000
_WHOLE_ERROR_CHARS = 1 << 20


def cause_of(error: BaseException, secrets: Redactor, limit: int = LINE_CHARS) -> str:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    cause = traceback.format_exception_only(error)[0]
    if isinstance(error, JobError):
        cause = str(error) or cause
    elif isinstance(error, SyntaxError):
        cause = f"SyntaxError: {error}"
    return one_line(secrets.hide(cause), limit)


def outcome_of(error: BaseException, secrets: Redactor) -> RunOutcome:
    details = None
    if isinstance(error, JobError):
        try:
            details = secrets.hide(as_json(error.details, "details object"))
        except JobError as problem:
            details = str(problem)
    trace = secrets.scrub("".join(traceback.format_exception(error)))[-_TRACEBACK_CHARS:]
    return RunOutcome(
        kind="failed",
        error=cause_of(error, secrets),
        whole_error=cause_of(error, secrets, _WHOLE_ERROR_CHARS),
        details=details,
        traceback=trace,
    )


def to_failure(error: Exception, secrets: Redactor) -> Failure:
    """An exception as JSON for the journal.

    Arguments and attributes that are not JSON are left out.
    """
    cause = cause_of(error, secrets)
    args = [cause]
    attributes = {}
    with suppress(JobError):
        args = _json(error.args, secrets)
    for name, value in vars(error).items():
        with suppress(JobError):
            attributes[name] = _json(value, secrets)
    kinds = [_name(kind) for kind in type(error).__mro__]
    return Failure(kinds=kinds, cause=cause, args=args, attributes=attributes)


def to_exception(failure: Failure) -> Exception:
    """Rebuild a stored exception, so that the same `except` clauses catch it.

    Nothing is imported.
    """
    known = {
        _name(kind): kind for kind in _subclasses(Exception) if not issubclass(kind, _PlainStr)
    }
    for kind in filter(None, (known.get(_without_our_path(name)) for name in failure.kinds)):
        with suppress(Exception):  # If this class cannot be rebuilt, try its next base.
            error = _rebuild(kind, failure)
            with suppress(Exception):
                str(error)
                return error
            names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
            return _rebuild(type(kind.__name__, (_PlainStr, kind), names), failure)
    return Exception(*failure.args)


class _PlainStr:
    """A mixin for an exception whose own `__str__` needs an attribute that was left out."""

    __str__ = BaseException.__str__


def _rebuild(kind: type[Exception], failure: Failure) -> Exception:
    error = kind.__new__(kind, *failure.args)
    error.args = tuple(failure.args)
    vars(error).update(failure.attributes)
    return error


def _json(value: Any, secrets: Redactor) -> Any:
    return secrets.hide(as_json(value, "error", MAX_STEP_BYTES // 16))


def _name(kind: type) -> str:
    return _without_our_path(f"{kind.__module__}.{kind.__qualname__}")


def _without_our_path(name: str) -> str:
    """Our own errors are stored by their public names, since their module differs by release."""
    return re.sub(r"^adk_longrun\.[\w.]*\.", "adk_longrun.", name)


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _subclasses(child)
