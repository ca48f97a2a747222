"""Handles a result, error or log that is too long for a prompt.

The callbacks get all of it, and it is cut afterwards. Cutting first could split a secret, so that
they would not recognise it.
"""

import asyncio
import json
import logging
import sys
from typing import Any

from google.adk.agents import InvocationContext
from google.genai import types

from .. import _engine
from .._core.payload import SHOWN_LOG_CHARS
from .._core.record import Record
from .._core.stored import readable
from .._core.text import LINE_CHARS, MAX_SHOWN_CHARS, bounded, one_line
from .faults import call_app_code

#: How deeply nested a result may be. This is as deep as Python's stack safely allows.
_WHOLE_DEPTH = 250
_NO_LIMIT = sys.maxsize // 16

logger = logging.getLogger("adk_longrun")


def is_long(record: Record) -> bool:
    return record.state == "done" and record.outcome.truncated


def is_cut(record: Record) -> bool:
    """Whether the payload of a job that has ended leaves out some of what the store has."""
    has_long_log = record.state != "done" and len(record.activity.log_tail()) > SHOWN_LOG_CHARS
    return record.outcome.truncated or _has_long_error(record) or has_long_log


def _has_long_error(record: Record) -> bool:
    return len(record.outcome.error or "") > LINE_CHARS


async def whole(record: Record, payload: dict[str, Any]) -> dict[str, Any]:
    """The payload for the callbacks: its secrets are masked, and nothing is cut."""
    if "log" in payload:
        payload = payload | {"log": record.activity.log_tail()}
    if not (record.outcome.truncated or _has_long_error(record)):
        return payload
    engine = await _engine.get()
    blobs = await engine.store.blobs([record.id], "outcome")

    def masked() -> dict[str, Any]:
        stored = readable(blobs.get((record.id, "outcome")))
        found: dict[str, Any] = {}
        for key in ("result", "details", "error"):
            if key in payload and stored.get(key) is not None:
                is_wide = key != "result"
                found[key], _ = bounded(stored[key], _NO_LIMIT, wide=is_wide, depth=_WHOLE_DEPTH)
        return found

    return payload | await asyncio.to_thread(masked)


def cut(
    response: dict[str, Any], record: Record, log_chars: int = SHOWN_LOG_CHARS
) -> dict[str, Any]:
    """Cut to fit what the callbacks have made of a `whole` payload."""
    response = dict(response)
    log = response.get("log")
    if isinstance(log, str) and len(log) > log_chars:
        response["log"] = f"[...]{log[-log_chars:]}"
    if _has_long_error(record):
        error = response.get("error")
        if not isinstance(error, str):
            return _cut_anywhere(response)
        response["error"] = one_line(error)
    if record.outcome.truncated:
        key = "result" if record.state == "done" else "details"
        if key not in response:
            return _cut_anywhere(response)
        response[key], is_still_cut = bounded(response[key])
        if not is_still_cut:
            response.pop("truncated", None)
    return response


def _cut_anywhere(response: dict[str, Any]) -> dict[str, Any]:
    """Cut the whole response, since a callback has moved the long text to a key of its own."""
    shown: dict[str, Any] = bounded(response)[0]
    return shown


def as_text(result: Any) -> str:
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)


async def cut_and_save(
    screened: dict[str, Any], record: Record, ctx: InvocationContext, delta: dict[str, int]
) -> dict[str, Any]:
    """As `cut`. It also saves what the callbacks have left of a long result, as an artifact."""
    response = cut(screened, record)
    job_id = record.id
    if not (is_long(record) and "result" in screened):
        return response
    result = screened["result"]
    if result == response["result"]:
        return response
    service = ctx.artifact_service
    if service:
        name = f"{job_id}-result.{'txt' if isinstance(result, str) else 'json'}"
        data = (await asyncio.to_thread(as_text, result)).encode(errors="replace")
        # `adk web` prints a text artifact whole in the chat.
        part = types.Part.from_bytes(data=data, mime_type="application/octet-stream")
        ids: dict[str, Any] = {
            "app_name": ctx.app_name,
            "user_id": ctx.user_id,
            "session_id": ctx.session.id,
        }
        try:
            delta[name] = await call_app_code(
                lambda: service.save_artifact(**ids, filename=name, artifact=part),
                "The artifact service",
            )
            response["files"] = [*response.get("files", ()), {"artifact": name}]
        except Exception as error:  # `check_job` can still read it.
            logger.warning("The result of %s is not saved: %s", job_id, one_line(repr(error)))
    return response


def page(response: dict[str, Any], record: Record, offset: int) -> dict[str, Any]:
    """A screened response, with the part of its result that begins at `offset`."""
    if "result" not in response:
        return _cut_anywhere(response)
    text = as_text(response["result"])
    end = offset + MAX_SHOWN_CHARS
    rest = cut(response | {"result": ""}, record)
    more = {"next_offset": end} if end < len(text) else {}
    return rest | {"result": text[offset:end], "result_length": len(text), **more}
