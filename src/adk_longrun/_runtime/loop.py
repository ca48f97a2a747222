"""The engine's own event loop, on which every attempt of the process runs."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class EngineLoop:
    def __init__(self) -> None:
        # A loop keeps the context that it is made in, and the caller's holds an agent.
        self._loop = contextvars.Context().run(asyncio.new_event_loop)
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="longrun-engine", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())

    def soon(self, work: Callable[..., object], *args: Any) -> None:
        """Safe from any thread. `work` sees none of the caller's context variables."""
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(work, *args, context=contextvars.Context())

    def close(self) -> None:
        """Cancel what still runs."""
        self.soon(self._closing.set)
        self._thread.join(10)
