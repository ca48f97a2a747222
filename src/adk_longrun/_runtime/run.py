"""One attempt at one job: runs the body, writes its progress, and stops it when told to."""

import asyncio
import contextvars
import inspect
import json
import threading
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .._model import clock
from .._model.errors import JobError
from .._model.record import Record, State
from .._model.text import one_line, scrub
from .function import JobFunction
from .job import Job

if TYPE_CHECKING:
    from .core import Engine

MAX_RESULT_BYTES = 16 << 20
_PROGRESS_INTERVAL = 0.5

Outcome = tuple[State, dict[str, Any]]


class Run:
    def __init__(self, engine: "Engine", job_id: str, ticket: str, function: JobFunction) -> None:
        self.ticket = ticket
        self.version = 0
        #: Set once the body has returned, or is known never to start.
        self.over = threading.Event()
        self._engine = engine
        self._function = function
        self._loop = asyncio.get_running_loop()
        self._job = Job(job_id, function.milestones, self._on_news)
        self._body: asyncio.Task[Outcome] | None = None
        self._writer: asyncio.Task[None] | None = None
        self._has_news = False
        self._urgent = asyncio.Event()

    async def execute(self) -> None:
        engine, job = self._engine, self._job
        record = await engine.persist(engine.update, job.id, self._claim)
        if not record.held_by(self.ticket) or job._stopped:
            return
        # A fresh context keeps the body out of the DBOS workflow and the caller's variables.
        self._body = asyncio.create_task(self._outcome(record), context=contextvars.Context())
        try:
            await asyncio.wait([self._body])
        except asyncio.CancelledError:  # The engine is closing.
            self.stop()
            raise
        finally:
            if self._writer:
                self._writer.cancel()
        if job._stopped:
            return
        state, outcome = self._body.result()

        def finish(record: Record) -> bool:
            if not record.held_by(self.ticket):
                return False
            record.progress, record.files = job._take_progress(), job._files
            return record.end(state, clock.now(), **outcome)

        await engine.persist(engine.update, job.id, finish)

    def _claim(self, record: Record) -> bool:
        return record.claim(self.ticket, self._engine.process_id, clock.now())

    def observe(self, record: Record) -> None:
        """Take in a change to the record. Safe from any thread."""
        if record.version <= self.version:
            return
        self.version = record.version
        self._job._nudges = record.nudges
        if record.final or record.ticket != self.ticket:
            self.stop()

    def stop(self) -> None:
        if not self._job._stopped:
            self._job._stop()
            self._soon(self._interrupt)

    def _interrupt(self) -> None:
        # A thread cannot be interrupted. It keeps its concurrency slot until its next report.
        if self._body and inspect.iscoroutinefunction(self._function.body):
            self._body.cancel()

    def _soon(self, callback: Any, *args: Any) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *args)

    async def _outcome(self, record: Record) -> Outcome:
        function = self._function
        try:
            args = function.parse(record.args)
            if function.job_parameter:
                args[function.job_parameter] = self._job
            if inspect.iscoroutinefunction(function.body):
                result = await function.body(**args)
            else:
                result = await self._engine.in_thread(lambda: _call(function, args))
                if inspect.isawaitable(result):  # An async function behind a sync decorator.
                    result = await result
            return "done", {"result": as_json(result, "result")}
        except BaseException as error:  # Even sys.exit() ends only this job.
            return "failed", _failure(error)
        finally:
            self.over.set()

    def _on_news(self, urgent: bool) -> None:
        self._soon(self._write_soon, urgent)

    def _write_soon(self, urgent: bool) -> None:
        self._has_news = True
        if urgent:
            self._urgent.set()
        if not self.over.is_set() and (self._writer is None or self._writer.done()):
            self._writer = asyncio.create_task(self._write_progress())

    async def _write_progress(self) -> None:
        """Write a milestone at once, and other progress at a rate that the store can bear."""
        check_ins = self._function.check_ins
        interval = min(_PROGRESS_INTERVAL, check_ins.every / 4) if check_ins else _PROGRESS_INTERVAL

        def report(record: Record) -> bool:
            progress = self._job._take_progress()
            return record.held_by(self.ticket) and record.report(progress, clock.now())

        while self._has_news:
            self._has_news = False
            self._urgent.clear()
            await self._engine.persist(self._engine.update, self._job.id, report)
            with suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await self._urgent.wait()


def _call(function: JobFunction, args: dict[str, Any]) -> Any:
    try:
        return function.body(**args)
    except StopIteration as error:  # A future cannot carry this one.
        raise RuntimeError("The body raised StopIteration.") from error


def as_json(value: Any, what: str) -> Any:
    """A copy of `value` as the store will give it back, or a JobError that says what is wrong."""
    try:
        text = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise JobError(f"The {what} is not JSON: {error}.") from None
    if len(text) > MAX_RESULT_BYTES:
        raise JobError(
            f"The {what} is {len(text):,} bytes; the limit is {MAX_RESULT_BYTES:,}. "
            "Write it to a file and attach that."
        )
    return json.loads(text)


def _failure(error: BaseException) -> dict[str, Any]:
    cause, details = traceback.format_exception_only(error)[0], None
    if isinstance(error, JobError):
        cause = str(error) or cause
        try:
            details = as_json(error.details, "details object")
        except JobError as problem:
            details = str(problem)
    elif isinstance(error, SyntaxError):
        cause = f"SyntaxError: {error}"
    trace = scrub("".join(traceback.format_exception(error)))[-20_000:]
    return {"error": one_line(cause), "details": details, "traceback": trace}
