"""Leases: which process may write to a session at the moment."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

import sqlalchemy as sa

from .._core import clock
from .._core.clock import timing
from .._core.offloading import offloaded
from .._core.queries import Change
from .database import Database, insert
from .tables import inbox, leases, processes
from .transaction import Transaction

_WANTED_SECONDS = 2

#: This process's time when a statement is run.
NOW = sa.bindparam("now", callable_=clock.now, type_=sa.Double)
_SERVER_TIME = sa.cast(sa.extract("epoch", sa.func.clock_timestamp()), sa.Double)
_KEY, _ME, _PROCESS = (sa.bindparam(name, type_=sa.Text) for name in ("id", "me", "my_process"))
_KEYS = sa.bindparam("ids", expanding=True, type_=sa.Text)
_HOLDERS = sa.bindparam("holders", expanding=True, type_=sa.Text)

#: Begins a transaction whose notices reach this process too.
Begin = Callable[[], AbstractContextManager[Transaction]]


def is_held(database: Database) -> sa.ColumnElement[bool]:
    is_alive = leases.c.process.is_(None) | leases.c.process.in_(sa.select(processes.c.id))
    return leases.c.holder.is_not(None) & (leases.c.expires_at > shared_time(database)) & is_alive


def shared_time(database: Database) -> sa.ColumnElement[Any]:
    """The time by which leases and rate windows end.

    It is the server's, as replicas' clocks differ.
    """
    return NOW if database.is_sqlite else _SERVER_TIME


class Leases:
    """A lease's key is `Scope.key`, with a suffix for the lease on handing turns to `on_turn`."""

    def __init__(self, database: Database, begin: Begin) -> None:
        self.database = database
        self._begin = begin
        # Every turn uses these, and building a statement takes longer than running it.
        now = shared_time(database)
        this = leases.update().where(leases.c.key == _KEY)
        held = this.where(leases.c.holder == _ME)
        listed = sa.select(processes.c.id).where(processes.c.id == _PROCESS).scalar_subquery()
        expires_at = now + timing.lease_seconds
        mine = {"holder": _ME, "process": listed, "expires_at": expires_at, "wanted_until": 0}
        is_free = leases.c.holder.is_(None) | (leases.c.holder == _ME)
        is_waiting = (inbox.c.scope_key == leases.c.key) & (inbox.c.tries == 0)
        has_message = sa.exists().where(is_waiting).correlate(leases)
        changed = {"version": sa.bindparam("new_version"), "changed_at": NOW}
        self._take = (
            insert(database.dialect, leases)
            .values(key=_KEY, **mine)
            .on_conflict_do_update(index_elements=["key"], set_=mine, where=is_free)
            .returning(leases.c.key)
        )
        self._take_over = this.where(~is_held(database)).values(mine).returning(leases.c.key)
        self._want = this.values(wanted_until=now + _WANTED_SECONDS)
        self._renew = (
            leases.update()
            .where(leases.c.key.in_(_KEYS), leases.c.holder.in_(_HOLDERS))
            .values(expires_at=expires_at)
            .returning(leases.c.holder, (leases.c.wanted_until > now) | has_message)
        )
        self._announce = held.values(changed)
        self._release = held.values(holder=None, process=None, **changed)

    def take(
        self, key: str, holder: str, process: str, urgent: bool
    ) -> Literal["taken", "taken over", "refused"]:
        """Try to take a lease.

        If it is held and this is `urgent`, its holder is asked to end its wait.
        """
        values = {"id": key, "me": holder, "my_process": process}
        with self._begin() as transaction:
            if transaction.connection.scalar(self._take, values):
                return "taken"
            if transaction.connection.scalar(self._take_over, values):
                return "taken over"
            if urgent:
                transaction.connection.execute(self._want, {"id": key})
                transaction.notices.append(Change("session", key))
        return "refused"

    def renew(self, keys: dict[str, str]) -> dict[str, bool]:
        """Renew leases, given as keys by holder.

        For each that is still held, says whether a message waits.
        """
        values = {"ids": list(keys.values()), "holders": list(keys)}
        with self._begin() as transaction:
            rows = transaction.connection.execute(self._renew, values).all()
        return {holder: bool(is_wanted) for holder, is_wanted in rows}

    @offloaded
    def announce(self, key: str, holder: str, version: int) -> None:
        """Tell the session's readers that it has changed."""
        values = {"id": key, "me": holder, "new_version": version}
        with self._begin() as transaction:
            transaction.connection.execute(self._announce, values)
            transaction.notices.append(Change("session", key, "", version))

    def release(self, key: str, holder: str, version: int) -> None:
        values = {"id": key, "me": holder, "new_version": version}
        with self._begin() as transaction:
            transaction.connection.execute(self._release, values)
            transaction.notices.append(Change("session", key, "", version))

    def changed_since(self, at: float) -> list[Change]:
        """Rebuild the notices that may have been lost since then."""
        query = sa.select(leases.c.key, leases.c.version).where(leases.c.changed_at >= at)
        rows = self.database.rows(query)
        return [Change("session", key, "", version) for key, version in rows]
