"""Turns a confirmation inside a running `AgentTool` into a question of its job.

`AgentTool` discards its session when its agent pauses, so the call waits for the answer in place.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from google.adk.plugins import BasePlugin
from google.adk.tools import BaseTool, ToolContext
from google.adk.tools.tool_confirmation import ToolConfirmation

from .. import _adk
from .._delivery import batch
from . import asking


class Confirmations(BasePlugin):
    """`get_ask` gives the means to ask, or None if no job could start."""

    def __init__(
        self, who: str, get_ask: Callable[[], Awaitable[asking.Ask | None]], outside: ToolContext
    ) -> None:
        super().__init__(name="adk_longrun_confirmations")
        self._who = who
        self._get_ask = get_ask
        self._outside = outside

    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, result: Any
    ) -> Any:
        actions = tool_context.actions
        call_id = tool_context.function_call_id or ""
        request = actions.requested_tool_confirmations.get(call_id)
        reply = batch.event_with_call(tool_context)
        if not (request and reply) or tool_context is self._outside:
            return None
        member = batch.member_of(tool_context)
        if member:
            member.has_had_turn.set()  # The reply's other calls need not wait for a person.
        ask = await self._get_ask()
        if not ask:
            return None

        hint = asking.for_a_person(request.hint)
        answer = await asking.confirm(ask, self._who, tool.name, tool_args, hint, request.payload)
        ctx = _adk.run_of(tool_context)
        event = await _adk.call_tools(ctx, reply, [tool], {call_id: ToolConfirmation(**answer)})
        del actions.requested_tool_confirmations[call_id]
        actions.skip_summarization = None
        if event is None:
            return {}
        batch.merge_actions(event.actions, actions)
        return event.get_function_responses()[0].response
