"""Reads a store of format 1, which kept each job whole in one JSON column.

The new tables take the old names, with other columns, so every write of the old release fails.
"""

import json
from typing import Any

import sqlalchemy as sa

from .._model.record import FINAL, Activity, Question, Record, Wait, digest
from .._model.text import bounded
from .._model.values import to_bytes
from .database import Database
from .locks import Locks
from .tables import processes
from .transaction import Transaction

TABLES = {"longrun_meta", "longrun_jobs", "longrun_processes"}
_PAGE = sa.text("SELECT id, record FROM longrun_old_jobs WHERE id > :after ORDER BY id LIMIT 20")
_UNCHANGED = (
    *("id", "scope", "function", "name", "calls", "created_at", "state", "restartable"),
    *("expected_seconds", "deadline_seconds", "check_ins", "hint", "worker", "attempts"),
    *("started_at", "next_check_in_at", "nudges", "ended_at", "error", "delivered", "history"),
)


def set_aside(database: Database, connection: sa.Connection, locks: Locks) -> None:
    """Move the old rows out of the way, unless a process of the old release is running jobs."""
    run = connection.exec_driver_sql
    if not database.is_sqlite:
        run("SET LOCAL idle_in_transaction_session_timeout = 60000")
        run("LOCK TABLE longrun_meta, longrun_jobs, longrun_processes")
    listed = list(run("SELECT id FROM longrun_processes").scalars())
    if alive := set(listed) - locks.free(connection, listed):
        raise database.refusal(
            f"has format 1, and cannot be upgraded while the old release runs jobs on it "
            f"({len(alive)} of its processes). Stop its workers and agents, then start this again"
        )
    run("CREATE TABLE longrun_old_jobs AS SELECT id, record FROM longrun_jobs")
    run("CREATE UNIQUE INDEX longrun_old_jobs_id ON longrun_old_jobs (id)")
    run("CREATE TABLE longrun_old_processes AS SELECT id FROM longrun_processes")
    for table in sorted(TABLES):
        run(f"DROP TABLE {table}")


def copy(database: Database, connection: sa.Connection) -> None:
    transaction, after = Transaction(database, connection), ""
    while page := connection.execute(_PAGE, {"after": after}).all():
        for after, text in page:
            try:
                _copy_job(transaction, json.loads(text))
            except (ValueError, TypeError, KeyError):
                cause = f"is damaged: the record of {after} cannot be read"
                raise database.refusal(cause) from None
    # They are dead, and stay listed so that their jobs are taken over in the usual way.
    for process_id in (
        connection.exec_driver_sql("SELECT id FROM longrun_old_processes").scalars().all()
    ):
        row = {"id": process_id, "beat_at": 0, "leaving": False, "description": "{}"}
        connection.execute(processes.insert(), row)
    for table in ("longrun_old_jobs", "longrun_old_processes"):
        connection.exec_driver_sql(f"DROP TABLE {table}")


def _copy_job(transaction: Transaction, old: dict[str, Any]) -> None:
    state, is_running = old["state"], old["state"] == "running"
    for_person = any(event == "pending" for _, event in old["history"])
    question = None
    if state == "pending":
        text = old["progress"][2] or ""
        question = Question(id="q1", text=text, choices=old["choices"], default=old["default"])
    (result, result_cut), (details, details_cut) = (
        bounded(old["result"]),
        bounded(old["details"], wide=True),
    )
    record = Record(
        **{key: old[key] for key in _UNCHANGED},
        args_digest=digest(old["args"]),
        for_person=for_person,
        # A queued job gets a new ticket, because its function's queue may have another name.
        ticket=old["ticket"] if is_running else None,
        claimed=is_running,
        for_workers=state == "queued" and not old["worker"],
        crashes=old["attempts"] - is_running,
        interrupted=bool(old["attempts"]) and not is_running,
        changed_state_at=old["news_at"],
        activity=Activity(
            progress=old["progress"],
            reports=old["reports"],
            nudges_read=len(old["nudges"]) * (state in FINAL),
        ),
        wait=Wait(kind="ask", entry="", question=question) if question else None,
        result=result,
        details=details,
        truncated=result_cut or details_cut,
        files=dict.fromkeys(old["files"]),
    )
    transaction.save(record)
    transaction.put_blob(record.id, "args", to_bytes(old["args"]))
    if state in ("done", "failed"):
        whole = {key: old[key] for key in ("result", "details", "traceback")}
        transaction.put_blob(record.id, "outcome", to_bytes(whole))
