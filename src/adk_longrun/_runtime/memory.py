"""An engine that lives on one event loop, for virtual time. It has no threads of its own.

A clock alone would not do: nothing can tell when DBOS's threads are idle and time may jump.
"""

import asyncio
import math
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any

from .._model import clock, transitions
from .._model.function import JobFunction
from .._model.queries import Change, Filter
from .._model.record import Record
from .._store import setup
from .._store.database import Database
from .._store.store import Inputs, Store
from .._store.transaction import Transaction
from .body.channel import Brief, Channel, Executor
from .body.local import LocalExecutor
from .body.places import Places
from .dispatcher import new_process_id, new_ticket
from .engine import Engine


class MemoryEngine(Engine):
    places = Places()

    stand_in_url = "https://job.invalid"

    def __init__(self) -> None:
        database = Database(None)
        setup.create(database)
        super().__init__(Store(database), new_process_id())
        self._slots: dict[str, AbstractAsyncContextManager[Any]] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._lease_timer: asyncio.TimerHandle | None = None
        self._is_down = False

    def executor(self, function: JobFunction, brief: Brief, channel: Channel) -> Executor:
        return LocalExecutor(function, brief, channel, self.places)

    def room(self, ticket: str | None = None) -> float:
        return 0 if self._is_down else math.inf

    def serve(self) -> None:
        pass

    def prepare_for(self, function: JobFunction) -> bool:
        return True

    def keep_leases(self) -> None:
        if self._lease_timer:
            self._lease_timer.cancel()
        seconds = self.sessions.renew_due()
        if seconds < math.inf:
            self._lease_timer = asyncio.get_running_loop().call_later(seconds, self.keep_leases)

    def enqueue(
        self,
        transaction: Transaction,
        record: Record,
        function: JobFunction,
        inputs: Inputs | None = None,
    ) -> Record:
        ticket, limit = new_ticket(record.id), function.concurrency
        slots = self._slots.setdefault(
            function.key, asyncio.Semaphore(limit) if limit else nullcontext()
        )
        if record.final:  # A clean-up needs no slot.
            slots = nullcontext()
        self.in_background(self._run_in_turn(slots, record.id, ticket))
        return transitions.dispatch(record, ticket, self.process_id, clock.now())

    async def _run_in_turn(
        self, slots: AbstractAsyncContextManager[Any], job_id: str, ticket: str
    ) -> None:
        async with slots:
            await self.run(job_id, ticket)

    def notify(self, change: Change) -> None:
        if change.topic == "job":
            if timer := self._timers.pop(change.job_id, None):
                timer.cancel()
            if change.due_at is not None:
                self._timers[change.job_id] = asyncio.get_running_loop().call_later(
                    change.due_at - clock.now() + 1e-4, self.look_at, change.job_id
                )
        super().notify(change)

    async def restart(self, orderly: bool, down_seconds: float) -> None:
        """Do to the jobs what the end of their process, and the start of another, would."""
        self._is_down = True
        try:
            for attempt in list(self.attempts.values()):
                if orderly:
                    attempt.stop("shutdown")
                else:
                    self.apply.blocking(attempt.job_id, partial(_crash, attempt.ticket))
            while self.attempts:
                await asyncio.sleep(0.01)
            await asyncio.sleep(down_seconds)
        finally:
            self._is_down = False
        for job_id in self.store.ids(Filter()):
            self.look_at(job_id)

    def close(self, drain_seconds: float = 0) -> None:
        self.store.database.close()


def _crash(ticket: str, record: Record, now: float) -> Record:
    return transitions.interrupt(record, now, orderly=False) if record.ticket == ticket else record
