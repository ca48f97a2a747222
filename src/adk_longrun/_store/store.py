"""Reads jobs. `transaction.py` writes them."""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import sqlalchemy as sa

from .._model.errors import JobNotFound
from .._model.journal import Entry
from .._model.offloading import offloaded
from .._model.queries import Change, Filter
from .._model.record import FINAL, Activity, File, Record, Scope
from .._model.stored import readable
from .._model.values import to_bytes
from . import feed
from .database import Database
from .rows import (
    CLAIMED,
    RECORD,
    changing_columns,
    column_text,
    decode,
    matching,
    notice_of,
    text_of_column,
)
from .tables import blobs, jobs, meta, processes
from .transaction import EMITTED, Transaction, file_blob, read_entries

_BATCH = 500
_GET = sa.select(*RECORD).where(jobs.c.id == sa.bindparam("job_id"))
_GET_WITH_INPUTS = _GET.add_columns(
    *(
        sa.select(blobs.c.data).where(blobs.c.job_id == jobs.c.id, blobs.c.name == name).label(name)
        for name in ("args", "private")
    )
)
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
    sa.select(jobs.c.stage, jobs.c.function, sa.cast(sa.null(), sa.Double))
    .where(jobs.c.stage.is_not(None))
    .distinct(),
    sa.select(sa.null(), sa.null(), sa.func.min(jobs.c.due_at)).where(jobs.c.due_at.is_not(None)),
)
_SWAP = jobs.update().where(
    jobs.c.id == sa.bindparam("job"),
    jobs.c.version == sa.bindparam("known"),
    jobs.c.claimed_ticket.is_not_distinct_from(sa.bindparam("ticket")),
    jobs.c.progress_serial <= sa.bindparam("serial"),
)
_SWAP_AND_NOTIFY = _SWAP.returning(feed.NOTIFY_ONE)
_REPORT = (
    jobs.update()
    .where(
        jobs.c.id == sa.bindparam("job"),
        jobs.c.claimed_ticket == sa.bindparam("ticket"),
        jobs.c.progress_serial < sa.bindparam("serial"),
    )
    .values(progress=sa.bindparam("text"), progress_serial=sa.bindparam("serial"))
)
# One statement, so that a process that freezes cannot do so in the middle of it.
_REPORT_ALL = sa.text(
    "UPDATE longrun_jobs SET progress = new.text, progress_serial = new.serial "
    "FROM json_to_recordset(CAST(:rows AS json)) new(job text, ticket text, serial bigint, "
    "text text) WHERE id = new.job AND claimed_ticket = new.ticket AND progress_serial < new.serial"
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
        """With a `scope`, it keeps others from starting jobs in that conversation."""
        with self.database.write(int(scope.key[:7], 16) if scope else None) as connection:
            transaction = Transaction(self.database, connection, self.origin)
            yield transaction
            self._announce(connection, transaction.unsent())

    def swap(self, before: Record, record: Record) -> Record | None:
        """Save a change that was made with no lock. None if `before` is out of date."""
        saved = record.but(version=before.version + 1)
        notices = [notice_of(saved)._replace(origin=self.origin)]
        row = changing_columns(saved)
        row |= {"job": record.id, "known": before.version, "serial": record.activity.serial}
        row["ticket"] = before.ticket if before.claimed else None
        if self.database.is_sqlite:
            with self.database.write() as connection:
                if is_saved := connection.execute(_SWAP, row).rowcount:
                    feed.announce(connection, notices)
        else:
            is_saved = len(self.database.rows(_SWAP_AND_NOTIFY, **row, notices=json.dumps(notices)))
        return saved if is_saved else None

    def _announce(self, connection: sa.Connection, notices: Sequence[Change]) -> None:
        feed.announce(connection, [each._replace(origin=self.origin) for each in notices])

    def secret(self) -> bytes:
        return bytes.fromhex(self.database.rows(sa.select(meta.c.secret))[0].secret)

    def get(self, job_id: str) -> Record | None:
        rows = self.database.rows(_GET, job_id=job_id)
        return decode(rows[0]) if rows else None

    def get_with_inputs(self, job_id: str) -> tuple[Record, Inputs]:
        """Inputs that are missing are given as empty, which reads as damaged."""
        for row in self.database.rows(_GET_WITH_INPUTS, job_id=job_id):
            record = decode(row)
            private = row.private if record.has_private else b"{}"
            return record, Inputs(row.args or b"", private or b"")
        raise JobNotFound.named(job_id)

    @offloaded
    def get_many(self, job_ids: Sequence[str]) -> list[Record]:
        return [job for ids in _batches(job_ids) for job in self.find.blocking(Filter(ids=ids))]

    def undelivered(self, scope: Scope) -> list[Record]:
        return [decode(row) for row in self.database.rows(_UNDELIVERED, key=scope.key)]

    @offloaded
    def find(self, which: Filter, newest: int | None = None) -> list[Record]:
        """Matching records, oldest first."""
        query = sa.select(*RECORD).where(*matching(which)).order_by(jobs.c.created_at.desc())
        return [decode(row) for row in reversed(self.database.rows(query.limit(newest)))]

    @offloaded
    def search(self, which: Filter, words: Sequence[str], skip: int, limit: int) -> list[Record]:
        """Matching records that have all the words: open ones first, and the newest first."""
        query = sa.select(*RECORD).where(*matching(which), *map(self._has_word, words))
        query = query.order_by(jobs.c.state.in_(FINAL), jobs.c.created_at.desc(), jobs.c.id)
        return [decode(row) for row in self.database.rows(query.offset(skip).limit(limit))]

    def _has_word(self, word: str) -> sa.ColumnElement[bool]:
        """In a job's id, tool, user or arguments. The letters A to Z match in either case."""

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
        return sa.or_(*(c.icontains(column_text(word), autoescape=True) for c in columns), in_args)

    def ids(self, which: Filter) -> list[str]:
        return [row.id for row in self.database.rows(sa.select(jobs.c.id).where(*matching(which)))]

    def inner_ids(self, scope: Scope) -> list[str]:
        """The jobs that inner agents have started for a conversation."""
        names_it = jobs.c.record.contains(
            f'"session": {json.dumps(scope.session)}', autoescape=True
        )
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

    def processes(self) -> list[dict[str, Any]]:
        """Those that run jobs, each as it describes itself and with its running jobs."""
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
        """Keyed by job and name."""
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
        """None after the file's last."""
        mine = (blobs.c.job_id == job_id) & (blobs.c.name == f"{file_blob(file)}:{number:06d}")
        return next(
            (row.data for row in self.database.rows(sa.select(blobs.c.data).where(mine))), None
        )

    @offloaded
    def entries(self, job_id: str) -> list[Entry]:
        with self.database.read() as connection:
            return read_entries(connection, job_id)

    @offloaded
    def finding_keys(self, job_id: str) -> list[str]:
        its = (blobs.c.job_id == job_id) & blobs.c.name.startswith(EMITTED)
        rows = self.database.rows(sa.select(blobs.c.name).where(its))
        return [row.name.removeprefix(EMITTED) for row in rows]

    def report(self, updates: Sequence[tuple[Record, Activity]]) -> list[Change]:
        """Write the activity of running jobs, each only if its attempt still holds the ticket."""
        rows = [
            {"job": job.id, "ticket": job.ticket, "serial": new.serial, "text": new.encode()}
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
        return notices

    def agenda(self) -> tuple[dict[str, set[str]], float | None]:
        """The functions that have jobs at each stage, and the next due time."""
        rows, functions = self.database.rows(_AGENDA), defaultdict(set)
        for stage, function, _ in rows:
            if stage:
                functions[stage].add(text_of_column(function))
        return functions, next(due_at for stage, _, due_at in rows if stage is None)

    def waiting(self, function: str, stage: str) -> Iterator[Record]:
        """A function's jobs at one stage, those that have waited longest first."""
        query = sa.select(*RECORD).where(
            jobs.c.stage == stage, jobs.c.function == column_text(function)
        )
        return map(decode, self.database.rows(query.order_by(jobs.c.queued_at).limit(_BATCH)))

    def due(self, now: float) -> list[str]:
        query = sa.select(jobs.c.id).where(jobs.c.due_at <= now).order_by(jobs.c.due_at)
        return [row.id for row in self.database.rows(query.limit(100))]

    def changed_since(self, at: float) -> list[Change]:
        """Stands in for the notices that may have been lost since then."""
        columns = (jobs.c.scope_key, jobs.c.id, jobs.c.version, jobs.c.progress_serial)
        query = sa.union(
            sa.select(*columns).where(jobs.c.changed_at >= at),
            sa.select(*columns).where(jobs.c.state == "running"),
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
