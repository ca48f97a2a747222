"""Finds the sessions of an app that are owed something, whoever has them open, and visits them."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from ... import _runtime
from ..._model import clock
from ..._model.errors import StoreError
from ..._model.text import one_line
from ..._runtime.board import Bell
from . import messages
from .attendant import Attendant, Busy

if TYPE_CHECKING:
    from .host import Host

# Whoever has a session open gets the first chance, since their user is watching.
_GRACE_SECONDS = 0.4
_LOOK_SECONDS = 2
_PER_SECOND = 20
_AT_ONCE = 20
# A slow visit gives up its place, so that it holds up no other session.
_SLOW_SECONDS = 10
_BATCH = 200

logger = logging.getLogger("adk_longrun")


async def sweep(host: "Host") -> None:
    engine, bell = await _runtime.get(), Bell()
    sessions, places = engine.sessions, asyncio.Semaphore(_AT_ONCE)
    query = (host.runner.app_name, host.has_on_turn, _GRACE_SECONDS, _BATCH)

    async def hold_a_place(task: "asyncio.Task[None]") -> None:
        await asyncio.wait([task], timeout=_SLOW_SECONDS)
        places.release()

    if host.has_on_turn:
        sessions.sweepers.add(bell)
    try:
        busy_at = clock.now()
        while True:
            found = []
            with suppress(StoreError):  # The engine logs an outage.
                found = await engine.call(sessions.owed.find, *query)
            for scope, is_for_on_turn in found:
                attendant = host.attendant(scope)
                if is_for_on_turn:
                    attendant.pusher.handover.start()
                elif not attendant.writing.locked():
                    await places.acquire()
                    host.spawn(hold_a_place(host.spawn(visit(attendant, urgent=False))))
                del attendant  # Or this variable would keep it in memory until the next find.
                await asyncio.sleep(1 / _PER_SECOND)
            busy_at = clock.now() if found else busy_at
            # Days of virtual time pass quickly only if we look less often as they go by.
            quiet = 0 if sessions.is_shared else (clock.now() - busy_at) / 10
            if len(found) < _BATCH // 2:
                await bell.wait(max(_LOOK_SECONDS, quiet))
                await asyncio.sleep(_GRACE_SECONDS + 0.01)
    finally:
        sessions.sweepers.discard(bell)


def visit_for_message(attendant: Attendant) -> None:
    attendant.wake()
    if not attendant.expects_visit:
        attendant.expects_visit = True
        task = attendant.host.spawn(visit(attendant, urgent=True))
        task.add_done_callback(lambda _: setattr(attendant, "expects_visit", False))


async def visit(attendant: Attendant, *, urgent: bool) -> None:
    """Answer the session's messages, and with `on_turn` deliver its results and questions.

    An `urgent` visit is for a message that has just come, and waits for the lease.
    """
    engine, goes_on = await _runtime.get(), True
    note_outcome = partial(engine.call, engine.sessions.leases.note_outcome, attendant.scope.key)
    try:
        while goes_on and not attendant.is_closed:
            goes_on = False
            async with attendant.turn(urgent=False, seconds=60 if urgent else 0):
                attendant.expects_visit = False
                goes_on, failed = await _one_turn(attendant, pushes=not urgent)
                if not goes_on:
                    await note_outcome(failed)
    except Busy:
        pass
    except Exception as error:
        if not attendant.is_closed:
            session, cause = attendant.scope.session, one_line(str(error))
            logger.error("A turn of session %s will be tried again: %s", session, cause)
            await note_outcome(True)


async def _one_turn(attendant: Attendant, pushes: bool) -> tuple[bool, bool]:
    """Says whether there may be more to do, and whether an outage has stopped it."""
    engine, scope, pusher = await _runtime.get(), attendant.scope, attendant.pusher
    owed = engine.sessions.owed
    news = [job for job in attendant.board.records() if job.final or job.state == "pending"]
    if not await attendant.writer.look():
        if await attendant.host.exists(scope):  # A new session has its id, and needs a new start.
            attendant.finish()
            return False, False
        # The session is missing here, so its inbox goes. Its jobs stay, since another deployment
        # with a session service of its own may share the store.
        await engine.call(owed.erase, *scope)
    elif await messages.answer_next(attendant):
        return True, False
    elif not (pushes and attendant.host.has_on_turn):
        return False, False
    else:
        await pusher.handover.look()
        turn, outage = await pusher.push()
        if outage or (turn.events and pusher.due()):
            return not outage, outage
    # A result is not due until its files are stored, which takes a moment.
    early = {
        job.record.id
        for job in attendant.writer.delivery.followed()
        if job.record.final and not job.reason
    }
    undelivered = {job.id for job in attendant.board.records()} - early
    await engine.call(owed.notice, [job for job in news if job.id in undelivered])
    return False, False
