"""What a user may see of, and do to, one session's jobs. Any other job is not found."""

from typing import Any

from google.adk.sessions import Session

from ... import _runtime
from ..._model.errors import InvalidAnswer, JobNotFound
from ..._model.record import Record
from ..jobs import Jobs
from .summaries import Summaries, Summary
from .task import SessionTask


class SessionJobs:
    def __init__(self, task: SessionTask) -> None:
        self._task, self._scope = task, task.scope

    async def all(self) -> list[Summary]:
        summaries, session = await self._summaries()
        return list((await summaries.all(session)).values())

    async def cancel(self, job_id: str) -> Summary:
        await Jobs().cancel((await self.record(job_id)).id, by="user")
        return await self.summary(job_id)

    async def resolve(self, job_id: str, answer: Any, question_id: str) -> Summary:
        engine, record = await _runtime.get(), await self.record(job_id)
        try:
            await engine.resolve(record.id, answer, question_id, "person")
        except InvalidAnswer:  # Its message lists the choices, which have not been screened.
            raise InvalidAnswer("The answer is not one of the question's choices.") from None
        return await self.summary(job_id)

    async def record(self, job_id: str) -> Record:
        engine = await _runtime.get()
        return await engine.get(job_id, self._scope)

    async def summary(self, job_id: str) -> Summary:
        summaries, session = await self._summaries()
        record = await self.record(job_id)
        return await summaries.one(session, record) or {
            "job_id": record.id,
            "status": record.status,
        }

    async def _summaries(self) -> tuple[Summaries, Session]:
        await _runtime.serving(self._task.backlog.cache)
        return Summaries(self._task.via), await self.session()

    async def session(self) -> Session:
        if session := await self._task.setup.session(self._scope):
            return session
        raise JobNotFound("There is no such session.")
