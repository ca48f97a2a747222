"""One run of one job, on the engine's side: run the body, and store what it did."""

import asyncio
import enum
import json
import logging
import math
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from .._core import transitions
from .._core.errors import JobError, JobNotFound, StoreError, StoreFull
from .._core.function import JobFunction, Private
from .._core.ids import branch_tag
from .._core.journal import (
    AnyEntry,
    AskEntry,
    Entry,
    PollEntry,
    ReceiveEntry,
    RunOutcome,
    Snapshot,
    StepEntry,
)
from .._core.limits import RateRequest, RateTurn
from .._core.offloading import Offloaded
from .._core.record import Activity, File, Finding, Record
from .._core.redaction import Redactor
from .._core.retrying import fixed_pauses, retry
from .._core.stored import UNREADABLE
from .._core.text import bounded
from .._core.values import to_bytes
from .._execution import failures, telemetry
from .._execution.channel import AfterStop, Control, Executor, RunInput, StopReason
from .._store.rates import Rates
from .._store.store import Inputs, Store
from .._store.transaction import EMITTED, Edit, Transition, file_blob
from .host import Host
from .reporter import Reporter
from .settings import settings

_REPORT_SECONDS = 0.5
_WRITE_PAUSES = (0.2, 0.4, 0.8)

logger = logging.getLogger("adk_longrun")
T = TypeVar("T")


class Phase(enum.Enum):
    CLAIMING = enum.auto()
    STARTING = enum.auto()
    RUNNING = enum.auto()
    #: The body has ended, and its outcome is being stored.
    STORING = enum.auto()
    OVER = enum.auto()


class AttemptOwner(Protocol):
    """What an attempt needs of its dispatcher."""

    host: Host
    store: Store
    rates: Rates
    reporter: Reporter

    def in_background(self, work: Coroutine[Any, Any, Any]) -> None: ...

    def callback_token(self, job_id: str) -> str: ...

    def editing(self, job_id: str) -> AbstractContextManager[Edit]: ...

    @property
    def apply(self) -> Offloaded[[str, Transition], Record]: ...


