"""Every change to a record, by name.

A transition returns the new record, or the same object if there is nothing to do. It raises
`JobRefused` when the caller should hear why not.

| From                 | To               | Transition  | When                                    |
|----------------------|------------------|-------------|-----------------------------------------|
| (new)                | queued           | create      | A call starts it                        |
| (new)                | pending          | create      | It is a person's task                   |
| queued, orphaned     | running          | claim       | A process takes it, and it has a ticket |
| orphaned             | queued           | enqueue     | A live process has its function         |
| running              | parked           | park        | Its body waits, and gives up the ticket |
| running              | pending          | park        | The same, for an answer                 |
| running              | pending          | track_entry | Its body asks, and keeps the ticket     |
| pending, with ticket | running          | answer      | Its last question is closed             |
| parked, pending      | queued           | tick        | Its time has come                       |
| parked, pending      | queued           | signal      | It was listening                        |
| pending              | queued           | answer      | Its question is answered                |
| pending              | done             | answer      | It is a person's task                   |
| running              | queued           | start_over  | Its body begins a new round             |
| running              | done, failed     | finish      | Its body returns or raises              |
| running              | orphaned, failed | interrupt   | Its process is gone                     |
| any open state       | failed           | tick        | Its deadline passes                     |
| any open state       | cancelled        | cancel      | Somebody cancels it                     |

Done, failed and cancelled are final. A final job keeps its ticket until its body has stopped, and
is claimed again if it `owes_replay` for an undo or a clean-up. After that it is `over`.

No transition touches a queue. The dispatcher gives a job that `is_runnable` a ticket or a place in
a queue, and takes back the place and the slot that it no longer needs, in the same transaction.
"""

from collections.abc import Sequence
from typing import Any

from .errors import InvalidAnswer, JobRefused
from .ids import branch_tag, digest
from .journal import AskEntry, Entry, StepEntry, steps_among
from .record import (
    Activity,
    Code,
    Delivery,
    File,
    Finding,
    JobOutcome,
    OpenQuestion,
    Place,
    Progress,
    Record,
    Run,
    Scope,
    State,
    Wait,
)
from .text import bounded

MAX_NUDGES = 100
NEEDS_NAME = (
    "{function} is a closure or a bound method with no name, so only the process that made it can "
    "run it. Give it a name= in long_running."
)
_KEPT_HISTORY = 200
_KEPT_OF_EARLIER_ROUNDS = 8
_KEPT_SIGNAL_IDS = 200
_DAY = 86400
_CALL_BATCH_SECONDS = 900


def _note(record: Record, now: float, event: str) -> Record:
    if event == "pending":
        record = record.with_graph(has_asked=True)
    return record.but(history=(*record.history, (now, event))[-_KEPT_HISTORY:])


def _enter(record: Record, state: State, now: float) -> Record:
    return _note(record.but(state=state, changed_state_at=now), now, state)


def _end(record: Record, state: State, now: float, **outcome: Any) -> Record:
    """Enter a final state.

    A running attempt keeps its ticket, to store the work that it has finished.
    """
    if not record.graph.in_graph:  # No other call can join or reuse it now.
        record = record.with_inputs(private_digest=None)
    record = record.but(wait=None, questions=(), ended_at=now).with_outcome(**outcome)
    return _enter(record, state, now)


def _stop(record: Record, state: State, now: float, **outcome: Any) -> Record:
    """End a job from outside, by a cancel or a deadline. Its undo and its clean-up become owed."""
    record = _owe_cleanup(record).with_run(crashes=0)
    return _end(record, state, now, undo="owed" if record.outcome.undo else None, **outcome)


def _owe_cleanup(record: Record) -> Record:
    return record.with_outcome(cleanup="owed") if record.can_replay else record


def _wake(record: Record, now: float) -> Record:
    """Queue a parked job.

    Only the end of a question is added to the history, since a poll may wake a million times.
    """
    woken = record.but(state="queued").with_run(queued_at=now)
    has_stopped_asking = record.state == "pending" and not record.questions
    return _enter(woken, "queued", now) if has_stopped_asking else woken


# Starting


def create(record: Record, now: float) -> Record:
    state: State = "pending" if record.options.for_person else "queued"
    return _enter(record.with_run(queued_at=now), state, now)


