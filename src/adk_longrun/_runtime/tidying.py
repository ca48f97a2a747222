"""Deletes what is stored for a job once nothing can use it."""

from .._model import transitions
from .._model.record import Record
from .edit import Edit


def tidy(edit: Edit, before: Record | None) -> None:
    transaction, record = edit.transaction, edit.record
    if before and record.final and not before.final and record.activity.has_steps:
        transaction.drop_bookings(record.id)
    if _has_unused_files(record):
        transaction.drop_files(record.id)
        record = transitions.forget_files(record)
    if _has_unused_values(record):
        transaction.drop_values(record.id)
        record = transitions.forget_values(record)
    if _has_unused_inputs(record):
        transaction.drop_blobs(record.id, "private")
        record = transitions.forget_private(record)
    edit.record = record


def ends_inner_jobs(before: Record, record: Record) -> bool:
    """Its clean-up may ask an agent again, so this happens when it ends and when it is over."""
    return bool(record.inner.inner_sessions) and record.final and (record.over or not before.final)


def _has_unused_inputs(record: Record) -> bool:
    """A failed job's private inputs serve a retry."""
    return record.inputs.has_private and record.over and not record.may_be_retried


def _has_unused_files(record: Record) -> bool:
    """Once its session is gone, nobody can be given them."""
    has_files = any(file.is_stored for file in record.outcome.files.values())
    return has_files and record.delivery.abandoned and record.over


def _has_unused_values(record: Record) -> bool:
    """Whether nothing can replay an abandoned job. Its values may hold an inner agent's files."""
    if not (record.delivery.abandoned and record.over and record.activity.has_steps):
        return False
    outcome = record.outcome
    may_replay = {outcome.undo, outcome.cleanup} & {"possible", "failed"}
    return not (may_replay or outcome.values_dropped or record.damaged)
