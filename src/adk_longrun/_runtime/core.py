"""What every engine does with jobs. A subclass supplies the queue and the threads."""

import asyncio
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from .._model import clock
from .._model.errors import JobError, StoreError, StoreUnavailable
from .._model.record import JOB_ID, Record, Scope
from .._store.store import OPEN, Store, Transaction, in_scope, jobs
from .board import Board, boards
from .function import JobFunction, registry
from .run import Run, as_json

MAX_OPEN_JOBS = 100
MAX_NUDGES = 100

T = TypeVar("T")


class Engine(ABC):
    """Methods that are not async block on the database: reach them through `call`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.process_id = secrets.token_hex(7)
        self.runs: dict[str, Run] = {}

    @abstractmethod
    async def offload(self, work: Callable[[], T]) -> T:
        """Do a short piece of database work without blocking the loop."""

    @abstractmethod
    async def in_thread(self, body: Callable[[], T]) -> T:
        """Run a sync body, for as long as it takes."""

    @abstractmethod
    def serve(self) -> None:
        """Get ready to start jobs. An engine that is only opened reads and signals them."""

    @abstractmethod
    def enqueue(self, transaction: Transaction, record: Record, ticket: str) -> None:
        """Arrange for `run` to be called with this ticket if the transaction commits."""

    @abstractmethod
    def dispatched(self, record: Record) -> None:
        """A new or requeued job has been committed."""

    @abstractmethod
    def forget(self, job_ids: list[str]) -> None:
        """Drop what the queue still holds of these jobs."""

    @abstractmethod
    def close(self, drain_seconds: float = 0) -> None:
        """Stop, after giving running jobs this long to end."""

    async def call(
        self,
        method: Callable[..., T],
        *args: Any,
        patience: float = 10,
        retry_on: type[StoreError] = StoreUnavailable,
    ) -> T:
        """Call a blocking method, and keep trying for `patience` seconds if the store is down."""
        loop = asyncio.get_running_loop()
        give_up, pause = loop.time() + patience, 0.05
        while True:
            try:
                return await self.offload(lambda: method(*args))
            except retry_on:
                if loop.time() >= give_up:
                    raise
            await asyncio.sleep(pause := min(pause * 2, 1))

    async def persist(self, method: Callable[..., T], *args: Any) -> T:
        """`call`, for what must not be lost however long the store is down."""
        return await self.call(method, *args, patience=math.inf, retry_on=StoreError)

    def start(self, new: Record) -> Record:
        """Store and queue a job, or join its call to the same job if that is still open."""
        with self.store.write() as transaction:
            connection = transaction.connection
            if stored := self.store.read(connection, new.id):
                return stored  # The commit of an earlier try got through.
            others = self.store.find(in_scope(new.scope), OPEN, connection=connection)
            twins = [job for job in others if (job.function, job.args) == (new.function, new.args)]
            if twins:
                record = twins[0]
                record.calls = list(dict.fromkeys(record.calls + new.calls))
            elif len(others) >= MAX_OPEN_JOBS:
                raise JobError(
                    f"This conversation already has {MAX_OPEN_JOBS} open jobs, which is the limit. "
                    "Wait for one to end, or cancel one."
                )
            else:
                record = Record(**{**vars(new), "history": []})
                record.enter(new.state, new.created_at)
                if record.state == "queued":
                    self.dispatch(transaction, record)
            transaction.save(record)
        self.publish(record)
        if not twins:
            self.dispatched(record)
        return record

    def dispatch(self, transaction: Transaction, record: Record) -> None:
        # The version comes first because DBOS breaks ties in a queue's order by id.
        record.ticket = f"{transaction.version:012d}-{record.id}"
        self.enqueue(transaction, record, record.ticket)

    async def run(self, job_id: str, ticket: str, function: str) -> None:
        run = self.runs[job_id] = Run(self, job_id, ticket, registry[function])
        try:
            await run.execute()
        except JobError:
            pass  # It was cancelled and pruned while it waited its turn.
        finally:
            run.over.set()
            if self.runs.get(job_id) is run:
                del self.runs[job_id]

    def get(self, job_id: str, scope: Scope | None = None) -> Record:
        record = self.store.get(job_id) if JOB_ID.fullmatch(job_id) else None
        if record is None or scope not in (None, record.scope):
            raise JobError(f"There is no job {job_id[:60]!r}.")
        return record

    def list_jobs(self, scope: Scope | None, newest: int | None) -> list[Record]:
        """Every open job and the newest finished ones, oldest first."""
        mine = in_scope(scope)
        found = self.store.find(mine, OPEN) + self.store.find(mine, ~OPEN, newest=newest)
        return sorted({job.id: job for job in found}.values(), key=lambda job: job.created_at)

    def update(self, job_id: str, move: Callable[[Record], bool]) -> Record:
        """Apply a move and return the record. A deadline that has passed is applied first."""
        with self.store.write() as transaction:
            record = self.store.read(transaction.connection, job_id)
            if record is None:
                raise JobError(f"There is no job {job_id!r}.")
            expired = record.expire(clock.now())
            if move(record) or expired:
                transaction.save(record)
        self.publish(record)
        return record

    def cancel(self, job_id: str) -> Record:
        return self.update(job_id, lambda record: record.end("cancelled", clock.now()))

    def resolve(self, job_id: str, answer: Any) -> Record:
        answer = as_json(answer, "answer")

        def move(record: Record) -> bool:
            if record.state != "pending":
                raise JobError(f"{job_id} is {record.state}, not waiting for a person's answer.")
            if not record.choices:
                return record.answer(answer, clock.now())
            for choice in record.choices:
                if choice.casefold() == str(answer).strip().casefold():
                    return record.answer(choice, clock.now())
            raise JobError(f"The answer must be one of: {', '.join(record.choices)}.")

        return self.update(job_id, move)

    def nudge(self, job_id: str, message: str) -> Record:
        def move(record: Record) -> bool:
            if record.final:
                return False
            if len(record.nudges) >= MAX_NUDGES:
                raise JobError(f"{job_id} has had {MAX_NUDGES} nudges, which is the limit.")
            record.nudges.append(message)
            record.history.append((clock.now(), "nudged"))
            return True

        return self.update(job_id, move)

    def assign(self, job_id: str, fields: dict[str, Any]) -> None:
        """Set fields that are no part of a job's state."""

        def move(record: Record) -> bool:
            vars(record).update(fields)
            return True

        self.update(job_id, move)

    def expire(self) -> None:
        for job_id in self.store.ids(jobs.c.expires_at <= clock.now()):
            self.update(job_id, lambda record: False)

    def prune(self, older_than_seconds: float, scope: Scope | None) -> int:
        ended = jobs.c.ended_at <= clock.now() - older_than_seconds
        old = self.store.ids(in_scope(scope), jobs.c.delivered, ended)
        for start in range(0, len(old), 200):
            batch = list(old[start : start + 200])
            self.forget(batch)
            self.store.execute(jobs.delete().where(jobs.c.id.in_(batch)))
        return len(old)

    def load(self, board: Board) -> None:
        for record in self.store.find(in_scope(board.scope), ~jobs.c.delivered):
            board.post(record)
        board.loaded = True

    def publish(self, record: Record) -> None:
        """Tell those in this process who care."""
        if board := boards.get(record.scope):
            board.post(record)
        if run := self.runs.get(record.id):
            run.observe(record)


def runnable() -> list[JobFunction]:
    return [function for function in list(registry.values()) if not function.for_person]
