"""Reads the jobs of format 1, which kept each one whole in a JSON column, and no file."""

import json
from collections import Counter
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ..._core.files import MAX_BYTES, free_name
from ..._core.ids import digest
from ..._core.record import FINAL, Activity, File, Question, Record, Wait
from ..._core.stored import UNREADABLE
from ..._core.text import bounded
from ..._core.values import to_bytes
from ..rows import column_text
from ..transaction import Transaction
from . import format3

_NOT_COPIED = "The job store has no copy that is surely this job's, so only the path is given."
_UNCHANGED = (
    *("id", "scope", "function", "name", "calls", "created_at", "state", "restartable"),
    *("expected_seconds", "deadline_seconds", "check_ins", "hint", "worker", "attempts"),
    *("started_at", "next_check_in_at", "nudges", "ended_at", "error", "delivered", "history"),
)


class Reader:
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction

    def job(self, row: Any) -> Record:
        """Read a record, and store its arguments, result and files apart from it."""
        old = json.loads(row.record)
        transaction = self._transaction
        record = _record(old)
        files = dict[str, File]()
        for path in old["files"]:
            files[free_name(Path(path).name, files.__contains__)] = self._copy(record, path)
        transaction.put_blob(record.id, "args", to_bytes(old["args"]))
        if record.state in ("done", "failed"):
            whole = {key: old[key] for key in ("result", "details", "traceback")}
            transaction.put_blob(record.id, "outcome", to_bytes(whole))
        return record.with_outcome(files=files)

    def damaged(self, row: Any) -> Record:
        app, user, session = map(column_text, json.loads(row.scope))
        facts = {"app": app, "user_id": user, "session_id": session, "name": row.function}
        facts |= {"changed_at": row.created_at, "abandoned": False}
        return format3.damaged(row._asdict() | facts)

    def _copy(self, record: Record, path: str) -> File:
        """Copy a file into the store, unless another job names its path or it has changed since."""
        file = File(id=digest(path), path=path)
        with suppress(OSError):
            status = Path(path).stat()
            is_unchanged = status.st_mtime <= (record.ended_at or 0) + 1
            if is_unchanged and self._uses[path] == 1 and status.st_size <= MAX_BYTES:
                with Path(path).open("rb") as source:
                    self._transaction.put_file(record.id, file, source)
                return file
        return file.but(is_stored=False, note=_NOT_COPIED)

    @cached_property
    def _uses(self) -> Counter[str]:
        uses = Counter[str]()
        run = self._transaction.connection.exec_driver_sql
        for text in run("SELECT record FROM longrun_old_jobs").scalars():
            with suppress(*UNREADABLE):
                uses.update(json.loads(text)["files"])
        return uses


def _record(old: dict[str, Any]) -> Record:
    state = old["state"]
    is_running = old["state"] == "running"
    for_person = any(event == "pending" for _, event in old["history"])
    question = None
    if state == "pending":
        text = old["progress"][2] or ""
        question = Question(id="q1", text=text, choices=old["choices"], default=old["default"])
    result, result_cut = bounded(old["result"])
    details, details_cut = bounded(old["details"], wide=True)
    flat = dict(
        **{key: old[key] for key in _UNCHANGED},
        args_digest=digest(old["args"]),
        for_person=for_person,
        lacks_name="#" in old["function"] or "<locals>" in old["function"],
        ticket=old["ticket"],
        claimed=is_running,
        crashes=old["attempts"] - is_running,
        interrupted=bool(old["attempts"]) and not is_running,
        changed_state_at=old["news_at"],
        activity=Activity(
            progress=old["progress"],
            reports=old["reports"],
            nudges_read=len(old["nudges"]) if state in FINAL else 0,
        ),
        wait=Wait(kind="ask", entry="", question=question) if question else None,
        result=result,
        details=details,
        truncated=result_cut or details_cut,
    )
    return format3.record_of(flat)
