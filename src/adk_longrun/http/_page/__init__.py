"""The chat page: its files, and the routes that only it needs.

Every address in it is relative, so it works under any prefix.
"""

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import FileResponse
from google.adk.runners import Runner
from markdown_it import MarkdownIt

from ..._core import clock
from ..._harness.pool import TaskPool
from ...offline import Commands
from .._bodies import MAX_MESSAGE_BYTES, Body, read_json
from .._errors import errors_as_json
from .conversations import Conversations

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}

_STATIC = Path(__file__).with_name("static")
# The Windows registry often calls a script text/plain, and a browser would then refuse to run it.
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}

# This preset escapes raw HTML and refuses script links. An image would be a request to any server
# that the model names, with whatever the model put in its URL.
_markdown = MarkdownIt("js-default", {"breaks": True}).disable("image")


class _Texts(Body):
    texts: list[str]


def page_routes(
    harnesses: Mapping[str, TaskPool], user: Callable[..., Any], *, is_operator: bool
) -> APIRouter:
    """`harnesses` has each one under the address of its router, relative to the page's."""
    user_of = Depends(user)
    routes = APIRouter(
        dependencies=[user_of, Depends(errors_as_json, scope="function")], include_in_schema=False
    )
    files = {path.name: path for path in _STATIC.iterdir() if path.suffix in _TYPES}
    conversations = Conversations(is_operator=is_operator)
    for harness in harnesses.values():
        harness.serve_closed_sessions()  # A reminder must fire while its chat is in no tab.

    @routes.get("/")
    async def page() -> Response:
        return FileResponse(_STATIC / "index.html", media_type="text/html", headers=HEADERS)

    @routes.get("/longrun/static/{name}")
    async def static_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404, "There is no such file.")
        return FileResponse(files[name], media_type=_TYPES[files[name].suffix], headers=HEADERS)

    @routes.get("/longrun/site")
    async def describe_site(response: Response, user_id: str = user_of) -> dict[str, Any]:
        response.headers["Cache-Control"] = "no-store"
        agents = [
            {
                "name": harness.runner.app_name,
                "description": harness.runner.agent.description,
                "phrases": _phrases(harness.runner),
                "url": url,
            }
            for url, harness in harnesses.items()
        ]
        return {"user": user_id, "is_operator": is_operator, "agents": agents, "now": clock.now()}

    @routes.get("/longrun/conversations")
    async def list_conversations(response: Response, user_id: str = user_of) -> dict[str, Any]:
        """It names the user, so that a tab notices when somebody else has signed in."""
        response.headers["Cache-Control"] = "no-store"
        listed = []
        for harness in harnesses.values():
            listed += await conversations.of(harness.runner, user_id)
        return {"user": user_id, "conversations": listed}

    @routes.post("/longrun/markdown")
    async def render(request: Request) -> list[str]:
        given = await read_json(request, _Texts, MAX_MESSAGE_BYTES)
        return await asyncio.to_thread(lambda: [_markdown.render(text) for text in given.texts])

    return routes


def _phrases(runner: Runner) -> list[str]:
    """What the user can say first, if commands stand in for the agent's model."""
    rules = getattr(getattr(runner.agent, "model", None), "rules", None)
    return rules.examples if isinstance(rules, Commands) else []
