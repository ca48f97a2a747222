"""How long a function's jobs usually take, from the lengths of its recent ones."""

import statistics
from collections.abc import Sequence

#: How many of the newest successful runs count.
RECENT_RUNS = 40
_FEWEST_RUNS = 3
_MARGIN = 1.2
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_STEPS = (1, 2, 3, 5, 7, 10, 15, 20, 30, 45)
_ROUND_TIMES = (
    *_STEPS,
    *(_MINUTE * each for each in (1, 1.5, *_STEPS[1:])),
    *(_HOUR * each for each in (1, 1.5, 2, 3, 5, 8, 12, 18)),
    *(_DAY * each for each in (1, 1.5, *_STEPS[1:], 90, 180, 365)),
)


def usual_seconds(lengths: Sequence[float]) -> int | None:
    """The 90th percentile with a margin, rounded up so that it shows no single job's length."""
    if len(lengths) < _FEWEST_RUNS:
        return None
    high = statistics.quantiles(lengths, n=10, method="inclusive")[-1] * _MARGIN
    return next((int(each) for each in _ROUND_TIMES if each >= high), None)
