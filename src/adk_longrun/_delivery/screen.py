"""Passes an update through the app's tool callbacks, as if the tool had just returned it."""

import copy
import logging
from typing import Any, NamedTuple

from google.adk.agents import BaseAgent, InvocationContext, LlmAgent
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.events import Event, EventActions
from google.adk.plugins import BasePlugin, PluginManager
from google.adk.tools import BaseTool, ToolContext
from pydantic_core import to_jsonable_python

from .._model.errors import JobError
from .._model.record import Record
from .._model.text import one_line
from . import adk, hooks, long_results, originals, trees
from .failures import insist
from .memo import transcript_of
from .reading import job_id_in
from .transcript import Call

_WITHHELD = "The result was withheld, because a callback that checks it failed."

logger = logging.getLogger("adk_longrun")


class Screened(NamedTuple):
    response: dict[str, Any]
    #: The job's and the callbacks' changes to state and artifacts.
    actions: EventActions
    is_withheld: bool = False


def is_screened(agent: object, plugins: PluginManager) -> bool:
    """Whether the app has an after-tool callback for this agent's tools."""
    own = agent.canonical_after_tool_callbacks if isinstance(agent, LlmAgent) else []
    return any(each not in hooks.AFTER_TOOL for each in own) or any(
        type(each).after_tool_callback is not BasePlugin.after_tool_callback
        for each in plugins.plugins
    )


async def screen(
    ctx: InvocationContext,
    call: Call,
    response: dict[str, Any],
    changes: EventActions | None = None,
) -> Screened:
    """`changes` are the job's own, to state and artifacts. They are withheld with the response."""
    try:
        return await insist(
            lambda: _screen(ctx, call, response, copy.deepcopy(changes) or EventActions()),
            f"A tool callback of {call.name}",
        )
    except Exception as error:
        cause = one_line(f"{type(error).__name__}: {error}")
        logger.error("An update of %s (call %s) was withheld: %s", call.name, call.id, cause)
        kept = ("job_id", "status", "progress", "elapsed_seconds") if job_id_in(response) else ()
        facts = {key: response[key] for key in kept if key in response}
        return Screened({**facts, "error": _WITHHELD}, EventActions(), is_withheld=True)


async def screen_for_tool(
    context: ToolContext, record: Record, args: dict[str, Any], payload: dict[str, Any]
) -> dict[str, Any]:
    """Screen all of a job's payload, which a tool is about to show. The tool then cuts it."""
    ctx, calls = context.get_invocation_context(), transcript_of(context.session).calls
    name = record.name
    known = [each for each in calls.values() if (each.name, each.job_id) == (name, record.id)]
    # The call is missing if it was rewound, or left out of this snapshot.
    origin = Event(author=context.agent_name, branch=ctx.branch)
    call = known[-1] if known else Call("", name, args, origin, -1)
    # The callbacks see the state that the job has set, which is stored only with its own response.
    own = dict(record.state_delta) if record.state == "done" and not record.delivered else {}
    payload = await long_results.whole(record, payload)
    screened = await screen(ctx, call, payload, EventActions(state_delta=own))
    changed = screened.actions.state_delta.items()
    context.actions.state_delta.update(item for item in changed if item not in own.items())
    context.actions.artifact_delta.update(screened.actions.artifact_delta)
    return screened.response


async def _screen(
    ctx: InvocationContext, call: Call, response: dict[str, Any], changes: EventActions
) -> Screened:
    agent = _caller(ctx, call)
    ctx = ctx.model_copy(update={"agent": agent, "branch": call.event.branch})
    llm = agent if isinstance(agent, LlmAgent) else None
    after = llm.canonical_after_tool_callbacks if llm else []
    after = [each for each in after if each not in hooks.AFTER_TOOL]
    on_error = llm.canonical_on_tool_error_callbacks if llm else []
    plugins = ctx.plugin_manager
    if not (after or on_error or plugins.plugins):
        return Screened(response, changes)

    context = ToolContext(ctx, function_call_id=call.id, event_actions=changes)
    args, result = copy.deepcopy(call.args), copy.deepcopy(response)
    common: dict[str, Any] = {"tool": await _tool(ctx, llm, call.name), "tool_context": context}
    # A `background` tool's callbacks get its own response, just as they do when it is quick.
    status = (
        response["status"] if trees.is_background(common["tool"]) and job_id_in(response) else ""
    )
    if status not in ("", "done", "failed"):
        return Screened(response, changes)
    result = await after_error_callbacks(context, args, result, call.name)
    given = result["result"] if status == "done" else result
    if status == "done" and not is_screened(llm, plugins):
        return Screened(response, changes)
    if is_original := status == "done" and await originals.had_objects(response["job_id"]):
        given = originals.of(response["job_id"])
    answer = await plugins.run_after_tool_callback(**common, tool_args=args, result=given)
    if answer is None:
        answer = await adk.first_answer(after, **common, args=args, tool_response=given)
    answer = given if answer is None else answer
    if is_original and answer == originals.of(response["job_id"]):
        answer = result["result"]  # There its files are named, and not in base64.
    shown = to_jsonable_python(answer, bytes_mode="base64")
    shown = result | {"result": shown} if status == "done" else shown
    actions = EventActions(state_delta=changes.state_delta, artifact_delta=changes.artifact_delta)
    return Screened(shown if isinstance(shown, dict) else {"result": shown}, actions)


async def after_error_callbacks(
    context: ToolContext, args: dict[str, Any], payload: dict[str, Any], name: str
) -> dict[str, Any]:
    """What the tool-error callbacks make of a failed job's payload. Any other is left as it is."""
    if not job_id_in(payload) or payload.get("status") != "failed":
        return payload
    ctx = context.get_invocation_context()
    agent = ctx.agent if isinstance(ctx.agent, LlmAgent) else None
    common: dict[str, Any] = {
        "tool": await _tool(ctx, agent, name),
        "tool_context": context,
        "error": JobError(str(payload.get("error")), payload.get("details")),
    }
    answer = await ctx.plugin_manager.run_on_tool_error_callback(**common, tool_args=args)
    if answer is None and agent:
        answer = await adk.first_answer(
            agent.canonical_on_tool_error_callbacks, **common, args=args
        )
    return payload if answer is None else answer


def _caller(ctx: InvocationContext, call: Call) -> Any:
    """The agent that made the call. If it is not in this tree, the one that is running."""
    agent, name = ctx.agent, call.event.author
    if isinstance(agent, BaseAgent):
        return agent if agent.name == name else trees.find(agent.root_agent, name) or agent
    return agent


async def _tool(ctx: InvocationContext, agent: LlmAgent | None, name: str) -> BaseTool:
    """A toolset is asked only if need be, since it may have to reach a server."""
    for tool in agent.tools if agent else ():
        if isinstance(tool, BaseTool) and tool.name == name:
            return tool
    for tool in await agent.canonical_tools(ReadonlyContext(ctx)) if agent else ():
        if tool.name == name:
            return tool
    return BaseTool(name=name, description="A tool that is gone.", is_long_running=True)