class Attempt:
    """Runs a claimed job's body once, and stores what it does. It is the body's `Channel`."""

    _loop: asyncio.AbstractEventLoop

    def __init__(
        self, owner: AttemptOwner, job_id: str, ticket: str, function: JobFunction
    ) -> None:
        self.job_id = job_id
        self.ticket = ticket
        self._function = function
        self.phase = Phase.CLAIMING
        #: The newest copy of the record that this attempt has seen.
        self.record: Record | None = None
        self._owner = owner
        self._executor: Executor | None = None
        self._folder = Path(tempfile.gettempdir(), f"adk-longrun-{secrets.token_hex(12)}")
        self._control = Control()
        self._after_stop: AfterStop | None = None
        #: Set once a write has failed for good, which fails the job.
        self._write_error: str | None = None
        self._lock = threading.RLock()
        #: Keeps two writes from storing their copies of a file in the wrong order.
        self._writing = threading.Lock()

    async def run(self, record: Record) -> None:
        """`record` is the job as it was claimed."""
        self._loop = asyncio.get_running_loop()
        try:
            await self._run(record)
        finally:
            self.phase = Phase.OVER
            shutil.rmtree(self._folder, ignore_errors=True)

    async def _run(self, record: Record) -> None:
        with self._lock:  # A newer copy may have come in while the claim was on its way.
            newest = self.record or record
            self.record = None
            self.phase = Phase.STARTING
            self._after_stop = after_stop(record)
            self.observe(max(newest, record, key=lambda each: each.version))
        try:
            run_input = await self._run_input(record)
        except JobError as error:
            self.phase = Phase.STORING
            await self._finish(failures.outcome_of(error, Redactor()))
            return
        with telemetry.RunSpan(record) as span:
            with self._lock:
                run_input = run_input.but(control=self._control, trace=span.trace)
                self._executor = executor = self._owner.host.executor(
                    self._function, run_input, self
                )
                self.phase = Phase.RUNNING
            try:
                outcome = await executor.run()
            except Exception as error:  # The process has run out of threads or files, say.
                outcome = failures.outcome_of(error, Redactor())
            span.outcome = outcome
        self.phase = Phase.STORING
        await self._finish(outcome)

    async def _run_input(self, record: Record) -> RunInput:
        store = self._owner.store

        def read() -> tuple[Inputs, list[Entry], list[str]]:
            has_findings = record.delivery.emitted or record.retry_of
            return (
                store.inputs(record),
                store.entries.blocking(self.job_id) if record.activity.has_steps else [],
                store.finding_keys(self.job_id) if has_findings else [],
            )

        return _run_input_of(
            record,
            self._function,
            *await store.database.call(read, math.inf, StoreError),
            folder=self._folder,
            callback_token=self._owner.callback_token(self.job_id),
            public_url=settings().public_url or self._owner.host.stand_in_url,
        )

    # From the store to the body

    def observe(self, record: Record) -> None:
        """Pass a change to the record, such as a cancel or a signal, to the body.

        Safe from any thread.
        """
        with self._lock:
            if self.record and record.version <= self.record.version:
                return
            self.record = record
            reason = None
            if self.phase is Phase.CLAIMING:
                return
            if record.final and not self._after_stop:
                reason = stop_reason(record)
            elif not record.held_by(self.ticket):
                reason = "shutdown"
            self._send_control(control_of(record).but(stop=self._control.stop), reason)

    def stop(self, reason: StopReason) -> None:
        with self._lock:
            self._send_control(self._control, reason)

    def _send_control(self, control: Control, reason: StopReason | None) -> None:
        stops = reason and not control.stop
        before = self._control
        self._control = control.but(stop=control.stop or reason)
        if self._executor and self.phase is Phase.RUNNING and self._control != before:
            self._executor.tell(self._control)
            if stops:  # A thread may never stop, so store now what it has done.
                self.note_activity(True)

    # From the body to the store

    @property
    def report_seconds(self) -> float:
        """How long a progress report may wait to be stored.

        Several must fit between two check-ins.
        """
        check_ins = self.record and self.record.options.check_ins
        return min(_REPORT_SECONDS, check_ins["every"] / 4) if check_ins else _REPORT_SECONDS

    def note_activity(self, urgent: bool) -> None:
        """Tell the reporter that the body has activity to store, such as progress."""
        self._owner.reporter.note(self, urgent, self._loop)

    def take_report(self) -> tuple[Record, Activity] | None:
        """The job's new activity, which the reporter writes in a batch.

        New files and findings are stored separately, in the background.
        """
        record = self.record
        executor = self._executor
        if not record or not executor or self.phase is not Phase.RUNNING:
            return None
        snapshot = executor.snapshot()
        if snapshot.files != record.outcome.files or new_findings(record, snapshot.findings):
            self._owner.in_background(self._write(self._store_snapshot))
        return (record, snapshot.activity) if record.held_by(self.ticket) else None

    async def save(self, entries: list[Entry]) -> dict[str, Any] | None:
        try:
            return await self._write(self._save, entries)
        except JobNotFound:
            return None

    async def ask_rate(self, request: RateRequest) -> RateTurn:
        return await self._owner.rates.ask.persistently(self.job_id, request)

    async def _write(self, method: Callable[..., T], *args: Any) -> T | None:
        """Write to the store, waiting out any outage. Any other lasting error fails the job."""
        write = partial(self._owner.store.database.call, partial(method, *args), math.inf)

        def should_retry(error: Exception) -> bool:
            return not (self._write_error or isinstance(error, JobNotFound))

        while not self._write_error:
            try:
                return await retry(write, fixed_pauses(_WRITE_PAUSES, should_retry))
            except JobNotFound:
                raise
            except Exception as error:
                if not self._write_error:
                    await self._fail_job_for(error)
        return None

    async def _fail_job_for(self, error: Exception) -> None:
        """Fail the job for a write error. If this write fails too, the caller keeps trying."""
        message = f"The job's work could not be stored. {failures.cause_of(error, Redactor())}"

        def fail(record: Record, now: float) -> Record:
            is_ours = record.held_by(self.ticket)
            return transitions.fail_to_store(record, message, now) if is_ours else record

        try:
            await self._owner.apply.once(self.job_id, fail)
        except StoreError as also:
            logger.warning("%s cannot be failed either, and keeps trying: %s", self.job_id, also)
        else:
            self._write_error = message
            self.stop("shutdown")

    def _save(self, entries: list[Entry]) -> dict[str, Any] | None:
        with self._editing() as edit:
            return _store_entries(edit, entries) if edit else None

    def _store_snapshot(self) -> None:
        with suppress(JobNotFound), self._editing():
            pass

    async def _finish(self, outcome: RunOutcome) -> None:
        await self._write(self._store_what_fits, outcome)
        if self._write_error:
            failed = RunOutcome(
                kind="failed", error=self._write_error, owes_cleanup=outcome.owes_cleanup
            )

            def release(record: Record, now: float) -> Record:
                return self._end(failed, {}, record, now) if record.held_by(self.ticket) else record

            await self._owner.apply.persistently(self.job_id, release)

    def _store_what_fits(self, outcome: RunOutcome) -> None:
        try:
            self._store_outcome(outcome, with_files=True)
        except StoreFull as error:
            logger.error("The outcome of %s does not fit: %s", self.job_id, error)
            failed = RunOutcome(
                kind="failed", error="The job store has no room for the job's result."
            )
            smaller = failed if outcome.kind in ("done", "failed") else outcome
            self._store_outcome(smaller, with_files=False)

    def _store_outcome(self, outcome: RunOutcome, *, with_files: bool) -> None:
        # This is slow for a big result, so it comes before the job is locked.
        result, result_cut = bounded(outcome.result)
        details, details_cut = bounded(outcome.details, wide=True)
        shown = {"result": result, "details": details, "truncated": result_cut or details_cut}
        whole = None
        if outcome.traceback or result != outcome.result:
            stored = {key: getattr(outcome, key) for key in ("result", "details", "traceback")}
            whole = to_bytes(stored | {"error": outcome.whole_error})

        starts_over = outcome.kind == "started over"
        with self._editing(with_files=with_files) as edit:
            if edit and starts_over and not edit.record.final:
                _start_next_round(edit, outcome)
            elif edit:
                was_final = edit.record.final
                edit.record = self._end(outcome, shown, edit.record, edit.now)
                if whole and edit.record.final and not was_final:
                    edit.traceback = outcome.traceback
                    edit.transaction.put_blob(self.job_id, "outcome", whole)

    def _end(
        self, outcome: RunOutcome, shown: dict[str, Any], record: Record, now: float
    ) -> Record:
        """The transition for the end of this run.

        `shown` is the outcome as the model may see it.
        """
        if outcome.kind == "stopped" and self._control.stop == "shutdown":
            return transitions.interrupt(record, now, orderly=True)
        if self._after_stop and self._after_stop.to == "undo":
            problems = [*outcome.not_undone, *filter(None, [outcome.error])]
            return transitions.finish_undo(record, outcome.undone, problems, now)
        if self._after_stop:
            error = outcome.cleanup_error or outcome.error
            return transitions.finish_cleanup(transitions.release(record), error, now)
        if not outcome.owes_cleanup:
            record = transitions.finish_cleanup(record, outcome.cleanup_error, now)
        if record.final:
            record = transitions.release(record)
        elif outcome.wait:
            return transitions.park(record, outcome.wait, outcome.signals_seen, now)
        else:
            record = transitions.finish(
                record,
                "done" if outcome.kind == "done" else "failed",
                now,
                error=outcome.error,
                code_differs=outcome.code_differs,
                late=outcome.late,
                **shown,
            )
        return transitions.leave_cleanup(record) if outcome.owes_cleanup else record

    def _snapshot(self) -> Snapshot:
        assert self.record is not None
        return self._executor.snapshot() if self._executor else snapshot_of(self.record)

    @contextmanager
    def _editing(self, *, with_files: bool = True) -> Iterator[Edit | None]:
        """Lock the job and store the body's snapshot.

        Yields None if another attempt has the job.
        """
        with self._writing:
            snapshot = self._snapshot()
            with self._owner.editing(self.job_id) as edit:
                if not edit.record.held_by(self.ticket):
                    yield None
                    return
                edit.record = transitions.keep(edit.record, snapshot.activity, snapshot.state)
                _store_findings(edit, snapshot.findings)
                stored = self._store_files(edit, snapshot.files if with_files else {})
                yield edit
            for file in stored:
                with suppress(OSError):  # On Windows, a virus scanner may have it open.
                    (self._folder / file.id).unlink()

    def _store_files(self, edit: Edit, files: dict[str, File]) -> list[File]:
        stored = []
        for name, file in files.items():
            before = edit.record.outcome.files.get(name)
            if before and before.id == file.id:
                continue
            try:
                if file.is_stored:
                    with (self._folder / file.id).open("rb") as source:
                        edit.transaction.put_file(self.job_id, file, source)
            except FileNotFoundError:
                if self.phase is Phase.RUNNING:  # The body has just attached a newer copy.
                    continue
                raise
            if before:
                edit.transaction.drop_blobs(self.job_id, file_blob(before))
            edit.record = transitions.attach(edit.record, {name: file})
            stored.append(file)
        return stored


