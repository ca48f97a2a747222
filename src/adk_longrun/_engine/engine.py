"""The engine: every operation on jobs, such as start, cancel, resolve, signal and retry."""

import hmac
import itertools
import secrets
from collections.abc import Set
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .._core import clock, transitions
from .._core.errors import JobError, JobNotFound, JobRefused
from .._core.function import Private
from .._core.ids import JOB_ID, new_job_id, split_id
from .._core.journal import Entry, StepEntry, carried_over, steps_among
from .._core.offloading import offloaded
from .._core.policy import usual_seconds
from .._core.queries import Filter
from .._core.record import BACKGROUND, SHARED_APP, SHARED_USER, Record, Scope
from .._core.values import as_json, to_bytes
from .._store.location import is_temporary
from .._store.queue import Queue
from .._store.store import Inputs
from .._store.transaction import Edit, Transaction
from .dispatcher import Dispatcher
from .host import Host
from .job_cache import JobCache
from .registry import registry

MAX_OPEN_JOBS = 100
MAX_TIMERS = 20
MAX_SIGNALS = 100
MAX_BRANCH_SIGNALS = 10_000
MAX_SIGNAL_BYTES = 64 << 10
MAX_ANSWER_BYTES = 16 << 20
#: A value near Python's own limit could be stored, and then not be read again.
MAX_DEPTH = 200


