"""Keeps a restart from running an inner agent's tool call a second time.

ADK resumes a session by running every call that has no response there. But a call that was cut
off may have done its work, and the responses to one reply are stored only once all have come.
"""

from typing import Any

from google.adk.events import Event
from google.adk.plugins import BasePlugin
from google.adk.tools import BaseTool, ToolContext
from google.genai import types

from .. import _adk
from .._core.ids import digest
from .._delivery import batch, trees
from .._execution.notes import Notes
from .inner_progress import Progress
from .inner_session import InnerSession, Item

#: What a call's note holds, unless that is its response.
_BEGAN = "began"
_RAISED = "raised"
_CUT_OFF = (
    "A restart cut this call off, so its outcome is unknown. It may have partly or wholly run. "
    "Call it again only if doing it twice is safe."
)
_NOT_KEPT = "This call has run, but a restart has lost its result."


class CallsRunOnce(BasePlugin):
    def __init__(self, session: InnerSession, notes: Notes, progress: Progress) -> None:
        super().__init__(name="adk_longrun_calls_run_once")
        self._session = session
        self._notes = notes
        self._progress = progress

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> Any:
        name = self._note_of(tool, tool_context)
        if not name:
            return None
        note = self._notes.recall(name)
        if note in (None, _RAISED):  # An operator's retry tries a failed call again.
            await self._notes.keep(name, _BEGAN)
            return None
        if note == _BEGAN:
            self._progress.log(f"A restart cut off {tool.name}. The agent is told so.")
            return {"error": _CUT_OFF}
        if note == _NOT_KEPT:
            return {"error": _NOT_KEPT}

        item = Item.model_validate_json(note)
        assert item.event is not None
        tool_context.state.update(item.event.actions.state_delta)
        for filename, part in item.artifacts.items():
            await tool_context.save_artifact(filename, part)
        for action in ("skip_summarization", "transfer_to_agent", "escalate"):
            setattr(tool_context.actions, action, getattr(item.event.actions, action))
        return (item.event.get_function_responses()[0].response or {})["result"]

    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, result: Any
    ) -> None:
        name = self._note_of(tool, tool_context)
        reply = batch.event_with_call(tool_context)
        if not (name and reply and len(reply.get_function_calls()) > 1):
            return
        actions = tool_context.actions.model_copy()
        if actions.requested_tool_confirmations or actions.requested_auth_configs:
            await self._notes.keep(name, _RAISED)  # It has yet to do its work.
            return
        changes = actions.state_delta.items()
        actions.state_delta = {key: value for key, value in changes if not key.startswith("temp:")}
        # None would have ADK run the tool.
        response = {"result": {"result": None} if result is None else result}
        part = types.Part.from_function_response(name=tool.name, response=response)
        event = Event(author=reply.author, content=types.UserContent([part]), actions=actions)
        item = await self._session.item_of(event)
        stored = item.model_dump_json(exclude_defaults=True, fallback=str)
        await self._notes.keep(name, stored if self._notes.can_keep(len(stored)) else _NOT_KEPT)

    async def on_tool_error_callback(
        self,
        *,
        tool: BaseTool,
        tool_args: dict[str, Any],
        tool_context: ToolContext,
        error: BaseException,
    ) -> None:
        if isinstance(error, Exception) and (name := self._note_of(tool, tool_context)):
            await self._notes.keep(name, _RAISED)

    def _note_of(self, tool: BaseTool, context: ToolContext) -> str | None:
        """None for a call that may run again, or that is in an `AgentTool`'s own session."""
        reply = batch.event_with_call(context)
        if not (reply and self._session.is_kept and context.session.id == self._session.id):
            return None
        if trees.is_ours(tool) and not trees.starts_job(tool):
            return None
        if _adk.is_safe_to_resume(tool):
            return None
        call = [reply.id, context.function_call_id, context.tool_confirmation is not None]
        return f"{self._session.name} call {digest(call)[:12]}"
