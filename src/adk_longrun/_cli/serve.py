"""`adk-longrun serve`."""

from __future__ import annotations

import asyncio
import socket
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .._core.text import one_line
from .._engine.settings import settings
from .loading import FOLDER, load_apps

if TYPE_CHECKING:
    from google.adk.runners import Runner

_MIN_TOKEN_CHARS = 16


@click.command()
@click.argument("folder", metavar="AGENTS_DIR", type=FOLDER)
@click.option("--port", default=8000, show_default=True, type=click.IntRange(0, 65535))
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="Any address but loopback needs a token in LONGRUN_SERVE_TOKEN.",
)
@click.option(
    "--session-service-uri",
    "--session_service_uri",
    "sessions",
    help="As for `adk web`, whose sessions are the default.",
)
@click.option(
    "--artifact-service-uri", "--artifact_service_uri", "artifacts", help="As for `adk web`."
)
def serve(folder: Path, port: int, host: str, sessions: str | None, artifacts: str | None) -> None:
    """Serve the agents, with a page on which you can chat while their jobs run."""
    from ..http._site.guard import is_loopback

    runners = _runners(folder, sessions, artifacts)
    token = settings().serve_token
    if not token and not is_loopback(host):
        raise click.ClickException(
            f"Whoever can reach {host} could run the agents and read every job. "
            "Set LONGRUN_SERVE_TOKEN to a long random secret first."
        )
    if token and len(token) < _MIN_TOKEN_CHARS:
        raise click.ClickException(
            f"LONGRUN_SERVE_TOKEN must have at least {_MIN_TOKEN_CHARS} characters."
        )
    family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise click.ClickException(
            f"Cannot listen on {name}:{port}: {error.strerror}. Try another --port or --host."
        ) from None
    url = f"http://{name}:{listener.getsockname()[1]}"
    with listener, suppress(KeyboardInterrupt):
        asyncio.run(_serve(runners, token, listener, url))


def _runners(folder: Path, sessions: str | None, artifacts: str | None) -> list[Runner]:
    """Runners with the services that `adk web` would give these agents."""
    from google.adk.auth.credential_service.in_memory_credential_service import (
        InMemoryCredentialService,
    )
    from google.adk.cli.service_registry import load_services_module
    from google.adk.cli.utils import service_factory
    from google.adk.cli.utils.agent_loader import AgentLoader
    from google.adk.runners import Runner

    apps = load_apps(folder)
    base = AgentLoader(str(folder)).agents_dir
    load_services_module(str(folder))
    try:
        session_service = service_factory.create_session_service_from_options(
            base_dir=base, session_service_uri=sessions
        )
        artifact_service = service_factory.create_artifact_service_from_options(
            base_dir=base, artifact_service_uri=artifacts, strict_uri=True
        )
    except (ValueError, ImportError) as error:
        raise click.ClickException(one_line(str(error))) from None
    return [
        Runner(
            app=app,
            app_name=name,
            session_service=session_service,
            artifact_service=artifact_service,
            memory_service=service_factory.create_memory_service_from_options(base_dir=base),
            credential_service=InMemoryCredentialService(),
        )
        for name, app in apps.items()
    ]


async def _serve(
    runners: list[Runner], token: str | None, listener: socket.socket, url: str
) -> None:
    import uvicorn

    from .. import _engine
    from ..http._site import site

    await _engine.get()  # A store that cannot be opened is then one line, not a traceback.
    # There is no access log, which would hold the tokens of callback URLs.
    config = uvicorn.Config(site(runners, token), log_level="warning", timeout_graceful_shutdown=5)
    async with AsyncExitStack() as stack:
        for runner in runners:
            await stack.enter_async_context(runner)
        click.echo(f"Serving {', '.join(runner.app_name for runner in runners)} at {url}")
        with suppress(asyncio.CancelledError):
            await uvicorn.Server(config).serve([listener])
            await asyncio.sleep(0)  # uvicorn repeats a Ctrl-C, which must not hit the clean-up.
