"""`Job.step`: work whose value is stored, with its retries."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..._model import clock
from ..._model.errors import JobError
from ..._model.journal import Entry
from ..._model.record import Wait
from ..._model.values import Returned
from .. import telemetry
from . import failures
from .replay import Replay, Unwind
from .undo import Undo, backoff

_MAX_NAME_CHARS = 200
#: How long an async step with an `undo` may go on after a cancel, to return what is to be undone.
_GRACE_SECONDS = 10


@dataclass(frozen=True)
class Step:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    retries: int
    undo: Callable[[Any], Any] | None
    repeat: bool

    def __post_init__(self) -> None:
        name = self.name
        if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME_CHARS or name[0] == "#":
            raise JobError(
                f"A step's name must be 1 to {_MAX_NAME_CHARS} characters, and not begin with #. "
                'Write job.step("name", function, *args).'
            )
        if inspect.iscoroutine(self.function):
            self.function.close()
        if not callable(self.function) or not (self.undo is None or callable(self.undo)):
            raise JobError(f"Step {name!r} takes a function and its arguments, not a call of it.")
        if not isinstance(self.retries, int) or self.retries < 0:
            raise JobError(f"retries must be a whole number of 0 or more, not {self.retries!r}.")


class Steps:
    def __init__(self, replay: Replay, undo: Undo) -> None:
        self._replay, self._undo = replay, undo
        self._names: set[str] = set()
        self._tries: set[asyncio.Task[Any]] = set()

    async def run(self, step: Step) -> Any:
        replay = self._replay
        if step.name in self._names:
            replay.fail(f"Two steps are named {step.name!r}. In a loop, put the index in the name.")
        self._names.add(step.name)
        returned = Returned(step.function, f"value of step {step.name!r}")
        entry = replay.find(step.name, "step")
        if replay.undoing:
            await self._undo.reached(entry, step.undo, returned)
        if entry and entry.ended:
            return replay.give(entry, returned.load, live=False)
        if entry and entry.until is None and not step.repeat:
            replay.fail(
                f"Step {step.name!r} was interrupted, and is not safe to repeat. "
                "It may have partly run."
            )
        replay.begin(entry)
        entry = entry or Entry(name=step.name, kind="step", began_at=clock.now())
        while True:
            if entry.until is not None:
                wait = Wait(kind="retry", entry=entry.name, until=entry.until)
                await replay.pause(wait, since=clock.now())
            entry, error = await self._guarded(step, entry, returned)
            if error and entry.failure:
                replay.tally.operation_ended(live=True)
                if isinstance(error, JobError) or not replay.restartable:
                    raise error
                # The body must handle the error as a replay will give it, and is best tested so.
                raise failures.thaw(entry.failure) from error
            if entry.ended:
                return replay.give(entry, returned.load, live=True)

    async def finish(self) -> None:
        """Wait for the steps that the body has left behind, so that their values are stored."""
        if self._tries:
            await asyncio.wait(self._tries)

    async def _guarded(
        self, step: Step, entry: Entry, returned: Returned
    ) -> tuple[Entry, BaseException | None]:
        """One try. A cancel does not cut it short if it is on a thread or has an `undo`."""
        task = asyncio.create_task(self._try(step, entry, returned))
        self._tries.add(task)
        self._replay.active_steps += 1
        task.add_done_callback(self._tried)
        try:
            entry, error = await asyncio.shield(task)
        except asyncio.CancelledError:
            is_async = task not in self._replay.on_threads
            if step.undo and is_async:
                task.get_loop().call_later(_GRACE_SECONDS, task.cancel)
            # A stopped job waits for its thread. If the body itself gave up on it, nobody does.
            elif not step.undo and (is_async or not self._replay.tally.stop_reason):
                task.cancel()
            raise
        if error and not isinstance(error, Exception):
            raise error
        return entry, error

    def _tried(self, task: asyncio.Task[Any]) -> None:
        self._tries.discard(task)
        self._replay.active_steps -= 1
        self._replay.wake()

    async def _try(
        self, step: Step, entry: Entry, returned: Returned
    ) -> tuple[Entry, BaseException | None]:
        replay = self._replay
        entry = entry.but(until=None, undoable=step.undo is not None)
        try:
            if entry.undoable or not step.repeat:  # A later run must know that it had begun.
                entry = await replay.save(entry)
            try:
                with telemetry.span(f"step {step.name}"):
                    value = returned.store(await replay.call(step.function, *step.args))
            except Exception as error:
                return await replay.save(self._failed(step, entry, error)), error
            return await replay.save(entry.but(state="done", value=value)), None
        except (SystemExit, KeyboardInterrupt, Unwind) as error:
            # Raised inside a task, the first two would stop the event loop.
            return entry, error

    def _failed(self, step: Step, entry: Entry, error: Exception) -> Entry:
        entry = entry.but(failed_tries=entry.failed_tries + 1)
        secrets = self._replay.secrets
        if isinstance(error, JobError) or entry.failed_tries > step.retries:
            return entry.but(state="failed", failure=failures.freeze(error, secrets))
        pause, cause = backoff(entry.failed_tries), failures.cause_of(error, secrets)
        self._replay.tally.log(f"Step {step.name} failed. Trying again in {pause} s. {cause}")
        return entry.but(until=clock.now() + pause)
