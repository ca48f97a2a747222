"""Writes jobs. To write anything that is stored for a job, first lock the job's row."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import sqlalchemy as sa

from .._core.errors import JobError, JobNotFound
from .._core.ids import digest
from .._core.journal import Entry, StepEntry, decode_entry
from .._core.policy import RECENT_RUNS
from .._core.queries import Change, Filter
from .._core.record import File, Place, Record, Scope
from .._core.stored import UNREADABLE
from . import wakeups
from .database import insert
from .rows import RECORD, changing_columns, column_text, decode, fixed_columns, matching, notice_of
from .tables import blobs, jobs, journal, rates, signals


def _upserts(table: sa.Table, column: str) -> dict[str, sa.Executable]:
    inserts = {dialect: insert(dialect, table) for dialect in ("sqlite", "postgresql")}
    return {
        dialect: add.on_conflict_do_update(
            index_elements=list(table.primary_key), set_={column: add.excluded[column]}
        )
        for dialect, add in inserts.items()
    }


_JOB = sa.bindparam("job", type_=sa.Text)
_LOCK = sa.select(*RECORD).where(jobs.c.id == _JOB).with_for_update()
_OPEN_OR_THIS = sa.select(*RECORD).where(
    jobs.c.scope_key == sa.bindparam("key"), jobs.c.ended_at.is_(None) | (jobs.c.id == _JOB)
)
_RECENT_LENGTHS = (
    sa.select(jobs.c.worked_seconds)
    .where(jobs.c.worked_seconds.is_not(None))
    .where(*(jobs.c[name] == sa.bindparam(name) for name in ("function", "name", "app")))
    .order_by(jobs.c.ended_at.desc())
    .limit(RECENT_RUNS)
)
_INSERT = jobs.insert()
_UPDATE = jobs.update().where(jobs.c.id == _JOB)
_PUT_BLOB = _upserts(blobs, "data")
_PUT_ENTRY = _upserts(journal, "entry")
_DROP_BLOBS = blobs.delete().where(blobs.c.job_id == _JOB, blobs.c.name.like(sa.bindparam("like")))
_ENTRIES = sa.select(journal.c.entry).where(journal.c.job_id == _JOB)
_THIS_ENTRY = (journal.c.job_id == _JOB) & (journal.c.name == sa.bindparam("row"))
_ENTRY = _ENTRIES.where(_THIS_ENTRY)
_DROP_ENTRY = journal.delete().where(_THIS_ENTRY)
_DROP_JOURNAL = journal.delete().where(journal.c.job_id == _JOB)
_FOR_A_BRANCH = sa.func.coalesce(signals.c.topic, "").startswith("@")
_DROP_BOOKINGS = rates.delete().where(rates.c.job_id == _JOB)
_PIECE_BYTES = 1 << 20
_FILE = "file:"
#: Begins the name of an empty blob for each finding of the job's round. Its key is the rest.
EMITTED = "emitted:"


def file_blob(file: File) -> str:
    """Begins the name of each piece of a file."""
    return _FILE + file.id


def read_entries(connection: sa.Connection, job_id: str) -> list[Entry]:
    found = map(_entry, connection.scalars(_ENTRIES, {"job": job_id}))
    return sorted(found, key=lambda entry: entry.position)


def _row_name(name: str, branch: str | None) -> str:
    return digest([branch, name] if branch else name)


def _stored_topic(topic: str | None, tag: str | None) -> str | None:
    """A branch's tag goes before the topic, marked by an @, which no topic can hold."""
    return f"@{tag} {topic or ''}" if tag else topic


def _signals_of(job_id: str, topic: str | None, tag: str | None) -> sa.ColumnElement[bool]:
    """The signals that a branch can receive: its own, and those sent to the whole job."""
    topics = (signals.c.topic == topic) | (signals.c.topic == _stored_topic(topic, tag))
    return (signals.c.job_id == job_id) & topics


def _entry(text: str) -> Entry:
    try:
        return decode_entry(text)
    except UNREADABLE:
        return StepEntry(name="?", state="damaged", began_at=0)


