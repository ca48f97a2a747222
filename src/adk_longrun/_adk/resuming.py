"""Makes a `Workflow` go on inside the nodes that a crash has cut off.

Left to itself, ADK takes a node for finished if its last event is a message or a change of state.
It also gives an agent that it does run again its input anew, after its earlier events, so that the
model no longer sees the calls that it has made.
"""

from google.adk.agents import BaseAgent
from google.adk.agents.callback_context import CallbackContext
from google.adk.events import Event
from google.adk.plugins import BasePlugin

_RUNNING = 2
_CUT_OFF = "LONGRUN_CUT_OFF"


def marks_of_cut_nodes(events: list[Event]) -> list[Event]:
    """An error for each node that has begun and not ended. ADK runs a failed node again."""
    last: dict[tuple[str, str], Event] = {}
    for event in events:
        for name, node in (event.actions.agent_state or {}).get("nodes", {}).items():
            if node["status"] != _RUNNING:
                last.pop((event.author, name), None)
        names = [each.partition("@")[0] for each in (event.node_info.path or "").split("/")]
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


class ResumeCutNodes(BasePlugin):
    """Puts a cut node's events in the order that its agent left them in, in the run's snapshot."""

    async def before_agent_callback(
        self, *, agent: BaseAgent, callback_context: CallbackContext
    ) -> None:
        events = callback_context.session.events
        path = callback_context.get_invocation_context().node_path
        own = [each for each in events if path and each.node_info.path == path]
        stored = [each for each in own if each.author != "user"]
        if not stored or stored[-1].error_code != _CUT_OFF:
            return
        inputs = [each for each in own if each.author == "user"]
        work = [each for each in stored if each.error_code != _CUT_OFF]
        for each in inputs:
            each.timestamp = work[0].timestamp
        # ADK goes on with a call only if nothing follows it, not even the graph's own notes.
        moved = {each.id for each in (*inputs, work[-1], stored[-1])}
        first = next(n for n, each in enumerate(events) if each is work[0])
        rest = [each for each in events[first:] if each.id not in moved]
        answers_follow = any(
            each.author == "user" and each.get_function_responses()
            for each in events[events.index(work[-1]) :]
        )
        if not answers_follow:
            events[first:] = [*inputs, *rest, work[-1]]
