"""What a body reports, logs, emits, attaches and sets, kept until its attempt takes a snapshot."""

import asyncio
import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .._core import clock
from .._core.errors import JobError
from .._core.ids import digest
from .._core.journal import Snapshot, label_of
from .._core.record import Activity, File, Progress
from .._core.redaction import Redactor, scrub
from .._core.text import printable
from .._core.values import as_json
from .channel import StopReason
from .findings import Findings

# The tail of a job's log.
#
# A line's position is the number of steps and waits before it, and of lines since the last of
# those. A replay passes the same positions again, and those lines are left out.

MAX_LINES = 200
MAX_CHARS = 8000
_MAX_LINE_CHARS = 1000


class Log:
    def __init__(self, stored_position: tuple[int, int], secrets: Redactor) -> None:
        self._position = (0, 0)
        self._logged_to = stored_position
        self._secrets = secrets
        self._new: deque[str] = deque(maxlen=MAX_LINES)
        self._count = 0

    def add(self, text: str, *, is_placed: bool = True) -> bool:
        """Add lines.

        Returns whether they are the first since `onto`. A branch's lines have no position.
        """
        had_none = not self._count
        if len(text) > _MAX_LINE_CHARS or "\n" in text:  # It may be cut before `onto` masks it.
            text = scrub(self._secrets.hide(text))
        for line in text.splitlines() or [""]:
            if is_placed:
                self._position = (self._position[0], self._position[1] + 1)
            if self._position > self._logged_to or not is_placed:
                self._new.append(line[:_MAX_LINE_CHARS])
                self._logged_to = max(self._position, self._logged_to)
                self._count += 1
        return had_none and bool(self._count)

    def next_operation(self) -> None:
        self._position = (self._position[0] + 1, 0)

    def catch_up(self) -> None:
        self._position = max(self._position, self._logged_to)

    def onto(self, activity: Activity) -> Activity:
        """The activity with the new lines added, masked and cut to the limits."""
        if not self._count:
            return activity
        masked = printable(scrub(self._secrets.hide("\n".join(self._new)))).split("\n")
        lines = deque([*activity.log, *(line[:_MAX_LINE_CHARS] for line in masked)], MAX_LINES)
        chars = sum(len(line) + 1 for line in lines)
        while chars > MAX_CHARS:
            chars -= len(lines.popleft()) + 1
        cut = activity.log_lines_cut + len(activity.log) + self._count - len(lines)
        self._new.clear()
        self._count = 0
        return activity.but(
            log=tuple(lines),
            log_position=self._logged_to,
            log_lines_cut=cut,
            reported_at=clock.now(),
        )


MAX_STATE_BYTES = 64 << 10
#: As the `limit`, this sends the next `Job.report` to `RunState.report`, which calls `on_news`.
_NEXT_REPORT = -math.inf

_inside: ContextVar[tuple["RunState | None", str]] = ContextVar("inside", default=(None, ""))
#: The state of the branch that the calling code is part of.
in_branch: ContextVar["BranchState | None"] = ContextVar("in_branch", default=None)


