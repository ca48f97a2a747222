"""Applies deadlines and wake-ups, takes jobs from queues, and recovers those of dead processes.

Every process has a supervisor. Each of its actions is safe to repeat, to race with another process,
and to be cut off halfway.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from .._core import clock, transitions
from .._core.clock import timing
from .._core.errors import JobNotFound
from .._core.queries import Change, Filter
from .._core.record import Record
from .._execution import threads
from .._store.liveness import Locks, Peer, Processes
from .._store.queue import QueueBusy
from .dispatcher import Dispatcher
from .routine import Routine

#: The change feed brings changes at once. The tables are also read this often, in case it fails.
_AGENDA_SECONDS = 1
#: Jobs that are queued within this time of each other are taken together.
_TAKE_SECONDS = 0.015


class Supervisor:
    def __init__(self, dispatcher: Dispatcher, processes: Processes, locks: Locks) -> None:
        self._dispatcher = dispatcher
        self._processes = processes
        self._locks = locks
        self._lock = threading.Lock()
        self._routine: Routine | None = None
        # When each check is next due, by `time.monotonic`.
        self._agenda_at = self._peers_at = 0.0
        self._peers_seen_at = self._taken_at = -math.inf
        #: For each peer: since when its lock has been free, and since when it has had this beat.
        self._free_since: dict[str, float] = {}
        self._beats: dict[str, tuple[float, float]] = {}

    def start(self) -> Routine:
        self.run_all_checks()
        self._routine = Routine("supervisor", self._step)
        return self._routine

    def run_all_checks(self) -> None:
        """Check the jobs and the other processes now."""
        self._agenda_at = self._peers_at = 0
        self._step()

    def check_jobs_by(self, at: float = 0) -> None:
        """Check the due times and the queues no later than this."""
        if at < self._agenda_at:
            self._agenda_at = at
            if self._routine:
                self._routine.wake()

    def on_change(self, change: Change) -> None:
        if change.topic == "queue":
            if not change.queue or self._dispatcher.can_take_from(change.queue):
                self.check_jobs_by(self._taken_at + _TAKE_SECONDS)
        elif change.due_at is not None:
            self.check_jobs_by(time.monotonic() + change.due_at - clock.now())

    def _step(self) -> float:
        with self._lock:
            threads.warn_if_blocked()
            if time.monotonic() >= self._peers_at:
                try:
                    self._check_peers()
                finally:  # A check that keeps failing must not hold up the other one.
                    self._peers_at = time.monotonic() + self._locks.check_seconds
            if time.monotonic() >= self._agenda_at:
                self._agenda_at = time.monotonic() + _AGENDA_SECONDS
                self._check_jobs()
        return min(self._agenda_at, self._peers_at) - time.monotonic()

    # Jobs

    def _check_jobs(self) -> None:
        dispatcher = self._dispatcher
        queues, due_at = dispatcher.store.agenda()
        if due_at is not None and due_at <= clock.now():
            for job_id in dispatcher.store.due(clock.now()):
                dispatcher.apply_due_times(job_id)
            self.check_jobs_by()
        elif due_at is not None:
            self.check_jobs_by(time.monotonic() + due_at - clock.now())
        for queue in queues:
            self._taken_at = time.monotonic()
            try:
                if dispatcher.take_from(queue):
                    self.check_jobs_by()
            except QueueBusy:
                self.check_jobs_by(time.monotonic() + _TAKE_SECONDS)

    # Processes

    def _check_peers(self) -> None:
        peers = self._processes.others()
        now = time.monotonic()
        if now - self._peers_seen_at > 3 * timing.heartbeat_seconds:
            # This process was paused or the store was down, so the timings mean nothing.
            self._beats = {}
            self._free_since = {}
        self._peers_seen_at = now
        self._free_since = {
            peer.id: self._free_since.get(peer.id, now) for peer in peers if peer.lock_is_free
        }
        self._beats = {peer.id: self._first_seen(peer, now) for peer in peers}
        for peer in peers:
            free_for = now - self._free_since.get(peer.id, math.inf)
            # A process with no beat was found dead by an upgrade of the store.
            is_expected = peer.leaving or not peer.beat_at
            if free_for >= (0 if is_expected else self._locks.grace_seconds):
                self._recover_dead_process(peer)
            elif now - self._beats[peer.id][1] >= timing.frozen_seconds:
                self._requeue_from_frozen_process(peer)
                again_at = now + timing.heartbeat_seconds
                self._beats[peer.id] = (peer.beat_at, again_at - timing.frozen_seconds)

    def _first_seen(self, peer: Peer, now: float) -> tuple[float, float]:
        """The peer's last heartbeat and when we first saw it.

        Its own clock may differ from ours.
        """
        known = self._beats.get(peer.id)
        return known if known and known[0] == peer.beat_at else (peer.beat_at, now)

    def _recover_dead_process(self, dead: Peer) -> None:
        self._interrupt(dead, lambda record: True)
        self._processes.remove(dead.id)

    def _requeue_from_frozen_process(self, frozen: Peer) -> None:
        """Take its restartable jobs.

        It keeps the others, since it may come back and finish them.
        """
        self._interrupt(frozen, lambda record: record.final or record.options.restartable)

    def _interrupt(self, peer: Peer, which: Callable[[Record], bool]) -> None:
        def transition(record: Record, now: float) -> Record:
            if record.holder == peer.id and which(record):
                return transitions.interrupt(record, now, orderly=peer.leaving)
            return record

        for record in self._dispatcher.store.find.blocking(Filter(holder=peer.id)):
            with suppress(JobNotFound):
                self._dispatcher.apply.blocking(record.id, transition)
