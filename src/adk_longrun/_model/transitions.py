"""Every change to a record, by name.

A transition returns the new record, or the same object if there is nothing to do. It raises
`JobRefused` when the caller should hear why not.
"""

import math
from collections.abc import Sequence
from typing import Any

from .errors import InvalidAnswer, JobRefused
from .ids import digest
from .journal import Entry
from .record import Activity, File, Finding, Progress, Record, Scope, State, Wait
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
        record = record.but(has_asked=True)
    return record.but(history=(*record.history, (now, event))[-_KEPT_HISTORY:])


def _enter(record: Record, state: State, now: float, **changes: Any) -> Record:
    return _note(record.but(state=state, changed_state_at=now, **changes), now, state)


def _end(record: Record, state: State, now: float, **outcome: Any) -> Record:
    """A running attempt keeps its ticket, to store what it has finished before it lets go."""
    ticket = record.ticket if record.claimed else None
    compared = record.private_digest if record.in_graph else None  # No other call can use it now.
    record = record.but(ticket=ticket, held=False, wait=None, asked=None, private_digest=compared)
    return _enter(record, state, now, ended_at=now, **outcome)


def _stop(record: Record, state: State, now: float, **outcome: Any) -> Record:
    """End a job against its body's will, so that its steps are undone and it cleans up."""
    record = _owe_cleanup(record).but(undo="owed" if record.undo else None, crashes=0)
    return _end(record, state, now, **outcome)


def _owe_cleanup(record: Record) -> Record:
    return record.but(cleanup="owed") if record.can_replay else record


def _wake(record: Record, now: float) -> Record:
    """Only the end of a question enters the history, since a poll may wake a million times."""
    woken = record.but(state="queued", queued_at=now)
    is_over = record.state == "pending" and not record.asked
    return _enter(woken, "queued", now) if is_over else woken


# Starting


def create(record: Record, now: float) -> Record:
    return _enter(record, "pending" if record.for_person else "queued", now, queued_at=now)


def join(record: Record, calls: list[str]) -> Record:
    return record.but(calls=list(dict.fromkeys(record.calls + calls)))


def leave_to_workers(record: Record) -> Record:
    return record.but(for_workers=True)


def dispatch(record: Record, ticket: str, worker: str | None, now: float) -> Record:
    """`worker` is the one process that may take the ticket, or None for any worker."""
    record = record.but(
        ticket=ticket, claimed=False, worker=worker, lacks_name=False, for_workers=False
    )
    return _enter(record, "queued", now, queued_at=now) if record.state == "orphaned" else record


def claim(record: Record, ticket: str, worker: str, now: float) -> Record:
    if record.ticket != ticket or record.claimed:
        return record
    record = record.but(claimed=True, worker=worker)
    if record.final:  # The ticket is for its undo or its clean-up.
        return record
    if record.wait and (record.wait.kind == "poll" or record.asked) and not record.interrupted:
        return record.but(state="running")  # One more check is no news.
    attempts = record.attempts + (record.interrupted or not record.attempts)
    started_at = record.started_at or now
    return _enter(record, "running", now, attempts=attempts, started_at=started_at, wait=None)


def hand_back(record: Record, ticket: str) -> Record:
    """The process that was given the ticket will not run it, so any other may."""
    if record.ticket != ticket or record.claimed:
        return record
    return release(record).but(worker=record.worker if record.tied else None)


def hold(record: Record, held: bool) -> Record:
    return record if record.held == held else record.but(held=held)


def reassign(record: Record, function: str, now: float) -> Record:
    """A running attempt goes on. A ticket that nobody has claimed is in the old name's queue."""
    record = record if record.claimed else release(record)
    record = record.but(
        function=function, instance=None, tied=False, lacks_name=False, for_workers=False
    )
    return _note(record, now, f"reassigned to {function}")


def move(record: Record, scope: Scope) -> Record:
    return record.but(scope=scope)


# What the attempt that holds the ticket does


def keep(record: Record, activity: Activity, state: dict[str, Any]) -> Record:
    """Take in what the body has reported and set so far."""
    newest = max(activity, record.activity, key=lambda each: each.serial)
    return record.but(activity=newest, state_delta=state)


