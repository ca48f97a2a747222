"""Journal entries that are found by name and have no place in the job's history.

Library code that a body calls keeps its own progress in them. The body's steps and waits keep
their order and their numbers, so a journal that has no notes replays as it always did.
"""

import asyncio
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .._core import clock
from .._core.errors import JobError
from .._core.function import check_question, word_question
from .._core.ids import digest
from .._core.journal import AskEntry, StepEntry
from .._core.record import Wait
from . import failures, timeouts
from .cleanup import Cleanup
from .parking import Parking
from .replay import Replay
from .undo import Undo


class Notes:
    def __init__(
        self,
        replay: Replay,
        parking: Parking,
        undo: Undo,
        cleanup: Cleanup,
    ) -> None:
        self._replay = replay
        self._parking = parking
        self._undo = undo
        self._cleanup = cleanup
        self._uses = Counter[str]()

    def name(self, label: str, *facts: Any) -> str:
        """A name for one piece of work. A replay gets the same one for the same facts."""
        key = digest([label, *facts, self._replay.run_state.inside])
        self._uses[key] += 1
        return f"#{label[:100]} {key[:12]}-{self._uses[key]}"

    def can_keep(self, size: int = 0) -> bool:
        """A step or a check runs whole each time, so no note is kept from inside one."""
        replay = self._replay
        is_replayed = replay.restartable and not replay.is_bare and replay.run_state.inside is None
        return is_replayed and not replay.after_stop and replay.has_room_for_notes(size)

    def recall(self, name: str) -> Any:
        """The value of a note, or None. It raises the error that a note holds."""
        entry = self._replay.recall(name)
        if entry and entry.failure:
            raise failures.to_exception(entry.failure)
        return entry.value if entry else None

    async def keep(self, name: str, value: Any) -> None:
        await self._save(name, StepEntry, state="done", value=value)

    async def keep_error(self, name: str, error: Exception) -> None:
        """An operator's retry forgets it."""
        failure = failures.to_failure(error, self._replay.secrets)
        await self._save(name, StepEntry, state="failed", failure=failure)

    async def go_on(self, name: str) -> None:
        """Unfinished work is about to go on. The replay of a stopped job goes no further."""
        replay = self._replay
        if replay.run_state.only_replays and replay.run_state.inside is None:
            reached = self._undo.reached if replay.undoing else self._cleanup.reached
            await reached(StepEntry(name=name, began_at=clock.now()))

    @contextmanager
    def working(self) -> Iterator[None]:
        """As inside a step, the job does not park, and a timeout is not one of the body's."""
        with self._parking.prevented(), timeouts.outside_the_body():
            yield

    async def ask(
        self,
        text: str,
        choices: Sequence[str] | None,
        name: str | None = None,
        *,
        operator_only: bool = False,
    ) -> Any:
        """Ask a person. With a `name` the job parks, and its replay finds the answer by that name.

        Otherwise the body waits in place, and keeps its slot. So it does under a timeout of the
        body's, whose deadline only the history can keep.
        """
        replay = self._replay
        if name:
            name = f"{name} {digest([text, choices])[:8]}"  # An answer holds only for these words.
            entry = replay.recall(name)
            if entry and entry.ended:
                return entry.value
            if replay.timeouts.next_deadline() is None:
                wait = self._wait_for_answer(name, text, choices, operator_only)
                if name not in replay.entries:
                    await self._save(name, AskEntry, question=wait.question and wait.question.text)
                await self._parking.pause(wait, clock.now())
        name = f"#question {secrets.token_hex(6)}"
        with self.working():
            return await self._ask_in_place(
                self._wait_for_answer(name, text, choices, operator_only)
            )

    async def _ask_in_place(self, wait: Wait) -> Any:
        replay = self._replay
        name = wait.entry
        assert wait.question is not None
        signals_seen = self._parking.signals
        try:
            await self._save(
                name, AskEntry, question=wait.question.text, shows=wait.question, in_place=True
            )
            while not replay.entries[name].ended:
                await self._parking.pause(wait, clock.now(), signals_seen)
                signals_seen = self._parking.signals
                await replay.save(name)  # That ends it, if its answer is there.
        except asyncio.CancelledError:
            if not replay.run_state.stop_reason:  # The body has given up, as at a timeout.
                await replay.save(name, shows=None)
            raise
        return replay.entries[name].value

    def _wait_for_answer(
        self, name: str, text: str, choices: Sequence[str] | None, operator_only: bool
    ) -> Wait:
        replay = self._replay
        if replay.is_bare:
            raise JobError("Nobody can answer a bare Job. Test this body with virtual_time.")
        question = check_question(choices, None, None, operator_only).but(
            id=replay.question_id(f"q{digest(name)[:6]}"),
            text=word_question(replay.secrets.hide(text)),
        )
        return Wait(kind="ask", entry=name, branch=replay.run_state.branch, question=question)

    async def _save(self, name: str, kind: type[StepEntry | AskEntry], **facts: Any) -> None:
        self._replay.run_state.operation_began()
        self._replay.add(kind(name=name, began_at=clock.now()))
        await self._replay.save(name, **facts)
