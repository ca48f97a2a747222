"""Makes a replay see the outcomes of steps and waits in the same order as the first run did.

Each start and each end of a step or a wait is a "moment", with a sequence number. Outcomes are
handed to the body one at a time, in that order. So `gather`, `as_completed` and timeouts come out
the same on every replay. No new work starts until all the stored moments have been repeated.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from .._core.journal import Entry, StoredTimeout
from .timeouts import Timeouts

#: An outcome passes through nested tasks within this many turns of the event loop.
_SETTLING_TURNS = 16
#: A replay may take this much longer between two moments than the first run did.
_SLACK_SECONDS = 5
_LONGEST_GAP_SECONDS = 600


class _Moment(NamedTuple):
    """The start or the end of one entry."""

    number: int
    at: float
    entry: Entry
    is_leaving: bool

    @property
    def expired(self) -> tuple[StoredTimeout, ...]:
        return self.entry.expired[self.is_leaving]


class History:
    """The moments of one body or branch.

    `on_stuck` gets an entry that a replay fails to come to.
    """

    def __init__(
        self, entries: Iterable[Entry], timeouts: Timeouts, on_stuck: Callable[[Entry], None]
    ) -> None:
        moments = sorted(_moments(entries), key=lambda each: each.number)
        #: The number of the newest moment.
        self.count = moments[-1].number if moments else 0
        #: The name of its entry.
        self.newest = moments[-1].entry.name if moments else None
        self._timers = moments[-1].entry.timers if moments else ()
        #: Whether the order matters: two have been open at once, or a timeout or a cancel has come.
        self.has_raced = (
            bool(self._timers)
            or any(each.entry.abandoned or each.expired for each in moments)
            or any(first.is_leaving == second.is_leaving for first, second in pairwise(moments))
        )
        #: Whether new work may start.
        self.is_caught_up = not moments
        self._ahead = deque(moments)
        self._passed_at = moments[0].at if moments else 0.0
        self._timeouts = timeouts
        self._on_stuck = on_stuck
        self._entered: set[str] = set()
        self._open: set[str] = set()
        #: The ended entries whose outcomes have yet to be handed over, each with the time at which
        #: it ended.
        self._ended: dict[str, tuple[float, asyncio.Future[None]]] = {}
        self._starting: list[asyncio.Future[None]] = []
        self._changed = asyncio.Event()
        self._handing: asyncio.Task[None] | None = None
        timeouts.on_due = self._hand_out_soon

    def enter(self, name: str) -> None:
        self.has_raced |= bool(self._open)
        self._entered.add(name)
        self._open.add(name)
        self._changed.set()

    def leave(self, name: str, *, abandoned: bool) -> None:
        self.has_raced |= abandoned
        self._open.discard(name)
        self._ended.pop(name, None)
        self._changed.set()

    def next_number(self, name: str) -> int:
        self.count += 1
        self.newest = name
        return self.count

    def expected(self) -> Entry | None:
        """The entry of the next stored moment, if the body has yet to pass any."""
        while self._ahead:
            _, at, entry, is_leaving = self._ahead[0]
            is_gone = entry.abandoned and entry.name not in self._open
            if entry.name not in self._entered or (is_leaving and not is_gone):
                return entry
            self._pass(at)
        return None

    @property
    def has_outcomes(self) -> bool:
        """Whether an outcome or a timeout is about to be handed to the body."""
        return self.is_caught_up and self._is_awaited()

    async def turn(self, entry: Entry) -> None:
        """Wait until the body may have this outcome."""
        if not self.has_raced and self._take_turn(entry):
            return
        future = asyncio.get_running_loop().create_future()
        self._ended[entry.name] = (entry.ended_at or 0, future)
        await self._wait(future)

    async def wait_to_be_abandoned(self) -> None:
        """For an entry that the first run gave up on: wait until the body cancels it again."""
        await self.catch_up()
        await asyncio.get_running_loop().create_future()

    async def catch_up(self) -> None:
        """Wait until the stored history has been gone through."""
        self.is_caught_up |= not self.has_raced and not self.expected()
        if not self.is_caught_up:
            future = asyncio.get_running_loop().create_future()
            self._starting.append(future)
            await self._wait(future)

    def forget_deadlines(self) -> None:
        """Keep the stored timeouts from expiring, since the job was stopped before they did."""
        self._timers = ()

    def close(self) -> None:
        self._timeouts.release()
        if self._handing:
            self._handing.cancel()

    def _take_turn(self, entry: Entry) -> bool:
        expected = self.expected()
        if not expected:
            return True
        if expected.name != entry.name:
            return False
        self._pass(self._ahead[0].at)
        return True

    def _pass(self, at: float) -> None:
        if self._ahead.popleft().expired:
            self._timeouts.take_expired()
        self._passed_at = at

    async def _wait(self, future: "asyncio.Future[None]") -> None:
        self._hand_out_soon()
        await future

    def _hand_out_soon(self) -> None:
        self.has_raced |= self._timeouts.due_at() is not None
        if self._handing is None or self._handing.done():
            self._handing = asyncio.create_task(self._hand_out(), context=contextvars.Context())
        self._changed.set()

    async def _hand_out(self) -> None:
        while self._is_awaited():
            await settle()
            expected = self.expected()
            if not expected:
                self._hand_out_new()
            elif not await self._advance_to(expected):
                self._timeouts.release()
                return self._on_stuck(expected)
        return None

    def _hand_out_new(self) -> None:
        """Hand over the oldest outcome or timeout. If there is none, let new work start."""
        if self._timers:
            self._timeouts.inherit(self._timers)
            self._timers = ()
        name = min(self._ended, key=lambda each: self._ended[each][0], default=None)
        due_at = self._timeouts.due_at()
        if due_at is not None and (name is None or due_at < self._ended[name][0]):
            self._timeouts.expire_due()
            return
        self._timeouts.inherit(())  # Any that the body sets from now on is a new one.
        if name is not None:
            _resolve(self._ended.pop(name)[1])
            return
        self.is_caught_up = True
        starting = self._starting
        self._starting = []
        for future in starting:
            _resolve(future)

    async def _advance_to(self, expected: Entry) -> bool:
        """Take one step towards the next stored moment. False if the body never comes to it."""
        moment = self._ahead[0]
        timeouts = self._timeouts
        is_here = moment.is_leaving and expected.name in self._open
        if timeouts.repeat(moment.expired, or_any=is_here and expected.abandoned):
            return True
        if is_here and expected.name in self._ended:
            self._pass(moment.at)
            _resolve(self._ended.pop(expected.name)[1])
            return True
        if timeouts.expire_due():
            return True
        self._changed.clear()
        gap = min(max(moment.at - self._passed_at, 0), _LONGEST_GAP_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(gap + _SLACK_SECONDS):
                return await self._changed.wait()
        return not self._is_awaited()

    def _is_awaited(self) -> bool:
        self._starting = [each for each in self._starting if not each.done()]
        return bool(self._ended or self._starting) or self._timeouts.due_at() is not None


async def settle() -> None:
    """Let the body's tasks run until they have acted on the outcomes so far."""
    for _ in range(_SETTLING_TURNS):
        await asyncio.sleep(0)


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


def _moments(entries: Iterable[Entry]) -> Iterable[_Moment]:
    for entry in entries:
        if entry.entered is not None:
            yield _Moment(entry.entered, entry.began_at, entry, False)
        if entry.left is not None:
            yield _Moment(entry.left, entry.left_at or entry.ended_at or 0, entry, True)