def attach(record: Record, files: dict[str, File]) -> Record:
    record = record.but(files=record.files | files)
    return _revise(record) if record.final else record


def emit(record: Record, findings: Sequence[Finding]) -> Record:
    record = record.but(findings=(*record.findings, *findings), emitted=findings[-1].number)
    return _revise(record) if record.final else record


def _revise(record: Record) -> Record:
    """It has ended, and there is more to tell of it."""
    return record.but(revision=record.revision + 1, delivered=record.abandoned)


def begin_undoable_step(record: Record) -> Record:
    return record if record.final else record.but(undo="possible")


def count_llm_call(record: Record, limit: int, now: float) -> Record:
    """Calls are counted in batches, so that the record stays small whatever the limit is."""
    batches = [(at, count) for at, count in record.llm_calls if at > now - _DAY]
    if sum(count for _, count in batches) >= limit:
        raise JobRefused(
            f"The job's agents have made {limit:,} model calls in 24 hours, which is the caller's "
            "max_llm_calls. Ask them less often, or raise that limit in the RunConfig."
        )
    count = 1
    if batches and batches[-1][0] // _CALL_BATCH_SECONDS == now // _CALL_BATCH_SECONDS:
        count += batches.pop()[1]
    return record.but(llm_calls=(*batches, (now, count)))


def set_inner_sessions(record: Record, sessions: Sequence[str]) -> Record:
    return record.but(inner_sessions=tuple(sessions))


def end_wait(record: Record, entry: str, now: float) -> Record:
    is_that_wait = record.wait and record.wait.entry == entry
    return _enter(record, "running", now, wait=None) if is_that_wait else record


def ask_in_place(record: Record, wait: Wait, now: float) -> Record:
    """The attempt keeps its ticket, and waits for the answer."""
    is_running = record.claimed and record.state == "running"
    return _enter(record, "pending", now, wait=wait) if is_running else record


def ask_for_branch(record: Record, entry: Entry, now: float) -> Record:
    """Open the question that this entry `shows`, or close it if the entry no longer does."""
    asked = record.asked
    is_its = asked and (asked.branch, asked.entry) == (entry.branch, entry.name)
    is_over = entry.ended or entry.abandoned
    if (is_open := entry.shows and not is_over) and not (is_its or record.final):
        asked = Wait(kind="ask", entry=entry.name, branch=entry.branch, question=entry.shows)
        asked = asked.but(until=entry.until)
        return _note(record.but(asked=asked, changed_state_at=now), now, "pending")
    is_closed = (is_its and not is_open) or (asked and entry.kind == "map" and is_over)
    return record.but(asked=None) if is_closed else record


def start_over(record: Record, now: float) -> Record:
    """An endless loop's record must not grow, nor its crashes add up."""
    activity = record.activity.but(
        serial=record.activity.serial + 1,
        log_position=(0, 0),
        has_steps=False,
        checks=0,
        cleaned_up=False,
    )
    record = release(record).but(
        round=record.round + 1,
        activity=activity,
        files={name: file.but(position=-1) for name, file in record.files.items()},
        history=(*record.history[:1], *record.history[1:][-_KEPT_OF_EARLIER_ROUNDS:]),
        crashes=0,
        interrupted=False,
        **dict.fromkeys(("wait", "asked", "undo")),
    )
    return _note(record.but(state="queued", queued_at=now), now, "started over")


def park(record: Record, wait: Wait, signals_seen: int, now: float) -> Record:
    is_news = not record.wait or record.wait.entry != wait.entry or record.interrupted
    record = release(record).but(wait=wait, interrupted=False)
    state: State = "pending" if wait.question or record.asked else "parked"
    record = _enter(record, state, now) if is_news and not record.asked else record.but(state=state)
    missed_signal = wait.kind in ("poll", "receive") and record.signals > signals_seen
    return _wake(record, now) if missed_signal else record


