"""What the model, and every listing, is told of a job."""

import shlex
from typing import Any

from .record import Record
from .text import one_line

SHOWN_LOG_CHARS = 2000
_SHOWN_STEPS = 20
_SHARED = "One job serves {} equal calls, so its work is done only once."
_NOT_FOR_THE_CHAT = "It is answered outside this chat. Do not ask the user or answer it yourself."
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
        "progress": f"{record.percent}%",
        "message": _message(record),
        "elapsed_seconds": record.elapsed(now),
    }
    if not (record.progress.total or record.state == "done"):  # 0% would read as stuck.
        del payload["progress"]
    if record.state == "done":
        payload["result"] = record.result
    question, stopped = record.question, record.state in ("failed", "cancelled")
    unread = len(record.nudges) - record.activity.nudges_read if record.final else 0
    optional = {
        "error": record.error,
        "next_firing": not record.final and record.activity.next_firing,
        "emitted_count": record.emitted,
        "question_id": question and question.id,
        "choices": question and question.choices,
        "operator_only": question and question.operator_only,
        "note": question and (question.operator_only or record.for_person) and _NOT_FOR_THE_CHAT,
        "cancelled_by": record.cancelled_by,
        "restarts": record.restarts,
        "log": stopped and record.activity.log_tail(SHOWN_LOG_CHARS),
        "unread_nudges": unread,
        "retry_of": record.retry_of,
        "shared": len(record.calls) > 1 and _SHARED.format(len(record.calls)),
        "undoing": record.undo == "owed" and "Its steps have yet to be undone.",
        "undone": list(record.undone[:_SHOWN_STEPS]),
        "not_undone": list(record.not_undone[:_SHOWN_STEPS]),
        "cleanup_error": record.cleanup_error,
        "truncated": record.truncated and "Cut to fit. check_job reads it in parts, from offset=0.",
    }
    payload.update((key, value) for key, value in optional.items() if value)
    if record.details is not None:
        payload["details"] = record.details
    return payload


def _message(record: Record) -> str:
    if record.final:
        if record.for_person and record.result and record.result.get("answered_by") == "default":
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
        if record.worker and record.ticket:
            return "Queued: waiting for its turn."
        return (
            f"Queued: waiting for a free slot on a worker that has {record.function}."
            f"{_how_to_reassign(record)}"
        )
    done, total, message, _ = record.progress
    if record.state == "parked" and record.wait and not message:
        return _WAITS[record.wait.kind] + _how_to_reassign(record) * record.lacks_name
    usual = f"{done:,.0f} so far." if done and not total else "Running."
    return one_line(message or usual, wide=False)


def _how_to_reassign(record: Record) -> str:
    command = f"adk-longrun reassign {shlex.quote(record.function)} NEW_NAME"
    return f" If the function has another name now, run `{command}`."
