"""Puts into words what a tool or a job has returned."""

import json
from typing import Any

from google.genai import types

from .._core.record import FINAL
from ._replies import Reply, after, fenced, items_of
from ._situation import Exchange

Pieces = list[str | types.Part]

_CANCELLED_BY = {"operator": " An operator cancelled it.", "user": " You cancelled it."}
_LARGE = (
    "is too large for an artifact. The page of adk-longrun serve has a button to download it, on "
    "the job's card."
)


def in_words(value: Any) -> str:
    """A result as text. A flat one fits on a line."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict) and list(value) == ["result"]:
        return in_words(value["result"])
    if isinstance(value, dict) and value and all(map(_is_flat, value.values())):
        return ", ".join(f"{key}: {_flat(item)}" for key, item in value.items())
    if _is_flat(value):
        return _flat(value)
    return json.dumps(value, ensure_ascii=False, indent=2, default=str)


def _is_flat(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return not any(isinstance(each, dict | list) for each in items)


def _flat(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_flat, value)) or "none"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def findings(job: Exchange, subject: str, emitted: list[Any]) -> Pieces:
    if job.name == "set_timer":
        notes = (each.get("note") if isinstance(each, dict) else each for each in emitted)
        return [piece for note in notes for piece in after("Reminder:", in_words(note))]
    blocks = [fenced(in_words(each)) for each in emitted]
    if all("\n" not in in_words(each) for each in emitted):
        blocks = [fenced("\n".join(map(in_words, emitted)))]
    return [f"New from {subject}:", *blocks] if emitted else []


def state(title: str, facts: dict[str, Any], outcome: Reply) -> Pieces:
    """Where a job stands. `outcome` is what to say if it is done."""
    match facts:
        case {"status": "done"}:
            return list(items_of(outcome))
        case {"status": "failed" | "unknown"}:
            return after(f"{title} failed.", str(facts.get("error", "")))
        case {"status": "cancelled"}:
            return [f"{title} is cancelled.{_CANCELLED_BY.get(facts.get('cancelled_by', ''), '')}"]
        case {"status": "pending"}:
            return [f"{title} waits for {'an answer' if is_for_user(facts) else 'an operator'}."]
        case {"next_firing": _}:
            return after(f"{title} is set.", facts.get("message", ""))
        case {"state": "queued" | "orphaned"} if not facts.get("restarts"):
            return after(f"{title} is waiting to run.", facts.get("message", ""))
        case {"progress": progress}:
            return [f"{title} is at {progress}."]
        case {"check_in": _, "elapsed_seconds": seconds}:
            return [f"{title} is under way, after {seconds:,.0f} seconds."]
    return [f"{title} is under way."]


def is_for_user(facts: dict[str, Any]) -> bool:
    """A question that is answered elsewhere has a note that says so."""
    return "question_id" in facts and not (facts.get("operator_only") or facts.get("note"))


def files(facts: dict[str, Any]) -> Pieces:
    said: Pieces = []
    for file in facts.get("files", ()) if facts.get("status") in FINAL else ():
        name = file.get("name") or file.get("artifact") or file.get("path") or "Files"
        if "download" in file:
            said += after("The file", f"{name} {_LARGE}")
        elif "note" in file:
            said += after(f"About {name}:", file["note"])
    return said
