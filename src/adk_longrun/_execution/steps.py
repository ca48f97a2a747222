"""`Job.step`: work whose value is stored, with its retries."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from .._core import clock
from .._core.errors import JobError
from .._core.journal import StepEntry
from .._core.limits import RateLimit
from .._core.record import Wait
from .._core.values import ReturnCodec
from . import failures, purposes, telemetry, variables
from .cleanup import CLEANUP_SECONDS, Cleanup
from .finally_blocks import Cause, Unwind
from .pacing import Pacer, check_limit, retry_pause
from .parking import Parking
from .replay import Replay
from .undo import Undo
from .variables import Captures

_MAX_NAME_CHARS = 200
#: How long an async step with an `undo` may go on after a cancel, to return what is to be undone.
_GRACE_SECONDS = 10
_NOT_REPEATED = "Step {!r} was interrupted, and is not safe to repeat. It may have partly run."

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
    """The arguments of one call of `job.step`."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    retries: int
    undo: Callable[[Any], Any] | None
    repeat: bool
    limit: RateLimit | None
    #: Set if it is part of the body's clean-up.
    cleanup: Cause | None
    captures: Captures = field(default_factory=Captures)

    def __post_init__(self) -> None:
        name = check_name(self.name, "step", 'job.step("name", function, *args)')
        if inspect.iscoroutine(self.function):
            self.function.close()
        if not callable(self.function) or not (self.undo is None or callable(self.undo)):
            raise JobError(f"Step {name!r} takes a function and its arguments, not a call of it.")
        check_limit(self.limit)
        if not isinstance(self.retries, int) or self.retries < 0:
            raise JobError(f"retries must be a whole number of 0 or more, not {self.retries!r}.")


