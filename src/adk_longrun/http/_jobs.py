"""What a user may see of, and do to, one session's jobs and files."""

import itertools
from collections.abc import AsyncIterator
from typing import Any

from fastapi import HTTPException
from google.adk.events import get_active_events
from google.adk.sessions import Session

from .. import InvalidAnswer, Jobs, _runtime
from .._agents.harness.sessions import Sessions
from .._agents.harness.summaries import Summaries, Summary
from .._agents.harness.task import SessionTask
from .._delivery import services
from .._model.queries import Filter
from .._model.record import Record


async def open_jobs_of(sessions: Sessions, user_id: str) -> list[Summary]:
    engine = await _runtime.get()
    which = Filter(app=sessions.runner.app_name, user=user_id, final=False)
    records = await engine.store.find(which)
    summaries = {}
    for scope in {record.scope for record in records}:
        # An inner agent's jobs are in a session that the app's service does not have.
        if await services.exists(sessions.runner.session_service, scope):
            for summary in await SessionJobs(sessions.task(scope)).all():
                summaries[summary["job_id"]] = summary
    return [
        summaries[record.id] | {"session_id": record.scope.session}
        for record in sorted(records, key=lambda record: record.created_at)
        if record.id in summaries
    ]


class SessionJobs:
    def __init__(self, task: SessionTask) -> None:
        self._task, self._scope = task, task.scope

    async def all(self) -> list[Summary]:
        summaries, session = await self._summaries()
        return list((await summaries.all(session)).values())

    async def cancel(self, job_id: str) -> Summary:
        await Jobs().cancel((await self.record(job_id)).id, by="user")
        return await self._summary(job_id)

    async def resolve(self, job_id: str, answer: Any, question_id: str) -> Summary:
        engine, record = await _runtime.get(), await self.record(job_id)
        try:
            await engine.resolve(record.id, answer, question_id, "person")
        except InvalidAnswer:  # Its message lists the choices, which have not been screened.
            raise HTTPException(422, "The answer is not one of the question's choices.") from None
        return await self._summary(job_id)

    async def file(self, name: str, version: int | None) -> bytes | None:
        """Only a version that the session's events name, by default the newest."""
        events = get_active_events((await self._session()).events)
        named = [each.actions.artifact_delta.get(name) for each in events]
        named = [each for each in named if each is not None and version in (None, each)]
        if not named or not (service := self._task.setup.runner.artifact_service):
            return None
        app, user, session = self._scope
        part = await service.load_artifact(
            app_name=app, user_id=user, session_id=session, filename=name, version=named[-1]
        )
        if part and part.inline_data:
            return part.inline_data.data or b""
        return part.text.encode() if part and part.text is not None else None

    async def large_file(self, job_id: str, file_id: str) -> tuple[str, AsyncIterator[bytes]]:
        """Its name and its bytes, if the callbacks have left it among the job's `files`."""
        engine, record = await _runtime.get(), await self.record(job_id)
        listed = (await self._summary(job_id)).get("files")
        entries = (
            [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
        )
        names = [str(each.get("name")) for each in entries if each.get("download") == file_id]
        files = [file for file in record.files.values() if file.id == file_id]
        if not (names and files):
            raise HTTPException(404, "There is no such file.")

        async def pieces() -> AsyncIterator[bytes]:
            for number in itertools.count():
                if not (piece := await engine.store.piece(job_id, files[0], number)):
                    await self.record(job_id)  # If it has been pruned, the download must break off.
                    return
                yield piece

        return names[0], pieces()

    async def record(self, job_id: str) -> Record:
        engine = await _runtime.get()
        return await engine.get(job_id, self._scope)

    async def _summary(self, job_id: str) -> Summary:
        summaries, session = await self._summaries()
        record = await self.record(job_id)
        return await summaries.one(session, record) or {
            "job_id": record.id,
            "status": record.status,
        }

    async def _summaries(self) -> tuple[Summaries, Session]:
        await _runtime.serving(self._task.backlog.cache)
        return Summaries(self._task.via), await self._session()

    async def _session(self) -> Session:
        if session := await self._task.setup.session(self._scope):
            return session
        raise HTTPException(404, "There is no such session.")
