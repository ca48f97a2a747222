"""`background`: any tool as it is, whose slow calls become jobs."""

import asyncio
import concurrent.futures
import contextvars
import copy
import functools
import inspect
import logging
import math
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, overload

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.tools import AgentTool, BaseTool, FunctionTool, LongRunningFunctionTool, ToolContext
from google.adk.tools.base_toolset import BaseToolset
from google.genai import types

from .. import _runtime
from .._delivery import adk, originals, trees
from .._delivery.outcomes import plain
from .._model import mcp_content
from .._model.errors import JobError
from .._model.function import JobFunction
from .._model.journal import Outcome
from .._model.policy import CheckIns, require_positive
from .._model.record import BACKGROUND, Scope
from .._runtime.body.job import Job
from .._runtime.body.places import SeparatePlaces
from .._runtime.registry import registry
from . import starting
from .lasting_context import LastingContext

_CHECK_INS = CheckIns()

logger = logging.getLogger("adk_longrun")


@overload
def background(tool: BaseToolset, after_seconds: float = 2, **options: Any) -> BaseToolset: ...
@overload
def background(
    tool: BaseTool | BaseAgent | Callable[..., Any], after_seconds: float = 2, **options: Any
) -> BaseTool: ...
def background(tool: Any, after_seconds: float = 2, **options: Any) -> Any:
    """Let a function, a tool, an agent or a toolset go on as a job when a call of it is slow.

    A call that ends within `after_seconds` answers as it always has. The options are
    `expected_seconds`, `check_ins`, `deadline_seconds` and `hint`, as for `long_running`.
    """
    if after_seconds not in (0, math.inf):
        require_positive("after_seconds", after_seconds)
    if unknown := options.keys() - {"expected_seconds", "check_ins", "deadline_seconds", "hint"}:
        raise TypeError(
            f"background has no option {', '.join(sorted(unknown))}. It takes expected_seconds, "
            "check_ins, deadline_seconds and hint. For the others, use @long_running."
        )
    options = {"check_ins": _CHECK_INS, **options}
    _function_of(_nothing, options)  # This checks them.
    if isinstance(tool, BaseAgent):
        is_step = isinstance(tool, LlmAgent) and tool.mode == "single_turn"
        tool = AgentTool(tool.clone({"mode": "chat"}) if is_step else tool)
    elif callable(tool) and not isinstance(tool, BaseTool | BaseToolset | type):
        tool = FunctionTool(tool)
    if not isinstance(tool, BaseTool | BaseToolset):
        raise TypeError(
            f"background takes a function, a tool, an agent or a toolset, not {tool!r}."
        )
    if isinstance(tool, BaseTool) and (problem := _why_not(tool)):
        raise TypeError(f"{tool.name} cannot go to the background: {problem}.")
    return _mixed(tool, (after_seconds, options))


def adapted(tools: list[Any]) -> list[Any]:
    """An agent's tools, with what the short forms stand for."""

    def adapt(tool: Any) -> Any:
        if inspect.isfunction(tool) and trees.starts_job(tool):
            return LongRunningFunctionTool(tool)
        if type(tool) is AgentTool and trees.has_job_tools(tool.agent):
            return background(tool, math.inf)  # It becomes a job only if the user leaves.
        return tool

    return list(map(adapt, tools))


def _why_not(tool: BaseTool) -> str | None:
    func = getattr(tool, "func", None)
    if tool.is_long_running or trees.starts_job(tool):
        return "it is long-running already"
    if inspect.isgeneratorfunction(func) or inspect.isasyncgenfunction(func):
        return "it streams its output into the run"
    is_ours = (func or type(tool)).__module__.partition(".")[0] == __name__.partition(".")[0]
    return "it is about jobs itself" if is_ours and not trees.is_background(tool) else None


class _Tool(BaseTool):
    background_options: tuple[float, dict[str, Any]]

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> Any:
        ctx, run = tool_context.get_invocation_context(), super().run_async
        # A plain agent that is a step would pass "started" on as its result.
        is_followed = isinstance(ctx.agent, adk.HookedAgent) or not trees.is_step(ctx)
        if not (is_followed and trees.gets_updates(ctx)):
            _warn_once(self.name, "its agent gets no updates here. Make that a JobAgent.")
            return await run(args=args, tool_context=tool_context)
        if trees.is_on_a_call(ctx) and ctx.run_config and ctx.run_config.tool_thread_pool_config:
            _warn_once(
                self.name, "tool_thread_pool_config gives it a loop that ends with the call."
            )
            return await run(args=args, tool_context=tool_context)
        call = _Call(tool_context, lambda context: run(args=args, tool_context=context))
        return await call.answer(starting.Relayed(self.name, args), *self.background_options)


