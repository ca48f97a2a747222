"""A job's options. This is their one declaration: `long_running` takes these fields as keywords."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

from .identity import check_name
from .limits import Limits, require_count, require_positive
from .policy import CheckIns, DefaultCheckIns
from .record import StoredOptions

_DEFAULT_CHECK_INS = DefaultCheckIns()


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    #: How long it usually takes. No check-in comes before that.
    expected_seconds: float | None = None
    #: The percentages at which the model gets a turn.
    milestones: Sequence[float] = (50,)
    #: When the model gets a turn about a quiet job, or None for never. If neither this nor
    #: `expected_seconds` is given, the timing follows how long the function's recent jobs took.
    check_ins: CheckIns | None = _DEFAULT_CHECK_INS
    #: The job fails, and its body is stopped, this long after the call.
    deadline_seconds: float | None = None
    #: Whether it is safe to run the body again, from its top, after a crash.
    restartable: bool = False
    #: How many runs a restartable job gets, if each one ends in a crash.
    max_attempts: int = 3
    #: How many may run at once, across all processes. The rest queue.
    concurrency: int | None = None
    #: How many of one tenant's jobs may run at once. See `configure(tenant=)`.
    per_tenant: int | None = None
    #: Whether a job counts against those two limits until it ends, even while it waits.
    hold_slot: bool = False
    #: Advice in plain words, shown to the model with the first check-in.
    hint: str | None = None
    #: Its name in the store. A closure or a bound method needs one to be restartable, or to run
    #: on a worker.
    name: str | None = None
    #: A function of the `ToolContext`, run in the turn. Its value is `job.context`.
    prepare: Callable[[Any], Any] | None = None
    #: "process" runs the body in a child process, which a cancel kills. It needs Linux or macOS.
    isolation: Literal["process"] | None = None
    #: A job that ends this soon gives its result as the first response.
    inline_seconds: float = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "milestones", tuple(self.milestones))  # It may be a generator.
        if not all(isinstance(each, int | float) and 0 < each < 100 for each in self.milestones):
            raise ValueError(f"milestones must be above 0 and below 100, not {self.milestones!r}.")
        if self.expected_seconds is not None:
            require_positive("expected_seconds", self.expected_seconds)
        if self.deadline_seconds is not None:
            require_positive("deadline_seconds", self.deadline_seconds)
        if self.inline_seconds != 0:
            require_positive("inline_seconds", self.inline_seconds)
        require_count("max_attempts", self.max_attempts)
        if not isinstance(self.check_ins, CheckIns | None):
            raise TypeError(f"check_ins must be a CheckIns or None, not {self.check_ins!r}.")
        if self.isolation not in (None, "process"):
            raise ValueError(f'isolation must be "process" or None, not {self.isolation!r}.')
        if self.prepare is not None and not callable(self.prepare):
            raise TypeError(f"prepare must be a function of the ToolContext, not {self.prepare!r}.")
        if self.name is not None:
            check_name(self.name)
        self._check_limits()

    def _check_limits(self) -> None:
        if self.concurrency is not None:
            require_count("concurrency", self.concurrency)
        if self.per_tenant is not None:
            require_count("per_tenant", self.per_tenant)
        if self.concurrency and self.per_tenant and self.per_tenant > self.concurrency:
            raise ValueError(
                f"per_tenant={self.per_tenant} could never be reached under "
                f"concurrency={self.concurrency}."
            )
        if not isinstance(self.hold_slot, bool):
            raise TypeError(f"hold_slot must be True or False, not {self.hold_slot!r}.")
        if self.hold_slot and not (self.concurrency or self.per_tenant):
            raise ValueError("hold_slot needs a concurrency or a per_tenant, whose slot it holds.")

    @cached_property
    def limits(self) -> Limits:
        return Limits(
            concurrency=self.concurrency, per_tenant=self.per_tenant, hold_slot=self.hold_slot
        )

    def stored(self) -> StoredOptions:
        """The options that each job's record keeps, for the processes that lack its function."""
        return StoredOptions(
            restartable=self.restartable,
            max_attempts=self.max_attempts,
            expected_seconds=self.expected_seconds,
            deadline_seconds=self.deadline_seconds,
            check_ins=asdict(self.check_ins) if self.check_ins else None,
            uses_usual_time=isinstance(self.check_ins, DefaultCheckIns)
            and not self.expected_seconds,
            hint=self.hint,
            limits=self.limits,
        )
