"""One row for each session that is owed something: a job's news, a message or an unfinished turn.

The transaction that makes such work upserts the row, and the one that finishes the last of it
deletes the row. In between, the delivery loop may postpone it. Turns that wait for `on_turn` have a
row of their own, since they have a lease of their own.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import sqlalchemy as sa

from .._core import clock
from .._core.queries import ON_TURN
from .._core.record import Scope
from .._core.retrying import backoff
from .database import insert
from .rows import column_text
from .tables import inbox, jobs, turns, wakeups

_SHORTEST_POSTPONEMENT_SECONDS = 60
_LONGEST_POSTPONEMENT_SECONDS = 86400
_LONGEST_BACKOFF_SECONDS = 300

_KEY = sa.bindparam("id", type_=sa.Text)
_SCOPE = sa.bindparam("scope", type_=sa.Text)
_LOCK = (
    sa.select(wakeups.c.failures, wakeups.c.due_at).where(wakeups.c.key == _KEY).with_for_update()
)
_UPDATE = wakeups.update().where(wakeups.c.key == _KEY)
_DELETE = wakeups.delete().where(wakeups.c.key == _KEY)
_NEWS = sa.select(jobs.c.id, jobs.c.version, jobs.c.ended_at).where(
    jobs.c.scope_key == _SCOPE, jobs.c.has_news
)
_OWED = sa.select(
    sa.exists().where(inbox.c.scope_key == _SCOPE, inbox.c.content.is_not(None)).label("message"),
    sa.exists().where(turns.c.scope_key == _SCOPE, ~turns.c.ended).label("unended_turn"),
    sa.exists().where(turns.c.scope_key == _SCOPE, turns.c.ended).label("ended_turn"),
    _NEWS.exists().label("news"),
)


@cache
def _upsert(dialect: str) -> Any:
    """It keeps a due time that is earlier, or that is a pause after a failure."""
    add = insert(dialect, wakeups)
    keeps_its_time = (wakeups.c.failures > 0) | (wakeups.c.due_at < add.excluded.due_at)
    return add.on_conflict_do_update(
        index_elements=["key"],
        set_={
            "due_at": sa.case((keeps_its_time, wakeups.c.due_at), else_=add.excluded.due_at),
            "has_message": wakeups.c.has_message | add.excluded.has_message,
        },
    )


def wake(connection: sa.Connection, key: str, scope: Scope, has_message: bool) -> None:
    app, user, session = map(column_text, scope)
    row = {"key": key, "app": app, "user_id": user, "session_id": session}
    state = {"due_at": clock.now(), "has_message": has_message, "failures": 0}
    connection.execute(_upsert(connection.dialect.name), row | state)


def settle(
    connection: sa.Connection,
    key: str,
    seen: Mapping[str, int] | None = None,
    has_failed: bool = False,
) -> None:
    """Delete the row if nothing is owed any more, and otherwise say when it is next due.

    Args:
        seen: The versions of the jobs that the loop has looked at and cannot deliver. With None
            it has not looked, and the row's time stays.
        has_failed: The work is left alone for a while, and twice as long after each failure.
    """
    # A transaction that adds work locks this row last. So work that these queries miss is added
    # after us, and writes the row again.
    row = connection.execute(_LOCK, {"id": key}).first()
    if row is None:
        return
    scope = {"scope": key.removesuffix(ON_TURN)}
    owed = connection.execute(_OWED, scope).one()
    is_session = not key.endswith(ON_TURN)
    is_urgent = (owed.message or owed.unended_turn) if is_session else owed.ended_turn
    if not (is_urgent or (is_session and owed.news)):
        connection.execute(_DELETE, {"id": key})
        return
    now = clock.now()
    changes: dict[str, Any] = {"has_message": is_session and owed.message}
    if has_failed:
        pause = backoff(row.failures + 1, longest=_LONGEST_BACKOFF_SECONDS)
        changes |= {"failures": row.failures + 1, "due_at": now + pause}
    elif seen is not None:
        still_due = min(row.due_at or now, now)
        times = [still_due] if is_urgent else []
        for job in connection.execute(_NEWS, scope) if is_session else ():
            if seen.get(job.id, 0) < job.version:
                times.append(still_due)
            elif job.ended_at:  # The older an undelivered result is, the less often it comes up.
                age = max(now - job.ended_at, _SHORTEST_POSTPONEMENT_SECONDS)
                times.append(now + min(age, _LONGEST_POSTPONEMENT_SECONDS))
        changes |= {"failures": 0, "due_at": min(times, default=None)}
    connection.execute(_UPDATE, {"id": key, **changes})
