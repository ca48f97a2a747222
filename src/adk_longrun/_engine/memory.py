"""An engine that lives on one event loop, for virtual time. It has no threads of its own."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .._core import clock, transitions
from .._core.function import JobFunction
from .._core.limits import Limits
from .._core.queries import Change
from .._core.record import Place, Record
from .._execution.channel import Channel, Executor, RunInput
from .._execution.local import LocalExecutor
from .._execution.threads import Threads
from .._store import setup
from .._store.database import Database
from .._store.transaction import Transaction
from .dispatcher import Dispatcher, new_process_id
from .engine import Engine
from .settings import Settings


def memory_engine() -> Engine:
    host = VirtualHost()
    engine = Engine(host, MemoryQueue())
    host.dispatcher = engine.dispatcher
    return engine


class VirtualHost:
    """The `Host` of virtual time. Everything runs on the test's event loop."""

    dispatcher: Dispatcher

    def __init__(self) -> None:
        self.database = Database(None)
        setup.create(self.database)
        self.process_id = new_process_id()
        self.threads = Threads()
        self.opened_with: Settings | None = None
        self.stand_in_url: str | None = "https://job.invalid"
        self.runs_jobs = self.is_taking_jobs = True
        self.max_jobs: int | None = None
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._lease_timer: asyncio.TimerHandle | None = None

    def soon(self, work: Callable[[], object]) -> None:
        work()

    def executor(self, function: JobFunction, run_input: RunInput, channel: Channel) -> Executor:
        return LocalExecutor(function, run_input, channel, self.threads)

    def on_change(self, change: Change) -> None:
        if change.topic == "queue":
            asyncio.get_running_loop().call_soon(self._take_jobs)
        elif change.topic == "job":
            timer = self._timers.pop(change.job_id, None)
            if timer:
                timer.cancel()
            if change.due_at is not None:
                self._timers[change.job_id] = asyncio.get_running_loop().call_later(
                    change.due_at - clock.now() + 1e-4,
                    self.dispatcher.apply_due_times,
                    change.job_id,
                )

    def _take_jobs(self) -> None:
        for queue in self.dispatcher.store.agenda()[0]:
            while self.dispatcher.take_from(queue):
                pass

    def keep_leases(self) -> None:
        if self._lease_timer:
            self._lease_timer.cancel()
        seconds = self.dispatcher.sessions.renew_due()
        if seconds < math.inf:
            self._lease_timer = asyncio.get_running_loop().call_later(seconds, self.keep_leases)

    def serve(self) -> None:
        pass

    def take_no_more(self) -> None:
        self.is_taking_jobs = False

    async def restart(self, orderly: bool, down_seconds: float) -> None:
        """Do to the jobs what the end of their process, and the start of another, would."""
        dispatcher = self.dispatcher
        self.take_no_more()
        try:
            for attempt in list(dispatcher.attempts.values()):
                if orderly:
                    attempt.stop("shutdown")
                else:
                    await dispatcher.apply(attempt.job_id, partial(_crash, attempt.ticket))
            while dispatcher.attempts:
                await asyncio.sleep(0.01)
            await asyncio.sleep(down_seconds)
        finally:
            self.is_taking_jobs = True
        self._take_jobs()

    def close(self, drain_seconds: float) -> None:
        self.database.close()


def _crash(ticket: str, record: Record, now: float) -> Record:
    return transitions.interrupt(record, now, orderly=False) if record.held_by(ticket) else record


class _Row(NamedTuple):
    queue: str
    tenant: str
    goes_first: bool
    is_slot: bool = False


class MemoryQueue:
    """A `Queue` with the same rules as DBOS's, and an order that is the same on every run."""

    def __init__(self) -> None:
        self._rows: dict[str, _Row] = {}

    def put(self, transaction: Transaction, place: Place, record: Record) -> None:
        self._set(transaction, place.id, _Row(place.queue, record.tenant, record.run.interrupted))

    def take(self, transaction: Transaction, name: str, limits: Limits, room: int) -> list[str]:
        rows = {id: row for id, row in self._rows.items() if row.queue == name}
        slots = Counter(row.tenant for row in rows.values() if row.is_slot)
        waiting = [id for id, row in rows.items() if not row.is_slot]
        waiting.sort(key=lambda id: (not rows[id].goes_first, id))
        if limits.per_tenant:
            waiting.sort(key=lambda id: slots[rows[id].tenant])
        taken: list[str] = []
        for id in waiting:
            tenant = rows[id].tenant
            if len(taken) < room and not limits.reached(slots.total(), slots[tenant]):
                self._set(transaction, id, rows[id]._replace(is_slot=True))
                slots[tenant] += 1
                taken.append(id)
        return taken

    def remove(self, transaction: Transaction, place: Place, *, is_slot: bool) -> None:
        self._set(transaction, place.id, None)

    def move(self, transaction: Transaction, slot: Place, name: str) -> None:
        self._set(transaction, slot.id, self._rows[slot.id]._replace(queue=name))

    def _set(self, transaction: Transaction, id: str, row: _Row | None) -> None:
        before = self._rows.get(id)
        self._store(id, row)
        transaction.afterwards.append(lambda kept: None if kept else self._store(id, before))

    def _store(self, id: str, row: _Row | None) -> None:
        if row:
            self._rows[id] = row
        else:
            self._rows.pop(id, None)
