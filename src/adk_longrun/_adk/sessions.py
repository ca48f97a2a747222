"""What session services have no hook for, and how Vertex AI's differs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from google.adk.sessions import BaseSessionService, Session

from .lookup import private


def copy_revision(fresh: Session, stale: Session) -> None:
    """A run cannot be handed a new snapshot, and a service judges staleness by these two."""
    stale.last_update_time = fresh.last_update_time
    stale._storage_update_marker = private(fresh, "_storage_update_marker")


def wrap(service: BaseSessionService, method: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method on this one object, once. The wrapper gets the service and the original."""
    original = getattr(service, method)
    if getattr(original, "func", None) is not wrapper:
        vars(service)[method] = partial(wrapper, service, original)


def is_vertex(service: BaseSessionService) -> bool:
    """By name, since importing that class needs Google Cloud's packages."""
    return any(kind.__name__ == "VertexAiSessionService" for kind in type(service).__mro__)


def means_no_session(error: ValueError) -> bool:
    """Vertex AI's service raises where the others find nothing."""
    return "does not belong to user" in str(error) or "Invalid session_id" in str(error)
