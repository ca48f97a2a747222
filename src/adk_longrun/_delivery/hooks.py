"""Small callbacks that `JobAgent` has, and that the harness lends to any other agent."""

import uuid
from typing import Any

from google.adk.agents import InvocationContext
from google.adk.events import Event, EventActions
from google.adk.models import LlmResponse
from google.adk.sessions import Session
from google.adk.tools import BaseTool, ToolContext

from . import trees
from .memo import memo_of, transcript_of
from .reading import job_id_in


def pass_placeholder(
    tool: BaseTool, args: dict[str, Any], tool_context: ToolContext, tool_response: Any
) -> Any:
    """A `background` tool's callbacks were written for its own responses, and see only those."""
    is_placeholder = trees.is_background(tool) and job_id_in(tool_response)
    return tool_response if is_placeholder else None


def note_silent_tool(
    tool: BaseTool, args: dict[str, Any], tool_context: ToolContext, tool_response: Any
) -> None:
    """ADK makes no event for a long-running tool that returns nothing, so its state is lost."""
    actions = tool_context.actions
    silent = tool.is_long_running and not tool_response
    if silent and (actions.state_delta or actions.artifact_delta):
        unsaved = memo_of(tool_context.session).unsaved
        unsaved.setdefault(tool_context.agent_name, []).append(actions)


#: The after-tool callbacks that are the library's own.
AFTER_TOOL = (pass_placeholder, note_silent_tool)


def unsaved_changes(session: Session, author: str, branch: str | None) -> list[Event]:
    """The events that keep what `note_silent_tool` has noted."""
    return [
        Event(
            author=author,
            branch=branch,
            actions=EventActions(state_delta=each.state_delta, artifact_delta=each.artifact_delta),
        )
        for each in memo_of(session).unsaved.pop(author, ())
    ]


def separate_ids(ctx: InvocationContext, response: LlmResponse) -> None:
    """Some providers use a call's id again, and one call would then get another's updates."""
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
