"""The change feed: how one process learns of another's writes.

On PostgreSQL it is LISTEN and NOTIFY. On SQLite, which has one writer at a time, it is a numbered
table that each process polls.
"""

import json
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import sqlalchemy as sa

from .._core.queries import Change
from .database import Database
from .tables import changes

_CHANNEL = "longrun"
_NOTIFICATION_BYTES = 8000
_POLL_SECONDS = 0.025
_READ_SECONDS = 0.25
_KEEP_SECONDS = 60
_NOTIFY = sa.text(f"SELECT pg_notify('{_CHANNEL}', each) FROM unnest(CAST(:all AS text[])) each")
_APPEND = changes.insert()
_SINCE = f"SELECT number, notices FROM {changes.name} WHERE number > ? ORDER BY number"


def announce(connection: sa.Connection, notices: Sequence[Change]) -> None:
    """Send notices to every process, this one included, if the transaction commits."""
    if not notices:
        return
    if connection.dialect.name == "sqlite":
        row = {"at": time.time(), "notices": json.dumps(notices)}
        number = connection.execute(_APPEND, row).lastrowid
        if number % 500 == 0:
            old = changes.c.at < time.time() - _KEEP_SECONDS
            connection.execute(changes.delete().where(old, changes.c.number < number))
    else:
        connection.execute(_NOTIFY, {"all": _notifications(notices)})


def _notifications(notices: Sequence[Change]) -> list[str]:
    text = json.dumps(notices)
    half = len(notices) // 2
    if len(text) < _NOTIFICATION_BYTES or not half:
        return [text]
    return _notifications(notices[:half]) + _notifications(notices[half:])


def _parse(text: str) -> list[Change]:
    return [Change(*each[: len(Change._fields)]) for each in json.loads(text)]


class PolledFeed:
    def __init__(self, database: Database) -> None:
        self._database = database
        with database.read() as connection:
            self._seen = connection.scalar(sa.select(sa.func.max(changes.c.number))) or 0

    def read(self) -> list[Change]:
        """Wait a moment for notices."""
        time.sleep(_POLL_SECONDS)
        rows = self._database.poll(_SINCE, self._seen)
        if rows:
            self._seen = rows[-1][0]
        return [change for _, notices in rows for change in _parse(notices)]

    def close(self) -> None:
        pass


class NotifiedFeed:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._stack = ExitStack()
        self._listener: Any = None
        self._listen()

    def _listen(self) -> None:
        self._demotions = self._database.demotions
        with ExitStack() as stack, self._database.translating_errors():
            connection = self._database.hold_connection(stack)
            connection.exec_driver_sql(f"LISTEN {_CHANNEL}")
            self._listener = connection.connection.driver_connection
            self._stack = stack.pop_all()

    def read(self) -> list[Change]:
        import psycopg

        if self._demotions != self._database.demotions:
            self.close()
        if self._listener is None:
            self._listen()
            return [Change("resync")]
        try:
            arrived = list(self._listener.notifies(timeout=_READ_SECONDS, stop_after=1))
        except psycopg.Error as error:
            self.close()
            raise self._database.unavailable(error) from None
        return [change for each in arrived for change in _parse(each.payload)]

    def close(self) -> None:
        self._listener = None
        self._stack.close()


def open_feed(database: Database) -> PolledFeed | NotifiedFeed:
    return PolledFeed(database) if database.is_sqlite else NotifiedFeed(database)