def join(record: Record, calls: list[str]) -> Record:
    """Let more calls share the job."""
    return record.but(calls=list(dict.fromkeys(record.calls + calls)))


def enqueue(record: Record, place: Place, now: float) -> Record:
    record = record.with_run(place=place)
    return _mark_runner_found(record, now) if place.has_runner else record


def _mark_runner_found(record: Record, now: float) -> Record:
    record = record.but(code=record.code.but(lacks_name=False))
    if record.state == "orphaned":
        return _enter(record.with_run(queued_at=now), "queued", now)
    return record


def claim(record: Record, ticket: str, worker: str, now: float) -> Record:
    """Give the job to an attempt, which `ticket` names."""
    record = _mark_runner_found(record, now).with_run(ticket=ticket, worker=worker)
    if record.final:  # The ticket is for its undo or its clean-up.
        return record
    run = record.run
    record = _close_questions_of_run(record)
    is_a_check = record.wait and (record.wait.kind == "poll" or record.questions)
    if run.interrupted or not is_a_check:  # Waking for one more check is not added to the history.
        is_new_attempt = run.interrupted or not run.attempts
        attempts = run.attempts + 1 if is_new_attempt else run.attempts
        record = record.with_run(attempts=attempts, started_at=run.started_at or now)
        record = _enter(record.but(wait=None), "running", now)
    return record.but(state="pending" if record.questions else "running")


def reassign(record: Record, function: str, now: float) -> Record:
    """Give the job to the function of another name. An attempt that is running is not stopped."""
    return _note(record.but(function=function, code=Code()), now, f"reassigned to {function}")


def move(record: Record, scope: Scope) -> Record:
    return record.but(scope=scope)


# What the attempt that holds the ticket does


def keep(record: Record, activity: Activity, state: dict[str, Any]) -> Record:
    """Store what the body has reported and set so far."""
    newest = max(activity, record.activity, key=lambda each: each.serial)
    return record.but(activity=newest).with_outcome(state_delta=state)


def attach(record: Record, files: dict[str, File]) -> Record:
    record = record.with_outcome(files=record.outcome.files | files)
    return _revise(record) if record.final else record


def emit(record: Record, findings: Sequence[Finding]) -> Record:
    unread = (*record.delivery.findings, *findings)
    record = record.with_delivery(findings=unread, emitted=findings[-1].number)
    return _revise(record) if record.final else record


def _revise(record: Record) -> Record:
    """Note that a finished job has more to tell, so that it is delivered again."""
    delivery = record.delivery
    return record.with_delivery(revision=delivery.revision + 1, delivered=delivery.abandoned)


def count_llm_call(record: Record, limit: int, now: float) -> Record:
    """Calls are counted in batches, so that the record stays small whatever the limit is."""
    batches = [(at, count) for at, count in record.inner.llm_calls if at > now - _DAY]
    if sum(count for _, count in batches) >= limit:
        raise JobRefused(
            f"The job's agents have made {limit:,} model calls in 24 hours, which is the caller's "
            "max_llm_calls. Ask them less often, or raise that limit in the RunConfig."
        )
    count = 1
    if batches and batches[-1][0] // _CALL_BATCH_SECONDS == now // _CALL_BATCH_SECONDS:
        count += batches.pop()[1]
    return record.but(inner=record.inner.but(llm_calls=(*batches, (now, count))))


def set_inner_sessions(record: Record, sessions: Sequence[str]) -> Record:
    return record.but(inner=record.inner.but(inner_sessions=tuple(sessions)))


def track_entry(record: Record, entry: Entry, now: float) -> Record:
    """Apply a journal entry that the body has saved: an undo, the end of a wait, or a question."""
    if record.final:
        return record
    if isinstance(entry, StepEntry) and entry.undoable:
        record = record.with_outcome(undo="possible")
    is_over = entry.ended or entry.abandoned
    if is_over and not entry.branch and record.wait and record.wait.entry == entry.name:
        record = _enter(record.but(wait=None), "running", now)
    if isinstance(entry, AskEntry) and entry.shows and not is_over:
        asked = OpenQuestion(question=entry.shows, entry=entry.name, branch=entry.branch)
        return _open(record, asked.but(until=entry.until, outlasts_run=not entry.in_place), now)
    if entry.kind == "map" and is_over:
        left = [each for each in record.questions if not each.outlasts_run]
    else:
        its = (entry.branch, entry.name)
        left = [each for each in record.questions if (each.branch, each.entry) != its]
    return _keep_questions(record, left, now)


