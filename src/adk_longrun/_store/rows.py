"""How a record becomes a row of the jobs table, and back."""

import json
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from .._model import clock
from .._model.queries import Change, Filter
from .._model.record import FINAL, OPEN, Record
from .database import Database
from .tables import jobs

RECORD = (jobs.c.id, jobs.c.record, jobs.c.activity)
# The holder has an index.
CLAIMED = jobs.c.holder.is_not(None) & jobs.c.claimed_ticket.is_not(None)


def column_text(text: str) -> str:
    """Escaped as in JSON, since a database takes no NUL and no lone surrogate."""
    return json.dumps(text)[1:-1]


def text_of_column(stored: str) -> str:
    return str(json.loads(f'"{stored}"'))


def stage(record: Record) -> str | None:
    if record.needs_process:
        return "ready"
    return "enqueued" if record.ticket and not record.claimed else None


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
        "function": column_text(record.function),
        "name": column_text(record.name),
        "created_at": record.created_at,
    }


def changing_columns(record: Record) -> dict[str, Any]:
    return {
        "version": record.version,
        "state": record.state,
        "stage": stage(record),
        "claimed_ticket": record.ticket if record.claimed else None,
        "holder": record.holder,
        "changed_at": clock.now(),
        "due_at": record.due_at,
        "ended_at": record.ended_at,
        "delivered": record.delivered,
        "abandoned": record.abandoned,
        "settled": record.over,
        "activity_serial": record.activity.serial,
        "activity": record.activity.encode(),
        "record": record.encode(without="activity"),
    }


def decode(database: Database, row: Any) -> Record:
    try:
        return Record.model_validate(
            json.loads(row.record) | {"activity": json.loads(row.activity)}
        )
    except (ValueError, TypeError):
        raise database.refusal(f"is damaged: the record of {row.id} cannot be read") from None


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
