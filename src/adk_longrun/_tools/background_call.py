"""One call of a `background` tool. It stays on its agent's loop, and its job only waits for it.

ADK awaits the call for a while, or in a step to its end. If the call has become a job by then,
we run the app's callbacks when the tool returns, so that the job stores only what they pass.
"""

import asyncio
import concurrent.futures
import contextvars
import copy
import functools
import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, TypeVar

from google.adk.tools import AgentTool, BaseTool, ToolContext
from google.adk.utils.context_utils import find_context_parameter
from google.genai import types

from .. import _engine
from .._core import clock, mcp_content
from .._core.errors import JobError
from .._core.function import JobFunction
from .._core.journal import RunOutcome
from .._core.options import JobOptions
from .._core.payload import payload_of
from .._core.record import BACKGROUND, Late, Record, Scope
from .._core.text import one_line
from .._delivery import faults, screen, stops, sync_tools, trees
from .._delivery.batch import Member
from .._delivery.outcomes import plain
from .._delivery.reading import is_app_call
from .._delivery.transcript import scope_of
from .._engine.job_cache import JobCache
from .._engine.registry import registry
from .._execution.job import Job, operations_of
from . import asking, starting
from .inner_confirmations import Confirmations
from .inner_progress import Progress
from .lasting_context import CANNOT_ASK, LastingContext

_CALLBACK_FAILED = (
    "The tool did run, but a callback that checks its response failed with {}. So neither its "
    "result nor its changes to the state have been kept."
)

T = TypeVar("T")

logger = logging.getLogger("adk_longrun")


class _CallbackFailed(JobError):
    pass


