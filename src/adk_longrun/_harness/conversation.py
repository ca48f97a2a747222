"""`Conversation`: one session, whose messages, injections and updates take turns."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from google.adk.events import Event
from google.adk.sessions import Session
from google.genai import types

from .. import _engine
from .._core import clock
from .._core.errors import InvalidAnswer, JobNotFound
from .._core.record import Record
from .._delivery.backlog import Backlog
from .._delivery.loop import UserMessage
from .._delivery.new_run import NewRun, Turn
from .._delivery.transcript import Call
from .._tools.jobs import Jobs
from .app_start import AppStart
from .inbox import as_content
from .injection import Injection
from .session_task import CLOSED, PushedTurns, Request, SessionTask
from .summaries import Summaries, Summary, summary_from_memory


class SessionJobs:
    """Lists, cancels and answers one session's jobs, as its user."""

    def __init__(self, task: SessionTask) -> None:
        self._task = task
        self._scope = task.scope

    async def all(self) -> list[Summary]:
        summaries, session = await self._summaries()
        return list((await summaries.all(session)).values())

    async def cancel(self, job_id: str) -> Summary:
        await Jobs().cancel((await self.record(job_id)).id, by="user")
        return await self.summary(job_id)

    async def resolve(self, job_id: str, answer: Any, question_id: str) -> Summary:
        engine = await _engine.get()
        record = await self.record(job_id)
        try:
            await engine.resolve(record.id, answer, question_id, "person")
        except InvalidAnswer:  # Its message lists the choices, which have not been screened.
            raise InvalidAnswer("The answer is not one of the question's choices.") from None
        return await self.summary(job_id)

    async def record(self, job_id: str) -> Record:
        engine = await _engine.get()
        return await engine.get(job_id, self._scope)

    async def summary(self, job_id: str) -> Summary:
        summaries, session = await self._summaries()
        record = await self.record(job_id)
        return await summaries.one(session, record) or {
            "job_id": record.id,
            "status": record.status,
        }

    async def _summaries(self) -> tuple[Summaries, Session]:
        await _engine.serving(self._task.backlog.cache)
        return Summaries(self._task.transport), await self.session()

    async def session(self) -> Session:
        session = await self._task.harness.session(self._scope)
        if session:
            return session
        raise JobNotFound("There is no such session.")


class Conversation:
    """A session under a `Harness`. Its sends, injections and pushed updates take turns."""

    def __init__(self, task: SessionTask, pushed: PushedTurns) -> None:
        _, self.user_id, self.session_id = task.scope
        self._task = task
        self._pushed = pushed

    async def send(
        self, message: str | types.Content, state_delta: dict[str, Any] | None = None
    ) -> Turn:
        """Send the user's message, with any change to the state, and return the turn on it."""
        content = as_content(message)
        if state_delta is not None and not isinstance(state_delta, dict):
            raise TypeError(f"state_delta must be a dict, not {type(state_delta).__name__}.")
        self._check_open()
        sent = UserMessage(content, state_delta, sent_at=clock.now())

        async def begin(transport: NewRun) -> UserMessage:
            transport.turn.cause = Event(author="user", content=content)
            return sent

        return await self._task.ask(Request(begin))

    async def start(self, tool: object, /, **arguments: Any) -> dict[str, Any]:
        """Start one of the agent's job tools with no model call, and return the job's payload.

        Give the tool or its name, and JSON arguments. Plugins, tool callbacks, `prepare` and limits
        apply as to the model's call, and updates come as usual. Raises `JobError` for a mistake in
        the call, a refusal, or a tool that needs the user's confirmation.
        """
        start = AppStart(tool, arguments)
        self._check_open()
        await self._task.ask(Request(start.run))
        return start.payload()

    async def pending(self) -> list[Call]:
        """The open long-running calls in call order, each with `id`, `name` and `args`."""
        # A turn may be changing the task's snapshot, so this reads the stored session.
        session = await self._task.harness.session(self._task.scope)
        return Backlog(session).open_calls() if session else []

    def jobs(self) -> list[dict[str, Any]]:
        """The payload and `name` of each open job, from memory. Poll it to draw progress.

        Where after-tool callbacks screen a job, its numbers are live, and its text is the last
        that they passed.
        """
        records = [record for record in self._task.backlog.cache.records() if not record.final]
        runner = self._task.harness.runner
        transcript = self._task.backlog.transcript
        return [
            summary_from_memory(runner, transcript, each)
            | {"name": each.name, "progress": f"{each.percent}%"}
            for each in records
        ]

    async def resolve(self, job_id: str, answer: Any, question_id: str) -> dict[str, Any]:
        """Answer a job's question as this user, and return the job as `events` shows it.

        Raises `JobNotFound` for a job of another session, and `JobRefused` if the question is
        no longer open, is an operator's, or does not take this answer.
        """
        return await SessionJobs(self._task).resolve(job_id, answer, question_id)

    async def cancel(self, job_id: str) -> dict[str, Any]:
        """Cancel a job of this session as its user. If it has ended first, it stays as it is."""
        return await SessionJobs(self._task).cancel(job_id)

    async def inject(
        self, call_id: str, response: dict[str, Any], final: bool | None = None
    ) -> Turn | None:
        """Add a function response to a long-running call, and return the model's turn on it.

        `final` says whether it closes the call; by default its `status` does. Returns None, with
        no model call, for a repeat or for anything after the final one. Raises `ValueError` for
        an id that is not a long-running call of this session.
        """
        injection = Injection(call_id, response, final)
        # Check before queueing, so that a response which will be dropped does not interrupt a
        # `wait`.
        if injection.is_repeat_or_late(self._task.transport):
            return None
        self._check_open()
        turn = await self._task.ask(Request(injection.store))
        return turn if turn.events else None

    async def updates(self) -> AsyncIterator[Turn]:
        """The turns that this harness has pushed, each once, until the conversation is closed."""
        while self._pushed.turns or not self._pushed.is_closed:
            if self._pushed.turns:
                yield self._pushed.turns.popleft()
            else:
                self._pushed.changed.clear()
                with self._task.listening():
                    await self._pushed.changed.wait()

    async def events(
        self, after: str | None = None
    ) -> AsyncGenerator[Event | dict[str, Any], None]:
        """The stored events after the one with this id, then live ones, until it is closed.

        Among them comes a dict for each job, and again whenever it changes: its payload, as the
        after-tool callbacks leave it, and its `name`. Any number of readers may do this at once.
        """
        self._check_open()
        async with aclosing(self._task.events(after, lambda: self._pushed.is_closed)) as items:
            async for item in items:
                yield item

    async def close(self) -> None:
        """Stop pushing to this session and free its memory. Its jobs go on."""
        try:
            if self._task.conversation is self:
                await self._task.close_conversation()
        finally:
            self._pushed.close()
            self._task.stream.wake_readers()

    def _check_open(self) -> None:
        if self._pushed.is_closed:
            raise RuntimeError(CLOSED)
