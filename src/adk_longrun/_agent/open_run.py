"""One run of a `JobAgent`: the turn that was asked for, and then one for each update."""

import asyncio
import math
from collections.abc import Callable
from contextlib import aclosing, suppress

from google.adk.agents import InvocationContext
from google.adk.events import Event, EventActions
from google.genai import types

from .._adk import Events, HookedAgent
from .._core import clock
from .._core.errors import JobError
from .._core.marks import Interim, Line, Speech, Update
from .._delivery import call_fixes, plan, progress, status_lines, trees, updates
from .._delivery.backlog import Backlog
from .._delivery.events import event_like, leads_to_model_call, reply_from_tool, set_mark
from .._delivery.faults import TakenOver, failure_of
from .._delivery.loop import Cause, Loop, take_turn
from .._delivery.plan import Budget, FailedTry, FollowedJob, LoopOptions, Retry, Work
from .._delivery.prompt import session_view
from .._delivery.prompt.quoting import PREFIX
from .._delivery.reading import from_model, is_empty, mark_of
from .._delivery.session_lock import SessionLock, Superseded
from .._delivery.status_lines import line_event
from .._delivery.transcript import Call
from .._delivery.writer import RunWriter, job_calls_in
from .._engine.job_cache import Wakeup

# Between milestones, a status line is shown when a job has gained this much, at most this often.
_SHOW_EVERY_PERCENT = 10
_SHOW_EVERY_SECONDS = 1.0
# The run ends if all its jobs sleep for longer than this.
_LONG_SECONDS = 600
#: How long an update waits for the session's lock, before we check that it is still owed.
_LOCK_SECONDS = 0.4
_ASLEEP = f"{PREFIX} Nothing is due for a while. Any news will come with your next message."


def _followed_by(agent: HookedAgent, ctx: InvocationContext) -> Callable[[Call], bool]:
    """An agent that talks to the user follows all the session's jobs; a step, only its own."""
    is_step = trees.is_step(ctx)
    place = (agent.name, ctx.branch)
    return lambda call: not is_step or (call.event.author, call.event.branch) == place


def mark_if_interim(agent: HookedAgent, ctx: InvocationContext, event: Event) -> None:
    """Mark a reply that must not be the agent's output.

    That is any reply while a job is open, and an empty reply to a result.
    """
    if event.author == agent.name and from_model(event):
        backlog = Backlog(ctx.session, _followed_by(agent, ctx))
        has_output = trees.is_step(ctx) or agent.output_schema
        if has_output and (backlog.followed() or (backlog.unread() and is_empty(event))):
            set_mark(event, Interim())


