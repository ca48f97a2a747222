"""Where an agent stands in its tree, which decides what the end of its turn means."""

from collections.abc import Iterable

from google.adk.agents import BaseAgent, InvocationContext, LlmAgent
from google.adk.events import Event

from . import adk

#: The id of a session that `ask_agent` made begins with this.
OWN_SESSION = "ask_agent-"
#: The name of the harness's plugin.
HARNESS = "adk_longrun"


def talks_to_user(agent: object) -> bool:
    """Whether this agent, and each above it, gives the turn to the user when it is done."""
    while isinstance(agent, LlmAgent) and agent.mode in (None, "chat"):
        agent = agent.parent_agent
    return agent is None


def is_step(ctx: InvocationContext) -> bool:
    """Whether ending the turn passes the reply on as a result: to a next step, or to a caller."""
    return is_inner(ctx) or not talks_to_user(ctx.agent)


def is_inner(ctx: InvocationContext) -> bool:
    """Whether the session ends with its agent's reply, as in an `AgentTool` or `ask_agent`."""
    return adk.inside_agent_tool(ctx) or is_in_a_job(ctx)


def is_in_a_job(ctx: InvocationContext) -> bool:
    return adk.outermost_run(ctx).session.id.startswith(OWN_SESSION)


def gets_updates(ctx: InvocationContext) -> bool:
    """Whether the running agent follows its jobs, or a harness pushes to it."""
    is_pushed = bool(ctx.plugin_manager.get_plugin(HARNESS)) and not is_on_a_call(ctx)
    return isinstance(ctx.agent, adk.HookedAgent) or is_pushed


def is_on_a_call(ctx: InvocationContext) -> bool:
    """Whether the running agent's model is a live one. A call's steps have its queue too."""
    queue = ctx.live_request_queue
    if isinstance(ctx.agent, adk.HookedAgent):
        return ctx.agent.name in getattr(queue, "speakers", ())
    return queue is not None and not (ctx.run_config and ctx.run_config.support_cfc)


def find(node: object, name: str) -> BaseAgent | None:
    """The agent of this name, among sub-agents and the nodes of workflows."""
    if isinstance(node, BaseAgent) and node.name == name:
        return node
    return next(filter(None, (find(child, name) for child in _children(node))), None)


def has_job_tools(node: object) -> bool:
    """Whether this agent, or any below it, lists a job tool. Toolsets are not asked."""
    tools = getattr(node, "tools", ())
    return any(map(starts_job, tools)) or any(map(has_job_tools, _children(node)))


def _children(node: object) -> Iterable[object]:
    graph = getattr(node, "graph", None)
    return graph.nodes if graph else getattr(node, "sub_agents", ())


def starts_job(tool: object) -> bool:
    """Whether a tool is a `@long_running` or `@person_task` function."""
    return hasattr(getattr(tool, "func", tool), "job_function")


def is_background(tool: object) -> bool:
    return hasattr(tool, "background_options")


def inline_transfer(event: Event) -> Event:
    """Hide a transfer from the runner, which would close the run that is passing the event on.

    The model flow acts on its own copy, and runs the target from within that run.
    """
    if not event.actions.transfer_to_agent:
        return event
    actions = event.actions.model_copy(update={"transfer_to_agent": None})
    return event.model_copy(update={"actions": actions})