class _Toolset(BaseToolset):
    background_options: tuple[float, dict[str, Any]]

    async def get_tools(self, readonly_context: ReadonlyContext | None = None) -> list[BaseTool]:
        tools = await super().get_tools(readonly_context)  # type: ignore[safe-super]
        return [each if _why_not(each) else _mixed(each, self.background_options) for each in tools]


def _mixed(original: Any, options: tuple[float, dict[str, Any]]) -> Any:
    """A copy whose class extends the original's, since ADK and apps tell tools by their class."""
    mixed = copy.copy(original)
    if not trees.is_background(original):
        mixed.__class__ = _subclass(original.__class__)
        if isinstance(mixed, FunctionTool) and not inspect.iscoroutinefunction(mixed.func):
            mixed.func = _on_a_thread(mixed.func)
    mixed.background_options = options
    return mixed


@functools.cache
def _subclass(kind: type) -> type:
    mixin = _Tool if issubclass(kind, BaseTool) else _Toolset
    return type(kind.__name__, (mixin, kind) if kind is not BaseTool else (mixin,), {})


def _on_a_thread(func: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(func)
    async def threaded(*args: Any, **kwargs: Any) -> Any:
        engine = _runtime.current()
        places = engine.places if engine else SeparatePlaces()
        result = await places.in_thread(functools.partial(func, *args, **kwargs))
        return await result if inspect.isawaitable(result) else result

    return threaded


class _Call:
    """One call. It runs on its agent's loop throughout, and a job's body only waits for it."""

    def __init__(
        self, context: ToolContext, run: Callable[[ToolContext], Coroutine[Any, Any, Any]]
    ) -> None:
        self._context, self._lasting = context, LastingContext(context)
        #: The sessions, inside this call, in which an agent has started jobs of its own.
        self._inner: set[Scope] = set()
        variables = contextvars.copy_context()
        variables.run(starting.inner_scopes.set, (*starting.inner_scopes.get(), self._inner))
        self._task = asyncio.create_task(run(self._lasting.context), context=variables)
        self._outcome = concurrent.futures.Future[Outcome]()

    async def answer(self, call: starting.Relayed, seconds: float, options: dict[str, Any]) -> Any:
        task, stopped = self._task, asyncio.create_task(self._lasting.stopped.wait())
        timeout = None if seconds == math.inf else seconds
        response = None
        try:
            await asyncio.wait([task, stopped], timeout=timeout, return_when="FIRST_COMPLETED")
        except asyncio.CancelledError:
            # The user has left. If the call has started jobs, their results must still be heard.
            if not (self._inner and await asyncio.shield(self._become_job(call, options))):
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
            raise
        finally:
            is_stopped = not stopped.cancel()
        if is_stopped and not self._inner:
            self._lasting.run.abort()
        elif not task.done():
            response = await asyncio.shield(self._become_job(call, options))
        try:
            return response or await task
        finally:
            if not response:
                self._lasting.merge()

    async def _become_job(self, call: starting.Relayed, options: dict[str, Any]) -> Any:
        """The job's first response, or None if no job can start."""

        async def wait_for_the_call() -> Outcome:
            try:
                return await asyncio.wrap_future(self._outcome)
            except asyncio.CancelledError:
                await self._cancel()
                raise

        registry.add(function := _function_of(wait_for_the_call, options))
        registry.tool_names.add(call.name)
        call = call._replace(args=plain(call.args))
        response = await starting.start(function, {}, self._context, call)
        if "job_id" not in response:
            _warn_once(call.name, f"no job could start. {response['error']}")
            return None
        self._lasting.detach()
        self._task.add_done_callback(functools.partial(self._ended, response["job_id"]))
        return response

    def _ended(self, job_id: str, task: "asyncio.Task[Any]") -> None:
        with suppress(concurrent.futures.InvalidStateError):  # The job has been cancelled.
            try:
                if task.cancelled():
                    raise JobError("The call was interrupted. It may have partly run.")
                result, late = _with_parts(task.result()), self._lasting.late()
                late = late.but(had_objects=originals.keep(job_id, task.result()))
            except BaseException as error:
                self._outcome.set_exception(error)
            else:
                self._outcome.set_result(Outcome(kind="done", result=result, late=late))

    async def _cancel(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        for scope in list(self._inner):
            engine = await _runtime.get()
            await engine.abandon(scope)


def _with_parts(result: Any) -> Any:
    """`McpToolset` gives a reply as it is on the wire, with its files in base64."""
    if not (isinstance(result, dict) and "isError" in result):
        return result
    return mcp_content.without_base64(
        result, lambda data, kind, name: types.Blob(data=data, mime_type=kind, display_name=name)
    )


def _function_of(body: Callable[..., Any], options: dict[str, Any]) -> JobFunction:
    function = JobFunction(body=body, handle=Job, stored_name=BACKGROUND, **options)
    function.make_local()
    return function


def _nothing() -> None:
    pass


@functools.cache
def _warn_once(tool: str, why: str) -> None:
    logger.warning("%s stays in the foreground, because %s", tool, why)
