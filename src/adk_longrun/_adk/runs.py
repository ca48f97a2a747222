"""Reads and changes the parts of a run for which ADK has no public API."""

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
    """Whether an `AgentTool` has started this run.

    The inner agent is the root of a temporary session, and only its artifact service shows that.
    """
    forwarding = internal("tools._forwarding_artifact_service:ForwardingArtifactService")
    return isinstance(ctx.artifact_service, forwarding)


def outermost_run(ctx: InvocationContext) -> InvocationContext:
    """The run that has called the `AgentTool`s around this one, or this run if there are none."""
    while inside_agent_tool(ctx):
        ctx = run_of(private(ctx.artifact_service, "tool_context"))
    return ctx


def shield_from_abort(ctx: InvocationContext) -> asyncio.Event:
    """Make this copy of a run's context ignore an abort. Returns the run's abort signal."""
    signal: asyncio.Event = private(ctx, "_abort_signal")
    ctx._abort_state = type(private(ctx, "_abort_state"))()
    return signal


def sync_tools_run_by(
    run: Callable[[Callable[..., Any], dict[str, Any]], Awaitable[Any]],
) -> AbstractContextManager[None]:
    """Within the block, ADK passes each sync tool and its arguments to `run`.

    The public `tool_thread_pool_config` will not do, since its calls race for the state.
    """
    use: Callable[..., AbstractContextManager[None]] = internal(
        "utils._sync_runner:use_sync_callable_runner", "runner"
    )
    return use(run)


async def first_answer(callbacks: list[Any], **arguments: Any) -> Any:
    """Run an agent's tool callbacks until one returns a value.

    ADK's own function is used because it lets a callback name its parameters freely.
    """
    run = internal("utils._callback_pipeline:_run_callbacks")
    return await run(callbacks, lambda answer: answer is not None, **arguments)


def is_closing_early() -> bool:
    """In `after_run_callback`: whether the run is ending because its client has stopped reading."""
    return isinstance(sys.exception(), GeneratorExit | asyncio.CancelledError)


def is_developer_host() -> bool:
    """Whether this process is `adk web` or `adk run`. A run's context does not say."""
    context = click.get_current_context(silent=True)
    if context is None or context.command.name not in ("web", "run"):
        return False
    return getattr(context.command.callback, "__module__", "").startswith("google.adk.cli")
