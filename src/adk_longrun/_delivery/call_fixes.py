"""Two fixes for long-running calls: state that ADK would lose, and ids that providers reuse."""

import uuid

from google.adk.agents import InvocationContext
from google.adk.events import Event, EventActions
from google.adk.models import LlmResponse
from google.adk.sessions import Session
from google.adk.tools import ToolContext

from .memo import memo_of, transcript_of


def note_silent_tool(context: ToolContext) -> None:
    """Keep the changes of a long-running tool that has returned nothing.

    ADK makes no event for such a call, so its changes to state and artifacts would be lost.
    """
    unsaved = memo_of(context.session).unsaved.setdefault(context.agent_name, {})
    unsaved[context.function_call_id or ""] = context.actions


def unsaved_changes(session: Session, author: str, branch: str | None) -> list[Event]:
    """Events that store the changes which `note_silent_tool` has kept for this agent."""
    events = []
    for call_id, noted in memo_of(session).unsaved.pop(author, {}).items():
        call = transcript_of(session).calls.get(call_id)
        has_event = call and call.returned  # A callback has given it a response.
        if (noted.state_delta or noted.artifact_delta) and not has_event:
            kept = EventActions(state_delta=noted.state_delta, artifact_delta=noted.artifact_delta)
            events.append(Event(author=author, branch=branch, actions=kept))
    return events


def separate_ids(ctx: InvocationContext, response: LlmResponse) -> None:
    """Give a call a new id if it reuses a long-running call's, whose updates it would then get."""
    parts = response.content.parts if response.content and not response.partial else None
    calls = [part.function_call for part in parts or () if part.function_call]
    if not any(call.id for call in calls):
        return
    slow = {tool.name for tool in ctx.canonical_tools_cache or () if tool.is_long_running}
    earlier = transcript_of(ctx.session).calls.values()
    is_slow: dict[str | None, bool] = {c.id: c.long_running or bool(c.job_id) for c in earlier}
    for call in calls:
        if call.id and call.id in is_slow and (is_slow[call.id] or call.name in slow):
            call.id = f"call-{uuid.uuid4().hex}"
        is_slow[call.id] = call.name in slow
