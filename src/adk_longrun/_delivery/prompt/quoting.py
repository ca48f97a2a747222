"""The text that the model reads for an update: a status line, and a quotation of the response."""

import json
import re
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

PREFIX = "[status]"
#: Finds the tool's name and the id in each status line of a text.
STATUS_LINE = re.compile(r"^\[status\] (\S+) (\S+): ", re.MULTILINE)
#: Begins the text that stands for a response that the client sent for a job's call.
FROM_CLIENT = "(Sent by the user, not by the job)"
#: Stands for the model's reply where a tool has ended its turn, as `keep_waiting` does.
NO_REPLY = "(No reply.)"
#: In the first payload of a job that the app has started: the key of the call's arguments.
STARTED_BY_APP = "started_by_the_app_with"
#: In a tool's response: the key of the note on how the jobs stand.
JOBS_NOW = "jobs_now"

_QUOTATION = re.compile(r"^<job_update>(.*)</job_update>$", re.MULTILINE)
_PREFIX_LOOKALIKE = re.compile(r"(?<![^\n\r\u2028\u2029])([^\w\n\\\[]{0,40})(?=\[status\])", re.I)
_TAG_LOOKALIKE = re.compile(r"<(?=[\s/]{0,20}job_update)", re.IGNORECASE)


class Quotation(NamedTuple):
    name: str
    call_id: str | None
    response: dict[str, Any]
    #: Which of the prompt's calls of this tool it is, from 1, if no id in the prompt says so.
    call_number: int | None = None

    def text(self) -> str:
        fields = {key: value for key, value in self._asdict().items() if value is not None}
        data = to_jsonable_python(fields, bytes_mode="base64", fallback=str)
        # With no "<" in it, nothing that a job returns can close the element.
        quoted = json.dumps(data, ensure_ascii=False).replace("<", "\\u003c")
        return f"<job_update>{quoted}</job_update>"


def quotations(text: str) -> list[Quotation]:
    """The updates that are quoted under the status lines of a text."""
    found = _QUOTATION.findall(text) if text.startswith(PREFIX) else []
    return [
        Quotation(each["name"], each.get("call_id"), each["response"], each.get("call_number"))
        for each in map(json.loads, found)
    ]


def escape_prefix(text: str) -> str:
    """Escape a `[status]` that begins a line. Elsewhere it is harmless, and may be SQL."""
    return _PREFIX_LOOKALIKE.sub(r"\1\\", text) if PREFIX in text.lower() else text


def escape_tags(value: Any) -> Any:
    """Escape the tag in a text, or in every text of some JSON."""
    if isinstance(value, str):
        return _TAG_LOOKALIKE.sub("&lt;", value)
    if isinstance(value, dict):
        return {escape_tags(key): escape_tags(item) for key, item in value.items()}
    return [escape_tags(item) for item in value] if isinstance(value, list) else value
