"""Passes an update through the app's tool callbacks, as if the tool had just returned it."""

import asyncio
import copy
import logging
from typing import Any, NamedTuple

from google.adk.agents import BaseAgent, InvocationContext, LlmAgent
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.events import Event, EventActions
from google.adk.plugins import BasePlugin, PluginManager
from google.adk.tools import BaseTool, ToolContext
from pydantic_core import to_jsonable_python

from .. import _adk
from .._core.errors import JobError
from .._core.record import Record
from .._core.text import one_line
from . import callers, long_results, trees
from .faults import call_app_code
from .memo import memo_of, transcript_of
from .reading import job_id_in
from .transcript import Call

_WITHHELD = "The result was withheld, because a callback that checks it failed."

logger = logging.getLogger("adk_longrun")


class Screened(NamedTuple):
    """An update as the callbacks have left it."""

    response: dict[str, Any]
    #: The job's and the callbacks' changes to state and artifacts.
    actions: EventActions
    is_withheld: bool = False


def is_screened(agent: object, plugins: PluginManager) -> bool:
    """Whether the app has an after-tool callback for this agent's tools."""
    own = agent.canonical_after_tool_callbacks if isinstance(agent, LlmAgent) else []
    return bool(own) or any(
        type(each).after_tool_callback is not BasePlugin.after_tool_callback
        for each in callers.app_plugins(plugins)
    )


async def screen(
    ctx: InvocationContext,
    call: Call,
    response: dict[str, Any],
    record: Record | None,
    changes: EventActions | None = None,
) -> Screened:
    """Run the callbacks on an update. If they keep failing, withhold it.

    `changes` are the job's own changes to state and artifacts, and are withheld with the response.
    """
    # A `background` call's response has passed the callbacks before it was stored.
    if record and record.caller.screens and not record.question:
        return Screened(dict(response), changes or EventActions())
    variables = memo_of(ctx.session).variables.get(call.id)

    def attempt() -> "asyncio.Task[Screened]":
        # Each update gets a copy of the call's context variables, since a plugin may pop a span
        # that it pushed before the tool.
        work = _screen(ctx, call, response, record, copy.deepcopy(changes) or EventActions())
        return asyncio.create_task(work, context=variables.copy() if variables else None)

    try:
        return await call_app_code(attempt, f"A tool callback of {call.name}")
    except Exception as error:
        cause = one_line(f"{type(error).__name__}: {error}")
        logger.error("An update of %s (call %s) was withheld: %s", call.name, call.id, cause)
        kept = ("job_id", "status", "progress", "elapsed_seconds") if job_id_in(response) else ()
        facts = {key: response[key] for key in kept if key in response}
        return Screened({**facts, "error": _WITHHELD}, EventActions(), is_withheld=True)


async def screen_for_tool(
    context: ToolContext, record: Record, args: dict[str, Any], payload: dict[str, Any]
) -> dict[str, Any]:
    """Screen a job's whole payload for a tool that shows it, such as `check_job`.

    The tool then cuts it.
    """
    ctx = context.get_invocation_context()
    calls = transcript_of(context.session).calls
    name = record.name
    known = [each for each in calls.values() if (each.name, each.job_id) == (name, record.id)]
    # The call is missing if it was rewound, or left out of this snapshot.
    origin = Event(author=context.agent_name, branch=ctx.branch)
    call = known[-1] if known else Call("", name, args, origin, -1)
    # The callbacks see the state that the job has set, which is stored only with its own response.
    own = (
        dict(record.outcome.state_delta)
        if record.state == "done" and not record.delivery.delivered
        else {}
    )
    payload = await long_results.whole(record, payload)
    screened = await screen(ctx, call, payload, record, EventActions(state_delta=own))
    changed = screened.actions.state_delta.items()
    context.actions.state_delta.update(item for item in changed if item not in own.items())
    context.actions.artifact_delta.update(screened.actions.artifact_delta)
    return screened.response


