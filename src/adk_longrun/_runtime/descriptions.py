"""Describes jobs as `Jobs` gives them. No description holds a context, a seal or a step's value."""

from typing import TYPE_CHECKING, Any

from .._model import clock
from .._model.journal import Entry
from .._model.payload import SHOWN_LOG_CHARS, payload_of
from .._model.queries import Filter
from .._model.record import Record
from .._model.stored import readable

if TYPE_CHECKING:
    from .._store.store import Store

Description = dict[str, Any]

_SHOWN_HOLDERS = 10
_OF_A_STEP = {
    *("name", "kind", "began_at", "ended_at", "failed_tries", "undo_error", "question"),
    *("answered_by", "abandoned", "topic", "branch"),
}


async def for_conversation(store: "Store", records: list[Record]) -> list[Description]:
    blobs = await store.blobs([record.id for record in records], "args")
    described = []
    for record in records:
        job = payload_of(record, clock.now()) | {"progress": f"{record.percent}%"}
        if record.activity.log:
            job["log"] = record.activity.log_tail(SHOWN_LOG_CHARS)
        args = readable(blobs.get((record.id, "args")))
        described.append(job | {"name": record.name, "args": args, "state": record.state})
    return described


async def for_operator(
    store: "Store", records: list[Record], with_steps: bool
) -> list[Description]:
    outcomes = await store.blobs([record.id for record in records if record.final], "outcome")
    queued = {record.function for record in records if record.state == "queued"}
    holders = {function: await _slot_holders(store, function) for function in queued}
    described = await for_conversation(store, records)
    for job, record in zip(described, records, strict=True):
        whole = readable(outcomes.get((record.id, "outcome")))
        if record.state == "done":
            job["result"] = whole.get("result", record.result)
            job.pop("truncated", None)
        job |= {
            **record.scope._asdict(),
            "function": record.function,
            "created_at": record.created_at,
            "attempts": record.attempts,
            "delivered": record.delivered,
            "files": [file.path or name for name, file in record.files.items()],
            "nudges": list(record.nudges),
            "history": [{"at": at, "event": event} for at, event in record.history],
            "traceback": whole.get("traceback"),
        }
        optional = {
            "log": record.activity.log_tail(),
            "worker": record.worker,
            "quiet_seconds": record.state == "running" and round(clock.now() - record.news_at, 1),
            "waits_until": record.wakes_at,
            "last_poll_error": not record.final and record.activity.poll_error,
            "slots_held_by": record.state == "queued" and holders[record.function],
            "undo": record.final and record.undo != "possible" and record.undo,
            "cleanup": record.cleanup != "possible" and record.cleanup,
            "still_running": record.final and record.claimed,
            "retried_as": record.retried_as,
            "emitted": [each.data for each in record.findings],
            "steps": with_steps and list(map(_step, await store.entries(record.id))),
        }
        job.update((key, value) for key, value in optional.items() if value)
    return described


async def last_answer(store: "Store", record: Record) -> Entry | None:
    """The last question that a body has had answered. Other jobs' journals are not read."""
    if record.for_person or not any(event.startswith("answered") for _, event in record.history):
        return None
    answered = (entry for entry in await store.entries(record.id) if entry.answered_by)
    return max(answered, key=lambda entry: entry.position, default=None)


async def _slot_holders(store: "Store", function: str) -> list[str]:
    """A cancelled job holds its slot too, for as long as its thread goes on."""
    holders = await store.find(Filter(function=function, claimed=True), _SHOWN_HOLDERS)
    return [each.id for each in holders]


def _step(entry: Entry) -> dict[str, Any]:
    step = entry.model_dump(exclude_defaults=True, include=_OF_A_STEP)
    if entry.failure:
        step["error"] = entry.failure.cause
    if entry.kind == "ask" and entry.state == "done":
        step["answer"] = entry.value
    return step | {"state": entry.state}
