"""Gets an update's turn to the agent that made the call."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from google.adk.agents import BaseAgent, InvocationContext, LlmAgent, SequentialAgent
from google.adk.events import Event
from google.adk.runners import Runner
from pydantic import ConfigDict

from ..._adk import HookedAgent
from .. import trees


def runner_for(runner: Runner, origin: Event, is_done: bool) -> Runner:
    """The runner itself if ADK would pick the author of `origin`; else one that starts there.

    From the root, a pipeline would run again from its first step.
    """
    caller = trees.find(runner.agent, origin.author)
    if caller is None or trees.can_be_picked(caller, runner.agent):
        return runner
    # A `JobAgent` that is a step does not return until its jobs have ended.
    steps = [caller, *(_steps_after(caller) if is_done or isinstance(caller, HookedAgent) else ())]
    root = Steps(name=caller.name, steps=steps, origin=origin)
    side = Runner(
        app=runner.app.model_copy(update={"root_agent": root, "plugins": []}),
        app_name=runner.app_name,
        session_service=runner.session_service,
        artifact_service=runner.artifact_service,
        memory_service=runner.memory_service,
        credential_service=runner.credential_service,
    )
    side.plugin_manager = runner.plugin_manager
    return side


def _steps_after(agent: BaseAgent) -> list[BaseAgent]:
    parent = agent.parent_agent
    if not isinstance(parent, SequentialAgent):
        return []
    names = [step.name for step in parent.sub_agents]
    return [*parent.sub_agents[names.index(agent.name) + 1 :], *_steps_after(parent)]


class Steps(LlmAgent):
    """Runs steps in order. It is an `LlmAgent` because only those can run with no new message."""

    model_config = ConfigDict(defer_build=True)

    steps: list[BaseAgent]
    origin: Event

    def find_sub_agent(self, name: str) -> BaseAgent:
        return self  # Whoever spoke last, the run starts here.

    async def _run_async_impl(self, ctx: InvocationContext) -> AsyncGenerator[Event, None]:
        place = {"branch": self.origin.branch, "isolation_scope": self.origin.isolation_scope}
        # With this run's own node path, a workflow's node would see none of its earlier events.
        ctx = ctx.model_copy(update={**place, "node_path": None})
        for step in self.steps:
            paused = False
            async with aclosing(step.run_async(ctx)) as events:
                async for event in events:
                    yield trees.inline_transfer(event)
                    paused |= ctx.should_pause_invocation(event)
            if paused:
                return
