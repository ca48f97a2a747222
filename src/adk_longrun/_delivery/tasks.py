"""Lets a harness push to an agent with `mode="task"`, which ADK runs inside its coordinator.

A task's events have the id of the coordinator's call as their `isolation_scope`.
"""

from google.adk.events import Event
from google.adk.sessions import Session

from .. import _adk
from .memo import memo_of, transcript_of
from .transcript import Call, Transcript


def run_of(event: Event, session: Session) -> str | None:
    """The invocation of the event's task. With another id, ADK would take it for a new task."""
    if not event.isolation_scope:
        return None
    own = (e for e in reversed(session.events) if e.isolation_scope == event.isolation_scope)
    return next((each.invocation_id for each in own), None)


def can_go_on(origin: Event, transcript: Transcript) -> bool:
    """Whether the event's task is open, and ADK will run it once it has been unblocked."""
    scope = origin.isolation_scope
    delegation = transcript.calls.get(scope or "")
    if delegation is None or delegation.responses:
        return False
    calls = transcript.calls.values()
    return not any(call.event.isolation_scope == scope and _is_awaited(call) for call in calls)


def unblock(session: Session) -> None:
    """ADK holds a task until a client answers its long-running calls. Ours need no such answer."""
    if not any(event.isolation_scope and event.long_running_tool_ids for event in session.events):
        return
    calls = transcript_of(session).calls
    for index, event in enumerate(session.events):
        if event.isolation_scope in calls and event.long_running_tool_ids:
            ours = {id for id in event.long_running_tool_ids if id in calls and _is_ours(calls[id])}
            others = event.long_running_tool_ids - ours
            session.events[index] = event.model_copy(update={"long_running_tool_ids": others})
    memo_of(session).transcript = None


def _is_ours(call: Call) -> bool:
    return bool(call.job_id) or (call.closed and call.name not in _adk.CLIENT_REQUESTS)


def _is_awaited(call: Call) -> bool:
    return call.long_running and not (call.job_id or call.closed)
