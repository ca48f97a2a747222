"""Makes a job's text safe to show: no secrets, nothing unencodable, and a bounded size."""

import json
import os
import re
from typing import Any
from urllib.parse import unquote

MAX_SHOWN_CHARS = 16_000
_MAX_DEPTH = 20
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD)$", re.IGNORECASE)
# These two stop at quotes and backslashes, so that scrubbed JSON is still JSON.
_URL_PASSWORD = re.compile(r'(://[^\s/:@"\\]{0,200}:)(?!\d+/)([^\s"\\]{1,500})(?=@)')
_QUERY_SECRET = re.compile(
    r'([?&](?:password|pwd|api_?key|access_token)=)[^\s&"\\]+', re.IGNORECASE
)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_UNENCODABLE = re.compile("[\x00\ud800-\udfff]")


def _secrets() -> list[str]:
    found = []
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name):
            found.append(value)
        elif match := _URL_PASSWORD.search(value):
            found += [word for word in (match[2], unquote(match[2])) if value.count(word) < 2]
    # Masking a short value would mangle ordinary words and hide little.
    return [secret for secret in found if len(secret) >= 8]


def scrub(text: str, secrets: list[str] | None = None) -> str:
    """Mask passwords in URLs and the environment's keys, and replace what cannot be stored."""
    text = _QUERY_SECRET.sub(r"\1***", _URL_PASSWORD.sub(r"\1***", text))
    for secret in _secrets() if secrets is None else secrets:
        text = text.replace(secret, "***")
    return _UNENCODABLE.sub("\ufffd", text)


def one_line(text: str, limit: int = 1000) -> str:
    return _cut(printable(" ".join(scrub(text).split())), limit)


def printable(text: str) -> str:
    """Replace the control characters that a terminal would act on, but for tab and newline."""
    return _CONTROL.sub("\ufffd", text)


def bounded(value: Any, limit: int = MAX_SHOWN_CHARS) -> tuple[Any, bool]:
    """Scrub JSON and shrink it to `limit` characters. Also says whether anything was cut.

    Long strings and collections lose their ends first, so the small fields beside them survive.
    """
    secrets = _secrets()
    was_cut = False

    def shrink(item: Any, room: int, depth: int) -> Any:
        nonlocal was_cut
        if isinstance(item, str):
            was_cut |= len(item) > room * 8
            return _cut(scrub(item, secrets), room * 8)
        if not isinstance(item, list | dict):
            return item
        kept = min(len(item), room) if depth else 0
        was_cut |= kept < len(item)
        rest = f"[{len(item) - kept} more cut]"
        if isinstance(item, list):
            head = [shrink(each, room, depth - 1) for each in item[:kept]]
            return head if kept == len(item) else [*head, rest]
        pairs = {
            shrink(key, room, 0): shrink(item[key], room, depth - 1) for key in list(item)[:kept]
        }
        return pairs if kept == len(item) else {**pairs, "...": rest}

    room, depth = limit, _MAX_DEPTH
    while True:
        shown = shrink(value, room, depth)
        if not depth or len(json.dumps(shown, ensure_ascii=False)) <= limit:
            return shown, was_cut
        room, depth = (room // 2, depth) if room > 8 else (room, depth // 2)


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}[{len(text) - limit} characters cut]"
