"""The delivery loop: choose an action, take the session's lock, choose again, and act."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from google.adk.agents import InvocationContext
from google.adk.errors import StaleSessionError
from google.adk.events import Event
from google.genai import types

from .. import _adk
from .._core import clock
from .._engine.job_cache import Wakeup
from . import plan, routing, services, status_lines, updates
from .backlog import Backlog
from .faults import failure_of
from .plan import FailedTry, LoopOptions, Retry, TurnOutcome, View, Work
from .session_lock import SessionLock, Superseded
from .transcript import Call

_FILE_RETRY_SECONDS = 60


@dataclass(frozen=True)
class UserMessage:
    """A message that is not in the session yet."""

    content: types.Content
    state_delta: dict[str, Any] | None = None
    #: When the user sent it. A message that has waited in a queue must not answer a question that
    #: was asked meanwhile.
    sent_at: float | None = None
    #: An event to store straight after it.
    then: Event | None = None


#: What a model turn replies to. An `Event` is a status line or a message that is stored already.
Cause = UserMessage | Event | Retry


class Transport(Protocol):
    """How the loop writes to a session: through an open run, a live session or a new run."""

    def context(self, call: Call | None = None) -> InvocationContext:
        """The context in which the app's callbacks screen an update of this call."""

    async def append(self, events: list[Event], ctx: InvocationContext) -> None:
        """Store the events in the session."""

    async def run_model(self, cause: Cause) -> None:
        """Give the model a turn, and return when it is over."""


class LoopOwner(Protocol):
    """Whoever runs the loop: a `JobAgent`'s run, or a harness's task for the session."""

    def options(self) -> LoopOptions:
        """What the owner wants of the loop now."""

    async def idle(self, wakeup: Wakeup, until: float) -> None:
        """Return at a wake-up, at that time, or sooner."""

    async def take_lock(self) -> bool:
        """Take the session's lock and refresh the snapshot. False means that the lock is busy."""

    async def release_lock(self) -> None:
        """Release the lock, if it is held."""

    async def begin(self, action: Work) -> Cause | None:
        """Called before each try. For an `Answer`, dequeue the oldest message and return it."""

    async def end(self, failure: FailedTry | None) -> None:
        """Called when a turn has ended, after all its tries. Raising here ends the loop."""


class Loop:
    """Carries out the actions that `plan.next_action` chooses, until it chooses `Stop`."""

    def __init__(
        self, backlog: Backlog, lock: SessionLock, transport: Transport, owner: LoopOwner
    ) -> None:
        #: Why the last turn failed. It is cleared when the model next replies.
        self.failure: FailedTry | None = None
        self._backlog = backlog
        self._lock = lock
        self._transport = transport
        self._owner = owner
        self._has_lock = False
        #: The event of the last interrupted `wait` whose turn was resumed. Each is resumed only
        #: once.
        self._resumed_wait: str | None = None
        #: How many jobs have an update due, and when that number last grew.
        self._due_count = 0
        self._gathered_at = -math.inf
        #: During an update's turn: the agent that the user was talking to, and the position of the
        #: turn's first event.
        self._active_agent: tuple[str, int] | None = None

    async def run(self) -> None:
        with self._backlog.cache.wakeup() as wakeup:
            try:
                while not isinstance(action := self._choose(), plan.Stop):
                    outcome = await self._try(action, wakeup)
                    if outcome:
                        self.failure = plan.next_failure(self.failure, action, outcome, clock.now())
                        if not self._is_mid_turn:
                            await self._restore_active_agent()
                            await self._owner.end(None if isinstance(outcome, str) else outcome)
                            await self._release()
            finally:
                try:
                    # A client may leave as soon as it has a reply.
                    await self._restore_active_agent()
                finally:
                    await self._release()

    def _note_active_agent(self, action: Work) -> None:
        if self._active_agent is None and isinstance(action, plan.Deliver | plan.Reply):
            transcript = self._backlog.transcript
            name = routing.active_agent(transcript, self._transport.context())
            if name:
                self._active_agent = (name, len(transcript.events))

    async def _restore_active_agent(self) -> None:
        """After an update's turn, give the user's next message back to the agent that had it.

        ADK picks the author of the last event, so this stores an empty event by that agent. It is
        not sent to the client, which would take it for a final response.
        """
        if self._active_agent is None:
            return
        name, turn_begins = self._active_agent
        self._active_agent = None
        session = self._backlog.session
        turn = self._backlog.transcript.events[turn_begins:]
        has_moved = (
            routing.active_agent(self._backlog.transcript, self._transport.context()) != name
        )
        if has_moved and not routing.wants_the_next_message(turn):
            with suppress(Superseded, StaleSessionError):  # A message has come already.
                await self._lock.check()
                event = Event(author=name, invocation_id=turn[-1].invocation_id)
                services.set_timestamp(event, session)
                await self._lock.service.append_event(session, event)

    @property
    def _is_mid_turn(self) -> bool:
        return bool(self.failure and self.failure.is_open)

    def _choose(self) -> plan.Action:
        backlog = self._backlog
        now = clock.now()
        jobs = tuple(backlog.followed())
        count = sum(bool(job.reason) for job in jobs)
        if count > self._due_count:
            self._gathered_at = now
        self._due_count = count
        files_at = backlog.files_failed_at + _FILE_RETRY_SECONDS
        cut = backlog.transcript.interrupted_wait()
        view = View(
            options=self._owner.options(),
            jobs=jobs,
            unread=next(reversed(backlog.unread()), None),
            failure=self.failure,
            spoke_at=backlog.transcript.spoke_at,
            gathered_at=self._gathered_at,
            files_at=files_at if backlog.late_files() else math.inf,
            needs_acknowledging=backlog.needs_acknowledging(),
            is_wanted=self._lock.is_wanted,
            interrupted_wait=(cut.author, cut.timestamp)
            if cut and cut.id != self._resumed_wait
            else None,
        )
        return plan.next_action(view, now)

    async def _try(self, action: Work | plan.Sleep, wakeup: Wakeup) -> TurnOutcome | None:
        """Sleep, take the lock or try the action. None means that no turn was tried."""
        began_at = clock.now()
        try:
            if isinstance(action, plan.Sleep):
                if not self._is_mid_turn:
                    await self._release()
                await self._owner.idle(wakeup, action.until)
            elif not self._has_lock:
                # If `take_lock` raises, the lock is released as after any failed turn.
                self._has_lock = True
                self._has_lock = await self._owner.take_lock()
            else:
                if isinstance(action, Retry):
                    cut = self._backlog.transcript.interrupted_wait()
                    self._resumed_wait = cut.id if cut else None
                self._note_active_agent(action)
                return await take_turn(action, self._backlog, self._transport, self._owner)
        except Exception as error:
            # A lost lease also shows as a stale write, or as `Superseded` wrapped by ADK.
            if isinstance(error, Superseded) or await self._lock.is_lost():
                return FailedTry("superseded")
            return failure_of(error, self._backlog.session, began_at)
        return None

    async def _release(self) -> None:
        self._has_lock = False
        await self._owner.release_lock()


