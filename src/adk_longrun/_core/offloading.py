"""Lets an event loop await a method that blocks on the database."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from .errors import StoreError

P = ParamSpec("P")
T = TypeVar("T")

#: How long a call keeps trying while the store is down, unless it says otherwise.
PATIENCE_SECONDS = 10


class Offloader(Protocol):
    async def call(
        self, work: Callable[[], T], patience: float = ..., retry_on: type[StoreError] = ...
    ) -> T: ...


class Offloaded(Generic[P, T]):
    """A bound method. Awaiting a call runs it on one of the database's threads."""

    def __init__(self, blocking: Callable[P, T], database: Offloader) -> None:
        #: The method itself, for code that is on such a thread already.
        self.blocking = blocking
        self._database = database

    async def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._database.call(partial(self.blocking, *args, **kwargs))

    async def once(self, *args: P.args, **kwargs: P.kwargs) -> T:
        """Fail at once if the store is down."""
        return await self._database.call(partial(self.blocking, *args, **kwargs), 0)

    async def persistently(self, *args: P.args, **kwargs: P.kwargs) -> T:
        """Keep trying until the store accepts the call. It is for writes that must not be lost."""
        return await self._database.call(
            partial(self.blocking, *args, **kwargs), math.inf, StoreError
        )


class offloaded(Generic[P, T]):
    """Decorates a blocking method of an object that has a `database`."""

    def __init__(self, method: Callable[Concatenate[Any, P], T]) -> None:
        self._method = method

    def __get__(self, instance: Any, owner: type | None = None) -> Offloaded[P, T]:
        return Offloaded(partial(self._method, instance), instance.database)