class RunState:
    """The progress, log, files and state of one run, on top of the stored ones.

    Safe from any thread.
    """

    branch: str | None = None

    def __init__(
        self,
        milestones: Sequence[float],
        on_news: Callable[[bool], None],
        secrets: Redactor,
        stored: Snapshot | None = None,
        *,
        interrupted: bool = False,
        findings: Findings | None = None,
    ) -> None:
        stored = stored or Snapshot(activity=Activity(), files={}, state={})
        done, total, message, self._milestone = stored.activity.progress
        #: `Job.report` only sets `latest` while `done` is under `limit` and `total` is the same.
        self.latest: tuple[float, float | None, str | None] = (done, total, message)
        self.limit: float = _NEXT_REPORT
        self.total: float | None = None
        self.stop_reason: StopReason | None = None
        #: Whether the body will run again, so that this run must not clean up.
        self.runs_again = False
        #: While it is set, the body is repeating what is stored already.
        self.replaying = False
        #: Whether the job has ended, and this run is to find its undos or to reach its clean-up.
        self.only_replays = False
        #: The clean-up that is under way, by the names of its steps.
        self.cleanup_steps: set[str] = set()
        #: Whether the body has learnt of a stop, so that what it returns may be partial.
        self.knows_of_stop = False
        #: The names of the steps that have learnt of a stop.
        self.saw_the_stop: set[str | None] = set()
        #: How many steps and waits have ended in this run.
        self.position = 0
        #: Whether a file has been attached since a step last began.
        self.has_attached = False
        self.nudges: Sequence[str] = ()
        self.findings = findings or Findings(secrets)
        #: How many findings each step and check, and each stretch of the body, has had in this run.
        self._emitted = Counter[str | int]()
        self._repeats = Counter[str]()
        self.has_emitted = False
        self.on_news = on_news
        self._secrets = secrets
        self._lock = threading.Lock()
        self._ahead = sorted(each for each in milestones if each > self._milestone)
        # A step that was cut off runs again. Progress stays at this floor until the step catches
        # up.
        self._floor = (done, total) if interrupted and stored.activity.has_steps else None
        self._activity = self._taken = stored.activity
        self.files = dict(stored.files)
        self._state = dict(stored.state)
        self._stored_state = stored.state
        self._log = Log(stored.activity.log_position, secrets)

    @property
    def activity(self) -> Activity:
        return self._activity

    @property
    def inside(self) -> str | None:
        """The name of the step, the poll or the branch that the calling code is part of."""
        branch = self._branch
        if branch:
            return branch.label
        owner, name = _inside.get()
        return name if owner is self else None

    @property
    def _branch(self) -> "BranchState | None":
        """The branch that is calling, if it uses this `Job`, its parent's, through a closure."""
        branch = in_branch.get()
        return branch if branch and branch.parent is self else None

    @contextmanager
    def entering(self, name: str) -> Iterator[None]:
        token = _inside.set((self, name))
        del self._emitted[name]
        try:
            yield
        finally:
            _inside.reset(token)

    def notice_stop(self) -> None:
        self.knows_of_stop = True
        self.saw_the_stop.add(self.inside)

    def report(self, done: float, total: float | None, message: str | None) -> None:
        try:
            valid = 0 <= done < math.inf and (total is None or 0 <= total < math.inf)
        except TypeError:
            valid = False
        if not valid:
            raise ValueError(
                f"report() needs two numbers of 0 or more, not {done!r}, {total!r}. "
                "Leave the total out if it is unknown."
            )
        with self._lock:
            self._raise_if_stopped()
            if self.replaying:
                return
            awaited = self.limit == _NEXT_REPORT
            before = self._milestone
            if self._floor and _share(done, total) < _share(*self._floor):
                awaited = message != self.latest[2]
                self.latest = (*self._floor, message)
            else:
                self.latest = (done, total, message)
                self._floor = None
                self._pass_milestones(done, total)
        if awaited or self._milestone > before:
            self.on_news(self._milestone > before)

    def _raise_if_stopped(self) -> None:
        if self.stop_reason and not self.only_replays and not self._is_in_cleanup_step():
            self.notice_stop()
            branch = self._branch
            if branch:
                branch.notice_stop()
            raise asyncio.CancelledError

    def _is_in_cleanup_step(self) -> bool:
        run_state = self._branch or self
        return run_state.inside in run_state.cleanup_steps

    def _pass_milestones(self, done: float, total: float | None) -> None:
        self.total = total
        self.limit = float(total) if total else math.inf
        if total and float(done) < total:
            while self._ahead and float(done) * 100 >= float(total) * self._ahead[0]:
                self._milestone = self._ahead.pop(0)
            if self._ahead:
                self.limit *= self._ahead[0] / 100 - 1e-9
            if type(done) is int:  # Python compares two ints much faster than an int and a float.
                self.limit = math.floor(self.limit)
        elif total:
            self.limit = 0

    def log(self, text: str) -> None:
        branch = self._branch
        if branch:
            branch.log(text)
        else:
            self.add_to_log(text, is_placed=True)

    def add_to_log(self, text: str, *, is_placed: bool) -> None:
        with self._lock:
            is_news = not self._would_log_again() and self._log.add(text, is_placed=is_placed)
        if is_news:
            self.on_news(False)

    def _would_log_again(self) -> bool:
        """Whether a later run will log this line too, as a `finally` would at each park."""
        is_to_replay = self.runs_again and self.stop_reason in ("cancelled", "deadline")
        return self.stop_reason == "parked" or (is_to_replay and self.inside is None)

    def emit(self, data: Any) -> None:
        branch = self._branch
        if branch:
            branch.emit(data)
            return
        shown = self.findings.shown(data)
        inside = self.inside
        with self._lock:
            self._raise_if_stopped()
            where = inside or self.position
            self._emitted[where] += 1
            same = digest([inside, shown])
            self._repeats[same] += 1
            # Each check of a poll is a new place, and so is each check of a retry.
            check = str(where).startswith("#") and [self.findings.job_id, self._activity.checks]
            place = [self.branch, where, check, self._emitted[where]]
            repeat = [self.branch, inside, self._repeats[same]]
        is_replaying = self.replaying and inside is None
        if self.findings.add(shown, place, repeat, is_replaying=is_replaying):
            self.has_emitted = True
            self.on_news(False)

    def note(self, **facts: Any) -> None:
        """Set fields of the activity."""
        with self._lock:
            self._activity = self._activity.but(**facts)

    def note_cleanup(self) -> None:
        """The body has cleaned up after an error, so a retry might find its resources gone."""
        self.note(cleaned_up=True)

    def attach(self, name: str, file: File) -> None:
        with self._lock:
            self.files[name] = file
            self.has_attached = True
        self.on_news(True)

    def set_state(self, key: str, value: Any) -> None:
        if not isinstance(key, str) or not key:
            raise JobError(f"A key of the state must be text, not {key!r}.")
        with self._lock:
            self._state = as_json({**self._state, key: value}, "state", MAX_STATE_BYTES)

    def unread_nudges(self) -> list[str]:
        with self._lock:
            unread = list(self.nudges[self._activity.nudges_read :])
            if self.replaying or not unread:
                return []
            self._activity = self._activity.but(nudges_read=len(self.nudges))
        return unread

    def resume_log(self) -> None:
        """What is logged from now on is new, and no repeat of an earlier run."""
        with self._lock:
            self._log.catch_up()

    def operation_began(self) -> None:
        """Note that a step or a wait has begun real work, so that the replay is over."""
        with self._lock:
            self.replaying = False
            is_first = not self._activity.has_steps
            self._activity = self._activity.but(has_steps=True)
        if is_first:
            self.on_news(False)

    def operation_ended(self, *, live: bool) -> None:
        with self._lock:
            self._log.next_operation()
            self.position += 1
            if live:
                self._floor = None
            elif self.replaying:  # What was stored is newer than what the replay has set again.
                self._state = self._state | self._stored_state

    def checked(self, problem: str | None, signals_seen: int) -> None:
        """A poll has asked its service, which answered unless there is a `problem`."""
        if problem and not self._activity.poll_error:
            self.log(f"A check failed. {problem}")
        with self._lock:
            before = self._activity
            now = clock.now()
            self._activity = before.but(
                poll_error=problem,
                signals_checked=signals_seen,
                checks=before.checks + 1,
                answered_at=before.answered_at if problem else now,
                failing_since=(before.failing_since or now) if problem else None,
                failed_checks=before.failed_checks + 1 if problem else 0,
            )

    def stop(self, reason: StopReason, *, runs_again: bool = False) -> None:
        with self._lock:
            self.runs_again |= runs_again
            self.stop_reason = self.stop_reason or reason
            self.limit = _NEXT_REPORT

    def snapshot(self) -> Snapshot:
        """All that there is to store. The next report or line then calls `on_news` again."""
        with self._lock:
            self.limit = _NEXT_REPORT
            activity = self._log.onto(self._with_progress(self._activity))
            if activity != self._taken:
                activity = activity.but(serial=activity.serial + 1)
            self._activity = self._taken = activity
            files = dict(self.files)
            findings = self.findings.unstored()
            return Snapshot(activity=activity, files=files, state=self._state, findings=findings)

    def _with_progress(self, activity: Activity) -> Activity:
        done, total, message = self.latest
        text = None if message is None else self._secrets.scrub(str(message), wide=False)[:2000]
        done = min(done, total) if total else done
        progress = Progress(float(done), float(total or 0), text, self._milestone)
        if progress == activity.progress:
            return activity
        if progress.done > activity.progress.done and not activity.paced_from:
            activity = activity.but(paced_from=(clock.now(), progress.done))
        return activity.but(
            progress=progress, reports=activity.reports + 1, reported_at=clock.now()
        )


