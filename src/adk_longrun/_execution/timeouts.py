"""Keeps track of a body's own timeouts, which parking and replays would otherwise lose.

`asyncio.timeout`, `wait_for`, `wait` and `as_completed` each set a timer on the event loop. A body
runs on a loop that notes those timers, so that a later run can make one expire when it is due.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from .._core import clock
from .._core.journal import StoredTimeout

#: A loop of timeouts with no step or wait in it must not fill the journal.
_KEPT_EXPIRIES = 100
#: Two lengths this close count as equal, since each is measured on a busy machine.
_BLUR_SECONDS = 0.05

#: The timeouts of the running body. None in the library's code and inside a step.
current: ContextVar["Timeouts | None"] = ContextVar("timeouts", default=None)


@contextmanager
def outside_the_body() -> Iterator[None]:
    """A timeout that is set inside this block is not tracked as one of the body's."""
    token = current.set(None)
    try:
        yield
    finally:
        with suppress(ValueError):  # The task was left behind, and is being collected.
            current.reset(token)


@dataclass(eq=False)
class _Timeout:
    timer: StoredTimeout
    callback: Callable[[], Any]
    #: Whoever set the timeout ends it by cancelling this.
    handle: asyncio.TimerHandle | None = None
    is_due: bool = False
    #: Whether it was running when the job parked, and so keeps its deadline. Any other starts
    #: afresh after a crash, as its steps do.
    lasts: bool = False


class Timeouts:
    """A body's timeouts. One that is due expires only at `expire_due`, in the history's order."""

    def __init__(self) -> None:
        #: Called when one is due. Without it, they expire at once.
        self.on_due: Callable[[], None] | None = None
        #: How many have expired in this run.
        self.expiries = 0
        self._set: list[_Timeout] = []
        #: Those that have expired since the last moment of the history.
        self._expired: list[_Timeout] = []
        #: Those of an earlier run that this one has yet to set again.
        self._inherited: list[StoredTimeout] = []

    def add(
        self,
        seconds: float,
        callback: Callable[[], Any],
        schedule: Callable[..., asyncio.TimerHandle],
    ) -> asyncio.TimerHandle:
        timeout = _Timeout(StoredTimeout(seconds, clock.now() + seconds), callback)
        timeout.handle = handle = schedule(self._fall_due, timeout)
        self._set = [*self._running(), timeout]
        self._restore()
        return handle

    def next_deadline(self) -> float | None:
        return min((each.timer.deadline for each in self._running()), default=None)

    def due_at(self) -> float | None:
        """The deadline of the first one that is due."""
        return min((each.timer.deadline for each in self._running() if each.is_due), default=None)

    def expire_due(self) -> bool:
        """Make the first one that is due expire. False if there is none."""
        return self._expire_first(each for each in self._running() if each.is_due)

    def release(self) -> None:
        """The run is over. A task that the body has left behind keeps its timeouts."""
        self.on_due = None
        self._inherited = []
        while self.expire_due():
            pass

    # What is stored

    def take_expired(self) -> tuple[StoredTimeout, ...]:
        """The timeouts that have expired since the last call, to store with a new moment."""
        expired, self._expired = self._expired, []
        return tuple(each.timer for each in expired)

    def park(self) -> None:
        for timeout in self._running():
            timeout.lasts = True

    def lasting(self) -> tuple[StoredTimeout, ...]:
        """The timeouts whose deadlines the next run must keep."""
        running = [each for each in self._running() if each.lasts]
        expired = self._expired if running else []
        return tuple(each.timer for each in [*expired, *running])

    # What a replay does

    def repeat(self, timers: Iterable[StoredTimeout], *, or_any: bool = False) -> bool:
        """Make the next of these stored timeouts expire again.

        With `or_any`, one of another length will do.
        """
        expired = list(self._expired)
        for timer in timers:
            same = _find(timer, expired)
            if same:
                expired.remove(same)
            elif same := _find(timer, self._running()):
                return self._expire_first([same])
            elif or_any and not expired:
                return self._expire_first(self._running())
        return False

    def inherit(self, timers: Iterable[StoredTimeout]) -> None:
        """Give these deadlines to the timeouts that have been set again, or are about to be."""
        self._inherited = list(timers)
        self._restore()

    def _restore(self) -> None:
        for timer in list(self._inherited):
            same = _find(timer, [each for each in self._running() if not each.lasts])
            if same:
                self._inherited.remove(timer)
                self._bring_forward(same, timer)
        others = [each for each in self._running() if not each.lasts]
        if len(others) == len(self._inherited):  # Their lengths differ from run to run.
            for timeout in others:
                self._bring_forward(timeout, self._inherited.pop(0))

    def _bring_forward(self, timeout: _Timeout, timer: StoredTimeout) -> None:
        timeout.lasts = True
        left = timer.deadline - clock.now()
        if timer.deadline < timeout.timer.deadline:
            timeout.timer = timeout.timer._replace(deadline=timer.deadline)
            if left <= 1e-3:
                self._fall_due(timeout)
            else:
                asyncio.get_running_loop().call_later(left, self._fall_due, timeout)

    def _running(self) -> list[_Timeout]:
        return [each for each in self._set if each.handle and not each.handle.cancelled()]

    def _fall_due(self, timeout: _Timeout) -> None:
        if timeout in self._running():
            timeout.is_due = True
            (self.on_due or self.expire_due)()

    def _expire_first(self, timeouts: Iterable[_Timeout]) -> bool:
        first = min(timeouts, key=lambda each: each.timer.deadline, default=None)
        if first is None or first.handle is None:
            return False
        first.handle.cancel()
        self._expired = [*self._expired, first][-_KEPT_EXPIRIES:]
        self.expiries += 1
        first.callback()
        return True


def _find(timer: StoredTimeout, among: list[_Timeout]) -> _Timeout | None:
    """The oldest timeout of the same length, or else one with the same deadline."""
    found = [each for each in among if abs(each.timer.seconds - timer.seconds) < 1e-3]
    found += [each for each in among if abs(each.timer.seconds - timer.seconds) < _BLUR_SECONDS]
    found += [each for each in among if abs(each.timer.deadline - timer.deadline) < _BLUR_SECONDS]
    return found[0] if found else None
