"""`Job.sleep`, `poll`, `receive` and `ask`: the operations that can park a job."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ..._model import clock
from ..._model.errors import JobError
from ..._model.function import word_question
from ..._model.journal import Entry
from ..._model.record import Question, Wait
from ..._model.values import Returned
from . import failures
from .replay import Replay
from .undo import Undo

_CHECK_SECONDS = 120

#: Takes the entry of a wait that has begun, and gives it back once it has ended.
Waiting = Callable[[Entry], Awaitable[Entry]]


class Waits:
    def __init__(self, replay: Replay, undo: Undo) -> None:
        self._replay, self._undo = replay, undo
        self._count = 0
        self._is_waiting = False

    async def sleep(self, seconds: float) -> None:
        async def wait(entry: Entry) -> Entry:
            await self._replay.pause(_wait(entry), entry.began_at)
            return entry.but(state="done")

        await self._run("sleep", seconds, wait)

    async def poll(self, check: Callable[..., Any], args: Sequence[Any], every: float) -> Any:
        replay, returned = self._replay, Returned(check, "value of the poll")

        async def wait(entry: Entry) -> Entry:
            while True:
                signals_seen = replay.signals
                try:
                    async with asyncio.timeout(_CHECK_SECONDS):
                        value = await replay.call(check, *args)
                    replay.tally.checked(None)
                    if value is not None:
                        return entry.but(state="done", value=returned.store(value))
                except JobError as error:
                    return self._failed(entry, error)
                except Exception as error:
                    replay.tally.checked(failures.cause_of(error, replay.secrets))
                next_check = _wait(entry).but(until=clock.now() + every, every=every)
                await replay.pause(next_check, entry.began_at, signals_seen)

        return await self._run("poll", None, wait, returned.load)

    async def receive(self, expires_seconds: float | None) -> Any:
        replay = self._replay
        if replay.is_bare and expires_seconds is None:
            raise JobError("No signal can reach a bare Job. Test this body with virtual_time.")

        async def wait(entry: Entry) -> Entry:
            while True:
                signals_seen = replay.signals
                if (entry := await replay.save(entry)).ended:
                    return entry
                if _has_expired(entry):
                    error = TimeoutError(f"No signal came within {expires_seconds:g} seconds.")
                    return self._failed(entry, error)
                await replay.pause(_wait(entry), entry.began_at, signals_seen)

        return await self._run("receive", expires_seconds, wait)

    async def ask(self, question: Question, expires_seconds: float | None) -> Any:
        replay = self._replay
        if replay.is_bare and question.default is None:
            raise JobError("Nobody can answer a bare Job. Test this body with virtual_time.")
        text = word_question(replay.secrets.hide(question.text))

        async def wait(entry: Entry) -> Entry:
            # An answer is written to the journal, and the replay finds it there. So `pause`
            # returns here only once the question has expired.
            if not replay.is_bare:
                asked = question.but(id=f"q{entry.name[1:]}", text=text)
                await replay.pause(_wait(entry).but(question=asked), entry.began_at)
            if question.default is not None:
                return entry.but(state="done", value=question.default, answered_by="default")
            error = TimeoutError(f"Nobody answered within {expires_seconds:g} seconds.")
            return self._failed(entry, error)

        return await self._run("ask", expires_seconds, wait, question=text)

    async def _run(
        self,
        kind: Any,
        seconds: float | None,
        wait: Waiting,
        load: Callable[[Any], Any] = lambda value: value,
        question: str | None = None,
    ) -> Any:
        replay = self._replay
        if self._is_waiting and not replay.outcome:
            replay.fail("A job can have one wait at a time. Await each before the next.")
        self._count += 1
        entry = replay.find(f"#{self._count}", kind)
        if replay.undoing:
            await self._undo.reached(entry)
        elif entry and entry.question != question:
            replay.fail(
                f"On its replay the job asks {question!r:.200}, where it had asked "
                f"{entry.question!r:.200}. Put whatever can change a question in a step."
            )
        if entry and entry.ended:
            return replay.give(entry, load, live=False)
        replay.begin(entry)
        self._is_waiting = True
        try:
            if not entry:
                now = clock.now()
                until = None if seconds is None else now + seconds
                name = f"#{self._count}"
                entry = Entry(name=name, kind=kind, began_at=now, until=until, question=question)
                entry = await replay.save(entry)
            if not entry.ended:
                entry = await replay.save(await wait(entry))
        finally:
            self._is_waiting = False
        return replay.give(entry, load, live=True)

    def _failed(self, entry: Entry, error: Exception) -> Entry:
        return entry.but(state="failed", failure=failures.freeze(error, self._replay.secrets))


def _wait(entry: Entry) -> Wait:
    return Wait.model_validate({"kind": entry.kind, "entry": entry.name, "until": entry.until})


def _has_expired(entry: Entry) -> bool:
    return entry.until is not None and entry.until - clock.now() <= 1e-3
