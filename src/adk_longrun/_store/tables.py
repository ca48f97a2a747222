"""The tables of store format 2."""

import sqlalchemy as sa

FORMAT = 2

schema = sa.MetaData()

meta = sa.Table(
    "longrun_meta",
    schema,
    sa.Column("format", sa.Integer, nullable=False),
    sa.Column("secret", sa.Text, nullable=False),
    # The version of DBOS that last brought its own tables up to date.
    sa.Column("queue_version", sa.Text),
)

# `record` and `activity` are the truth. The other columns repeat parts of the record for queries.
jobs = sa.Table(
    "longrun_jobs",
    schema,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("scope_key", sa.Text, nullable=False, index=True),
    sa.Column("app", sa.Text, nullable=False),
    sa.Column("user_id", sa.Text, nullable=False),
    sa.Column("session_id", sa.Text, nullable=False),
    sa.Column("function", sa.Text, nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("state", sa.Text, nullable=False, index=True),
    # "ready" needs a process to enqueue it, and "enqueued" has a ticket that nobody has claimed.
    sa.Column("stage", sa.Text),
    sa.Column("claimed_ticket", sa.Text),
    # The process whose death would affect the job.
    sa.Column("holder", sa.Text),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("changed_at", sa.Double, nullable=False, index=True),
    sa.Column("due_at", sa.Double),
    sa.Column("ended_at", sa.Double),
    sa.Column("delivered", sa.Boolean, nullable=False),
    sa.Column("abandoned", sa.Boolean, nullable=False),
    sa.Column("settled", sa.Boolean, nullable=False),
    sa.Column("activity_serial", sa.BigInteger, nullable=False),
    sa.Column("activity", sa.Text, nullable=False),
    sa.Column("record", sa.Text, nullable=False),
)
for _column in (jobs.c.stage, jobs.c.holder, jobs.c.due_at):  # Most rows have no value in these.
    _has_value = _column.is_not(None)
    sa.Index(
        f"ix_longrun_jobs_{_column.name}",
        _column,
        sqlite_where=_has_value,
        postgresql_where=_has_value,
    )

# What is big and written once: "args", "private", "outcome" and a "file:" for each attachment.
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
