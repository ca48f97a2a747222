"""A session service for virtual time that behaves as a database's does, and the store's leases."""

import asyncio

from google.adk.errors import StaleSessionError
from google.adk.sessions import BaseSessionService, InMemorySessionService

from adk_longrun import _engine
from adk_longrun._store.tables import leases


class SharedSessions(BaseSessionService):
    """It refuses a write from a stale snapshot, as ADK's SQLite service does.

    Each call takes `delay()` seconds. Services that are given the same `rows` share their sessions.
    """

    def __init__(self, rows=None, delay=lambda: 0):
        self.rows = rows or InMemorySessionService()
        self.delay = delay

    async def create_session(self, **fields):
        await asyncio.sleep(self.delay())
        return await self.rows.create_session(**fields)

    async def get_session(self, **fields):
        await asyncio.sleep(self.delay())
        return await self.rows.get_session(**fields)

    async def list_sessions(self, **fields):
        return await self.rows.list_sessions(**fields)

    async def delete_session(self, **fields):
        await asyncio.sleep(self.delay())
        await self.rows.delete_session(**fields)

    async def append_event(self, session, event):
        if event.partial:
            return event
        await asyncio.sleep(self.delay())
        stored = self.rows.sessions[session.app_name][session.user_id].get(session.id)
        if stored and stored.last_update_time > session.last_update_time:
            raise StaleSessionError("The session has been modified in storage.")
        return await self.rows.append_event(session, event)


def holders():
    """The holder of each lease that has not been released, whether or not it has expired."""
    query = leases.select().where(leases.c.holder.is_not(None))
    return [row.holder for row in _engine.current().store.database.rows(query)]