class Transaction:
    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        #: What the change feed will carry on commit.
        self.notices: list[Change] = []
        self.saved: list[Record] = []
        #: Callbacks for the end of the transaction, run last first. Each gets whether it committed.
        self.afterwards: list[Callable[[bool], None]] = []
        #: The session's key for each job that had undelivered news when it was locked.
        self._had_news: dict[str, str] = {}
        #: By key, the sessions that have new work, with whether that is a message. Then those for
        #: which some work has been done.
        self._woken: dict[str, tuple[Scope, bool]] = {}
        self._work_done: set[str] = set()

    def wake(self, scope: Scope, *, suffix: str = "", has_message: bool = False) -> None:
        """Note that the session has new work, so that its wake-up row is written."""
        self._woken[scope.key + suffix] = (scope, has_message)

    def note_work_done(self, key: str) -> None:
        """Note that some of the session's work is done, so that its wake-up row may go."""
        self._work_done.add(key)

    def write_wakeups(self) -> None:
        """Write the wake-up rows.

        They are locked last and in order, so that transactions cannot deadlock.
        """
        for key in sorted(self._woken.keys() | self._work_done):
            if key in self._woken:
                wakeups.wake(self.connection, key, *self._woken[key])
            if key in self._work_done:
                wakeups.settle(self.connection, key)

    def lock(self, job_id: str) -> Record:
        row = self.connection.execute(_LOCK, {"job": job_id}).first()
        if row is None:
            raise JobNotFound.named(job_id)
        record = decode(row)
        if record.has_news:
            self._had_news[job_id] = record.scope.key
        # Saved as ended, a damaged job is no longer due, queued or held by a process.
        return self.save(record) if record.damaged and not row.settled else record

    def open_jobs(self, scope: Scope, job_id: str) -> list[Record]:
        """A session's open jobs, and the job with this id even if it has ended."""
        rows = self.connection.execute(_OPEN_OR_THIS, {"key": scope.key, "job": job_id})
        return list(map(decode, rows))

    def recent_lengths(self, record: Record) -> list[float]:
        """The working times of the newest successful jobs of the same tool in the same app."""
        texts = {"function": record.function, "name": record.name, "app": record.scope.app}
        values = {name: column_text(text) for name, text in texts.items()}
        return list(self.connection.scalars(_RECENT_LENGTHS, values))

    def job_ids(self, scope: Scope) -> list[str]:
        """Those of a session's jobs that have not been abandoned."""
        query = sa.select(jobs.c.id).where(*matching(Filter(scope=scope))).order_by(jobs.c.id)
        return list(self.connection.scalars(query))

    def save(self, record: Record) -> Record:
        saved = record.but(version=record.version + 1)
        if record.version:
            self.connection.execute(_UPDATE, {**changing_columns(saved), "job": saved.id})
        else:
            self.connection.execute(_INSERT, fixed_columns(saved) | changing_columns(saved))
        self.notices.append(notice_of(saved))
        self.saved.append(saved)
        if saved.has_news:
            self.wake(saved.scope)
        key = self._had_news.get(saved.id)
        if key and not (saved.has_news and key == saved.scope.key):
            self.note_work_done(key)
        return saved

    def save_scope(self, record: Record) -> None:
        """Write the columns that say whose job it is, which `save` leaves alone."""
        self.connection.execute(_UPDATE, {**fixed_columns(record), "job": record.id})

    def drop_bookings(self, job_id: str) -> None:
        """Give up its turns at every `RateLimit`."""
        self.connection.execute(_DROP_BOOKINGS, {"job": job_id})

    def put_file(self, job_id: str, file: File, source: BinaryIO) -> None:
        """Store a file in pieces, so that it is never whole in memory.

        An empty one has one piece.
        """
        number = 0
        piece = source.read(_PIECE_BYTES)
        while piece or not number:
            self.put_blob(job_id, f"{file_blob(file)}:{number:06d}", piece)
            number += 1
            piece = source.read(_PIECE_BYTES)

    def has_file(self, job_id: str, file: File) -> bool:
        mine = (blobs.c.job_id == job_id) & blobs.c.name.startswith(file_blob(file))
        return bool(self.connection.scalar(sa.select(sa.exists().where(mine))))

    def put_blob(self, job_id: str, name: str, data: bytes) -> None:
        row = {"job_id": job_id, "name": name, "data": data}
        self.connection.execute(_PUT_BLOB[self.connection.dialect.name], row)

    def drop_blobs(self, job_id: str, prefix: str) -> None:
        self.connection.execute(_DROP_BLOBS, {"job": job_id, "like": f"{prefix}%"})

    def drop_files(self, job_id: str) -> None:
        self.drop_blobs(job_id, _FILE)

    def drop_values(self, job_id: str) -> None:
        """Delete the values of a job's steps.

        The steps stay listed, and so do questions and answers.
        """
        for entry in self.entries(job_id):
            if entry.kind != "ask" and entry.value is not None:
                self.put_entry(job_id, entry.but(value=None))

    def copy_inputs(self, job_id: str, to: str) -> None:
        """Copy a job's blobs, except its outcome, and its unread signals to its retry."""
        source = sa.select(sa.literal(to), blobs.c.name, blobs.c.data).where(
            blobs.c.job_id == job_id, blobs.c.name != "outcome"
        )
        self.connection.execute(blobs.insert().from_select(["job_id", "name", "data"], source))
        unread = sa.select(sa.literal(to), signals.c.number, signals.c.data, signals.c.topic)
        unread = unread.where(signals.c.job_id == job_id)
        self.connection.execute(signals.insert().from_select(list(signals.c), unread))

    def entries(self, job_id: str) -> list[Entry]:
        return read_entries(self.connection, job_id)

    def entry(self, job_id: str, name: str, branch: str | None) -> Entry | None:
        text = self.connection.scalar(_ENTRY, {"job": job_id, "row": _row_name(name, branch)})
        return None if text is None else _entry(text)

    def put_entry(self, job_id: str, entry: Entry) -> None:
        name = _row_name(entry.name, entry.branch)
        if entry.state == "dropped":
            self.connection.execute(_DROP_ENTRY, {"job": job_id, "row": name})
        else:
            row = {"job_id": job_id, "name": name, "entry": entry.encode()}
            self.connection.execute(_PUT_ENTRY[self.connection.dialect.name], row)

    def clear_round(self, job_id: str) -> None:
        """Delete the journal, and what else only this round's reruns and branches could use."""
        self.connection.execute(_DROP_JOURNAL, {"job": job_id})
        self.connection.execute(signals.delete().where(signals.c.job_id == job_id, _FOR_A_BRANCH))
        self.drop_blobs(job_id, EMITTED)

    def count_signals(self, job_id: str, *, for_branches: bool) -> int:
        whose = _FOR_A_BRANCH if for_branches else ~_FOR_A_BRANCH
        query = sa.select(sa.func.count()).where(signals.c.job_id == job_id, whose)
        return self.connection.scalar(query) or 0

    def put_signal(
        self, job_id: str, number: int, data: Any, topic: str | None, tag: str | None
    ) -> None:
        """Store a signal. With a `tag`, it is for that branch alone."""
        row = {"job_id": job_id, "number": number, "data": json.dumps(data)}
        self.connection.execute(signals.insert(), row | {"topic": _stored_topic(topic, tag)})

    def take_signal(self, job_id: str, topic: str | None, tag: str | None) -> list[Any]:
        """The data of the topic's oldest signal, in a list that is empty if there is none."""
        mine = _signals_of(job_id, topic, tag)
        oldest = sa.select(sa.func.min(signals.c.number)).where(mine).scalar_subquery()
        taken = signals.delete().where(mine, signals.c.number == oldest).returning(signals.c.data)
        try:
            return [json.loads(text) for text in self.connection.scalars(taken)]
        except UNREADABLE:
            raise JobError("Its next signal in the job store is damaged.") from None

    def use_up_signals(self, job_id: str, after: int, up_to: int, tag: str | None) -> None:
        """Delete the signals that woke a poll. Those with a topic are for a `receive`, and stay."""
        if up_to > after:
            woke = signals.c.number.between(after + 1, up_to) & _signals_of(job_id, None, tag)
            self.connection.execute(signals.delete().where(woke))

    def delete(self, job_ids: Sequence[str]) -> list[Place]:
        """Delete jobs with all that is stored for them. Returns the slots that they still had."""
        gone = jobs.delete().where(jobs.c.id.in_(job_ids))
        facts = jobs.c["id", "scope_key", "delivered", "settled", "has_news", "slot"]
        rows = self.connection.execute(gone.returning(*facts)).all()
        for row in rows:
            if not (row.delivered and row.settled):  # A session or an attempt may be watching it.
                self.notices.append(Change("deleted", row.scope_key, row.id))
            if row.has_news:
                self.note_work_done(row.scope_key)
        for table in (blobs, journal, signals, rates):
            self.connection.execute(table.delete().where(table.c.job_id.in_(job_ids)))
        return [Place(id=row.slot, queue="") for row in rows if row.slot]


#: Takes the record and the time, and gives the new record.
Transition = Callable[[Record, float], Record]


@dataclass
class Edit:
    """A locked job. Set `record` to what a transition returns, and it is saved."""

    transaction: Transaction
    record: Record
    now: float
    #: For the log, if the job fails.
    traceback: str | None = None
