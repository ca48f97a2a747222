"""The places where ADK has no public way to do what we need. A test pins each one."""

import asyncio
import functools
import inspect
import pkgutil
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractContextManager, aclosing
from typing import TYPE_CHECKING, Any

import click
import google.adk
from google.adk.agents import InvocationContext, LlmAgent
from google.adk.agents.context import Context
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.events import Event, EventActions
from google.adk.models import LlmRequest
from google.adk.runners import Runner
from google.adk.sessions import Session
from google.genai import types
from pydantic import ConfigDict, Field, PrivateAttr

if TYPE_CHECKING:
    from google.adk.flows.llm_flows.base_llm_flow import BaseLlmFlow

WORKS_WITH = "google-adk>=2.16.1,<2.18"

Events = AsyncGenerator[Event, None]

#: Calls that ADK makes itself to ask the client for something. It exports no list of them.
CLIENT_REQUESTS = ("adk_request_confirmation", "adk_request_credential", "adk_request_input")


def _changed(name: str) -> ImportError:
    return ImportError(
        f"adk-longrun needs {name}, which is missing or changed in google-adk "
        f"{google.adk.__version__}. It works with {WORKS_WITH}. "
        "Install that, or a newer adk-longrun."
    )


@functools.cache
def _internal(name: str, *parameters: str) -> Any:
    """A private name of ADK's. It is looked up on first use, so a change breaks only its users."""
    try:
        found = pkgutil.resolve_name(f"google.adk.{name}")
    except (ImportError, AttributeError) as error:
        raise _changed(name) from error
    if parameters and not inspect.signature(found).parameters.keys() >= set(parameters):
        raise _changed(name)
    return found


