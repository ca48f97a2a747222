"""The harness's transport. It appends events itself, and starts a new run for each turn."""

import asyncio
import contextvars
import secrets
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal, get_args

from google.adk.agents import BaseAgent, InvocationContext, LlmAgent, RunConfig
from google.adk.agents.invocation_context import new_invocation_context_id
from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.sessions import Session

from .. import _adk
from .._core import clock
from .._core.marks import FindingsMark, Line, Update
from . import call_fixes, routing, services, status_lines, trees, updates
from .backlog import Backlog
from .events import leads_to_model_call, reply_from_tool, set_mark
from .loop import Cause, UserMessage
from .plan import Budget, Retry
from .plugins import HarnessPlugin, RunHooks
from .prompt import session_view
from .reading import from_model, is_pause, mark_of, resumes, text_of
from .routing import runner_for
from .session_lock import SessionLock, Superseded
from .transcript import SENT_KEY, TURN_KEY, Call

TurnReason = Literal["message", "result", "question", "finding", "progress", "check_in"]


@dataclass
class Turn:
    """The events that one message or update added to the conversation."""

    events: list[Event] = field(default_factory=list)
    #: The same each time that `on_turn` gets this turn.
    id: str = field(default_factory=lambda: f"turn-{secrets.token_hex(8)}", compare=False)
    #: The message or earlier update that the turn replies to, if that is not in `events`.
    cause: Event | None = field(default=None, compare=False, repr=False)

    @property
    def reason(self) -> TurnReason:
        """Why the turn was taken. If it has several reasons, the first of `TurnReason`."""
        found = {_reason_in(each) for each in (self.cause, *self.events) if each}
        return next((each for each in get_args(TurnReason) if each in found), "result")

    @property
    def text(self) -> str:
        """The model's words, without status lines or thoughts."""
        return "\n".join(filter(None, (text_of(each) for each in self.events if from_model(each))))


def _reason_in(event: Event) -> TurnReason | None:
    if event.author == "user" and event.content:
        return None if event.node_info.path or resumes(event.content) else "message"
    if any(is_pause(call.id, call.name) for call in event.get_function_calls()):
        return "question"
    match mark_of(event):
        case Update(final=True) | Update(reason="unknown") | Line(node_job=str()):
            return "result"
        case Line(closes=str()):
            return "result"
        case Update(reason="question"):
            return "question"
        case Update(emitted=int()) | FindingsMark():
            return "finding"
        case Update(reason="check_in"):
            return "check_in"
        case Update():
            return "progress"
    return None


def turn_in(session: Session, turn_id: str) -> Turn:
    """Rebuild a turn from the session's events that are tagged with its id."""
    events = [e for e in session.events if (e.custom_metadata or {}).get(TURN_KEY) == turn_id]
    return Turn(events, turn_id)


