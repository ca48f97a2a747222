"""The library's one source of the time. The test kit replaces it; waits use the event loop's."""

import random
import time
from collections.abc import Callable

source: Callable[[], float] = time.time


def now() -> float:
    return source()


def with_jitter(seconds: float) -> float:
    """Up to a fifth more or less. Virtual time has none, so that a test always runs the same."""
    return seconds * random.uniform(0.8, 1.2) if source is time.time else seconds
