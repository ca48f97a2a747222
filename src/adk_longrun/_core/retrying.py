"""The one retry loop, and the pauses between tries. Its waits follow virtual time."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

#: Takes an error and the number of tries that have failed, counting this one. It returns the
#: seconds to wait before the next try, or None to give up.
Policy = Callable[[Exception, int], float | None]


async def retry(work: Callable[[], Awaitable[T]], policy: Policy) -> T:
    """Await `work()` until it succeeds. When the policy gives up, raise the last error."""
    failures = 0
    while True:
        try:
            return await work()
        except Exception as error:
            failures += 1
            seconds = policy(error, failures)
            if seconds is None:
                raise
        await asyncio.sleep(seconds)


def fixed_pauses(
    pauses: Sequence[float], should_retry: Callable[[Exception], bool] = lambda error: True
) -> Policy:
    """A policy that tries once more after each of these pauses."""

    def policy(error: Exception, failures: int) -> float | None:
        if failures <= len(pauses) and should_retry(error):
            return pauses[failures - 1]
        return None

    return policy


def backoff(failures: int, *, first: float = 1, longest: float) -> float:
    """A pause of `first` seconds after one failure, which doubles with each further one."""
    return min(first * 2.0 ** min(failures - 1, 32), longest)
