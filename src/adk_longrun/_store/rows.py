"""How a record becomes a row of the jobs table, and back."""

import json
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from .._core import clock
from .._core.queries import Change, Filter
from .._core.record import OPEN, Activity, Delivery, JobOutcome, Place, Record, Run, Scope
from .._core.stored import UNREADABLE
from .tables import jobs

#: The first three hold the record. The others describe a job whose record is damaged.
RECORD = jobs.c[
    *("id", "data", "progress", "progress_serial", "version", "app", "user_id", "session_id"),
    *("name", "function", "created_at", "changed_at", "ended_at", "delivered", "abandoned"),
    *("settled", "tenant", "slot"),
]
_DAMAGED = "Its record in the job store is damaged, so its outcome is unknown."
# The test of `holder` lets the query use its index.
CLAIMED = jobs.c.holder.is_not(None) & jobs.c.ticket.is_not(None)


def column_text(text: str) -> str:
    """Escaped as in JSON, since a database takes no NUL and no lone surrogate."""
    return json.dumps(text)[1:-1]


def text_of_column(stored: str) -> str:
    try:
        return str(json.loads(f'"{stored}"'))
    except ValueError:  # The row is damaged.
        return stored


def notice_of(saved: Record) -> Change:
    return Change("job", saved.scope.key, saved.id, saved.version, due_at=saved.due_at)


def fixed_columns(record: Record) -> dict[str, Any]:
    app, user, session = map(column_text, record.scope)
    return {
        "id": record.id,
        "scope_key": record.scope.key,
        "app": app,
        "user_id": user,
        "session_id": session,
        "tenant": column_text(record.tenant),
        "name": column_text(record.name),
        "created_at": record.created_at,
    }


def changing_columns(record: Record) -> dict[str, Any]:
    """The columns that a save writes. A damaged record keeps its text, for somebody to mend."""
    run = record.run
    texts = {"progress": record.activity.encode(), "data": record.encode(without="activity")}
    return ({} if record.damaged else texts) | {
        "version": record.version,
        "function": column_text(record.function),
        "state": record.state,
        "queue": run.place and column_text(run.place.queue),
        "slot": run.slot and run.slot.id,
        "ticket": run.ticket,
        "holder": record.holder,
        "changed_at": clock.now(),
        "queued_at": run.queued_at,
        "due_at": record.due_at,
        "ended_at": record.ended_at,
        "worked_seconds": run.worked_seconds if record.is_typical else None,
        "delivered": record.delivery.delivered,
        "abandoned": record.delivery.abandoned,
        "settled": record.over,
        "has_news": record.has_news,
        "progress_serial": record.activity.serial,
    }


def decode(row: Any) -> Record:
    """Read a record. A damaged row is read as a failed job, so that it harms no other."""
    try:
        return Record.model_validate(json.loads(row.data) | {"activity": activity_of(row)})
    except UNREADABLE:
        return stand_in(row)


def activity_of(row: Any) -> Activity:
    try:
        return Activity.decode(row.progress)
    # The job can go on without its progress. `has_steps` makes it read its journal.
    except UNREADABLE:
        return Activity(serial=row.progress_serial, has_steps=True)


def stand_in(row: Any) -> Record:
    """What the other columns say of a job whose record cannot be read."""
    return Record(
        id=row.id,
        version=row.version,
        scope=Scope(*map(text_of_column, (row.app, row.user_id, row.session_id))),
        tenant=text_of_column(row.tenant),
        name=text_of_column(row.name),
        function=text_of_column(row.function),
        calls=[],
        created_at=row.created_at,
        ended_at=row.ended_at or row.changed_at,
        state="failed",
        run=Run(slot=Place(id=row.slot, queue="") if row.slot else None),
        outcome=JobOutcome(error=_DAMAGED),
        delivery=Delivery(delivered=row.delivered, abandoned=row.abandoned),
        damaged=True,
    )


def matching(which: Filter) -> Iterator[sa.ColumnElement[bool]]:
    if which.scope is not None:
        yield (jobs.c.scope_key == which.scope.key) & ~jobs.c.abandoned
    if which.function is not None:
        name = column_text(which.function)
        yield (jobs.c.name == name) | (jobs.c.function == name)
    if which.final is not None:
        # Most jobs have ended, so the index of states would only mislead a query for those.
        yield jobs.c.ended_at.is_not(None) if which.final else jobs.c.state.in_(OPEN)
    for column, values in ((jobs.c.id, which.ids), (jobs.c.state, which.states)):
        if values is not None:
            yield column.in_(values)
    texts = (which.app, which.user, which.session, which.tenant, which.holder)
    columns = (jobs.c.app, jobs.c.user_id, jobs.c.session_id, jobs.c.tenant, jobs.c.holder)
    for column, text in zip(columns, texts, strict=True):
        if text is not None:
            yield column == column_text(text)
    if which.has_slot:
        yield jobs.c.slot.is_not(None)
    if which.delivered is not None:
        yield jobs.c.delivered == which.delivered
    if which.created_after is not None:
        yield jobs.c.created_at >= which.created_after
    if which.created_before is not None:
        yield jobs.c.created_at <= which.created_before
    if which.ended_before is not None:
        yield jobs.c.ended_at <= which.ended_before
