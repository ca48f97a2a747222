"""The implementation of `Harness`: a pool with one task for each session, and the sweeper."""

import asyncio
import inspect
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress

from google.adk.agents import RunConfig
from google.adk.runners import Runner

from .. import _engine
from .._core import clock
from .._core.errors import StoreError
from .._core.record import Scope
from .._delivery import callers, plugins, services
from .._delivery.new_run import Turn
from .._engine.job_cache import Wakeup
from .conversation import Conversation
from .outbox import Outbox
from .session_task import CLOSE_SECONDS, PushedTurns, SessionTask
from .state import HarnessState

OnTurn = Callable[[Conversation, Turn], Awaitable[object]]


class TaskPool:
    """Finds or makes each session's task, and starts and stops them."""

    def __init__(self, runner: Runner, config: RunConfig | None, on_turn: OnTurn | None) -> None:
        self.runner = runner
        self.is_entered = False
        self._on_turn = on_turn
        self.harness = HarnessState(runner, config or RunConfig(), has_on_turn=on_turn is not None)
        self._outbox = Outbox(self.harness, self._call_on_turn)
        # A session stays in memory while its task runs, or a reader or a conversation holds it.
        self._tasks: weakref.WeakValueDictionary[Scope, SessionTask] = weakref.WeakValueDictionary()
        self._sweeper: asyncio.Task[None] | None = None

    def serve_closed_sessions(self) -> None:
        """Take the turns that closed sessions are owed, even if no `on_turn` is to get them."""
        self._on_turn = self._on_turn or _leave_in_session
        self.harness.has_on_turn = True

    async def enter(self) -> None:
        if self.runner.plugin_manager.get_plugin(self.harness.plugin.name):
            raise RuntimeError("This runner is in a Harness already. Share that one.")
        self.runner.plugin_manager.plugins.insert(0, self.harness.plugin)
        plugins.install(self.runner.plugin_manager)
        self.is_entered = True
        runner = self.runner
        callers.note_runner(runner.app_name, runner.session_service, runner.plugin_manager)
        try:
            if self.harness.has_on_turn:
                await self.serve()
        except BaseException:
            await self.leave()
            raise

    async def serve(self) -> None:
        """Open the store, and start the sweeper."""
        if not self.is_entered:
            raise RuntimeError(
                "The harness has not been entered, since the router's lifespan has not run. "
                "In a mounted app, use `async with harness:` in the main app's lifespan."
            )
        if not self.harness.is_serving:
            engine = await _engine.get()
            await engine.serve()
            if not self.harness.is_serving:
                self.harness.is_serving = True
                self._sweeper = self.harness.spawn(sweep(self.harness, self._outbox, self.task))

    async def stop(self) -> None:
        """Close every conversation. A turn under way gets a moment to finish."""
        if self._sweeper:
            self._sweeper.cancel()
        give_up = clock.now() + CLOSE_SECONDS
        try:
            await asyncio.gather(*(each.wind_down(for_good=True) for each in self._tasks.values()))
            await self._outbox.wait(give_up - clock.now())
        finally:
            for task in list(self._tasks.values()):
                task.close()
            self._tasks.clear()
            await self.harness.cancel_tasks()
            self.harness.is_serving = False

    async def leave(self) -> None:
        try:
            await self.stop()
        finally:
            if self.is_entered:
                self.is_entered = False
                self.runner.plugin_manager.plugins.remove(self.harness.plugin)

    def task(self, scope: Scope) -> SessionTask:
        self._require_entered()
        task = self._tasks.get(scope)
        if task is None:
            self._tasks[scope] = task = SessionTask(self.harness, self._outbox, scope)
        return task

    def _require_entered(self) -> None:
        if not self.is_entered:
            raise RuntimeError("Open conversations inside `async with Harness(runner)`.")

    async def open(self, user_id: str, session_id: str | None) -> Conversation:
        self._require_entered()
        scope = Scope(self.runner.app_name, user_id, (session_id or "").strip())
        known = self._tasks.get(scope)
        service = self.runner.session_service
        is_open = known and known.conversation
        if not is_open and not (scope.session and await services.exists(service, scope)):
            scope = await services.create(service, scope)
        task = self.task(scope)
        await task.load()
        if not task.conversation:
            task.pushed = PushedTurns()
            task.conversation = Conversation(task, task.pushed)
        task.wake()
        conversation: Conversation = task.conversation
        return conversation

    async def _call_on_turn(self, scope: Scope, turn: Turn) -> None:
        assert self._on_turn is not None
        task = self.task(scope)
        called = self._on_turn(task.conversation or Conversation(task, PushedTurns()), turn)
        if inspect.isawaitable(called):
            await called


async def _leave_in_session(conversation: Conversation, turn: Turn) -> None:
    """The default `on_turn`. The turn is stored already, and its user reads it when they return."""


# The sweeper skips work that is newer than this, so that a process which has the session open takes
# it first.
_GRACE_SECONDS = 0.4
# How often the sweeper polls, and how many sessions it wakes each second and at once.
_LOOK_SECONDS = 2
_PER_SECOND = 20
_AT_ONCE = 20
# After this long a session no longer counts towards `_AT_ONCE`, so that it delays no other.
_SLOW_SECONDS = 10
_BATCH = 200


async def sweep(
    harness: HarnessState, outbox: Outbox, task_of: Callable[[Scope], SessionTask]
) -> None:
    """The sweeper: it finds the app's sessions that are owed something, and wakes their tasks."""
    engine = await _engine.get()
    wakeup = Wakeup()
    sessions = engine.sessions
    room = asyncio.Semaphore(_AT_ONCE)
    query = (harness.runner.app_name, harness.has_on_turn, _GRACE_SECONDS, _BATCH)

    async def wake(task: SessionTask) -> None:
        task.wake(by_sweeper=True)
        await task.wait_until_idle(_SLOW_SECONDS)
        room.release()

    if harness.has_on_turn:
        sessions.sweepers.append(wakeup)
    try:
        busy_at = heard_at = clock.now()
        while True:
            found = []
            is_in_grace = clock.now() <= heard_at + _GRACE_SECONDS
            with suppress(StoreError):  # The engine logs an outage.
                found = await sessions.owed.find(*query)
            for scope, is_for_on_turn in found:
                if is_for_on_turn:
                    outbox.send(scope)
                elif task_of(scope).is_idle:
                    await room.acquire()
                    harness.spawn(wake(task_of(scope)))
                await asyncio.sleep(1 / _PER_SECOND)
            busy_at = clock.now() if found else busy_at
            # With an in-memory store, poll less often the longer nothing happens, so that days of
            # virtual time pass quickly.
            quiet = 0 if sessions.is_shared else (clock.now() - busy_at) / 10
            if len(found) < _BATCH // 2:
                if await wakeup.wait(0 if is_in_grace else max(_LOOK_SECONDS, quiet)):
                    heard_at = clock.now()
                await asyncio.sleep(_GRACE_SECONDS / 2 + 0.01)
    finally:
        if harness.has_on_turn:
            sessions.sweepers.remove(wakeup)