def stop_reason(ended: Record) -> StopReason:
    if ended.outcome.cancelled_by or ended.state == "cancelled":
        return "cancelled"
    is_late = ended.deadline_at is not None and (ended.ended_at or 0) >= ended.deadline_at
    return "deadline" if is_late else "shutdown"


def after_stop(record: Record) -> AfterStop | None:
    """What the replay of an ended job is for. The undo comes first, and then the clean-up."""
    if not record.final:
        return None
    return AfterStop(
        to="undo" if record.outcome.undo == "owed" else "clean up", reason=stop_reason(record)
    )


def snapshot_of(record: Record) -> Snapshot:
    return Snapshot(
        activity=record.activity,
        files=record.outcome.files,
        state=record.outcome.state_delta,
        findings=record.delivery.findings,
    )


def control_of(record: Record) -> Control:
    return Control(
        nudges=record.received.nudges,
        signals=record.received.signals,
        signalled=record.received.signalled,
        emitted=record.delivery.emitted,
        findings_read=record.delivery.emitted - len(record.delivery.findings),
    )


def _run_input_of(
    record: Record,
    function: JobFunction,
    inputs: Inputs,
    entries: list[Entry],
    finding_keys: list[str],
    *,
    folder: Path,
    callback_token: str,
    public_url: str | None,
) -> RunInput:
    """Raises `JobError` if something that is stored for the job cannot be read."""
    if any(entry.state == "damaged" for entry in entries):
        raise JobError("Its journal in the job store is damaged, so it cannot safely go on.")
    try:
        args = dict(json.loads(inputs.args))
        private = Private.decode(inputs.private)
    except UNREADABLE:
        raise JobError("Its arguments in the job store are damaged.") from None
    return RunInput(
        job_id=record.id,
        scope=record.scope,
        tenant=record.tenant,
        args=args,
        private=private,
        round=record.round,
        entries=cast("list[AnyEntry]", entries),
        finding_keys=finding_keys,
        snapshot=snapshot_of(record),
        folder=str(folder),
        control=control_of(record),
        milestones=tuple(function.options.milestones),
        restartable=record.options.restartable,
        interrupted=record.run.interrupted,
        after_stop=after_stop(record),
        callback_token=callback_token,
        public_url=public_url,
        trace=None,
    )


