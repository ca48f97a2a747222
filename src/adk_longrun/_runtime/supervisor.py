"""Looks after what no attempt does: deadlines, wake-ups, ready jobs, and other processes' deaths.

Every process has one, and each of its acts is safe to repeat, to race, or to die halfway through.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from .._model import clock, transitions
from .._model.errors import JobNotFound
from .._model.queries import Change, Filter
from .._model.record import Record
from .._model.timing import timing
from .._store.locks import Locks
from .._store.processes import Peer, Processes
from .attempt import Phase
from .body import places
from .engine import Engine
from .queues import Queues, job_of
from .registry import registry
from .routine import Routine

#: The change feed is what is fast. This is how often the tables are read in case it failed.
_AGENDA_SECONDS = 1
_SWEEP_SECONDS = 3
#: Jobs that come closer together than this share a look at their queue, which is costly.
_WAKE_SECONDS = 0.025
_BATCH = 100


class Supervisor:
    def __init__(self, engine: Engine, queues: Queues, processes: Processes, locks: Locks) -> None:
        self._engine, self._queues, self._processes, self._locks = engine, queues, processes, locks
        self._lock = threading.Lock()
        self._routine: Routine | None = None
        # When each chore is next due, by `time.monotonic`.
        self._agenda_at = self._peers_at = self._sweep_at = 0.0
        self._peers_seen_at = self._woken_at = self._taken_at = -math.inf
        #: The functions with a job that may be waiting for another process's older one to begin.
        self._holding: list[str] = []
        #: The functions whose queues are owed a look. One may hold only cancelled jobs' tickets.
        self._unwoken: set[str] = set()
        #: For each peer: since when its lock has been free, and since when it has had this beat.
        self._free_since: dict[str, float] = {}
        self._beats: dict[str, tuple[float, float]] = {}

    def start(self) -> Routine:
        self.look_around()
        self._routine = Routine("supervisor", self._step)
        return self._routine

    def look_around(self) -> None:
        """Do every chore now."""
        self._agenda_at = self._peers_at = 0
        self._step()

    def hurry(self, at: float = 0) -> None:
        """Read the agenda no later than this."""
        if at < self._agenda_at:
            self._agenda_at = at
            if self._routine:
                self._routine.wake()

    def hear(self, change: Change) -> None:
        if change.stage and self._engine.room() > 0 and self._has(change.function):
            function = registry.named(change.function) if change.stage == "ready" else None
            if change.stage == "enqueued":
                self.look_in_queue(change.function)
            elif function and not function.concurrency and self._engine.room() == math.inf:
                self._engine.take(change.job_id, function)  # No older job can be waiting for room.
            else:
                self.hurry(self._taken_at + _WAKE_SECONDS)
        elif self._holding and change.topic == "job":
            self.hurry(time.monotonic() + _WAKE_SECONDS)
        if change.due_at is not None:
            self.hurry(time.monotonic() + change.due_at - clock.now())

    def _has(self, stored_name: str) -> bool:
        return bool(registry.named(stored_name)) or self._queues.serves(stored_name)

    def look_in_queue(self, stored_name: str) -> None:
        """A job of this function may be able to start."""
        if (now := time.monotonic()) < self._woken_at + _WAKE_SECONDS:
            self._unwoken.add(stored_name)
            self.hurry(self._woken_at + _WAKE_SECONDS)
        else:
            self._woken_at = now
            self._queues.wake(stored_name)

    def _step(self) -> float:
        with self._lock:
            places.warn_if_blocked()
            if time.monotonic() >= self._peers_at:
                try:
                    self._check_peers()
                finally:  # If it fails again and again, the other chores still get their turns.
                    self._peers_at = time.monotonic() + self._locks.check_seconds
            if time.monotonic() >= self._agenda_at:
                self._agenda_at = time.monotonic() + _AGENDA_SECONDS
                self._follow_agenda()
            if time.monotonic() >= self._sweep_at:
                self._sweep_at = time.monotonic() + _SWEEP_SECONDS
                self._queues.delete_finished()
                self._end_damaged_waiters()
        return min(self._agenda_at, self._peers_at) - time.monotonic()

    # Jobs

    def _follow_agenda(self) -> None:
        engine = self._engine
        stages, due_at = engine.store.agenda()
        ready, held, enqueued = stages["ready"], stages["held"], stages["enqueued"]
        if due_at is not None and due_at <= clock.now():
            for job_id in engine.store.due(clock.now()):
                engine.look_at(job_id)
            self.hurry()
        elif due_at is not None:
            self.hurry(time.monotonic() + due_at - clock.now())
        room = engine.room()
        while self._unwoken:
            enqueued.add(self._unwoken.pop())
        for name in enqueued if room > 0 else ():
            self._woken_at = time.monotonic()
            self._queues.wake(name)
        for name in filter(self._has, ready if room > 0 else ()):
            room -= self._take_on(name, int(min(room, _BATCH)))
        self._holding = list(filter(self._has, held))
        for name in self._holding if engine.room() > 0 else ():
            self._release_held(name)

    def _release_held(self, stored_name: str) -> None:
        """Put our held jobs in their queue, up to the first that must still wait."""
        for record in filter(
            self._engine.is_addressee, self._engine.store.waiting(stored_name, "held")
        ):
            with suppress(JobNotFound):
                if self._engine.apply.blocking(record.id, lambda record, _: record).held:
                    return

    def _end_damaged_waiters(self) -> None:
        """A damaged job never begins, and would hold up the younger jobs of its function."""
        for name in self._holding:
            for stage in ("held", "enqueued"):
                for record in self._engine.store.waiting(name, stage):
                    if record.damaged:
                        self._engine.look_at(record.id)

    def _take_on(self, stored_name: str, limit: int) -> int:
        """Begin ready jobs. DBOS's own recovery would address them to a dead process."""
        taken = 0
        for record in self._engine.store.waiting(stored_name, "ready"):
            if taken == limit:
                if limit == _BATCH:
                    self.hurry()
                break
            is_taken = any(a.phase is Phase.CLAIMING for a in self._engine.attempts_of(record.id))
            if not is_taken and (function := self._engine.function_for(record)):
                self._engine.prepare_for(function)
                self._engine.take(record.id, function)
                taken, self._taken_at = taken + 1, time.monotonic()
        return taken

    # Processes

    def _check_peers(self) -> None:
        peers, now = self._processes.others(), time.monotonic()
        if now - self._peers_seen_at > 3 * timing.heartbeat_seconds:
            # We, or the store, were away ourselves.
            self._beats, self._free_since = {}, {}
        self._peers_seen_at = now
        self._free_since = {
            peer.id: self._free_since.get(peer.id, now) for peer in peers if peer.lock_is_free
        }
        self._beats = {peer.id: self._first_seen(peer, now) for peer in peers}
        for peer in peers:
            free_for = now - self._free_since.get(peer.id, math.inf)
            # A process of format 1 has no beat, and was found dead by the migration.
            is_expected = peer.leaving or not peer.beat_at
            if free_for >= (0 if is_expected else self._locks.grace_seconds):
                self._bury(peer)
            elif now - self._beats[peer.id][1] >= timing.frozen_seconds:
                self._relieve(peer)
                again_at = now + timing.heartbeat_seconds
                self._beats[peer.id] = (peer.beat_at, again_at - timing.frozen_seconds)

    def _first_seen(self, peer: Peer, now: float) -> tuple[float, float]:
        """Silence is timed by our own clock, since the peer's may differ."""
        known = self._beats.get(peer.id)
        return known if known and known[0] == peer.beat_at else (peer.beat_at, now)

    def _bury(self, dead: Peer) -> None:
        self._interrupt(dead, self._queues.tickets_of(dead.id, open_only=True), lambda record: True)
        self._queues.delete(self._queues.tickets_of(dead.id))
        self._processes.remove(dead.id)

    def _relieve(self, frozen: Peer) -> None:
        """It may thaw, so it keeps the jobs that nobody else could finish."""

        def can_move(record: Record) -> bool:
            return record.final or (not record.tied and (record.restartable or not record.claimed))

        tickets = self._queues.tickets_of(frozen.id, open_only=True)
        self._interrupt(frozen, tickets, can_move)
        kept = {
            job.ticket for job in self._engine.store.get_many.blocking(list(map(job_of, tickets)))
        }
        self._queues.cancel([ticket for ticket in tickets if ticket not in kept])

    def _interrupt(self, peer: Peer, tickets: list[str], which: Callable[[Record], bool]) -> None:
        taken = set(tickets)

        def transition(record: Record, now: float) -> Record:
            if (record.holder == peer.id or record.ticket in taken) and which(record):
                return transitions.interrupt(record, now, orderly=peer.leaving)
            return record

        held = self._engine.store.ids(Filter(holder=peer.id))
        for job_id in dict.fromkeys([*map(job_of, sorted(tickets)), *held]):
            self._apply(job_id, transition)

    def _apply(self, job_id: str, transition: Callable[[Record, float], Record]) -> None:
        with suppress(JobNotFound):
            self._engine.apply.blocking(job_id, transition)