class BranchState(RunState):
    """The state of one run of a branch. It passes on to its parent whatever is not a repeat."""

    def __init__(self, parent: RunState, branch: str, secrets: Redactor, stored: Activity) -> None:
        snapshot = Snapshot(activity=stored, files={}, state={})
        super().__init__((), parent.on_news, secrets, snapshot, findings=parent.findings)
        self.parent = parent
        self.branch = branch
        self.label = label_of(branch)

    def report(self, done: float, total: float | None, message: str | None) -> None:
        """Only check for a stop, since the map reports the job's progress."""
        self._raise_if_stopped()

    def log(self, text: str) -> None:
        if not (self.replaying or self._would_log_again()):
            self.parent.add_to_log(f"{self.label}: {text}", is_placed=False)

    def note_cleanup(self) -> None:
        self.parent.note_cleanup()

    def resume_log(self) -> None:
        self.replaying = False

    def set_state(self, key: str, value: Any) -> None:
        if not self.replaying:
            self.parent.set_state(key, value)

    def unread_nudges(self) -> list[str]:
        """Every branch gets every nudge."""
        self.nudges = self.parent.nudges
        unread = super().unread_nudges()
        if unread:
            self.parent.note(nudges_read=len(self.nudges))
        return unread

    def operation_began(self) -> None:
        self.replaying = False

    def checked(self, problem: str | None, signals_seen: int) -> None:
        super().checked(problem, signals_seen)
        answered_at = self._activity.answered_at or self.parent.activity.answered_at
        self.parent.note(poll_error=problem, answered_at=answered_at)


def _share(done: float, total: float | None) -> float:
    return float(done) / float(total) if total else float(done)
