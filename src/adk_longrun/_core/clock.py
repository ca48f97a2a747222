"""The library's one source of the time. The test kit replaces it; waits use the event loop's."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass

source: Callable[[], float] = time.time


def now() -> float:
    return source()


def with_jitter(seconds: float) -> float:
    """Up to a fifth more or less. Virtual time has none, so that a test always runs the same."""
    return seconds * random.uniform(0.8, 1.2) if source is time.time else seconds


# How long it takes to notice that another process has stopped working.
#
# Every process on a store must agree on these, so they are no setting. Tests shorten them.


@dataclass(slots=True)
class Timing:
    #: How often a process that runs jobs shows that it is alive.
    heartbeat_seconds: float = 2
    #: A process that has been silent for this long loses the jobs that can move.
    frozen_seconds: float = 30
    #: How long a session's lease lasts unless it is renewed.
    lease_seconds: float = 10
    #: How often its holder renews it.
    lease_renewal_seconds: float = 2.5


timing = Timing()