@dataclass(eq=False)
class NewRun:
    """Stores events and runs the model for one session, and collects the current `Turn`."""

    runner: Runner
    run_config: RunConfig
    plugin: HarnessPlugin
    backlog: Backlog
    lock: SessionLock
    #: Gets each event that is stored or streamed.
    on_event: Callable[[Event], Awaitable[None]]

    def __post_init__(self) -> None:
        self.begin(Turn())
        self._running: asyncio.Task[None] | None = None
        #: The runner of the last try, and the stored event that the try replied to.
        self._last: tuple[Runner, Event | None] = (self.runner, None)

    def begin(
        self, turn: Turn, *, is_tagged: bool = False, caller: contextvars.Context | None = None
    ) -> None:
        """Collect all further events in this turn.

        Args:
            is_tagged: Whether to store the turn's id in each event, for `turn_in`.
            caller: The context variables that the turn's run gets.
        """
        self.turn = turn
        self._caller = caller
        self._is_withdrawn = False
        self._tag = {TURN_KEY: turn.id} if is_tagged else {}

    def budget(self) -> Budget:
        transcript = self.backlog.transcript
        calls = tuple(event.timestamp for event in transcript.model_calls)
        return Budget(self.run_config.max_llm_calls, calls, is_told="spent" in transcript.gave_up)

    def context(
        self, call: Call | None = None, session: Session | None = None
    ) -> InvocationContext:
        runner = self.runner
        root = self.runner.agent
        caller = trees.find(root, call.event.author) if call else None
        return InvocationContext(
            invocation_id=new_invocation_context_id(),
            agent=caller or (root if isinstance(root, BaseAgent) else None),
            session=session or self.backlog.session,
            run_config=self.run_config,
            session_service=runner.session_service,
            artifact_service=runner.artifact_service,
            memory_service=runner.memory_service,
            credential_service=runner.credential_service,
            plugin_manager=runner.plugin_manager,
        )

    async def append(self, events: list[Event], ctx: InvocationContext) -> None:
        for event in events:
            event.invocation_id = (
                routing.task_invocation_id(event, self.backlog.session) or ctx.invocation_id
            )
        for event in status_lines.for_host(ctx, events):
            event.timestamp = Event(author="").timestamp  # The time of its storing, by ADK's clock.
            mark = mark_of(event)
            event = await _adk.through_plugins(self.runner, ctx, event)
            if mark:  # A plugin may have replaced the metadata.
                set_mark(event, mark)
            event.custom_metadata = {**(event.custom_metadata or {}), **self._tag} or None
            await self._before_writing()
            services.set_timestamp(event, self.backlog.session)
            await self.runner.session_service.append_event(self.backlog.session, event)
            self.turn.events.append(event)
            await self._after(event)

    async def _before_writing(self) -> None:
        await self.lock.take(self)  # A toolset may just have started the session's first job.
        await self.lock.check()

    async def _after(self, event: Event) -> None:
        if not event.partial:
            self.lock.announce()
        await self.on_event(event)

    async def run_model(self, cause: Cause) -> None:
        """The run gets its own task, so that it has the caller's variables and can be cancelled."""
        try:
            if not self._is_withdrawn:
                self._running = asyncio.create_task(self._run(cause), context=self._caller)
                await self._running
        except asyncio.CancelledError:
            ours = asyncio.current_task()
            if ours and ours.cancelling():
                raise
        except ValueError as error:
            self._explain_schema_error(error)
            raise
        finally:
            self._running = None
            deferred = self.lock.deferred
            self.lock.deferred = None
        if self._is_withdrawn:
            raise Superseded("The turn's caller has been cancelled.")
        if deferred:
            raise deferred

    def withdraw(self) -> None:
        """Cancel the current turn. A result that it leaves unread gets another turn later."""
        self._is_withdrawn = True
        if self._running:
            self._running.cancel()

    def _route(self, cause: Cause) -> tuple[Runner, Event | None]:
        """The runner that reaches the right agent, and the event whose invocation is continued."""
        root = self.runner.agent
        transcript = self.backlog.transcript
        if isinstance(cause, UserMessage):
            return self.runner, None
        if isinstance(cause, Retry):
            runner, on = self._last
            on = on or Event(author=cause.agent, invocation_id=transcript.events[-1].invocation_id)
            if runner is self.runner and not isinstance(root, BaseAgent):
                return runner, on  # A workflow finds its own place.
            return self._runner_for(transcript.last_by(cause.agent)), on
        if cause.author != "user":
            return self._runner_for(cause), cause
        if isinstance(root, BaseAgent) and not isinstance(root, LlmAgent):
            last = next(each for each in reversed(transcript.events) if each.content)
            origin = Event(author=root.name) if last.author == "user" else last
            return self._runner_for(origin), cause
        return self.runner, cause

    def _runner_for(self, origin: Event) -> Runner:
        if routing.can_resume_task(origin, self.backlog.transcript):
            # ADK resumes the task through its coordinator, which then gets the task's result.
            return self.runner
        # A pipeline moves on when the last of its step's calls has closed.
        authors = {call.event.author for call in self.backlog.open_calls()}
        return runner_for(self.runner, origin, is_done=origin.author not in authors)

    def _config(self, message: UserMessage | None) -> RunConfig:
        metadata = {**(self.run_config.custom_metadata or {}), **self._tag}
        if message and message.sent_at and self.backlog.cache.records():
            metadata[SENT_KEY] = message.sent_at
        limit = self.run_config.max_llm_calls
        if limit > 0 and (not message or resumes(message.content)):
            limit = max(int(self.budget().left(clock.now())), 1)
        changes = {"custom_metadata": metadata or None, "max_llm_calls": limit}
        return self.run_config.model_copy(update=changes)

    async def _run(self, cause: Cause) -> None:
        runner, on = self._last = self._route(cause)
        message = cause if isinstance(cause, UserMessage) else None
        scope = self.backlog.cache.scope
        started: list[InvocationContext] = []

        async def before_run(ctx: InvocationContext) -> None:
            # The run's snapshot becomes ours, which saves loading the session for each update.
            # An update continues the run that made the call, so it keeps that run's `temp:` state.
            if not message:
                earlier = self.backlog.session.state.items()
                ctx.session.state.update(item for item in earlier if item[0].startswith("temp:"))
            self.backlog.session = ctx.session
            routing.unblock_tasks(ctx.session)
            await self.lock.begin_run(ctx.session)
            started.append(ctx)
            if on and on.content:
                ctx.user_content = on.content
            if message:
                await self._after(ctx.session.events[-1])
                await self.append([message.then] if message.then else [], ctx)

        await self._before_writing()
        run = runner.run_async(
            user_id=scope.user,
            session_id=scope.session,
            invocation_id=on.invocation_id if on else None,
            new_message=message.content if message else None,
            state_delta=message.state_delta if message else None,
            run_config=self._config(message),
        )
        is_graph = not isinstance(self.runner.agent, BaseAgent)
        self.plugin.runs[scope] = RunHooks(before_run, self._before_writing, is_graph)
        try:
            async with aclosing(run) as events:
                async for event in events:
                    await self._after(event)
                    if not event.partial:
                        self.turn.events.append(event)
                        if event.get_function_responses() and not mark_of(event):
                            await self._after_responses(started[0], event)
        finally:
            del self.plugin.runs[scope]
        if started:
            ctx = started[0]
            for author in list(self.backlog.memo.unsaved):
                await self.append(call_fixes.unsaved_changes(ctx.session, author, None), ctx)

    async def _after_responses(self, ctx: InvocationContext, event: Event) -> None:
        """Do for a plain agent what a `JobAgent` does itself. The run is suspended meanwhile."""
        if not trees.is_plain_agent(trees.find(self.runner.agent, event.author)):
            return
        spoken = reply_from_tool(event)
        if spoken:
            await self.append([spoken], ctx)
        elif leads_to_model_call(event):
            for job in self.backlog.shown_news():
                callers = self.context(job.calls[-1])
                await self.append(await updates.events(self.backlog, callers, [job]), ctx)
            session_view.rewrite_snapshot(ctx)

    def _explain_schema_error(self, error: ValueError) -> None:
        """Add advice to the error. No plugin can exempt a plain agent's reply from its schema."""
        for name in {job.agent for job in self.backlog.followed()}:
            agent = trees.find(self.runner.agent, name)
            if trees.is_plain_agent(agent) and getattr(agent, "output_schema", None):
                error.add_note(
                    f"{name} has an output_schema and an open job. To exempt its replies from the "
                    f"schema until its jobs have ended, make {name} a JobAgent."
                )
