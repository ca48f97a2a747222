"""Lets a harness into its runs, and gives a plain agent what `JobAgent` has by its class."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from google.adk.agents import BaseAgent, InvocationContext, LlmAgent, RunConfig
from google.adk.agents.callback_context import CallbackContext
from google.adk.events import Event
from google.adk.plugins import BasePlugin
from google.adk.tools import BaseTool, ToolContext

from .. import _adk
from .._core.record import Scope
from . import services, trees
from .backlog import Backlog
from .prompt import request, session_view
from .prompt.fresh_status import add_jobs_now
from .transcript import scope_of


class RunHooks(NamedTuple):
    #: Called when the run is about to start its agent, and before it stores each event.
    before_run: Callable[[InvocationContext], Awaitable[None]]
    before_event: Callable[[], Awaitable[None]]
    is_graph: bool


class HarnessPlugin(BasePlugin):
    def __init__(
        self, adapt: Callable[[list[Any]], list[Any]], watch: Callable[[InvocationContext], None]
    ) -> None:
        super().__init__(name=trees.HARNESS)
        self._adapt = adapt
        self._watch_graph = watch
        #: What the harness was given. Each run gets a copy with the model calls that are left.
        self.run_config: RunConfig | None = None
        #: The runs that the harness has under way.
        self.runs: dict[Scope, RunHooks] = {}

    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        run = self.runs.get(scope_of(invocation_context.session))
        if run:
            await run.before_run(invocation_context)
            if invocation_context.agent is None:
                self._watch_graph(invocation_context)

    async def on_event_callback(
        self, *, invocation_context: InvocationContext, event: Event
    ) -> None:
        session = invocation_context.session
        if not event.partial and (run := self.runs.get(scope_of(session))):
            await run.before_event()
            add_jobs_now(invocation_context, event)
            services.stamp(event, session)  # A stream resumes after an id, so order matters.

    async def before_agent_callback(
        self, *, agent: BaseAgent, callback_context: CallbackContext
    ) -> None:
        if not is_plain(agent):
            return
        assert isinstance(agent, LlmAgent)
        ctx = callback_context.get_invocation_context()
        await Backlog(ctx.session).load_for_run(ctx, any(map(trees.starts_job, agent.tools)))
        if not trees.is_on_a_call(ctx):  # No callback would take our tags off a call's history.
            session_view.arrange(ctx)
        changes = {
            "tools": self._adapt(agent.tools),
            "before_model_callback": request.around(agent.canonical_before_model_callbacks),
        }
        # The run takes its callbacks and tools from this copy. A plugin's come before them.
        _adk.run_of(callback_context).agent = agent.model_copy(update=changes)

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> None:
        if not tool.is_long_running:
            return
        ctx = tool_context.get_invocation_context()
        if _adk.inside_agent_tool(ctx) and (is_plain(ctx.agent) or not trees.starts_job(tool)):
            raise RuntimeError(
                f"{tool.name} is long-running, but AgentTool discards its agent's session after "
                "one turn, so no update could reach it. Make that agent a sub-agent, or a JobAgent "
                "with a @long_running function."
            )


def is_plain(agent: object) -> bool:
    """Whether it is a model's agent that does nothing about updates by itself."""
    return isinstance(agent, LlmAgent) and not isinstance(agent, _adk.HookedAgent)
