"""What the model, and every listing, is told of a job."""

import shlex
from collections.abc import Sequence
from typing import Any

from .limits import LimitName
from .record import Record
from .text import one_line

SHOWN_LOG_CHARS = 2000
_SHOWN_STEPS = 20
_SHARED = "One job serves {} equal calls, so its work is done only once."
_NOT_FOR_THE_CHAT = "It is answered outside this chat. Do not ask the user or answer it yourself."
_LIMITS = {
    "concurrency": "{} at once (concurrency)",
    "per_tenant": "{} at once for one tenant (per_tenant)",
}
_WAITS = {
    "sleep": "Waiting for a set time.",
    "poll": "Waiting for an outside service.",
    "receive": "Waiting for a signal.",
    "retry": "Waiting to try a step again.",
}


def payload_of(record: Record, now: float) -> dict[str, Any]:
    """The function response for the job as it stands, bounded in size."""
    payload: dict[str, Any] = {
        "job_id": record.id,
        "status": record.status,
        "progress": progress_of(record),
        "message": _message(record),
        "elapsed_seconds": record.elapsed(now),
    }
    if not payload["progress"]:
        del payload["progress"]
    if record.state == "done":
        payload["result"] = record.outcome.result
    question = record.question
    stopped = record.state in ("failed", "cancelled")
    unread = len(record.received.nudges) - record.activity.nudges_read if record.final else 0
    optional = {
        "error": record.outcome.error,
        "next_firing": not record.final and record.activity.next_firing,
        "emitted_count": record.delivery.emitted,
        "question_id": question and question.id,
        "choices": question and question.choices,
        "operator_only": question and question.operator_only,
        "note": question
        and (question.operator_only or record.options.for_person)
        and _NOT_FOR_THE_CHAT,
        "cancelled_by": record.outcome.cancelled_by,
        "restarts": record.run.restarts,
        "log": stopped and record.activity.log_tail(SHOWN_LOG_CHARS),
        "unread_nudges": unread,
        "retry_of": record.retry_of,
        "shared": len(record.calls) > 1 and _SHARED.format(len(record.calls)),
        "undoing": record.outcome.undo == "owed" and "Its steps have yet to be undone.",
        "undone": list(record.outcome.undone[:_SHOWN_STEPS]),
        "not_undone": list(record.outcome.not_undone[:_SHOWN_STEPS]),
        "cleanup_error": record.outcome.cleanup_error,
        "truncated": record.outcome.truncated
        and "Cut to fit. check_job reads it in parts, from offset=0.",
    }
    payload.update((key, value) for key, value in optional.items() if value)
    if record.outcome.details is not None:
        payload["details"] = record.outcome.details
    return payload


def progress_of(record: Record) -> str | None:
    """None if its total is unknown, since 0% would read as stuck."""
    return f"{record.percent}%" if record.progress.total or record.state == "done" else None


def _message(record: Record) -> str:
    if record.final:
        if (
            record.options.for_person
            and record.outcome.result
            and record.outcome.result.get("answered_by") == "default"
        ):
            return "Nobody answered in time, so this is the default answer."
        return {"done": "Finished.", "failed": "Failed."}.get(record.state, "Cancelled.")
    if record.question:
        return record.question.text
    if record.wait and record.wait.reason and record.state != "running":
        return record.wait.reason
    if record.is_timer and record.progress.message:
        return record.progress.message
    if record.wait and record.wait.question and record.state == "queued":
        return "Going on after its question."
    if record.state == "orphaned":
        return (
            "Stuck: its process stopped, and no running process has the function "
            f"{record.function}. Start one that has it, or cancel the job."
            f"{_how_to_reassign(record)}"
        )
    if record.state == "queued":
        place = record.run.place
        limits = [] if record.is_past_limits else record.options.limits.names
        return queued_message(record, limits if place and place.has_runner else [])
    done, total, message, _ = record.progress
    if record.state == "parked" and record.wait and not message:
        advice = _how_to_reassign(record) if record.code.lacks_name else ""
        return _WAITS[record.wait.kind] + advice
    usual = f"{done:,.0f} so far." if done and not total else "Running."
    return one_line(message or usual, wide=False)


def queued_message(record: Record, limits: Sequence[LimitName]) -> str:
    """`limits` are those that it may be waiting for. With none, it waits for a process."""
    if not limits:
        return (
            f"Queued: waiting for a free slot on a worker that has {record.function}."
            f"{_how_to_reassign(record)}"
        )
    words = [_LIMITS[name].format(getattr(record.options.limits, name)) for name in limits]
    return f"Queued: waiting for its turn. The limit is {', and '.join(words)}."


def _how_to_reassign(record: Record) -> str:
    command = f"adk-longrun reassign {shlex.quote(record.function)} NEW_NAME"
    return f" If the function has another name now, run `{command}`."
