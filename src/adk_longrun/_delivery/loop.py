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
from .plan import FailedTry, LoopOptions, Outcome, Retry, View, Work
from .session_lock import SessionLock, Superseded
from .transcript import Call

_FILE_RETRY_SECONDS = 60


@dataclass(frozen=True)
class UserMessage:
    """A message that is not in the session yet."""

    content: types.Content
    state_delta: dict[str, Any] | None = None
    #: This keeps a message that has waited from answering a question that was asked meanwhile.
    sent_at: float | None = None
    #: An event to store straight after it.
    then: Event | None = None


#: What a model's turn is on. An event is a status line or a message, and is stored already.
Cause = UserMessage | Event | Retry


class Transport(Protocol):
    """A way into a session: through the run that is open, or with a new run."""

    def context(self, call: Call | None = None) -> InvocationContext:
        """What the app's callbacks need, for an update of this call."""

    async def append(self, events: list[Event], ctx: InvocationContext) -> None: ...

    async def run_model(self, cause: Cause) -> None: ...


class LoopOwner(Protocol):
    """Whoever runs the loop: a `JobAgent`'s run, or a harness's task for the session."""

    def options(self) -> LoopOptions: ...

    async def idle(self, wakeup: Wakeup, until: float) -> None:
        """Return at a wake-up, at that time, or sooner."""

    async def take_lock(self) -> bool:
        """Take the session's lock, and bring the snapshot up to date. False is to choose again."""

    async def release_lock(self) -> None: ...

    async def begin(self, action: Work) -> Cause | None:
        """A try begins. For an `Answer`, take the oldest message, and give what to reply to."""

    async def end(self, failure: FailedTry | None) -> None:
        """A turn has ended, after all its tries. To end the loop, raise."""


class Loop:
    def __init__(
        self, backlog: Backlog, lock: SessionLock, via: Transport, owner: LoopOwner
    ) -> None:
        #: The last turn's, until the model next replies.
        self.failure: FailedTry | None = None
        self._backlog = backlog
        self._lock = lock
        self._via = via
        self._owner = owner
        self._has_lock = False
        #: The id of the last cut `wait` whose turn has gone on, which it does only once.
        self._went_on_from: str | None = None
        self._gathered = 0
        self._gathered_at = -math.inf
        #: During an update's turn: who had the user's next message, and where the turn begins.
        self._listener: tuple[str, int] | None = None

    async def run(self) -> None:
        with self._backlog.cache.wakeup() as wakeup:
            try:
                while not isinstance(action := self._choose(), plan.Stop):
                    outcome = await self._try(action, wakeup)
                    if outcome:
                        self.failure = plan.after(self.failure, action, outcome, clock.now())
                        if not self._is_mid_turn:
                            await self._restore_listener()
                            await self._owner.end(None if isinstance(outcome, str) else outcome)
                            await self._release()
            finally:
                try:
                    await self._restore_listener()  # A client may leave as soon as it has a reply.
                finally:
                    await self._release()

    def _note_listener(self, action: Work) -> None:
        if self._listener is None and isinstance(action, plan.Deliver | plan.Reply):
            transcript = self._backlog.transcript
            name = routing.of(transcript, self._via.context())
            if name:
                self._listener = (name, len(transcript.events))

    async def _restore_listener(self) -> None:
        """An empty event does it. No client is sent that, since it would count as a final one."""
        noted, self._listener = self._listener, None
        if noted is None:
            return
        name, turn_begins = noted
        session = self._backlog.session
        turn = self._backlog.transcript.events[turn_begins:]
        has_moved = routing.of(self._backlog.transcript, self._via.context()) != name
        if has_moved and not routing.wants_the_next_message(turn):
            with suppress(Superseded, StaleSessionError):  # A message has come already.
                await self._lock.check()
                event = Event(author=name, invocation_id=turn[-1].invocation_id)
                services.stamp(event, session)
                await self._lock.service.append_event(session, event)

    @property
    def _is_mid_turn(self) -> bool:
        return bool(self.failure and self.failure.is_open)

    def _choose(self) -> plan.Action:
        backlog = self._backlog
        now = clock.now()
        jobs = tuple(backlog.followed())
        count = sum(bool(job.reason) for job in jobs)
        if count > self._gathered:
            self._gathered_at = now
        self._gathered = count
        files_at = backlog.files_failed_at + _FILE_RETRY_SECONDS
        cut = backlog.transcript.cut_wait()
        view = View(
            options=self._owner.options(),
            jobs=jobs,
            unread=next(reversed(backlog.unread()), None),
            failure=self.failure,
            spoke_at=backlog.transcript.spoke_at,
            gathered_at=self._gathered_at,
            files_at=files_at if backlog.late_files() else math.inf,
            has_receipts=backlog.has_receipts(),
            is_wanted=self._lock.is_wanted,
            gave_way=(cut.author, cut.timestamp) if cut and cut.id != self._went_on_from else None,
        )
        return plan.next_action(view, now)

    async def _try(self, action: Work | plan.Sleep, wakeup: Wakeup) -> Outcome | None:
        """None means that it is time to choose again."""
        began_at = clock.now()
        try:
            if isinstance(action, plan.Sleep):
                if not self._is_mid_turn:
                    await self._release()
                await self._owner.idle(wakeup, action.until)
            elif not self._has_lock:
                self._has_lock = True  # A turn that fails here ends like any other.
                self._has_lock = await self._owner.take_lock()
            else:
                if isinstance(action, Retry):
                    cut = self._backlog.transcript.cut_wait()
                    self._went_on_from = cut.id if cut else None
                self._note_listener(action)
                return await take_turn(action, self._backlog, self._via, self._owner)
        except Exception as error:
            # A lost lease also shows as a stale write, or as `Superseded` wrapped by ADK.
            if isinstance(error, Superseded) or await self._lock.is_lost():
                return FailedTry("superseded")
            return failure_of(error, self._backlog.session, began_at)
        return None

    async def _release(self) -> None:
        self._has_lock = False
        await self._owner.release_lock()


async def take_turn(action: Work, backlog: Backlog, via: Transport, owner: LoopOwner) -> Outcome:
    """Try once: store what the action calls for, and run the model on it."""
    cause = await owner.begin(action)
    match action:
        case plan.Answer(has_calls=False) if isinstance(cause, Event):
            cause = None
        case plan.Deliver(jobs, has_calls):
            ctx = via.context(jobs[0].calls[-1])
            await via.append(events := await updates.events(backlog, ctx, jobs), ctx)
            is_owed = any(updates.needs_a_turn(job.record, ctx) for job in jobs)
            cause = events[-1] if has_calls and is_owed else None
        case plan.Reply(update):
            last = backlog.transcript.last_line()
            cause = status_lines.event_in(last) if last else None
            if not cause or cause.author != update.event.author:
                await via.append([cause := updates.reminder(update)], via.context(update.call))
        case plan.Retry():
            cause = action
        case plan.GiveUp(failure):
            await via.append(updates.apology(backlog, failure), via.context())
            return failure
        case plan.SaveFiles():
            await via.append(await updates.late_file_events(backlog, ctx := via.context()), ctx)
    known = {event.id for event in backlog.session.events[-1:]}
    if cause:
        await via.run_model(cause)
    await backlog.acknowledge()
    return _judge(backlog, cause, known) if cause else "no turn"


def _judge(backlog: Backlog, cause: Cause, known: set[str]) -> Outcome:
    """Whether a turn about a job has left the user without a reply. `known` came before it."""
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
