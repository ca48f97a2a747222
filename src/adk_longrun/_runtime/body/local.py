"""Runs a body in this process: on a thread if it is sync, and as a task if it is async."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..._model.function import JobFunction
from ..._model.journal import Outcome, Snapshot
from ..._model.redaction import Redactor
from ..._model.values import as_json, unpack_context
from .. import telemetry
from . import failures, places
from .attachments import Attachments
from .channel import Brief, Channel, Mail
from .findings import Findings
from .job import Job
from .journal import Journal
from .operations import Operations
from .parts import Parts
from .replay import Replay
from .tally import Tally


class LocalExecutor:
    def __init__(
        self, function: JobFunction, brief: Brief, channel: Channel, where: places.Places
    ) -> None:
        self._function, self._brief, self._places = function, brief, where
        self._context = unpack_context(brief.private.context)
        self._secrets = secrets = Redactor(self._context, brief.callback_token)
        findings = Findings(secrets, brief)
        self._tally = Tally(
            brief.milestones,
            channel.news,
            secrets,
            brief.snapshot,
            interrupted=brief.interrupted,
            findings=findings,
        )
        self._journal = Journal(secrets, where, brief, channel)
        self._replay = Replay(self._tally, self._journal, brief.after_stop)
        url = (
            brief.public_url and f"{brief.public_url.rstrip('/')}/callbacks/{brief.callback_token}"
        )
        self._attachments = Attachments(self._tally, Path(brief.folder))
        self._operations = Operations(self._replay, self._attachments, url, self._next_round)
        self.tell(brief.mail)

    def snapshot(self) -> Snapshot:
        return self._tally.snapshot()

    def tell(self, mail: Mail) -> None:
        operations = self._operations
        operations.parking.signalled = mail.signalled
        self._tally.nudges, operations.parking.signals = mail.nudges, mail.signals
        self._tally.findings.note(mail.emitted, mail.findings_read)
        stops = mail.stop is not None and not operations.is_stopped
        if mail.stop and stops:
            operations.stop(mail.stop, must_wait=self._journal.has_undo)
        # A thread cannot be interrupted. It learns of a stop at its next report.
        if task := self._replay.task:
            with suppress(RuntimeError):  # The loop has closed.
                then = operations.interrupt if stops else operations.parking.wake
                task.get_loop().call_soon_threadsafe(then)

    async def run(self) -> Outcome:
        # A fresh context keeps the body away from the caller's context variables.
        outcome = await asyncio.create_task(self._run(), context=contextvars.Context())
        is_whole = outcome.kind == "done" and not self._tally.knows_of_stop
        if self._operations.is_stopped and not is_whole:
            outcome = Outcome(kind="stopped")
        problem = self._journal.cleanup_error
        if problem and outcome.kind == "started over":  # No later round could put that right.
            return Outcome(kind="failed", error=f"The clean-up of a round failed. {problem}")
        return outcome.but(owes_cleanup=self._tally.runs_again, cleanup_error=problem)

    async def _run(self) -> Outcome:
        places.running.set(self._function.name)
        telemetry.join(self._brief.trace)
        if self._replay.undoing and not self._operations.undo.needs_body:
            return await self._operations.undo.run()
        if self._brief.after_stop or inspect.iscoroutinefunction(self._function.body):
            return await self._places.on_loop(self._operations.run(self._call, self._done))
        result = await self._places.in_thread(self._on_thread)
        if isinstance(result, Outcome):
            return result
        # It was an async function behind a sync decorator.
        return await self._places.on_loop(self._operations.run(lambda: result, self._done))

    def _on_thread(self) -> Outcome | Awaitable[Any]:
        if self._operations.is_stopped:
            return Outcome(kind="stopped")
        try:
            result = self._call()
            if inspect.isawaitable(result):
                return result
            return self._replay.outcome or self._done(result)
        except BaseException as error:  # Even sys.exit() ends only this job.
            return self._replay.outcome or failures.outcome_of(error, self._secrets)

    def _call(self) -> Any:
        brief, parameters = self._brief, self._function.parameters
        args = parameters.load(brief.args, brief.private)
        if parameters.for_job:
            args[parameters.for_job] = Job(
                f"{brief.job_id}-r{brief.round}" if brief.round else brief.job_id,
                context=self._context,
                app_name=brief.scope.app,
                user_id=brief.scope.user,
                session_id=brief.scope.session,
                tenant=brief.tenant,
                _operations=self._operations,
            )
        return self._function.body(**args)

    def _next_round(self, changed: dict[str, Any]) -> Outcome:
        brief, parameters = self._brief, self._function.parameters
        listed, new = parameters.store(parameters.load(brief.args, brief.private) | changed, {})
        if brief.private.is_complete:  # Its listed arguments are only for show.
            listed, new = brief.args, new.but(given=listed | new.given)
        private = brief.private.but(given=new.given, defaults=new.defaults)
        stored = None if private == brief.private else private.model_dump(exclude_defaults=True)
        return Outcome(kind="started over", args=listed, private=stored)

    def _done(self, result: Any) -> Outcome:
        """A `background` tool's body gives an `Outcome`, since it has more than a result."""
        outcome = result if isinstance(result, Outcome) else Outcome(kind="done", result=result)
        parts = Parts(partial(self._attachments.attach, None), self._brief.job_id)
        return outcome.but(result=as_json(parts.without_files(outcome.result), "result"))
