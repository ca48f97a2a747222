"""Gets each pushed turn to `on_turn` at least once.

A turn's id is stored before its first event, and every event carries that id. So whichever process
is left after a crash can finish the turn, and find its events in the session.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from google.adk.sessions import Session

from .. import _engine
from .._core.queries import ON_TURN
from .._core.record import Scope
from .._core.text import one_line
from .._delivery.faults import within
from .._delivery.new_run import Turn, turn_in
from .._delivery.session_lock import SessionLock, Superseded
from .state import HarnessState

#: How long one call of `on_turn` may take.
ON_TURN_SECONDS = 300

logger = logging.getLogger("adk_longrun")


class Outbox:
    """Calls `on_turn` in a separate task for each session, since a handler may call `send`."""

    def __init__(
        self, harness: HarnessState, on_turn: Callable[[Scope, Turn], Awaitable[None]]
    ) -> None:
        self._harness = harness
        self._on_turn = on_turn
        self._tasks: dict[Scope, asyncio.Task[None]] = {}
        self._has_more: set[Scope] = set()

    async def begin_turn(self, scope: Scope) -> Turn:
        """A new turn, or the one that a crash or an outage has left unfinished, with its old id."""
        engine = await _engine.get()
        turn = Turn()
        turn.id = await engine.sessions.owed.begin_turn(scope, turn.id)
        return turn

    async def end_turn(self, scope: Scope) -> None:
        engine = await _engine.get()
        if await engine.sessions.owed.turns(scope, False):
            await engine.sessions.owed.end_turn(scope)
            self.send(scope)

    def send(self, scope: Scope) -> None:
        """Start passing the session's finished turns to `on_turn`, in order."""
        self._has_more.add(scope)
        if scope not in self._tasks:
            self._tasks[scope] = self._harness.spawn(self._send(scope))

    async def wait(self, seconds: float) -> None:
        """Give the handlers that are under way time to return, or they would be called again."""
        if self._tasks and seconds > 0:
            await asyncio.wait(self._tasks.values(), timeout=seconds)

    async def _send(self, scope: Scope) -> None:
        try:
            while scope in self._has_more:
                self._has_more.remove(scope)
                session = Session(app_name=scope.app, user_id=scope.user, id=scope.session)
                lock = SessionLock(self._harness.runner.session_service, session, suffix=ON_TURN)
                try:
                    with suppress(Superseded):
                        if await lock.try_lease() and not await self._send_finished_turns(
                            scope, lock
                        ):
                            return  # The sweeper comes back after a pause.
                finally:
                    await lock.release(None)
        finally:
            self._has_more.discard(scope)
            del self._tasks[scope]

    async def _send_finished_turns(self, scope: Scope, lock: SessionLock) -> bool:
        """Call `on_turn` for each finished turn. False means that a call has failed."""
        engine = await _engine.get()
        failed = False
        owed = engine.sessions.owed
        for turn_id in await owed.turns(scope, True):
            await lock.check()
            try:
                session = await self._harness.session(scope)
                if session and (turn := turn_in(session, turn_id)).events:
                    await within(ON_TURN_SECONDS, self._on_turn(scope, turn), "on_turn")
            except Exception as error:
                failed = True
                cause = one_line(f"{type(error).__name__}: {error}")
                logger.error(
                    "on_turn failed for session %s, and will be retried: %s", scope.session, cause
                )
                break
            await owed.handed_over(scope, turn_id)
        await owed.rest(scope.key + ON_TURN, has_failed=failed)
        return not failed