class Engine:
    """The operations on jobs. Each `@offloaded` method is awaited, and runs on a store thread."""

    def __init__(self, host: Host, queue: Queue) -> None:
        self.host = host
        self.dispatcher = Dispatcher(host, queue)
        self.database = host.database
        self.process_id = host.process_id
        self.threads = host.threads
        self.store = self.dispatcher.store
        self.sessions = self.dispatcher.sessions
        #: Whether its store is lost with this process, because the usual folder is not writable.
        self.is_temporary = is_temporary(host.database.name)
        #: Applies a transition to a job.
        self.apply = self.dispatcher.apply

    @offloaded
    def serve(self) -> None:
        """Begin to run jobs. Until then, the engine only reads and changes them."""
        self.host.serve()

    def close(self, drain_seconds: float = 0) -> None:
        """Stop, after giving running jobs this long to end."""
        self.host.close(drain_seconds)

    # Starting

    @offloaded
    def start(
        self,
        new: Record,
        args: dict[str, Any],
        private: Private,
        siblings: Set[str] = frozenset(),
    ) -> Record:
        """Store and dispatch a job, or join its call to the same job if that is still open."""
        if new.code.process_local:
            new = self._owned_by_this_process(new)
        hidden = private.model_dump(exclude_defaults=True)
        inputs = Inputs(to_bytes(args), to_bytes(hidden))
        with self.dispatcher.write(new.scope) as transaction:
            if new.caller.job:
                new = new.but(tenant=self._note_inner_job(transaction, new.caller.job, new).tenant)
            others = transaction.open_jobs(new.scope, new.id)
            for other in others:
                if other.id == new.id:  # The commit of an earlier try got through.
                    return other
            duplicate = new.duplicate_among(others, siblings)
            if duplicate:
                with self.dispatcher.editing_in(transaction, duplicate.id) as edit:
                    if not edit.record.final:
                        edit.record = transitions.join(edit.record, new.calls)
                if not edit.record.final:
                    return edit.record
            _refuse_past_limits(new, others)
            transaction.put_blob(new.id, "args", inputs.args)
            if hidden:
                transaction.put_blob(new.id, "private", inputs.private)
            if new.options.uses_usual_time:
                usual = usual_seconds(transaction.recent_lengths(new))
                new = new.but(options=new.options.but(usual_seconds=usual))
            record = transitions.create(new.with_inputs(has_private=bool(hidden)), new.created_at)
            # A session's starts take turns here, so this time gives the order of their places.
            now = clock.now()
            edit = Edit(transaction, record.with_run(queued_at=now), now)
            self.dispatcher.save(edit, None)
        return edit.record

    def _owned_by_this_process(self, record: Record) -> Record:
        if not self.host.runs_jobs:
            if record.function == BACKGROUND:
                raise JobRefused(
                    "This process only enqueues, and no worker can take over a call. A worker can "
                    "run background(agent, restartable=True), or a @long_running function."
                )
            problem = transitions.NEEDS_NAME.format(function=record.function)
            raise JobRefused(f"No worker can run it: {problem}")
        return record.with_run(worker=self.process_id)

    def _note_inner_job(self, transaction: Transaction, job_id: str, new: Record) -> Record:
        """Note on the job `job_id` that its inner agent starts `new`. Returns the outer job."""
        with self.dispatcher.editing_in(transaction, job_id) as edit:
            outer = edit.record
            scope = new.scope
            if outer.over or (outer.final and not new.caller.is_cleanup):
                raise JobRefused(
                    f"No job has started, because {job_id}, which asked this agent, has ended."
                )
            if scope.session not in outer.inner.inner_sessions:
                in_use = [
                    session
                    for session in outer.inner.inner_sessions
                    if transaction.job_ids(scope._replace(session=session))
                ]
                edit.record = transitions.set_inner_sessions(outer, [*in_use, scope.session])
        return outer

    @offloaded
    def retry(self, job_id: str, force: bool = False) -> Record:
        """Start a new job from a failed one's journal, or redo a cancelled one's failed undo."""
        with self.dispatcher.editing(job_id) as edit:
            failed = edit.record
            outcome = edit.record.outcome
            is_cancelled = outcome.cancelled_by or failed.state == "cancelled"
            if is_cancelled and "failed" in (outcome.undo, outcome.cleanup):
                edit.record = transitions.undo_again(failed, edit.now)
                result = edit
            else:
                new_id = new_job_id()
                edit.record = transitions.supersede(failed, new_id, edit.now)
                result = self._start_successor(edit.transaction, failed, new_id, force)
        return result.record

    def _start_successor(
        self, transaction: Transaction, failed: Record, new_id: str, force: bool
    ) -> Edit:
        now = clock.now()
        kept = kept_entries(failed, transaction.entries(failed.id), force)
        record = transitions.successor(failed, new_id, secrets.token_hex(16), now, kept)
        if record.code.process_local and not registry.find(record):
            problem = transitions.NEEDS_NAME.format(function=record.function)
            raise JobRefused(f"{problem} Then hand the job to that name, with `reassign`.")
        transaction.copy_inputs(failed.id, new_id)
        for entry in kept:
            transaction.put_entry(new_id, entry)
        edit = Edit(transaction, record, now)
        self.dispatcher.save(edit, None)
        return edit

    # Reading

    @offloaded
    def get(self, job_id: str, scope: Scope | None = None) -> Record:
        """Read a job. It also takes the `job.id` of a round or a branch."""
        job_id = split_id(job_id)[0]
        record = self.store.get(job_id) if JOB_ID.fullmatch(job_id) else None
        if record is None or (scope and (scope != record.scope or record.delivery.abandoned)):
            raise JobNotFound.named(job_id)
        return record

    @offloaded
    def list_jobs(self, which: Filter, newest: int | None) -> list[Record]:
        """Every open job that matches and the newest finished ones, oldest first."""
        found = self.store.find.blocking(replace(which, final=False))
        found += self.store.find.blocking(replace(which, final=True), newest)
        return sorted({job.id: job for job in found}.values(), key=lambda job: job.created_at)

    @offloaded
    def jobs_of(self, app: str, user: str, session: str | None) -> list[str]:
        """The ids of all a user's or a session's jobs, with those of their inner agents."""
        found = self.store.ids(Filter(app=app, user=user, session=session))
        return found + self._inner_jobs(app, user, session, found)

    def _inner_jobs(self, app: str, user: str, session: str | None, outer: list[str]) -> list[str]:
        found = [] if session is None else self.store.inner_ids(Scope(app, user, session))
        # Inner jobs of format 3 have a shared user, and their session's id names the job that
        # asked.
        if outer:
            known = {*outer, *found}
            for record in self.store.find.blocking(Filter(app=SHARED_APP, user=SHARED_USER)):
                if record.id not in known and known.intersection(
                    JOB_ID.findall(record.scope.session)
                ):
                    known.add(record.id)
                    found.append(record.id)
        return found

    @offloaded
    def load(self, cache: JobCache) -> None:
        for record in self.store.undelivered(cache.scope):
            cache.post(record)
        cache.loaded = True

    # Steering

    @offloaded
    def cancel(self, job_id: str, by: str = "operator") -> Record:
        return self.apply.blocking(job_id, lambda record, now: transitions.cancel(record, by, now))

    @offloaded
    def reassign(self, old: str, new: str) -> int:
        """Hand over the jobs that may still run: open ones, and those that could be retried."""

        def may_run(job: Record) -> bool:
            is_ours = job.function == old and not (job.options.for_person or job.damaged)
            return is_ours and (job.may_be_retried if job.over else not job.code.process_local)

        def transition(job: Record, now: float) -> Record:
            return transitions.reassign(job, new, now) if may_run(job) else job

        count = 0
        for record in filter(may_run, self.store.find.blocking(Filter(function=old))):
            with suppress(JobNotFound):
                count += self.apply.blocking(record.id, transition).function == new
        return count

    @offloaded
    def move(self, old: Scope, new: Scope) -> None:
        """Give one session's jobs to another."""
        for job_id in self.store.ids(Filter(scope=old)):
            with suppress(JobNotFound), self.dispatcher.editing(job_id) as edit:
                edit.record = transitions.move(edit.record, new)
                edit.transaction.save_scope(edit.record)

    @offloaded
    def nudge(self, job_id: str, message: str) -> Record:
        return self.apply.blocking(
            job_id, lambda record, now: transitions.nudge(record, message, now)
        )

    @offloaded
    def resolve(
        self,
        job_id: str,
        answer: Any,
        question_id: str | None = None,
        by: str = "person",
        who: str | None = None,
    ) -> Record:
        """Answer a job's question. `by` is "operator", "person" or "model".

        Unless `who` names somebody, an answer from the conversation is its user's.
        """
        given = _accepted(answer, "answer", MAX_ANSWER_BYTES)
        with self.dispatcher.editing(job_id) as edit:
            record = edit.record
            transaction = edit.transaction
            value = transitions.valid_answer(record, given, question_id, by)
            if who is None and by != "operator":
                who = record.scope.user
            if record.options.for_person:
                record = record.with_outcome(who=who)
                whole = {"result": transitions.task_result(value, by)}
                transaction.put_blob(job_id, "outcome", to_bytes(whole))
            else:
                asked = record.questions[0]
                answered = {"state": "done", "value": value, "answered_by": by, "shows": None}
                entry = transaction.entry(job_id, asked.entry, asked.branch)
                if entry and entry.state != "damaged":  # Otherwise the replay fails, and says why.
                    transaction.put_entry(job_id, entry.but(**answered, who=who, ended_at=edit.now))
            edit.record = transitions.answer(record, value, by, edit.now)
        return edit.record

    @offloaded
    def signal(
        self, to: str, data: Any, topic: str | None, delivery_id: str | None = None
    ) -> Record:
        """`to` is a job or a branch. A late signal, or a repeated `delivery_id`, is dropped."""
        job_id, tag = split_id(to)
        limit = MAX_BRANCH_SIGNALS if tag else MAX_SIGNALS
        data = _accepted(data, "signal", MAX_SIGNAL_BYTES)
        is_full = False
        with self.dispatcher.editing(job_id) as edit:
            record = transitions.signal(edit.record, delivery_id, edit.now, tag or "")
            if record is not edit.record:
                held = edit.transaction.count_signals(job_id, for_branches=bool(tag))
                is_full = held >= limit
                if is_full:
                    record = transitions.signal(edit.record, None, edit.now)  # A poll still wakes.
                else:
                    edit.transaction.put_signal(job_id, record.received.signals, data, topic, tag)
            edit.record = record
        if edit.record.outcome.retried_as:  # The sender still has the id of the job that failed.
            return self.signal.blocking(
                to.replace(job_id, edit.record.outcome.retried_as), data, topic, delivery_id
            )
        if is_full:
            raise JobRefused(f"{job_id} holds {limit:,} unread signals, which is the limit.")
        return edit.record

    @offloaded
    def signal_by_token(
        self, token: str, data: Any, topic: str | None, delivery_id: str | None
    ) -> Record:
        """Signal the job of a callback URL.

        A branch's token is its job's, with its tag after it.
        """
        parts = token.split("-")
        to = "-".join(parts[:2] + parts[3:])
        given = "-".join(parts[:3]).encode(errors="replace")
        job_id = split_id(to)[0]
        if JOB_ID.fullmatch(job_id) and hmac.compare_digest(
            given, self.dispatcher.callback_token(job_id).encode()
        ):
            with suppress(JobNotFound):
                record = self.signal.blocking(to, data, topic, delivery_id)
                if not record.final:
                    return record
        raise JobNotFound("No open job has this callback URL.")

    # Keeping track of delivery

    @offloaded
    def set_check_in(self, job_id: str, at: float) -> None:
        self.apply.blocking(job_id, lambda record, _: transitions.set_check_in(record, at))

    @offloaded
    def mark_delivered(self, job_id: str, revision: int) -> None:
        """Mark the job as delivered, unless it has changed since this `revision`."""
        self.apply.blocking(
            job_id, lambda job, _: transitions.set_delivered(job, job.delivery.revision <= revision)
        )

    @offloaded
    def mark_read(self, job_id: str, findings: int) -> None:
        self.apply.blocking(job_id, lambda record, _: transitions.read_findings(record, findings))

    @offloaded
    def mark_undelivered(self, job_id: str) -> None:
        self.apply.blocking(
            job_id, lambda record, _: transitions.set_delivered(record, record.delivery.abandoned)
        )

    @offloaded
    def abandon(self, scope: Scope, before: float | None = None) -> None:
        """The session is gone. Cancel the jobs that it started by then, and hide them."""
        for job_id in self.store.ids(Filter(scope=scope, created_before=before)):
            with suppress(JobNotFound):
                self.apply.blocking(job_id, transitions.abandon)

    @offloaded
    def abandon_conversation(self, scope: Scope, before: float | None = None) -> None:
        """As `abandon`, and also for its inner agents' jobs.

        Those have no index, so it is slower.
        """
        outer = self.store.ids(Filter(scope=scope, created_before=before))
        self.abandon.blocking(scope, before)
        for inner in self.store.get_many.blocking(self._inner_jobs(*scope, outer)):
            if not inner.delivery.abandoned and (before is None or inner.created_at <= before):
                with suppress(JobNotFound):
                    self.apply.blocking(inner.id, transitions.abandon)

    # Deleting

    @offloaded
    def delete(self, job_ids: list[str]) -> int:
        for start in range(0, len(job_ids), 200):
            self.dispatcher.delete(job_ids[start : start + 200])
        return len(job_ids)


