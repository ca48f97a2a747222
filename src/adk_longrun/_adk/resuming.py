"""Makes a `Workflow` go on inside the nodes that a crash has cut off.

Left to itself, ADK resumes a graph wrongly in four ways:

- It takes a node for finished if the node's last event is a message or a change of state.
- It gives a resumed agent its input after its earlier events, which hides those from the model.
- It resumes a tool call only if no event follows it, not even one of the graph's checkpoints.
- It runs a `SequentialAgent` or a `LoopAgent` that is a node again from its first step.
"""

from google.adk.agents import BaseAgent, InvocationContext
from google.adk.agents.callback_context import CallbackContext
from google.adk.events import Event
from google.adk.plugins import BasePlugin

#: A node's status in a checkpoint.
_RUNNING = 2
_CUT_OFF = "LONGRUN_CUT_OFF"


def marks_of_cut_nodes(events: list[Event]) -> list[Event]:
    """An error event for each node that has begun and not ended, so that ADK runs it again."""
    last: dict[tuple[str, str], Event] = {}
    for event in events:
        for name, node in (event.actions.agent_state or {}).get("nodes", {}).items():
            if node["status"] != _RUNNING:
                last.pop((event.author, name), None)
        names = _names_in(event.node_info.path)
        if len(names) < 2 or event.author == "user":
            continue
        key = (names[-2], names[-1])
        has_result = event.output is not None or event.node_info.message_as_output
        has_ended = has_result or event.actions.end_of_agent or event.actions.route is not None
        if has_ended and event.author in key:
            last.pop(key, None)
        else:
            last[key] = event

    marks = []
    for event in last.values():
        mark = Event(author=event.author, invocation_id=event.invocation_id, error_code=_CUT_OFF)
        mark.node_info.path = event.node_info.path
        marks.append(mark)
    return marks


def hide_new_checkpoint(events: list[Event]) -> None:
    """Take the event that was just appended out of a run's snapshot, if it is a graph's checkpoint.

    A graph reads only the checkpoints of earlier runs.
    """
    event = events[-1]
    if "nodes" in (event.actions.agent_state or {}) and not event.content:
        events.pop()


class ResumeCutNodes(BasePlugin):
    """Before an agent that is a node runs again, this puts it back where it was."""

    async def before_agent_callback(
        self, *, agent: BaseAgent, callback_context: CallbackContext
    ) -> None:
        ctx = callback_context.get_invocation_context()
        if _names_in(ctx.node_path)[-1] != agent.name:
            return
        events = callback_context.session.events
        own = [each for each in events if each.node_info.path == ctx.node_path]
        if agent.sub_agents:
            _restore_agent_states(ctx, own)
        _restore_order(events, own)


def _restore_agent_states(ctx: InvocationContext, own: list[Event]) -> None:
    """ADK restores them under the node's path, but each agent looks under its own name."""
    for event in own:
        if event.invocation_id != ctx.invocation_id:
            continue
        if event.actions.end_of_agent or event.actions.agent_state is not None:
            ctx.end_of_agents[event.author] = bool(event.actions.end_of_agent)
        if event.actions.end_of_agent:
            ctx.agent_states.pop(event.author, None)
        elif event.actions.agent_state is not None:
            ctx.agent_states[event.author] = event.actions.agent_state


def _restore_order(events: list[Event], own: list[Event]) -> None:
    """In the snapshot, put an interrupted node's input first and its last event last.

    The error event from `marks_of_cut_nodes` is removed.
    """
    stored = [each for each in own if each.author != "user"]
    if not stored or stored[-1].error_code != _CUT_OFF:
        return
    inputs = [each for each in own if each.author == "user"]
    work = [each for each in stored if each.error_code != _CUT_OFF]
    for each in inputs:
        each.timestamp = work[0].timestamp
    later = events[events.index(work[-1]) :]
    if any(each.author == "user" and each.get_function_responses() for each in later):
        return  # It stopped at a question, and ADK goes on from the answer.
    moved = {each.id for each in (*inputs, work[-1], stored[-1])}
    first = events.index(work[0])
    rest = [each for each in events[first:] if each.id not in moved]
    events[first:] = [*inputs, *rest, work[-1]]


def _names_in(path: str | None) -> list[str]:
    """A node's path, such as `flow@1/fetch@2`, has a name and a run's number for each level."""
    return [each.partition("@")[0] for each in (path or "").split("/")]