def finish(record: Record, state: State, now: float, **outcome: Any) -> Record:
    # A failed job's steps may still be undone, if it is cancelled.
    undo = record.undo if state == "failed" else None
    return _end(release(record), state, now, undo=undo, **outcome)


def fail_to_store(record: Record, error: str, now: float) -> Record:
    """The attempt cannot write what the body has done. It keeps its ticket until the body stops."""
    if record.final:
        return _note(record, now, error)
    return _end(_owe_cleanup(record), "failed", now, error=error, interrupted=True)


def release(record: Record) -> Record:
    """Give up the ticket. That is all, if the job was cancelled or has passed its deadline."""
    return record.but(ticket=None, claimed=False, held=False)


def finish_undo(
    record: Record, undone: Sequence[str], problems: Sequence[str], now: float
) -> Record:
    record = _revise(release(record)).but(
        undo="failed" if problems else "done", undone=tuple(undone), not_undone=tuple(problems)
    )
    return _note(record, now, f"undo failed: {'; '.join(problems)}" if problems else "undone")


def leave_cleanup(record: Record) -> Record:
    """The run has ended without cleaning up. After a difference in its code, a retry may come."""
    return record.but(cleanup="possible") if record.code_differs else _owe_cleanup(record)


def finish_cleanup(record: Record, error: str | None, now: float) -> Record:
    if not error:
        return record.but(cleanup=None) if record.cleanup else record
    record = record.but(cleanup="failed" if record.can_replay else None, cleanup_error=error)
    return _note(_revise(record) if record.final else record, now, f"clean-up failed: {error}")


# What time and crashes do


def tick(record: Record, now: float) -> Record:
    """Apply a deadline or a wake-up time that has passed."""
    if record.due_at is None or now < record.due_at:
        return record
    if record.deadline_at is None or now < record.deadline_at:
        has_expired = record.asked and now >= (record.asked.until or math.inf)
        return _wake(record.but(asked=None) if has_expired else record, now)
    limit = f"{record.deadline_seconds:g} seconds"
    if not (record.for_person and record.question):
        return _stop(record, "failed", now, error=f"The job passed its deadline of {limit}.")
    if record.question.default is None:
        return _end(record, "failed", now, error=f"Nobody answered within {limit}.")
    return answer(record, record.question.default, "default", now)


def interrupt(record: Record, now: float, *, orderly: bool) -> Record:
    """Its process is gone. Fail the job, unless it is safe for another process to run it."""
    was_running, crashed = record.claimed, record.claimed and not orderly
    record = release(record).but(crashes=record.crashes + crashed)
    gave_up = record.crashes >= record.max_attempts
    if record.final:
        if record.undo == "owed" and (gave_up or record.tied):
            record = finish_undo(record, record.undone, ["its process stopped"], now)
        if record.cleanup == "owed" and (gave_up or record.tied):
            record = finish_cleanup(record, "Its process stopped.", now)
        return record.but(interrupted=record.interrupted or was_running)
    if was_running and not record.restartable:
        error = "The job was interrupted when its process stopped. It may have partly run."
    elif record.tied:
        error = f"Its process stopped. {NEEDS_NAME.format(function=record.function)}"
    elif gave_up:
        times = "once" if record.crashes == 1 else f"{record.crashes} times"
        error = f"The job was interrupted {times} and will not be run again."
        # It gets one try at cleaning up, since its replay may be what brings processes down.
        record = _owe_cleanup(record).but(interrupted=True, crashes=record.max_attempts - 1)
    else:
        if was_running:
            activity = record.activity.but(serial=record.activity.serial + 1, paced_from=None)
            record = record.but(interrupted=True, restarts=record.restarts + 1, activity=activity)
        if not (record.activity.has_steps or record.round):  # It begins again from nothing.
            activity = record.activity.but(
                serial=record.activity.serial + 1,
                progress=Progress(),
                reports=0,
                log_position=(0, 0),
                nudges_read=0,
            )
            record = record.but(activity=activity, started_at=None, files={}, state_delta={})
        return _enter(record, "orphaned", now, worker=None)
    return _end(record, "failed", now, error=error)


# What people, agents and services do