def _open(record: Record, asked: OpenQuestion, now: float) -> Record:
    if any((each.branch, each.entry) == (asked.branch, asked.entry) for each in record.questions):
        return record
    return _enter(record.but(questions=(*record.questions, asked)), "pending", now)


def _keep_questions(record: Record, questions: Sequence[OpenQuestion], now: float) -> Record:
    """Keep only these questions open. A running job with none left is no longer pending."""
    record = record.but(questions=tuple(questions))
    if not record.claimed:
        return record
    if questions:
        return record.but(state="pending")
    return _enter(record, "running", now) if record.state == "pending" else record


def _close_questions_of_run(record: Record) -> Record:
    return record.but(questions=tuple(each for each in record.questions if each.outlasts_run))


def start_over(record: Record, now: float) -> Record:
    """Begin a new round.

    The history and the crash count are cut, so that an endless loop's record does not grow.
    """
    activity = record.activity.but(
        serial=record.activity.serial + 1,
        log_position=(0, 0),
        has_steps=False,
        checks=0,
        cleaned_up=False,
    )
    record = release(record).but(
        state="queued",
        round=record.round + 1,
        activity=activity,
        history=(*record.history[:1], *record.history[1:][-_KEPT_OF_EARLIER_ROUNDS:]),
        wait=None,
        questions=(),
    )
    files = {name: file.but(position=-1) for name, file in record.outcome.files.items()}
    record = record.with_outcome(files=files, undo=None)
    record = record.with_run(crashes=0, interrupted=False, queued_at=now)
    return _note(record, now, "started over")


def park(record: Record, wait: Wait, signals_seen: int, now: float) -> Record:
    is_news = not record.wait or record.wait.entry != wait.entry or record.run.interrupted
    record = release(record).but(wait=wait).with_run(interrupted=False)
    if wait.question:
        asked = OpenQuestion(question=wait.question, entry=wait.entry, until=wait.until)
        record = _open(record, asked, now)
    elif not record.questions:
        record = _enter(record, "parked", now) if is_news else record.but(state="parked")
    missed_signal = wait.kind in ("poll", "receive") and record.received.signals > signals_seen
    return _wake(record, now) if missed_signal else record


def finish(record: Record, state: State, now: float, **outcome: Any) -> Record:
    # A failed job's steps may still be undone, if it is cancelled.
    undo = record.outcome.undo if state == "failed" else None
    return _end(release(record), state, now, undo=undo, **outcome)


def fail_to_store(record: Record, error: str, now: float) -> Record:
    """The attempt cannot write what the body has done. It keeps its ticket until the body stops."""
    if record.final:
        return _note(record, now, error)
    return _end(_owe_cleanup(record).with_run(interrupted=True), "failed", now, error=error)


def release(record: Record) -> Record:
    """Give up the ticket, so that no attempt holds the job."""
    return record.with_run(ticket=None)


def finish_undo(
    record: Record, undone: Sequence[str], problems: Sequence[str], now: float
) -> Record:
    record = _revise(release(record)).with_outcome(
        undo="failed" if problems else "done", undone=tuple(undone), not_undone=tuple(problems)
    )
    return _note(record, now, f"undo failed: {'; '.join(problems)}" if problems else "undone")


def leave_cleanup(record: Record) -> Record:
    """Note that the run ended without cleaning up.

    After a change of code, that waits for a retry.
    """
    if record.outcome.code_differs:
        return record.with_outcome(cleanup="possible")
    return _owe_cleanup(record)


def finish_cleanup(record: Record, error: str | None, now: float) -> Record:
    if not error:
        return record.with_outcome(cleanup=None) if record.outcome.cleanup else record
    cleanup = "failed" if record.can_replay else None
    record = record.with_outcome(cleanup=cleanup, cleanup_error=error)
    return _note(_revise(record) if record.final else record, now, f"clean-up failed: {error}")


