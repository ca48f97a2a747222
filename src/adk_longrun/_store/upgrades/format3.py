"""Reads the jobs of format 3, whose records were flat. The earlier formats are read through it."""

import json
from types import SimpleNamespace
from typing import Any

from ..._core.record import OpenQuestion, Record, Scope, Wait
from ..rows import activity_of, stand_in

_GROUPS = ("code", "inputs", "options", "run", "received", "outcome", "delivery", "graph", "inner")
#: These said how a job stood in the queues of its time.
_GONE = ("claimed", "held", "for_workers", "asked")


class Reader:
    def job(self, row: Any) -> Record:
        return record_of(json.loads(row.record) | {"activity": activity_of(row)})

    def damaged(self, row: Any) -> Record:
        return damaged(row._asdict())


def record_of(flat: dict[str, Any]) -> Record:
    fields = {key: value for key, value in dict(flat).items() if key not in _GONE}
    if not flat.get("claimed"):
        fields["ticket"] = None
    fields["process_local"] = fields.pop("tied", False)
    fields["tenant"] = Scope(*flat["scope"]).user
    fields["questions"] = _questions(flat)
    if flat.get("for_person"):
        fields["wait"] = None
    for group in _GROUPS:
        kind: Any = Record.model_fields[group].annotation
        fields[group] = {key: fields.pop(key) for key in kind.model_fields if key in fields}
    return Record.model_validate(fields)


def damaged(columns: dict[str, Any]) -> Record:
    return stand_in(SimpleNamespace(**columns, tenant=columns["user_id"], slot=None))


def _questions(flat: dict[str, Any]) -> list[OpenQuestion]:
    """A job's own question was part of its wait, and a branch's had a field of its own."""
    own = flat.get("wait") if flat.get("state") == "pending" else None
    found = []
    for stored, is_of_map in ((own, False), (flat.get("asked"), True)):
        wait = stored and Wait.model_validate(stored)
        if wait and wait.question:
            asked = OpenQuestion(question=wait.question, entry=wait.entry, branch=wait.branch)
            found.append(asked.but(until=wait.until, outlasts_run=is_of_map))
    return found
