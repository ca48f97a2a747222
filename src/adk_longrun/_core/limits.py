"""The limits on how many jobs run at once, and on how often steps begin."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from .stored import Stored

LimitName = Literal["concurrency", "per_tenant"]

_MAX_NAME_CHARS = 200
_MAX_COUNT = 2**31 - 1


def require_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a finite number above zero, not {value!r}.")


def require_count(name: str, value: Any) -> None:
    require_positive(name, value)
    if not isinstance(value, int) or value > _MAX_COUNT:
        raise ValueError(f"{name} must be a whole number up to {_MAX_COUNT:,}, not {value!r}.")


class Limits(Stored):
    """How many of a function's jobs may have a slot at once."""

    concurrency: int | None = None
    per_tenant: int | None = None
    hold_slot: bool = False

    @property
    def names(self) -> list[LimitName]:
        """The names of the limits that are set."""
        both: list[LimitName] = ["concurrency", "per_tenant"]
        return [name for name in both if getattr(self, name)]

    def reached(self, taken: int, taken_by_tenant: int) -> LimitName | None:
        """The limit that keeps one more of a tenant's jobs from starting."""
        if self.per_tenant and taken_by_tenant >= self.per_tenant:
            return "per_tenant"
        if self.concurrency and taken >= self.concurrency:
            return "concurrency"
        return None


@dataclass(frozen=True)
class RateLimit:
    """At most `count` steps and checks begin in any `seconds`, across all processes.

    Pass it as `limit=` to `job.step` or `job.poll`. All that use one `name` share the count.
    """

    name: str
    count: int
    seconds: float = 1

    def __post_init__(self) -> None:
        name = self.name
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _MAX_NAME_CHARS):
            raise ValueError(
                f"A RateLimit's name must be 1 to {_MAX_NAME_CHARS} printable characters, not "
                f'{name!r:.80}. Write RateLimit("vendor", 5, seconds=1).'
            )
        require_count("A RateLimit's count", self.count)
        require_positive("A RateLimit's seconds", self.seconds)


class RateRequest(Stored):
    """What a step or a check tells the store about a `RateLimit`."""

    limit: RateLimit
    #: Names the step or the poll within its job, so that a replay finds its booking.
    operation: str
    #: How long after its turn it may begin.
    slack: float = 0
    #: If set, the service has asked for a pause of this many seconds, and no turn is wanted.
    pause: float | None = None


class RateTurn(Stored):
    """The store's answer to a `RateRequest`. Its time is by this machine's clock."""

    is_granted: bool
    #: When it was granted, or else when to ask again.
    at: float