# What time and crashes do


def count_work(record: Record, now: float) -> Record:
    """Start or stop the job's working-time clock. It runs after every other transition."""
    since = record.run.working_since
    if record.is_working == (since is not None):
        return record
    if since is None:
        return record.with_run(working_since=now)
    worked = record.run.worked_seconds + max(now - since, 0)
    return record.with_run(working_since=None, worked_seconds=worked)


def tick(record: Record, now: float) -> Record:
    """Apply a deadline or a wake-up time that has passed."""
    if record.due_at is None or now < record.due_at:
        return record
    if record.deadline_at is None or now < record.deadline_at:
        left = [each for each in record.questions if each.until is None or now < each.until]
        return _wake(_keep_questions(record, left, now), now)
    limit = f"{record.options.deadline_seconds:g} seconds"
    if not (record.options.for_person and record.question):
        return _stop(record, "failed", now, error=f"The job passed its deadline of {limit}.")
    if record.question.default is None:
        return _end(record, "failed", now, error=f"Nobody answered within {limit}.")
    return answer(record, record.question.default, "default", now)


def interrupt(record: Record, now: float, *, orderly: bool) -> Record:
    """Its process is gone. Fail the job, unless it is safe for another process to run it."""
    was_running = record.claimed
    is_local = record.code.process_local
    crashes = record.run.crashes
    if was_running and not orderly:
        crashes += 1
    record = _close_questions_of_run(release(record)).with_run(crashes=crashes)
    gave_up = crashes >= record.options.max_attempts
    if record.final:
        if record.outcome.undo == "owed" and (gave_up or is_local):
            record = finish_undo(record, record.outcome.undone, ["its process stopped"], now)
        if record.outcome.cleanup == "owed" and (gave_up or is_local):
            record = finish_cleanup(record, "Its process stopped.", now)
        return record.with_run(interrupted=record.run.interrupted or was_running)
    if was_running and not record.options.restartable:
        error = "The job was interrupted when its process stopped. It may have partly run."
    elif is_local:
        error = f"Its process stopped. {NEEDS_NAME.format(function=record.function)}"
    elif gave_up:
        times = "once" if crashes == 1 else f"{crashes} times"
        error = f"The job was interrupted {times} and will not be run again."
        # It gets only one try at cleaning up, since its replay may be what crashes processes.
        one_short = record.options.max_attempts - 1
        record = _owe_cleanup(record).with_run(interrupted=True, crashes=one_short)
    else:
        return _make_orphan(record, now)
    return _end(record, "failed", now, error=error)


def _make_orphan(record: Record, now: float) -> Record:
    record = record.with_run(worker=None, interrupted=True, restarts=record.run.restarts + 1)
    activity = record.activity.but(serial=record.activity.serial + 1, paced_from=None)
    if not (activity.has_steps or record.round):  # It begins again from nothing.
        activity = activity.but(progress=Progress(), reports=0, log_position=(0, 0), nudges_read=0)
        record = record.with_run(started_at=None).with_outcome(files={}, state_delta={})
    return _enter(record.but(activity=activity), "orphaned", now)


def fail_for_lack_of_name(record: Record, now: float) -> Record:
    """Fail a job whose name now fits several closures, when its own is in another process."""
    error = NEEDS_NAME.format(function=record.function)
    record = record.with_outcome(undo=None, cleanup=None)
    return record if record.final else _end(record, "failed", now, error=error)


# What people, agents and services do


def cancel(record: Record, by: str, now: float) -> Record:
    """Cancel an open job.

    A failed job stays failed, but its steps are undone and it cannot be retried.
    """
    outcome = record.outcome
    if not record.final:
        return _stop(record, "cancelled", now, cancelled_by=by)
    is_kept_for_graph = record.state == "done" and record.graph.in_graph and by == "operator"
    has_failed = record.state == "failed" and not outcome.retried_as
    if outcome.cancelled_by or not (is_kept_for_graph or has_failed):
        return record
    if has_failed and outcome.undo in ("possible", "failed"):
        record = record.with_outcome(undo="owed", not_undone=()).with_run(crashes=0)
    if has_failed and outcome.cleanup in ("possible", "failed"):
        record = record.with_outcome(cleanup="owed", cleanup_error=None).with_run(crashes=0)
    return _note(record.with_outcome(cancelled_by=by), now, "given up")


