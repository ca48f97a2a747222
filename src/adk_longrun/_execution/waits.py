"""`Job.sleep`, `poll`, `receive` and `ask`: the operations that can park a job."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from .._core import clock
from .._core.errors import JobError
from .._core.function import word_question
from .._core.ids import digest
from .._core.journal import AskEntry, Entry, PollEntry, ReceiveEntry, SleepEntry
from .._core.limits import RateLimit
from .._core.record import Question, Wait
from .._core.values import ReturnCodec
from . import failures, purposes, variables
from .cleanup import Cleanup
from .pacing import Pacer
from .parking import Parking
from .replay import Replay
from .undo import Undo, Undoing
from .variables import Captures

_CHECK_SECONDS = 120
#: A poll gives up once all its checks have failed for this long, and at least this many have.
_FAILING_HOURS = 6
_FAILING_CHECKS = 3

E = TypeVar("E", bound=Entry)
#: Takes the entry of a wait that has begun, and gives the changes that end it.
WaitFunction = Callable[[E], Awaitable[dict[str, Any]]]


class Waits:
    """Runs the waits of one body or branch. It can have one at a time."""

    def __init__(self, replay: Replay, parking: Parking, undo: Undo, cleanup: Cleanup) -> None:
        self._replay = replay
        self._parking = parking
        self._undo = undo
        self._cleanup = cleanup
        self._count = 0
        self._maps: set[str] = set()
        self._is_waiting = False

    async def sleep(self, seconds: float) -> None:
        async def wait(entry: Entry) -> dict[str, Any]:
            await self._parking.pause(_wait(entry), entry.began_at)
            return {"state": "done"}

        await self._run(self._entry(SleepEntry, seconds), wait)

    async def poll(
        self,
        check: Callable[..., Any],
        args: Sequence[Any],
        every: float,
        limit: RateLimit | None,
        captures: Captures,
    ) -> Any:
        replay = self._replay
        parking = self._parking
        run_state = self._replay.run_state
        codec = ReturnCodec(check, "value of the poll")

        async def check_once(entry: Entry, pacer: Pacer) -> Any:
            await pacer.confirm()
            with replay.variables.watching(captures.changeable) as watch:
                async with asyncio.timeout(_CHECK_SECONDS):
                    value = await replay.call(entry.name, check, *args)
            if watch.changed:
                replay.fail(variables.advice(f"The check of {entry.title}", watch.changed))
            return value

        async def wait(entry: PollEntry) -> dict[str, Any]:
            pacer = Pacer(replay, limit, entry.name)
            while True:
                await self._wait_for_turn(pacer, _wait(entry).but(every=every))
                before = max((entry.signals or (0, 0))[0], run_state.activity.signals_checked)
                signals_seen = parking.signals
                problem = None
                pause = every
                with parking.prevented():
                    try:
                        value = await check_once(entry, pacer)
                        if value is not None:
                            done = {"state": "done", "value": codec.store(value)}
                            return done | {"signals": (before, signals_seen)}
                    except Exception as error:
                        pause = max(every, await pacer.note_failure(error))
                        if isinstance(error, JobError):
                            return self._failed(error)
                        problem = failures.cause_of(error, replay.secrets)
                    finally:
                        run_state.checked(problem, signals_seen)
                if self._has_failed_for_long():
                    run_state.checked(None, signals_seen)
                    cause = f"Every check has failed for {_FAILING_HOURS} hours. {problem}"
                    return self._failed(JobError(cause))
                next_check = _wait(entry).but(until=clock.now() + pause, every=every)
                await parking.pause(next_check, entry.began_at, signals_seen)

        signals = (parking.signals, parking.signals)
        purpose = purposes.of_function(check)
        arguments = purposes.of_poll(check, args, captures.values, replay.secrets)
        new = self._entry(PollEntry, None, purpose=purpose, arguments=arguments, signals=signals)
        return await self._run(new, wait, codec.load)

    async def _wait_for_turn(self, pacer: Pacer, wait: Wait) -> None:
        while pacer.reason:
            signals_seen = self._parking.signals
            with self._parking.prevented():
                turn_at = await pacer.ask()
            if turn_at is None:
                return
            waiting = wait.but(until=turn_at, reason=pacer.reason)
            await self._parking.pause(waiting, clock.now(), signals_seen)

    def _has_failed_for_long(self) -> bool:
        activity = self._replay.run_state.activity
        now = clock.now()
        seconds = now - (activity.failing_since or now)
        return activity.failed_checks >= _FAILING_CHECKS and seconds >= _FAILING_HOURS * 3600

    async def receive(self, expires_seconds: float | None, topic: str | None) -> Any:
        replay = self._replay
        if replay.is_bare and expires_seconds is None:
            raise JobError("No signal can reach a bare Job. Test this body with virtual_time.")

        async def wait(entry: Entry) -> dict[str, Any]:
            while True:
                signals_seen = self._parking.signals
                await replay.save(entry.name)  # That ends it, if a signal is there.
                if replay.entries[entry.name].ended:
                    return {}
                if entry.until is not None and entry.until - clock.now() <= 1e-3:
                    error = TimeoutError(f"No signal came within {expires_seconds:g} seconds.")
                    return self._failed(error)
                await self._parking.pause(_wait(entry), entry.began_at, signals_seen)

        purpose = topic and f"topic {topic}"
        return await self._run(
            self._entry(ReceiveEntry, expires_seconds, topic=topic, purpose=purpose), wait
        )

    async def ask(self, question: Question, expires_seconds: float | None) -> Any:
        replay = self._replay
        if replay.is_bare and question.default is None:
            raise JobError("Nobody can answer a bare Job. Test this body with virtual_time.")
        text = word_question(replay.secrets.hide(question.text))

        async def wait(entry: AskEntry) -> dict[str, Any]:
            # An answer is written to the journal, and the replay finds it there. So `pause`
            # returns here only once the question has expired.
            if not replay.is_bare:
                # A reworded question has a new id, so that a late answer to the old one is refused.
                id = f"q{entry.name[1:]}"
                if entry.reworded:
                    id += f"-{digest(text)[:4]}"
                asked = _wait(entry).but(
                    question=question.but(id=replay.question_id(id), text=text)
                )
                await self._parking.pause(asked, entry.began_at)
            if question.default is not None:
                return {"state": "done", "value": question.default, "answered_by": "default"}
            error = TimeoutError(f"Nobody answered within {expires_seconds:g} seconds.")
            return self._failed(error)

        purpose = digest([question.choices, question.operator_only])[:8]
        new = self._entry(AskEntry, expires_seconds, question=text, purpose=purpose)
        if replay.run_state.branch and not replay.is_bare:  # It may have to wait for its turn.
            new = new.but(until=None, lasts=expires_seconds)
        return await self._run(new, wait)

    def _entry(self, kind: type[E], seconds: float | None, **facts: Any) -> E:
        now = clock.now()
        self._refuse_second_wait()
        self._count += 1
        until = None if seconds is None else now + seconds
        return kind(name=f"#{self._count}", began_at=now, until=until, **facts)

    def _refuse_second_wait(self) -> None:
        if self._is_waiting and not self._replay.outcome:
            self._replay.fail(
                "A job can have one wait at a time, and a map is one. Await each before the next, "
                "or use job.map to wait for many things side by side."
            )

    async def map(
        self,
        new: E,
        wait: WaitFunction[E],
        load: Callable[[Any], Any],
        undo: Undoing,
    ) -> Any:
        self._refuse_second_wait()
        if new.name in self._maps:
            self._replay.fail(f"Two maps are named {new.name[5:]!r}. Put an index in the name.")
        self._maps.add(new.name)
        return await self._run(new, wait, load, undo)

    async def _run(
        self,
        new: E,
        wait: WaitFunction[E],
        load: Callable[[Any], Any] = lambda value: value,
        undo: Undoing | None = None,
    ) -> Any:
        replay = self._replay
        name = new.name
        is_stored = new.name in self._replay.entries
        with replay.operation(new) as entry:
            self._is_waiting = True
            try:
                if replay.undoing:
                    await self._undo.reached(entry, undo)
                elif replay.cleaning_up:
                    await self._cleanup.reached(entry)
                if entry.abandoned:
                    await replay.history.wait_to_be_abandoned()
                if isinstance(new, AskEntry) and not replay.after_stop:
                    await self._ask_again_if_reworded(new)
                    entry = replay.entry(name, type(new))
                is_live = not entry.ended
                if is_live:
                    if entry.left is None:  # Otherwise it is a question that is asked again.
                        await replay.begin(entry)
                    if not is_stored and entry.kind != "receive":
                        await replay.save()
                    await replay.save(name, **await wait(entry))
                self._check_answer(replay.entries[name])
                return await replay.hand_over(name, load, live=is_live)
            finally:
                self._is_waiting = False

    async def _ask_again_if_reworded(self, new: AskEntry) -> None:
        """An answer holds only for the question as it was put. A changed one is asked again."""
        replay = self._replay
        entry = replay.entry(new.name, AskEntry)
        if entry.question == new.question and entry.purpose in (None, new.purpose):
            return
        if entry.reworded:
            replay.fail_for_other_code(
                f"asks {new.question!r:.200}, though it has asked again once already, as "
                f"{entry.question!r:.200}"
            )
        has_gone_on = entry.left is not None and any(
            (each.entered or 0) > entry.left for each in replay.entries.values()
        )
        await replay.save(
            entry.name,
            **{
                key: getattr(new, key) for key in ("question", "purpose", "until", "lasts", "state")
            },
            **dict.fromkeys(("value", "failure", "answered_by", "ended_at")),
            reworded=True,
            acted_on=entry.acted_on or ([entry.value] if has_gone_on else None),
        )

    def _check_answer(self, entry: Entry) -> None:
        if isinstance(entry, AskEntry) and entry.acted_on and entry.acted_on != [entry.value]:
            self._replay.fail_for_other_code(
                f"gets another answer to {entry.question!r:.200} than the one that it has acted on"
            )

    def _failed(self, error: Exception) -> dict[str, Any]:
        return {"state": "failed", "failure": failures.to_failure(error, self._replay.secrets)}


def _wait(entry: Entry) -> Wait:
    kind: Any = entry.kind
    return Wait(kind=kind, entry=entry.name, branch=entry.branch, until=entry.until)