def cancel(record: Record, by: str, now: float) -> Record:
    """A failed job stays failed, but is given up: its steps are undone, and it has no retry."""
    if not record.final:
        return _stop(record, "cancelled", now, cancelled_by=by)
    if record.state == "done" and record.in_graph and by == "operator" and not record.cancelled_by:
        return _note(record.but(cancelled_by=by), now, "given up")  # No later run reuses it.
    if record.state != "failed" or record.cancelled_by or record.retried_as:
        return record
    if record.undo in ("possible", "failed"):
        record = record.but(undo="owed", not_undone=(), crashes=0)
    if record.cleanup in ("possible", "failed"):
        record = record.but(cleanup="owed", cleanup_error=None, crashes=0)
    return _note(record.but(cancelled_by=by), now, "given up")


def undo_again(record: Record, now: float) -> Record:
    """Try again whichever has failed of a cancelled job's undo and its clean-up."""
    if record.undo == "failed":
        record = _note(record.but(undo="owed", not_undone=()), now, "undoing again")
    if record.cleanup == "failed":
        record = _note(record.but(cleanup="owed", cleanup_error=None), now, "cleaning up again")
    return record.but(crashes=0)


def valid_answer(record: Record, given: Any, question_id: str | None, by: str) -> Any:
    """The answer as it will be stored. `by` is "operator", "person" or "model"."""
    if not (question := record.question):
        raise JobRefused(f"{record.id} is {record.state}, not waiting for a person's answer.")
    if question_id not in (None, question.id):
        raise JobRefused(
            f"{record.id} asks question {question.id} now, not {str(question_id)[:40]!r}."
        )
    if question.operator_only and by != "operator":
        raise JobRefused(f"Only an operator can answer {record.id}.")
    if record.for_person and by == "model":
        raise JobRefused(f"{record.id} is a person's task, which you cannot answer for them.")
    if not question.choices:
        return given
    for choice in question.choices:
        if choice.casefold() == str(given).strip().casefold():
            return choice
    raise InvalidAnswer(f"The answer must be one of: {', '.join(question.choices)}.")


def answer(record: Record, value: Any, by: str, now: float) -> Record:
    if not record.for_person:
        is_of_branch = record.asking is record.asked
        record = _note(record, now, f"answered by the {by}")
        if is_of_branch:  # If the job is running, its map looks for the answer at each signal.
            return signal(record.but(asked=None, changed_state_at=now), None, now, "answer")
        if record.claimed:  # Its body waits in place, and looks for the answer at each signal.
            return signal(_enter(record, "running", now, wait=None), None, now)
        return _wake(record, now)
    result, truncated = bounded(task_result(value, by))
    return _end(record, "done", now, result=result, truncated=truncated)


def task_result(value: Any, by: str) -> dict[str, Any]:
    return {"answer": value, "answered_by": "default" if by == "default" else "person"}


def nudge(record: Record, message: str, now: float) -> Record:
    if record.final:
        return record
    if len(record.nudges) >= MAX_NUDGES:
        raise JobRefused(f"{record.id} has had {MAX_NUDGES} nudges, which is the limit.")
    return _note(record.but(nudges=(*record.nudges, message)), now, "nudged")


def signal(record: Record, delivery_id: str | None, now: float, tag: str = "") -> Record:
    """A late signal, or a repeat of one delivery, changes nothing. A `tag` names a branch."""
    ids = () if delivery_id is None else (digest([tag, delivery_id] if tag else delivery_id),)
    if record.final or (ids and ids[0] in record.signal_ids):
        return record
    number, tag = record.signals + 1, tag if len(record.signalled) < _KEPT_SIGNAL_IDS else ""
    record = record.but(
        signals=number,
        signal_ids=(*record.signal_ids, *ids)[-_KEPT_SIGNAL_IDS:],
        signalled=(record.signalled if tag else {}) | {tag: number},
    )
    listens = record.wait and record.wait.kind in ("poll", "receive")
    return _wake(record, now) if listens and record.state in ("parked", "pending") else record


def forget_private(record: Record) -> Record:
    return record.but(has_private=False)


