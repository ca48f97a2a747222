"""Lets a step or a wait pause: in place if the pause is short, and otherwise by parking the job.

A parked job holds no thread or task. Its run ends, and it is replayed when its wait is over.
"""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from .._core import clock
from .._core.journal import RunOutcome
from .._core.record import Wait
from .history import settle
from .replay import Replay

#: A wait that would last longer parks the job.
IN_PLACE_SECONDS = 3.0


class Parking:
    def __init__(self, replay: Replay) -> None:
        #: How many signals have ever come.
        self.signals = 0
        #: How many steps are running. The job cannot park while any is.
        self.active_steps = 0
        #: The number of the last signal for each branch's tag, and under "" for the whole job.
        self.signalled: dict[str, int] = {}
        #: The `Parking` of each running branch, by tag.
        self.branches: dict[str, Parking] = {}
        self._replay = replay
        self._paused: dict[asyncio.Event, tuple[Wait, int | None]] = {}

    async def pause(
        self,
        wait: Wait,
        since: float,
        signals_seen: int | None = None,
        is_over: Callable[[], bool] = bool,
    ) -> None:
        """Return at `wait.until`, at a signal after `signals_seen`, or once `is_over()`."""
        replay = self._replay
        until = math.inf if wait.until is None else wait.until
        is_long = bool(wait.question) or until > since + IN_PLACE_SECONDS
        may_park = is_long and replay.restartable and not (replay.is_bare or replay.is_ending)
        changed = asyncio.Event()
        self._paused[changed] = (wait, signals_seen)
        try:
            while (signals_seen is None or self.signals <= signals_seen) and not is_over():
                changed.clear()
                left = until - clock.now()
                if left <= 1e-3:
                    return
                if may_park and not self.active_steps:
                    await self._park_if_idle(changed)
                else:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(None if left == math.inf else left):
                            await changed.wait()
        finally:
            del self._paused[changed]

    @contextmanager
    def prevented(self) -> Iterator[None]:
        """Keep the job from parking inside this block."""
        self.active_steps += 1
        try:
            yield
        finally:
            self.active_steps -= 1
            self.wake()

    def wake(self) -> None:
        """Have the paused operations look again, after a signal or a step.

        Call it on the body's loop.
        """
        for changed in self._paused:
            changed.set()
        for tag, branch in self.branches.items():
            branch.signals = self.last_signal(tag)
            branch.wake()

    def last_signal(self, tag: str) -> int:
        """The number of the last signal that this branch could receive."""
        return max(self.signalled.get(tag, 0), self.signalled.get("", 0))

    async def _park_if_idle(self, changed: asyncio.Event) -> None:
        replay = self._replay
        count = self._replay.history.count
        await settle()
        replay.timeouts.park()
        if replay.has_unsaved and replay.history.is_caught_up:
            await replay.save()
            return
        has_moved = changed.is_set() or count != replay.history.count
        if has_moved or self.active_steps or replay.history.has_outcomes:
            return
        # Beside the one wait that a job can have, steps may be waiting to be tried again, and an
        # inner agent may have a question.
        wait, signals_seen = max(
            self._paused.values(), key=lambda each: (each[0].kind == "ask", each[0].kind != "retry")
        )
        times = [each.until for each, _ in self._paused.values()]
        times.append(replay.timeouts.next_deadline())
        wait = wait.but(until=min(filter(None, times), default=None))
        replay.end(RunOutcome(kind="parked", wait=wait, signals_seen=signals_seen or 0))
