"""The routes of a signed-in user. None of them reaches another user's sessions or jobs."""

import copy
import json
import logging
import re
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from google.adk.events import Event
from sse_starlette import EventSourceResponse, ServerSentEvent
from sse_starlette.sse import SendTimeoutError

from .. import Harness, _adk
from .._core.errors import InboxFull
from .._core.record import Scope
from .._delivery import services
from .._harness import pool_of
from .._harness.conversation import SessionJobs
from ._bodies import (
    MAX_ANSWER_BYTES,
    MAX_MESSAGE_BYTES,
    Answer,
    Message,
    NewSession,
    parse,
    read,
    read_json,
)
from ._callbacks import callbacks
from ._deleting import delete
from ._errors import errors_as_json
from ._jobs import artifact, large_file, open_jobs_of
from ._lifespan import keep_tokens_out_of_the_access_log, serving
from ._page import page_routes
from ._schemas import Created, JobSummary, ListedSession, OpenJob, Problem, gives, streams, takes

KEEP_ALIVE_SECONDS = 15
_STALLED_READER_SECONDS = 60
_MESSAGE_ID = re.compile(r"[\w-]{1,64}", re.ASCII)

logger = logging.getLogger("adk_longrun")


def router(
    harness: Harness,
    *,
    user: Callable[..., Any],
    state: Callable[..., Any] | None = None,
    page: bool = False,
) -> APIRouter:
    """Routes for `app.include_router`.

    The harness is entered when the app starts, unless your own lifespan has entered it.

    Args:
        user: Your sign-in: a dependency that gives a user id, or None.
        state: A dependency that gives the state with which a new session begins.
        page: Also serve the chat page, at the router's `/`, to a user who is signed in.
    """
    inside = pool_of(harness)
    app_name = inside.runner.app_name
    sessions = inside.runner.session_service

    async def signed_in(user_id: Annotated[Any, Depends(user)]) -> str:
        if user_id is None or user_id == "":
            raise HTTPException(401, "Sign in first.")
        if not isinstance(user_id, str):
            raise TypeError(f"`user` must give a user id as a str, not {type(user_id).__name__}.")
        return user_id

    async def own_session(session_id: str, user_id: Annotated[str, Depends(signed_in)]) -> Scope:
        scope = Scope(app_name, user_id, session_id)
        # ADK strips an id before it looks it up, and a database refuses a NUL.
        is_an_id = session_id.isprintable() and session_id == session_id.strip()
        if is_an_id and await services.exists(sessions, scope):
            await inside.serve()
            return scope
        raise HTTPException(404, "There is no such session.")

    user_of = Depends(signed_in)
    scope_of = Depends(own_session)

    # The sign-in comes first, so that its exceptions reach the app's own handlers.
    routes = APIRouter(
        dependencies=[user_of, Depends(errors_as_json, scope="function")],
        responses={"4XX": {"model": Problem}},
    )
    state_of = Depends(state or _no_state)

    # It has a router of its own, so that the exceptions of `state` reach the app's handlers too.
    creating = APIRouter(
        dependencies=[user_of, state_of, Depends(errors_as_json, scope="function")],
        responses={"4XX": {"model": Problem}},
    )

    @creating.post(
        "/sessions", **gives(Created, 201), openapi_extra=takes(NewSession, required=False)
    )
    async def create_session(
        request: Request, user_id: str = user_of, first_state: Any = state_of
    ) -> dict[str, str]:
        body = await read(request, MAX_ANSWER_BYTES)
        if body:
            parse(request, body, NewSession)
        if not isinstance(first_state, dict | None):
            raise TypeError(f"`state` must give a dict, not {type(first_state).__name__}.")
        session = await sessions.create_session(
            app_name=app_name, user_id=user_id, state=copy.deepcopy(first_state)
        )
        return {"id": session.id}

    @routes.get("/jobs", **gives(list[OpenJob]))
    async def list_open_jobs(user_id: str = user_of) -> list[dict[str, Any]]:
        """The user's open jobs in all their sessions, oldest first."""
        await inside.serve()
        return await open_jobs_of(inside, user_id)

    @routes.get("/sessions", **gives(list[ListedSession]))
    async def list_sessions(user_id: str = user_of) -> list[dict[str, Any]]:
        """The user's sessions, newest first."""
        found = (await sessions.list_sessions(app_name=app_name, user_id=user_id)).sessions
        found.sort(key=lambda session: -session.last_update_time)
        return [{"id": each.id, "updated_at": each.last_update_time} for each in found]

    @routes.delete("/sessions/{session_id}", status_code=204)
    async def delete_session(scope: Scope = scope_of) -> None:
        """Delete the session and its artifacts, and cancel its jobs."""
        await delete(inside.task(scope))

    @routes.post(
        "/sessions/{session_id}/messages", **gives(Created, 202), openapi_extra=takes(Message)
    )
    async def post_message(
        request: Request,
        scope: Scope = scope_of,
        idempotency_key: Annotated[str | None, Header()] = None,
    ) -> dict[str, str]:
        """Accept `{"text": ...}` or ADK's `newMessage`. The reply comes on the event stream."""
        if idempotency_key is not None and not _MESSAGE_ID.fullmatch(idempotency_key):
            raise HTTPException(422, "Idempotency-Key must be 1 to 64 letters, digits, - or _.")
        message = await read_json(request, Message, MAX_MESSAGE_BYTES)
        task = inside.task(scope)
        message_id = idempotency_key or secrets.token_hex(12)
        try:
            await task.inbox.post(message.content, message_id)
        except InboxFull as error:
            raise HTTPException(429, str(error), {"Retry-After": "5"}) from None
        except ValueError as error:
            raise HTTPException(422, str(error)) from None
        task.wake()
        return {"id": message_id}

    @routes.get("/sessions/{session_id}/events", **streams("text/event-stream"))
    async def stream_events(
        scope: Scope = scope_of,
        after: str | None = None,
        last_event_id: Annotated[str | None, Header()] = None,
    ) -> Response:
        """Server-sent events: the stored ones after an id, then live ones and jobs' progress."""

        async def stream() -> AsyncIterator[ServerSentEvent]:
            async with aclosing(inside.task(scope).events(last_event_id or after)) as items:
                async for item in items:
                    yield _as_sse(item)

        return _Stream(
            stream(), ping=KEEP_ALIVE_SECONDS, send_timeout=_STALLED_READER_SECONDS, sep="\n"
        )

    @routes.get("/sessions/{session_id}/jobs", **gives(list[JobSummary]))
    async def list_jobs(scope: Scope = scope_of) -> list[dict[str, Any]]:
        return await SessionJobs(inside.task(scope)).all()

    @routes.post("/sessions/{session_id}/jobs/{job_id}/cancel", **gives(JobSummary))
    async def cancel_job(job_id: str, scope: Scope = scope_of) -> dict[str, Any]:
        """Cancel a job. If it has ended first, it stays as it is: look at `status`."""
        return await SessionJobs(inside.task(scope)).cancel(job_id)

    @routes.post(
        "/sessions/{session_id}/jobs/{job_id}/resolve",
        **gives(JobSummary),
        openapi_extra=takes(Answer),
    )
    async def resolve_job(job_id: str, request: Request, scope: Scope = scope_of) -> dict[str, Any]:
        """Answer a job's question with `{"answer": ..., "question_id": ...}`."""
        jobs = SessionJobs(inside.task(scope))
        await jobs.record(job_id)
        given = await read_json(request, Answer, MAX_ANSWER_BYTES)
        return await jobs.resolve(job_id, given.answer, given.question_id)

    @routes.get("/sessions/{session_id}/files/{name:path}", **streams("application/octet-stream"))
    async def download(name: str, version: int | None = None, scope: Scope = scope_of) -> Response:
        """An artifact that the session's events name."""
        data = await artifact(inside.task(scope), name, version)
        if data is None:
            raise HTTPException(404, "There is no such file.")
        return Response(data, headers=_as_download(name))

    @routes.get(
        "/sessions/{session_id}/jobs/{job_id}/files/{file_id}",
        **streams("application/octet-stream"),
    )
    async def download_large(job_id: str, file_id: str, scope: Scope = scope_of) -> Response:
        """An attached file that is too large for an artifact, by its `download` in the payload."""
        name, pieces = await large_file(inside.task(scope), job_id, file_id)
        return StreamingResponse(pieces, headers=_as_download(name))

    keep_tokens_out_of_the_access_log()
    everything = APIRouter(lifespan=lambda app: serving(inside))
    everything.include_router(creating)
    everything.include_router(routes)
    everything.include_router(callbacks)
    if page:
        everything.include_router(page_routes({".": inside}, signed_in, is_operator=False))
    return everything


async def _no_state() -> None:
    return None


def _as_download(name: str) -> dict[str, str]:
    filename = quote(name.rpartition("/")[2], safe="")
    return {
        "Content-Type": "application/octet-stream",
        "Content-Disposition": f"attachment; filename*=UTF-8''{filename}",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "private, no-store",
    }


class _Stream(EventSourceResponse):
    async def __call__(self, *asgi: Any) -> None:
        try:
            await super().__call__(*asgi)
        except* SendTimeoutError:
            logger.warning("A reader that took no events has been cut off.")


def _as_sse(item: Event | dict[str, Any]) -> ServerSentEvent:
    if not isinstance(item, Event):
        return ServerSentEvent(json.dumps(item), event="job", sep="\n")
    stored_id = None if item.partial else item.id
    return ServerSentEvent(json.dumps(_adk.for_client(item)), event="event", id=stored_id, sep="\n")