async def _screen(
    ctx: InvocationContext,
    call: Call,
    response: dict[str, Any],
    record: Record | None,
    changes: EventActions,
) -> Screened:
    agent = _caller(ctx, call)
    ctx = ctx.model_copy(update={"agent": agent, "branch": call.event.branch})
    llm = agent if isinstance(agent, LlmAgent) else None
    has_own = llm and (llm.canonical_after_tool_callbacks or llm.canonical_on_tool_error_callbacks)
    if not (has_own or callers.app_plugins(ctx.plugin_manager)):
        return Screened(response, changes)

    context = ToolContext(ctx, function_call_id=call.id, event_actions=changes)
    tool = await _tool(ctx, llm, call.name)
    args = copy.deepcopy(call.args)
    shown = await after_error_callbacks(context, args, copy.deepcopy(response), call.name)
    if not (record and record.is_background) or record.state == "failed" or record.question:
        shown = await after_tool(tool, args, context, shown)
    elif record.state == "done" and is_screened(llm, ctx.plugin_manager):
        # Release 0.3.0 stored a `background` call's response before its callbacks had seen it.
        if record.outcome.late and record.outcome.late.had_objects:
            raise JobError("Its objects are gone, so the callbacks cannot check them.")
        shown["result"] = await after_tool(tool, args, context, shown["result"])
    shown = to_jsonable_python(shown, bytes_mode="base64")
    actions = EventActions(state_delta=changes.state_delta, artifact_delta=changes.artifact_delta)
    return Screened(shown if isinstance(shown, dict) else {"result": shown}, actions)


async def after_error_callbacks(
    context: ToolContext, args: dict[str, Any], payload: dict[str, Any], name: str
) -> dict[str, Any]:
    """What the tool-error callbacks make of a failed job's payload. Any other is left as it is."""
    if not job_id_in(payload) or payload.get("status") != "failed":
        return payload
    ctx = context.get_invocation_context()
    tool = await _tool(ctx, ctx.agent if isinstance(ctx.agent, LlmAgent) else None, name)
    error = JobError(str(payload.get("error")), payload.get("details"))
    answer: dict[str, Any] | None = await on_tool_error(tool, args, context, error)
    return payload if answer is None else answer


async def after_tool(
    tool: BaseTool, args: dict[str, Any], context: ToolContext, response: Any
) -> Any:
    """The response as the plugins' and the agent's after-tool callbacks pass it."""
    ctx = context.get_invocation_context()
    answer = await ctx.plugin_manager.run_after_tool_callback(
        tool=tool, tool_args=args, tool_context=context, result=response
    )
    if answer is None and isinstance(ctx.agent, LlmAgent):
        callbacks = ctx.agent.canonical_after_tool_callbacks
        answer = await _adk.first_answer(
            callbacks, tool=tool, args=args, tool_context=context, tool_response=response
        )
    return response if answer is None else answer


async def on_tool_error(
    tool: BaseTool, args: dict[str, Any], context: ToolContext, error: Any
) -> Any:
    """The response that a plugin's or the agent's tool-error callback gives, if one does."""
    ctx = context.get_invocation_context()
    answer = await ctx.plugin_manager.run_on_tool_error_callback(
        tool=tool, tool_args=args, tool_context=context, error=error
    )
    if answer is None and isinstance(ctx.agent, LlmAgent):
        callbacks = ctx.agent.canonical_on_tool_error_callbacks
        answer = await _adk.first_answer(
            callbacks, tool=tool, args=args, tool_context=context, error=error
        )
    return answer


def _caller(ctx: InvocationContext, call: Call) -> Any:
    """The agent that made the call. If it is not in this tree, the one that is running."""
    agent = ctx.agent
    name = call.event.author
    if isinstance(agent, BaseAgent):
        return agent if agent.name == name else trees.find(agent.root_agent, name) or agent
    return agent


async def _tool(ctx: InvocationContext, agent: LlmAgent | None, name: str) -> BaseTool:
    """The agent's tool of this name. Toolsets are searched last, since they may call a server."""
    for tool in agent.tools if agent else ():
        if isinstance(tool, BaseTool) and tool.name == name:
            return tool
    for tool in await agent.canonical_tools(ReadonlyContext(ctx)) if agent else ():
        if tool.name == name:
            return tool
    return BaseTool(name=name, description="A tool that is gone.", is_long_running=True)
