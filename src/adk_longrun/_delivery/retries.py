"""Which failures are worth another try, and how long to wait before it."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from .._model import clock
from .._runtime.board import Board
from .desk import Desk

#: The longest that a provider can make one retry wait.
MAX_PAUSE_SECONDS = 120
_MODEL_PAUSES = (1, 2, 4, 8)
_SERVICE_PAUSES = (0.5, 2)
_MAX_OWED_PAUSE_SECONDS = 300
_MAX_REFUSALS = 3
TRANSIENT = ("408", "429", "500", "502", "503", "504", "529", "UNREACHABLE")
# By name, because each provider brings its own client: httpx and httpx2, aiohttp, and the SDKs
# of Anthropic and OpenAI.
_UNREACHABLE = {
    *("TransportError", "ClientConnectionError", "ClientPayloadError", "APIConnectionError"),
    *("ConnectionError", "TimeoutError"),
}

T = TypeVar("T")


class Backoff:
    """The pauses between the tries of one model turn."""

    def __init__(self) -> None:
        self._pauses = iter(_MODEL_PAUSES)

    def after(self, error: Exception | None) -> float | None:
        """How long to wait, or None if the tries are used up."""
        pause = next(self._pauses, None)
        return pause and min(max(pause, _asked_for(error)), MAX_PAUSE_SECONDS)


class OwedTurn:
    """When a harness next takes a turn that is owed.

    It outlasts any outage. A turn that the model keeps refusing waits for the next message.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._tries = self._refusals = 0
        self._last_at: float | None = None

    def note(self, *, outage: bool) -> None:
        self._tries, self._last_at = self._tries + 1, clock.now()
        self._refusals += not outage

    def seconds_left(self) -> float:
        if self._refusals >= _MAX_REFUSALS:
            return math.inf
        if self._last_at is None:  # The turn that failed was a message's or an injection's.
            self._last_at = clock.now()
        seconds = min(2.0 ** min(self._tries, 10), _MAX_OWED_PAUSE_SECONDS)
        return self._last_at + seconds - clock.now()


def transient_code(error: Exception) -> str | None:
    """A short name for a model's error, if it is one that may pass."""
    if any(kind.__name__ in _UNREACHABLE for kind in type(error).__mro__):
        return "UNREACHABLE"
    code = str(getattr(error, "status_code", None) or getattr(error, "code", None))
    return code if code in TRANSIENT else None


def _asked_for(error: object) -> float:
    """The seconds in a `Retry-After` header, or in the `retryDelay` of Google's APIs."""
    told = []
    with suppress(AttributeError, KeyError, TypeError):
        told.append(error.litellm_response_headers["retry-after"])  # type: ignore[attr-defined]
    with suppress(AttributeError, KeyError, TypeError):
        told.append(error.response.headers["retry-after"])  # type: ignore[attr-defined]
    with suppress(AttributeError, KeyError, TypeError):
        details = error.details["error"]["details"]  # type: ignore[attr-defined]
        told += [each["retryDelay"] for each in details if "retryDelay" in each]
    for each in told:
        with suppress(ValueError):
            return max(0, float(str(each).removesuffix("s")))
    return 0


async def pause(board: Board, seconds: float) -> bool:
    """Wait, unless a message is queued: its turn will do instead. Says whether it waited."""
    loop, desk = asyncio.get_running_loop(), Desk.of(board)
    until = loop.time() + seconds
    with board.bell() as bell:
        while not desk.queued and (left := until - loop.time()) > 1e-3:
            await bell.wait(left)
    return not desk.queued


async def insist(work: Callable[[], Awaitable[T]]) -> T:
    """Give a callback or a service of the app's three tries."""
    for seconds in _SERVICE_PAUSES:
        with suppress(Exception):
            return await work()
        await asyncio.sleep(seconds)
    return await work()
