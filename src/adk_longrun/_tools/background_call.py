"""One call of a `background` tool.

The tool runs in a task on its agent's event loop. If it is slow, a job starts whose body only waits
for that task. ADK then gets the job's payload as a placeholder, unless the agent is a step of a
pipeline, where ADK goes on waiting. When the tool of a job returns, this module runs the app's
after-tool callbacks, so that the job stores only what they pass.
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
from .inner_plugins import Confirmations, Progress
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
        self._lasting = LastingContext(member, is_serial=takes_state)
        self._cache = JobCache.of(scope_of(member.context.session))
        self._loop = asyncio.get_running_loop()
        #: The context variables of ADK's task.
        self._adk_variables = contextvars.copy_context()
        #: The context variables of the tool and its callbacks.
        self._tool_variables = contextvars.copy_context()
        self._tool_variables.run(starting.watch_jobs, self._note_inner_job)

        #: Whether ADK still waits for the tool's own response.
        self._is_awaited = True
        #: Whether ADK was cancelled while it waited, and so has told the callbacks itself.
        self._adk_was_cancelled = False
        #: The sessions, inside this call, in which an agent has started jobs of its own.
        self._inner_scopes: set[Scope] = set()
        self._tool_task: asyncio.Task[Any]
        #: Starts the job. Its result is the job's first response, or None if no job can start.
        self._start_task: asyncio.Task[dict[str, Any] | None] | None = None
        #: Once there is a job: awaits the tool, and gives what the callbacks have passed.
        self._callbacks_task: asyncio.Task[Any] | None = None
        #: Once there is a job: awaits the job's end, and gives its record.
        self._job_end_task: asyncio.Task[Record] | None = None
        #: What the job's body waits for, on the engine's thread.
        self._outcome = concurrent.futures.Future[RunOutcome]()
        #: For an `AgentTool`: the plugin that reports its progress.
        self._progress: Progress | None = None
        #: For an `AgentTool`: the job's function for asking, once its body runs.
        self._ask = concurrent.futures.Future[asking.Ask]()
        self._has_question = asyncio.Event()

    async def answer(self, seconds: float) -> Any:
        """Run the tool. Gives its own response, or the job's if it takes over `seconds`."""
        if not sync_tools.is_sync(self._tool):
            return await self._answer(seconds)
        answering = asyncio.create_task(self._answer(seconds))
        try:
            return await asyncio.shield(answering)
        except asyncio.CancelledError:
            # On stock ADK, another call's error cannot stop a sync call.
            if self._member.batch.failed.done():
                return await answering
            answering.cancel()
            await asyncio.gather(answering, return_exceptions=True)
            raise

    async def _answer(self, seconds: float) -> Any:
        ctx = self._member.context.get_invocation_context()
        # If no update could deliver its result, a call ends with its run, as on stock ADK.
        can_outlast = trees.gets_updates(ctx) and not trees.is_inner(ctx)
        waits_in_place = trees.is_step(ctx)
        stopped = asyncio.create_task(self._lasting.stopped.wait())
        asks = asyncio.create_task(self._has_question.wait())
        if isinstance(self._tool, AgentTool) and not trees.is_inner(ctx):
            self._add_agent_plugins(self._tool, can_ask=not waits_in_place and seconds != math.inf)
        try:
            seconds = await self._start_tool(seconds)
            # A call that the app makes is always a job, so that the model hears its result.
            is_from_app = is_app_call(self._member.context.function_call_id)
            await _first_of(self._tool_task, stopped, asks, seconds=0 if is_from_app else seconds)
            if is_from_app or not (self._tool_task.done() or stopped.done()):
                self._is_awaited = waits_in_place
                if not await self._become_job():
                    self._is_awaited = True
            if self._is_awaited:
                await _first_of(self._tool_task, stopped)
            placeholder = await asyncio.shield(self._start_task) if self._start_task else None
            if placeholder and self._callbacks_task and self._is_awaited:
                await _first_of(self._callbacks_task, stopped)

            if placeholder and not self._is_awaited:
                return self._answer_with_placeholder(placeholder)
            if (
                placeholder
                and can_outlast
                and self._callbacks_task
                and not self._callbacks_task.done()
            ):
                return self._answer_with_placeholder(placeholder)
            if stopped.done():
                self._lasting.run.abort()
            return await (self._job_response() if placeholder else self._own_response())
        except asyncio.CancelledError:
            if self._member.batch.failed.done() and self._tool_task.done() and not self._start_task:
                return await self._own_response()  # The tool had ended, as it would on stock ADK.
            await self._on_cancel(can_outlast)
            raise
        finally:
            stopped.cancel()
            asks.cancel()
            if not self._callbacks_task:
                self._lasting.end()

    def _add_agent_plugins(self, tool: AgentTool, *, can_ask: bool) -> None:
        """An `AgentTool` gives its agent the plugins of its context, so add ours to a copy."""
        context = self._lasting.context
        self._progress = Progress(tool.agent, counts_steps=True, outer_call=context)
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

    async def _start_tool(self, seconds: float) -> float:
        """Start the tool. Gives how long to wait before its call becomes a job."""
        earlier_calls = self._lasting.earlier_serial_calls()
        # The sync tools of an `AgentTool` that only `adapted` has wrapped stay on the loop.
        is_implicit = seconds == math.inf and isinstance(self._tool, AgentTool)

        async def run() -> Any:
            if earlier_calls:
                await asyncio.wait(earlier_calls)
            with nullcontext() if is_implicit else sync_tools.off_the_loop():
                return await self._run(self._lasting.context)

        self._tool_task = asyncio.create_task(run(), context=self._tool_variables)
        await asyncio.sleep(0)  # The tool runs until it first awaits.
        if not (self._lasting.is_serial or self._tool_task.done()):
            self._member.has_had_turn.set()
        return 0 if earlier_calls else seconds

    def _answer_with_placeholder(self, placeholder: dict[str, Any]) -> dict[str, Any]:
        """Answer ADK with the job's payload, which the after-tool callbacks do not see."""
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
        assert self._callbacks_task is not None
        assert self._job_end_task is not None
        record = await asyncio.shield(self._job_end_task)
        await asyncio.wait([self._callbacks_task])
        if trees.is_inner(self._lasting.run):  # Nothing will look at that session again.
            engine = await _engine.get()
            await engine.mark_delivered(record.id, record.delivery.revision)

        if self._callbacks_task.cancelled() or isinstance(
            self._callbacks_task.exception(), _CallbackFailed
        ):
            self._member.skips_callbacks = True
            return payload_of(record, clock.now())
        self._lasting.merge()
        # If the tool has raised, its error goes on to ADK, and so to the callbacks.
        response = self._callbacks_task.result()
        self._member.skips_callbacks = True
        return response

    async def _on_cancel(self, can_outlast: bool) -> None:
        """ADK has stopped waiting, as when the client leaves, and tells the callbacks itself."""
        self._adk_was_cancelled = True
        placeholder = await asyncio.shield(self._start_task) if self._start_task else None
        if placeholder and can_outlast:
            self._is_awaited = False
            return
        self._tool_task.cancel()
        await asyncio.gather(self._tool_task, return_exceptions=True)

    # Once the call is a job

    async def _become_job(self) -> dict[str, Any] | None:
        if self._start_task is None:
            self._start_task = asyncio.create_task(self._start_job(), context=self._adk_variables)
        return await asyncio.shield(self._start_task)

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
        call = starting.ModelCall(
            self._tool.name, plain(self._args), is_screened=True, is_awaited=self._is_awaited
        )
        response: dict[str, Any] = await starting.start(function, {}, self._member.context, call)
        if "job_id" not in response:
            warn_once(call.name, f"no job could start. {response['error']}")
            return None
        self._callbacks_task = asyncio.create_task(
            self._run_callbacks(), context=self._tool_variables
        )
        self._callbacks_task.add_done_callback(self._finish_job)
        job_id = response["job_id"]
        self._job_end_task = _spawn(self._stop_with_job(job_id))
        self._member.batch.failed.add_done_callback(lambda _: _spawn(self._drop(job_id)))
        return response

    async def _drop(self, job_id: str) -> None:
        """Another call of the reply has raised, so drop this one, unless it is sync and running."""
        record = self._cache.record(job_id)
        if record and (record.final or not sync_tools.is_sync(self._tool)):
            await stops.cancel(record)

    async def _note_inner_job(self, inner: Record) -> None:
        """Record a job that an agent inside the call starts, to name it if the call is cut off."""
        if asyncio.get_running_loop() is not self._loop or self._tool_task.done():
            return
        self._inner_scopes.add(inner.scope)
        response = await self._become_job()
        if not response:
            return

        def note(record: Record, now: float) -> Record:
            if record.final:
                return record
            known = record.outcome.late.inner_jobs if record.outcome.late else ()
            return record.with_outcome(late=Late(inner_jobs=(*known, inner.id)))

        engine = await _engine.get()
        await engine.apply(response["job_id"], note)

    async def _run_callbacks(self) -> Any:
        """Await the tool, and then run the tool-error and after-tool callbacks as ADK does."""
        call = (self._tool, self._args, self._lasting.context)
        try:
            response = await self._tool_task
        except asyncio.CancelledError as cancel:
            if not self._adk_was_cancelled:
                with suppress(_CallbackFailed):
                    await self._with_timeout(screen.on_tool_error(*call, cancel))
            raise
        except Exception as error:
            if self._is_awaited:
                raise
            response = await self._with_timeout(screen.on_tool_error(*call, error))
            if response is None:
                raise
        return await self._with_timeout(screen.after_tool(*call, response))

    async def _with_timeout(self, callbacks: Awaitable[Any]) -> Any:
        what = f"A tool callback of {self._tool.name}"
        try:
            return await faults.within(faults.CALLBACK_SECONDS, callbacks, what)
        except Exception as error:  # Its message may quote the response, so it is only logged.
            logger.error("%s failed: %s", what, one_line(f"{type(error).__name__}: {error}"))
            raise _CallbackFailed(_CALLBACK_FAILED.format(type(error).__name__)) from None

    def _finish_job(self, task: "asyncio.Task[Any]") -> None:
        """Hand the call's outcome to the job's body."""
        with suppress(concurrent.futures.InvalidStateError):  # The job has been stopped.
            try:
                outcome = self._outcome_of(task)
            except BaseException as error:
                self._outcome.set_exception(error)
            else:
                self._outcome.set_result(outcome)
        self._lasting.end()

    def _outcome_of(self, task: "asyncio.Task[Any]") -> RunOutcome:
        if task.cancelled() or self._outcome.cancelled():
            raise JobError("The call was interrupted. It may have partly run.")
        error = task.exception()
        if error and self._is_awaited and not isinstance(error, _CallbackFailed):
            raise JobError(f"The tool raised {type(error).__name__}.")  # No callback has seen it.
        response = task.result()
        if self._lasting.asks_the_client and not self._is_awaited:
            raise JobError(CANNOT_ASK)
        late = self._lasting.late()
        late = late.but(is_reply=late.skips_summary and isinstance(self._tool, AgentTool))
        return RunOutcome(kind="done", result=_decode_mcp_files(response), late=late)

    async def _stop_with_job(self, job_id: str) -> Record:
        """Wait for the job's end, and then cancel the tool if it is still running."""
        assert self._callbacks_task is not None
        try:
            record = await starting.ended(self._cache, job_id)
        finally:  # Also if the job has been deleted.
            if self._callbacks_task.cancel():
                self._tool_task.cancel()
        if record.state != "done":
            engine = await _engine.get()
            for scope in self._inner_scopes:
                await engine.abandon(scope)
        return record


#: An event loop holds its tasks only weakly.
_tasks: set[asyncio.Task[Any]] = set()


def _spawn(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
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


def _decode_mcp_files(result: Any) -> Any:
    """`McpToolset` gives a reply as it is on the wire, with its files in base64."""
    if not (isinstance(result, dict) and "isError" in result):
        return result
    return mcp_content.without_base64(
        result, lambda data, kind, name: types.Blob(data=data, mime_type=kind, display_name=name)
    )


def function_of(body: Callable[..., Any], options: JobOptions) -> JobFunction:
    """The function of a background call's job, which only this process can run."""
    function = JobFunction(body=body, handle=Job, options=replace(options, name=BACKGROUND))
    function.make_local()
    return function


@functools.cache
def warn_once(tool: str, why: str) -> None:
    logger.warning("%s stays in the foreground, because %s", tool, why)
