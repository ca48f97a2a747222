"""Answers questions about an agent's place in its tree, and about its tools."""

from collections.abc import Iterable
from typing import Any

from google.adk.agents import BaseAgent, InvocationContext, LlmAgent
from google.adk.events import Event

from .. import _adk

#: The prefix of the id of a session that a job has made for an inner agent.
INNER_SESSION_PREFIX = "ask_agent-"
#: The name of the harness's plugin.
HARNESS_PLUGIN = "adk_longrun"


def is_plain_agent(agent: object) -> bool:
    """Whether it is an `LlmAgent` and not a `JobAgent`."""
    return isinstance(agent, LlmAgent) and not isinstance(agent, _adk.HookedAgent)


def talks_to_user(agent: object) -> bool:
    """Whether the user speaks next when this agent's turn ends, as opposed to another agent."""
    while isinstance(agent, LlmAgent) and agent.mode in (None, "chat"):
        agent = agent.parent_agent
    return agent is None


def can_be_picked(agent: Any, root: Any) -> bool:
    """Whether ADK gives a message to this agent, if it was the last to speak."""
    while not agent or agent.name != root.name:  # A run has a copy of its agent.
        if not (agent and talks_to_user(agent)) or agent.disallow_transfer_to_parent:
            return False
        agent = agent.parent_agent
    return isinstance(root, LlmAgent)


def is_step(ctx: InvocationContext) -> bool:
    """Whether the agent's reply is passed on as a result, to a next step or to a caller."""
    return is_inner(ctx) or not talks_to_user(ctx.agent)


def is_inner(ctx: InvocationContext) -> bool:
    """Whether the session ends with its agent's reply, as in an `AgentTool` or `ask_agent`."""
    return _adk.inside_agent_tool(ctx) or is_in_a_job(ctx)


def is_in_a_job(ctx: InvocationContext) -> bool:
    return _adk.outermost_run(ctx).session.id.startswith(INNER_SESSION_PREFIX)


def gets_updates(ctx: InvocationContext) -> bool:
    """Whether the running agent follows its jobs, or a harness pushes to it."""
    is_pushed = bool(ctx.plugin_manager.get_plugin(HARNESS_PLUGIN)) and not is_live(ctx)
    return isinstance(ctx.agent, _adk.HookedAgent) or is_pushed


def is_live(ctx: InvocationContext) -> bool:
    """Whether the running agent uses a live model.

    The queue alone does not tell, since a text agent that runs within a live session has it too.
    """
    queue = ctx.live_request_queue
    if isinstance(ctx.agent, _adk.HookedAgent):
        return ctx.agent.name in getattr(queue, "speakers", ())
    return queue is not None and not (ctx.run_config and ctx.run_config.support_cfc)


def find(node: object, name: str) -> BaseAgent | None:
    """The agent of this name, among sub-agents and the nodes of workflows."""
    if isinstance(node, BaseAgent) and node.name == name:
        return node
    return next(filter(None, (find(child, name) for child in children(node))), None)


def has_job_tools(node: object) -> bool:
    """Whether this agent, or any below it, lists a job tool. Toolsets are not asked."""
    tools = getattr(node, "tools", ())
    return any(map(starts_job, tools)) or any(map(has_job_tools, children(node)))


def may_start_jobs(node: object) -> bool:
    """Whether this agent, or any below it or among its tools, lists a tool that may be slow."""
    for tool in getattr(node, "tools", ()):
        if is_about_jobs(tool) or may_start_jobs(getattr(tool, "agent", None)):
            return True
    return any(map(may_start_jobs, children(node)))


def is_about_jobs(tool: object) -> bool:
    """Whether the tool can start a job, is long-running, or is one of the library's."""
    is_long_running = getattr(tool, "is_long_running", False)
    return is_long_running or starts_job(tool) or is_background(tool) or is_library_tool(tool)


def is_library_tool(tool: object) -> bool:
    """Whether this library defines the tool or the toolset."""
    module = getattr(getattr(tool, "func", None) or type(tool), "__module__", None) or ""
    return module.partition(".")[0] == "adk_longrun" and not is_background(tool)


def children(node: object) -> Iterable[object]:
    graph = getattr(node, "graph", None)
    return graph.nodes if graph else getattr(node, "sub_agents", ())


def starts_job(tool: object) -> bool:
    """Whether a tool is a `@long_running` or `@person_task` function."""
    return hasattr(getattr(tool, "func", tool), "job_function")


def is_background(tool: object) -> bool:
    return hasattr(tool, "background_options")


def inline_transfer(event: Event) -> Event:
    """Hide a transfer from the runner, which would end the run that is yielding the event.

    The transfer still happens: the model flow has its own copy, and runs the target inside this
    run.
    """
    if not event.actions.transfer_to_agent:
        return event
    actions = event.actions.model_copy(update={"transfer_to_agent": None})
    return event.model_copy(update={"actions": actions})
