"""Takes sync tools off the event loop, one at a time, as stock ADK runs them."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from google.adk.tools import BaseTool

from .. import _adk, _engine
from .._execution.threads import SeparateThreads

_is_in_force: ContextVar[bool] = ContextVar("off_the_loop", default=False)


@contextmanager
def off_the_loop() -> Iterator[None]:
    """Within the block, each sync tool runs in a thread. That includes an inner agent's tools."""
    loop = asyncio.get_running_loop()
    one_at_a_time = asyncio.Lock()

    async def run(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        if asyncio.get_running_loop() is not loop:  # A tool or a job has a loop of its own.
            return function(**arguments)
        engine = _engine.current()
        threads = engine.threads if engine else SeparateThreads()
        async with one_at_a_time:
            return await threads.in_thread(functools.partial(function, **arguments))

    token = _is_in_force.set(True)
    try:
        with _adk.sync_tools_run_by(run):
            yield
    finally:
        _is_in_force.reset(token)


def is_sync(tool: BaseTool) -> bool:
    function = getattr(tool, "func", None)
    if not callable(function):
        return False
    return not any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def gets_a_thread(tool: BaseTool) -> bool:
    return _is_in_force.get() and is_sync(tool)
