"""The journal of one run of a body: what steps and waits share."""

import asyncio
import inspect
import itertools
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

from ..._model import clock
from ..._model.errors import JobError
from ..._model.journal import Entry, Outcome
from ..._model.record import Wait
from . import failures
from .channel import Brief, Channel
from .places import Places
from .secrets import Secrets
from .tally import Tally

MAX_ENTRIES = 10_000
MAX_JOURNAL_BYTES = 16 << 20
#: A wait that would last longer parks the job.
IN_PLACE_SECONDS = 3.0

#: The journal, if any, whose step or check the current code is part of.
_inside: ContextVar["Replay | None"] = ContextVar("inside", default=None)


class Unwind(BaseException):
    """Ends this run of the body, which is parked or has nothing left to undo. Let it pass."""


class Replay:
    """With no `brief`, it serves a bare `Job`, which stores nothing and never parks."""

    def __init__(
        self,
        tally: Tally,
        secrets: Secrets,
        places: Places,
        brief: Brief | None = None,
        channel: Channel | None = None,
    ) -> None:
        self.tally, self.secrets = tally, secrets
        self.is_bare = brief is None
        self.restartable = brief is None or brief.restartable
        self.undoing = bool(brief and brief.undo)
        self.entries = {entry.name: entry for entry in brief.entries} if brief else {}
        #: The task of the async body.
        self.task: asyncio.Task[Any] | None = None
        #: Set once the run has an outcome, whatever the body goes on to return.
        self.outcome: Outcome | None = None
        self.signals = 0
        self.active_steps = 0
        #: The tasks that are waiting for a thread, which no cancel can stop.
        self.on_threads: set[asyncio.Task[Any] | None] = set()
        self._places, self._channel = places, channel
        self._last_stored = max((each.position for each in self.entries.values()), default=0)
        self._positions = itertools.count(self._last_stored + 1)
        self._bytes = sum(len(json.dumps(each.value)) for each in self.entries.values())
        self._changed: set[asyncio.Event] = set()
        tally.replaying, tally.undoing = bool(self.entries), self.undoing

    def admit(self, what: str, *, replays: bool) -> None:
        """Refuse an operation where it cannot work. With `replays`, only a restartable job can."""
        if _inside.get() is self:
            raise JobError(f"{what} cannot be used inside a step or a check. Call it in the body.")
        if self.is_bare:
            return
        try:
            is_async = self.task is not None and self.task.get_loop() is asyncio.get_running_loop()
        except RuntimeError:
            is_async = False
        if not is_async:
            raise JobError(f"{what} needs an async body. Write the job with `async def`.")
        if replays and not self.restartable:
            raise JobError(f"{what} replays the body from its top, so it needs restartable=True.")

    def find(self, name: str, kind: str) -> Entry | None:
        """The stored entry of the operation that the body has come to."""
        if self.outcome:
            raise Unwind
        entry = self.entries.get(name)
        if entry and entry.kind != kind:
            self.fail(
                f"The job's wait {name} was {entry.kind} and is now {kind}, on its replay. "
                "A body must come to the same waits in the same order, so put what can vary "
                "in a step."
            )
        return entry

    def begin(self, stored: Entry | None) -> None:
        """An operation is about to do real work."""
        if self.tally.stop_reason:
            raise asyncio.CancelledError
        if not stored and len(self.entries) >= MAX_ENTRIES:
            self.fail(f"The job has had {MAX_ENTRIES:,} steps and waits, which is the limit.")
        self.tally.operation_began()
        if stored and (stored.kind != "step" or stored.until is not None):
            self.tally.resume_log()

    def give(self, entry: Entry, load: Callable[[Any], Any], *, live: bool) -> Any:
        """What an operation that has ended gives to the body."""
        self.tally.operation_ended(live=live)
        if entry.position >= self._last_stored and not self.undoing:
            self.tally.replaying = False
        if entry.failure:
            raise failures.thaw(entry.failure)
        return load(entry.value)

    async def save(self, entry: Entry) -> Entry:
        if entry.state in ("done", "failed") and entry.ended_at is None:
            self._bytes += len(json.dumps(entry.value))
            if self._bytes > MAX_JOURNAL_BYTES:
                self.fail(f"The job's steps hold over {MAX_JOURNAL_BYTES:,} bytes, the limit.")
            entry = entry.but(ended_at=clock.now())
        if entry.name not in self.entries:
            entry = entry.but(position=next(self._positions))
        stored = await self._channel.save(entry) if self._channel else entry
        if stored is None:  # The job has been stopped, or has moved to another process.
            raise asyncio.CancelledError
        self.entries[entry.name] = stored
        return stored

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a user's function, sync or async, as part of an operation."""
        token = _inside.set(self)
        try:
            if inspect.iscoroutinefunction(function):
                return await function(*args)
            self.on_threads.add(asyncio.current_task())
            value = await self._places.in_thread(partial(function, *args))
            self.on_threads.discard(asyncio.current_task())
            if inspect.iscoroutine(value) and self.tally.stop_reason and not self.undoing:
                value.close()
                raise asyncio.CancelledError
            return await value if inspect.isawaitable(value) else value
        finally:
            self.on_threads.discard(asyncio.current_task())
            _inside.reset(token)

    async def pause(self, wait: Wait, since: float, signals_seen: int | None = None) -> None:
        """Go on at `wait.until`, or at a signal after `signals_seen`. Park if that is far off."""
        until = math.inf if wait.until is None else wait.until
        is_long = wait.question or until > since + IN_PLACE_SECONDS
        while (left := until - clock.now()) > 1e-3:
            if signals_seen is not None and self.signals > signals_seen:
                return
            if is_long and self.restartable and not self.is_bare and not self.active_steps:
                self.tally.stop("parked")
                self.end(Outcome(kind="parked", wait=wait, signals_seen=signals_seen or 0))
            with self._listening() as changed, suppress(TimeoutError):
                async with asyncio.timeout(None if left == math.inf else left):
                    await changed.wait()

    def wake(self) -> None:
        """A signal has come or a step has ended. Call it on the body's loop."""
        for changed in self._changed:
            changed.set()

    @contextmanager
    def _listening(self) -> Iterator[asyncio.Event]:
        self._changed.add(changed := asyncio.Event())
        try:
            yield changed
        finally:
            self._changed.discard(changed)

    def fail(self, message: str) -> NoReturn:
        """Fail the job in a way that the body cannot catch and ignore."""
        if self.is_bare or self.undoing:
            raise JobError(message)
        self.end(Outcome(kind="failed", error=message))

    def end(self, outcome: Outcome) -> NoReturn:
        self.outcome = self.outcome or outcome
        if self.task and self.task is not asyncio.current_task():
            self.task.cancel()
        raise Unwind
