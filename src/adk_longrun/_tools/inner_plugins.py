"""The ADK plugins that connect an inner agent to its job."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from google.adk.agents import BaseAgent, RunConfig, SequentialAgent
from google.adk.agents.callback_context import CallbackContext
from google.adk.events import Event
from google.adk.models import LlmRequest
from google.adk.plugins import BasePlugin
from google.adk.tools import BaseTool, ToolContext
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.genai import types

from .. import _adk, _engine
from .._core import transitions
from .._core.errors import JobError, JobRefused
from .._core.ids import digest
from .._core.record import Caller
from .._delivery import batch, trees
from .._delivery.prompt import quoting
from .._execution.job import Job, operations_of
from .._execution.notes import Notes
from .._execution.run_state import MAX_LINES
from . import asking
from .inner_session import InnerSession, Item

_MAX_AGENTS_SHOWN = 3

#: A call's note in the journal holds one of these markers, or else the call's response.
_BEGAN = "began"
_MAY_RUN = "raised"
_CUT_OFF = (
    "A restart cut this call off, so its outcome is unknown. It may have partly or wholly run. "
    "Call it again only if doing it twice is safe."
)
_NOT_KEPT = "This call has run, but a restart has lost its result."


def user_text(text: str) -> types.Content:
    return types.Content(role="user", parts=[types.Part(text=text)])


class Progress(BasePlugin):
    """Reports the agent and tool at work as the job's progress, and passes on the job's nudges.

    Only names are shown, since arguments and results may hold what the app's callbacks redact.
    A `background` call has no job at first, so the progress is buffered until `show_on`.

    Args:
        counts_steps: Whether a pipeline's steps are the job's `done` and `total`. If not, those
            stay as the body has reported them.
        outer_call: The context of the call that runs the agent. That call is not reported.
    """

    def __init__(
        self, agent: object, *, counts_steps: bool, outer_call: ToolContext | None = None
    ) -> None:
        super().__init__(name="adk_longrun_progress")
        steps = agent.sub_agents if counts_steps and isinstance(agent, SequentialAgent) else []
        self._steps = [each.name for each in steps]
        self._step = 0
        self._outer_call = outer_call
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
        self._update_message()

    async def after_agent_callback(
        self, *, agent: BaseAgent, callback_context: CallbackContext
    ) -> None:
        self._at_work.pop(agent.name, None)
        self._update_message()

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> None:
        agent = tool_context.agent_name
        # ADK gives a bare `BaseTool` for a name that the model has made up. That is not shown.
        name = "an unknown tool" if type(tool) is BaseTool else tool.name
        self._at_work.setdefault(agent, {})[tool_context.function_call_id] = name
        self._lines.append(f"{agent} calls {name}.")
        self._update_message()

    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, result: Any
    ) -> None:
        if tool_context is not self._outer_call:
            self._at_work.get(tool_context.agent_name, {}).pop(tool_context.function_call_id, None)
            self._update_message()

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> None:
        nudges = self._job.nudges() if self._job else []
        if nudges:
            text = "\n".join(nudges)
            ctx = callback_context.get_invocation_context()
            event = Event(author="user", invocation_id=ctx.invocation_id, content=user_text(text))
            await ctx.session_service.append_event(ctx.session, event)
            llm_request.contents.append(user_text(quoting.escape_prefix(text)))

    def _update_message(self) -> None:
        doing = []
        for agent, calls in list(self._at_work.items())[-_MAX_AGENTS_SHOWN:]:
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
                else:  # A replay skips finished calls, so it will not log these lines again.
                    run_state.add_to_log(self._lines.popleft(), is_placed=False)
            done, total = (self._step, len(self._steps)) if self._steps else run_state.latest[:2]
            if self._message and not run_state.stop_reason:
                with suppress(asyncio.CancelledError):  # The agent's runner handles a cancel.
                    job.report(done, total, self._message)


class CallsRunOnce(BasePlugin):
    """Keeps a restart from running a tool call a second time.

    ADK resumes a session by running every call that has no response there. But a call that was cut
    off may have done its work, and the responses to one reply are stored only once all have come.
    So each call gets a note in the journal when it begins, and a parallel call when it ends too.
    """

    def __init__(self, session: InnerSession, notes: Notes, progress: Progress) -> None:
        super().__init__(name="adk_longrun_calls_run_once")
        self._session = session
        self._notes = notes
        self._progress = progress

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> Any:
        name = self._note_name(tool, tool_context)
        if not name:
            return None
        note = self._notes.recall(name)
        if note in (None, _MAY_RUN):  # An operator's retry tries a failed call again.
            await self._notes.keep(name, _BEGAN)
            return None
        if note == _BEGAN:
            self._progress.log(f"A restart cut off {tool.name}. The agent is told so.")
            return {"error": _CUT_OFF}
        if note == _NOT_KEPT:
            return {"error": _NOT_KEPT}

        item = Item.model_validate_json(note)
        assert item.event is not None
        tool_context.state.update(item.event.actions.state_delta)
        for filename, part in item.artifacts.items():
            await tool_context.save_artifact(filename, part)
        for action in ("skip_summarization", "transfer_to_agent", "escalate"):
            setattr(tool_context.actions, action, getattr(item.event.actions, action))
        return (item.event.get_function_responses()[0].response or {})["result"]

    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, result: Any
    ) -> None:
        name = self._note_name(tool, tool_context)
        reply = batch.event_with_call(tool_context)
        if not (name and reply and len(reply.get_function_calls()) > 1):
            return
        actions = tool_context.actions.model_copy()
        if actions.requested_tool_confirmations or actions.requested_auth_configs:
            await self._notes.keep(name, _MAY_RUN)  # The tool runs once it has its answer.
            return
        changes = actions.state_delta.items()
        actions.state_delta = {key: value for key, value in changes if not key.startswith("temp:")}
        # If `before_tool_callback` returned None, ADK would run the tool again.
        response = {"result": {"result": None} if result is None else result}
        part = types.Part.from_function_response(name=tool.name, response=response)
        event = Event(author=reply.author, content=types.UserContent([part]), actions=actions)
        item = await self._session.item_of(event)
        stored = item.model_dump_json(exclude_defaults=True, fallback=str)
        await self._notes.keep(name, stored if self._notes.can_keep(len(stored)) else _NOT_KEPT)

    async def on_tool_error_callback(
        self,
        *,
        tool: BaseTool,
        tool_args: dict[str, Any],
        tool_context: ToolContext,
        error: BaseException,
    ) -> None:
        name = self._note_name(tool, tool_context)
        if name and isinstance(error, Exception):
            await self._notes.keep(name, _MAY_RUN)

    def _note_name(self, tool: BaseTool, context: ToolContext) -> str | None:
        """The name of a call's note, or None if it needs none.

        A call needs none if it is safe to run again, or is inside an `AgentTool`'s own session.
        """
        reply = batch.event_with_call(context)
        if not (reply and self._session.is_stored and context.session.id == self._session.id):
            return None
        if trees.is_library_tool(tool) and not trees.starts_job(tool):
            return None
        if _adk.is_safe_to_resume(tool):
            return None
        call = [reply.id, context.function_call_id, context.tool_confirmation is not None]
        return f"{self._session.name} call {digest(call)[:12]}"


class Confirmations(BasePlugin):
    """Turns a confirmation inside a running `AgentTool` into a question of its job.

    `AgentTool` discards its session when its agent pauses, so the call waits for the answer here.
    `get_ask` gives the job's function for asking, or None if no job could start.
    """

    def __init__(
        self, who: str, get_ask: Callable[[], Awaitable[asking.Ask | None]], outer_call: ToolContext
    ) -> None:
        super().__init__(name="adk_longrun_confirmations")
        self._who = who
        self._get_ask = get_ask
        self._outer_call = outer_call

    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, result: Any
    ) -> Any:
        actions = tool_context.actions
        call_id = tool_context.function_call_id or ""
        request = actions.requested_tool_confirmations.get(call_id)
        reply = batch.event_with_call(tool_context)
        if not (request and reply) or tool_context is self._outer_call:
            return None
        member = batch.member_of(tool_context)
        if member:
            member.has_had_turn.set()  # The reply's other calls need not wait for a person.
        ask = await self._get_ask()
        if not ask:
            return None

        hint = asking.for_a_person(request.hint)
        answer = await asking.confirm(ask, self._who, tool.name, tool_args, hint, request.payload)
        ctx = _adk.run_of(tool_context)
        event = await _adk.call_tools(ctx, reply, [tool], {call_id: ToolConfirmation(**answer)})
        del actions.requested_tool_confirmations[call_id]
        actions.skip_summarization = None
        if event is None:
            return {}
        batch.merge_actions(event.actions, actions)
        return event.get_function_responses()[0].response


class CallLimit(BasePlugin):
    """Enforces `max_llm_calls`. The count is stored on the outermost job, for all its agents."""

    def __init__(self, caller: Caller) -> None:
        super().__init__(name="adk_longrun_call_limit")
        self._job_id = caller.first_job
        self._limit = run_config(caller).max_llm_calls
        self._refusal: str | None = None

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Raise `JobError` at the limit. ADK wraps a plugin's error, or turns it into an event."""
        try:
            yield
        except Exception:
            if self._refusal is None:
                raise
        if self._refusal is not None:
            raise JobError(self._refusal)

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> None:
        if self._job_id is None or self._limit <= 0:
            return
        engine = await _engine.get()
        try:
            await engine.apply.persistently(
                self._job_id,
                lambda record, now: transitions.count_llm_call(record, self._limit, now),
            )
        except JobRefused as refusal:
            self._refusal = str(refusal)
            raise


def run_config(caller: Caller) -> RunConfig:
    if caller.max_llm_calls is None:
        return RunConfig()
    return RunConfig().model_copy(update={"max_llm_calls": caller.max_llm_calls})
