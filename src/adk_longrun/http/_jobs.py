"""A user's open jobs, and the files that they may download."""

import itertools
from collections.abc import AsyncIterator

from fastapi import HTTPException
from google.adk.events import get_active_events

from .. import _engine
from .._core.queries import Filter
from .._delivery import services
from .._harness.conversation import SessionJobs
from .._harness.pool import TaskPool
from .._harness.session_task import SessionTask
from .._harness.summaries import Summary


async def open_jobs_of(sessions: TaskPool, user_id: str) -> list[Summary]:
    engine = await _engine.get()
    which = Filter(app=sessions.runner.app_name, user=user_id, final=False)
    records = await engine.store.find(which)
    summaries = {}
    for scope in {record.scope for record in records}:
        # An inner agent's jobs are in a session that the app's service does not have.
        if await services.exists(sessions.runner.session_service, scope):
            for summary in await SessionJobs(sessions.task(scope)).all():
                summaries[summary["job_id"]] = summary
    return [
        summaries[record.id] | {"session_id": record.scope.session}
        for record in sorted(records, key=lambda record: record.created_at)
        if record.id in summaries
    ]


async def artifact(task: SessionTask, name: str, version: int | None) -> bytes | None:
    """An artifact, by default its newest version.

    Only one that the session's events name is given.
    """
    events = get_active_events((await SessionJobs(task).session()).events)
    named = [each.actions.artifact_delta.get(name) for each in events]
    named = [each for each in named if each is not None and version in (None, each)]
    if not named or not (service := task.harness.runner.artifact_service):
        return None
    app, user, session = task.scope
    part = await service.load_artifact(
        app_name=app, user_id=user, session_id=session, filename=name, version=named[-1]
    )
    if part and part.inline_data:
        return part.inline_data.data or b""
    return part.text.encode() if part and part.text is not None else None


async def large_file(
    task: SessionTask, job_id: str, file_id: str
) -> tuple[str, AsyncIterator[bytes]]:
    """A large file's name and bytes, if the callbacks have left it among the job's `files`."""
    engine = await _engine.get()
    jobs = SessionJobs(task)
    record = await jobs.record(job_id)
    listed = (await jobs.summary(job_id)).get("files")
    entries = (
        [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    )
    names = [str(each.get("name")) for each in entries if each.get("download") == file_id]
    files = [file for file in record.outcome.files.values() if file.id == file_id]
    if not (names and files):
        raise HTTPException(404, "There is no such file.")

    async def pieces() -> AsyncIterator[bytes]:
        for number in itertools.count():
            piece = await engine.store.piece(job_id, files[0], number)
            if not piece:
                await jobs.record(job_id)  # If it has been pruned, the download must break off.
                return
            yield piece

    return names[0], pieces()
