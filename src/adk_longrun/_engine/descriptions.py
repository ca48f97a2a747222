"""Describes jobs as `Jobs` gives them. No description holds a context, a seal or a step's value."""

from typing import TYPE_CHECKING, Any

from .._core import clock
from .._core.journal import AskEntry, Entry
from .._core.payload import SHOWN_LOG_CHARS, payload_of, queued_message
from .._core.queries import Filter
from .._core.record import Record
from .._core.stored import readable

if TYPE_CHECKING:
    from .._store.store import Store

Description = dict[str, Any]

_SHOWN_HOLDERS = 10
_OF_A_STEP = {
    *("name", "kind", "began_at", "ended_at", "failed_tries", "undo_error", "question"),
    *("answered_by", "who", "abandoned", "topic", "branch", "item", "batch"),
}


async def for_conversation(store: "Store", records: list[Record]) -> list[Description]:
    return await _describe(store, records, await _slots(store, records))


async def _describe(
    store: "Store", records: list[Record], slots: dict[str, list[Record]]
) -> list[Description]:
    blobs = await store.blobs([record.id for record in records], "args")
    described = []
    for record in records:
        job = payload_of(record, clock.now()) | {"progress": f"{record.percent}%"}
        if record.activity.log:
            job["log"] = record.activity.log_tail(SHOWN_LOG_CHARS)
        if record.state == "queued" and record.run.place and not record.question:
            job |= _what_it_waits_for(record, slots[record.run.place.queue])
        args = readable(blobs.get((record.id, "args")))
        described.append(job | {"name": record.name, "args": args, "state": record.state})
    return described


async def for_operator(
    store: "Store", records: list[Record], with_steps: bool
) -> list[Description]:
    outcomes = await store.blobs([record.id for record in records if record.final], "outcome")
    slots = await _slots(store, records)
    described = await _describe(store, records, slots)
    for job, record in zip(described, records, strict=True):
        whole = readable(outcomes.get((record.id, "outcome")))
        if record.state == "done":
            job["result"] = whole.get("result", record.outcome.result)
            job.pop("truncated", None)
        job |= {
            **record.scope._asdict(),
            "tenant": record.tenant,
            "function": record.function,
            "created_at": record.created_at,
            "attempts": record.run.attempts,
            "delivered": record.delivery.delivered,
            "files": [file.path or name for name, file in record.outcome.files.items()],
            "nudges": list(record.received.nudges),
            "history": [{"at": at, "event": event} for at, event in record.history],
            "traceback": whole.get("traceback"),
        }
        optional = {
            "log": record.activity.log_tail(),
            "worker": record.run.worker,
            "quiet_seconds": record.state == "running" and round(clock.now() - record.news_at, 1),
            "waits_until": record.wakes_at,
            "last_poll_error": not record.final and record.activity.poll_error,
            "slots_held_by": _ahead_of(record, slots, job.get("waits_for")),
            "undo": record.final and record.outcome.undo != "possible" and record.outcome.undo,
            "cleanup": record.outcome.cleanup != "possible" and record.outcome.cleanup,
            "still_running": record.final and record.claimed,
            "who": record.outcome.who,
            "retried_as": record.outcome.retried_as,
            "emitted": [each.data for each in record.delivery.findings],
            "steps": with_steps and list(map(_step, await store.entries(record.id))),
        }
        job.update((key, value) for key, value in optional.items() if value)
    return described


async def last_answer(store: "Store", record: Record) -> AskEntry | None:
    """The last question that a body has had answered. Other jobs' journals are not read."""
    if record.options.for_person or not any(
        event.startswith("answered") for _, event in record.history
    ):
        return None
    entries = await store.entries(record.id)
    answered = [each for each in entries if isinstance(each, AskEntry) and each.answered_by]
    return max(answered, key=lambda entry: entry.position, default=None)


async def _slots(store: "Store", records: list[Record]) -> dict[str, list[Record]]:
    """For each queue that these jobs wait in, the jobs that have its slots.

    A cancelled job has its slot too, for as long as its thread goes on.
    """
    queues = {record.run.place.queue: record.function for record in records if record.run.place}
    found = {}
    for queue, function in queues.items():
        holders = await store.find(Filter(function=function, has_slot=True))
        found[queue] = [job for job in holders if job.run.slot and job.run.slot.queue == queue]
    return found


async def limit_message(store: "Store", record: Record) -> str | None:
    """Which limit a job that has just been queued waits for, if any.

    The jobs before it may have no slots yet, as when one reply makes many calls.
    """
    limits = record.options.limits
    if not (record.run.place and limits.names):
        return None
    ahead = await store.count_ahead(record, record.run.place.queue)
    taken = sum(min(count, limits.per_tenant or count) for count in ahead.values())
    limit = limits.reached(taken, ahead.get(record.tenant, 0))
    return queued_message(record, [limit]) if limit else None


def _what_it_waits_for(record: Record, holders: list[Record]) -> Description:
    if any(job.id == record.id for job in holders):  # It has got a slot since its record was read.
        return {}
    of_tenant = sum(job.tenant == record.tenant for job in holders)
    limit = record.options.limits.reached(len(holders), of_tenant)
    if limit:
        return {"waits_for": limit, "message": queued_message(record, [limit])}
    return {}


def _ahead_of(record: Record, slots: dict[str, list[Record]], limit: str | None) -> list[str]:
    holders = slots[record.run.place.queue] if record.run.place else []
    if limit == "per_tenant":
        holders = [job for job in holders if job.tenant == record.tenant]
    return [job.id for job in holders[:_SHOWN_HOLDERS]]


def _step(entry: Entry) -> dict[str, Any]:
    step = entry.model_dump(exclude_defaults=True, include=_OF_A_STEP)
    if entry.failure:
        step["error"] = entry.failure.cause
    if entry.kind == "ask" and entry.state == "done":
        step["answer"] = entry.value
    return step | {"state": entry.state}