async def take_turn(
    action: Work, backlog: Backlog, transport: Transport, owner: LoopOwner
) -> TurnOutcome:
    """Try once: store what the action calls for, and run the model on it."""
    cause = await owner.begin(action)
    match action:
        case plan.Answer(has_budget=False) if isinstance(cause, Event):
            cause = None
        case plan.Deliver(jobs, has_budget):
            ctx = transport.context(jobs[0].calls[-1])
            events = await updates.events(backlog, ctx, jobs)
            await transport.append(events, ctx)
            is_owed = any(updates.needs_a_turn(job.record, ctx) for job in jobs)
            cause = events[-1] if has_budget and is_owed else None
        case plan.Reply(update):
            last = backlog.transcript.last_line()
            cause = status_lines.event_in(last) if last else None
            if not cause or cause.author != update.event.author:
                cause = updates.reminder(update)
                await transport.append([cause], transport.context(update.call))
        case plan.Retry():
            cause = action
        case plan.GiveUp(failure):
            await transport.append(updates.failure_notice(backlog, failure), transport.context())
            return failure
        case plan.SaveFiles():
            ctx = transport.context()
            await transport.append(await updates.late_file_events(backlog, ctx), ctx)
    known = {event.id for event in backlog.session.events[-1:]}
    if cause:
        await transport.run_model(cause)
    await backlog.acknowledge()
    return _outcome_of_turn(backlog, cause, known) if cause else "no turn"


def _outcome_of_turn(backlog: Backlog, cause: Cause, known: set[str]) -> TurnOutcome:
    """Whether the model has replied, or a turn about a job has ended blocked or empty.

    `known` holds the id of the last event before the turn.
    """
    transcript = backlog.transcript
    if not transcript.about_a_job() or transcript.awaits_client():
        return "replied"
    agent = cause.agent if isinstance(cause, Retry) else getattr(cause, "author", "user")
    last = Event(author=agent)
    for event in reversed(transcript.events):
        if event.id in known:
            break
        if agent in ("user", event.author) and (event.content or event.error_code):
            last = event
            break
    if last.error_code not in (None, _adk.NO_CONTENT, _adk.ABORTED):
        error = RuntimeError(last.error_message or last.error_code)
        return FailedTry("blocked", last.author, last.error_code, error)
    if any(update.event.author == last.author for update in backlog.unread()):
        return FailedTry("empty", last.author, _adk.NO_CONTENT)
    return "replied"
