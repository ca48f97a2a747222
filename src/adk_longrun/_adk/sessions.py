"""Patches session services where they have no hook, and recognises Vertex AI's."""

from collections.abc import Callable
from functools import partial
from typing import Any

from google.adk.sessions import BaseSessionService, Session

from .lookup import private


def copy_revision(fresh: Session, stale: Session) -> None:
    """Make a stale snapshot writable again. Services detect staleness by these two fields."""
    stale.last_update_time = fresh.last_update_time
    stale._storage_update_marker = private(fresh, "_storage_update_marker")


def wrap(service: BaseSessionService, method: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method on this one object, once. The wrapper gets the service and the original."""
    original = getattr(service, method)
    if getattr(original, "func", None) is not wrapper:
        vars(service)[method] = partial(wrapper, service, original)


def is_vertex(service: BaseSessionService) -> bool:
    """The class is matched by name, since importing it needs Google Cloud's packages."""
    return any(kind.__name__ == "VertexAiSessionService" for kind in type(service).__mro__)


def means_no_session(error: ValueError) -> bool:
    """Whether this is Vertex AI's error for a session for which other services return None."""
    return "does not belong to user" in str(error) or "Invalid session_id" in str(error)
