"""The places where ADK has no public way to do what we need. tests/test_adk.py pins each one."""

from google.adk.agents import InvocationContext
from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig

#: Calls that ADK makes itself to ask the client for something. It exports no list of them.
CLIENT_REQUESTS = ("adk_request_confirmation", "adk_request_credential", "adk_request_input")


def inside_agent_tool(ctx: InvocationContext) -> bool:
    """`AgentTool` runs its agent as the root of a throwaway session. Only this gives it away."""
    return type(ctx.artifact_service).__name__ == "ForwardingArtifactService"


async def catch_up(service: BaseSessionService, session: Session) -> None:
    """Bring a snapshot up to date in place, so that appending to it is not refused as stale.

    A run cannot be handed a new snapshot, and the database service judges staleness by a
    private attribute.
    """

    async def load(config: GetSessionConfig | None) -> Session | None:
        return await service.get_session(
            app_name=session.app_name, user_id=session.user_id, session_id=session.id, config=config
        )

    head = await load(GetSessionConfig(num_recent_events=0))
    if head is None or head.last_update_time == session.last_update_time:
        return
    if fresh := await load(None):
        known = {event.id for event in session.events}
        # Older events that the snapshot lacks may have been left out on purpose.
        oldest = next((n for n, event in enumerate(fresh.events) if event.id in known), 0)
        session.events.extend(event for event in fresh.events[oldest:] if event.id not in known)
        session.state.update(fresh.state)
        session.last_update_time = fresh.last_update_time
        session._storage_update_marker = fresh._storage_update_marker


def active_events(session: Session) -> list[Event]:
    """The session's events, less those that a rewind has undone. ADK's own filter is private."""
    kept: list[Event] = []
    for event in session.events:
        if target := event.actions.rewind_before_invocation_id:
            starts = (n for n, each in enumerate(kept) if each.invocation_id == target)
            del kept[next(starts, len(kept)) :]
        else:
            kept.append(event)
    return kept