class BackgroundCall:
    def __init__(
        self,
        tool: BaseTool,
        args: dict[str, Any],
        member: Member,
        run: Callable[[ToolContext], Awaitable[Any]],
        options: JobOptions,
    ) -> None:
        self._tool = tool
        self._args = args
        self._member = member
        self._run = run
        self._options = options
        takes_state = sync_tools.is_sync(tool) and _takes_context(tool)
        self._lasting = LastingContext(member, is_in_line=takes_state)
        self._cache = JobCache.of(scope_of(member.context.session))
        self._loop = asyncio.get_running_loop()
        #: The context variables of ADK's task, and those of the tool and its callbacks.
        self._outside = contextvars.copy_context()
        self._inside = contextvars.copy_context()
        self._inside.run(starting.watch_jobs, self._note_inner_job)

        #: Whether ADK still waits for the tool's own response.
        self._is_awaited = True
        self._has_told_of_cancel = False
        #: The sessions, inside this call, in which an agent has started jobs of its own.
        self._inner: set[Scope] = set()
        self._tool_task: asyncio.Task[Any]
        #: It starts the job, and gives its first response, or None if no job can start.
        self._starting: asyncio.Task[dict[str, Any] | None] | None = None
        #: For a job: it gives the response that the callbacks have passed.
        self._passing: asyncio.Task[Any] | None = None
        #: For a job: it gives the record once that has ended.
        self._watching: asyncio.Task[Record] | None = None
        self._outcome = concurrent.futures.Future[RunOutcome]()
        #: For an agent: what shows its work, and once the job's body runs, the means to ask.
        self._progress: Progress | None = None
        self._ask = concurrent.futures.Future[asking.Ask]()
        self._has_question = asyncio.Event()

    async def answer(self, seconds: float) -> Any:
        """What ADK gets: the tool's response, or the job's."""
        if not sync_tools.is_sync(self._tool):
            return await self._answer(seconds)
        answering = asyncio.create_task(self._answer(seconds))
        try:
            return await asyncio.shield(answering)
        except asyncio.CancelledError:
            if (
                self._member.batch.failed.done()
            ):  # On stock ADK, that error cannot stop a sync call.
                return await answering
            answering.cancel()
            await asyncio.gather(answering, return_exceptions=True)
            raise

    async def _answer(self, seconds: float) -> Any:
        ctx = self._member.context.get_invocation_context()
        # With nobody to hear of it later, a call ends with its run, as on stock ADK.
        can_outlast = trees.gets_updates(ctx) and not trees.is_inner(ctx)
        waits_in_place = trees.is_step(ctx)
        stopped = asyncio.create_task(self._lasting.stopped.wait())
        asks = asyncio.create_task(self._has_question.wait())
        if isinstance(self._tool, AgentTool) and not trees.is_inner(ctx):
            self._follow(self._tool, can_ask=not waits_in_place and seconds != math.inf)
        try:
            seconds = await self._begin(seconds)
            # What the app starts is a job however quick it is, so that the model hears its result.
            is_apps = is_app_call(self._member.context.function_call_id)
            await _first_of(self._tool_task, stopped, asks, seconds=0 if is_apps else seconds)
            if is_apps or not (self._tool_task.done() or stopped.done()):
                self._is_awaited = waits_in_place
                if not await self._become_job():
                    self._is_awaited = True
            if self._is_awaited:
                await _first_of(self._tool_task, stopped)
            placeholder = await asyncio.shield(self._starting) if self._starting else None
            if placeholder and self._passing and self._is_awaited:
                await _first_of(self._passing, stopped)

            if placeholder and not self._is_awaited:
                return self._leave(placeholder)
            if placeholder and can_outlast and self._passing and not self._passing.done():
                return self._leave(placeholder)
            if stopped.done():
                self._lasting.run.abort()
            return await (self._job_response() if placeholder else self._own_response())
        except asyncio.CancelledError:
            if self._member.batch.failed.done() and self._tool_task.done() and not self._starting:
                return await self._own_response()  # It never awaited, so it ends as on stock ADK.
            await self._on_cancel(can_outlast)
            raise
        finally:
            stopped.cancel()
            asks.cancel()
            if not self._passing:
                self._lasting.end()

    def _follow(self, tool: AgentTool, *, can_ask: bool) -> None:
        """An `AgentTool` runs its agent under the plugins of its own context, so ours go there."""
        context = self._lasting.context
        self._progress = Progress(tool.agent, counts_steps=True, outside=context)
        manager = copy.copy(self._lasting.run.plugin_manager)
        first, *others = manager.plugins
        asks = [Confirmations(f"The agent {tool.name}", self._get_ask, context)] if can_ask else []
        manager.plugins = [first, self._progress, *asks, *others]
        self._lasting.run.plugin_manager = manager

    async def _get_ask(self) -> asking.Ask | None:
        self._has_question.set()
        if not await self._become_job():
            return None
        return await asyncio.shield(asyncio.wrap_future(self._ask))

    async def _begin(self, seconds: float) -> float:
        """Start the tool. Gives how long to wait before its call becomes a job."""
        running = self._lasting.ahead_in_line()
        # An `AgentTool` that we have wrapped unasked keeps its sync tools where they were.
        is_unasked = seconds == math.inf and isinstance(self._tool, AgentTool)

        async def run() -> Any:
            if running:
                await asyncio.wait(running)
            with nullcontext() if is_unasked else sync_tools.off_the_loop():
                return await self._run(self._lasting.context)

        self._tool_task = asyncio.create_task(run(), context=self._inside)
        await asyncio.sleep(0)  # The tool runs until it first awaits.
        if not (self._lasting.is_in_line or self._tool_task.done()):
            self._member.has_had_turn.set()
        return 0 if running else seconds

    def _leave(self, placeholder: dict[str, Any]) -> dict[str, Any]:
        self._is_awaited = False
        self._member.skips_callbacks = True
        return placeholder

    async def _own_response(self) -> Any:
        try:
            return await self._tool_task
        finally:
            self._lasting.merge()

    async def _job_response(self) -> Any:
        """The response of a call that ADK has awaited, though it is a job."""
        assert self._passing is not None
        assert self._watching is not None
        record = await asyncio.shield(self._watching)
        await asyncio.wait([self._passing])
        if trees.is_inner(self._lasting.run):  # Nothing will look at that session again.
            engine = await _engine.get()
            await engine.mark_delivered(record.id, record.delivery.revision)

        if self._passing.cancelled() or isinstance(self._passing.exception(), _CallbackFailed):
            self._member.skips_callbacks = True
            return payload_of(record, clock.now())
        self._lasting.merge()
        response = self._passing.result()  # An error goes on to ADK, and so to the callbacks.
        self._member.skips_callbacks = True
        return response

    async def _on_cancel(self, can_outlast: bool) -> None:
        """ADK has stopped waiting, as when the client leaves, and tells the callbacks itself."""
        self._has_told_of_cancel = True
        placeholder = await asyncio.shield(self._starting) if self._starting else None
        if placeholder and can_outlast:
            self._is_awaited = False
            return
        self._tool_task.cancel()
        await asyncio.gather(self._tool_task, return_exceptions=True)

    # As a job

    async def _become_job(self) -> dict[str, Any] | None:
        if self._starting is None:
            self._starting = asyncio.create_task(self._start_job(), context=self._outside)
        return await asyncio.shield(self._starting)

    async def _start_job(self) -> dict[str, Any] | None:
        async def wait_for_the_call(job: Job) -> RunOutcome:
            loop = asyncio.get_running_loop()

            async def ask(text: str, choices: Sequence[str] | None) -> Any:
                asked = operations_of(job).notes.ask(text, choices)
                return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asked, loop))

            if self._progress:
                self._progress.show_on(job)
                self._ask.set_result(ask)
            return await asyncio.wrap_future(self._outcome)

        function = function_of(wait_for_the_call, self._options)
        registry.add(function)
        registry.tool_names.add(self._tool.name)
        call = starting.Relayed(
            self._tool.name, plain(self._args), is_screened=True, is_awaited=self._is_awaited
        )
        response: dict[str, Any] = await starting.start(function, {}, self._member.context, call)
        if "job_id" not in response:
            warn_once(call.name, f"no job could start. {response['error']}")
            return None
        self._passing = asyncio.create_task(self._pass_callbacks(), context=self._inside)
        self._passing.add_done_callback(self._conclude)
        job_id = response["job_id"]
        self._watching = _kept_task(self._stop_with_job(job_id))
        self._member.batch.failed.add_done_callback(lambda _: _kept_task(self._drop(job_id)))
        return response

    async def _drop(self, job_id: str) -> None:
        """A call of this reply has raised. That cannot stop a sync one."""
        record = self._cache.record(job_id)
        if record and (record.final or not sync_tools.is_sync(self._tool)):
            await stops.drop(record)

    async def _note_inner_job(self, inner: Record) -> None:
        """An agent inside the call starts a job. If we crash, the model must hear of that."""
        if asyncio.get_running_loop() is not self._loop or self._tool_task.done():
            return
        self._inner.add(inner.scope)
        response = await self._become_job()
        if not response:
            return

        def note(record: Record, now: float) -> Record:
            known = record.outcome.late.inner_jobs if record.outcome.late else ()
            return (
                record
                if record.final
                else record.with_outcome(late=Late(inner_jobs=(*known, inner.id)))
            )

        engine = await _engine.get()
        await engine.apply(response["job_id"], note)

    async def _pass_callbacks(self) -> Any:
        """What ADK does once a tool has returned or raised."""
        call = (self._tool, self._args, self._lasting.context)
        try:
            response = await self._tool_task
        except asyncio.CancelledError as cancel:
            if not self._has_told_of_cancel:
                with suppress(_CallbackFailed):
                    await self._in_time(screen.on_tool_error(*call, cancel))
            raise
        except Exception as error:
            if self._is_awaited:
                raise
            response = await self._in_time(screen.on_tool_error(*call, error))
            if response is None:
                raise
        return await self._in_time(screen.after_tool(*call, response))

    async def _in_time(self, callbacks: Awaitable[Any]) -> Any:
        what = f"A tool callback of {self._tool.name}"
        try:
            return await faults.within(faults.CALLBACK_SECONDS, callbacks, what)
        except Exception as error:  # Its words may quote the response.
            logger.error("%s failed: %s", what, one_line(f"{type(error).__name__}: {error}"))
            raise _CallbackFailed(_CALLBACK_FAILED.format(type(error).__name__)) from None

    def _conclude(self, passing: "asyncio.Task[Any]") -> None:
        with suppress(concurrent.futures.InvalidStateError):  # The job has been stopped.
            try:
                outcome = self._outcome_of(passing)
            except BaseException as error:
                self._outcome.set_exception(error)
            else:
                self._outcome.set_result(outcome)
        self._lasting.end()

    def _outcome_of(self, passing: "asyncio.Task[Any]") -> RunOutcome:
        if passing.cancelled() or self._outcome.cancelled():
            raise JobError("The call was interrupted. It may have partly run.")
        error = passing.exception()
        if error and self._is_awaited and not isinstance(error, _CallbackFailed):
            raise JobError(f"The tool raised {type(error).__name__}.")  # No callback has seen it.
        response = passing.result()
        if self._lasting.asks_the_client and not self._is_awaited:
            raise JobError(CANNOT_ASK)
        late = self._lasting.late()
        late = late.but(is_reply=late.skips_summary and isinstance(self._tool, AgentTool))
        return RunOutcome(kind="done", result=_with_parts(response), late=late)

    async def _stop_with_job(self, job_id: str) -> Record:
        assert self._passing is not None
        try:
            record = await starting.ended(self._cache, job_id)
        finally:  # Also if the job has been deleted.
            if self._passing.cancel():
                self._tool_task.cancel()
        if record.state != "done":
            engine = await _engine.get()
            for scope in self._inner:
                await engine.abandon(scope)
        return record


