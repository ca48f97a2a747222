"""Compares the job records with the session, and makes the events that are owed."""

import asyncio
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from google.adk.artifacts import BaseArtifactService
from google.adk.events import Event
from google.adk.sessions import Session

from .. import _runtime
from .._model import clock, policy
from .._model.errors import JobError, StoreError
from .._model.policy import Reason, Told
from .._model.record import Record
from .._model.text import bounded
from .._runtime.board import Bell, Board
from .._runtime.function import registry
from . import files
from .events import line_event, response_event, status_line
from .ledger import Call, Ledger, from_user, text_of

# How long an update waits for those of the session's other jobs, to share a turn with them.
_SETTLE_SECONDS = 0.15

logger = logging.getLogger("adk_longrun")


@dataclass
class Followed:
    """A job, and its calls that have yet to get their final response."""

    record: Record
    calls: list[Call]
    told: Told
    reason: Reason | None

    def line(self, payload: dict[str, Any] | None = None) -> str:
        record = self.record
        return status_line(record.name, record.id, payload or record.payload(clock.now()))


class Delivery:
    def __init__(
        self,
        session: Session,
        board: Board,
        artifacts: BaseArtifactService | None = None,
        mine: Callable[[Call], bool] = lambda call: True,
    ) -> None:
        self.session = session
        self.board = board
        #: When set, only results are due.
        self.finals_only = False
        self._artifacts = artifacts
        self._mine = mine
        self._read: tuple[int, Ledger] | None = None

    @property
    def ledger(self) -> Ledger:
        if self._read is None or self._read[0] != len(self.session.events):
            self._read = (len(self.session.events), Ledger(self.session))
        return self._read[1]

    async def load(self) -> None:
        """Read the store, but do not open it for a session that has never had a job."""
        if self.board.loaded:
            return
        if self.ledger.may_have_jobs({function.name for function in list(registry.values())}):
            await _runtime.serving(self.board)

    def followed(self) -> list[Followed]:
        found, now = [], clock.now()
        for record in self.board.records():
            known = filter(None, map(self.ledger.calls.get, record.calls))
            calls = [call for call in known if self._owed(record, call) and self._mine(call)]
            if calls:
                told = self._told(record)
                quiet = self.finals_only and not record.final
                reason = None if quiet else policy.due(record, told, now)
                found.append(Followed(record, calls, told, reason))
        return sorted(found, key=lambda job: job.calls[0].position)

    def _owed(self, record: Record, call: Call) -> bool:
        marks = self.ledger.marks.get(record.id, ())
        return not any(mark["final"] and mark["call"] == call.id for _, mark in marks)

    def _told(self, record: Record) -> Told:
        told = self.ledger.told(record.id)
        if shown := self.board.shown.get(record.id):
            told.milestone = max(told.milestone, shown[0].progress.milestone)
            told.at = max(told.at, shown[1])
        return told

    def due(self) -> list[Followed]:
        return [job for job in self.followed() if job.reason]

    def shown_finals(self) -> list[Followed]:
        """Results that a tool has shown already. Their calls are answered without a turn."""
        if not self.board.shown:
            return []
        return [job for job in self.followed() if self.board.shown_final(job.record.id)]

    def next_turn(self) -> list[Followed]:
        """What is due for one agent: each takes the turns for its own calls."""
        due = self.due()
        return [job for job in due if job.calls[-1].event.author == due[0].calls[-1].event.author]

    async def wait(self, bell: Bell) -> None:
        """Wait for any change or the next check-in, and then for updates that are close behind."""
        if not self.due():
            times = [policy.next_check_in(job.record, job.told) for job in self.followed()]
            soonest = math.inf if self.finals_only else min(times, default=math.inf)
            await bell.wait(soonest - clock.now())
        loop, count, until = asyncio.get_running_loop(), 0, 0.0
        while 0 < len(due := self.due()) < len(self.followed()):
            if len(due) > count:
                count, until = len(due), loop.time() + _SETTLE_SECONDS
            elif loop.time() + 1e-3 >= until:
                break
            await bell.wait(until - loop.time())

    async def events(self, updates: list[Followed], **mark: Any) -> list[Event]:
        """One event per response, then one with the status lines."""
        events, lines, now = [], [], clock.now()
        for job in updates:
            record, artifacts = job.record, dict[str, int]()
            payload = record.payload(now)
            if job.reason == "milestone":
                payload["progress"] = f"{record.progress.milestone:g}%"
            elif job.reason == "check_in":
                payload["check_in"] = policy.evidence(record, job.told, now) | self._context(job)
            elif record.files:
                payload["files"], artifacts = await files.save(record, self._artifacts)
            for call in job.calls if record.final else job.calls[-1:]:
                events.append(
                    response_event(
                        call,
                        payload,
                        job=record.id,
                        call=call.id,
                        reason=job.reason,
                        final=record.final,
                        milestone=record.progress.milestone,
                        at=now,
                    )
                )
            events[-1].actions.artifact_delta = artifacts
            lines.append(job.line(payload))
        return [*events, line_event(events[-1], lines, **mark)] if events else []

    def _context(self, job: Followed) -> dict[str, Any]:
        """The part of a check-in that comes from the conversation."""
        ledger, started = self.ledger, job.calls[0].position
        tried: list[dict[str, Any]] = []
        for call in ledger.calls.values():
            attempt = {"tool": call.name, "args": call.args}
            if call.position > started and call.name != "keep_waiting" and attempt not in tried:
                tried.append(attempt)
        since = max([started, *(at for at, _ in ledger.marks.get(job.record.id, ()))])
        arrived: list[tuple[int, dict[str, Any]]] = [
            (position, {"user": text_of(event)})
            for position, event in enumerate(ledger.events[since:], since)
            if from_user(event)
        ]
        for other, marks in ledger.marks.items():
            news = [(at, mark) for at, mark in marks if at > since and mark["reason"] != "check_in"]
            if news and (other_call := ledger.calls.get(news[-1][1]["call"])):
                facts = {key: other_call.responses[-1].get(key) for key in ("status", "progress")}
                arrived.append((news[-1][0], {"job_id": other, "tool": other_call.name, **facts}))
        meanwhile = [item for _, item in sorted(arrived, key=lambda each: each[0])]
        return {
            "tried": bounded(tried[-20:], 4000)[0],
            "meanwhile": bounded(meanwhile[-20:], 4000)[0],
        }

    async def settle(self) -> None:
        """Tell the store which results are in the session, so that they may be pruned."""
        for record in self.board.records():
            calls = list(filter(None, map(self.ledger.calls.get, record.calls)))
            if record.final and calls and not any(self._owed(record, call) for call in calls):
                engine = await _runtime.get()
                try:
                    await engine.call(engine.assign, record.id, {"delivered": True}, patience=0)
                except (StoreError, JobError) as error:  # The session has the proof; next time.
                    logger.debug("Could not mark %s as delivered: %s", record.id, error)

    async def answer(self, call_id: str | None, response: dict[str, Any]) -> list[Followed]:
        """Let a response sent by hand answer a person's task. Returns the result that it causes."""
        for job in self.followed():
            if job.record.state == "pending" and call_id in job.record.calls:
                keys = [key for key in ("answer", "result", "response") if key in response]
                engine = await _runtime.get()
                await engine.call(
                    engine.resolve, job.record.id, response[keys[0]] if keys else response
                )
                return [each for each in self.due() if each.record.id == job.record.id]
        return []
