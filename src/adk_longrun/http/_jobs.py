"""What a user may see of, and do to, one session's jobs and files."""

from typing import Any

from fastapi import HTTPException
from google.adk.sessions import Session

from .. import InvalidAnswer, Jobs, _runtime
from .._agents.harness.cards import Card, Cards
from .._agents.harness.host import Host
from .._delivery import adk
from .._model.record import Record, Scope


class SessionJobs:
    def __init__(self, host: Host, scope: Scope) -> None:
        self._host, self._scope = host, scope

    async def all(self) -> list[Card]:
        cards, session = await self._cards()
        return list((await cards.all(session)).values())

    async def cancel(self, job_id: str) -> Card:
        await Jobs().cancel((await self.record(job_id)).id, by="user")
        return await self._card(job_id)

    async def resolve(self, job_id: str, answer: Any, question_id: str) -> Card:
        engine, record = await _runtime.get(), await self.record(job_id)
        try:
            await engine.call(engine.resolve, record.id, answer, question_id, "person")
        except InvalidAnswer:  # Its message lists the choices, which have not been screened.
            raise HTTPException(422, "The answer is not one of the question's choices.") from None
        return await self._card(job_id)

    async def file(self, name: str, version: int | None) -> bytes | None:
        """Only a version that the session's events name, by default the newest."""
        events = adk.active_events(await self._session())
        named = [each.actions.artifact_delta.get(name) for each in events]
        named = [each for each in named if each is not None and version in (None, each)]
        if not named or not (service := self._host.runner.artifact_service):
            return None
        app, user, session = self._scope
        part = await service.load_artifact(
            app_name=app, user_id=user, session_id=session, filename=name, version=named[-1]
        )
        if part and part.inline_data:
            return part.inline_data.data or b""
        return part.text.encode() if part and part.text is not None else None

    async def record(self, job_id: str) -> Record:
        engine = await _runtime.get()
        return await engine.call(engine.get, job_id, self._scope)

    async def _card(self, job_id: str) -> Card:
        cards, session = await self._cards()
        record = await self.record(job_id)
        return await cards.one(session, record) or {"job_id": record.id, "status": record.status}

    async def _cards(self) -> tuple[Cards, Session]:
        writer = self._host.attendant(self._scope).writer
        await _runtime.serving(writer.delivery.board)
        return Cards(writer), await self._session()

    async def _session(self) -> Session:
        if session := await self._host.session(self._scope):
            return session
        raise HTTPException(404, "There is no such session.")
