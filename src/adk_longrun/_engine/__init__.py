"""Starts, stores, watches, signals and recovers jobs.

A process has one engine, opened on first use. SQLAlchemy and DBOS are not imported before that.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from .._core.errors import StoreError
from . import settings
from .job_cache import JobCache, job_caches
from .registry import registry

if TYPE_CHECKING:
    from .engine import Engine

_current: "Engine | None" = None
_opening = threading.Lock()
_barred: str | None = None
#: The engines of the processes that this one was forked from. They are kept, since garbage
#: collection would close the parent's sockets.
_inherited: "list[Engine | None]" = []


def configure(
    database_url: str | os.PathLike[str] | None = None,
    enqueue_only: bool | None = None,
    *,
    public_url: str | None = None,
    tenant: Callable[[Any], Any] | None = None,
) -> None:
    """Set in Python what the `LONGRUN_*` variables set. None leaves a setting as it is.

    Args:
        database_url: The job store: a SQLite path, or a PostgreSQL URL.
        enqueue_only: Leave the running of jobs to `adk-longrun worker`.
        public_url: Where others reach the router, with its prefix, for `job.callback_url`.
        tenant: A function of the `ToolContext` that gives the caller's tenant, for `per_tenant`.
            By default each user is a tenant.
    """
    if tenant is not None and not callable(tenant):
        raise TypeError(
            f"tenant must be a function of the ToolContext, not {tenant!r:.80}. "
            'Write tenant=lambda context: context.state["org"].'
        )
    url = None if database_url is None else os.fspath(database_url)
    given: dict[str, object] = {"database_url": url, "enqueue_only": enqueue_only}
    given["public_url"] = public_url
    given = {field: value for field, value in given.items() if value is not None}
    wanted = settings.check(given)
    if _current and _current.host.opened_with:
        for field in given.keys() & {"database_url", "enqueue_only"}:
            if getattr(wanted, field) != getattr(_current.host.opened_with, field):
                raise StoreError(
                    f"The job store is open already, so {field} cannot change. "
                    "Call configure() before the first message."
                )
    settings.configured.update(given)
    settings.tenant_of = tenant or settings.tenant_of


def current() -> "Engine | None":
    """The engine, if it is open."""
    return _current


async def get() -> "Engine":
    return _current or await asyncio.to_thread(_open)


def missing_store() -> str | None:
    """The name of the store, if it does not exist. This does not create it."""
    from .._store.location import locate
    from .._store.setup import name_if_missing

    return None if _current else name_if_missing(locate(settings.settings().database_url))


async def serving(cache: JobCache) -> "Engine":
    """The engine, ready to start jobs and keeping `cache` current."""
    engine = await get()
    if not cache.loaded:
        await engine.serve()
        await engine.load(cache)
    return engine


def _open() -> "Engine":
    global _current
    if _barred:
        raise RuntimeError(_barred)
    with _opening:
        if _current is None:
            from .durable import durable_engine

            _current = durable_engine()
        return _current


def close() -> None:
    global _current
    engine, _current = _current, None
    job_caches.clear()
    registry.free_names()
    if engine:
        engine.close()


@contextmanager
def using(engine: "Engine", drain_seconds: float = 0) -> Iterator[None]:
    """Put another engine in charge for a while, and close it afterwards."""
    global _current
    previous, _current = _current, engine
    job_caches.clear()
    registry.free_names()
    try:
        yield
    finally:
        engine.close(drain_seconds)
        _current = previous
        job_caches.clear()


@contextmanager
def barred(reason: str) -> Iterator[None]:
    """Refuse to open the engine inside this block."""
    global _barred
    _barred = reason
    try:
        yield
    finally:
        _barred = None


def _after_fork() -> None:
    """A child gets none of the engine's threads, so it opens an engine of its own."""
    global _current, _opening
    _inherited.append(_current)
    _current = None
    _opening = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
