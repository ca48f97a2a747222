"""Chooses which agent takes an update's turn, and which one gets the user's next message.

ADK gives a run to the last agent that has written an event. An update's turn belongs to the agent
that started the job, which may be a pipeline's step or a task, or may have transferred long ago.
"""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing

from google.adk.agents import BaseAgent, InvocationContext, LlmAgent, SequentialAgent
from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.sessions import Session
from pydantic import ConfigDict

from .. import _adk
from .._adk import HookedAgent
from .._core.marks import Speech, Update
from . import trees
from .memo import memo_of, transcript_of
from .reading import from_model, mark_of, text_of
from .transcript import Call, Transcript


def runner_for(runner: Runner, origin: Event, is_done: bool) -> Runner:
    """A runner whose run begins with the author of `origin`.

    That is `runner` if ADK would pick that agent anyway. Otherwise it is a temporary one, since
    from the root a pipeline would run again from its first step.

    Args:
        is_done: Whether the agent has no open call left, so that the later steps run too.
    """
    caller = trees.find(runner.agent, origin.author)
    if caller is None or trees.can_be_picked(caller, runner.agent):
        return runner
    # A `JobAgent` that is a step does not return until its jobs have ended.
    steps = [caller, *(_steps_after(caller) if is_done or isinstance(caller, HookedAgent) else ())]
    root = PipelineSteps(name=caller.name, steps=steps, origin=origin)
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


class PipelineSteps(LlmAgent):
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


# Tasks. ADK runs an agent with `mode="task"` inside its coordinator, and gives its events the id of
# the coordinator's call as their `isolation_scope`.


def task_invocation_id(event: Event, session: Session) -> str | None:
    """The invocation id of the event's task. With another id, ADK would start a new task."""
    if not event.isolation_scope:
        return None
    own = (e for e in reversed(session.events) if e.isolation_scope == event.isolation_scope)
    return next((each.invocation_id for each in own), None)


def can_resume_task(origin: Event, transcript: Transcript) -> bool:
    """Whether the event's task is open, and ADK will resume it after `unblock_tasks`."""
    scope = origin.isolation_scope
    delegation = transcript.calls.get(scope or "")
    if delegation is None or delegation.responses:
        return False
    calls = transcript.calls.values()
    return not any(call.event.isolation_scope == scope and _is_awaited(call) for call in calls)


def unblock_tasks(session: Session) -> None:
    """In the snapshot, unmark a task's long-running calls that need no answer from the client.

    ADK does not resume a task until the client has answered every call that has that mark.
    """
    if not any(event.isolation_scope and event.long_running_tool_ids for event in session.events):
        return
    calls = transcript_of(session).calls
    for index, event in enumerate(session.events):
        if event.isolation_scope in calls and event.long_running_tool_ids:
            ours = {
                id
                for id in event.long_running_tool_ids
                if id in calls and _needs_no_client(calls[id])
            }
            others = event.long_running_tool_ids - ours
            session.events[index] = event.model_copy(update={"long_running_tool_ids": others})
    memo_of(session).transcript = None


def _needs_no_client(call: Call) -> bool:
    return bool(call.job_id) or (call.closed and call.name not in _adk.CLIENT_REQUESTS)


def _is_awaited(call: Call) -> bool:
    return call.long_running and not (call.job_id or call.closed)


# The user's next message.

_QUESTION_MARK = re.compile(r"\?(?![\w=&])|[\uff1f\u061f]")


def active_agent(transcript: Transcript, ctx: InvocationContext) -> str | None:
    """The agent that ADK would give a message to now, if there is a choice."""
    if not isinstance(ctx.agent, BaseAgent) or ctx.live_request_queue or trees.is_step(ctx):
        return None
    root = ctx.agent.root_agent
    if not (isinstance(root, LlmAgent) and root.sub_agents):
        return None
    for event in reversed(transcript.events):
        actions = event.actions
        is_note = actions.agent_state is not None or actions.end_of_agent
        if event.author == "user" or is_note or (event.error_code and not event.content):
            continue
        for name in filter(None, (actions.transfer_to_agent, event.author)):
            if trees.can_be_picked(root.find_agent(name), root):
                return name
    return root.name


def wants_the_next_message(turn: list[Event]) -> bool:
    """Whether a turn has asked the user something, or has transferred to another agent."""
    for event in turn:
        mark = mark_of(event)
        if isinstance(mark, Update) and mark.question:
            return True
        if isinstance(mark, Speech) and mark.hand_back:
            return True
        if any(call.name == _adk.TRANSFER for call in event.get_function_calls()):
            return True
        if event.actions.transfer_to_agent:
            return True
    replies = [text_of(event) for event in turn if from_model(event)]
    return bool(replies and _QUESTION_MARK.search(replies[-1]))
