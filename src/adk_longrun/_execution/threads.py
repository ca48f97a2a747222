"""Where users' code runs, so that it cannot stall the engine.

Each sync body has a thread. Async bodies share one event loop, which the engine does not use.
"""

import asyncio
import contextvars
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from . import finally_blocks, timeouts, variables


class WatchingLoop(asyncio.BaseEventLoop):
    """The event loop of async bodies. It reports their timeouts, turns and tasks to the replay."""

    def call_at(  # type: ignore[override]
        self,
        when: float,
        callback: Callable[..., Any],
        *args: Any,
        context: contextvars.Context | None = None,
    ) -> asyncio.TimerHandle:
        """Hand a body's timeout to `Timeouts`, so that it survives parking."""
        of_body = timeouts.current.get()
        module = getattr(callback, "__module__", None)
        if of_body is None or module not in ("asyncio.timeouts", "asyncio.tasks"):
            return super().call_at(when, callback, *args, context=context)
        schedule = partial(super().call_at, when, context=context)
        return of_body.add(when - self.time(), partial(callback, *args), schedule)

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., Any], *args: Any, context: contextvars.Context | None = None
    ) -> asyncio.Handle:
        """Mark each turn of a body, so that no step is blamed for the body's own changes."""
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


_BLOCKED_SECONDS = 1.0

logger = logging.getLogger("adk_longrun")
T = TypeVar("T")

#: The name of the job function that the current code belongs to.
running: contextvars.ContextVar[str] = contextvars.ContextVar("running")


class Threads:
    """Runs bodies on the caller's own loop and thread pool, for virtual time and a bare `Job`."""

    def in_thread(self, work: Callable[[], T]) -> Awaitable[T]:
        return asyncio.to_thread(_without_stop_iteration, work)

    def on_loop(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        return asyncio.create_task(work)


class SeparateThreads(Threads):
    """Runs each sync body on a thread of its own, and async bodies on the shared loop."""

    def in_thread(self, work: Callable[[], T]) -> Awaitable[T]:
        # A pool's threads are joined at exit, and a body may run for hours.
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(_without_stop_iteration(work))
            except BaseException as error:
                future.set_exception(error)

        in_context = contextvars.copy_context().run
        threading.Thread(target=in_context, args=[run], name="longrun-job", daemon=True).start()
        return asyncio.wrap_future(future)

    def on_loop(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, _shared.loop()))


def _without_stop_iteration(work: Callable[[], T]) -> T:
    try:
        return work()
    except StopIteration as error:  # A future cannot carry this one.
        raise RuntimeError("The function raised StopIteration.") from error


class _SharedLoop:
    """The loop of the async bodies.

    It lasts as long as the process, as users' clients are bound to it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._asked_at: float | None = None
        self._warned = False
        #: The function that each task was made for.
        self.owners: weakref.WeakKeyDictionary[asyncio.Task[Any], str] = weakref.WeakKeyDictionary()

    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                loop = BodyLoop()
                loop.set_task_factory(self._new_task)
                threading.Thread(
                    target=self._run, args=[loop], name="longrun-bodies", daemon=True
                ).start()
                self._loop = loop  # Only now, since a thread can fail to start.
            return self._loop

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            with suppress(BaseException):  # A body's task called sys.exit(), or stopped the loop.
                loop.run_forever()

    def _new_task(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        task = asyncio.Task(work, loop=loop, **options)
        self.owners[task] = running.get("A job")
        return task

    def warn_if_blocked(self) -> None:
        if self._loop is None:
            return
        if self._asked_at is None:
            self._asked_at = time.monotonic()
            self._warned = False
            self._loop.call_soon_threadsafe(setattr, self, "_asked_at", None)
        elif not self._warned and time.monotonic() - self._asked_at > _BLOCKED_SECONDS:
            task = asyncio.current_task(self._loop)
            if task is not None:
                self._warned = True
                logger.warning(
                    "%s blocks the event loop that async jobs share. Make it a plain `def`, or "
                    "move the blocking call into job.step or asyncio.to_thread.",
                    self.owners.get(task, "A job"),
                )


_shared = _SharedLoop()


def warn_if_blocked() -> None:
    """Call it a few times a second."""
    _shared.warn_if_blocked()


def _forget_loop() -> None:
    global _shared
    _shared = _SharedLoop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_loop)
