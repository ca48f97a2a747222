"""Findings that a rewind has taken out of a conversation. Only the rewound events hold them."""

import json
from collections.abc import Iterable

from google.adk.events import Event

from .._model.marks import Update
from .._model.policy import MAX_UNREAD, MAX_UNREAD_CHARS
from .._model.record import Finding, Record
from .reading import as_list, mark_of


def findings_in(rewound: Iterable[Event], record: Record) -> list[Finding]:
    """The newest that may be unread at once. Of a timer's firings, only the last is still due."""
    by_number: dict[int, Finding] = {}
    for event in rewound:
        mark = mark_of(event)
        if not (isinstance(mark, Update) and mark.job == record.id and mark.emitted):
            continue
        if not mark.is_signed_by(record.delivery.seal):
            continue
        response = event.get_function_responses()[0].response or {}
        found = as_list(response.get("emitted"))
        for number, data in enumerate(found, start=mark.emitted - len(found) + 1):
            size = len(json.dumps(data, ensure_ascii=False, default=str))
            by_number[number] = Finding(number=number, at=mark.at, data=data, size=size, key="")

    kept: list[Finding] = []
    room = MAX_UNREAD_CHARS
    for number in sorted(by_number, reverse=True)[: 1 if record.is_timer else MAX_UNREAD]:
        room -= by_number[number].size
        if room < 0:
            break
        kept.append(by_number[number])
    return kept[::-1]
