"""The content blocks of an MCP tool's reply, as they are on the wire."""

import base64
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

#: Takes a file's bytes, type and name, and returns what replaces the file in a result.
Keep = Callable[[bytes, str | None, str | None], Any]


def without_base64(reply: dict[str, Any], keep: Keep) -> dict[str, Any]:
    def block(each: Any) -> Any:
        match each:
            case {"type": "image" | "audio", "data": str(data)}:
                return keep(base64.b64decode(data), each.get("mimeType"), None)
            case {"type": "resource", "resource": {"blob": str(data)} as resource}:
                name = unquote(urlsplit(str(resource.get("uri"))).path.rpartition("/")[2])
                return keep(base64.b64decode(data), resource.get("mimeType"), name or None)
        return each

    content = reply.get("content")
    return reply | {"content": list(map(block, content))} if isinstance(content, list) else reply


def result_of(reply: dict[str, Any]) -> Any:
    """A job's result for a reply: its text, its structured content, or both if it has both."""
    structured = reply.get("structuredContent")
    content = list(map(_plain, reply.get("content") or ()))
    if structured is None:
        return "\n".join(content) if all(isinstance(each, str) for each in content) else content
    others = [each for each in content if not _repeats(each, structured)]
    return {"structured_content": structured, "content": others} if others else structured


def _plain(block: dict[str, Any]) -> Any:
    if block.get("type") == "text":
        return block["text"]
    fields = block.get("resource", block)
    return {
        key: value for key, value in fields.items() if key not in ("_meta", "annotations", "icons")
    }


def _repeats(block: Any, structured: Any) -> bool:
    """Whether a text block only repeats the structured content, or the one value that it wraps."""
    values = [structured, *(structured.values() if isinstance(structured, dict) else ())]
    same = values if len(values) == 2 else values[:1]
    if not isinstance(block, str) or block in same:
        return block in same
    with suppress(ValueError):
        return json.loads(block) in same
    return False
