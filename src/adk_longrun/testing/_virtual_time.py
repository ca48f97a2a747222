"""An event loop whose clock jumps to the next timer whenever there is nothing else to do."""

import asyncio
import functools
import selectors
import time
from collections.abc import Callable, Coroutine
from datetime import datetime
from typing import Any, ParamSpec, TypeVar, overload

from .. import _engine
from .._core import clock
from .._execution.threads import WatchingLoop

P = ParamSpec("P")
T = TypeVar("T")


@overload
def virtual_time(test: Callable[P, Coroutine[Any, Any, T]], /) -> Callable[P, T]: ...
@overload
def virtual_time(
    *, start: datetime
) -> Callable[[Callable[P, Coroutine[Any, Any, T]]], Callable[P, T]]: ...
def virtual_time(test: Any = None, /, *, start: datetime | None = None) -> Any:
    """Make an async function a sync one that runs in virtual time, with jobs held in memory.

    `asyncio.sleep`, waits, check-ins and deadlines then take no real time, in async job bodies
    too. While a sync body or `asyncio.to_thread` is at work, time passes at its real speed.
    Use in-memory sessions, and no sockets or subprocesses: the clock does not wait for those.

    Args:
        start: The date and time at which jobs and timers begin, by default the real one.
    """
    if test is None:
        return functools.partial(virtual_time, start=start)

    @functools.wraps(test)
    def run(*args: Any, **kwargs: Any) -> Any:
        from google.adk.platform import time as adk_time

        from .._engine.memory import memory_engine

        loop = _Loop()
        began = start.timestamp() if start else time.time()
        real = clock.source
        clock.source = lambda: began + loop.time()
        adk_time.set_time_provider(_rising(clock.now))
        try:
            with (
                _engine.using(memory_engine()),
                asyncio.Runner(loop_factory=lambda: loop) as runner,
            ):
                return runner.run(test(*args, **kwargs))
        finally:
            clock.source = real
            adk_time.reset_time_provider()

    return run


def _rising(now: Callable[[], float]) -> Callable[[], float]:
    """ADK orders events by their times, so no two may be equal."""
    last = 0.0

    def later() -> float:
        nonlocal last
        last = max(now(), last + 1e-6)
        return last

    return later


async def restart(*, orderly: bool = False, down_seconds: float = 0) -> None:
    """In virtual time, crash the process that runs the jobs, and start another.

    Running bodies are stopped. A restartable one then replays, and any other fails as interrupted.

    Args:
        orderly: Stop as a deploy does, which uses up no attempt.
        down_seconds: How long no process runs jobs.
    """
    from .._engine.memory import VirtualHost

    engine = _engine.current()
    if not (engine and isinstance(engine.host, VirtualHost)):
        raise RuntimeError("restart() works only in a test that has @virtual_time.")
    await engine.host.restart(orderly, down_seconds)


class _Selector(selectors.DefaultSelector):
    now = 0.0
    busy_threads = 0

    def select(self, timeout: float | None = None) -> Any:
        if self.busy_threads or timeout is None:
            began = time.perf_counter()
            ready = super().select(timeout)
            self.now += time.perf_counter() - began
        elif not (ready := super().select(0)):
            self.now += timeout
        return ready


class _Loop(WatchingLoop, asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._time = _Selector()
        super().__init__(self._time)
        # asyncio runs a timer early by up to one tick of the system's clock: 16 ms on Windows.
        # A tick that is lost in the rounding of a year's seconds would never run it.
        self._clock_resolution = 1e-7

    def time(self) -> float:
        return self._time.now

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        future = super().run_in_executor(executor, func, *args)
        self._time.busy_threads += 1
        future.add_done_callback(self._thread_done)
        return future

    async def shutdown_default_executor(self, *timeout: Any) -> None:
        self._time.busy_threads += 1  # Or its timeout would pass before the threads could end.
        await super().shutdown_default_executor(*timeout)

    def _thread_done(self, _: object) -> None:
        self._time.busy_threads -= 1
