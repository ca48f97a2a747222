"""`background`: any tool as it is, whose slow calls become jobs."""

import copy
import functools
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, overload

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.tools import AgentTool, BaseTool, FunctionTool, LongRunningFunctionTool, ToolContext
from google.adk.tools.base_toolset import BaseToolset
from google.adk.workflow import BaseNode

from .._core.limits import require_positive
from .._core.options import JobOptions
from .._delivery import batch, trees
from .agent_job import AgentJob
from .background_call import BackgroundCall, warn_once

_OPTIONS = ("expected_seconds", "check_ins", "deadline_seconds", "hint")
#: The options that only an agent with `restartable=True` takes.
_RESTARTABLE_OPTIONS = (
    "name",
    "max_attempts",
    "operator_only",
    "concurrency",
    "per_tenant",
    "hold_slot",
)


@overload
def background(tool: BaseToolset, after_seconds: float = 2, **options: Any) -> BaseToolset: ...
@overload
def background(
    tool: BaseTool | BaseNode | Callable[..., Any], after_seconds: float = 2, **options: Any
) -> BaseTool: ...
def background(tool: Any, after_seconds: float = 2, **options: Any) -> Any:
    """Let a function, a tool, an agent or a toolset go on as a job when a call of it is slow.

    A call that ends within `after_seconds` answers as it always has. The options are
    `expected_seconds`, `check_ins`, `deadline_seconds` and `hint`, as for `long_running`.

    An agent with `restartable=True` survives a restart, and can run on a worker. It also takes
    `name`, `max_attempts`, `concurrency`, `per_tenant` and `hold_slot`, and `operator_only`, which
    keeps its questions for an operator.
    """
    if after_seconds not in (0, math.inf):
        require_positive("after_seconds", after_seconds)
    is_restartable = options.pop("restartable", False)
    if is_restartable and not (isinstance(tool, BaseNode) or type(tool) is AgentTool):
        raise TypeError(
            "Only an agent, a Workflow or a plain AgentTool can be restartable in background. "
            "For a function, use @long_running(restartable=True)."
        )
    unknown = options.keys() - {*_OPTIONS, *(_RESTARTABLE_OPTIONS if is_restartable else ())}
    if unknown:
        raise TypeError(
            f"background has no option {', '.join(sorted(unknown))}. It takes expected_seconds, "
            "check_ins, deadline_seconds and hint. For the others, use @long_running, or give an "
            "agent restartable=True."
        )
    operator_only = options.pop("operator_only", False)
    checked = JobOptions(milestones=(), restartable=is_restartable, **options)
    if isinstance(tool, BaseAgent):
        is_step = isinstance(tool, LlmAgent) and tool.mode == "single_turn"
        tool = AgentTool(tool.clone({"mode": "chat"}) if is_step else tool)
    if is_restartable or isinstance(tool, BaseNode):  # No `AgentTool` can run a `Workflow`.
        if after_seconds == math.inf:
            raise ValueError("after_seconds must be finite here, since each call is a job.")
        checked = replace(checked, inline_seconds=after_seconds)
        return AgentJob(tool, sys._getframe(1), checked, operator_only)  # noqa: SLF001

    if callable(tool) and not isinstance(tool, BaseTool | BaseToolset | type):
        tool = FunctionTool(tool)
    if not isinstance(tool, BaseTool | BaseToolset):
        raise TypeError(
            f"background takes a function, a tool, an agent or a toolset, not {tool!r}."
        )
    if isinstance(tool, BaseTool):
        problem = _refusal(tool)
        if problem:
            raise TypeError(f"{tool.name} cannot go to the background: {problem}.")
    return _with_mixin(tool, (after_seconds, checked))


def adapted(tools: list[Any]) -> list[Any]:
    """An agent's tools, with bare job functions and `AgentTool`s that start jobs wrapped."""

    def adapt(tool: Any) -> Any:
        if inspect.isfunction(tool) and trees.starts_job(tool):
            return LongRunningFunctionTool(tool)
        if type(tool) is AgentTool and trees.may_start_jobs(tool.agent):
            return background(tool, math.inf)  # It becomes a job only when its agent starts one.
        return tool

    return list(map(adapt, tools))


def _refusal(tool: BaseTool) -> str | None:
    """Why this tool cannot go to the background, or None if it can."""
    func = getattr(tool, "func", None)
    if tool.is_long_running or trees.starts_job(tool):
        return "it is long-running already"
    if inspect.isgeneratorfunction(func) or inspect.isasyncgenfunction(func):
        return "it streams its output into the run"
    return "it is about jobs itself" if trees.is_library_tool(tool) else None


class _ToolMixin(BaseTool):
    background_options: tuple[float, JobOptions]

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> Any:
        run = super().run_async
        ctx = tool_context.get_invocation_context()
        member = batch.member_of(tool_context)
        if not (member and (trees.gets_updates(ctx) or trees.is_inner(ctx))):
            problem = "its agent gets no updates here. Make that a JobAgent."
        elif trees.is_live(ctx) and ctx.run_config and ctx.run_config.tool_thread_pool_config:
            problem = "tool_thread_pool_config gives it a loop that ends with the call."
        else:
            seconds, options = self.background_options
            call = BackgroundCall(
                self, args, member, lambda context: run(args=args, tool_context=context), options
            )
            return await call.answer(seconds)
        warn_once(self.name, problem)
        return await run(args=args, tool_context=tool_context)


class _ToolsetMixin(BaseToolset):
    background_options: tuple[float, JobOptions]

    async def get_tools(self, readonly_context: ReadonlyContext | None = None) -> list[BaseTool]:
        tools = await super().get_tools(readonly_context)  # type: ignore[safe-super]
        options = self.background_options
        return [each if _refusal(each) else _with_mixin(each, options) for each in tools]


def _with_mixin(original: Any, options: tuple[float, JobOptions]) -> Any:
    """A copy whose class extends the original's, since ADK and apps tell tools by their class."""
    wrapped = copy.copy(original)
    if not trees.is_background(original):
        wrapped.__class__ = _subclass(original.__class__)
    wrapped.background_options = options
    return wrapped


@functools.cache
def _subclass(kind: type) -> type:
    mixin = _ToolMixin if issubclass(kind, BaseTool) else _ToolsetMixin
    return type(kind.__name__, (mixin, kind) if kind is not BaseTool else (mixin,), {})
