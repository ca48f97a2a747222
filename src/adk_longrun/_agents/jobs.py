"""`Jobs`: read and steer jobs from Python."""

import asyncio
import builtins
from typing import Any

from google.adk.agents.readonly_context import ReadonlyContext

from .. import _runtime
from .._delivery.desk import Desk
from .._delivery.ledger import scope_of
from .._model import clock
from .._model.errors import JobError
from .._model.record import Record
from .._runtime.board import Board

_STOP_SECONDS = 1.0
_MAX_NUDGE_CHARS = 4000


class Jobs:
    """The job store. It describes a job as its response payload plus `name`, `args` and `state`.

    In a tool, pass the `tool_context`: only that conversation's jobs exist then, and a result that
    the tool reads costs the model no turn of its own. With no context, every job is in reach, and
    a description also has what operators need. An unknown id or a refusal raises `JobError`.
    """

    def __init__(self, context: ReadonlyContext | None = None) -> None:
        self._board = Board.of(scope_of(context.session)) if context else None
        self._scope = self._board.scope if self._board else None

    async def list(self, finished: int | None = 20) -> builtins.list[dict[str, Any]]:
        """Every open job, and the newest `finished` others (None: all), oldest first."""
        engine = await _runtime.get()
        records = await engine.call(engine.list_jobs, self._scope, finished)
        return [self._describe(record) for record in records]

    async def get(self, job_id: str) -> dict[str, Any]:
        return self._describe(await self._find(job_id))

    async def cancel(self, job_id: str) -> dict[str, Any]:
        """Cancel a job. If it has ended first, it stays as it is: look at `status`."""
        engine = await _runtime.get()
        record = await engine.call(engine.cancel, (await self._find(job_id)).id)
        if run := engine.runs.get(record.id):  # Give the body a moment to clean up.
            loop = asyncio.get_running_loop()
            until = loop.time() + _STOP_SECONDS
            while not run.over.is_set() and loop.time() < until:
                await asyncio.sleep(0.01)
        return self._describe(record)

    async def nudge(self, job_id: str, message: str) -> dict[str, Any]:
        """Send a message that the job's body reads with `Job.nudges`."""
        if not isinstance(message, str) or not 0 < len(message.strip()) <= _MAX_NUDGE_CHARS:
            raise JobError(f"A nudge must be text of 1 to {_MAX_NUDGE_CHARS} characters.")
        engine = await _runtime.get()
        return self._describe(
            await engine.call(engine.nudge, (await self._find(job_id)).id, message)
        )

    async def resolve(self, job_id: str, answer: Any) -> dict[str, Any]:
        """Answer a person's task. Only the first answer counts."""
        engine = await _runtime.get()
        record = await engine.call(engine.resolve, (await self._find(job_id)).id, answer)
        return self._describe(record)

    async def prune(self, older_than_seconds: float) -> int:
        """Delete delivered jobs that ended at least this long ago. Returns how many."""
        if not older_than_seconds >= 0:
            raise ValueError(f"older_than_seconds must be 0 or more, not {older_than_seconds!r}.")
        engine = await _runtime.get()
        return await engine.call(engine.prune, older_than_seconds, self._scope)

    async def _find(self, job_id: str) -> Record:
        engine = await _runtime.get()
        return await engine.call(engine.get, str(job_id).strip(), self._scope)

    def _describe(self, record: Record) -> dict[str, Any]:
        job = record.payload(clock.now())
        job.update(name=record.name, args=record.args, state=record.state)
        if self._board:
            Desk.of(self._board).show(record)
            return job
        if record.state == "done":
            job["result"] = record.result
            job.pop("truncated", None)
        return job | {
            **record.scope._asdict(),
            "function": record.function,
            "created_at": record.created_at,
            "attempts": record.attempts,
            "delivered": record.delivered,
            "files": record.files,
            "nudges": record.nudges,
            "history": [{"at": at, "event": event} for at, event in record.history],
            "traceback": record.traceback,
        }
