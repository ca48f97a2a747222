"""Reads the jobs of format 2, which knew a file by its path and kept no history of the steps."""

import json
from pathlib import PurePath
from typing import Any

from ..._core.files import free_name
from ..._core.ids import digest
from ..._core.journal import Entry, StepEntry, steps_among
from ..._core.record import File, Record
from ..transaction import Transaction
from . import format3

_DROPPED = "The job store no longer has a copy, so only the path is given."


class Reader:
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction

    def job(self, row: Any) -> Record:
        """It also brings the job's journal up to date."""
        old = json.loads(row.record) | {"activity": json.loads(row.activity)}
        old.pop("obstacle", None)
        record = format3.record_of(old | {"files": {}})
        record = record.with_outcome(files=self._files(record.id, old.get("files", {})))
        is_adapter = record.options.retries_afresh
        lacks_name = "#" in record.function and not (record.code.process_local or is_adapter)
        record = record.but(code=record.code.but(lacks_name=lacks_name))
        if is_adapter:  # An MCP call's digest held its place in the model's reply.
            record = record.with_inputs(private_digest=None)
        entries = [] if record.state == "done" else self._transaction.entries(record.id)
        for entry in _with_history([each for each in entries if each.state != "damaged"]):
            self._transaction.put_entry(record.id, entry)
        can_undo = record.state == "failed" and any(
            each.needs_undo for each in steps_among(entries)
        )
        return (
            record.with_outcome(undo="possible") if can_undo and not record.outcome.undo else record
        )

    def damaged(self, row: Any) -> Record:
        return format3.damaged(row._asdict())

    def _files(self, job_id: str, notes: dict[str, str | None]) -> dict[str, File]:
        files: dict[str, File] = {}
        for path, note in notes.items():
            file = File(id=digest(path), path=path)
            if note or not self._transaction.has_file(job_id, file):
                file = file.but(is_stored=False, note=note or _DROPPED)
            files[free_name(PurePath(path).name, files.__contains__)] = file
        return files


def _with_history(entries: list[Entry]) -> list[Entry]:
    """Number the entries' starts and ends by their times.

    A step that was stored as begun is taken to be unsafe to repeat.
    """
    moments = [(each.began_at, each.position, False, each.name) for each in entries]
    moments += [
        (max(each.began_at, each.ended_at), each.position, True, each.name)
        for each in entries
        if each.ended_at is not None
    ]
    count = {(name, is_end): n for n, (_, _, is_end, name) in enumerate(sorted(moments), 1)}
    numbered = []
    for entry in entries:
        changes: dict[str, Any] = {
            "entered": count[entry.name, False],
            "left": count.get((entry.name, True)),
        }
        if isinstance(entry, StepEntry):
            changes["once"] = entry.is_cut_off and not entry.undoable
        numbered.append(entry.but(**changes))
    return numbered