class OpenRun:
    """The delivery loop's transport and its owner, for one run.

    The loop runs in a task of its own, and `events` yields what it writes.
    """

    def __init__(self, agent: HookedAgent, ctx: InvocationContext) -> None:
        self._agent = agent
        self._ctx = ctx
        self._is_step = trees.is_step(ctx)
        self._backlog = Backlog(ctx.session, _followed_by(agent, ctx))
        self._lock = SessionLock.find(ctx.session) or SessionLock(ctx.session_service, ctx.session)
        #: Agents that take turns with each other count as one holder of the lock.
        self._holder = (ctx.branch or "") if self._is_step else None
        #: Whether this run delivers updates. Under a harness only a step does, and any other takes
        #: one turn.
        self._follows = self._is_step or not self._lock.is_harness
        self._writer = RunWriter(ctx, self._backlog, self._lock, self._holder)
        #: Whether the message that began the run has yet to be answered.
        self._has_message = True
        #: When `follow_seconds` are over. They count from the end of the first turn.
        self._leaves_at = math.inf
        #: Until this is true, the run yields exactly what an `LlmAgent` would.
        self._has_jobs = False
        #: Whether the client has left, or the session has been deleted.
        self._is_over = False
        self._has_lost_lease = False
        #: Whether the model has called `ask_user`.
        self._has_asked = False
        #: Whether the run has used up its model calls.
        self._is_spent = False
        #: Whether the model can pass on the user's answer to a job's question.
        self._takes_answers = False
        #: Whether a long-running tool that is not a job awaits its response.
        self._is_paused = False
        #: Whether transfers are hidden from the runner, which would end the run at the first.
        self._keeps_transfers = False
        self._progress_shown: dict[str, tuple[int, float]] = {}
        self._progress = progress.ProgressEvents(ctx)

    async def events(self) -> Events:
        loop = asyncio.create_task(self._run())
        try:
            async with aclosing(self._writer.events(loop, self._keep_alive)) as events:
                async for event in events:
                    yield event
        finally:
            self._is_over = True
            if loop.cancel():
                await asyncio.wait([loop])

    def _keep_alive(self) -> Event | None:
        """An empty partial event, which keeps the client's connection open and is not stored."""
        # Updates `_has_jobs`, since a call that a step awaits may have become a job.
        self._followed()
        return self._own_event().model_copy(update={"partial": True}) if self._has_jobs else None

    async def _run(self) -> None:
        ctx = self._ctx
        backlog = self._backlog
        await self._writer.begin(has_job_tools=any(map(trees.starts_job, self._agent.tools)))
        if self._follows:
            loop = Loop(backlog, self._lock, self, self)
            await loop.run()
            if ctx.end_invocation and loop.failure and loop.failure.raised:
                raise loop.failure.raised  # One call has ended the run, and another has raised.
            if self._all_sleep_long(self._followed()) and self._agent.follow_seconds is None:
                with suppress(Superseded):  # This line is for the user, and is not stored.
                    await self._show([_ASLEEP])
        else:
            await self._one_turn()
        if self._is_superseded and self._is_step:
            raise TakenOver(f"A newer run of this session has taken over from {self._agent.name}.")
        goes_on = self._is_paused or self._is_over or self._is_superseded or self._lock.deferred
        if ctx.is_resumable and self._has_jobs and not goes_on:
            await self._write(self._agent.end_of_agent(ctx))

    async def _one_turn(self) -> None:
        """Answer the message, and leave the updates to the harness."""
        try:
            await take_turn(plan.Answer(has_budget=True), self._backlog, self, self)
        except Exception as error:
            if failure_of(error, self._ctx.session).kind not in ("outage", "spent"):
                raise
            # The harness retries the turn. Raising would make ADK show the error.
            self._lock.deferred = error
        finally:
            await self.release_lock()

    @property
    def _is_superseded(self) -> bool:
        return self._has_lost_lease or (self._has_jobs and self._lock.is_superseded)

    def _followed(self) -> list[FollowedJob]:
        """The open jobs that this run follows.

        This also sets `_has_jobs` at the first sign of one.
        """
        backlog = self._backlog
        followed = backlog.followed()
        self._has_jobs = self._has_jobs or bool(
            followed or backlog.late_files() or any(each.mark.job for each in backlog.unread())
        )
        return followed

    def _own_event(self) -> Event:
        ctx = self._ctx
        return Event(author=self._agent.name, branch=ctx.branch, invocation_id=ctx.invocation_id)

    # As the loop's owner

    def options(self) -> LoopOptions:
        ctx = self._ctx
        jobs = self._followed()
        transcript = self._backlog.transcript
        # The user cannot type while the run is open, so a job's question hands the turn back too.
        asks = self._takes_answers and any(map(_asks_the_user, jobs))
        hands_back = asks or self._has_asked or self._is_spent or clock.now() >= self._leaves_at
        hands_back |= self._all_sleep_long(jobs)
        is_paused = not self._has_message and bool(transcript.unanswered())
        # ADK counts the calls of a whole run, however long it lasts.
        limit = ctx.run_config.max_llm_calls if ctx.run_config else 0
        made = [e.timestamp for e in transcript.model_calls if e.invocation_id == ctx.invocation_id]
        calls = (0.0,) * limit if self._is_spent else tuple(made)
        has_ended = not self._has_message and (ctx.end_invocation or ctx.is_aborted)
        return LoopOptions(
            budget=Budget(limit, calls, math.inf, is_told=self._is_spent),
            has_message=self._has_message,
            wants="news" if hands_back else "all",
            stays_until=self._leaves_at if jobs and not (hands_back or is_paused) else -math.inf,
            is_paused=is_paused,
            must_stop=self._is_over or self._is_superseded or has_ended,
        )

    def _all_sleep_long(self, jobs: list[FollowedJob]) -> bool:
        """Whether nothing will happen for ten minutes, nor before `follow_seconds` are over."""
        wakes_at = min((0 if job.findings else job.record.asleep_until for job in jobs), default=0)
        is_followed = self._agent.follow_seconds is not None and wakes_at <= self._leaves_at
        return wakes_at > clock.now() + _LONG_SECONDS and not (self._is_step or is_followed)

    async def idle(self, wakeup: Wakeup, until: float) -> None:
        lines = self._new_progress()
        if lines:
            await self._show(lines)
        elif not await self._share_progress():
            await wakeup.wait(until - clock.now())

    async def _share_progress(self) -> bool:
        """Send the jobs' progress as data if it has changed, and return whether it has.

        An inner agent sends none, since an `AgentTool` would store it in its caller's state.
        """
        if not self._follows or trees.is_inner(self._ctx):
            return False
        jobs = await self._progress.news()
        if jobs:
            actions = EventActions(state_delta={progress.STATE_KEY: jobs})
            event = self._own_event().model_copy(update={"partial": True, "actions": actions})
            await self._send(event)
        return bool(jobs)

    async def _show(self, lines: list[str]) -> None:
        """Stream status lines without storing them.

        `adk web` joins partial texts, hence the space.
        """
        if not status_lines.are_shown(self._ctx):
            return
        event = event_like(
            self._own_event(), "model", types.Part(text="\n".join(lines) + " "), Line()
        )
        await self._send(event.model_copy(update={"partial": True}))

    def _new_progress(self) -> list[str]:
        lines = []
        now = clock.now()
        for job in self._followed():
            record = job.record
            percent, at = self._progress_shown.get(record.id, (0, 0.0))
            # At 100% the result's own line is about to follow.
            gained = record.percent % 100 - max(percent, job.delivered.milestone)
            is_time = now - max(at, job.delivered.at) >= _SHOW_EVERY_SECONDS
            if gained >= _SHOW_EVERY_PERCENT and is_time and not job.reason:
                self._progress_shown[record.id] = (record.percent, now)
                lines.append(updates.line_of(record))
        return lines

    async def take_lock(self) -> bool:
        if not self._has_jobs:
            return True
        # A live session keeps the lock, and may itself deliver the update that we are waiting to
        # store.
        seconds = math.inf if self._has_message else _LOCK_SECONDS
        if not await self._lock.take(self._holder, urgent=self._has_message, seconds=seconds):
            return False
        if not await self._lock.catch_up():
            self._is_over = True
            await self._backlog.abandon()
        return True

    async def release_lock(self) -> None:
        await self._lock.release(self._holder)

    async def begin(self, action: Work) -> Cause | None:
        if not isinstance(action, plan.Answer):
            return None
        self._has_message = False
        await self.append(await self._missed(), self._ctx)
        session_view.rewrite_client_responses(self._ctx)
        return Retry(self._agent.name)  # The runner has stored the message.

    async def _missed(self) -> list[Event]:
        """Events for the updates that became due before this run's message.

        If the message is a function response, it is taken as the answer to a job's question.
        """
        ctx = self._ctx
        backlog = self._backlog
        jobs = self._followed()
        last = next((event for event in reversed(ctx.session.events) if event.content), None)
        from_client = (
            last.get_function_responses() if jobs and last and last.author == "user" else []
        )
        if not from_client:
            due = [job for job in jobs if job.reason and self._follows]
            return await updates.events(backlog, ctx, due, goes_first=True)
        for sent in from_client:
            with suppress(JobError):  # If it is refused, the line says it is still pending.
                await backlog.answer(sent.id, sent.response or {})
        ids = {sent.id for sent in from_client}
        jobs = [job for job in self._followed() if ids.intersection(job.record.calls)]
        news = [job for job in jobs if job.has_news]
        if news:
            return await updates.events(backlog, ctx, news, goes_first=True)
        lines = [updates.line_of(job.record) for job in jobs]
        return [line_event(self._own_event(), lines, Line(goes_first=True))] if lines else []

    async def end(self, failure: FailedTry | None) -> None:
        seconds = self._agent.follow_seconds
        if seconds is not None and not (self._is_step or self._has_message):
            self._leaves_at = min(self._leaves_at, clock.now() + seconds)
        if not failure:
            return
        self._is_spent |= failure.kind == "spent"
        if failure.kind == "superseded":
            self._has_lost_lease = True
        elif failure.raised:
            raise failure.raised
        elif self._is_step and (self._is_spent or not self._followed()):
            cause = failure.code or "max_llm_calls is used up"
            raise RuntimeError(f"{self._agent.name} has its job's result, but no reply: {cause}.")

    # As the loop's transport

    def context(self, call: Call | None = None) -> InvocationContext:
        return self._ctx

    async def append(self, events: list[Event], ctx: InvocationContext) -> None:
        for event in status_lines.for_host(ctx, events):
            await self._send(event)
        if any(isinstance(mark_of(event), Update) for event in events):
            await self._share_progress()

    async def _send(self, event: Event) -> None:
        """Write an event, after taking the lock and refreshing the snapshot if the run has jobs."""
        lock = self._lock
        mark = mark_of(event)
        if self._has_jobs and not event.partial:
            await lock.take(self._holder, urgent=True)
            # A step does not refresh the snapshot, since parallel branches may be writing to it.
            is_fresh = lock.is_fresh and isinstance(mark, Update)
            if lock.is_shared and not (self._is_step or is_fresh):
                await lock.catch_up()
            await lock.check()
        await self._write(event)

    async def _write(self, event: Event) -> None:
        if self._is_over or self._is_superseded:
            raise Superseded("This run has ended.")
        await self._writer.write(event)

    async def run_model(self, cause: Cause) -> None:
        ctx = self._ctx
        self._has_asked = False
        speaker = self._speaker(cause.agent if isinstance(cause, Retry) else cause.author)  # type: ignore[union-attr]
        if speaker is not self._agent:
            ctx = ctx.model_copy(update={"agent": speaker})
            self._keeps_transfers = True
        async with aclosing(speaker.model_turn(ctx)) as events:
            async for event in events:
                mine = event.author == speaker.name and not event.partial
                if mine and event.actions.end_of_agent and self._has_jobs:
                    continue  # `_run` sends this once, when the run really ends.
                await self._send(self._adjusted(event, ctx))
                if mine and event.get_function_responses() and not mark_of(event):
                    await self.append(await self._after_responses(event), ctx)
        tools = {tool.name for tool in ctx.canonical_tools_cache or ()}
        self._takes_answers |= "answer_job" in tools and not self._is_step
        await self.append(call_fixes.unsaved_changes(ctx.session, speaker.name, ctx.branch), ctx)

    def _speaker(self, name: str) -> HookedAgent:
        """The agent that takes the turn: the call's author if it can, or else this run's."""
        agent = self._agent
        caller = agent if name == agent.name else agent.root_agent.find_agent(name)
        return caller if isinstance(caller, HookedAgent) and trees.talks_to_user(caller) else agent

    def _adjusted(self, event: Event, ctx: InvocationContext) -> Event:
        """The event as the runner should get it.

        This also notes what the event means for the run.
        """
        if event.long_running_tool_ids:
            # A job's id in this set would make `adk run` ask the user for the result, and pause a
            # pipeline.
            ids = job_calls_in(event, ctx)
            others = event.long_running_tool_ids - ids
            event = event.model_copy(update={"long_running_tool_ids": others or None})
            self._is_paused |= bool(others)
            self._has_jobs |= bool(ids)
        if event.partial:
            return event
        follows = bool(self._followed()) and self._follows
        mark = mark_of(event)
        self._has_asked |= isinstance(mark, Speech) and mark.hand_back
        self._keeps_transfers |= follows and bool(event.actions.transfer_to_agent)
        return trees.inline_transfer(event) if self._keeps_transfers else event

    async def _after_responses(self, event: Event) -> list[Event]:
        """The events to store after a tool's response, before the next model call."""
        added = call_fixes.unsaved_changes(self._ctx.session, event.author, event.branch)
        spoken = reply_from_tool(event)
        if spoken:
            return [*added, self._adjusted(spoken, self._ctx)]
        shown = self._backlog.shown_news() if leads_to_model_call(event) else []
        return added + await updates.events(self._backlog, self._ctx, shown)


def _asks_the_user(job: FollowedJob) -> bool:
    question = job.record.question
    return bool(question and not question.operator_only and not job.record.options.for_person)
