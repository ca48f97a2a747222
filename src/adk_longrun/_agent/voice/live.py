"""A `JobAgent`'s live session: ADK's own flow, and a delivery loop that sends updates in pauses.

An update goes to the model as the same text that any other prompt has. Every live model takes text,
whereas only some take a second response for a call, and none takes a response for a call of an
earlier connection.
"""

import asyncio
import logging
import math
from contextlib import aclosing

from google.adk.agents import InvocationContext
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.events import Event
from google.adk.models import BaseLlm, LlmRequest
from google.adk.tools import BaseTool, ToolContext
from google.adk.tools.base_toolset import BaseToolset

from ..._adk import Events, HookedAgent
from ..._core import clock
from ..._delivery import call_fixes, status_lines, trees, updates
from ..._delivery.backlog import Backlog
from ..._delivery.events import set_heard
from ..._delivery.loop import Cause, Loop
from ..._delivery.plan import Budget, FailedTry, LoopOptions, Work
from ..._delivery.prompt import request
from ..._delivery.session_lock import SessionLock, Superseded
from ..._delivery.transcript import Call, StoredResponse
from ..._delivery.writer import RunWriter, job_calls_in
from ..._engine.job_cache import Wakeup
from .live_queue import LiveQueue

#: Progress waits until a pause has lasted this much longer than a result needs.
LULL_SECONDS = 5.0

logger = logging.getLogger("adk_longrun")


def live_events(agent: HookedAgent, ctx: InvocationContext) -> Events:
    """The agent's events.

    After a transfer, the first `JobAgent`'s loop serves the new agent too.
    """
    is_served = isinstance(ctx.live_request_queue, LiveQueue)
    return _turns(agent, ctx) if is_served else LiveRun(agent, ctx).events()


def live_model(agent: HookedAgent, ctx: InvocationContext, model: BaseLlm) -> BaseLlm:
    queue = ctx.live_request_queue
    return (
        queue.watched(model, lambda: agent.contents(ctx)) if isinstance(queue, LiveQueue) else model
    )


class _AboutJobs(BaseToolset):
    """Adds our instruction. No plugin sees a live session's first request, but a toolset does."""

    async def get_tools(self, readonly_context: ReadonlyContext | None = None) -> list[BaseTool]:
        return []

    async def process_llm_request(
        self, *, tool_context: ToolContext, llm_request: LlmRequest
    ) -> None:
        llm_request.append_instructions([request.ABOUT_JOBS])


async def _turns(agent: HookedAgent, ctx: InvocationContext) -> Events:
    assert isinstance(ctx.live_request_queue, LiveQueue)
    ctx.live_request_queue.speakers.add(agent.name)
    ctx.agent = agent.model_copy(update={"tools": [*agent.tools, _AboutJobs()]})
    async with aclosing(agent.live_turns(ctx)) as events:
        async for event in events:
            if event.long_running_tool_ids:
                others = event.long_running_tool_ids - job_calls_in(event, ctx)
                event.long_running_tool_ids = others or None
            yield event