class Steps:
    """Runs the steps of one body or branch."""

    def __init__(self, replay: Replay, parking: Parking, undo: Undo, cleanup: Cleanup) -> None:
        self._replay = replay
        self._parking = parking
        self._undo = undo
        self._cleanup = cleanup
        self._names: set[str] = set()
        self._tries: set[asyncio.Task[Any]] = set()

    async def run(self, step: Step) -> Any:
        replay = self._replay
        name = step.name
        if name in self._names:
            replay.fail(f"Two steps are named {name!r}. In a loop, put the index in the name.")
        self._names.add(name)
        codec = ReturnCodec(step.function, f"value of step {name!r}")
        new = self._entry_of(step)
        stored = replay.entries.get(name)
        is_history = stored and stored.entered is not None and (stored.ended or stored.abandoned)
        if step.cleanup and replay.is_ending and not is_history:
            cleaning_up = partial(
                self._clean_up, replace(step, undo=None, captures=Captures()), new, codec
            )
            return await self._cleanup.run_step(name, cleaning_up)
        protecting = self._cleanup.protecting(name) if step.cleanup else nullcontext()
        with protecting, replay.operation(new) as entry:
            if replay.undoing:
                await self._undo.reached(entry, self._undo.of_step(name, step.undo, codec))
            elif replay.cleaning_up:
                await self._cleanup.reached(entry)
            if entry.abandoned:
                await replay.history.wait_to_be_abandoned()
            self._refuse_changed_variable(entry)
            if entry.ended:
                return await replay.hand_over(name, codec.load, live=False)
            await replay.begin(entry)
            if stored and entry.is_cut_off and not step.repeat:
                await replay.save(name, once=True)
                replay.fail(_NOT_REPEATED.format(name))
            if step.cleanup == "error":
                replay.run_state.note_cleanup()
                replay.update(name, cleanup=True)
            error = await self._try_until_ended(step, codec)
            self._refuse_changed_variable(self._stored(name))
            try:
                return await replay.hand_over(name, codec.load, live=True)
            except Exception as stored_error:
                if error and (isinstance(error, JobError) or not replay.restartable):
                    raise error from error.__cause__
                # Raise the error as a replay will rebuild it, so that both runs behave the same.
                raise stored_error from error

    def _entry_of(self, step: Step) -> StepEntry:
        captured = step.captures.values
        secrets = self._replay.secrets
        return StepEntry(
            name=step.name,
            purpose=purposes.of_function(step.function),
            arguments=purposes.of_arguments(step.function, step.args, captured, secrets),
            began_at=clock.now(),
        )

    def _stored(self, name: str) -> StepEntry:
        return self._replay.entry(name, StepEntry)

    def _refuse_changed_variable(self, entry: StepEntry) -> None:
        if entry.changed and not self._replay.after_stop:
            self._replay.fail(variables.advice(f"Step {entry.name!r}", entry.changed))

    async def _clean_up(self, step: Step, new: StepEntry, codec: ReturnCodec) -> Any:
        """Run a step of a job that is ending.

        It is found by name, and is not part of the history.
        """
        replay = self._replay
        name = step.name
        stored = replay.recall(name)
        if not stored:
            replay.add(new)
        elif stored.entered is not None:  # It had begun before the stop.
            replay.history.enter(name)
            replay.history.leave(name, abandoned=False)
        if isinstance(stored, StepEntry) and stored.is_cut_off and stored.once:
            raise JobError(_NOT_REPEATED.format(name))
        if not stored or stored.state != "done":
            replay.run_state.note_cleanup()
            replay.update(name, cleanup=True, state="began", failure=None, failed_tries=0)
            error = await self._try_until_ended(step, codec)
            if error:
                raise error
        return codec.load(replay.entries[name].value)

    def start_task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that keeps the job from parking, and that `finish` waits for."""
        task = asyncio.create_task(work)
        self._tries.add(task)
        self._parking.active_steps += 1
        task.add_done_callback(self._on_task_done)
        return task

    async def finish(self) -> None:
        """Wait for the steps that the body has left behind, so that their values are stored."""
        if self._tries:
            await asyncio.wait(self._tries)

    async def _try_until_ended(self, step: Step, codec: ReturnCodec) -> BaseException | None:
        error = None
        pacer = Pacer(self._replay, step.limit, step.name)
        while not (entry := self._stored(step.name)).ended and not entry.changed:
            if entry.until is not None:
                reason = pacer.reason if entry.waits_for_turn else None
                wait = Wait(kind="retry", entry=entry.name, until=entry.until, reason=reason)
                await self._parking.pause(wait, since=clock.now())
            if step.limit and (turn_at := await self._ask_for_turn(pacer)):
                self._replay.update(step.name, until=turn_at, waits_for_turn=True)
            else:
                error = await self._try_once(step, codec, pacer)
        return error

    async def _ask_for_turn(self, pacer: Pacer) -> float | None:
        with self._parking.prevented():
            return await pacer.ask()

    async def _try_once(self, step: Step, codec: ReturnCodec, pacer: Pacer) -> BaseException | None:
        """Make one try.

        A cancel lets it finish if it is on a thread, has an `undo`, or cleans up.
        """
        replay = self._replay
        was_interrupted = replay.interrupted_by is not None
        task = self.start_task(self._try(step, codec, pacer))
        try:
            error = await asyncio.shield(task)
        except asyncio.CancelledError:
            is_async = task not in replay.on_threads
            is_the_stop = not was_interrupted and replay.interrupted_by in ("cancelled", "deadline")
            if step.cleanup and is_the_stop:
                task.get_loop().call_later(CLEANUP_SECONDS, task.cancel)
            elif step.undo and is_async:
                task.get_loop().call_later(_GRACE_SECONDS, task.cancel)
            # A stopped job waits for a step's thread, but a step that the body gave up on is
            # dropped.
            elif not step.undo and (is_async or step.cleanup or not replay.run_state.stop_reason):
                task.cancel()
            raise
        if error and not isinstance(error, Exception):
            raise error
        return error

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tries.discard(task)
        self._parking.active_steps -= 1
        self._parking.wake()

    async def _try(self, step: Step, codec: ReturnCodec, pacer: Pacer) -> BaseException | None:
        replay = self._replay
        name = step.name
        replay.update(name, until=None, waits_for_turn=False)
        replay.update(name, undoable=step.undo is not None, once=not step.repeat)
        replay.journal.has_undo |= step.undo is not None
        has_attached = replay.run_state.has_attached
        replay.run_state.has_attached = False
        try:
            # In these cases a later run must know that the step had begun, and what came before it.
            if self._stored(name).cleanup:
                await replay.save(name)
            elif step.undo or not step.repeat or replay.history.has_raced or has_attached:
                await self._save_beginning(name)
            await pacer.confirm()
            try:
                watching = replay.variables.watching(step.captures.changeable)
                with watching as watch, telemetry.span(f"step {name}"):
                    value = codec.store(await replay.call(name, step.function, *step.args))
            except Exception as error:
                failed = self._failed(step, error, await pacer.note_failure(error))
                await replay.save(name, changed=watch.changed, **failed)
                return error
            if name in replay.run_state.saw_the_stop and not (step.undo or step.cleanup):
                raise asyncio.CancelledError  # It may have returned early, with half its work done.
            await replay.save(name, state="done", value=value, changed=watch.changed)
        except (SystemExit, KeyboardInterrupt, Unwind) as error:
            return error  # Raised inside a task, the first two would stop the event loop.
        return None

    async def _save_beginning(self, name: str) -> None:
        try:
            await self._replay.save()
        except asyncio.CancelledError:  # The job has been stopped, so the step does not begin.
            self._replay.update(name, undoable=False, once=False)
            raise

    def _failed(self, step: Step, error: Exception, retry_after: float) -> dict[str, Any]:
        tries = self._stored(step.name).failed_tries + 1
        secrets = self._replay.secrets
        if isinstance(error, JobError) or tries > step.retries:
            failure = failures.to_failure(error, secrets)
            return {"failed_tries": tries, "state": "failed", "failure": failure}
        pause = max(retry_pause(tries), retry_after)
        cause = failures.cause_of(error, secrets)
        self._replay.run_state.log(
            f"Step {step.name} failed. Trying again in {pause:.0f} s. {cause}"
        )
        return {"failed_tries": tries, "until": clock.now() + pause}
