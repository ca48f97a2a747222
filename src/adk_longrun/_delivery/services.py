"""Reads and writes sessions in the same way on every session service, Vertex AI's included."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig

from .. import _adk, _engine
from .._core import clock
from .._core.record import Scope
from .._core.retrying import fixed_pauses, retry
from .faults import transient_code
from .transcript import TURN_KEY, Transcript, scope_of

_CLOCK_SLACK_SECONDS = 5
_READ_PAUSES = (0.5, 2)
# Vertex AI's quota of appends is for a minute.
_APPEND_PAUSES = (2, 8, 20, 30)
_STALE_TRIES = 5
_SHARED = ("user:", "app:")
_HEAD = GetSessionConfig(num_recent_events=0)

Append = Callable[..., Awaitable[Event]]


async def read(
    service: BaseSessionService, scope: Scope, config: GetSessionConfig | None = None
) -> Session | None:
    """None if this user has no such session."""
    ids = {"app_name": scope.app, "user_id": scope.user, "session_id": scope.session}
    try:
        load = partial(service.get_session, **ids, config=config)
        return await retry(
            load, fixed_pauses(_READ_PAUSES, lambda error: bool(transient_code(error)))
        )
    except ValueError as error:
        if _adk.means_no_session(error):
            return None
        raise


async def exists(service: BaseSessionService, scope: Scope) -> bool:
    return await read(service, scope, _HEAD) is not None


async def create(service: BaseSessionService, scope: Scope) -> Scope:
    """Make the session, unless another caller has just done so. A blank id gets a new one."""
    try:
        made = await service.create_session(
            app_name=scope.app, user_id=scope.user, session_id=scope.session or None
        )
        return scope._replace(session=made.id)
    except Exception as error:
        if not (isinstance(error, AlreadyExistsError) or getattr(error, "code", None) == 409):
            raise
        if not await exists(service, scope):
            raise ValueError(f"The session id {scope.session!r} is another user's.") from None
        return scope


def since(session: Session) -> GetSessionConfig | None:
    """A config that fetches the snapshot's last few events, and all that have come after them."""
    if not session.events:
        return None
    return GetSessionConfig(after_timestamp=session.events[-1].timestamp - _CLOCK_SLACK_SECONDS)


async def catch_up(service: BaseSessionService, session: Session) -> bool:
    """Bring a snapshot up to date in place, so that appending to it is not refused as stale.

    Returns False if the session has been deleted, whether or not another has its id now.
    """
    scope = scope_of(session)
    config = None
    if _adk.is_vertex(service):
        config = since(session)  # On Vertex AI, `last_update_time` never equals a snapshot's.
    elif not (head := await read(service, scope, _HEAD)):
        return False
    elif head.last_update_time == session.last_update_time:
        # The user's other sessions can change these keys.
        session.state.update(item for item in head.state.items() if item[0].startswith(_SHARED))
        return True
    fresh = await read(service, scope, config)
    if not fresh:
        return False
    known = {event.id for event in session.events}
    if known and known.isdisjoint(event.id for event in fresh.events):
        return False
    # Older events that the snapshot lacks may have been left out on purpose.
    oldest = next((n for n, event in enumerate(fresh.events) if event.id in known), 0)
    session.events.extend(event for event in fresh.events[oldest:] if event.id not in known)
    session.state.update(fresh.state)
    _adk.copy_revision(fresh, session)
    return True


def set_timestamp(event: Event, session: Session) -> None:
    """Date the event after the session's last, whatever the clocks say. Services sort by time."""
    # ADK dates a summary by its own clock, and hides any event that is older than the last that the
    # summary covers.
    times = (each.timestamp for each in reversed(session.events) if not each.actions.compaction)
    last = max(session.last_update_time, next(times, 0))
    event.timestamp = max(event.timestamp, last + 1e-5)


def retry_appends(service: BaseSessionService) -> None:
    """Make this service retry an append after a 429, or when an update has got in before a message.

    A runner appends straight to its service, and any error there would end the run.
    """
    _adk.wrap(service, "append_event", _append)


def end_jobs_on_delete(service: BaseSessionService) -> None:
    """Have this service cancel a session's jobs when it deletes it."""
    _adk.wrap(service, "delete_session", _delete)


async def _delete(
    service: BaseSessionService,
    delete: Callable[..., Awaitable[None]],
    *,
    app_name: str,
    user_id: str,
    session_id: str,
) -> None:
    began_at = clock.now()
    await delete(app_name=app_name, user_id=user_id, session_id=session_id)
    if _engine.current() or not await asyncio.to_thread(_engine.missing_store):
        engine = await _engine.get()
        scope = Scope(app_name, user_id, session_id)
        await engine.abandon_conversation(scope, began_at)


async def _append(
    service: BaseSessionService, append: Append, session: Session, event: Event
) -> Event:
    once = partial(append, session=session, event=event)
    # A message with a turn's id comes from a harness's inbox, which does its own retries.
    is_message = event.author == "user" and TURN_KEY not in (event.custom_metadata or {})
    for _ in range(_STALE_TRIES if is_message and event.content else 0):
        try:
            return await retry(once, fixed_pauses(_APPEND_PAUSES, _is_over_quota))
        except StaleSessionError:
            calls = Transcript(session).calls.values() if await catch_up(service, session) else ()
            if not any(call.job_id for call in calls):
                raise
            set_timestamp(event, session)
    return await retry(once, fixed_pauses(_APPEND_PAUSES, _is_over_quota))


def _is_over_quota(error: Exception) -> bool:
    """Only a 429 is safe to retry. After any other error the event may have been stored."""
    return transient_code(error) == "429"
