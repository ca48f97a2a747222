"""Turns a job's attached files into ADK artifacts."""

import asyncio
import mimetypes
from functools import partial
from pathlib import Path
from typing import Any

from google.adk.artifacts import BaseArtifactService
from google.genai import types

from .._model.record import Record
from .._model.text import bounded, one_line
from . import retries

MAX_ARTIFACT_BYTES = 20 << 20
MAX_FILES = 20
_TEXT = {".log": "text/plain", ".jsonl": "text/plain", ".csv": "text/csv"}


async def save(
    record: Record, service: BaseArtifactService | None
) -> tuple[list[dict[str, Any]], dict[str, int]]:
    """The payload's `files` and the event's `artifact_delta`. A problem costs only the artifact."""
    files: list[dict[str, Any]] = []
    versions: dict[str, int] = {}
    for path in map(Path, record.files[:MAX_FILES]):
        files.append(entry := {"path": bounded(str(path), 1000)[0]})
        name = one_line(path.name, wide=False).replace(
            ":", "_"
        )  # "user:" would widen an artifact's scope.
        if name in versions:
            name = f"{len(files)}-{name}"
        try:
            part = await asyncio.to_thread(_read, path) if service else None
            if service and part:
                app, user, session = record.scope
                ids: dict[str, Any] = {"app_name": app, "user_id": user, "session_id": session}
                store = partial(service.save_artifact, **ids, filename=name, artifact=part)
                versions[name] = await retries.insist(store)
                entry["artifact"] = name
            elif service:
                entry["note"] = f"Over {MAX_ARTIFACT_BYTES >> 20} MiB, so only the path is given."
        except Exception as error:
            entry["note"] = one_line(f"Not attached: {error}", 200)
    if len(record.files) > MAX_FILES:
        files.append({"note": f"{len(record.files) - MAX_FILES} more files were cut."})
    return files, versions


def _read(path: Path) -> types.Part | None:
    if path.stat().st_size > MAX_ARTIFACT_BYTES:
        return None
    kind = _TEXT.get(path.suffix) or mimetypes.guess_type(path)[0] or "application/octet-stream"
    return types.Part.from_bytes(data=path.read_bytes(), mime_type=kind)
