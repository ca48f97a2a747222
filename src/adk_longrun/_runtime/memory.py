"""An engine that lives on one event loop, for virtual time. It has no threads of its own.

A clock alone would not do: nothing can tell when DBOS's threads are idle and time may jump.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, TypeVar

import sqlalchemy as sa

from .._model import clock
from .._model.record import Record
from .._store.store import Store, Transaction
from .core import Engine
from .function import registry

T = TypeVar("T")


class MemoryEngine(Engine):
    def __init__(self) -> None:
        super().__init__(Store(sa.create_engine("sqlite://"), "in memory"))
        self.store.create()
        self._slots: dict[str, AbstractAsyncContextManager[Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    async def in_thread(self, body: Callable[[], T]) -> T:
        return await asyncio.to_thread(body)

    def serve(self) -> None:
        pass

    def enqueue(self, transaction: Transaction, record: Record, ticket: str) -> None:
        record.worker = self.process_id

    def dispatched(self, record: Record) -> None:
        loop = asyncio.get_running_loop()
        if record.deadline_at:
            loop.call_later(record.deadline_at - clock.now() + 1e-3, self.expire)
        if record.ticket:
            task = loop.create_task(self._run_in_turn(record, record.ticket))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _run_in_turn(self, record: Record, ticket: str) -> None:
        limit = registry[record.function].concurrency
        slots = asyncio.Semaphore(limit) if limit else nullcontext()
        async with self._slots.setdefault(record.function, slots):
            await self.run(record.id, ticket, record.function)

    def forget(self, job_ids: list[str]) -> None:
        pass

    def close(self, drain_seconds: float = 0) -> None:
        self.store.database.dispose()
