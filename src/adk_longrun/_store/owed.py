"""What sessions are owed: answers to accepted messages, and turns for `on_turn`."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from .._model import clock
from .._model.errors import InboxFull
from .._model.offloading import offloaded
from .._model.queries import ON_TURN, Change
from .._model.record import Record, Scope
from .database import Database
from .leases import NOW, Begin, insert, is_held
from .rows import column_text, text_of_column
from .tables import inbox, jobs, leases, noticed, turns

MAX_WAITING_MESSAGES = 100
_DAY = 86400
_UNANSWERED = inbox.c.content.is_not(None)


class Message(NamedTuple):
    id: str
    content: str
    #: Counting this one.
    tries: int
    sent_at: float


class Owed:
    def __init__(self, database: Database, begin: Begin) -> None:
        self.database, self._begin = database, begin
        self._finding = cache(partial(_finding, database))

    @offloaded
    def accept(self, scope: Scope, message_id: str, content: str) -> None:
        """A message whose id has been seen is dropped."""
        row = _row(scope, message_id) | {"content": content}
        add = (
            insert(self.database, inbox).values(row).on_conflict_do_nothing().returning(inbox.c.id)
        )
        count = sa.select(sa.func.count()).where(inbox.c.scope_key == scope.key, _UNANSWERED)
        with self._begin() as transaction:
            if transaction.connection.scalar(add) is None:
                return
            if (transaction.connection.scalar(count) or 0) > MAX_WAITING_MESSAGES:
                raise InboxFull(
                    f"{MAX_WAITING_MESSAGES} messages are waiting in this session already."
                )
            transaction.notices.append(Change("session", scope.key))

    @offloaded
    def next_message(self, scope: Scope) -> Message | None:
        """The oldest that has not been answered. Taking it counts as a try."""
        waiting = sa.select(inbox.c.number).where(inbox.c.scope_key == scope.key, _UNANSWERED)
        if not (oldest := self.database.rows(waiting.order_by(inbox.c.number).limit(1))):
            return None
        take = inbox.update().where(inbox.c.number == oldest[0].number, _UNANSWERED)
        take = take.values(tries=inbox.c.tries + 1)
        with self._begin() as transaction:
            taken = take.returning(inbox.c.id, inbox.c.content, inbox.c.tries, inbox.c.created_at)
            row = transaction.connection.execute(taken).first()
        return Message(*row) if row else None

    @offloaded
    def refund_try(self, scope: Scope, message_id: str) -> None:
        this = inbox.update().where(inbox.c.scope_key == scope.key, inbox.c.id == message_id)
        self._write(this.where(inbox.c.tries > 1).values(tries=inbox.c.tries - 1))

    @offloaded
    def answered(self, scope: Scope, message_id: str, for_on_turn: bool) -> None:
        this = inbox.update().where(inbox.c.scope_key == scope.key, inbox.c.id == message_id)
        writes = [this.values(content=None)]
        if for_on_turn:
            turn = _row(scope, message_id) | {"ended": True}
            writes.append(insert(self.database, turns).values(turn).on_conflict_do_nothing())
        self._write(*writes)

    @offloaded
    def begin_turn(self, scope: Scope, new_id: str) -> str:
        """The id of the turn that a crash or an outage has left unended, or else `new_id`."""
        if unended := self.turns.blocking(scope, ended=False):
            return unended[0]
        self._write(turns.insert().values(_row(scope, new_id) | {"ended": False}))
        return new_id

    @offloaded
    def end_turn(self, scope: Scope) -> None:
        self._write(turns.update().where(turns.c.scope_key == scope.key).values(ended=True))

    @offloaded
    def turns(self, scope: Scope, ended: bool) -> list[str]:
        query = sa.select(turns.c.id).where(turns.c.scope_key == scope.key, turns.c.ended == ended)
        return [row.id for row in self.database.rows(query.order_by(turns.c.number))]

    @offloaded
    def handed_over(self, scope: Scope, turn_id: str) -> None:
        self._write(turns.delete().where(turns.c.scope_key == scope.key, turns.c.id == turn_id))

    @offloaded
    def notice(self, records: Sequence[Record]) -> None:
        """Skip these jobs in later sweeps until they change. An ended one comes up again later."""
        now, writes = clock.now(), []
        for job in records:
            again_at = now + min(max(now - job.ended_at, 60), _DAY) if job.ended_at else None
            seen = {"version": job.version, "again_at": again_at}
            add = insert(self.database, noticed).values(job_id=job.id, **seen)
            writes.append(add.on_conflict_do_update(index_elements=["job_id"], set_=seen))
        self._write(*writes)

    @offloaded
    def find(self, app: str, on_turn: bool, age: float, limit: int) -> list[tuple[Scope, bool]]:
        """Sessions with work of at least this age that nobody is doing, the longest wait first.

        The flag is true if the work is to hand turns to `on_turn`.
        """
        rows = self.database.rows(self._finding(app, on_turn, age, limit))
        found = [
            (Scope(app, text_of_column(user), text_of_column(session)), bool(suffix))
            for user, session, suffix, _ in rows
        ]
        return list(dict.fromkeys(found))

    @offloaded
    def erase(self, app: str, user: str, session: str | None) -> None:
        ids = {"app": app, "user_id": user, "session_id": session}
        self._write(
            *(
                table.delete().where(
                    *(
                        table.c[name] == column_text(id)
                        for name, id in ids.items()
                        if id is not None
                    )
                )
                for table in (inbox, turns)
            )
        )

    def tidy(self) -> None:
        """Delete the rows that have served their purpose."""
        long_ago = clock.now() - _DAY
        is_undelivered = sa.exists().where(jobs.c.id == noticed.c.job_id, ~jobs.c.delivered)
        self._write(
            inbox.delete().where(~_UNANSWERED, inbox.c.created_at < long_ago),
            leases.delete().where(leases.c.changed_at < long_ago, leases.c.expires_at < long_ago),
            noticed.delete().where(~is_undelivered),
        )

    def _write(self, *statements: sa.Executable) -> None:
        if statements:
            with self._begin() as transaction:
                for statement in statements:
                    transaction.connection.execute(statement)


def _finding(database: Database, app: str, on_turn: bool, age: float, limit: int) -> sa.Executable:
    def among(table: sa.Table, since: Any, *where: Any, suffix: str = "") -> Any:
        is_busy = sa.exists().where(
            leases.c.key == table.c.scope_key + suffix,
            is_held(database) | (leases.c.retry_at > NOW),
        )
        ids = (table.c.user_id, table.c.session_id)
        return (
            sa.select(*ids, sa.literal(suffix).label("suffix"), sa.func.min(since).label("at"))
            .where(table.c.app == column_text(app), since <= NOW - age, ~is_busy, *where)
            .group_by(*ids)
        )

    kinds = [among(inbox, inbox.c.created_at, _UNANSWERED)]
    if on_turn:
        is_noticed = sa.exists().where(
            noticed.c.job_id == jobs.c.id,
            noticed.c.version >= jobs.c.version,
            noticed.c.again_at.is_(None) | (noticed.c.again_at > NOW),
        )
        kinds += [
            among(jobs, jobs.c.changed_at, jobs.c.has_news, ~is_noticed),
            among(turns, turns.c.created_at, ~turns.c.ended),
            among(turns, turns.c.created_at, turns.c.ended, suffix=ON_TURN),
        ]
    return sa.union_all(*kinds).order_by("at").limit(limit)


def _row(scope: Scope, id: str) -> dict[str, Any]:
    app, user, session = map(column_text, scope)
    ids = {"scope_key": scope.key, "app": app, "user_id": user, "session_id": session}
    return {"id": id, "created_at": clock.now(), **ids}
