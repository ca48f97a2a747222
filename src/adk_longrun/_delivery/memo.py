"""In-memory notes on a session, which its tools and its delivery loop share."""

import contextvars
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from google.adk.events import EventActions
from google.adk.sessions import Session

from .._core import clock
from .._core.record import Record
from .._engine.job_cache import JobCache
from .transcript import Transcript, scope_of


class Memo:
    """The notes live as long as the session's job cache. None of them is needed after a crash."""

    def __init__(self) -> None:
        #: For each job that a tool has shown to the model: the record as shown, and when.
        self.shown: dict[str, tuple[Record, float]] = {}
        #: For each job and call whose first response was the job's result: the record's revision.
        self.inline: dict[tuple[str, str], int] = {}
        #: For each such call with files: the function that applies its callbacks' renames.
        self.name_files: dict[str, Callable[..., Awaitable[None]]] = {}
        #: For each agent, by call: what a long-running tool changed before it returned nothing.
        self.unsaved: dict[str, dict[str, EventActions]] = {}
        #: For each open job's call: its context variables, after the before-tool callbacks.
        self.variables: dict[str, contextvars.Context] = {}
        #: The `SessionLock` of each run and harness that has the session.
        self.locks: weakref.WeakSet[Any] = weakref.WeakSet()
        #: The last transcript that was read, and what it was read from.
        self.transcript: tuple[Session, object, Transcript] | None = None

    def show(self, record: Record) -> None:
        """Note that a tool has shown this job to the model."""
        if not record.delivery.delivered:
            self.shown[record.id] = (record, clock.now())

    def has_shown(self, record: Record) -> bool:
        """Whether a tool has shown the job's end, or the question that it is asking."""
        shown = self.shown.get(record.id)
        return shown is not None and _news_of(shown[0]) == _news_of(record)


def _news_of(record: Record) -> object:
    return record.final, record.question, record.delivery.revision


def memo_of(session: Session) -> Memo:
    return _memo_in(JobCache.of(scope_of(session)))


def _memo_in(cache: JobCache) -> Memo:
    if not isinstance(cache.memo, Memo):
        cache.memo = Memo()
    return cache.memo


def transcript_of(session: Session) -> Transcript:
    """The session's transcript, cached until its events or its jobs' calls change."""
    cache = JobCache.of(scope_of(session))
    memo = _memo_in(cache)
    last = session.events[-1].id if session.events else None
    key = (len(session.events), last, cache.generation)
    if not memo.transcript or memo.transcript[0] is not session or memo.transcript[1] != key:
        memo.transcript = (session, key, Transcript(session, cache.records()))
    return memo.transcript[2]
