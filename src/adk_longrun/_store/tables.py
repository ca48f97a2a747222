"""The tables of store format 4."""

import secrets
from typing import Any

import sqlalchemy as sa

FORMAT = 4

schema = sa.MetaData()

meta = sa.Table(
    "longrun_meta",
    schema,
    sa.Column("format", sa.Integer, nullable=False),
    sa.Column("secret", sa.Text, nullable=False),
    # The version of DBOS that last brought its own tables up to date.
    sa.Column("queue_version", sa.Text),
)


def new_meta() -> sa.Executable:
    return meta.insert().values(format=FORMAT, secret=secrets.token_hex(32))


# `data` and `progress` hold the record. The other columns repeat parts of it for queries.
jobs = sa.Table(
    "longrun_jobs",
    schema,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("scope_key", sa.Text, nullable=False, index=True),
    sa.Column("app", sa.Text, nullable=False),
    sa.Column("user_id", sa.Text, nullable=False),
    sa.Column("session_id", sa.Text, nullable=False),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("function", sa.Text, nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("state", sa.Text, nullable=False, index=True),
    # The queue that it waits in, and the id of its slot.
    sa.Column("queue", sa.Text),
    sa.Column("slot", sa.Text),
    sa.Column("ticket", sa.Text),
    # The process whose death would affect the job.
    sa.Column("holder", sa.Text),
    sa.Column("created_at", sa.Double, nullable=False, index=True),
    sa.Column("changed_at", sa.Double, nullable=False, index=True),
    sa.Column("queued_at", sa.Double),
    sa.Column("due_at", sa.Double),
    sa.Column("ended_at", sa.Double),
    sa.Column("worked_seconds", sa.Double),  # Only if it counts towards the usual time.
    sa.Column("delivered", sa.Boolean, nullable=False),
    sa.Column("abandoned", sa.Boolean, nullable=False),
    sa.Column("settled", sa.Boolean, nullable=False),
    sa.Column("has_news", sa.Boolean, nullable=False),
    sa.Column("progress_serial", sa.BigInteger, nullable=False),
    sa.Column("progress", sa.Text, nullable=False),
    sa.Column("data", sa.Text, nullable=False),
)


def _index(
    name: str, *columns: sa.Column[Any], where: sa.ColumnElement[bool] | None = None
) -> None:
    sa.Index(f"ix_longrun_{name}", *columns, sqlite_where=where, postgresql_where=where)


for _column in (jobs.c.slot, jobs.c.holder, jobs.c.due_at):  # Most rows have no value in these.
    _index(f"jobs_{_column.name}", _column, where=_column.is_not(None))
_index("jobs_queue", jobs.c.queue, jobs.c.queued_at, where=jobs.c.queue.is_not(None))
_index("jobs_user", jobs.c.user_id, jobs.c.created_at)
_index("jobs_tenant", jobs.c.tenant, jobs.c.created_at)
_index(
    "jobs_worked",
    *jobs.c["function", "name", "app", "ended_at"],
    where=jobs.c.worked_seconds.is_not(None),
)

# What is big and written once: "args", "private", "outcome" and each file's pieces.
blobs = sa.Table(
    "longrun_blobs",
    schema,
    sa.Column("job_id", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

journal = sa.Table(
    "longrun_journal",
    schema,
    sa.Column("job_id", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("entry", sa.Text, nullable=False),
)

# The signals that no `receive` has taken yet.
signals = sa.Table(
    "longrun_signals",
    schema,
    sa.Column("job_id", sa.Text, primary_key=True),
    sa.Column("number", sa.BigInteger, primary_key=True),
    sa.Column("data", sa.Text, nullable=False),
    sa.Column("topic", sa.Text),
)

processes = sa.Table(
    "longrun_processes",
    schema,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("beat_at", sa.Double, nullable=False),
    sa.Column("leaving", sa.Boolean, nullable=False),
    sa.Column("description", sa.Text, nullable=False),
)

# The last minute of the change feed, on SQLite. PostgreSQL has NOTIFY.
changes = sa.Table(
    "longrun_changes",
    schema,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("notices", sa.Text, nullable=False),
    sqlite_autoincrement=True,
)

# Who may write to a session, or hand its turns to `on_turn`. A row is kept for a day after use.
leases = sa.Table(
    "longrun_leases",
    schema,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("holder", sa.Text),
    # The holder's entry in `processes`, if it has one. The lease lapses when that is removed.
    sa.Column("process", sa.Text),
    sa.Column("expires_at", sa.Double, nullable=False, default=0),
    # Until then, a message is waiting for the holder's turn to end.
    sa.Column("wanted_until", sa.Double, nullable=False, default=0),
    # Names the last change to the session, for a process that may have missed its notice.
    sa.Column("version", sa.BigInteger, nullable=False, default=0),
    sa.Column("changed_at", sa.Double, nullable=False, default=0, index=True),
)


def _of_a_session(name: str, *columns: sa.Column[Any]) -> sa.Table:
    return sa.Table(
        name,
        schema,
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("scope_key", sa.Text, nullable=False),
        sa.Column("app", sa.Text, nullable=False),
        sa.Column("user_id", sa.Text, nullable=False),
        sa.Column("session_id", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        *columns,
        sa.UniqueConstraint("scope_key", "id"),
    )


# Accepted messages. One that has been answered loses its content, and is kept for a day so that
# a repeat of it is known.
inbox = _of_a_session(
    "longrun_inbox",
    sa.Column("tries", sa.Integer, nullable=False, default=0),
    sa.Column("content", sa.Text),
)

# The turns that `on_turn` has yet to accept. Their events are in the session.
turns = _of_a_session("longrun_turns", sa.Column("ended", sa.Boolean, nullable=False))

# One row for each session that is owed something. Its key is that of the lease for the work.
wakeups = sa.Table(
    "longrun_wakeups",
    schema,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("app", sa.Text, nullable=False),
    sa.Column("user_id", sa.Text, nullable=False),
    sa.Column("session_id", sa.Text, nullable=False),
    # It is null when the work needs nothing more for now, such as a question that has been shown.
    sa.Column("due_at", sa.Double),
    sa.Column("has_message", sa.Boolean, nullable=False),
    sa.Column("failures", sa.Integer, nullable=False),
)
_index("wakeups_due_at", wakeups.c.app, wakeups.c.due_at)

# The recent and the booked turns of each `RateLimit`, and its pause.
rates = sa.Table(
    "longrun_rates",
    schema,
    sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    # "used", "booked" or "pause".
    sa.Column("kind", sa.Text, nullable=False),
    # When it stops counting.
    sa.Column("until", sa.Double, nullable=False),
    # For a booking: whose it is, and when their turn comes.
    sa.Column("job_id", sa.Text),
    sa.Column("operation", sa.Text),
    sa.Column("at", sa.Double),
)
_index("rates_until", rates.c.name, rates.c.until)
_index("rates_job", rates.c.job_id, rates.c.operation, where=rates.c.job_id.is_not(None))

_OF_FORMAT_2 = {*schema.tables, "longrun_noticed"} - {wakeups.name, rates.name}
#: The tables that a store of each format must have.
TABLES = {
    1: {meta.name, jobs.name, processes.name},
    2: _OF_FORMAT_2,
    3: _OF_FORMAT_2,
    FORMAT: {*schema.tables},
}