def undo_again(record: Record, now: float) -> Record:
    """Try again the undo or the clean-up of a cancelled job, whichever has failed."""
    if record.outcome.undo == "failed":
        record = _note(record.with_outcome(undo="owed", not_undone=()), now, "undoing again")
    if record.outcome.cleanup == "failed":
        record = record.with_outcome(cleanup="owed", cleanup_error=None)
        record = _note(record, now, "cleaning up again")
    return record.with_run(crashes=0)


def valid_answer(record: Record, given: Any, question_id: str | None, by: str) -> Any:
    """The answer as it will be stored. `by` is "operator", "person" or "model"."""
    question = record.question
    if not question:
        raise JobRefused(f"{record.id} is {record.state}, not waiting for a person's answer.")
    if question_id not in (None, question.id):
        raise JobRefused(
            f"{record.id} asks question {question.id} now, not {str(question_id)[:40]!r}."
        )
    if question.operator_only and by != "operator":
        raise JobRefused(f"Only an operator can answer {record.id}.")
    if record.options.for_person and by == "model":
        raise JobRefused(f"{record.id} is a person's task, which you cannot answer for them.")
    if not question.choices:
        return given
    for choice in question.choices:
        if choice.casefold() == str(given).strip().casefold():
            return choice
    raise InvalidAnswer(f"The answer must be one of: {', '.join(question.choices)}.")


def answer(record: Record, value: Any, by: str, now: float) -> Record:
    """Close the oldest question. The answer itself goes in that question's entry."""
    if record.options.for_person:
        result, truncated = bounded(task_result(value, by))
        return _end(record, "done", now, result=result, truncated=truncated)
    answered, *left = record.questions
    record = _note(record.but(changed_state_at=now), now, f"answered by the {by}")
    record = _keep_questions(record, left, now)
    if record.claimed:  # A running body looks for its answer at each signal.
        tag = branch_tag(record.round, answered.branch) if answered.branch else ""
        return signal(record, None, now, tag)
    return _wake(record, now) if record.is_parked else record


def task_result(value: Any, by: str) -> dict[str, Any]:
    return {"answer": value, "answered_by": "default" if by == "default" else "person"}


def nudge(record: Record, message: str, now: float) -> Record:
    nudges = record.received.nudges
    if record.final:
        return record
    if len(nudges) >= MAX_NUDGES:
        raise JobRefused(f"{record.id} has had {MAX_NUDGES} nudges, which is the limit.")
    return _note(record.but(received=record.received.but(nudges=(*nudges, message))), now, "nudged")


def signal(record: Record, delivery_id: str | None, now: float, tag: str = "") -> Record:
    """Count a signal, and wake the job if it is listening.

    A late signal, or a repeated `delivery_id`, changes nothing. A `tag` names a branch.
    """
    received = record.received
    ids = () if delivery_id is None else (digest([tag, delivery_id] if tag else delivery_id),)
    if record.final or (ids and ids[0] in received.signal_ids):
        return record
    if len(received.signalled) >= _KEPT_SIGNAL_IDS:
        tag = ""
    number = received.signals + 1
    received = received.but(
        signals=number,
        signal_ids=(*received.signal_ids, *ids)[-_KEPT_SIGNAL_IDS:],
        signalled=(received.signalled if tag else {}) | {tag: number},
    )
    record = record.but(received=received)
    listens = record.wait and record.wait.kind in ("poll", "receive")
    return _wake(record, now) if listens and record.is_parked else record


def forget_private(record: Record) -> Record:
    return record.with_inputs(has_private=False)


def forget_files(record: Record) -> Record:
    files = {name: file.but(is_stored=False) for name, file in record.outcome.files.items()}
    return record.with_outcome(files=files)


def forget_values(record: Record) -> Record:
    return record.with_outcome(values_dropped=True)


def set_check_in(record: Record, at: float) -> Record:
    return record.with_delivery(next_check_in_at=at)


