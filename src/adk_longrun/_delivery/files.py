"""Turns a job's attached files into ADK artifacts."""

import asyncio
import mimetypes
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from google.adk.artifacts import BaseArtifactService
from google.genai import types

from .. import _runtime
from .._model.record import Record
from .._model.text import bounded, one_line
from .._runtime.attachments import MAX_FILE_BYTES, MAX_FILES, TOO_BIG
from . import retries

# `adk web` prints a text artifact whole in the chat, and a few large ones freeze its page.
_MAX_TEXT_BYTES = 100_000
_BYTES = "application/octet-stream"
_TEXT = {".log": "text/plain", ".jsonl": "text/plain", ".csv": "text/csv"}


async def save(
    record: Record, service: BaseArtifactService | None
) -> tuple[list[dict[str, Any]], dict[str, int]]:
    """The payload's `files` and the event's `artifact_delta`. A problem costs only the artifact."""
    files: list[dict[str, Any]] = []
    versions: dict[str, int] = {}
    for given, note in islice(record.files.items(), MAX_FILES):
        path = Path(given)
        files.append(entry := {"path": bounded(str(path), 1000)[0]})
        # "user:" would widen an artifact's scope.
        name = one_line(path.name, wide=False).replace(":", "_")
        if name in versions:
            name = f"{len(files)}-{name}"
        try:
            part = await _read(record, given) if service and not note else None
            if service and part:
                app, user, session = record.scope
                ids: dict[str, Any] = {"app_name": app, "user_id": user, "session_id": session}
                store = partial(service.save_artifact, **ids, filename=name, artifact=part)
                versions[name] = await retries.insist(store)
                entry["artifact"] = name
            elif service:
                entry["note"] = note or TOO_BIG
        except Exception as error:
            entry["note"] = one_line(f"Not attached: {error}", 200)
    if len(record.files) > MAX_FILES:
        files.append({"note": f"{len(record.files) - MAX_FILES} more files were cut."})
    return files, versions


async def _read(record: Record, given: str) -> types.Part | None:
    engine, path = await _runtime.get(), Path(given)
    data = await engine.call(engine.file, record.id, given)
    if data is None:  # The job is of format 1, or a rewind asks for a file that was delivered.
        if path.stat().st_size > MAX_FILE_BYTES:
            return None
        data = await asyncio.to_thread(path.read_bytes)
    kind = _TEXT.get(path.suffix) or mimetypes.guess_type(path)[0] or _BYTES
    if kind.startswith("text/") and len(data) > _MAX_TEXT_BYTES:
        kind = _BYTES
    return types.Part.from_bytes(data=data, mime_type=kind)
