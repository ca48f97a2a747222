"""The private hooks of `LlmAgent` that `JobAgent` needs, because no plugin can do their work.

A plugin cannot yield events, or exempt a reply from an `output_schema`. It can change the history
only in the run's snapshot, which parallel branches and the summariser read too, and it never sees
the history that a live call begins with.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from google.adk.agents import InvocationContext, LlmAgent
from google.adk.agents.context import Context
from google.adk.events import Event, EventActions
from google.adk.models import LlmRequest
from google.genai import types
from pydantic import ConfigDict, Field, PrivateAttr

from .lookup import internal, private

if TYPE_CHECKING:
    from google.adk.flows.llm_flows.base_llm_flow import BaseLlmFlow

Events = AsyncGenerator[Event, None]


class HookedAgent(LlmAgent):
    """Gives plain names to the private hooks that `JobAgent` needs of its base class."""

    model_config = ConfigDict(defer_build=True)  # Keeps the import fast.

    follow_seconds: float | None = Field(default=None, ge=0)
    """End the run after following jobs for this long. Their updates come with the next message."""

    status_lines: bool | None = None
    """Whether events show the jobs' status lines. By default they do in `adk web` and `adk run`."""

    #: Whether interim replies lose their role on the way to ADK's node wrapper. See `_run_impl`.
    _hides_replies: bool = PrivateAttr(default=False)

    def model_post_init(self, context: Any, /) -> None:
        internal("agents:LlmAgent._run_impl", "ctx", "node_input")
        for hook in ("_llm_flow", "_LlmAgent__maybe_save_output_to_state"):
            internal(f"agents:LlmAgent.{hook}")
        super().model_post_init(context)

    def _events(self, ctx: InvocationContext) -> Events:
        """The events of one run of the agent."""
        raise NotImplementedError

    def _live_events(self, ctx: InvocationContext) -> Events:
        """The events of the agent's part of a live session."""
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
        """What an `LlmAgent` does in a live session."""
        return super()._run_live_impl(ctx)

    async def contents(self, ctx: InvocationContext) -> list[types.Content]:
        """The session's history, as a new request would have it."""
        request = LlmRequest()
        async for _ in self._llm_flow.get_request_processor("contents").run_async(ctx, request):
            pass
        return request.contents

    def end_of_agent(self, ctx: InvocationContext) -> Event:
        """Mark the agent as finished in a resumable run, and return the event that says so."""
        ctx.set_agent_state(self.name, end_of_agent=True)
        return Event(author=self.name, branch=ctx.branch, actions=EventActions(end_of_agent=True))

    async def _run_async_impl(self, ctx: InvocationContext) -> Events:
        async with aclosing(self._events(ctx)) as events:
            async for event in events:
                if self._hides_replies and event.content and self._is_interim(event):
                    event.content.role = None  # `_run_impl` puts it back.
                yield event

    def _run_live_impl(self, ctx: InvocationContext) -> Events:
        return self._live_events(ctx)

    async def _run_impl(self, *, ctx: Context, node_input: Any) -> AsyncGenerator[Any, None]:
        # When an agent is a workflow's node, ADK validates each reply against the schema, takes it
        # as the node's output, and refuses a second output. It skips a reply that has no role, so
        # an interim reply loses its role until it is past that check.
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
        """ADK's model flow, changed to use `_history` and `_on_event`."""
        flow: Any = super()._llm_flow
        contents = private(flow, "get_request_processor")("contents")
        run = flow.run_async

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
    """A step of ADK's model flow."""

    def __init__(self, name: str, step: Callable[[InvocationContext, Any], Events]) -> None:
        self.name = name
        self.run_async = step
