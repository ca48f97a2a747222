"""What a run's context does not tell or allow in public."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any

import click
from google.adk.agents import InvocationContext
from google.adk.agents.readonly_context import ReadonlyContext

from .lookup import internal, private


def run_of(context: ReadonlyContext) -> InvocationContext:
    """The run's own context. `get_invocation_context` gives a copy, on which a change is lost."""
    ctx: InvocationContext = private(context, "_invocation_context")
    return ctx


def inside_agent_tool(ctx: InvocationContext) -> bool:
    """`AgentTool` runs its agent as the root of a throwaway session. Only this gives it away."""
    forwarding = internal("tools._forwarding_artifact_service:ForwardingArtifactService")
    return isinstance(ctx.artifact_service, forwarding)


def outermost_run(ctx: InvocationContext) -> InvocationContext:
    """This run, or the one that has called the `AgentTool`s that it is inside."""
    while inside_agent_tool(ctx):
        ctx = run_of(private(ctx.artifact_service, "tool_context"))
    return ctx


def shield_from_abort(ctx: InvocationContext) -> asyncio.Event:
    """Keep the Stop button from this copy of a run's context. Gives the signal that it had."""
    signal: asyncio.Event = private(ctx, "_abort_signal")
    ctx._abort_state = type(private(ctx, "_abort_state"))()
    return signal


def sync_tools_run_by(
    run: Callable[[Callable[..., Any], dict[str, Any]], Awaitable[Any]],
) -> AbstractContextManager[None]:
    """`tool_thread_pool_config` is the public way, but its calls race for the state."""
    use: Callable[..., AbstractContextManager[None]] = internal(
        "utils._sync_runner:use_sync_callable_runner", "runner"
    )
    return use(run)


async def first_answer(callbacks: list[Any], **arguments: Any) -> Any:
    """Run an agent's tool callbacks as ADK does, which allows for other names of parameters."""
    run = internal("utils._callback_pipeline:_run_callbacks")
    return await run(callbacks, lambda answer: answer is not None, **arguments)


def is_closing_early() -> bool:
    """In `after_run_callback`: whether the client has stopped reading. Nothing else tells."""
    return isinstance(sys.exception(), GeneratorExit | asyncio.CancelledError)


def is_developer_host() -> bool:
    """Whether this process is `adk web` or `adk run`. A run's context does not say."""
    context = click.get_current_context(silent=True)
    if context is None or context.command.name not in ("web", "run"):
        return False
    return getattr(context.command.callback, "__module__", "").startswith("google.adk.cli")
