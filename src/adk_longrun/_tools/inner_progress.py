"""Connects any inner agent to its job: progress and a log go out, and nudges come in.

Only the names of agents and tools are shown. Arguments and results may hold what the app's
callbacks would redact.
"""

import asyncio
import threading
from collections import deque
from contextlib import suppress
from typing import Any

from google.adk.agents import BaseAgent, SequentialAgent
from google.adk.agents.callback_context import CallbackContext
from google.adk.events import Event
from google.adk.models import LlmRequest
from google.adk.plugins import BasePlugin
from google.adk.tools import BaseTool, ToolContext
from google.genai import types

from .._delivery.prompt import quoting
from .._execution.job import Job, operations_of
from .._execution.run_state import MAX_LINES

_SHOWN_AT_ONCE = 3


def said(text: str) -> types.Content:
    return types.Content(role="user", parts=[types.Part(text=text)])


class Progress(BasePlugin):
    """It keeps what it has to show until it is given the job.

    Args:
        counts_steps: Whether a pipeline's steps are the job's `done` and `total`. If not, the body
            keeps those to itself.
        outside: The context of the call that runs the agent, which is no part of its work.
    """

    def __init__(
        self, agent: object, *, counts_steps: bool, outside: ToolContext | None = None
    ) -> None:
        super().__init__(name="adk_longrun_progress")
        steps = agent.sub_agents if counts_steps and isinstance(agent, SequentialAgent) else []
        self._steps = [each.name for each in steps]
        self._step = 0
        self._outside = outside
        #: For each agent at work, the tool of each of its open calls.
        self._at_work: dict[str, dict[str | None, str]] = {}
        self._message: str | None = None
        self._lines = deque[str](maxlen=MAX_LINES)
        self._job: Job | None = None
        #: A `background` call's job begins on another thread.
        self._lock = threading.Lock()

    def show_on(self, job: Job) -> None:
        operations_of(job).run_state.note(is_uneven=True)
        self._job = job
        self._flush()

    def log(self, line: str) -> None:
        self._lines.append(line)
        self._flush()

    async def before_agent_callback(
        self, *, agent: BaseAgent, callback_context: CallbackContext
    ) -> None:
        if agent.name in self._steps:
            self._step = self._steps.index(agent.name)
        if agent.parent_agent:
            self._at_work.pop(agent.parent_agent.name, None)
        self._at_work[agent.name] = {}
        self._show()

    async def after_agent_callback(
        self, *, agent: BaseAgent, callback_context: CallbackContext
    ) -> None:
        self._at_work.pop(agent.name, None)
        self._show()

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> None:
        agent = tool_context.agent_name
        # A name that is none of the agent's tools is the model's own text.
        name = "an unknown tool" if type(tool) is BaseTool else tool.name
        self._at_work.setdefault(agent, {})[tool_context.function_call_id] = name
        self._lines.append(f"{agent} calls {name}.")
        self._show()

    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, result: Any
    ) -> None:
        if tool_context is not self._outside:
            self._at_work.get(tool_context.agent_name, {}).pop(tool_context.function_call_id, None)
            self._show()

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> None:
        if self._job and (nudges := self._job.nudges()):
            text = "\n".join(nudges)
            ctx = callback_context.get_invocation_context()
            event = Event(author="user", invocation_id=ctx.invocation_id, content=said(text))
            await ctx.session_service.append_event(ctx.session, event)
            llm_request.contents.append(said(quoting.defuse_prefix(text)))

    def _show(self) -> None:
        doing = []
        for agent, calls in list(self._at_work.items())[-_SHOWN_AT_ONCE:]:
            tools = ", ".join(dict.fromkeys(calls.values()))
            doing.append(f"{agent} is calling {tools}." if tools else f"{agent} is at work.")
        if doing:
            step = [f"Step {self._step + 1} of {len(self._steps)}:"] if self._steps else []
            self._message = " ".join([*step, *doing])
        self._flush()

    def _flush(self) -> None:
        job = self._job
        if not job:
            return
        run_state = operations_of(job).run_state
        with self._lock:
            while self._lines:
                if run_state.branch:
                    job.log(self._lines.popleft())
                else:  # A replay does not come by these lines again.
                    run_state.add_to_log(self._lines.popleft(), is_placed=False)
            done, total = (self._step, len(self._steps)) if self._steps else run_state.latest[:2]
            if self._message and not run_state.stop_reason:
                with suppress(asyncio.CancelledError):  # Whoever runs the agent stops it.
                    job.report(done, total, self._message)
