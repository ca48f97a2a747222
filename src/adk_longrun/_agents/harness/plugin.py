"""Gives any agent under a harness what `JobAgent` does for itself."""

from collections.abc import Awaitable, Callable
from typing import Any

from google.adk.agents import InvocationContext
from google.adk.agents.callback_context import CallbackContext
from google.adk.models import LlmRequest, LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.tools import BaseTool, ToolContext

from ..._delivery import adk, requests
from ..._delivery.ledger import scope_of
from ..._model.record import Scope
from ..agent import JobAgent
from ..decorators import starts_job


class HarnessPlugin(BasePlugin):
    def __init__(self) -> None:
        super().__init__(name="adk_longrun")
        #: What to do when a run of this session is about to start its agent.
        self.before_run: dict[Scope, Callable[[InvocationContext], Awaitable[None]]] = {}

    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        if hook := self.before_run.pop(scope_of(invocation_context.session), None):
            await hook(invocation_context)

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> None:
        if not isinstance(callback_context.get_invocation_context().agent, JobAgent):
            requests.pair_responses(llm_request, callback_context.session)

    async def on_model_error_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest, error: Exception
    ) -> LlmResponse | None:
        agent = callback_context.get_invocation_context().agent
        if getattr(agent, "canonical_on_model_error_callbacks", None):
            return None  # The agent's own handling comes first.
        return await requests.retry_model(callback_context, llm_request, error)

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> None:
        if not tool.is_long_running:
            return
        ctx = tool_context.get_invocation_context()
        if adk.inside_agent_tool(ctx) and not (
            isinstance(ctx.agent, JobAgent) and starts_job(tool)
        ):
            raise RuntimeError(
                f"{tool.name} is long-running, but AgentTool discards its agent's session after "
                "one turn, so no update could reach it. Make that agent a sub-agent, or a JobAgent "
                "with a @long_running function."
            )