#: An event loop holds its tasks only weakly.
_tasks: set[asyncio.Task[Any]] = set()


def _kept_task(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


async def _first_of(*tasks: "asyncio.Future[Any]", seconds: float = math.inf) -> None:
    if not any(each.done() for each in tasks):
        timeout = None if seconds == math.inf else seconds
        await asyncio.wait(tasks, timeout=timeout, return_when="FIRST_COMPLETED")


def _takes_context(tool: Any) -> bool:
    if find_context_parameter(tool.func):
        return True
    with suppress(TypeError, ValueError):  # It has no signature.
        return "tool_context" in inspect.signature(tool.func).parameters
    return False


def _with_parts(result: Any) -> Any:
    """`McpToolset` gives a reply as it is on the wire, with its files in base64."""
    if not (isinstance(result, dict) and "isError" in result):
        return result
    return mcp_content.without_base64(
        result, lambda data, kind, name: types.Blob(data=data, mime_type=kind, display_name=name)
    )


def function_of(body: Callable[..., Any], options: JobOptions) -> JobFunction:
    function = JobFunction(body=body, handle=Job, options=replace(options, name=BACKGROUND))
    function.make_local()
    return function


@functools.cache
def warn_once(tool: str, why: str) -> None:
    logger.warning("%s stays in the foreground, because %s", tool, why)
