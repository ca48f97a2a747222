"""What all the parts of one harness share."""

import asyncio
import logging
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

from google.adk.agents import RunConfig
from google.adk.runners import Runner
from google.adk.sessions import Session
from google.adk.sessions.base_session_service import GetSessionConfig

from .._core.record import Scope
from .._core.text import one_line
from .._delivery import services
from .._delivery.plugins import HarnessPlugin
from .._tools.background import adapted
from .._tools.reuse import watch

logger = logging.getLogger("adk_longrun")


@dataclass
class HarnessState:
    """The runner, the settings and the background tasks of one harness."""

    runner: Runner
    run_config: RunConfig
    has_on_turn: bool
    #: Whether the sweeper runs. The store is then read for every session, with or without jobs.
    is_serving: bool = False
    plugin: HarnessPlugin = field(default_factory=lambda: HarnessPlugin(adapted, watch))
    _tasks: set[asyncio.Task[None]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.plugin.run_config = self.run_config

    async def session(self, scope: Scope, config: GetSessionConfig | None = None) -> Session | None:
        return await services.read(self.runner.session_service, scope, config)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task that is cancelled when the harness closes."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("A task of the harness failed: %s", one_line(repr(error)))

    async def cancel_tasks(self) -> None:
        while tasks := [each for each in self._tasks if each is not asyncio.current_task()]:
            for task in tasks:  # ADK can swallow a cancellation while it cleans up a run.
                task.cancel()
            await asyncio.wait(tasks, timeout=5)
