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
from .plan import FollowedJob
from .reading import mark_of
from .transcript import Call, StoredResponse, Transcript, scope_of

logger = logging.getLogger("adk_longrun")


class Backlog:
    """The updates that one session has yet to get, and the stored ones that await a reply.

    Args:
        mine: Chooses the calls whose jobs count. A pipeline's step follows only its own.
    """

    def __init__(self, session: Session, mine: Callable[[Call], bool] = lambda call: True) -> None:
        self.session = session
        self.cache = JobCache.of(scope_of(session))
        self.memo = memo_of(session)
        #: When the artifact service last refused a file.
        self.files_failed_at = -math.inf
        self._mine = mine
        #: A stand-in for each job that the session waits for, and that the store does not have.
        self._lost: list[Record] = []
        #: The id and version of each record that the last `acknowledge` has dealt with.
        self._acknowledged: set[tuple[str, int]] = set()

    @property
    def transcript(self) -> Transcript:
        return transcript_of(self.session)

    async def load(self, *, has_job_tools: bool = False) -> None:
        """Read the store, but do not open it for a session that cannot have a job."""
        if not self.cache.loaded and (has_job_tools or self._may_have_jobs()):
            await _engine.serving(self.cache)
        if self.cache.loaded:
            await self._reopen_rewound_jobs()
            await self._find_lost()

    async def load_for_run(self, ctx: InvocationContext, has_job_tools: bool) -> None:
        """As `load`, at the start of a run.

        If no agent has spoken in the session yet, any older job belongs to a deleted session that
        had the same id, and is cancelled.
        """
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
        """Cancel the jobs of a session that has been deleted."""
        if self.cache.loaded:
            engine = await _engine.get()
            await engine.abandon_conversation(self.cache.scope)

    def _may_have_jobs(self) -> bool:
        # A crash or Stop can come between the start of a job and its call's first response.
        names = registry.tool_names
        calls = self.transcript.calls.values()
        return any(call.job_id or (call.name in names and not call.returned) for call in calls)

    async def _reopen_rewound_jobs(self) -> None:
        """Mark a job as undelivered if a rewind has removed its result and kept its call."""
        if not any(event.actions.rewind_before_invocation_id for event in self.session.events):
            return
        calls = self.transcript.calls
        open_jobs = {record.id for record in self.cache.records()}
        for mark in map(mark_of, self.session.events):
            if isinstance(mark, Update) and mark.final and mark.job and mark.job not in open_jobs:
                call = calls.get(mark.call or "")
                if call and not call.closed:
                    engine = await _engine.get()
                    with suppress(JobError):  # The job has been pruned.
                        record = await engine.get(mark.job, self.cache.scope)
                        await engine.mark_undelivered(record.id)

    async def _find_lost(self) -> None:
        """Find the awaited jobs that are deleted, damaged or in another store."""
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

    def followed(self) -> list[FollowedJob]:
        """The jobs that have yet to give their result, in call order."""
        found = []
        now = clock.now()
        lost = [record for record in self._lost if record.id in self.transcript.awaited()]
        for record in (*self.cache.records(), *lost):
            calls = [call for call in self._owed_calls(record) if self._mine(call)]
            if calls:
                delivered = self._delivered(record)
                whole = self.transcript.with_rewound_findings(record)
                found.append(
                    FollowedJob(whole, calls, delivered, policy.news(whole, delivered, now))
                )
        return sorted(found, key=lambda job: job.calls[0].position)

    def _owed_calls(self, record: Record) -> list[Call]:
        """The job's calls that have yet to get its final response."""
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

    def _delivered(self, record: Record) -> Delivered:
        """What the model has read about the job, in updates or in a tool's response."""
        delivered = self.transcript.delivered(record.id)
        shown = self.memo.shown.get(record.id)
        if shown:
            delivered.milestone = max(delivered.milestone, shown[0].progress.milestone)
            delivered.at = max(delivered.at, shown[1])
        return delivered

    def open_calls(self) -> list[Call]:
        """The long-running calls, of jobs or not, that await their final response."""
        owed = {call.id for job in self.followed() for call in job.calls}
        return [
            call
            for call in self.transcript.calls.values()
            if call.id in owed or (call.long_running and not call.closed and not call.job_id)
        ]

    def unread(self) -> list[StoredResponse]:
        """The stored updates that still need a model turn.

        Results, questions and findings always do. Progress does only if a crash came between
        storing it and starting its turn.
        """
        transcript = self.transcript
        if "silence" in transcript.gave_up:
            return []
        is_cut_off = transcript.unread and transcript.last_line() is transcript.events[-1]
        owed = transcript.unread if is_cut_off else transcript.owed()
        return [each for each in owed if self._mine(each.call)]

    def shown_news(self) -> list[FollowedJob]:
        """The jobs whose result or question a tool, such as `check_job`, has just shown.

        Their updates are stored within the current turn, and get no turn of their own.
        """
        jobs = self.followed() if self.memo.shown else ()
        return [job for job in jobs if job.has_news and self.memo.has_shown(job.record)]

    def late_files(self) -> list[Record]:
        """The jobs whose results have come without some of their files."""
        return [each for each in self.cache.records() if self.transcript.unsaved_files(each.id)]

    def needs_acknowledging(self) -> bool:
        """Whether the model has read a result or a finding that the store counts as unread."""
        read = [*self._read_results(), *(record for record, _ in self._read_findings())]
        return any((each.id, each.version) not in self._acknowledged for each in read)

    async def acknowledge(self) -> None:
        """Tell the store which results and findings the model has read."""
        read = self._read_results()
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
        """Each open job that holds findings which have been read, with the number of the last.

        Findings on which the model's turn has failed count as read. Otherwise they would hold back
        a timer's next firing.
        """
        transcript = self.transcript
        found = []
        for record in self.cache.records():
            if record.final or not record.delivery.findings:
                continue
            unread = () if transcript.gave_up - {"spent"} else transcript.unread
            owed = {each.event.id for each in unread}
            updates = (u for u in transcript.of_job.get(record.id, ()) if u.event.id not in owed)
            number = max((each.mark.emitted or 0 for each in updates), default=0)
            if number >= record.delivery.findings[0].number:
                found.append((record, number))
        return found

    def _read_results(self) -> list[Record]:
        """The ended jobs for which the session needs nothing more."""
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

    async def answer(self, call_id: str | None, response: dict[str, Any]) -> list[FollowedJob]:
        """Answer a job's question with a function response that the client has sent.

        Returns the job if it now has news to deliver, as a person's task has once it is answered.
        """
        for job in self.followed():
            record = job.record
            if record.question and call_id in record.calls:
                keys = [key for key in ("answer", "result", "response") if key in response]
                engine = await _engine.get()
                # The answer is for the question that the session shows. The job may have moved on
                # to another.
                shown = None if record.options.for_person else job.delivered.question or ""
                given = response[keys[0]] if keys else response
                question_id = response.get("question_id", shown)
                await engine.resolve(record.id, given, question_id, "person")
                return [j for j in self.followed() if j.record.id == record.id and j.has_news]
        return []
