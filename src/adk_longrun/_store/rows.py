"""How a record becomes a row of the jobs table, and back."""

import json
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from .._model import clock
from .._model.queries import Change, Filter
from .._model.record import FINAL, OPEN, Activity, Record, Scope
from .._model.stored import UNREADABLE
from .tables import jobs

#: All but the first three serve only to stand in for a record that is damaged.
RECORD = jobs.c[
    *("id", "record", "progress", "progress_serial", "version", "app", "user_id", "session_id"),
    *("name", "function", "created_at", "changed_at", "ended_at", "delivered", "abandoned"),
    "settled",
]
_DAMAGED = "Its record in the job store is damaged, so its outcome is unknown."
# The holder has an index.
CLAIMED = jobs.c.holder.is_not(None) & jobs.c.claimed_ticket.is_not(None)


def column_text(text: str) -> str:
    """Escaped as in JSON, since a database takes no NUL and no lone surrogate."""
    return json.dumps(text)[1:-1]


def text_of_column(stored: str) -> str:
    try:
        return str(json.loads(f'"{stored}"'))
    except ValueError:  # The row is damaged.
        return stored


def stage(record: Record) -> str | None:
    if record.needs_process:
        return "ready"
    if record.ticket and not record.claimed:
        return "held" if record.held else "enqueued"
    return None


def notice_of(saved: Record) -> Change:
    notice = Change("job", saved.scope.key, saved.id, saved.version, due_at=saved.due_at)
    waiting = stage(saved)
    return notice._replace(stage=waiting, function=saved.function) if waiting else notice


def fixed_columns(record: Record) -> dict[str, Any]:
    app, user, session = map(column_text, record.scope)
    return {
        "id": record.id,
        "scope_key": record.scope.key,
        "app": app,
        "user_id": user,
        "session_id": session,
        "name": column_text(record.name),
        "created_at": record.created_at,
    }


def changing_columns(record: Record) -> dict[str, Any]:
    """A damaged record keeps its text, in case somebody can mend it."""
    texts = {"progress": record.activity.encode(), "record": record.encode(without="activity")}
    return ({} if record.damaged else texts) | {
        "version": record.version,
        "function": column_text(record.function),
        "state": record.state,
        "stage": stage(record),
        "claimed_ticket": record.ticket if record.claimed else None,
        "holder": record.holder,
        "changed_at": _changed_at(record),
        "queued_at": record.queued_at,
        "due_at": record.due_at,
        "ended_at": record.ended_at,
        "delivered": record.delivered,
        "abandoned": record.abandoned,
        "settled": record.over,
        "has_news": record.has_news,
        "progress_serial": record.activity.serial,
    }


def _changed_at(record: Record) -> float:
    """The sweeper leaves a fresh change alone, and a flood of findings would always be fresh."""
    now = clock.now()
    return min(max(record.findings[0].at, now - 2), now) if record.findings else now


def decode(row: Any) -> Record:
    """A damaged row harms no other job: it is read as a job that has failed."""
    try:
        activity = Activity.decode(row.progress)
    except UNREADABLE:  # The job can go on without it, if it looks for its journal.
        activity = Activity(serial=row.progress_serial, has_steps=True)
    try:
        return Record.model_validate(json.loads(row.record) | {"activity": activity})
    except UNREADABLE:
        return stand_in(row)


def stand_in(row: Any) -> Record:
    """What the other columns say of a job whose record cannot be read."""
    return Record(
        id=row.id,
        version=row.version,
        scope=Scope(*map(text_of_column, (row.app, row.user_id, row.session_id))),
        name=text_of_column(row.name),
        function=text_of_column(row.function),
        calls=[],
        created_at=row.created_at,
        ended_at=row.ended_at or row.changed_at,
        delivered=row.delivered,
        abandoned=row.abandoned,
        state="failed",
        error=_DAMAGED,
        damaged=True,
    )


def matching(which: Filter) -> Iterator[sa.ColumnElement[bool]]:
    if which.scope is not None:
        yield (jobs.c.scope_key == which.scope.key) & ~jobs.c.abandoned
    if which.function is not None:
        name = column_text(which.function)
        yield (jobs.c.name == name) | (jobs.c.function == name)
    if which.final is not None:
        yield jobs.c.state.in_(FINAL if which.final else OPEN)
    for column, values in ((jobs.c.id, which.ids), (jobs.c.state, which.states)):
        if values is not None:
            yield column.in_(values)
    texts = (which.app, which.user, which.session, which.holder)
    columns = (jobs.c.app, jobs.c.user_id, jobs.c.session_id, jobs.c.holder)
    for column, text in zip(columns, texts, strict=True):
        if text is not None:
            yield column == column_text(text)
    if which.claimed:
        yield CLAIMED
    if which.delivered is not None:
        yield jobs.c.delivered == which.delivered
    if which.created_after is not None:
        yield jobs.c.created_at >= which.created_after
    if which.created_before is not None:
        yield jobs.c.created_at <= which.created_before
    if which.ended_before is not None:
        yield jobs.c.ended_at <= which.ended_before
