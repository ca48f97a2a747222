"""Reads jobs. `transaction.py` writes them."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import sqlalchemy as sa

from .._core.journal import Entry
from .._core.offloading import offloaded
from .._core.queries import Change, Filter
from .._core.record import FINAL, Activity, File, Record, Scope
from .._core.stored import readable
from .._core.values import to_bytes
from . import feed
from .database import Database
from .rows import CLAIMED, RECORD, column_text, decode, matching, text_of_column
from .tables import blobs, jobs, meta, processes
from .transaction import EMITTED, Transaction, file_blob, read_entries

_BATCH = 500
_GET = sa.select(*RECORD).where(jobs.c.id == sa.bindparam("job_id"))
_UNDELIVERED = (
    sa.select(*RECORD)
    .where(jobs.c.scope_key == sa.bindparam("key"), ~jobs.c.delivered)
    .order_by(jobs.c.created_at)
)
_BLOBS = sa.select(blobs.c.job_id, blobs.c.name, blobs.c.data).where(
    blobs.c.job_id.in_(sa.bindparam("ids", expanding=True)),
    blobs.c.name.in_(sa.bindparam("names", expanding=True)),
)
_AGENDA = sa.union_all(
    sa.select(jobs.c.queue, sa.func.min(jobs.c.queued_at))
    .where(jobs.c.queue.is_not(None))
    .group_by(jobs.c.queue),
    sa.select(sa.null(), sa.func.min(jobs.c.due_at)).where(jobs.c.due_at.is_not(None)),
)
_REPORT = (
    jobs.update()
    .where(
        jobs.c.id == sa.bindparam("job"),
        jobs.c.ticket == sa.bindparam("held"),
        jobs.c.progress_serial < sa.bindparam("serial"),
    )
    .values(progress=sa.bindparam("text"), progress_serial=sa.bindparam("serial"))
)
# One statement, so that a process that freezes cannot do so in the middle of it.
_REPORT_ALL = sa.text(
    "UPDATE longrun_jobs SET progress = new.text, progress_serial = new.serial "
    "FROM json_to_recordset(CAST(:rows AS json)) new(job text, held text, serial bigint, "
    "text text) WHERE id = new.job AND ticket = new.held AND progress_serial < new.serial"
)


class Inputs(NamedTuple):
    """What a job was started with, as JSON."""

    args: bytes
    private: bytes


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.name = database.name
        self.origin = secrets.token_hex(6)

    @contextmanager
    def write(self, scope: Scope | None = None) -> Iterator[Transaction]:
        """A transaction. With a `scope`, no other can start a job in that session until it ends."""
        with self.database.write(int(scope.key[:7], 16) if scope else None) as connection:
            transaction = Transaction(connection)
            yield transaction
            transaction.write_wakeups()
            self._announce(connection, transaction.notices)

    def _announce(self, connection: sa.Connection, notices: Sequence[Change]) -> None:
        feed.announce(connection, [each._replace(origin=self.origin) for each in notices])

    def secret(self) -> bytes:
        return bytes.fromhex(self.database.rows(sa.select(meta.c.secret))[0].secret)

    def get(self, job_id: str) -> Record | None:
        rows = self.database.rows(_GET, job_id=job_id)
        return decode(rows[0]) if rows else None

    def inputs(self, record: Record) -> Inputs:
        """A job's stored inputs. A missing one is empty, which its reader reports as damaged."""
        found = self.blobs.blocking([record.id], "args", "private")
        private = found.get((record.id, "private"), b"") if record.inputs.has_private else b"{}"
        return Inputs(found.get((record.id, "args"), b""), private)

    @offloaded
    def get_many(self, job_ids: Sequence[str]) -> list[Record]:
        return [job for ids in _batches(job_ids) for job in self.find.blocking(Filter(ids=ids))]

    def undelivered(self, scope: Scope) -> list[Record]:
        return [decode(row) for row in self.database.rows(_UNDELIVERED, key=scope.key)]

    @offloaded
    def find(self, which: Filter, newest: int | None = None) -> list[Record]:
        """Matching records, oldest first."""
        query = sa.select(*RECORD).where(*matching(which)).order_by(jobs.c.created_at.desc())
        if self.database.is_sqlite:  # In virtual time, many jobs are made at one instant.
            query = query.order_by(sa.text("rowid DESC"))
        return [decode(row) for row in reversed(self.database.rows(query.limit(newest)))]

    @offloaded
    def search(self, which: Filter, words: Sequence[str], skip: int, limit: int) -> list[Record]:
        """Matching records that have all the words: open ones first, and the newest first."""
        rows: list[Any] = []
        for is_final in (False, True):
            query = sa.select(*RECORD).where(*matching(which), *matching(Filter(final=is_final)))
            query = query.where(*map(self._has_word, words))
            query = query.order_by(jobs.c.created_at.desc(), jobs.c.id)
            rows += self.database.rows(query.limit(skip + limit - len(rows)))
        return [decode(row) for row in rows[skip:]]

    def _has_word(self, word: str) -> sa.ColumnElement[bool]:
        """Whether a job's id, tool, user, arguments or error has the word.

        A to Z match in either case.
        """

        def text(data: Any) -> Any:
            is_sqlite = self.database.is_sqlite
            return sa.func.lower(
                sa.cast(data, sa.Text) if is_sqlite else sa.func.encode(data, "escape")
            )

        find = sa.func.instr if self.database.is_sqlite else sa.func.strpos
        as_stored = sa.literal(to_bytes(word)[1:-1], sa.LargeBinary)
        in_args = sa.exists().where(
            blobs.c.job_id == jobs.c.id,
            blobs.c.name == "args",
            find(text(blobs.c.data), text(as_stored)) > 0,
        )
        columns = (jobs.c.id, jobs.c.name, jobs.c.user_id)
        in_columns = [each.icontains(column_text(word), autoescape=True) for each in columns]
        # The databases' JSON functions would fail the whole search on one damaged row.
        error_with_it = r'(?i)"error": "(?:[^"\\]|\\.)*' + re.escape(column_text(word))
        in_error = (jobs.c.state == "failed") & jobs.c.data.regexp_match(error_with_it)
        return sa.or_(*in_columns, in_args, in_error)

    def ids(self, which: Filter) -> list[str]:
        return [row.id for row in self.database.rows(sa.select(jobs.c.id).where(*matching(which)))]

    def inner_ids(self, scope: Scope) -> list[str]:
        """The jobs that inner agents have started for a conversation."""
        names_it = jobs.c.data.contains(f'"session": {json.dumps(scope.session)}', autoescape=True)
        query = sa.select(*RECORD).where(
            *matching(Filter(app=scope.app, user=scope.user)), names_it
        )
        records = map(decode, self.database.rows(query))
        return [record.id for record in records if record.caller.session == scope.session]

    @offloaded
    def count(self, states: Sequence[str]) -> dict[tuple[str, str], int]:
        """How many jobs there are of each tool in each of these states."""
        query = sa.select(jobs.c.name, jobs.c.state, sa.func.count()).where(
            jobs.c.state.in_(states)
        )
        rows = self.database.rows(query.group_by(jobs.c.name, jobs.c.state))
        return {(name, state): count for name, state, count in rows}

    @offloaded
    def count_ahead(self, record: Record, queue: str) -> dict[str, int]:
        """For each tenant, how many jobs have a slot of a queue, or wait in it before this one."""
        waiting = (jobs.c.queue == column_text(queue)) & (
            jobs.c.queued_at <= (record.run.queued_at or record.created_at)
        )
        holding = jobs.c.slot.is_not(None) & (jobs.c.function == column_text(record.function))
        if record.code.process_local:
            holding &= jobs.c.holder == record.run.worker
        tenants = sa.union_all(
            *(
                sa.select(jobs.c.tenant).where(each, jobs.c.id != record.id)
                for each in (waiting, holding)
            )
        ).subquery()
        query = sa.select(tenants.c.tenant, sa.func.count()).group_by(tenants.c.tenant)
        return {text_of_column(tenant): count for tenant, count in self.database.rows(query)}

    def processes(self) -> list[dict[str, Any]]:
        """The processes that run jobs, each with its description and its running jobs."""
        running = sa.select(jobs.c.holder, jobs.c.id).where(CLAIMED)
        held = self.database.rows(running)
        return [
            readable(row.description)
            | {"id": row.id, "beat_at": row.beat_at}
            | {"jobs": [job.id for job in held if job.holder == row.id]}
            for row in self.database.rows(sa.select(processes).order_by(processes.c.id))
        ]

    @offloaded
    def blobs(self, job_ids: Sequence[str], *names: str) -> dict[tuple[str, str], bytes]:
        """The blobs of these names for these jobs, keyed by job id and name."""
        return {
            (row.job_id, row.name): row.data
            for ids in _batches(job_ids)
            for row in self.database.rows(_BLOBS, ids=ids, names=names)
        }

    @offloaded
    def file(self, job_id: str, file: File) -> bytes | None:
        mine = (blobs.c.job_id == job_id) & blobs.c.name.startswith(file_blob(file))
        rows = self.database.rows(sa.select(blobs.c.data).where(mine).order_by(blobs.c.name))
        return b"".join(row.data for row in rows) if rows else None

    @offloaded
    def piece(self, job_id: str, file: File, number: int) -> bytes | None:
        """One piece of a file, or None after the last."""
        mine = (blobs.c.job_id == job_id) & (blobs.c.name == f"{file_blob(file)}:{number:06d}")
        return next(
            (row.data for row in self.database.rows(sa.select(blobs.c.data).where(mine))), None
        )

    @offloaded
    def entries(self, job_id: str) -> list[Entry]:
        with self.database.read() as connection:
            return read_entries(connection, job_id)

    def finding_keys(self, job_id: str) -> list[str]:
        its = (blobs.c.job_id == job_id) & blobs.c.name.startswith(EMITTED)
        rows = self.database.rows(sa.select(blobs.c.name).where(its))
        return [row.name.removeprefix(EMITTED) for row in rows]

    def report(self, updates: Sequence[tuple[Record, Activity]]) -> None:
        """Write the activity of running jobs, each only if its attempt still holds the ticket."""
        rows = [
            {"job": job.id, "held": job.run.ticket, "serial": new.serial, "text": new.encode()}
            for job, new in updates
        ]
        notices = [Change("activity", job.scope.key, job.id, new.serial) for job, new in updates]
        with self.database.write() as connection:
            if self.database.is_sqlite:
                connection.execute(_REPORT, rows)
            else:
                # NOTIFY makes commits take turns, so this one must not wait for the disk.
                connection.exec_driver_sql("SET LOCAL synchronous_commit = off")
                connection.execute(_REPORT_ALL, {"rows": json.dumps(rows)})
            self._announce(connection, notices)

    def agenda(self) -> tuple[list[str], float | None]:
        """The queues that jobs wait in, the longest wait first, and the next due time."""
        times = dict(self.database.rows(_AGENDA))
        due_at = times.pop(None)
        return [text_of_column(each) for each in sorted(times, key=lambda q: times[q] or 0)], due_at

    def due(self, now: float) -> list[str]:
        query = sa.select(jobs.c.id).where(jobs.c.due_at <= now).order_by(jobs.c.due_at)
        return [row.id for row in self.database.rows(query.limit(100))]

    def changed_since(self, at: float) -> list[Change]:
        """Rebuild the notices that may have been lost since then."""
        columns = (jobs.c.scope_key, jobs.c.id, jobs.c.version, jobs.c.progress_serial)
        query = sa.union(
            sa.select(*columns).where(jobs.c.changed_at >= at),
            sa.select(*columns).where(CLAIMED),
        )
        return [
            change
            for key, job_id, version, serial in self.database.rows(query)
            for change in (
                Change("job", key, job_id, version),
                Change("activity", key, job_id, serial),
            )
        ]

    @offloaded
    def prunable(self, which: Filter) -> list[str]:
        """The matching jobs that have ended, and that no process still works on."""
        query = sa.select(jobs.c.id).where(
            *matching(which), jobs.c.state.in_(FINAL), jobs.c.settled
        )
        return [row.id for row in self.database.rows(query)]


def _batches(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (ids[start : start + _BATCH] for start in range(0, len(ids), _BATCH))
