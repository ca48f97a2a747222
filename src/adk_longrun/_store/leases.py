"""Leases: which one of several processes may write to a session for now."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from .._model import clock
from .._model.queries import Change
from .database import Database
from .tables import inbox, leases, processes
from .transaction import Transaction

SECONDS = 10
_WANTED_SECONDS = 2
_LONGEST_BACKOFF_SECONDS = 300

_SERVER_TIME = sa.cast(sa.extract("epoch", sa.func.clock_timestamp()), sa.Double)

#: Begins a transaction whose notices reach this process too.
Begin = Callable[[], AbstractContextManager[Transaction]]


def insert(database: Database, table: sa.Table) -> Any:
    """An INSERT that can say what to do on a conflict."""
    return (sqlite if database.is_sqlite else postgresql).insert(table)


class Leases:
    """A key is a scope's, with a suffix for any lease but that on the session itself."""

    def __init__(self, database: Database, begin: Begin) -> None:
        self._database, self._begin = database, begin

    def _now(self) -> sa.ColumnElement[float]:
        """Replicas' clocks may differ, so a server's own says when a lease ends."""
        return sa.literal(clock.now()) if self._database.is_sqlite else _SERVER_TIME

    def is_held(self) -> sa.ColumnElement[bool]:
        is_alive = leases.c.process.is_(None) | leases.c.process.in_(sa.select(processes.c.id))
        return leases.c.holder.is_not(None) & (leases.c.expires_at > self._now()) & is_alive

    def take(
        self, key: str, holder: str, process: str, urgent: bool
    ) -> Literal["taken", "taken over", "refused"]:
        """If it is refused and `urgent`, its holder is asked to cut a wait short."""
        mine = {
            "holder": holder,
            "process": sa.select(processes.c.id).where(processes.c.id == process).scalar_subquery(),
            "expires_at": self._now() + SECONDS,
            "changed_at": clock.now(),
            "wanted_until": 0,
        }
        is_free = leases.c.holder.is_(None) | (leases.c.holder == holder)
        take = insert(self._database, leases).values(key=key, **mine)
        take = take.on_conflict_do_update(index_elements=["key"], set_=mine, where=is_free)
        this = leases.update().where(leases.c.key == key)
        with self._begin() as transaction:
            if _changes_a_row(transaction, take):
                return "taken"
            if _changes_a_row(transaction, this.where(~self.is_held()).values(mine)):
                return "taken over"
            if urgent:
                transaction.connection.execute(
                    this.values(wanted_until=self._now() + _WANTED_SECONDS)
                )
                transaction.notices.append(Change("session", key))
        return "refused"

    def renew(self, key: str, holder: str, version: int | None) -> tuple[bool, bool]:
        """Says whether it is still held, and whether a message is waiting for it.

        A `version` announces that the session has changed.
        """
        has_mail = sa.exists().where(inbox.c.scope_key == key, inbox.c.tries == 0)
        renew = (
            leases.update()
            .where(leases.c.key == key, leases.c.holder == holder)
            .values(expires_at=self._now() + SECONDS)
            .returning((leases.c.wanted_until > self._now()) | has_mail)
        )
        with self._begin() as transaction:
            wanted = transaction.connection.scalar(_announcing(transaction, renew, key, version))
        return wanted is not None, bool(wanted)

    def release(self, key: str, holder: str, version: int) -> None:
        release = leases.update().where(leases.c.key == key, leases.c.holder == holder)
        release = release.values(holder=None, process=None)
        with self._begin() as transaction:
            transaction.connection.execute(_announcing(transaction, release, key, version))

    def note_outcome(self, key: str, failed: bool) -> None:
        """After a failure the work under this lease is left alone, for twice as long each time."""
        this = leases.c.key == key
        with self._begin() as transaction:
            so_far = transaction.connection.scalar(sa.select(leases.c.failures).where(this)) or 0
            if failed or so_far:
                pause = min(2 ** min(so_far, 10), _LONGEST_BACKOFF_SECONDS) if failed else 0
                outcome = {"failures": so_far + 1 if failed else 0, "retry_at": clock.now() + pause}
                add = insert(self._database, leases).values(
                    key=key, changed_at=clock.now(), **outcome
                )
                transaction.connection.execute(
                    add.on_conflict_do_update(index_elements=["key"], set_=outcome)
                )

    def changed_since(self, at: float) -> list[Change]:
        """Stands in for the notices that may have been lost since then."""
        query = sa.select(leases.c.key, leases.c.version).where(leases.c.changed_at >= at)
        with self._database.read() as connection:
            return [
                Change("session", key, "", version) for key, version in connection.execute(query)
            ]


def _changes_a_row(transaction: Transaction, statement: Any) -> bool:
    return transaction.connection.scalar(statement.returning(leases.c.key)) is not None


def _announcing(transaction: Transaction, update: Any, key: str, version: int | None) -> Any:
    if version is None:
        return update
    transaction.notices.append(Change("session", key, "", version))
    return update.values(version=version, changed_at=clock.now())
