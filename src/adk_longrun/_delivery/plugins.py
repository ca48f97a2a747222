"""The library's two plugins.

`JobPlugin` shapes prompts and tool calls, for a `JobAgent` and for any agent under a harness. It is
first in its runner. So the app's plugins see a request that it has prepared, and it can keep a
response from them, since ADK ends a chain of callbacks at the first that returns a value.

`HarnessPlugin` calls back into its harness, and gives a plain agent what a `JobAgent` has built in.
"""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from google.adk.agents import BaseAgent, InvocationContext, LlmAgent, RunConfig
from google.adk.agents.callback_context import CallbackContext
from google.adk.events import Event
from google.adk.models import LlmRequest, LlmResponse
from google.adk.plugins import BasePlugin, PluginManager
from google.adk.tools import BaseTool, ToolContext

from .. import _adk
from .._core.record import Scope
from . import batch, call_fixes, faults, outcomes, services, stops, sync_tools, trees
from .backlog import Backlog
from .prompt import request, session_view
from .prompt.jobs_now import add_jobs_now
from .transcript import scope_of


class JobPlugin(BasePlugin):
    """It has no state, so one instance serves every runner."""

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> None:
        ctx = callback_context.get_invocation_context()
        if trees.gets_updates(ctx) and not trees.is_live(ctx):
            request.prepare(ctx, llm_request)

    async def after_model_callback(
        self, *, callback_context: CallbackContext, llm_response: LlmResponse
    ) -> None:
        if llm_response.partial:
            return
        ctx = callback_context.get_invocation_context()
        # A live model waits for a response with its own id.
        if trees.gets_updates(ctx) and not trees.is_live(ctx):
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
        session_view.rewrite_client_responses(invocation_context)


_PLUGIN = JobPlugin(name="adk_longrun_jobs")


def install(manager: PluginManager) -> None:
    """Make the plugin the runner's first.

    The list is replaced, as a run may be iterating over it.
    """
    if manager.plugins[:1] != [_PLUGIN]:
        manager.plugins = [_PLUGIN, *(each for each in manager.plugins if each is not _PLUGIN)]


class RunHooks(NamedTuple):
    """What the harness does during one of its runs."""

    #: Called when the run is about to start its agent.
    before_run: Callable[[InvocationContext], Awaitable[None]]
    #: Called before the run stores each event.
    before_event: Callable[[], Awaitable[None]]
    is_graph: bool


class HarnessPlugin(BasePlugin):
    """One harness's plugin.

    Args:
        adapt: Prepares a plain agent's tools, as `JobAgent` prepares its own.
        watch: Called at the start of each run of a `Workflow`.
    """

    def __init__(
        self, adapt: Callable[[list[Any]], list[Any]], watch: Callable[[InvocationContext], None]
    ) -> None:
        super().__init__(name=trees.HARNESS_PLUGIN)
        self._adapt = adapt
        self._watch_graph = watch
        #: The harness's config. Each run gets a copy with the model calls that are left.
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
            # Readers resume after an event's id, so the stored order must not change.
            services.set_timestamp(event, session)

    async def before_agent_callback(
        self, *, agent: BaseAgent, callback_context: CallbackContext
    ) -> None:
        if not trees.is_plain_agent(agent):
            return
        assert isinstance(agent, LlmAgent)
        ctx = callback_context.get_invocation_context()
        await Backlog(ctx.session).load_for_run(ctx, any(map(trees.starts_job, agent.tools)))
        # ADK runs no callback on a live session's history, so our tags would stay on it.
        if not trees.is_live(ctx):
            session_view.rewrite_snapshot(ctx)
        changes = {
            "tools": self._adapt(agent.tools),
            "before_model_callback": request.wrap_callbacks(agent.canonical_before_model_callbacks),
        }
        # The run takes its tools and callbacks from this copy. Ours must be the agent's last
        # callback, and a plugin's would come first.
        _adk.run_of(callback_context).agent = agent.model_copy(update=changes)

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> None:
        if not tool.is_long_running:
            return
        ctx = tool_context.get_invocation_context()
        if _adk.inside_agent_tool(ctx) and (
            trees.is_plain_agent(ctx.agent) or not trees.starts_job(tool)
        ):
            raise RuntimeError(
                f"{tool.name} is long-running, but AgentTool discards its agent's session after "
                "one turn, so no update could reach it. Make that agent a sub-agent, or a JobAgent "
                "with a @long_running function."
            )
