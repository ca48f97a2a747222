"""Brings a store of an earlier format up to date, in one transaction.

The new table of jobs takes the old name and has other columns. So whatever a process of an old
release then reads or writes there fails.
"""

import os
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import sqlalchemy as sa

from ..._core.ids import JOB_ID
from ..._core.queries import ON_TURN
from ..._core.record import SHARED_APP, SHARED_USER, Record, Scope
from ..._core.stored import UNREADABLE
from ..database import Database
from ..dbos_queue import DbosQueue
from ..liveness import Locks
from ..queue import new_place
from ..rows import changing_columns, fixed_columns, text_of_column
from ..tables import FORMAT, TABLES, inbox, jobs, meta, new_meta, processes, schema, turns
from ..transaction import Transaction
from . import format1, format2, format3

_PAGE = sa.text("SELECT * FROM longrun_old_jobs WHERE id > :after ORDER BY id LIMIT 20")
_OWNER = sa.text("SELECT app, user_id, session_id FROM longrun_old_jobs WHERE id = :id")


class Reader(Protocol):
    def job(self, row: Any) -> Record: ...

    def damaged(self, row: Any) -> Record: ...


def refuse_if_in_use(
    database: Database, connection: sa.Connection, locks: Locks, found: int
) -> list[str]:
    """Refuse if the old release still runs.

    Returns the ids of its processes, which are all dead.
    """
    listed = list(connection.exec_driver_sql("SELECT id FROM longrun_processes").scalars())
    alive = set(listed) - locks.free(connection, listed)
    if alive:
        raise database.refusal(
            f"has format {found}, and cannot be upgraded while the old release runs jobs on it "
            f"({len(alive)} of its processes). Stop its workers and agents, then start this again"
        )
    return listed


def upgrade(database: Database, locks: Locks, queue: DbosQueue, found: int) -> None:
    """Migrate the store. If the process is killed halfway, nothing has changed."""
    with database.write() as connection:
        if not database.is_sqlite:
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 60000")
            connection.exec_driver_sql(f"LOCK TABLE {', '.join(sorted(TABLES[found]))}")
        dead = refuse_if_in_use(database, connection, locks, found)
        _change_tables(connection, found, dead)
        transaction = Transaction(connection)
        readers: dict[int, Reader] = {
            1: format1.Reader(transaction),
            2: format2.Reader(transaction),
            3: format3.Reader(),
        }
        waiting = _copy_jobs(transaction, readers[found])
        connection.exec_driver_sql("DROP TABLE longrun_old_jobs")
        _fill_queues(transaction, queue, waiting)
        _wake_sessions(transaction)
    if database.is_sqlite:
        _make_private(database.name)


def _change_tables(connection: sa.Connection, found: int, dead: list[str]) -> None:
    run = connection.exec_driver_sql
    run("CREATE TABLE longrun_old_jobs AS SELECT * FROM longrun_jobs")
    run("CREATE UNIQUE INDEX longrun_old_jobs_id ON longrun_old_jobs (id)")
    dropped = TABLES[1] if found == 1 else {jobs.name, "longrun_leases", "longrun_noticed"}
    for table in sorted(dropped):
        run(f"DROP TABLE {table}")
    run("DROP INDEX IF EXISTS ix_longrun_inbox_app")
    schema.create_all(connection)
    # With no beat, a process's jobs are taken over at once.
    if found == 1:
        connection.execute(new_meta())
        for process_id in dead:
            row = {"id": process_id, "beat_at": 0, "leaving": False, "description": "{}"}
            connection.execute(processes.insert(), row)
    else:
        connection.execute(meta.update().values(format=FORMAT))
        connection.execute(processes.update().values(beat_at=0))
    if found == 2:
        run("ALTER TABLE longrun_signals ADD COLUMN topic TEXT")


def _copy_jobs(transaction: Transaction, reader: Reader) -> list[str]:
    """Gives the ids of the jobs that wait for a process, the longest wait first."""
    connection = transaction.connection
    after = ""
    waiting = []
    while page := connection.execute(_PAGE, {"after": after}).all():
        for row in page:
            try:
                record = reader.job(row)
                texts = {}
            except UNREADABLE:
                record = reader.damaged(row)
                texts = {"data": row.record, "progress": "{}"}
            record = record.but(version=row.version, tenant=_tenant(connection, record.scope))
            connection.execute(
                jobs.insert(), fixed_columns(record) | changing_columns(record) | texts
            )
            if record.is_runnable and not record.code.process_local:
                waiting.append((record.run.queued_at or record.created_at, record.id))
            if record.has_news:
                transaction.wake(record.scope)
            after = row.id
    return [job_id for _, job_id in sorted(waiting)]


def _tenant(connection: sa.Connection, scope: Scope) -> str:
    """The user. An inner agent's job had none, but its session's id names the job that asked."""
    if (scope.app, scope.user) == (SHARED_APP, SHARED_USER):
        for job_id in JOB_ID.findall(scope.session):
            outer = connection.execute(_OWNER, {"id": job_id}).first()
            if outer:
                return _tenant(connection, Scope(*map(text_of_column, outer)))
    return scope.user


def _fill_queues(transaction: Transaction, queue: DbosQueue, waiting: list[str]) -> None:
    queue.clear(transaction)
    for job_id in waiting:
        record = transaction.lock(job_id)
        place = new_place(record)
        queue.put(transaction, place, record)
        transaction.save(record.with_run(place=place))
        time.sleep(0.001)  # DBOS keeps a queue's order to the millisecond.


def _wake_sessions(transaction: Transaction) -> None:
    def scope_of(row: Any) -> Scope:
        return Scope(*map(text_of_column, (row.app, row.user_id, row.session_id)))

    run = transaction.connection.execute
    for row in run(sa.select(turns)).all():
        transaction.wake(scope_of(row), suffix=ON_TURN if row.ended else "")
    senders = sa.select(inbox.c.app, inbox.c.user_id, inbox.c.session_id)
    for row in run(senders.where(inbox.c.content.is_not(None))).all():
        transaction.wake(scope_of(row), has_message=True)
    transaction.write_wakeups()


def _make_private(path: str) -> None:
    """A store that a group can write to is shared on purpose."""
    for file in (Path(path + suffix) for suffix in ("", "-wal", "-shm")):
        with suppress(OSError):
            if os.name == "posix" and not file.stat().st_mode & stat.S_IWGRP:
                file.chmod(0o600)
