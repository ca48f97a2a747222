"""A harness's one task for a session. It runs the delivery loop, and nothing else writes there."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import ExitStack, aclosing, contextmanager, suppress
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
from .graph_status import unless_under_way
from .inbox import Inbox
from .mailbox import CLOSED, PushedTurns, Request
from .outbox import Outbox
from .setup import Setup
from .stream import Stream

if TYPE_CHECKING:
    from .._engine.shared_sessions import SessionWatch

#: How long a session stays open after its last message or reader.
IDLE_SECONDS = 60
#: How long a turn that is under way may take to finish, once its session is being closed.
CLOSE_SECONDS = 5

logger = logging.getLogger("adk_longrun")


class SessionTask:
    def __init__(self, setup: Setup, outbox: Outbox, scope: Scope) -> None:
        self.setup = setup
        self.scope = scope
        self._outbox = outbox
        self.backlog = backlog = Backlog(_unread(scope))
        self._lock = SessionLock(setup.runner.session_service, backlog.session, self._is_awaited)
        self.via = NewRun(
            setup.runner, setup.run_config, setup.plugin, backlog, self._lock, self._on_event
        )
        self.inbox, self.stream = Inbox(setup, outbox, self.via), Stream(setup, self.via)
        self._loop = Loop(backlog, self._lock, self.via, self)
        #: The conversation that `Harness.open` has given out, and its turns, until it is closed.
        self.conversation: Any = None
        self.pushed: PushedTurns | None = None
        self.is_closed = self._is_loaded = False
        self._mailbox: deque[Request] = deque()
        #: What the current turn is for: a request, a message in the inbox, or an update.
        self._purpose: Request | Literal["message", "update"] | None = None
        self._task: asyncio.Task[None] | None = None
        self._is_woken = False
        self._resting = asyncio.Event()
        self._resting.set()
        self._listeners = self._closers = 0
        self._used_at = -math.inf
        #: The jobs for which the sweeper has woken the task, until it has dealt with them.
        self._swept: list[Record] | None = None
        #: The id of the session's last event when its graph was last resumed.
        self._resumed_at: str | None = None
        self._stack = ExitStack()
        self._watch: SessionWatch | None = None
        #: The jobs, with their states, whose calls the snapshot lacked when it was last read.
        self._strangers: set[tuple[str, str]] = set()

    async def load(self) -> None:
        """With a job tool anywhere in the tree, another replica may start a job at any time."""
        if not self._is_loaded:
            await self._lock.catch_up()
        if not self._is_loaded or (self.setup.is_serving and not self.backlog.cache.loaded):
            has_job_tools = self.setup.is_serving or trees.has_job_tools(self.setup.runner.agent)
            await self.backlog.load(has_job_tools=has_job_tools)
        self._is_loaded = True

    async def ask(self, request: Request) -> Turn:
        if self.is_closed:
            raise RuntimeError(CLOSED)
        self._mailbox.append(request)
        self.wake()
        try:
            return await request.turn
        except asyncio.CancelledError:
            if request in self._mailbox:
                self._mailbox.remove(request)
            elif request is self._purpose:
                self.via.withdraw()
            raise

    def wake(self, *, by_sweeper: bool = False) -> None:
        """Somebody is using the session, or the sweeper has found that it is owed something."""
        if by_sweeper:
            self.inbox.has_mail = True
            self._swept = []
        else:
            self._used_at = clock.now()
        if not self.is_closed:
            self._is_woken = True
            self._resting.clear()
            self._task = self._task or self.setup.spawn(self._run())
            self.backlog.cache.wake()

    @contextmanager
    def listening(self) -> Iterator[None]:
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
    def is_resting(self) -> bool:
        return self._resting.is_set()

    async def rest(self, seconds: float) -> None:
        """Wait, for this long at most, until the task has nothing to do."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._resting.wait()

    async def wind_down(self, *, for_good: bool = False) -> None:
        """Give the turn under way, and the requests that wait, a moment to finish."""
        self._closers += 1
        try:
            self.backlog.cache.wake()
            await self.rest(CLOSE_SECONDS)
        finally:
            self._closers -= not for_good

    async def close_conversation(self) -> None:
        """Pushing stops, unless the session is being served or read in another way."""
        self.conversation = None  # An `open` from now on gets a new one.
        await self.wind_down()
        self.backlog.cache.wake()
        if self.conversation:
            return
        self._end_conversation()
        self._used_at = -math.inf
        is_asked = self._mailbox or isinstance(self._purpose, Request)
        is_used = self.setup.is_serving or self.stream.readers or is_asked
        task = self._task
        if task and not is_used:
            task.cancel()
            await asyncio.wait([task])
            if self.conversation or self._mailbox:  # It has been opened again meanwhile.
                self.wake()

    def close(self) -> None:
        self.is_closed = True
        self._end_conversation()
        self.stream.close()
        for request in (self._purpose, *self._mailbox):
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
            self._resting.set()

    def _is_awaited(self) -> bool:
        return bool(self._mailbox or self._closers)

    async def _on_event(self, event: Event) -> None:
        await self.stream.add(event)  # The stream is made after the transport, which it uses.

    # As the loop's owner

    def options(self) -> LoopOptions:
        has_jobs = any(not record.final for record in self.backlog.cache.records())
        # Without `on_turn`, nothing else would push to an opened session that has been let go.
        is_kept = self.conversation and (has_jobs or not self.setup.has_on_turn)
        open_until = math.inf if self._listeners or is_kept else self._used_at + IDLE_SECONDS
        is_open = clock.now() < open_until
        is_wanted = (is_open or self.setup.has_on_turn) and not self._closers
        graph = self._graph()
        return LoopOptions(
            budget=self.via.budget(),
            has_message=bool(self._mailbox) or (self.inbox.has_mail and not self._closers),
            wants=("all" if is_open else "news") if is_wanted else "nothing",
            stays_until=open_until,
            is_patient=True,
            is_paused=self.backlog.transcript.awaits_client(),
            is_superseded=self.is_closed,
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
            if not (self._mailbox or self.inbox.has_mail) or self._closers:
                self._resting.set()
        self._is_woken = False
        await wakeup.wait(until - clock.now())

    def _is_behind(self) -> bool:
        """Whether another process has written something that bears on the session's jobs."""
        records = self.backlog.cache.records()
        calls = self.backlog.transcript.calls
        before = self._strangers
        self._strangers = {(j.id, j.state) for j in records if not calls.keys() >= set(j.calls)}
        has_news = bool(records and self._watch and self._watch.take_news())
        return has_news or bool(self._strangers - before)

    async def take_lock(self) -> bool:
        self._resting.clear()
        await self.load()
        await self._lock.take(self.via)
        if self._swept is not None:
            self._swept = [job for job in self.backlog.cache.records() if job.has_news]
        await self._catch_up()
        await self.stream.catch_up()
        return True

    async def release_lock(self) -> None:
        await self._lock.release(self.via)

    async def _catch_up(self) -> None:
        if not await self._lock.catch_up():
            was_here = bool(self.backlog.session.events)
            self.backlog.session = self._lock.session = _unread(self.scope)
            is_replaced = was_here and await self._lock.catch_up()
            # The jobs of a session that was never here stay, since another deployment with a
            # session service of its own may share the store.
            if was_here and not is_replaced:
                logger.warning("Session %s was deleted, so its jobs are cancelled.", self.scope[2])
                await self.backlog.abandon()
            if self.inbox.has_mail and not is_replaced:
                engine = await _engine.get()
                await engine.sessions.owed.erase(*self.scope)
            if was_here and not self._mailbox:
                self._end_conversation()
        await self.backlog.load()

    async def begin(self, action: Work) -> Cause | None:
        if isinstance(action, plan.Answer) and self._mailbox:
            request = self._purpose = self._mailbox.popleft()
            self.via.begin(Turn(), caller=request.caller)
            return await unless_under_way(await request.begin(self.via), self.via)
        if isinstance(action, plan.Answer):
            self._purpose = "message"
            return await unless_under_way(await self.inbox.take(), self.via)
        if not (self._purpose or isinstance(action, plan.Acknowledge)):
            turn = await self._outbox.begin_turn(self.scope) if self.setup.has_on_turn else Turn()
            self.via.begin(turn, is_tagged=self.setup.has_on_turn)
            self._purpose = "update"
            if isinstance(action, plan.Reply):
                self.via.turn.cause = action.update.event
        if isinstance(action, plan.Resume):
            last, self._resumed_at = self._resumed_at, self.backlog.session.events[-1].id
            if last == self._resumed_at:
                self._resumed_at = None
                raise RuntimeError("The graph was resumed, and has neither gone on nor ended.")
            return self._graphs_next_step()
        return None

    def _graph(self) -> Graph | None:
        backlog = self.backlog
        return Graph.of(self.via.runner.agent, backlog.transcript, backlog.cache.records())

    def _graphs_next_step(self) -> Cause | None:
        graph = self._graph()
        return graph.next_step() if graph else None

    async def _note_failed_graph(self) -> None:
        """The session does not show whether a node's error has ended the run, so its jobs do."""
        graph = self._graph()
        if graph and graph.has_error:
            engine = await _engine.get()
            for job_id in graph.jobs:
                await engine.apply(job_id, lambda job, _: transitions.fail_graph(job))

    async def end(self, failure: FailedTry | None) -> None:
        purpose, self._purpose, error = self._purpose, None, failure.raised if failure else None
        is_unfinished = bool(failure and failure.kind in ("outage", "fault"))
        if failure and failure.kind != "superseded":
            with suppress(StoreError, JobError):  # The graph is then resumed, and fails again.
                await self._note_failed_graph()
        try:
            if isinstance(purpose, Request):
                purpose.finish(error or self.via.turn)
                self._used_at = clock.now() if self.conversation or self.setup.is_serving else 0
                error = None
                is_unfinished = False
            elif purpose == "message" and self.inbox.tries:
                is_unfinished = not await self.inbox.end(failure)
            elif purpose == "update":
                self._push(self.via.turn, failure)
            elif error:  # The turn could not begin.
                self.inbox.has_mail = False
                self._strangers.clear()
                if self._mailbox:
                    self._mailbox.popleft().finish(error)
            if error:
                self._log(error)
            if self.setup.is_serving and not (failure and failure.kind == "superseded"):
                await self._tell_the_store(purpose == "update", is_unfinished)
        except Exception as raised:  # The store is down. The sweeper will find what is left.
            self._log(raised)
        finally:
            self.via.begin(Turn())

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

    async def _tell_the_store(self, was_pushed: bool, is_unfinished: bool) -> None:
        """`on_turn` gets a turn once the model has replied to it, or is not going to."""
        engine = await _engine.get()
        options = self.options()
        failure = self._loop.failure
        if is_unfinished:  # Every sweeper then leaves the session alone for a while.
            self._swept = None
            await engine.sessions.owed.rest(self.scope.key, has_failed=True)
        can_reply = options.budget.left(clock.now()) and not options.is_paused
        is_tried_again = (is_unfinished or not was_pushed) and (not failure or failure.may_pass)
        goes_on = is_tried_again and can_reply and self.backlog.unread()
        if self.setup.has_on_turn and (was_pushed or self._swept is not None) and not goes_on:
            await self._outbox.end_turn(self.scope)

    async def _report_to_sweeper(self) -> None:
        """Have it skip the jobs that are still there, until they change."""
        failure = self._loop.failure
        if self._swept is None or self.inbox.has_mail:
            return
        swept, self._swept = self._swept, None
        engine = await _engine.get()
        cache = self.backlog.cache
        is_down = failure is not None and failure.kind in ("outage", "fault")
        is_down |= bool(self.backlog.unread()) and not self.via.budget().left(clock.now())
        left = []
        if self.setup.has_on_turn and not is_down:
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


def _unread(scope: Scope) -> Session:
    return Session(app_name=scope.app, user_id=scope.user, id=scope.session)
