"""`adk-longrun chat`: a terminal chat in which the user can type while jobs run."""

from __future__ import annotations

import asyncio
import logging
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .._core.text import one_line, printable
from .loading import FOLDER, load_apps

if TYPE_CHECKING:
    from google.adk.runners import Runner

    from .. import Conversation, Turn

_BAR_WIDTH = 24


@click.command()
@click.argument("folder", metavar="AGENT_DIR", type=FOLDER)
@click.option("--session-id", "--session_id", help="Reopen this session, or create it.")
@click.option("--user-id", default="test_user", help="The default is the one that `adk run` uses.")
def chat(folder: Path, session_id: str | None, user_id: str) -> None:
    """Chat with an agent while its jobs run. Type exit, or press Ctrl-D, to leave."""
    from google.adk.artifacts import FileArtifactService
    from google.adk.runners import Runner
    from google.adk.sessions.sqlite_session_service import SqliteSessionService

    if not any((folder / name).exists() for name in ("agent.py", "root_agent.yaml")):
        raise click.ClickException(f"There is no agent.py in {folder}. Name one agent's folder.")
    # ADK logs a traceback for each error that it also raises, and we report those ourselves.
    logging.getLogger("google_adk").setLevel(logging.CRITICAL)
    logging.getLogger("adk_longrun").addHandler(logging.NullHandler())
    [app] = load_apps(folder).values()
    storage = folder / ".adk"
    storage.mkdir(exist_ok=True)
    runner = Runner(
        app=app,
        session_service=SqliteSessionService(str(storage / "session.db")),
        artifact_service=FileArtifactService(storage / "artifacts"),
    )
    if not asyncio.run(_chat(runner, user_id, session_id)):
        sys.exit(1)


async def _chat(runner: Runner, user_id: str, session_id: str | None) -> bool:
    """Returns whether every message was answered without an error."""
    from .. import Harness

    async with runner, Harness(runner) as harness:
        conversation = await harness.open(user_id=user_id, session_id=session_id)
        reopen = f"--session-id {printable(conversation.session_id)}"
        click.echo(f"Chatting with {runner.agent.name}. To come back later: {reopen}")
        on_terminal = sys.stdin.isatty() and sys.stdout.isatty()
        updates = asyncio.create_task(_print_updates(conversation))
        sends: list[asyncio.Task[bool]] = []
        async for line in _typed(conversation) if on_terminal else _piped():
            if line.strip() == "exit":
                break
            if line.strip():
                sends.append(asyncio.create_task(_send(conversation, line.strip())))
        else:
            if not on_terminal:  # Nobody can type any more, so see the jobs through.
                await asyncio.gather(*sends)
                while conversation.jobs() or await _awaits_result(conversation):
                    await asyncio.sleep(0.1)
        left = conversation.jobs()
        if left:
            click.echo(f"Open jobs: {len(left)}. Those that run in this process stop with it.")
        await conversation.close()
        await updates
        for send in sends:
            send.cancel()
        return False not in await asyncio.gather(*sends, return_exceptions=True)


async def _awaits_result(conversation: Conversation) -> bool:
    calls = await conversation.pending()
    return any(call.job_id for call in calls) and not _question(calls)


def _question(calls: list[Any]) -> Any:
    from .._adk import CONFIRMATION

    return next((call for call in calls if call.name == CONFIRMATION), None)


async def _send(conversation: Conversation, text: str) -> bool:
    try:
        asked = _question(await conversation.pending()) if _is_yes_or_no(text) else None
        if asked:
            _print(await conversation.inject(asked.id, {"confirmed": text.lower()[0] == "y"}))
        else:
            _print(await conversation.send(text))
    except Exception as error:
        click.echo(f"Error: {one_line(str(error))}")
        return False
    return True


def _is_yes_or_no(text: str) -> bool:
    return text.lower() in ("y", "yes", "n", "no")


async def _print_updates(conversation: Conversation) -> None:
    async for turn in conversation.updates():
        _print(turn)


def _print(turn: Turn | None) -> None:
    for event in turn.events if turn else ():
        if event.error_code:
            click.echo(f"Error: {one_line(event.error_message or event.error_code)}")
        for part in (event.content.parts or ()) if event.content else ():
            if part.text and not part.thought:
                spoken = event.content and event.content.role == "model"
                text = printable(part.text.strip())
                click.secho(f"[{event.author}]: {text}" if spoken else text, dim=not spoken)
            elif part.function_call and _question([part.function_call]):
                wanted = (part.function_call.args or {}).get("originalFunctionCall", {})
                action = one_line(f"{wanted.get('name')}({wanted.get('args')})")
                click.echo(f"Allow {action}? Type yes or no.")


async def _typed(conversation: Conversation) -> AsyncIterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.patch_stdout import patch_stdout

    def prompt() -> str:
        return "".join(f"{_bar(job)}\n" for job in conversation.jobs()) + "> "

    session: PromptSession[str] = PromptSession(prompt, refresh_interval=0.2, erase_when_done=True)
    with patch_stdout(raw=True), suppress(EOFError, KeyboardInterrupt):
        while True:
            line = await session.prompt_async()
            click.echo(f"> {printable(line)}")
            yield line


def _bar(job: dict[str, Any]) -> str:
    filled = int(job["progress"].rstrip("%")) * _BAR_WIDTH // 100
    bar = "█" * filled + "░" * (_BAR_WIDTH - filled)
    return (
        f"{job['name']} {job['job_id']} {bar} {job['progress']:>4} {job['elapsed_seconds']:.0f} s"
    )


async def _piped() -> AsyncIterator[str]:
    loop = asyncio.get_running_loop()
    lines = asyncio.Queue[str]()

    def read() -> None:
        # Unbuffered, because a thread that holds stdin's buffer at exit aborts the interpreter.
        with suppress(RuntimeError), open(sys.stdin.fileno(), "rb", 0, closefd=False) as source:
            for line in source:
                loop.call_soon_threadsafe(lines.put_nowait, line.decode("utf-8-sig", "replace"))
            loop.call_soon_threadsafe(lines.put_nowait, "")

    threading.Thread(target=read, daemon=True).start()
    while line := await lines.get():
        yield line