class LiveRun:
    """The delivery loop's transport and its owner, for a live session with all its transfers."""

    def __init__(self, agent: HookedAgent, ctx: InvocationContext) -> None:
        self._agent = agent
        self._ctx = ctx
        self._backlog = Backlog(ctx.session)
        self._queue = ctx.live_request_queue = LiveQueue(ctx, self._backlog.cache.wake)
        #: The live session keeps the lock until a message wants it. Otherwise a harness would
        #: answer a result in text, and that write would make our snapshot stale.
        self._lock = SessionLock(ctx.session_service, ctx.session, lambda: self._awaits_lock)
        self._has_lock = False
        self._awaits_lock = False
        self._is_deleted = False
        #: Held while an event is on its way into the session.
        self._writing = asyncio.Lock()
        self._writer = RunWriter(ctx, self._backlog, self._lock, holder=None)
        #: The updates that have been sent to the model in this live session.
        self._sent: set[str] = set()
        #: When `options` last checked for a pause.
        self._looked_at = -math.inf

    async def events(self) -> Events:
        tasks = []
        try:
            await self._writer.begin(has_job_tools=trees.has_job_tools(self._agent))
            await self._hold_lock()
            relay = asyncio.create_task(self._relay())
            tasks = [relay, asyncio.create_task(self._deliver())]
            async with aclosing(self._writer.events(relay)) as events:
                async for event in events:
                    yield event
        finally:
            for task in tasks:
                task.cancel()
            try:
                await asyncio.gather(*tasks, return_exceptions=True)
            finally:
                await self._lock.release(None)

    async def _deliver(self) -> None:
        try:
            await Loop(self._backlog, self._lock, self, self).run()
        except Exception:
            logger.exception("This call gets no more updates. They stay owed.")

    async def _relay(self) -> None:
        """Pass on ADK's events, each tagged with the updates that the user has heard."""
        ctx = self._ctx
        backlog = self._backlog
        async with aclosing(_turns(self._agent, ctx)) as events:
            async for event in events:
                heard = self._queue.floor.note_event(event, clock.now())
                if not event.partial and (unread := backlog.transcript.unread):
                    stale = (each.event.id for each in unread if self._is_stale(each))
                    set_heard(event, heard.union(stale if event.turn_complete else ()))
                if event.partial or _is_media(event):
                    await self._writer.write(event)
                    continue
                if event.actions.transfer_to_agent:
                    self._queue.disconnect()
                await self._store(event)
                added = call_fixes.unsaved_changes(ctx.session, event.author, event.branch)
                if event.get_function_responses():
                    # Store the news that a tool has shown, as part of the current turn.
                    added += await updates.events(backlog, ctx, backlog.shown_news())
                    self._queue.floor.given.update(each.id for each in added)
                for each in status_lines.for_host(ctx, added):
                    await self._store(each)
                backlog.cache.wake()

    def _is_stale(self, update: StoredResponse) -> bool:
        """Whether it is a question that has been answered, before the model finished asking."""
        record = self._backlog.cache.record(update.mark.job or "")
        asked = record.question.id if record and record.question else None
        return update.mark.reason == "question" and update.mark.question != asked

    async def _store(self, event: Event) -> None:
        async with self._writing:
            await self._hold_lock()
            await self._writer.write(event)

    async def _hold_lock(self) -> None:
        try:
            await self._lock.check()
        except Superseded:  # The lease expired while the client was not reading. Take it again.
            self._has_lock = False
            await self._lock.release(None)
        if self._backlog.cache.loaded and not self._has_lock:
            self._awaits_lock = True
            try:
                await self._lock.take(None)
            finally:
                self._awaits_lock = False
            await self._catch_up()

    async def _catch_up(self) -> None:
        self._has_lock = True
        if not await self._lock.catch_up():
            self._is_deleted = True
            await self._backlog.abandon()

    @property
    def _pause_at(self) -> float:
        return self._queue.floor.free_at if self._queue.is_open else math.inf

    # As the loop's owner

    def options(self) -> LoopOptions:
        config = self._ctx.run_config
        now = clock.now()
        calls = tuple(event.timestamp for event in self._backlog.transcript.model_calls)
        is_told = "spent" in self._backlog.transcript.gave_up
        self._looked_at = now
        return LoopOptions(
            budget=Budget(config.max_llm_calls if config else 0, calls, is_told=is_told),
            wants="all" if now >= self._pause_at + LULL_SECONDS else "news",
            retries_forever=True,
            is_paused=now < self._pause_at,
            must_stop=self._is_deleted or self._queue.closed,
        )

    async def idle(self, wakeup: Wakeup, until: float) -> None:
        times = (self._pause_at, self._pause_at + LULL_SECONDS)
        await wakeup.wait(min([until, *(at for at in times if at > self._looked_at)]) - clock.now())

    async def take_lock(self) -> bool:
        await self._lock.take(None)
        async with self._writing:
            await self._catch_up()
        return True

    async def release_lock(self) -> None:
        if self._has_lock and self._lock.is_wanted:
            async with self._writing:
                self._has_lock = False
                await self._lock.release(None)

    async def begin(self, action: Work) -> Cause | None:
        return None

    async def end(self, failure: FailedTry | None) -> None:
        """Log a failed turn. It does not end the live session."""
        if failure and failure.raised:
            logger.error("An update could not be delivered on the call.", exc_info=failure.raised)

    # As the loop's transport

    def context(self, call: Call | None = None) -> InvocationContext:
        return self._ctx

    async def append(self, events: list[Event], ctx: InvocationContext) -> None:
        for event in status_lines.for_host(ctx, events):
            await self._lock.check()
            await self._store(event)

    async def run_model(self, cause: Cause) -> None:
        """Send what is unread at the next pause, and wait until that turn is over."""
        with self._backlog.cache.wakeup() as wakeup:
            while (left := self._pause_at - clock.now()) > 0:
                if self._lock.is_wanted:
                    return
                await wakeup.wait(left)
            unread = self._backlog.transcript.unread
            if not unread:
                return
            floor = self._queue.floor
            ids = {each.event.id for each in unread}
            text = request.live_text(unread, is_repeat=ids <= self._sent)
            floor.given = ids
            self._sent = self._sent | ids
            await self._queue.say(text)
            while floor.given and floor is self._queue.floor and self._queue.is_open:
                left = floor.free_at - clock.now()
                if left <= 0:
                    break
                await wakeup.wait(left)
            # Wait until the event that says what the user has heard is stored.
            async with self._writing:
                pass


def _is_media(event: Event) -> bool:
    """ADK passes audio and video on, and does not store them."""
    return any(part.inline_data for part in (event.content and event.content.parts) or ())
