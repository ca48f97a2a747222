"""Gathers from the store what a body starts from."""

import json
from typing import TYPE_CHECKING

from .._model.function import JobFunction, Private
from .._model.journal import Snapshot
from .._model.record import Record
from .._store.store import Inputs
from .body.channel import Brief, Mail, StopReason
from .settings import settings

if TYPE_CHECKING:
    from .dispatcher import Dispatcher


def stop_reason(ended: Record) -> StopReason:
    if ended.state == "cancelled":
        return "cancelled"
    is_late = ended.deadline_at is not None and (ended.ended_at or 0) >= ended.deadline_at
    return "deadline" if is_late else "shutdown"


async def brief(
    engine: "Dispatcher", record: Record, function: JobFunction, inputs: Inputs
) -> Brief:
    has_journal = record.activity.has_steps
    return Brief(
        job_id=record.id,
        scope=record.scope,
        args=json.loads(inputs.args),
        private=Private.decode(inputs.private),
        entries=await engine.persist(engine.store.entries, record.id) if has_journal else [],
        snapshot=Snapshot(
            activity=record.activity, files=list(record.files), state=record.state_delta
        ),
        mail=Mail(),
        milestones=function.milestones,
        restartable=record.restartable,
        interrupted=record.interrupted,
        undo=stop_reason(record) if record.final else None,
        callback_token=engine.callback_token(record.id),
        public_url=settings().public_url or engine.stand_in_url,
        trace=None,
    )
