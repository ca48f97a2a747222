"""`Harness`: pushes updates into the sessions of a `Runner` that you own."""

import inspect
import weakref
from types import TracebackType
from typing import Self

from google.adk.agents import RunConfig
from google.adk.runners import Runner

from .._delivery.new_run import Turn
from .conversation import Conversation
from .pool import OnTurn, TaskPool

__all__ = ["Conversation", "Harness", "Turn", "pool_of"]

_pools: "weakref.WeakKeyDictionary[Harness, TaskPool]" = weakref.WeakKeyDictionary()


class Harness:
    """An async context manager that writes to the sessions that it opens, one turn at a time.

    With `on_turn` it also finds the sessions that are owed a result while nobody has them open.
    It awaits `on_turn(conversation, turn)` for each turn that it pushes, again and again until
    that returns. Leaving it ends the pushing, not the jobs, and leaves the runner open.
    """

    def __init__(
        self, runner: Runner, *, run_config: RunConfig | None = None, on_turn: OnTurn | None = None
    ) -> None:
        if on_turn is not None and (not callable(on_turn) or inspect.isasyncgenfunction(on_turn)):
            raise TypeError("on_turn must be an async function of a conversation and a turn.")
        self._pool = _pools[self] = TaskPool(runner, run_config, on_turn)

    async def __aenter__(self) -> Self:
        await self._pool.enter()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self._pool.leave()

    async def open(self, *, user_id: str, session_id: str | None = None) -> Conversation:
        """Open a session, creating it if need be. Whatever it missed is pushed at once."""
        return await self._pool.open(user_id, session_id)


def pool_of(harness: Harness) -> TaskPool:
    """The harness's pool of session tasks. The HTTP router needs more than the public API."""
    return _pools[harness]
