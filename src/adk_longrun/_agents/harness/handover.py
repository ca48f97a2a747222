"""Gets each pushed turn to `on_turn` at least once.

A turn's id is stored before its first event, and every event carries that id. So whichever process
is left after a crash can finish the turn, and find its events in the session.
"""

import asyncio
import logging
from typing import TYPE_CHECKING

from google.adk.sessions import Session

from ... import _runtime
from ..._delivery.lease import Lease, LeaseLost
from ..._model.queries import ON_TURN
from ..._model.text import one_line
from .writer import TURN_KEY, Turn

if TYPE_CHECKING:
    from .attendant import Attendant

logger = logging.getLogger("adk_longrun")


def turn_in(session: Session, turn_id: str) -> Turn:
    tagged = (each for each in session.events if each.custom_metadata)
    return Turn([e for e in tagged if (e.custom_metadata or {}).get(TURN_KEY) == turn_id], turn_id)


class Handover:
    def __init__(self, attendant: "Attendant") -> None:
        #: Whether the store is known to have a turn that has begun and not ended.
        self._is_unended = False
        self._attendant, self._host, self._scope = attendant, attendant.host, attendant.scope
        self._has_more = False
        self._handing: asyncio.Task[None] | None = None

    async def look(self) -> None:
        """Find out whether a crash has left a turn unended."""
        engine = await _runtime.get()
        self._is_unended = bool(await engine.call(engine.sessions.owed.turns, self._scope, False))

    async def begin_turn(self, turn: Turn) -> None:
        if self._host.has_on_turn:
            engine = await _runtime.get()
            turn.id = await engine.call(engine.sessions.owed.begin_turn, self._scope, turn.id)
            self._attendant.writer.tags_turn, self._is_unended = turn, True

    async def end_turn(self) -> None:
        if self._is_unended:
            engine = await _runtime.get()
            await engine.call(engine.sessions.owed.end_turn, self._scope)
            self._is_unended = False
            self.start()

    def start(self) -> None:
        """Hand over the ended turns, in order. The session is free meanwhile, for a `send`."""
        self._has_more = True
        if self._handing is None or self._handing.done():
            self._handing = self._host.spawn(self._hand_over())

    async def wait(self, seconds: float) -> None:
        """Give a handler that is under way time to return, or it would be called again."""
        if self._handing and seconds > 0:
            await asyncio.wait([self._handing], timeout=seconds)

    async def _hand_over(self) -> None:
        while self._has_more:
            self._has_more, lease = False, Lease(self._attendant.board, ON_TURN)
            try:
                if await lease.take(lambda: False, 0):
                    await self._hand_over_all(lease)
            except LeaseLost:
                return
            finally:
                await lease.release()

    async def _hand_over_all(self, lease: Lease) -> None:
        engine, scope, failed = await _runtime.get(), self._scope, False
        sessions = engine.sessions
        for turn_id in await engine.call(sessions.owed.turns, scope, True):
            await lease.check()
            try:
                session = await self._host.session(scope)
                if session and (turn := turn_in(session, turn_id)).events:
                    await self._host.call_on_turn(self._attendant, turn)
            except Exception as error:
                cause = one_line(f"{type(error).__name__}: {error}")
                logger.error(
                    "on_turn failed for session %s, and will be retried: %s", scope.session, cause
                )
                failed, self._has_more = True, False
                break
            await engine.call(sessions.owed.handed_over, scope, turn_id)
        await engine.call(sessions.leases.note_outcome, scope.key + ON_TURN, failed)
