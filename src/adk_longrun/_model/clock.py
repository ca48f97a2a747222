"""The library's one source of the time. The test kit replaces it; waits use the event loop's."""

import time
from collections.abc import Callable

source: Callable[[], float] = time.time


def now() -> float:
    return source()
