"""The app behind `adk-longrun serve`: every agent's routes, the operator's, and the page."""

from collections.abc import Sequence
from urllib.parse import quote

from fastapi import FastAPI
from google.adk.agents import RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.runners import Runner

from ... import Harness
from ..._harness import pool_of
from .. import router
from .._callbacks import callbacks
from .._page import page_routes
from .guard import Guard, sign_in_route
from .operator import operator_routes

#: The user id that `adk web` has by default, so that the two show the same conversations.
USER = "user"


def site(runners: Sequence[Runner], token: str | None = None) -> FastAPI:
    """Without a token, the app answers only requests that are addressed to loopback."""
    app = FastAPI(openapi_url=None)
    streaming = RunConfig(streaming_mode=StreamingMode.SSE)
    harnesses = {}
    for runner in runners:
        harness = Harness(runner, run_config=streaming)
        app.include_router(router(harness, user=_only_user), prefix=f"/apps/{runner.app_name}")
        harnesses[f"apps/{quote(runner.app_name)}"] = pool_of(harness)
    app.include_router(page_routes(harnesses, _only_user, is_operator=True))
    for routes in (callbacks, operator_routes(runners), sign_in_route(token)):
        app.include_router(routes)
    app.add_middleware(Guard, token=token)
    return app


async def _only_user() -> str:
    return USER
