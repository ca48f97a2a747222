"""Finds the sessions of an app that are owed something, whoever has them open, and wakes them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from ... import _runtime
from ..._model import clock
from ..._model.errors import StoreError
from ..._model.record import Scope
from ..._runtime.job_cache import Wakeup
from .outbox import Outbox
from .setup import Setup
from .task import SessionTask

# Whoever has a session open gets the first chance, since their user is watching.
_GRACE_SECONDS = 0.4
_LOOK_SECONDS = 2
_PER_SECOND = 20
_AT_ONCE = 20
# A slow session gives up its place, so that it holds up no other.
_SLOW_SECONDS = 10
_BATCH = 200


async def sweep(setup: Setup, outbox: Outbox, task_of: Callable[[Scope], SessionTask]) -> None:
    engine, wakeup = await _runtime.get(), Wakeup()
    sessions, places = engine.sessions, asyncio.Semaphore(_AT_ONCE)
    query = (setup.runner.app_name, setup.has_on_turn, _GRACE_SECONDS, _BATCH)

    async def wake(task: SessionTask) -> None:
        task.wake(by_sweeper=True)
        await task.rest(_SLOW_SECONDS)
        places.release()

    if setup.has_on_turn:
        sessions.sweepers.append(wakeup)
    try:
        busy_at = heard_at = clock.now()
        while True:
            found, is_in_grace = [], clock.now() <= heard_at + _GRACE_SECONDS
            with suppress(StoreError):  # The engine logs an outage.
                found = await sessions.owed.find(*query)
            for scope, is_for_on_turn in found:
                if is_for_on_turn:
                    outbox.send(scope)
                elif task_of(scope).is_resting:
                    await places.acquire()
                    setup.spawn(wake(task_of(scope)))
                await asyncio.sleep(1 / _PER_SECOND)
            busy_at = clock.now() if found else busy_at
            # Days of virtual time pass quickly only if we look less often as they go by.
            quiet = 0 if sessions.is_shared else (clock.now() - busy_at) / 10
            if len(found) < _BATCH // 2:
                if await wakeup.wait(0 if is_in_grace else max(_LOOK_SECONDS, quiet)):
                    heard_at = clock.now()
                await asyncio.sleep(_GRACE_SECONDS / 2 + 0.01)
    finally:
        if setup.has_on_turn:
            sessions.sweepers.remove(wakeup)
