"""`Harness`: pushes updates into the sessions of a `Runner` that you own."""

import asyncio
from types import TracebackType
from typing import Self

from google.adk.agents import RunConfig
from google.adk.runners import Runner

from .conversation import Conversation
from .plugin import HarnessPlugin
from .writer import Turn, Writer

__all__ = ["Conversation", "Harness", "Turn"]


class Harness:
    """An async context manager that is the one writer of each session that it opens.

    Leaving it ends the pushing, not the jobs, and leaves the runner open.
    """

    def __init__(self, runner: Runner, *, run_config: RunConfig | None = None) -> None:
        self._runner = runner
        self._run_config = run_config
        self._plugin: HarnessPlugin | None = None
        self._conversations: dict[tuple[str, str], Conversation] = {}
        self._opening = asyncio.Lock()

    async def __aenter__(self) -> Self:
        plugin = HarnessPlugin(self._runner.agent)
        if self._runner.plugin_manager.get_plugin(plugin.name):
            raise RuntimeError("This runner is in a Harness already. Share that one.")
        self._runner.plugin_manager.plugins.insert(0, plugin)
        self._plugin = plugin
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        plugin, self._plugin = self._plugin, None
        try:
            await asyncio.gather(*(each.close() for each in list(self._conversations.values())))
        finally:
            if plugin:
                self._runner.plugin_manager.plugins.remove(plugin)

    async def open(self, *, user_id: str, session_id: str | None = None) -> Conversation:
        """Open a session, creating it if need be. Whatever it missed is pushed at once."""
        service, app_name = self._runner.session_service, self._runner.app_name
        async with self._opening:
            if self._plugin is None:
                raise RuntimeError("Open conversations inside `async with Harness(runner)`.")
            session = None
            if session_id := session_id and session_id.strip():
                if conversation := self._conversations.get((user_id, session_id)):
                    return conversation
                session = await service.get_session(
                    app_name=app_name, user_id=user_id, session_id=session_id
                )
            session = session or await service.create_session(
                app_name=app_name, user_id=user_id, session_id=session_id
            )
            key = (user_id, session.id)
            writer = Writer(self._runner, session, self._plugin, self._run_config)
            await writer.load()
            conversation = Conversation(writer, lambda: self._conversations.pop(key, None))
            self._conversations[key] = conversation
            return conversation
