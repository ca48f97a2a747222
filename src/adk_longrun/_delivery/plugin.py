"""The plugin that shapes prompts and tool calls, for a `JobAgent` and any agent under a harness.

It is first in its runner. So the app's plugins see a request that it has prepared, and it can
keep a response from them, since ADK ends a chain of callbacks at the first that returns a value.
"""

from typing import Any

from google.adk.agents import BaseAgent, InvocationContext
from google.adk.agents.callback_context import CallbackContext
from google.adk.events import Event
from google.adk.models import LlmRequest, LlmResponse
from google.adk.plugins import BasePlugin, PluginManager
from google.adk.tools import BaseTool, ToolContext

from . import batch, call_fixes, faults, outcomes, stops, sync_tools, trees
from .prompt import request, session_view


class JobPlugin(BasePlugin):
    """It keeps nothing, so one serves every runner."""

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> None:
        ctx = callback_context.get_invocation_context()
        if trees.gets_updates(ctx) and not trees.is_on_a_call(ctx):
            request.prepare(ctx, llm_request)

    async def after_model_callback(
        self, *, callback_context: CallbackContext, llm_response: LlmResponse
    ) -> None:
        if llm_response.partial:
            return
        ctx = callback_context.get_invocation_context()
        # A live model waits for a response with its own id.
        if trees.gets_updates(ctx) and not trees.is_on_a_call(ctx):
            call_fixes.separate_ids(ctx, llm_response)

    async def on_model_error_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest, error: Exception
    ) -> None:
        faults.note_model_error(callback_context, error)

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> None:
        runs_elsewhere = trees.is_background(tool) or sync_tools.gets_a_thread(tool)
        await batch.join(tool_context, holds_up_the_next=runs_elsewhere)

    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, result: Any
    ) -> Any:
        member = batch.member_of(tool_context)
        if member and member.skips_callbacks:
            return {"result": None} if result is None else result
        if member and tool.is_long_running and not result:
            call_fixes.note_silent_tool(tool_context)
        return None

    async def on_event_callback(
        self, *, invocation_context: InvocationContext, event: Event
    ) -> None:
        await outcomes.name_inline_files(invocation_context.session, event)

    async def after_agent_callback(
        self, *, agent: BaseAgent, callback_context: CallbackContext
    ) -> None:
        await stops.after_agent(agent, callback_context.get_invocation_context())

    async def on_agent_error_callback(
        self, *, agent: BaseAgent, callback_context: CallbackContext, error: Exception
    ) -> None:
        await stops.after_error(agent, callback_context.get_invocation_context(), error)

    async def after_run_callback(self, *, invocation_context: InvocationContext) -> None:
        session_view.retell_hearsay(invocation_context)


_PLUGIN = JobPlugin(name="adk_longrun_jobs")


def install(manager: PluginManager) -> None:
    """Put it first. The list is replaced, since another run may be going through it."""
    if manager.plugins[:1] != [_PLUGIN]:
        manager.plugins = [_PLUGIN, *(each for each in manager.plugins if each is not _PLUGIN)]
