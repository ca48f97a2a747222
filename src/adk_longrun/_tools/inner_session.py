"""The session of an agent that a job's body runs. A restartable job keeps it in its journal."""

import asyncio
import json
import mimetypes
from typing import Any

from google.adk.artifacts import InMemoryArtifactService
from google.adk.events import Event
from google.adk.sessions import InMemorySessionService, Session
from google.genai import types
from pydantic import BaseModel

from .. import _engine
from .._adk import ABORTED, CREDENTIAL, hide_new_checkpoint, marks_of_cut_nodes
from .._core.ids import digest
from .._core.record import SHARED_APP, SHARED_USER, Scope
from .._delivery import trees
from .._delivery.callers import JobSessionService
from .._delivery.reading import from_model
from .._execution.job import Job, operations_of

_NOT_KEPT = "[A file was here, which was too large to keep.]"


class Item(BaseModel):
    """An event with the artifacts that it saved, or the end of a turn with its reply."""

    event: Event | None = None
    artifacts: dict[str, types.Part] = {}
    reply: str = ""
    #: Whether the conversation ended here.
    is_last: bool = False


class InnerSession(InMemorySessionService, JobSessionService):
    """A service with one session. It writes each event to the journal before the agent goes on."""

    def __init__(self, job: Job, agent_name: str, request: str) -> None:
        super().__init__()
        self._job = job
        self._notes = operations_of(job).notes
        self.name = self._notes.name(agent_name, request)
        self.id = f"{trees.INNER_SESSION_PREFIX}{job.id}-{digest(self.name)[:8]}"
        self.scope = Scope(job.app_name, job.user_id, self.id)
        self.artifacts = InMemoryArtifactService()
        self.items: list[Item] = []
        #: Whether the session is stored. It is not in a step, or in a job that cannot restart.
        self.is_stored = self._notes.can_keep()
        self._ids: dict[str, Any] = {
            "app_name": job.app_name,
            "user_id": job.user_id,
            "session_id": self.id,
        }
        self._count = 0
        self._write_lock = asyncio.Lock()

    async def open(self, state: dict[str, Any]) -> Session:
        """Create the session, and restore what earlier runs of the job have stored."""
        session = await self.create_session(**self._ids, state=state)
        while stored := self._notes.recall(self.next_name):
            item = Item.model_validate_json(stored)
            self._count += 1
            self.is_stored = True
            if item.event and item.event.error_code == ABORTED:
                continue  # ADK has closed the open calls at an orderly stop, but the run goes on.
            self.items.append(item)
            if item.event:
                await super().append_event(session, item.event)
            for name, part in item.artifacts.items():
                await self.artifacts.save_artifact(**self._ids, filename=name, artifact=part)
        if self.items and self.items[-1].event:  # A turn was under way.
            for mark in marks_of_cut_nodes(session.events):
                await super().append_event(session, mark)
        if any(event.get_function_calls() for event in session.events):
            await self._adopt_jobs()
        return session

    async def _adopt_jobs(self) -> None:
        """Release 0.3.0 started an inner agent's jobs under one shared app and user."""
        engine = await _engine.get()
        await engine.move.persistently(Scope(SHARED_APP, SHARED_USER, self.id), self.scope)

    @property
    def next_name(self) -> str:
        """The name of the journal note that the next item goes into."""
        return f"{self.name} {self._count + 1}"

    async def append_event(self, session: Session, event: Event) -> Event:
        event = await super().append_event(session, event)
        if not event.partial:
            hide_new_checkpoint(session.events)
            await self.add(await self.item_of(event))
        return event

    async def item_of(self, event: Event) -> Item:
        saved = {
            name: await self.artifacts.load_artifact(**self._ids, filename=name)
            for name in event.actions.artifact_delta
        }
        return Item(event=event, artifacts={name: part for name, part in saved.items() if part})

    def replies(self) -> list[str]:
        return list(filter(None, dict.fromkeys(item.reply for item in self.items)))

    def state_changes(self) -> dict[str, Any]:
        events = [item.event for item in self.items if item.event]
        changes = (change for event in events for change in event.actions.state_delta.items())
        return {key: value for key, value in changes if not key.startswith("temp:")}

    async def add(self, item: Item) -> None:
        async with self._write_lock:
            self.items.append(item)
            if self.is_stored and _should_store(item):
                stored = item.model_dump_json(exclude_none=True, fallback=str)
                if not self._notes.can_keep(len(stored)):
                    self.attach(files_of([item]))  # So the user gets them after a replay too.
                    stored = json.dumps(json.loads(stored, object_hook=_without_files))
                name = self.next_name
                self._count += 1
                await self._notes.keep(name, stored)

    def attach(self, files: list[types.Part]) -> None:
        for blob in filter(None, (part.inline_data for part in files)):
            self._job.attach(
                data=blob.data or b"", name=blob.display_name, mime_type=blob.mime_type
            )


def files_of(items: list[Item]) -> list[types.Part]:
    """What the agent's model has made, and the newest version of each artifact. Each has a name."""
    files: dict[str, types.Part] = {}
    for item in items:
        event = item.event
        parts = event.content.parts if event and event.content and from_model(event) else None
        for index, part in enumerate(parts or ()):
            if event and (part.inline_data or part.file_data) and not part.thought:
                blob = part.inline_data or types.Blob()
                suffix = mimetypes.guess_extension(blob.mime_type or "") or ""
                name = f"{event.author}-{digest([event.id, index])[:6]}{suffix}"
                files[blob.display_name or name] = part
        files |= {name.removeprefix("user:"): part for name, part in item.artifacts.items()}
    return [_named(name, part) for name, part in files.items() if part.text != _NOT_KEPT]


def _named(name: str, part: types.Part) -> types.Part:
    if part.file_data:
        return types.Part(text=part.file_data.file_uri)
    blob = part.inline_data or types.Blob(data=(part.text or "").encode(), mime_type="text/plain")
    return types.Part(inline_data=blob.model_copy(update={"display_name": name}))


def _should_store(item: Item) -> bool:
    """An error is left out, so that a retry gets past it. So is what may hold a credential."""
    event = item.event
    if not event:
        return True
    asks = any(call.name == CREDENTIAL for call in event.get_function_calls())
    return not (
        asks or event.actions.requested_auth_configs or (event.error_code and not event.content)
    )


def _without_files(value: dict[str, Any]) -> dict[str, Any]:
    """An `object_hook` for `json.loads` that replaces each file with a note."""
    if "inline_data" in value:
        return {"text": _NOT_KEPT, "thought": True}
    if "response" in value and "name" in value:  # A function response's parts cannot be text.
        value.pop("parts", None)
    return value
