"""`JobAgent`: an `LlmAgent` that keeps its invocation open to follow its jobs."""

from collections.abc import Mapping
from typing import Any, Self

from google.adk.agents import InvocationContext
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.events import Event
from google.adk.models import BaseLlm
from pydantic import field_validator

from .. import _adk
from .._core.marks import Interim, Speech
from .._delivery import plugins
from .._delivery.prompt import request, session_view
from .._delivery.prompt.jobs_now import add_jobs_now
from .._delivery.reading import mark_of
from .._tools.background import adapted
from .open_run import OpenRun, mark_if_interim
from .voice.live import live_events, live_model


class JobAgent(_adk.HookedAgent):
    """A drop-in `LlmAgent` that gives the model a turn for each update of its jobs."""

    @field_validator("tools")
    @classmethod
    def _adapt_tools(cls, tools: list[Any]) -> list[Any]:
        return adapted(tools)

    def clone(self, update: Mapping[str, Any] | None = None) -> Self:
        """ADK clones an agent to make it a workflow's node.

        A node needs `wait_for_output`, or ADK would count it as finished after a crash in mid-job.
        """
        is_node = update and update.get("rerun_on_resume") and self.tools
        return super().clone({"wait_for_output": True, **(update or {})} if is_node else update)

    @property
    def canonical_before_model_callbacks(self) -> list[Any]:
        return request.wrap_callbacks(super().canonical_before_model_callbacks)

    def _events(self, ctx: InvocationContext) -> _adk.Events:
        plugins.install(ctx.plugin_manager)
        return OpenRun(self, ctx).events()

    def _live_events(self, ctx: InvocationContext) -> _adk.Events:
        plugins.install(ctx.plugin_manager)
        return live_events(self, ctx)

    async def canonical_live_model_async(self, ctx: ReadonlyContext) -> BaseLlm:
        return live_model(self, _adk.run_of(ctx), await super().canonical_live_model_async(ctx))

    def _history(self, ctx: InvocationContext) -> list[Event]:
        return session_view.events_for_prompt(ctx)

    def _on_event(self, ctx: InvocationContext, event: Event) -> None:
        mark_if_interim(self, ctx, event)
        add_jobs_now(ctx, event)

    def _is_interim(self, event: Event) -> bool:
        return event.author == self.name and isinstance(mark_of(event), Interim | Speech)
