"""What the page needs to show conversations: the agents, titles, and Markdown as HTML."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastapi import APIRouter, Depends, HTTPException, Request
from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.sessions import Session
from markdown_it import MarkdownIt

from ... import _runtime
from ..._delivery import services
from ..._delivery.reading import from_user, mark_of, text_of
from ..._delivery.transcript import Transcript
from ..._model.marks import Speech, Update
from ..._model.queries import Filter
from ..._model.record import Scope
from ..._model.text import one_line
from ...offline import Commands
from .._bodies import MAX_MESSAGE_BYTES, Body, read_json
from .._errors import errors_as_json

_TITLED = 100

# This preset escapes raw HTML and refuses script links. An image would be a request to any server
# that the model names, with whatever the model put in its URL.
_markdown = MarkdownIt("js-default", {"breaks": True}).disable("image")


class _Texts(Body):
    texts: list[str]


class _Outline(NamedTuple):
    title: str
    #: Whether the agent itself waits for the user, as opposed to one of its jobs.
    asks: bool


def reading_routes(runners: Sequence[Runner], user_id: str) -> APIRouter:
    routes = APIRouter(dependencies=[Depends(errors_as_json, scope="function")])
    by_name = {runner.app_name: runner for runner in runners}
    outlines: dict[Scope, tuple[float, _Outline]] = {}

    async def outline(runner: Runner, listed: Session) -> _Outline:
        """A session is read again only when it has changed."""
        scope = Scope(runner.app_name, user_id, listed.id)
        if scope not in outlines or outlines[scope][0] != listed.last_update_time:
            session = await services.read(runner.session_service, scope)
            outlines[scope] = (listed.last_update_time, _outline(session or listed))
        return outlines[scope][1]

    @routes.get("/apps")
    async def list_agents() -> list[dict[str, Any]]:
        return [
            {"name": name, "description": runner.agent.description, "phrases": _phrases(runner)}
            for name, runner in by_name.items()
        ]

    @routes.get("/apps/{name}/conversations")
    async def list_conversations(name: str) -> list[dict[str, Any]]:
        """The sessions, newest first. The newest have their first message as a title."""
        if not (runner := by_name.get(name)):
            raise HTTPException(404, "There is no such agent.")
        found = await runner.session_service.list_sessions(app_name=name, user_id=user_id)
        newest = sorted(found.sessions, key=lambda session: -session.last_update_time)
        engine, pending = await _runtime.get(), Filter(app=name, user=user_id, states=["pending"])
        asking = {job.scope.session for job in await engine.store.find(pending)}
        listed = []
        for n, session in enumerate(newest):
            title, asks = await outline(runner, session) if n < _TITLED else _Outline("", False)
            facts = {"id": session.id, "updated_at": session.last_update_time, "title": title}
            listed.append(facts | {"needs_answer": asks or session.id in asking})
        return listed

    @routes.post("/markdown")
    async def render(request: Request) -> list[str]:
        given = await read_json(request, _Texts, MAX_MESSAGE_BYTES)
        return await asyncio.to_thread(lambda: [_markdown.render(text) for text in given.texts])

    return routes


def _phrases(runner: Runner) -> list[str]:
    """What the user can say first, if commands stand in for the agent's model."""
    rules = getattr(getattr(runner.agent, "model", None), "rules", None)
    return rules.examples if isinstance(rules, Commands) else []


def _outline(session: Session) -> _Outline:
    said = (text_of(each) for each in session.events if from_user(each))
    transcript = Transcript(session)
    asks = _has_asked(transcript.events[transcript.last_message + 1 :])
    to_confirm = any(call.name == "adk_request_confirmation" for call in transcript.unanswered())
    return _Outline(one_line(next(filter(None, said), ""), 80), asks or to_confirm)


def _has_asked(events: Sequence[Event]) -> bool:
    """A job's question that the agent only passes on does not count: its card may answer it."""
    has_asked = is_relayed = False
    for mark in map(mark_of, events):
        if isinstance(mark, Update) and (mark.final or mark.question):
            has_asked, is_relayed = False, not mark.final
        elif isinstance(mark, Speech) and mark.hand_back:
            has_asked = not is_relayed
    return has_asked
