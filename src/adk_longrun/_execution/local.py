"""Runs a body in this process: on a thread if it is sync, and as a task if it is async."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from .._core.function import JobFunction
from .._core.journal import RunOutcome, Snapshot
from .._core.redaction import Redactor
from .._core.values import as_json, unpack_context
from . import failures, telemetry, threads
from .attachments import Attachments, Parts
from .channel import Channel, Control, RunInput
from .findings import Findings
from .job import Job
from .operations import Operations
from .replay import Journal, Replay
from .run_state import RunState


class LocalExecutor:
    """Runs a body once in this process. It is the attempt's `Executor`."""

    def __init__(
        self, function: JobFunction, run_input: RunInput, channel: Channel, where: threads.Threads
    ) -> None:
        self._function = function
        self._run_input = run_input
        self._threads = where
        self._context = unpack_context(run_input.private.context)
        self._secrets = secrets = Redactor(self._context, run_input.callback_token)
        findings = Findings(secrets, run_input)
        self._run_state = RunState(
            run_input.milestones,
            channel.note_activity,
            secrets,
            run_input.snapshot,
            interrupted=run_input.interrupted,
            findings=findings,
        )
        self._journal = Journal(secrets, where, run_input, channel)
        self._replay = Replay(self._run_state, self._journal, run_input.after_stop)
        url = (
            run_input.public_url
            and f"{run_input.public_url.rstrip('/')}/callbacks/{run_input.callback_token}"
        )
        self._attachments = Attachments(self._run_state, Path(run_input.folder))
        self._operations = Operations(self._replay, self._attachments, url, self._next_round)
        self.tell(run_input.control)

    def snapshot(self) -> Snapshot:
        return self._run_state.snapshot()

    def tell(self, control: Control) -> None:
        operations = self._operations
        operations.parking.signalled = control.signalled
        self._run_state.nudges = control.nudges
        operations.parking.signals = control.signals
        self._run_state.findings.note(control.emitted, control.findings_read)
        stops = control.stop is not None and not operations.is_stopped
        if control.stop and stops:
            operations.stop(control.stop, must_wait=self._journal.has_undo)
        # A thread cannot be interrupted. It learns of a stop at its next report.
        task = self._replay.task
        if task:
            with suppress(RuntimeError):  # The loop has closed.
                then = operations.interrupt if stops else operations.parking.wake
                task.get_loop().call_soon_threadsafe(then)

    async def run(self) -> RunOutcome:
        # A fresh context keeps the body away from the caller's context variables.
        outcome = await asyncio.create_task(self._run(), context=contextvars.Context())
        is_whole = outcome.kind == "done" and not self._run_state.knows_of_stop
        if self._operations.is_stopped and not is_whole:
            outcome = RunOutcome(kind="stopped")
        problem = self._journal.cleanup_error
        # The next round has a new journal, so it could not redo the clean-up.
        if problem and outcome.kind == "started over":
            return RunOutcome(kind="failed", error=f"The clean-up of a round failed. {problem}")
        return outcome.but(owes_cleanup=self._run_state.runs_again, cleanup_error=problem)

    async def _run(self) -> RunOutcome:
        threads.running.set(self._function.name)
        telemetry.join(self._run_input.trace)
        if self._replay.undoing and not self._operations.undo.needs_body:
            return await self._operations.undo.run()
        if self._run_input.after_stop or inspect.iscoroutinefunction(self._function.body):
            return await self._threads.on_loop(self._operations.run(self._call, self._done))
        result = await self._threads.in_thread(self._on_thread)
        if isinstance(result, RunOutcome):
            return result
        # It was an async function behind a sync decorator.
        return await self._threads.on_loop(self._operations.run(lambda: result, self._done))

    def _on_thread(self) -> RunOutcome | Awaitable[Any]:
        if self._operations.is_stopped:
            return RunOutcome(kind="stopped")
        try:
            result = self._call()
            if inspect.isawaitable(result):
                return result
            return self._replay.outcome or self._done(result)
        except BaseException as error:  # Even sys.exit() ends only this job.
            return self._replay.outcome or failures.outcome_of(error, self._secrets)

    def _call(self) -> Any:
        run_input = self._run_input
        parameters = self._function.parameters
        args = parameters.load(run_input.args, run_input.private)
        if parameters.for_job:
            args[parameters.for_job] = Job(
                f"{run_input.job_id}-r{run_input.round}" if run_input.round else run_input.job_id,
                context=self._context,
                app_name=run_input.scope.app,
                user_id=run_input.scope.user,
                session_id=run_input.scope.session,
                tenant=run_input.tenant,
                _operations=self._operations,
            )
        return self._function.body(**args)

    def _next_round(self, changed: dict[str, Any]) -> RunOutcome:
        run_input = self._run_input
        parameters = self._function.parameters
        listed, new = parameters.store(
            parameters.load(run_input.args, run_input.private) | changed, {}
        )
        if run_input.private.is_complete:  # Its listed arguments are only for show.
            new = new.but(given=listed | new.given)
            listed = run_input.args
        private = run_input.private.but(given=new.given, defaults=new.defaults)
        stored = None if private == run_input.private else private.model_dump(exclude_defaults=True)
        return RunOutcome(kind="started over", args=listed, private=stored)

    def _done(self, result: Any) -> RunOutcome:
        """The outcome for a body's value.

        A `background` tool's body returns a whole `RunOutcome`.
        """
        outcome = (
            result if isinstance(result, RunOutcome) else RunOutcome(kind="done", result=result)
        )
        parts = Parts(partial(self._attachments.attach, None), self._run_input.job_id)
        return outcome.but(result=as_json(parts.without_files(outcome.result), "result"))
