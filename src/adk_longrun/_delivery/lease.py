"""A lease in the job store: only one of the processes that share the store can hold it."""

import asyncio
import logging
import math
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from .. import _runtime
from .._model.errors import StoreError
from .._runtime.job_cache import JobCache, Wakeup

if TYPE_CHECKING:
    from .._runtime.sessions import Watch

_RENEW_SECONDS = 2.5
# A release is announced, but an expiry is not.
_ASK_AGAIN_SECONDS = 0.5
_PATIENCE_SECONDS = 2
# Events come in bursts, which end with a request to the model. One notice, after that, will do.
_ANNOUNCE_SECONDS = 0.03

logger = logging.getLogger("adk_longrun")


class Superseded(Exception):
    """The turn is no longer ours to finish, as when another process has taken the session over."""


class Lease:
    """For one use: `take`, then `release`. A `suffix` names a lease on something else."""

    def __init__(self, cache: JobCache, suffix: str = "") -> None:
        #: While this is above 0 the holder is not at work, so the lease is left to run out.
        self.stalls = 0
        #: Whether its last holder died or froze, perhaps in the middle of a turn.
        self.took_over = False
        #: Whether a message waits for it, or it is lost.
        self.is_wanted = False
        self._cache, self._key = cache, cache.scope.key + suffix
        self._holder = secrets.token_hex(8)
        self._wakeup, self._stack = Wakeup(), ExitStack()
        self._keeper: asyncio.Task[None] | None = None
        self._renewed_at = 0.0
        self._may_hold = self._lost = self._changed = False
        self._is_released = False

    async def take(self, urgent: Callable[[], bool], seconds: float = math.inf) -> bool:
        """Wait for the lease, and say False if it is not ours within `seconds`.

        A `release` from another task ends the wait too.

        While we are `urgent`, the holder is asked to end any call of its `wait` tool early.
        If the store is down, the turn goes ahead under the session service's own check.
        """
        self._engine = engine = await _runtime.serving(self._cache)
        self._sessions = engine.sessions
        watch = self._stack.enter_context(self._sessions.watch(self._key, self._wakeup))
        give_up = _time() + seconds
        try:
            while (outcome := await self._ask(urgent())) == "refused":
                if self._is_released or _time() >= give_up:
                    return False
                version, until = watch.version, _time() + _ASK_AGAIN_SECONDS
                while watch.version == version and _time() + 1e-3 < until:
                    await self._wakeup.wait(until - _time())
        except StoreError as error:
            logger.warning("Session %s has no lease: %s", self._cache.scope.session, error)
            return True
        if self._is_released:
            await self.release()
            return False
        self.took_over = outcome == "taken over"
        self._keeper = asyncio.create_task(self._keep(watch))
        return True

    async def _ask(self, urgent: bool) -> str:
        engine, self._renewed_at, self._may_hold = self._engine, _time(), True
        request = (self._key, self._holder, engine.process_id, urgent)
        asking = asyncio.ensure_future(
            engine.call(self._sessions.leases.take, *request, patience=_PATIENCE_SECONDS)
        )
        try:
            outcome = await asyncio.shield(asking)
        except asyncio.CancelledError:
            # The request must be over before our caller releases, or it could take the lease again.
            await asyncio.gather(asking, return_exceptions=True)
            raise
        self._may_hold = outcome != "refused"
        return outcome

    def announce(self) -> None:
        """Tell the session's readers that it has a new event."""
        self._changed = True
        self._wakeup.wake()

    async def check(self) -> None:
        """Raises `Superseded`. The store is asked only if a renewal is overdue."""
        is_overdue = _time() > self._renewed_at + 2 * _RENEW_SECONDS
        if self._lost or (is_overdue and await self.is_lost()):
            raise Superseded("Another process has taken this session over, so this turn ends.")

    async def is_lost(self) -> bool:
        if self._keeper and not self._lost:
            await self._renew(None)
        return self._lost

    async def release(self) -> None:
        self._is_released = True
        if self._keeper:
            self._keeper.cancel()
        self._set_wanted(False)
        self._stack.close()
        keeper, self._keeper = self._keeper, None
        if self._may_hold:
            self._may_hold, version = False, _new_version()
            release = self._sessions.leases.release
            # It must get through even if our caller is cancelled, or the next holder would wait.
            # If it fails, the lease runs out.
            releasing = self._engine.call(release, self._key, self._holder, version, patience=0)
            await asyncio.shield(asyncio.gather(releasing, return_exceptions=True))
        if keeper:
            await asyncio.wait([keeper])

    async def _keep(self, watch: "Watch") -> None:
        while not self._lost:
            if self._changed:
                await asyncio.sleep(_ANNOUNCE_SECONDS)
            is_due = _time() + 1e-3 >= self._renewed_at + _RENEW_SECONDS and not self.stalls
            if watch.take_news() | self._changed | is_due:
                version = _new_version() if self._changed else None
                self._changed, watch.version = False, version or watch.version
                await self._renew(version)
            await self._wakeup.wait(max(self._renewed_at + _RENEW_SECONDS - _time(), 0.5))

    async def _renew(self, version: int | None) -> None:
        asked_at, renew = _time(), self._sessions.leases.renew
        with suppress(StoreError):
            held, wanted = await self._engine.call(
                renew, self._key, self._holder, version, patience=0
            )
            self._renewed_at, self._lost = asked_at, not held
            self._set_wanted(bool(self._keeper) and (wanted or not held))

    def _set_wanted(self, wanted: bool) -> None:
        if wanted != self.is_wanted:
            self.is_wanted = wanted
            self._cache.wake()


def _new_version() -> int:
    return secrets.randbits(52) + 1


def _time() -> float:
    return asyncio.get_running_loop().time()
