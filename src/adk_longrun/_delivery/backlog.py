"""Compares a session with the records of its jobs, to find what it is owed."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from google.adk.agents import InvocationContext
from google.adk.sessions import Session

from .. import _engine
from .._core import clock, policy
from .._core.errors import JobError, StoreError
from .._core.marks import Update
from .._core.policy import Delivered
from .._core.record import Record
from .._engine.job_cache import JobCache
from .._engine.registry import registry
from . import callers
from .memo import memo_of, transcript_of
from .plan import Followed
from .reading import mark_of
from .transcript import Call, StoredResponse, Transcript, scope_of

logger = logging.getLogger("adk_longrun")


class Backlog:
    """`mine` picks the calls to follow."""

    def __init__(self, session: Session, mine: Callable[[Call], bool] = lambda call: True) -> None:
        self.session = session
        self.cache = JobCache.of(scope_of(session))
        self.memo = memo_of(session)
        #: When the artifact service last refused a file.
        self.files_failed_at = -math.inf
        self._mine = mine
        #: A stand-in for each job that the session waits for, and that the store does not have.
        self._lost: list[Record] = []
        self._acknowledged: set[tuple[str, int]] = set()

    @property
    def transcript(self) -> Transcript:
        return transcript_of(self.session)

    async def load(self, *, has_job_tools: bool = False) -> None:
        """Read the store, but do not open it for a session that cannot have a job."""
        if not self.cache.loaded and (has_job_tools or self._may_have_jobs()):
            await _engine.serving(self.cache)
        if self.cache.loaded:
            await self._recall_rewound()
            await self._find_lost()

    async def load_for_run(self, ctx: InvocationContext, has_job_tools: bool) -> None:
        """If no agent has spoken yet, older jobs are those of a deleted session with this id."""
        callers.note_run(ctx)
        await self.load(has_job_tools=has_job_tools)
        events = self.session.events
        is_part = ctx.run_config and ctx.run_config.get_session_config
        is_new = events and not is_part and all(event.author == "user" for event in events)
        if is_new and self.cache.loaded:
            engine = await _engine.get()
            before = events[0].timestamp - policy.TIMER_SLACK
            await engine.abandon(self.cache.scope, before)

    async def abandon(self) -> None:
        """Give up the jobs of a deleted session."""
        if self.cache.loaded:
            engine = await _engine.get()
            await engine.abandon_conversation(self.cache.scope)

    def _may_have_jobs(self) -> bool:
        # A crash or Stop can come between the start of a job and its call's first response.
        names = registry.tool_names
        calls = self.transcript.calls.values()
        return any(call.job_id or (call.name in names and not call.returned) for call in calls)

    async def _recall_rewound(self) -> None:
        """A rewind can undo a result and leave its call, which is then owed the result again."""
        if not any(event.actions.rewind_before_invocation_id for event in self.session.events):
            return
        calls = self.transcript.calls
        open_jobs = {record.id for record in self.cache.records()}
        for mark in map(mark_of, self.session.events):
            if isinstance(mark, Update) and mark.final and mark.job and mark.job not in open_jobs:
                call = calls.get(mark.call or "")
                if call and not call.closed:
                    engine = await _engine.get()
                    with suppress(JobError):  # It has been pruned.
                        record = await engine.get(mark.job, self.cache.scope)
                        await engine.mark_undelivered(record.id)

    async def _find_lost(self) -> None:
        """A job may have been deleted or damaged, or be in another store."""
        known = {record.id for record in self.cache.records() if not record.damaged}
        missing = {id: call for id, call in self.transcript.awaited().items() if id not in known}
        if missing:
            engine = await _engine.get()
            read = partial(engine.store.get_many.blocking, list(missing))
            for record in await engine.database.call(read, patience=2):
                if record.scope == self.cache.scope and not (
                    record.damaged or record.delivery.abandoned
                ):
                    del missing[record.id]
        facts: dict[str, Any] = {"scope": self.cache.scope, "function": "", "created_at": 0}
        self._lost = [
            Record(id=id, name=call.name, calls=[call.id], state="failed", damaged=True, **facts)
            for id, call in missing.items()
        ]

    def followed(self) -> list[Followed]:
        """The jobs that have yet to give their result, in call order."""
        found = []
        now = clock.now()
        lost = [record for record in self._lost if record.id in self.transcript.awaited()]
        for record in (*self.cache.records(), *lost):
            calls = [call for call in self._owed_calls(record) if self._mine(call)]
            if calls:
                told = self._told(record)
                whole = self.transcript.with_rewound_findings(record)
                found.append(Followed(whole, calls, told, policy.news(whole, told, now)))
        return sorted(found, key=lambda job: job.calls[0].position)

    def _owed_calls(self, record: Record) -> list[Call]:
        transcript = self.transcript
        return [
            call
            for call in filter(None, map(transcript.calls.get, record.calls))
            if not transcript.is_closed(record, call)
            # A callback may have replaced an inline result, so that the session does not show it.
            and not (
                call.returned
                and self.memo.inline.get((record.id, call.id)) == record.delivery.revision
            )
        ]

    def _told(self, record: Record) -> Delivered:
        told = self.transcript.told(record.id)
        shown = self.memo.shown.get(record.id)
        if shown:
            told.milestone = max(told.milestone, shown[0].progress.milestone)
            told.at = max(told.at, shown[1])
        return told

    def open_calls(self) -> list[Call]:
        """The long-running calls, of jobs or not, that await their final response."""
        owed = {call.id for job in self.followed() for call in job.calls}
        return [
            call
            for call in self.transcript.calls.values()
            if call.id in owed or (call.long_running and not call.closed and not call.job_id)
        ]

    def unread(self) -> list[StoredResponse]:
        """The stored updates that are owed a turn: news, and any that a crash has cut off."""
        transcript = self.transcript
        if "silence" in transcript.gave_up:
            return []
        is_cut_off = transcript.unread and transcript.last_line() is transcript.events[-1]
        owed = transcript.unread if is_cut_off else transcript.owed()
        return [each for each in owed if self._mine(each.call)]

    def shown_news(self) -> list[Followed]:
        """The news of jobs that a tool has shown. They are stored with no further turn."""
        jobs = self.followed() if self.memo.shown else ()
        return [job for job in jobs if job.has_news and self.memo.has_shown(job.record)]

    def late_files(self) -> list[Record]:
        """The jobs whose results have come without some of their files."""
        return [each for each in self.cache.records() if self.transcript.unsaved_files(each.id)]

    def has_receipts(self) -> bool:
        read = [*self._read(), *(record for record, _ in self._read_findings())]
        return any((each.id, each.version) not in self._acknowledged for each in read)

    async def acknowledge(self) -> None:
        """Tell the store which results and findings the model has read, so that they may go."""
        read = self._read()
        findings = self._read_findings()
        self._acknowledged = {(each.id, each.version) for each in read}
        self._acknowledged |= {(each.id, each.version) for each, _ in findings}
        for record, number in findings:
            engine = await _engine.get()
            with suppress(StoreError, JobError):  # The next turn will try again.
                await engine.mark_read.once(record.id, number)
        for record in read:
            engine = await _engine.get()
            try:
                await engine.mark_delivered.once(record.id, record.delivery.revision)
            except (StoreError, JobError) as error:  # The next turn will try again.
                logger.debug("Could not mark %s as delivered: %s", record.id, error)
            else:
                for call in record.calls:
                    self.memo.inline.pop((record.id, call), None)
            self.memo.shown.pop(record.id, None)

    def _read_findings(self) -> list[tuple[Record, int]]:
        """Each open job with findings that it need not keep, and the number of the last of them.

        Those that the model has failed on count too, or they would hold back a timer's next firing.
        """
        transcript = self.transcript
        found = []
        for record in (
            each for each in self.cache.records() if each.delivery.findings and not each.final
        ):
            unread = () if transcript.gave_up - {"spent"} else transcript.unread
            owed = {each.event.id for each in unread}
            updates = (u for u in transcript.of_job.get(record.id, ()) if u.event.id not in owed)
            number = max((each.mark.emitted or 0 for each in updates), default=0)
            found += [(record, number)] if number >= record.delivery.findings[0].number else []
        return found

    def _read(self) -> list[Record]:
        transcript = self.transcript
        unread = {each.mark.job for each in transcript.owed()}
        return [
            record
            for record in self.cache.records()
            if record.final
            and (
                any(call in transcript.calls for call in record.calls)
                or (record.graph.node and not record.graph.in_graph)
                or (record.damaged and record.id not in transcript.awaited())
            )
            and record.id not in unread
            and not record.graph.graph_goes_on
            and not (self._owed_calls(record) or transcript.unsaved_files(record.id))
        ]

    async def answer(self, call_id: str | None, response: dict[str, Any]) -> list[Followed]:
        """Let a response sent by hand answer a job's question. Returns a person's task's result."""
        for job in self.followed():
            record = job.record
            if record.question and call_id in record.calls:
                keys = [key for key in ("answer", "result", "response") if key in response]
                engine = await _engine.get()
                # It is meant for the question that the session shows, which may be over by now.
                shown = None if record.options.for_person else job.told.question or ""
                given = response[keys[0]] if keys else response
                question_id = response.get("question_id", shown)
                await engine.resolve(record.id, given, question_id, "person")
                return [j for j in self.followed() if j.record.id == record.id and j.has_news]
        return []
