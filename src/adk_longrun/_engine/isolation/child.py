"""The main program of a job's own process."""

import asyncio
import importlib.machinery
import itertools
import operator
import os
import socket
import sys
import types
from contextlib import suppress
from typing import Any

from ... import _engine
from ..._core.errors import JobError
from ..._core.function import JobFunction
from ..._core.journal import Entry, RunOutcome
from ..._core.limits import RateRequest, RateTurn
from ..._core.redaction import Redactor
from ..._execution import failures
from ..._execution.channel import Control, RunInput
from ..._execution.job import Job
from ..._execution.local import LocalExecutor
from ..._execution.threads import SeparateThreads
from ..registry import registry
from ..settings import configured
from .link import Link

assert sys.platform != "win32"

_NEWS_SECONDS = 0.1


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    end = socket.socket(fileno=descriptor)
    # A process that the body forks must not keep the link open after this one has died.
    os.register_at_fork(after_in_child=end.close)
    asyncio.run(_serve(end))
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(0)  # A normal exit would wait for any thread that the body has left running.


async def _serve(end: socket.socket) -> None:
    link = await Link.over(end)
    _, fields = await anext(link.messages())
    configured.update(fields["configured"])
    try:
        function = await asyncio.to_thread(
            _find, fields["module"], fields["script"], fields["name"]
        )
    except BaseException as error:
        outcome = failures.outcome_of(error, Redactor())
        snapshot = None
    else:
        relay = _Relay(link, function, RunInput.decode(fields["run_input"]))
        outcome = await relay.run()
        snapshot = relay.snapshot()
    link.send("outcome", outcome=outcome.encode(), snapshot=snapshot)
    # The parent closes first. If it wrote to a closed link, it would lose what it had yet to read.
    async for _ in link.messages():
        pass
    await link.close()


def _find(module: str, script: str | None, name: str) -> JobFunction:
    why = 'A job\'s process is importing this script. Start it under `if __name__ == "__main__":`.'
    with _engine.barred(why):
        if script:
            module = "__mp_main__"  # As multiprocessing does.
            # Importing multiprocessing sets `__mp_main__`, so do that before we set it.
            importlib.import_module("multiprocessing")
            loader = importlib.machinery.SourceFileLoader(module, script)
            sys.modules[module] = loaded = types.ModuleType(module)
            loaded.__file__ = script
            loader.exec_module(loaded)
        else:
            loaded = importlib.import_module(module)
    for function in registry.runnable().values():
        if (function.body.__module__, function.body.__qualname__) == (module, name):
            return function
    try:  # It was decorated in another module.
        return JobFunction(body=operator.attrgetter(name)(loaded), handle=Job)
    except AttributeError:
        raise JobError(
            f"The job's process cannot import {name}. Define it at the top level of its module."
        ) from None


class _Relay:
    """The body's `Channel` in the child. It forwards each call to the parent."""

    def __init__(self, link: Link, function: JobFunction, run_input: RunInput) -> None:
        self._link = link
        self._loop = asyncio.get_running_loop()
        self._executor = LocalExecutor(function, run_input, self, SeparateThreads())
        #: For each request that the parent has yet to answer, by its number.
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()
        self._has_news = False
        self._sent_at = 0.0

    def snapshot(self) -> str:
        return self._executor.snapshot().encode()

    async def run(self) -> RunOutcome:
        listener = asyncio.create_task(self._listen())
        try:
            return await self._executor.run()
        finally:
            listener.cancel()
            await asyncio.wait([listener])

    async def _listen(self) -> None:
        async for kind, fields in self._link.messages():
            if kind == "control":
                self._executor.tell(Control.model_validate(fields))
            else:
                reply = self._replies.pop(fields["number"])
                if not reply.done():
                    reply.set_result(fields["value"])
        os._exit(1)  # The parent is gone.

    def note_activity(self, urgent: bool) -> None:
        if urgent:
            self._loop.call_soon_threadsafe(self._send_news, True)
        elif not self._has_news:
            self._has_news = True
            when = self._sent_at + _NEWS_SECONDS
            self._loop.call_soon_threadsafe(self._loop.call_at, when, self._send_news, False)

    def _send_news(self, urgent: bool) -> None:
        self._has_news = False
        self._sent_at = self._loop.time()
        self._link.send("note_activity", urgent=urgent, snapshot=self.snapshot())

    async def save(self, entries: list[Entry]) -> dict[str, Any] | None:
        signalled: dict[str, Any] | None = await self._ask(
            "save", entries=[entry.encode() for entry in entries]
        )
        return signalled

    async def ask_rate(self, request: RateRequest) -> RateTurn:
        return RateTurn.decode(await self._ask("rate", request=request.encode()))

    async def _ask(self, kind: str, **fields: Any) -> Any:
        """Ask the parent, from the body's loop."""

        async def ask() -> Any:
            number = next(self._numbers)
            reply = self._replies[number] = self._loop.create_future()
            self._link.send(kind, number=number, snapshot=self.snapshot(), **fields)
            return await reply

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(ask(), self._loop))
