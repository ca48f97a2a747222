"""Writes to a session through an open run, in text or live.

Only the runner may store such a run's events, and it stores what the agent yields. So a task that
writes queues its event for the agent's generator, and waits until the runner asks for the next.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from google.adk.agents import InvocationContext
from google.adk.events import Event

from .._adk import Events
from .._core import marks
from . import trees
from .backlog import Backlog
from .session_lock import SessionLock

#: An open stream gets an event this often, since proxies close one that is idle for 30 seconds.
KEEP_ALIVE_SECONDS = 20


class RunWriter:
    def __init__(
        self, ctx: InvocationContext, backlog: Backlog, lock: SessionLock, holder: str | None
    ) -> None:
        self._ctx = ctx
        self._backlog = backlog
        self._lock = lock
        self._holder = holder
        #: Each event, with a flag that is set once the runner has stored it. None ends the queue.
        self._outgoing: asyncio.Queue[tuple[Event, asyncio.Event] | None] = asyncio.Queue()

    async def begin(self, *, has_job_tools: bool) -> None:
        ctx = self._ctx
        await self._lock.begin_run(ctx.session)
        # ADK copies this metadata onto every event, so a client could forge a mark with it.
        if ctx.run_config and ctx.run_config.custom_metadata:
            ctx.run_config.custom_metadata.pop(marks.KEY, None)
        await self._backlog.load_for_run(ctx, has_job_tools)

    async def events(
        self, task: "asyncio.Task[None]", keep_alive: Callable[[], Event | None] = lambda: None
    ) -> Events:
        """Yield each event that is written until the task ends. Its error is raised here."""
        task.add_done_callback(lambda _: self._outgoing.put_nowait(None))
        while outgoing := await self._next(keep_alive):
            event, stored = outgoing
            with self._lock.stalled(self._holder):
                yield event
            stored.set()
        await task

    async def _next(
        self, keep_alive: Callable[[], Event | None]
    ) -> tuple[Event, asyncio.Event] | None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    return await self._outgoing.get()
            event = keep_alive()
            if event:
                return event, asyncio.Event()

    async def write(self, event: Event) -> None:
        """Returns once the runner has stored the event, or has passed on a partial one."""
        event.invocation_id = event.invocation_id or self._ctx.invocation_id
        mark = (event.custom_metadata or {}).get(marks.KEY)
        stored = asyncio.Event()
        self._outgoing.put_nowait((event, stored))
        await stored.wait()

        # If a plugin has replaced the event's metadata, put the mark back, or the update would be
        # delivered again.
        for last in self._ctx.session.events[-1:]:
            metadata = last.custom_metadata or {}
            if mark and last.id == event.id and metadata.get(marks.KEY) != mark:
                last.custom_metadata = {**metadata, marks.KEY: mark}
                self._backlog.memo.transcript = None


def job_calls_in(event: Event, ctx: InvocationContext) -> set[str]:
    """The ids of the event's calls that start jobs.

    Take them out of `long_running_tool_ids`, or a client would think that it must answer them.
    """
    names = {tool.name for tool in ctx.canonical_tools_cache or () if trees.starts_job(tool)}
    return {call.id for call in event.get_function_calls() if call.id and call.name in names}