def _private(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise _changed(f"{type(owner).__name__}.{name}")
    return getattr(owner, name)


def call_behind(request: dict[str, Any]) -> str | None:
    """The id of the call that waits for a confirmation or a credential, from the request's args."""
    match request:
        case {"originalFunctionCall": {"id": str(id)}} | {"functionCallId": str(id)}:
            return id
    return None


def inside_agent_tool(ctx: InvocationContext) -> bool:
    """`AgentTool` runs its agent as the root of a throwaway session. Only this gives it away."""
    forwarding = _internal("tools._forwarding_artifact_service:ForwardingArtifactService")
    return isinstance(ctx.artifact_service, forwarding)


def outermost_run(ctx: InvocationContext) -> InvocationContext:
    """This run, or the one that has called the `AgentTool`s that it is inside."""
    while inside_agent_tool(ctx):
        ctx = run_of(_private(ctx.artifact_service, "tool_context"))
    return ctx


def copy_revision(fresh: Session, stale: Session) -> None:
    """A run cannot be handed a new snapshot, and a service judges staleness by these two."""
    stale.last_update_time = fresh.last_update_time
    stale._storage_update_marker = _private(fresh, "_storage_update_marker")


async def first_answer(callbacks: list[Any], **arguments: Any) -> Any:
    """Run an agent's tool callbacks as ADK does, which allows for other names of parameters."""
    run = _internal("utils._callback_pipeline:_run_callbacks")
    return await run(callbacks, lambda answer: answer is not None, **arguments)


async def through_plugins(runner: Runner, ctx: InvocationContext, event: Event) -> Event:
    """The event as a run would store it, after the plugins' `on_event_callback`."""
    _internal("runners:Runner._process_event_with_plugin_callbacks", "invocation_context", "event")
    return await runner._process_event_with_plugin_callbacks(invocation_context=ctx, event=event)


async def emit(ctx: InvocationContext, event: Event) -> None:
    """Send an event from inside a node, as no node's. A node's own would count as its end."""
    event.invocation_id = ctx.invocation_id
    await _private(ctx, "_enqueue_event")(event)


def is_developer_host() -> bool:
    """Whether this process is `adk web` or `adk run`. A run's context does not say."""
    context = click.get_current_context(silent=True)
    if context is None or context.command.name not in ("web", "run"):
        return False
    return getattr(context.command.callback, "__module__", "").startswith("google.adk.cli")


def is_closing_early() -> bool:
    """In `after_run_callback`: whether the client has stopped reading. Nothing else tells."""
    return isinstance(sys.exception(), GeneratorExit | asyncio.CancelledError)


def for_client(event: Event) -> Any:
    """The event as ADK's own servers send it: without credentials' secrets or ADK's own notes."""
    public = _internal("events._internal_metadata:public_event")(event)
    redact = _internal("auth.auth_credential:_redact_credential_secrets")
    return redact(public.model_dump(exclude_none=True, by_alias=True, mode="json"))


def run_of(context: ReadonlyContext) -> InvocationContext:
    """The run's own context. `get_invocation_context` gives a copy, on which a change is lost."""
    ctx: InvocationContext = _private(context, "_invocation_context")
    return ctx


def shield_from_abort(ctx: InvocationContext) -> asyncio.Event:
    """Keep the Stop button from this copy of a run's context. Gives the signal that it had."""
    signal: asyncio.Event = _private(ctx, "_abort_signal")
    ctx._abort_state = type(_private(ctx, "_abort_state"))()
    return signal


def sync_tools_run_by(
    run: Callable[[Callable[..., Any], dict[str, Any]], Awaitable[Any]],
) -> AbstractContextManager[None]:
    """`tool_thread_pool_config` is the public way, but its calls race for the state."""
    use: Callable[..., AbstractContextManager[None]] = _internal(
        "utils._sync_runner:use_sync_callable_runner", "runner"
    )
    return use(run)


class HookedAgent(LlmAgent):
    """Gives plain names to the private hooks that `JobAgent` needs of its base class."""

    model_config = ConfigDict(defer_build=True)  # Those who only import us do not pay for it.

    follow_seconds: float | None = Field(default=None, ge=0)
    """End the run after following jobs for this long. Their updates come with the next message."""

    status_lines: bool | None = None
    """Whether events show the jobs' status lines. By default they do in `adk web` and `adk run`."""

    _hides_replies: bool = PrivateAttr(default=False)

    def model_post_init(self, context: Any, /) -> None:
        _internal("agents:LlmAgent._run_impl", "ctx", "node_input")
        for hook in ("_llm_flow", "_LlmAgent__maybe_save_output_to_state"):
            _internal(f"agents:LlmAgent.{hook}")
        super().model_post_init(context)

    def _events(self, ctx: InvocationContext) -> Events:
        """One run of the agent."""
        raise NotImplementedError

    def _call_events(self, ctx: InvocationContext) -> Events:
        """The agent's part of a live call."""
        raise NotImplementedError

    def _history(self, ctx: InvocationContext) -> list[Event]:
        """The events that the prompt is built from."""
        raise NotImplementedError

    def _on_event(self, ctx: InvocationContext, event: Event) -> None:
        """Called on each event of a turn, before it can be saved as the agent's output."""

    def _is_interim(self, event: Event) -> bool:
        """Whether a reply is exempt from `output_schema`, and is not a workflow node's output."""
        raise NotImplementedError

    def model_turn(self, ctx: InvocationContext) -> Events:
        """What an `LlmAgent` does in one run."""
        return super()._run_async_impl(ctx)

    def live_turns(self, ctx: InvocationContext) -> Events:
        """What an `LlmAgent` does on a live call."""
        return super()._run_live_impl(ctx)

    async def contents(self, ctx: InvocationContext) -> list[types.Content]:
        """The session's history, as a new request would have it."""
        request = LlmRequest()
        async for _ in self._llm_flow.get_request_processor("contents").run_async(ctx, request):
            pass
        return request.contents

    def end_of_agent(self, ctx: InvocationContext) -> Event:
        ctx.set_agent_state(self.name, end_of_agent=True)
        return Event(author=self.name, branch=ctx.branch, actions=EventActions(end_of_agent=True))

    async def _run_async_impl(self, ctx: InvocationContext) -> Events:
        async with aclosing(self._events(ctx)) as events:
            async for event in events:
                if self._hides_replies and event.content and self._is_interim(event):
                    event.content.role = None  # `_run_impl` puts it back.
                yield event

    def _run_live_impl(self, ctx: InvocationContext) -> Events:
        return self._call_events(ctx)

    async def _run_impl(self, *, ctx: Context, node_input: Any) -> AsyncGenerator[Any, None]:
        # As a workflow's node, an agent has each reply checked against its schema and taken for
        # its output, and a second output is refused. A reply with no role is passed over.
        node = self.model_copy() if self.output_schema else self
        node._hides_replies = bool(self.output_schema)
        async with aclosing(LlmAgent._run_impl(node, ctx=ctx, node_input=node_input)) as events:
            async for event in events:
                if event.content and self._is_interim(event):
                    event.content.role = "model"
                    event.output = event.node_info.message_as_output = None
                yield event

    def _LlmAgent__maybe_save_output_to_state(self, event: Event) -> None:
        if not (self.output_schema and self._is_interim(event)):
            super()._LlmAgent__maybe_save_output_to_state(event)  # type: ignore[misc]

    @property
    def _llm_flow(self) -> "BaseLlmFlow":
        flow: Any = super()._llm_flow
        contents, run = _private(flow, "get_request_processor")("contents"), flow.run_async

        def build_contents(ctx: InvocationContext, request: LlmRequest) -> Events:
            session = ctx.session.model_copy(update={"events": self._history(ctx)})
            return contents.run_async(ctx.model_copy(update={"session": session}), request)  # type: ignore[no-any-return]

        async def watched(ctx: InvocationContext) -> Events:
            async with aclosing(run(ctx)) as events:
                async for event in events:
                    self._on_event(ctx, event)
                    yield event

        flow.replace_request_processor("contents", _Processor("contents", build_contents))
        flow.run_async = watched
        return flow  # type: ignore[no-any-return]


class _Processor:
    """A step of ADK's model flow, made from a function that may yield events."""

    def __init__(self, name: str, step: Callable[[InvocationContext, Any], Events | None]) -> None:
        self.name, self._step = name, step

    async def run_async(self, ctx: InvocationContext, subject: Any) -> Events:
        if events := self._step(ctx, subject):
            async with aclosing(events):
                async for event in events:
                    yield event
