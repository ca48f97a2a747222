"""Starts and stops a router's harness with its server, and edits the server's access log."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from .. import _engine
from .._harness.pool import TaskPool

_TOKEN = re.compile(r"(?<=/callbacks/).*")

_running: set[TaskPool] = set()


@asynccontextmanager
async def serving(sessions: TaskPool) -> AsyncIterator[None]:
    is_ours = not sessions.is_entered
    if is_ours:
        await sessions.enter()
    _running.add(sessions)
    try:
        await sessions.serve()
        yield
    finally:
        await (sessions.leave() if is_ours else sessions.stop())
        _running.discard(sessions)
        # After a SIGTERM uvicorn ends the process with that signal, so no exit handler runs. The
        # jobs would count it as a crash. The engine of virtual time is the test's to close.
        if not _running and (engine := _engine.current()) and engine.host.opened_with:
            await asyncio.to_thread(_engine.close)


def keep_tokens_out_of_the_access_log() -> None:
    logging.getLogger("uvicorn.access").addFilter(_without_tokens)


def _without_tokens(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(
            _TOKEN.sub("***", each) if isinstance(each, str) else each for each in record.args
        )
    return True
