"""The event loop that async bodies run on. It notes what a body does through asyncio."""

import asyncio
import contextvars
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from . import finally_blocks, timeouts, variables


class WatchingLoop(asyncio.BaseEventLoop):
    def call_at(  # type: ignore[override]
        self,
        when: float,
        callback: Callable[..., Any],
        *args: Any,
        context: contextvars.Context | None = None,
    ) -> asyncio.TimerHandle:
        """A timeout that the body sets must outlast parking."""
        of_body = timeouts.current.get()
        module = getattr(callback, "__module__", None)
        if of_body is None or module not in ("asyncio.timeouts", "asyncio.tasks"):
            return super().call_at(when, callback, *args, context=context)
        schedule = partial(super().call_at, when, context=context)
        return of_body.add(when - self.time(), partial(callback, *args), schedule)

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., Any], *args: Any, context: contextvars.Context | None = None
    ) -> asyncio.Handle:
        """A change to a variable during a turn of the body is no step's doing."""
        of_body = variables.current.get() if context is None else context.get(variables.current)
        if of_body is None:
            return super().call_soon(callback, *args, context=context)
        return super().call_soon(of_body.run_body, callback, *args, context=context)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        """A task that clean-up code starts is clean-up code too."""
        if timeouts.current.get() and (cause := finally_blocks.cause()):
            options["context"] = options.get("context") or contextvars.copy_context()
            options["context"].run(finally_blocks.inherited.set, cause)
        return super().create_task(coro, **options)


if sys.platform == "win32":

    class BodyLoop(WatchingLoop, asyncio.ProactorEventLoop): ...
else:

    class BodyLoop(WatchingLoop, asyncio.SelectorEventLoop): ...
