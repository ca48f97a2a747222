"""A harness's task for one session. It runs the delivery loop, and is the session's only writer."""

import asyncio
import contextvars
import logging
import math
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import ExitStack, aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from google.adk.events import Event
from google.adk.sessions import Session

from .. import _engine
from .._core import clock, transitions
from .._core.errors import JobError, StoreError
from .._core.record import Record, Scope
from .._core.text import one_line
from .._delivery import plan, trees
from .._delivery.backlog import Backlog
from .._delivery.graphs import Graph
from .._delivery.loop import Cause, Loop
from .._delivery.new_run import NewRun, Turn
from .._delivery.plan import FailedTry, LoopOptions, Work
from .._delivery.session_lock import SessionLock
from .._engine.job_cache import Wakeup
from .graph_status import reply_if_graph_is_running
from .inbox import Inbox
from .outbox import Outbox
from .state import HarnessState
from .stream import Stream

if TYPE_CHECKING:
    from .._engine.shared_sessions import SessionWatch

#: How long a session stays open after its last message or reader.
IDLE_SECONDS = 60
#: How long a turn that is under way may take to finish, once its session is being closed.
CLOSE_SECONDS = 5
CLOSED = "This conversation is closed."
_MAX_UNREAD_TURNS = 1000

logger = logging.getLogger("adk_longrun")


@dataclass(eq=False)
class Request:
    """A call of `send`, `start` or `inject` that waits for its turn."""

    #: Called with the session's lock. It returns what the model is to reply to, if anything.
    begin: Callable[[NewRun], Awaitable[Cause | None]]
    caller: contextvars.Context = field(default_factory=contextvars.copy_context)
    turn: asyncio.Future[Turn] = field(default_factory=asyncio.Future)

    def finish(self, outcome: Turn | BaseException) -> None:
        if self.turn.done():  # Its caller has been cancelled.
            return
        if isinstance(outcome, Turn):
            self.turn.set_result(outcome)
        else:
            self.turn.set_exception(outcome)


class PushedTurns:
    """The turns that wait for `updates()`, and whether the conversation is closed."""

    def __init__(self) -> None:
        self.turns: deque[Turn] = deque(maxlen=_MAX_UNREAD_TURNS)
        self.changed = asyncio.Event()
        self.is_closed = False

    def add(self, turn: Turn) -> None:
        self.turns.append(turn)
        self.changed.set()

    def close(self) -> None:
        self.is_closed = True
        self.changed.set()


