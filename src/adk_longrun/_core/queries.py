"""The filters by which jobs are looked up, and the notices on the store's change feed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .record import Scope

#: Ends the key of the lease under which a session's turns are handed to `on_turn`.
ON_TURN = ":on_turn"


@dataclass(frozen=True, kw_only=True)
class Filter:
    """Which jobs. A field that is None matches all."""

    ids: Sequence[str] | None = None
    #: The jobs of one session. It leaves out those of a deleted session that had the same id.
    scope: Scope | None = None
    app: str | None = None
    user: str | None = None
    session: str | None = None
    tenant: str | None = None
    states: Sequence[str] | None = None
    #: A tool's name, or a function's name in the store.
    function: str | None = None
    holder: str | None = None
    #: If set, only the jobs that have a slot.
    has_slot: bool = False
    final: bool | None = None
    delivered: bool | None = None
    created_before: float | None = None
    created_after: float | None = None
    ended_before: float | None = None


class Change(NamedTuple):
    """A notice on the change feed. It says where to look; the tables hold the truth."""

    #: "job" is a transition, "activity" a report, and "session" anything else about a conversation.
    #: "queue" means that a job may be able to leave that queue.
    #: "resync" comes every few seconds, and means that other notices may have been lost.
    topic: Literal["job", "activity", "deleted", "session", "queue", "resync"]
    scope_key: str = ""
    job_id: str = ""
    #: The record's version, or the activity's serial.
    version: int = 0
    queue: str = ""
    due_at: float | None = None
    #: Names the `Store` object that wrote it, whose process needs no notice.
    origin: str = ""
