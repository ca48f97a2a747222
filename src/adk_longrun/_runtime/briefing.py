"""Puts together what a body starts from."""

import json
from pathlib import Path
from typing import cast

from .._model.errors import JobError
from .._model.function import JobFunction, Private
from .._model.journal import AnyEntry, Entry, Snapshot
from .._model.record import Record
from .._model.stored import UNREADABLE
from .._store.store import Inputs
from .body.channel import AfterStop, Brief, Mail, StopReason


def stop_reason(ended: Record) -> StopReason:
    if ended.outcome.cancelled_by or ended.state == "cancelled":
        return "cancelled"
    is_late = ended.deadline_at is not None and (ended.ended_at or 0) >= ended.deadline_at
    return "deadline" if is_late else "shutdown"


def after_stop(record: Record) -> AfterStop | None:
    """Undo comes first, and the clean-up in a replay of its own."""
    if not record.final:
        return None
    return AfterStop(
        to="undo" if record.outcome.undo == "owed" else "clean up", reason=stop_reason(record)
    )


def snapshot_of(record: Record) -> Snapshot:
    return Snapshot(
        activity=record.activity,
        files=record.outcome.files,
        state=record.outcome.state_delta,
        findings=record.delivery.findings,
    )


def mail_of(record: Record) -> Mail:
    return Mail(
        nudges=record.received.nudges,
        signals=record.received.signals,
        signalled=record.received.signalled,
        emitted=record.delivery.emitted,
        findings_read=record.delivery.emitted - len(record.delivery.findings),
    )


def brief(
    record: Record,
    function: JobFunction,
    inputs: Inputs,
    entries: list[Entry],
    finding_keys: list[str],
    *,
    folder: Path,
    callback_token: str,
    public_url: str | None,
) -> Brief:
    """Raises `JobError` if something that is stored for the job cannot be read."""
    if any(entry.state == "damaged" for entry in entries):
        raise JobError("Its journal in the job store is damaged, so it cannot safely go on.")
    try:
        args, private = dict(json.loads(inputs.args)), Private.decode(inputs.private)
    except UNREADABLE:
        raise JobError("Its arguments in the job store are damaged.") from None
    return Brief(
        job_id=record.id,
        scope=record.scope,
        tenant=record.tenant,
        args=args,
        private=private,
        round=record.round,
        entries=cast("list[AnyEntry]", entries),
        finding_keys=finding_keys,
        snapshot=snapshot_of(record),
        folder=str(folder),
        mail=mail_of(record),
        milestones=function.milestones,
        restartable=record.options.restartable,
        interrupted=record.run.interrupted,
        after_stop=after_stop(record),
        callback_token=callback_token,
        public_url=public_url,
        trace=None,
    )