def forget_files(record: Record) -> Record:
    return record.but(files={name: f.but(is_stored=False) for name, f in record.files.items()})


def forget_values(record: Record) -> Record:
    return record.but(values_dropped=True)


def set_check_in(record: Record, at: float) -> Record:
    return record.but(next_check_in_at=at)


def set_delivered(record: Record, delivered: bool) -> Record:
    if record.delivered == delivered:
        return record
    is_read = delivered and not record.node  # A node's graph may have ended without them.
    return record.but(delivered=delivered, findings=() if is_read else record.findings)


def read_findings(record: Record, up_to: int) -> Record:
    unread = tuple(each for each in record.findings if each.number > up_to)
    return record if unread == record.findings else record.but(findings=unread)


def join_graph(record: Record, new: Record) -> Record:
    """Another run of its graph takes the job over, in place of starting `new`."""
    return join(record, new.calls).but(node=new.node, graph_goes_on=new.graph_goes_on)


def raise_in_node(record: Record) -> Record:
    """Its node has taken its failure."""
    node = record.node and record.node.but(has_raised=True)
    return record.but(node=node, delivered=record.delivered or not record.graph_goes_on)


def fail_graph(record: Record) -> Record:
    """An error has ended its graph's run. A later run may still reuse it."""
    has_raised = bool(record.node and record.node.has_raised)
    return record.but(graph_goes_on=False, delivered=record.delivered or has_raised)


def leave_graph(record: Record) -> Record:
    """Its graph has ended. Nothing else will read a node's result."""
    if record.final:
        record = record.but(private_digest=None, delivered=record.delivered or bool(record.node))
    return record.but(in_graph=False, graph_goes_on=False)


def abandon(record: Record, now: float) -> Record:
    record = record if record.final else cancel(record, "operator", now)
    return record.but(abandoned=True, delivered=True)


def supersede(record: Record, new_id: str, now: float) -> Record:
    """Note on a failed job that the job `new_id` is its retry."""
    if record.state != "failed":
        raise JobRefused(f"{record.id} is {record.state}. Only a failed job can be retried.")
    if record.damaged:
        raise JobRefused(f"The record of {record.id} is damaged, so it cannot be retried.")
    if record.cancelled_by:
        raise JobRefused(f"{record.id} has been cancelled, so it cannot be retried.")
    if record.retried_as:
        raise JobRefused(f"{record.id} has been retried already, as {record.retried_as}.")
    if record.for_person:
        raise JobRefused(f"{record.id} is a person's task. Have the agent ask again.")
    if record.is_background:
        raise JobRefused(f"{record.id} was a call of a background tool. Have the agent call again.")
    if record.abandoned:
        raise JobRefused(f"The conversation of {record.id} is gone.")
    if record.claimed or record.undo == "owed":
        raise JobRefused(f"{record.id} is still being stopped or undone. Try again afterwards.")
    record = release(record).but(retried_as=new_id, cleanup=None)  # The retry cleans up for it.
    return _note(record, now, f"retried as {new_id}")


def successor(failed: Record, new_id: str, seal: str, now: float, kept: list[Entry]) -> Record:
    """A new job for the same calls, with the same options. It starts with the `kept` entries."""
    same = (
        *("scope", "name", "calls", "function", "instance", "tied", "args_digest", "trace"),
        *("restartable", "max_attempts", "expected_seconds", "deadline_seconds", "check_ins"),
        *("hint", "state_delta", "has_private", "worker", "lacks_name", "caller"),
        *("retries_afresh", "signals", "signal_ids", "signalled", "in_graph", "round"),
        *("graph_goes_on", "has_asked"),
    )
    record = Record(
        **{field: getattr(failed, field) for field in same},
        id=new_id,
        created_at=now,
        seal=seal,
        private_digest=new_id,  # No later call joins it.
        retry_of=failed.id,
        node=failed.node and failed.node.but(has_raised=False),
        files=failed.files if kept else {},
        undo="possible" if any(entry.undoable for entry in kept) else None,
        activity=Activity(has_steps=bool(kept), next_firing=failed.activity.next_firing),
    )
    return create(record, now)
