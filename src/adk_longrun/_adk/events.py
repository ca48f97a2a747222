"""Handles an event as ADK's runner and servers do."""

from typing import Any

from google.adk.agents import InvocationContext
from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.tools import BaseTool
from google.adk.tools.tool_confirmation import ToolConfirmation

from .lookup import internal, private


async def through_plugins(runner: Runner, ctx: InvocationContext, event: Event) -> Event:
    """The event as a run would store it, after the plugins' `on_event_callback`."""
    internal("runners:Runner._process_event_with_plugin_callbacks", "invocation_context", "event")
    return await runner._process_event_with_plugin_callbacks(invocation_context=ctx, event=event)


async def call_tools(
    ctx: InvocationContext,
    calls: Event,
    tools: list[BaseTool],
    confirmed: dict[str, ToolConfirmation] | None = None,
) -> Event | None:
    """Run an event's calls between their callbacks, and give the event with their responses.

    With `confirmed`, only those calls run, each with its answer.
    """
    handle = internal("flows.llm_flows.functions:handle_function_calls_async", "tools_dict")
    by_name = {tool.name: tool for tool in tools}
    answer: Event | None = await handle(
        ctx, calls, by_name, confirmed and set(confirmed), confirmed
    )
    return answer


async def emit(ctx: InvocationContext, event: Event) -> None:
    """Send an event from inside a node, without the node's path.

    ADK would take an event with that path for the node's last, and so for its end.
    """
    event.invocation_id = ctx.invocation_id
    await private(ctx, "_enqueue_event")(event)


def for_client(event: Event) -> Any:
    """The event as ADK's servers send it: without credentials' secrets or internal metadata."""
    public = internal("events._internal_metadata:public_event")(event)
    redact = internal("auth.auth_credential:_redact_credential_secrets")
    return redact(public.model_dump(exclude_none=True, by_alias=True, mode="json"))
