"""The work that waits for a session: its inbox of messages, and the turns for `on_turn`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from .._core import clock
from .._core.errors import InboxFull
from .._core.offloading import offloaded
from .._core.queries import ON_TURN, Change
from .._core.record import Record, Scope
from .database import Database, insert
from .leases import Begin, is_held
from .rows import column_text, text_of_column
from .tables import inbox, leases, rates, turns, wakeups
from .wakeups import settle

MAX_WAITING_MESSAGES = 100
_DAY = 86400
_UNANSWERED = inbox.c.content.is_not(None)


class InboxMessage(NamedTuple):
    id: str
    content: str
    #: How many times it has been taken, counting this one.
    tries: int
    sent_at: float


class SessionWork:
    def __init__(self, database: Database, begin: Begin) -> None:
        self.database = database
        self._begin = begin
        is_busy = sa.exists().where(leases.c.key == wakeups.c.key, is_held(database))
        self._due = (
            sa.select(wakeups.c.key, wakeups.c.user_id, wakeups.c.session_id)
            .where(wakeups.c.app == sa.bindparam("app"), wakeups.c.due_at <= sa.bindparam("by"))
            .where(~is_busy)
            .order_by(wakeups.c.due_at)
            .limit(sa.bindparam("limit"))
        )
        self._due_with_message = self._due.where(wakeups.c.has_message)

    @offloaded
    def accept(self, scope: Scope, message_id: str, content: str) -> None:
        """Put a message in the session's inbox. One whose id has been seen before is dropped."""
        row = _row(scope, message_id) | {"content": content}
        add = (
            insert(self.database.dialect, inbox)
            .values(row)
            .on_conflict_do_nothing()
            .returning(inbox.c.id)
        )
        count = sa.select(sa.func.count()).where(inbox.c.scope_key == scope.key, _UNANSWERED)
        with self._begin() as transaction:
            if transaction.connection.scalar(add) is None:
                return
            if (transaction.connection.scalar(count) or 0) > MAX_WAITING_MESSAGES:
                raise InboxFull(
                    f"{MAX_WAITING_MESSAGES} messages are waiting in this session already."
                )
            transaction.wake(scope, has_message=True)
            transaction.notices.append(Change("session", scope.key))

    @offloaded
    def next_message(self, scope: Scope) -> InboxMessage | None:
        """Take the oldest message that has not been answered. Taking it counts as a try."""
        waiting = sa.select(inbox.c.number).where(inbox.c.scope_key == scope.key, _UNANSWERED)
        oldest = self.database.rows(waiting.order_by(inbox.c.number).limit(1))
        if not oldest:
            return None
        take = inbox.update().where(inbox.c.number == oldest[0].number, _UNANSWERED)
        take = take.values(tries=inbox.c.tries + 1)
        with self._begin() as transaction:
            taken = take.returning(inbox.c.id, inbox.c.content, inbox.c.tries, inbox.c.created_at)
            row = transaction.connection.execute(taken).first()
        return InboxMessage(*row) if row else None

    @offloaded
    def refund_try(self, scope: Scope, message_id: str) -> None:
        this = inbox.update().where(inbox.c.scope_key == scope.key, inbox.c.id == message_id)
        with self._begin() as transaction:
            transaction.connection.execute(
                this.where(inbox.c.tries > 1).values(tries=inbox.c.tries - 1)
            )

    @offloaded
    def answered(self, scope: Scope, message_id: str, for_on_turn: bool) -> None:
        this = inbox.update().where(inbox.c.scope_key == scope.key, inbox.c.id == message_id)
        with self._begin() as transaction:
            transaction.connection.execute(this.values(content=None))
            transaction.note_work_done(scope.key)
            if for_on_turn:
                add = insert(self.database.dialect, turns).on_conflict_do_nothing()
                transaction.connection.execute(add, _row(scope, message_id) | {"ended": True})
                transaction.wake(scope, suffix=ON_TURN)

    @offloaded
    def begin_turn(self, scope: Scope, new_id: str) -> str:
        """The id of the turn that a crash or an outage has left unended, or else `new_id`."""
        unended = self.turns.blocking(scope, ended=False)
        if unended:
            return unended[0]
        with self._begin() as transaction:
            transaction.connection.execute(turns.insert(), _row(scope, new_id) | {"ended": False})
            transaction.wake(scope)
        return new_id

    @offloaded
    def end_turn(self, scope: Scope) -> None:
        with self._begin() as transaction:
            its = turns.update().where(turns.c.scope_key == scope.key)
            transaction.connection.execute(its.values(ended=True))
            transaction.note_work_done(scope.key)
            transaction.wake(scope, suffix=ON_TURN)

    @offloaded
    def turns(self, scope: Scope, ended: bool) -> list[str]:
        query = sa.select(turns.c.id).where(turns.c.scope_key == scope.key, turns.c.ended == ended)
        return [row.id for row in self.database.rows(query.order_by(turns.c.number))]

    @offloaded
    def handed_over(self, scope: Scope, turn_id: str) -> None:
        with self._begin() as transaction:
            this = turns.delete().where(turns.c.scope_key == scope.key, turns.c.id == turn_id)
            transaction.connection.execute(this)

    @offloaded
    def rest(self, key: str, seen: Sequence[Record] = (), has_failed: bool = False) -> None:
        """Note that the session has nothing more to do for now.

        Sweeps skip the `seen` jobs until they change.
        """
        with self._begin() as transaction:
            versions = {job.id: job.version for job in seen}
            settle(transaction.connection, key, versions, has_failed)

    @offloaded
    def find(self, app: str, on_turn: bool, age: float, limit: int) -> list[tuple[Scope, bool]]:
        """Sessions with work of at least this age that nobody is doing, the longest wait first.

        Without `on_turn`, only messages count. The flag is true if the work is to hand turns to it.
        """
        query = self._due if on_turn else self._due_with_message
        rows = self.database.rows(query, app=column_text(app), by=clock.now() - age, limit=limit)
        return [
            (Scope(app, text_of_column(user), text_of_column(session)), key.endswith(ON_TURN))
            for key, user, session in rows
        ]

    @offloaded
    def erase(self, app: str, user: str, session: str | None) -> None:
        ids = {"app": app, "user_id": user, "session_id": session}
        with self._begin() as transaction:
            for table in (inbox, turns):
                theirs = [
                    table.c[key] == column_text(id) for key, id in ids.items() if id is not None
                ]
                gone = table.delete().where(*theirs).returning(table.c.scope_key)
                for key in transaction.connection.scalars(gone).all():
                    transaction.note_work_done(key)
                    transaction.note_work_done(key + ON_TURN)

    def prune(self) -> None:
        """Delete the rows that have served their purpose."""
        long_ago = clock.now() - _DAY
        with self._begin() as transaction:
            run = transaction.connection.execute
            run(inbox.delete().where(~_UNANSWERED, inbox.c.created_at < long_ago))
            run(
                leases.delete().where(
                    leases.c.changed_at < long_ago, leases.c.expires_at < long_ago
                )
            )
            run(rates.delete().where(rates.c.until < long_ago))


def _row(scope: Scope, id: str) -> dict[str, Any]:
    app, user, session = map(column_text, scope)
    ids = {"scope_key": scope.key, "app": app, "user_id": user, "session_id": session}
    return {"id": id, "created_at": clock.now(), **ids}