def _store_entries(edit: Edit, given: list[Entry]) -> dict[str, Any] | None:
    """Implements `Channel.save`. Once the job has been stopped, no new work may begin."""
    signalled: dict[str, Any] = {}
    job_id = edit.record.id
    transaction = edit.transaction
    kept = [e for e in given if not edit.record.final or _is_kept_after_stop(e)]
    for entry in kept:
        tag = entry.branch and branch_tag(edit.record.round, entry.branch)
        listens = entry.kind in ("receive", "ask")
        if listens and not (entry.ended or entry.abandoned or entry.stopped):
            entry = _with_signal_or_answer(edit, entry, tag)
            signalled |= {entry.name: entry.value} if entry.ended else {}
        if isinstance(entry, PollEntry) and entry.state == "done" and entry.signals:
            transaction.use_up_signals(job_id, *entry.signals, tag)
        edit.record = transitions.track_entry(edit.record, entry, edit.now)
        transaction.put_entry(job_id, entry)
    return signalled if len(kept) == len(given) else None


def _is_kept_after_stop(entry: Entry) -> bool:
    if entry.ended or entry.abandoned or entry.stopped:
        return True
    return isinstance(entry, StepEntry) and bool(
        entry.cleanup or (entry.failed_tries and entry.until)
    )


def _with_signal_or_answer(edit: Edit, entry: Entry, tag: str | None) -> Entry:
    """The entry, ended if its signal or its answer has come."""
    job_id = edit.record.id
    stored = edit.transaction.entry(job_id, entry.name, entry.branch)
    # A question that is asked again in other words leaves its first answer behind.
    if stored and stored.ended and _is_reworded(stored) == _is_reworded(entry):
        return stored
    if isinstance(entry, ReceiveEntry):
        for data in edit.transaction.take_signal(job_id, entry.topic, tag):
            return entry.but(state="done", value=data, ended_at=edit.now)
    return entry


def _is_reworded(entry: Entry) -> bool:
    return isinstance(entry, AskEntry) and entry.reworded


def new_findings(record: Record, given: Sequence[Finding]) -> list[Finding]:
    return [each for each in given if each.number > record.delivery.emitted]


def _store_findings(edit: Edit, given: Sequence[Finding]) -> None:
    new = new_findings(edit.record, given)
    if new:
        edit.record = transitions.emit(edit.record, new)
        for each in new:
            edit.transaction.put_blob(edit.record.id, EMITTED + each.key, b"")


def _start_next_round(edit: Edit, outcome: RunOutcome) -> None:
    job_id = edit.record.id
    transaction = edit.transaction
    transaction.clear_round(job_id)
    transaction.put_blob(job_id, "args", to_bytes(outcome.args))
    if outcome.private is not None:
        transaction.put_blob(job_id, "private", to_bytes(outcome.private))
        edit.record = edit.record.with_inputs(has_private=True)
    edit.record = transitions.start_over(edit.record, edit.now)
