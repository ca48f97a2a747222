"""Writes what a body has done into its locked job: entries, findings and the start of a round."""

from collections.abc import Sequence
from typing import Any

from .._model import transitions
from .._model.ids import branch_tag
from .._model.journal import AskEntry, Entry, Outcome, PollEntry, ReceiveEntry, StepEntry
from .._model.record import Finding, Record
from .._model.values import to_bytes
from .._store.transaction import EMITTED
from .edit import Edit


def entries(edit: Edit, given: list[Entry]) -> dict[str, Any] | None:
    """As `Channel.save`. Once the job has been stopped, no new work may begin."""
    signalled: dict[str, Any] = {}
    job_id, transaction = edit.record.id, edit.transaction
    kept = [e for e in given if not edit.record.final or _is_kept_after_stop(e)]
    for entry in kept:
        tag = entry.branch and branch_tag(edit.record.round, entry.branch)
        listens = entry.kind in ("receive", "ask")
        if listens and not (entry.ended or entry.abandoned or entry.stopped):
            entry = _with_news(edit, entry, tag)
            signalled |= {entry.name: entry.value} if entry.ended else {}
        if isinstance(entry, PollEntry) and entry.state == "done" and entry.signals:
            transaction.use_up_signals(job_id, *entry.signals, tag)
        edit.record = transitions.track_entry(edit.record, entry, edit.now)
        transaction.put_entry(job_id, entry)
    return signalled if len(kept) == len(given) else None


def _is_kept_after_stop(entry: Entry) -> bool:
    if entry.ended or entry.abandoned or entry.stopped:
        return True
    return isinstance(entry, StepEntry) and bool(
        entry.cleanup or (entry.failed_tries and entry.until)
    )


def _with_news(edit: Edit, entry: Entry, tag: str | None) -> Entry:
    """The entry, ended if its signal or its answer has come."""
    job_id = edit.record.id
    stored = edit.transaction.entry(job_id, entry.name, entry.branch)
    # A question that is asked again in other words leaves its first answer behind.
    if stored and stored.ended and _is_reworded(stored) == _is_reworded(entry):
        return stored
    if isinstance(entry, ReceiveEntry):
        for data in edit.transaction.take_signal(job_id, entry.topic, tag):
            return entry.but(state="done", value=data, ended_at=edit.now)
    return entry


def _is_reworded(entry: Entry) -> bool:
    return isinstance(entry, AskEntry) and entry.reworded


def new_findings(record: Record, given: Sequence[Finding]) -> list[Finding]:
    return [each for each in given if each.number > record.delivery.emitted]


def findings(edit: Edit, given: Sequence[Finding]) -> None:
    if new := new_findings(edit.record, given):
        edit.record = transitions.emit(edit.record, new)
        for each in new:
            edit.transaction.put_blob(edit.record.id, EMITTED + each.key, b"")


def next_round(edit: Edit, outcome: Outcome) -> None:
    job_id, transaction = edit.record.id, edit.transaction
    transaction.clear_round(job_id)
    transaction.put_blob(job_id, "args", to_bytes(outcome.args))
    if outcome.private is not None:
        transaction.put_blob(job_id, "private", to_bytes(outcome.private))
        edit.record = edit.record.with_inputs(has_private=True)
    edit.record = transitions.start_over(edit.record, edit.now)
