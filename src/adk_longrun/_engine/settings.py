"""The settings: `configure()`, then the environment, then the nearest .env file."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pydantic
from dotenv import dotenv_values, find_dotenv

from .._core.errors import StoreError

_VARIABLES = {
    "database_url": "LONGRUN_DATABASE_URL",
    "enqueue_only": "LONGRUN_ENQUEUE_ONLY",
    "public_url": "LONGRUN_PUBLIC_URL",
    "serve_token": "LONGRUN_SERVE_TOKEN",
}
_EXPECTED = {
    "database_url": "text",
    "enqueue_only": "true or false",
    "public_url": "an http or https URL with no query",
}

configured: dict[str, Any] = {}
#: What `configure(tenant=)` was given.
tenant_of: Callable[[Any], Any] | None = None


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, defer_build=True)

    database_url: str = ""
    enqueue_only: bool = False
    public_url: str | None = pydantic.Field(None, pattern=r"^https?://[^\s?#/][^\s?#]*$")
    serve_token: str | None = pydantic.Field(None, repr=False)


def settings() -> Settings:
    """Raises `StoreError` for a value that makes no sense."""
    environment = tuple(map(os.environ.get, [*_VARIABLES.values(), "PYTHON_DOTENV_DISABLED"]))
    return _read(Path.cwd(), environment, tuple(configured.items()))


@functools.lru_cache(maxsize=1)
def _read(*_cache_key: object) -> Settings:
    variables = {**_dot_env(), **os.environ}
    given = {field: (variables.get(name) or "").strip() for field, name in _VARIABLES.items()}
    try:
        return check({field: text for field, text in given.items() if text} | configured)
    except ValueError as error:
        raise StoreError(str(error)) from None


def check(values: dict[str, Any]) -> Settings:
    try:
        return Settings(**values)
    except pydantic.ValidationError as error:
        field = str(error.errors()[0]["loc"][0])
        raise ValueError(
            f"{_VARIABLES[field]} ({field}) must be {_EXPECTED[field]}, not {values[field]!r}."
        ) from None


def _dot_env() -> dict[str, str | None]:
    """The file is read but not loaded, so that the environment stays the app's own."""
    disabled = os.environ.get("PYTHON_DOTENV_DISABLED", "").lower() in ("1", "true", "yes")
    path = "" if disabled else find_dotenv(usecwd=True)
    if not path:
        return {}
    try:
        return dotenv_values(path, encoding="utf-8-sig")
    except UnicodeError:
        raise StoreError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


@contextmanager
def for_one_test() -> Iterator[None]:
    """Set aside the store that the app has configured, and afterwards forget what the test did."""
    global tenant_of
    before = dict(configured)
    tenant_before = tenant_of
    for field in ("database_url", "enqueue_only"):
        configured.pop(field, None)
    _read.cache_clear()
    try:
        yield
    finally:
        configured.clear()
        configured.update(before)
        tenant_of = tenant_before