class SessionTask:
    """The delivery loop's owner under a harness. Its asyncio task runs only while there is work."""

    def __init__(self, harness: HarnessState, outbox: Outbox, scope: Scope) -> None:
        self.harness = harness
        self.scope = scope
        self._outbox = outbox
        self.backlog = backlog = Backlog(_empty_session(scope))
        self._lock = SessionLock(harness.runner.session_service, backlog.session, self._has_waiters)
        self.transport = NewRun(
            harness.runner, harness.run_config, harness.plugin, backlog, self._lock, self._on_event
        )
        self.inbox = Inbox(harness, outbox, self.transport)
        self.stream = Stream(harness, self.transport)
        self._loop = Loop(backlog, self._lock, self.transport, self)
        #: The conversation that `Harness.open` has given out, and its turns, until it is closed.
        self.conversation: Any = None
        self.pushed: PushedTurns | None = None
        self.is_closed = False
        self._is_loaded = False
        self._requests: deque[Request] = deque()
        #: What the current turn is for: a request, a message in the inbox, or an update.
        self._purpose: Request | Literal["message", "update"] | None = None
        self._task: asyncio.Task[None] | None = None
        self._is_woken = False
        self._idle = asyncio.Event()
        self._idle.set()
        self._listeners = 0
        #: How many callers wait in `wind_down`. No new turn is pushed while there are any.
        self._closers = 0
        self._used_at = -math.inf
        #: The jobs with news when the sweeper woke the task. None once the task has reported back.
        self._swept: list[Record] | None = None
        #: The id of the session's last event when its graph was last resumed.
        self._resumed_at: str | None = None
        self._stack = ExitStack()
        self._watch: SessionWatch | None = None
        #: The id and state of each job whose call was missing from the snapshot at the last check.
        self._jobs_without_calls: set[tuple[str, str]] = set()

    async def load(self) -> None:
        """Read the session, and its jobs if it can have any.

        If the tree has a job tool, the store is opened at once, since another replica may start a
        job.
        """
        if not self._is_loaded:
            await self._lock.catch_up()
        if not self._is_loaded or (self.harness.is_serving and not self.backlog.cache.loaded):
            has_job_tools = self.harness.is_serving or trees.has_job_tools(
                self.harness.runner.agent
            )
            await self.backlog.load(has_job_tools=has_job_tools)
        self._is_loaded = True

    async def ask(self, request: Request) -> Turn:
        """Queue the request, and wait for its turn to end."""
        if self.is_closed:
            raise RuntimeError(CLOSED)
        self._requests.append(request)
        self.wake()
        try:
            return await request.turn
        except asyncio.CancelledError:
            if request in self._requests:
                self._requests.remove(request)
            elif request is self._purpose:
                self.transport.withdraw()
            raise

    def wake(self, *, by_sweeper: bool = False) -> None:
        """Run the loop, because somebody uses the session or the sweeper has found work in it."""
        if by_sweeper:
            self.inbox.has_message = True
            self._swept = []
        else:
            self._used_at = clock.now()
        if not self.is_closed:
            self._is_woken = True
            self._idle.clear()
            self._task = self._task or self.harness.spawn(self._run())
            self.backlog.cache.wake()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Keep the session open while a reader is attached."""
        self._listeners += 1
        self.wake()
        try:
            yield
        finally:
            self._listeners -= 1
            self._used_at = clock.now()
            self.backlog.cache.wake()

    async def events(
        self, after: str | None, is_over: Callable[[], bool] = lambda: False
    ) -> AsyncGenerator[Event | dict[str, Any], None]:
        await self.load()
        with self.listening():
            async with aclosing(self.stream.read(after, is_over)) as items:
                async for item in items:
                    yield item

    @property
    def is_idle(self) -> bool:
        return self._idle.is_set()

    async def wait_until_idle(self, seconds: float) -> None:
        """Wait, for this long at most, until the task has nothing to do."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._idle.wait()

    async def wind_down(self, *, for_good: bool = False) -> None:
        """Give the turn under way, and the requests that wait, a moment to finish."""
        self._closers += 1
        try:
            self.backlog.cache.wake()
            await self.wait_until_idle(CLOSE_SECONDS)
        finally:
            if not for_good:
                self._closers -= 1

    async def close_conversation(self) -> None:
        """Stop pushing, unless the router serves the session or another reader has it."""
        self.conversation = None  # An `open` from now on gets a new one.
        await self.wind_down()
        self.backlog.cache.wake()
        if self.conversation:
            return
        self._end_conversation()
        self._used_at = -math.inf
        is_asked = self._requests or isinstance(self._purpose, Request)
        is_used = self.harness.is_serving or self.stream.readers or is_asked
        task = self._task
        if task and not is_used:
            task.cancel()
            await asyncio.wait([task])
            if self.conversation or self._requests:  # It has been opened again meanwhile.
                self.wake()

    def close(self) -> None:
        self.is_closed = True
        self._end_conversation()
        self.stream.close()
        for request in (self._purpose, *self._requests):
            if isinstance(request, Request):
                request.finish(RuntimeError(CLOSED))

    def _end_conversation(self) -> None:
        if self.pushed:
            self.pushed.close()
        self.conversation = self.pushed = None

    async def _run(self) -> None:
        try:
            while self._is_woken:
                self._is_woken = False
                await self._loop.run()
                with suppress(StoreError):  # The sweeper will come again.
                    await self._report_to_sweeper()
        finally:
            self._stack.close()
            self._task = self._watch = self._purpose = None
            self._idle.set()

    def _has_waiters(self) -> bool:
        return bool(self._requests or self._closers)

    async def _on_event(self, event: Event) -> None:
        # The transport is made before the stream, so it cannot be given `stream.add`.
        await self.stream.add(event)

    # As the loop's owner

    def options(self) -> LoopOptions:
        has_jobs = any(not record.final for record in self.backlog.cache.records())
        # Without `on_turn` there is no sweeper, so an opened session must keep its task.
        is_kept = self.conversation and (has_jobs or not self.harness.has_on_turn)
        open_until = math.inf if self._listeners or is_kept else self._used_at + IDLE_SECONDS
        is_open = clock.now() < open_until
        is_wanted = (is_open or self.harness.has_on_turn) and not self._closers
        graph = self._graph()
        return LoopOptions(
            budget=self.transport.budget(),
            has_message=bool(self._requests) or (self.inbox.has_message and not self._closers),
            wants=("all" if is_open else "news") if is_wanted else "nothing",
            stays_until=open_until,
            retries_forever=True,
            is_paused=self.backlog.transcript.awaits_client(),
            must_stop=self.is_closed,
            resumes_at=graph.resumes_at if graph else math.inf,
        )

    async def idle(self, wakeup: Wakeup, until: float) -> None:
        if self.backlog.cache.loaded and not self._watch:
            sessions = (await _engine.get()).sessions
            self._watch = self._stack.enter_context(sessions.watch(self.scope.key, wakeup))
        if not self._purpose:
            failure = self._loop.failure
            is_held_back = (
                failure and failure.kind == "fault" and clock.now() < failure.retry_at - 0.01
            )
            if not is_held_back and self._is_behind():
                await self._catch_up()
                return
            await self._report_to_sweeper()
            if not (self._requests or self.inbox.has_message) or self._closers:
                self._idle.set()
        self._is_woken = False
        await wakeup.wait(until - clock.now())

    def _is_behind(self) -> bool:
        """Whether another process has written something that bears on the session's jobs."""
        records = self.backlog.cache.records()
        calls = self.backlog.transcript.calls
        before = self._jobs_without_calls
        self._jobs_without_calls = {
            (j.id, j.state) for j in records if not calls.keys() >= set(j.calls)
        }
        has_news = bool(records and self._watch and self._watch.take_news())
        return has_news or bool(self._jobs_without_calls - before)

    async def take_lock(self) -> bool:
        self._idle.clear()
        await self.load()
        await self._lock.take(self.transport)
        if self._swept is not None:
            self._swept = [job for job in self.backlog.cache.records() if job.has_news]
        await self._catch_up()
        await self.stream.catch_up()
        return True

    async def release_lock(self) -> None:
        await self._lock.release(self.transport)

    async def _catch_up(self) -> None:
        """Refresh the snapshot and the jobs. If the session has been deleted, clean up after it."""
        if not await self._lock.catch_up():
            was_here = bool(self.backlog.session.events)
            self.backlog.session = self._lock.session = _empty_session(self.scope)
            is_replaced = was_here and await self._lock.catch_up()
            # If we have never seen the session, its jobs stay. It may belong to another deployment
            # that shares the store and has its own session service.
            if was_here and not is_replaced:
                logger.warning(
                    "Session %s was deleted, so its jobs are cancelled.", self.scope.session
                )
                await self.backlog.abandon()
            if self.inbox.has_message and not is_replaced:
                engine = await _engine.get()
                await engine.sessions.owed.erase(*self.scope)
            if was_here and not self._requests:
                self._end_conversation()
        await self.backlog.load()

    async def begin(self, action: Work) -> Cause | None:
        if isinstance(action, plan.Answer) and self._requests:
            request = self._purpose = self._requests.popleft()
            self.transport.begin(Turn(), caller=request.caller)
            return await reply_if_graph_is_running(
                await request.begin(self.transport), self.transport
            )
        if isinstance(action, plan.Answer):
            self._purpose = "message"
            return await reply_if_graph_is_running(await self.inbox.take(), self.transport)
        if not (self._purpose or isinstance(action, plan.Acknowledge)):
            turn = await self._outbox.begin_turn(self.scope) if self.harness.has_on_turn else Turn()
            self.transport.begin(turn, is_tagged=self.harness.has_on_turn)
            self._purpose = "update"
            if isinstance(action, plan.Reply):
                self.transport.turn.cause = action.update.event
        if isinstance(action, plan.Resume):
            last = self._resumed_at
            self._resumed_at = self.backlog.session.events[-1].id
            if last == self._resumed_at:
                self._resumed_at = None
                raise RuntimeError("The graph was resumed, and has neither gone on nor ended.")
            return self._graphs_next_step()
        return None

    def _graph(self) -> Graph | None:
        backlog = self.backlog
        return Graph.of(self.transport.runner.agent, backlog.transcript, backlog.cache.records())

    def _graphs_next_step(self) -> Cause | None:
        graph = self._graph()
        return graph.next_step() if graph else None

    async def _note_failed_graph(self) -> None:
        """Record in a graph's jobs that a node's error has ended the run.

        The events do not show that.
        """
        graph = self._graph()
        if graph and graph.has_error:
            engine = await _engine.get()
            for job_id in graph.jobs:
                await engine.apply(job_id, lambda job, _: transitions.fail_graph(job))

    async def end(self, failure: FailedTry | None) -> None:
        purpose = self._purpose
        self._purpose = None
        error = failure.raised if failure else None
        is_unfinished = bool(failure and failure.kind in ("outage", "fault"))
        if failure and failure.kind != "superseded":
            with suppress(StoreError, JobError):  # The graph is then resumed, and fails again.
                await self._note_failed_graph()
        try:
            if isinstance(purpose, Request):
                purpose.finish(error or self.transport.turn)
                self._used_at = clock.now() if self.conversation or self.harness.is_serving else 0
                error = None
                is_unfinished = False
            elif purpose == "message" and self.inbox.tries:
                is_unfinished = not await self.inbox.end(failure)
            elif purpose == "update":
                self._push(self.transport.turn, failure)
            elif error:  # The turn could not begin.
                self.inbox.has_message = False
                self._jobs_without_calls.clear()
                if self._requests:
                    self._requests.popleft().finish(error)
            if error:
                self._log(error)
            if self.harness.is_serving and not (failure and failure.kind == "superseded"):
                await self._record_end_of_turn(purpose == "update", is_unfinished)
        except Exception as raised:  # The store is down. The sweeper will find what is left.
            self._log(raised)
        finally:
            self.transport.begin(Turn())

    def _push(self, turn: Turn, failure: FailedTry | None) -> None:
        """Nobody awaits a pushed turn, so its failure is reported as its last event."""
        if not (self.pushed and turn.events) or (failure and failure.kind == "superseded"):
            return
        if failure and (error := failure.raised) and not turn.events[-1].error_code:
            author = turn.events[-1].author
            code = type(error).__name__
            cause = one_line(str(error))
            turn.events.append(Event(author=author, error_code=code, error_message=cause))
        self.pushed.add(turn)

    async def _record_end_of_turn(self, was_pushed: bool, is_unfinished: bool) -> None:
        """Record how the turn ended.

        A failure makes the sweepers back off. A pushed turn goes to `on_turn` once the model has
        replied, or once it is clear that it will not.
        """
        engine = await _engine.get()
        options = self.options()
        failure = self._loop.failure
        if is_unfinished:  # Every sweeper then leaves the session alone for a while.
            self._swept = None
            await engine.sessions.owed.rest(self.scope.key, has_failed=True)
        can_reply = options.budget.left(clock.now()) and not options.is_paused
        is_tried_again = (is_unfinished or not was_pushed) and (not failure or failure.may_pass)
        goes_on = is_tried_again and can_reply and self.backlog.unread()
        if self.harness.has_on_turn and (was_pushed or self._swept is not None) and not goes_on:
            await self._outbox.end_turn(self.scope)

    async def _report_to_sweeper(self) -> None:
        """Have the sweeper skip the jobs that had nothing to deliver, until they change."""
        failure = self._loop.failure
        if self._swept is None or self.inbox.has_message:
            return
        swept = self._swept
        self._swept = None
        engine = await _engine.get()
        cache = self.backlog.cache
        is_down = failure is not None and failure.kind in ("outage", "fault")
        is_down |= bool(self.backlog.unread()) and not self.transport.budget().left(clock.now())
        left = []
        if self.harness.has_on_turn and not is_down:
            early = {
                job.record.id
                for job in self.backlog.followed()
                if (job.record.final and not job.reason)
                or (job.findings and not self.options().is_paused)
            }
            graph = self._graph()
            if graph and graph.resumes_at < math.inf:
                early.update(graph.jobs)
            left = [job for job in swept if cache.record(job.id) and job.id not in early]
        await engine.sessions.owed.rest(self.scope.key, left, is_down)

    def _log(self, error: Exception) -> None:
        logger.error("A turn of session %s failed: %s", self.scope.session, one_line(str(error)))


def _empty_session(scope: Scope) -> Session:
    return Session(app_name=scope.app, user_id=scope.user, id=scope.session)