def set_delivered(record: Record, delivered: bool) -> Record:
    if record.delivery.delivered == delivered:
        return record
    if delivered and not record.graph.node:  # A node's graph may have ended without its findings.
        record = record.with_delivery(findings=())
    return record.with_delivery(delivered=delivered)


def read_findings(record: Record, up_to: int) -> Record:
    findings = record.delivery.findings
    unread = tuple(each for each in findings if each.number > up_to)
    return record if unread == findings else record.with_delivery(findings=unread)


def join_graph(record: Record, new: Record) -> Record:
    """Another run of its graph takes the job over, in place of starting `new`."""
    record = join(record, new.calls)
    return record.with_graph(node=new.graph.node, graph_goes_on=new.graph.graph_goes_on)


def raise_in_node(record: Record) -> Record:
    """Note that its node has raised its failure."""
    node = record.graph.node
    record = record.with_graph(node=node and node.but(has_raised=True))
    return record if record.graph.graph_goes_on else record.with_delivery(delivered=True)


def fail_graph(record: Record) -> Record:
    """An error has ended its graph's run. A later run may still reuse it."""
    if record.graph.node and record.graph.node.has_raised:
        record = record.with_delivery(delivered=True)
    return record.with_graph(graph_goes_on=False)


def leave_graph(record: Record) -> Record:
    """Note that its graph has ended, so that no later run reuses its result."""
    if record.final:
        record = record.with_inputs(private_digest=None)
        if record.graph.node:
            record = record.with_delivery(delivered=True)
    return record.with_graph(in_graph=False, graph_goes_on=False)


def abandon(record: Record, now: float) -> Record:
    """Cancel and hide a job whose session is gone. Nobody asked, so it has no `cancelled_by`."""
    record = record if record.final else _stop(record, "cancelled", now)
    return record.with_delivery(abandoned=True, delivered=True)


def supersede(record: Record, new_id: str, now: float) -> Record:
    """Note on a failed job that the job `new_id` is its retry."""
    outcome = record.outcome
    if record.state != "failed":
        raise JobRefused(f"{record.id} is {record.state}. Only a failed job can be retried.")
    if record.damaged:
        raise JobRefused(f"The record of {record.id} is damaged, so it cannot be retried.")
    if outcome.cancelled_by:
        raise JobRefused(f"{record.id} has been cancelled, so it cannot be retried.")
    if outcome.retried_as:
        raise JobRefused(f"{record.id} has been retried already, as {outcome.retried_as}.")
    if record.options.for_person:
        raise JobRefused(f"{record.id} is a person's task. Have the agent ask again.")
    if record.is_background:
        raise JobRefused(f"{record.id} was a call of a background tool. Have the agent call again.")
    if record.delivery.abandoned:
        raise JobRefused(f"The conversation of {record.id} is gone.")
    if record.claimed or outcome.undo == "owed":
        raise JobRefused(f"{record.id} is still being stopped or undone. Try again afterwards.")
    record = record.with_outcome(retried_as=new_id, cleanup=None)  # The retry cleans up for it.
    return _note(record, now, f"retried as {new_id}")


def successor(failed: Record, new_id: str, seal: str, now: float, kept: list[Entry]) -> Record:
    """A new job for the same calls, with the same options. It starts with the `kept` entries."""
    node = failed.graph.node
    record = Record(
        id=new_id,
        scope=failed.scope,
        tenant=failed.tenant,
        name=failed.name,
        function=failed.function,
        calls=failed.calls,
        retry_of=failed.id,
        trace=failed.trace,
        created_at=now,
        round=failed.round,
        caller=failed.caller,
        code=failed.code,
        inputs=failed.inputs.but(private_digest=new_id),  # No later call joins it.
        options=failed.options,
        run=Run(worker=failed.run.worker),
        activity=Activity(has_steps=bool(kept), next_firing=failed.activity.next_firing),
        received=failed.received.but(nudges=()),
        outcome=JobOutcome(
            files=failed.outcome.files if kept else {},
            state_delta=failed.outcome.state_delta,
            undo="possible" if any(step.undoable for step in steps_among(kept)) else None,
        ),
        delivery=Delivery(seal=seal),
        graph=failed.graph.but(node=node and node.but(has_raised=False)),
    )
    return create(record, now)
