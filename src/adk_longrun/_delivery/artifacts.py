"""Turns a job's attached files into ADK artifacts."""

import logging
import mimetypes
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePath
from typing import Any

from google.adk.agents import InvocationContext
from google.genai import types

from .. import _engine
from .._core.files import MAX_COUNT, free_name
from .._core.record import File, Record
from .._core.text import bounded, one_line
from .faults import call_app_code, within

# `adk web` prints a text artifact whole in the chat, and a few large ones freeze its page.
_MAX_TEXT_BYTES = 100_000
_BYTES = "application/octet-stream"
_TEXT = {".log": "text/plain", ".jsonl": "text/plain", ".csv": "text/csv"}
# The time limit for saving a file late. It is short, since the user's next message waits for it.
_LATE_SECONDS = 15
_SERVICE = "The artifact service"
_LARGE = "It is too large for an artifact. The user can download it from the job store."
_LATE = "It could not be saved yet. It is kept, and will be added to the conversation later."

logger = logging.getLogger("adk_longrun")


class Artifacts:
    """Saves one job's files as artifacts, and renames or drops them as the callbacks decide."""

    def __init__(self, record: Record, ctx: InvocationContext) -> None:
        self._record = record
        self._service = ctx.artifact_service
        self._session = ctx.session
        app, user, session = record.scope
        self._ids: dict[str, Any] = {"app_name": app, "user_id": user, "session_id": session}
        self._files = dict(islice(record.outcome.files.items(), MAX_COUNT)) if record.final else {}
        #: The version of each artifact that has been saved, by name.
        self.versions: dict[str, int] = {}
        #: The name for each file that could not be saved, by the file's id.
        self.unsaved: dict[str, str] = {}

    async def save_all(self) -> list[dict[str, Any]]:
        """Save the files, and return the payload's `files`."""
        listed: list[dict[str, Any]] = []
        for name, file in self._files.items():
            entry = {"path": file.path and bounded(file.path, 1000)[0], "note": file.note}
            if file.is_large:
                entry = {"name": name, "download": file.id, **entry, "note": _LARGE}
            elif self._service and file.is_stored:
                entry["artifact"] = name
                if not await self.save(file, name):
                    entry["note"] = _LATE
            listed.append({key: value for key, value in entry.items() if value} or {"name": name})
        if listed and (cut := len(self._record.outcome.files) - len(listed)):
            listed.append({"note": f"{cut} more files were cut."})
        return listed

    async def save(self, file: File, name: str, *, once: bool = False) -> bool:
        """Return whether the file was saved. After one failure, the other files are not tried.

        Args:
            once: Make one short try, with no retries.
        """
        if not self.unsaved:
            try:
                work = partial(self._save, file, name)
                saving = (
                    within(_LATE_SECONDS, work(), _SERVICE)
                    if once
                    else call_app_code(work, _SERVICE)
                )
                self.versions[name] = await saving
                return True
            except Exception as error:
                cause = one_line(f"{type(error).__name__}: {error}")
                logger.warning("A file of %s will be saved later: %s", self._record.id, cause)
        self.unsaved[file.id] = name
        return False

    async def _save(self, file: File, name: str) -> int:
        engine = await _engine.get()
        data = await engine.store.file(self._record.id, file)
        if data is None or self._service is None:
            raise FileNotFoundError("There is no copy of it, or no artifact service.")
        kind = file.mime_type or _TEXT.get(PurePath(name).suffix) or mimetypes.guess_type(name)[0]
        if not kind or (kind.startswith("text/") and len(data) > _MAX_TEXT_BYTES):
            kind = _BYTES
        part = types.Part.from_bytes(data=data, mime_type=kind)
        return await self._service.save_artifact(**self._ids, filename=name, artifact=part)

    async def apply_renames(self, response: dict[str, Any], delta: dict[str, int]) -> None:
        """Rename or drop artifacts to match what the callbacks left in `response` and `delta`."""
        listed = response.get("files")
        shown = listed if isinstance(listed, list) and len(listed) >= len(self._files) else []
        dropped = [name for name in self.versions if name not in delta]
        added = [name for name in delta if name not in self.versions and not await self._has(name)]
        renamed = dict(zip(dropped, added, strict=False))
        for index, (name, file) in enumerate(self._files.items()):
            entry = shown[index] if shown and isinstance(shown[index], dict) else {}
            wanted = renamed.get(name) or str(entry.get("artifact", name))
            is_dropped = name in dropped and name not in renamed
            if file.is_large or (not is_dropped and wanted == name):
                continue
            await self._remove(file, name)
            for each in (name, renamed.get(name, name)):
                delta.pop(each, None)
            entry.pop("artifact", None)
            # The path would show the name that the callback has hidden.
            if name in str(entry.get("path")):
                del entry["path"]
            if is_dropped:
                entry["note"] = "This file was withheld."
            else:
                taken = {*self._files, *self.versions, *self.unsaved.values()} - {name}
                entry["artifact"] = wanted = free_name(wanted, taken.__contains__)
                if await self.save(file, wanted):
                    delta[wanted] = self.versions[wanted]

    async def withhold(self) -> None:
        """Delete all the saved files, because the result that they belong to is withheld."""
        for name, file in self._files.items():
            await self._remove(file, name)

    async def _has(self, name: str) -> bool:
        """Whether an artifact has this name. If the service fails, assume that one has."""
        with suppress(Exception):
            return bool(
                self._service and await self._service.list_versions(**self._ids, filename=name)
            )
        return True

    async def _remove(self, file: File, name: str) -> None:
        """Delete the file's artifact, unless the session had one of that name before.

        The service deletes every version of a name, so the earlier ones would be lost too.
        """
        self.unsaved.pop(file.id, None)
        is_known = any(name in event.actions.artifact_delta for event in self._session.events)
        was_saved = self.versions.pop(name, None) is not None
        service = self._service
        if service and was_saved and not is_known:
            await call_app_code(
                lambda: service.delete_artifact(**self._ids, filename=name), _SERVICE
            )