def _refuse_past_limits(new: Record, others: list[Record]) -> None:
    if len(others) >= MAX_OPEN_JOBS:
        raise JobRefused(
            f"This conversation already has {MAX_OPEN_JOBS} open jobs, which is the limit. "
            "Wait for one to end, or cancel one."
        )
    if new.is_timer and sum(other.is_timer for other in others) >= MAX_TIMERS:
        raise JobRefused(
            f"This conversation already has {MAX_TIMERS} timers, which is the limit. "
            "Cancel one first."
        )


def _accepted(value: Any, what: str, limit: int) -> Any:
    try:
        accepted = as_json(value, what, limit)
    except JobError as error:
        raise JobRefused(str(error)) from None
    if _depth(accepted) > MAX_DEPTH:
        raise JobRefused(f"The {what} is nested more than {MAX_DEPTH} deep, which is the limit.")
    return accepted


def _depth(value: Any) -> int:
    depth = 0
    level = [value]
    while nested := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
    return depth


_FIND_OUT = "Find out whether it took effect."


def kept_entries(failed: Record, entries: list[Entry], force: bool) -> list[Entry]:
    """The journal that a retry starts with. Raises `JobRefused` if it is unsafe and not forced."""
    whole = [each for each in entries if each.state != "damaged"]
    lost = [_lost_entry(whole)] if len(whole) < len(entries) else []
    kept = carried_over(whole + lost, keeps_failures=failed.outcome.code_differs)
    unsafe = [each for each in steps_among(kept) if each.is_cut_off and each.once]
    risk = None
    if unsafe:
        title = unsafe[0].but(purpose=None).title
        risk = f"Its {title} was cut off, and is not safe to repeat. {_FIND_OUT}"
    elif changed := [each for each in steps_among(whole) if each.changed]:
        risk = (
            f"Work that changed the variable {changed[0].changed!r} would run again. "
            "Mend its code first."
        )
    elif lost:
        risk = f"Part of its journal is damaged, so a finished step may run again. {_FIND_OUT}"
    elif failed.activity.cleaned_up and kept and not failed.options.retries_afresh:
        risk = (
            "Its clean-up has run, so what its finished steps made may be gone. "
            "It is safer to have the agent start a new job."
        )
    if risk and not force:
        raise JobRefused(
            f"{failed.id} is not retried. {risk} "
            "To run it regardless, retry with --force (force=True)."
        )
    kept = [each for each in kept if each not in unsafe]
    if force and failed.outcome.code_differs:  # Its steps and polls accept other arguments.
        kept = [each.but(arguments={}) if each.arguments else each for each in kept]
    return [] if failed.options.retries_afresh else kept


def _lost_entry(whole: list[Entry]) -> Entry:
    """A stand-in for a damaged entry, at the first gap in the history.

    It runs again, as an undone step does.
    """
    moments = {n for each in whole if not each.branch for n in (each.entered, each.left)}
    gap = next(number for number in itertools.count(1) if number not in moments)
    return StepEntry(name="?", state="undone", began_at=0, left=gap)
