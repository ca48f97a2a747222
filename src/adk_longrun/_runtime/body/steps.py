"""`Job.step`: work whose value is stored, with its retries."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from ..._model import clock
from ..._model.errors import JobError
from ..._model.journal import Entry
from ..._model.record import Wait
from ..._model.values import Returned
from .. import telemetry
from . import failures, purposes
from .parking import Parking
from .replay import Replay, Unwind
from .undo import Undo, backoff

_MAX_NAME_CHARS = 200
#: How long an async step with an `undo` may go on after a cancel, to return what is to be undone.
_GRACE_SECONDS = 10

T = TypeVar("T")


def check_name(name: Any, kind: str, usage: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME_CHARS or name[0] == "#":
        raise JobError(
            f"A {kind}'s name must be 1 to {_MAX_NAME_CHARS} characters, and not begin with #. "
            f"Write {usage}."
        )
    return name


@dataclass(frozen=True)
class Step:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    retries: int
    undo: Callable[[Any], Any] | None
    repeat: bool

    def __post_init__(self) -> None:
        name = check_name(self.name, "step", 'job.step("name", function, *args)')
        if inspect.iscoroutine(self.function):
            self.function.close()
        if not callable(self.function) or not (self.undo is None or callable(self.undo)):
            raise JobError(f"Step {name!r} takes a function and its arguments, not a call of it.")
        if not isinstance(self.retries, int) or self.retries < 0:
            raise JobError(f"retries must be a whole number of 0 or more, not {self.retries!r}.")


class Steps:
    def __init__(self, replay: Replay, parking: Parking, undo: Undo) -> None:
        self._replay, self._parking, self._undo = replay, parking, undo
        self._names: set[str] = set()
        self._tries: set[asyncio.Task[Any]] = set()

    async def run(self, step: Step) -> Any:
        replay, name = self._replay, step.name
        if name in self._names:
            replay.fail(f"Two steps are named {name!r}. In a loop, put the index in the name.")
        self._names.add(name)
        returned = Returned(step.function, f"value of step {name!r}")
        purpose, is_stored = purposes.of_step(step.function), name in replay.entries
        new = Entry(name=name, kind="step", purpose=purpose, began_at=clock.now())
        with replay.operation(new) as entry:
            if replay.undoing:
                await self._undo.reached(entry, self._undo.of_step(name, step.undo, returned))
            if entry.abandoned:
                await replay.history.never()
            if entry.ended:
                return await replay.give(name, returned.load, live=False)
            await replay.begin(entry)
            if is_stored and entry.is_cut_off and not step.repeat:
                await replay.save(name, once=True)
                replay.fail(
                    f"Step {name!r} was interrupted, and is not safe to repeat. "
                    "It may have partly run."
                )
            error = await self._tried_to_the_end(step, returned)
            try:
                return await replay.give(name, returned.load, live=True)
            except Exception as stored_error:
                if error and (isinstance(error, JobError) or not replay.restartable):
                    raise error from error.__cause__
                # The body must handle the error as a replay will give it, and is best tested so.
                raise stored_error from error

    def at_work(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that keeps the job from parking, and that `finish` waits for."""
        self._tries.add(task := asyncio.create_task(work))
        self._parking.active_steps += 1
        task.add_done_callback(self._tried)
        return task

    async def finish(self) -> None:
        """Wait for the steps that the body has left behind, so that their values are stored."""
        if self._tries:
            await asyncio.wait(self._tries)

    async def _tried_to_the_end(self, step: Step, returned: Returned) -> BaseException | None:
        error = None
        while not (entry := self._replay.entries[step.name]).ended:
            if entry.until is not None:
                wait = Wait(kind="retry", entry=entry.name, until=entry.until)
                await self._parking.pause(wait, since=clock.now())
            error = await self._guarded(step, returned)
        return error

    async def _guarded(self, step: Step, returned: Returned) -> BaseException | None:
        """One try. A cancel does not cut it short if it is on a thread or has an `undo`."""
        task = self.at_work(self._try(step, returned))
        try:
            error = await asyncio.shield(task)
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
        return error

    def _tried(self, task: asyncio.Task[Any]) -> None:
        self._tries.discard(task)
        self._parking.active_steps -= 1
        self._parking.wake()

    async def _try(self, step: Step, returned: Returned) -> BaseException | None:
        replay, name = self._replay, step.name
        replay.update(name, until=None, undoable=step.undo is not None, once=not step.repeat)
        has_attached, replay.tally.has_attached = replay.tally.has_attached, False
        try:
            # A later run must know that it had begun, and what had led the body to it.
            if step.undo or not step.repeat or replay.history.has_raced or has_attached:
                await replay.save()
            try:
                with telemetry.span(f"step {name}"):
                    value = returned.store(await replay.call(name, step.function, *step.args))
            except Exception as error:
                await replay.save(name, **self._failed(step, error))
                return error
            if name in replay.tally.saw_the_stop and not step.undo:
                raise asyncio.CancelledError  # It may have returned early, with half its work done.
            await replay.save(name, state="done", value=value)
        except (SystemExit, KeyboardInterrupt, Unwind) as error:
            return error  # Raised inside a task, the first two would stop the event loop.
        return None

    def _failed(self, step: Step, error: Exception) -> dict[str, Any]:
        tries, secrets = self._replay.entries[step.name].failed_tries + 1, self._replay.secrets
        if isinstance(error, JobError) or tries > step.retries:
            failure = failures.freeze(error, secrets)
            return {"failed_tries": tries, "state": "failed", "failure": failure}
        pause, cause = backoff(tries), failures.cause_of(error, secrets)
        self._replay.tally.log(f"Step {step.name} failed. Trying again in {pause} s. {cause}")
        return {"failed_tries": tries, "until": clock.now() + pause}
