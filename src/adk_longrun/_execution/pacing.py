"""When a step or a check may begin: its turn under a `RateLimit`, and its pause after a failure."""

import asyncio
from contextlib import suppress
from email.utils import parsedate_to_datetime

from .._core import clock
from .._core.errors import JobError
from .._core.ids import digest
from .._core.limits import RateLimit, RateRequest
from .._core.retrying import backoff
from .replay import Replay

_LONGEST_RETRY_AFTER_SECONDS = 3600
#: A turn must be used within this share of its window. It also absorbs the network's delays.
_SLACK = 0.05
_LEAST_SLACK_SECONDS = 0.005
_MOST_CAUSES = 10


def check_limit(limit: object) -> None:
    if not isinstance(limit, RateLimit | None):
        raise JobError(
            f'limit must be such as RateLimit("vendor", 5, seconds=1), not {limit!r:.80}.'
        )


def retry_pause(failed_tries: int) -> float:
    """The pause before a step's next try. It has jitter, so that jobs do not retry together."""
    return clock.with_jitter(backoff(failed_tries, longest=60))


def retry_after(error: BaseException) -> float:
    """The seconds that an HTTP error, or one of its causes, asks its client to wait, or else 0."""
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        # httpx, requests and the SDKs on them keep a response. aiohttp and urllib keep headers.
        for holder in (getattr(cause, "response", None), cause):
            with suppress(AttributeError, TypeError, ValueError):
                headers = getattr(holder, "headers")  # noqa: B009
                [text, *_] = (v for name, v in headers.items() if name.lower() == "retry-after")
                return min(max(0.0, _seconds(str(text))), _LONGEST_RETRY_AFTER_SECONDS)
        cause = cause and cause.__cause__
    return 0


def _seconds(header: str) -> float:
    try:
        return float(header)
    except ValueError:
        return parsedate_to_datetime(header).timestamp() - clock.now()


class Pacer:
    """Gets the turns of one step or poll. With no limit, or for a bare `Job`, none is needed."""

    def __init__(self, replay: Replay, limit: RateLimit | None, name: str) -> None:
        self._channel = replay.journal.channel
        self._request = None
        if limit:
            operation = digest([limit.name, replay.journal.round, replay.run_state.branch, name])
            slack = max(limit.seconds * _SLACK, _LEAST_SLACK_SECONDS)
            self._request = RateRequest(limit=limit, operation=operation, slack=slack)
            self._slack = slack
        self._granted_at = 0.0

    @property
    def reason(self) -> str | None:
        if not self._request:
            return None
        limit = self._request.limit
        return f"Waiting for the rate limit {limit.name!r}: {limit.count} in {limit.seconds:g} s."

    async def ask(self) -> float | None:
        """None if it has its turn now, and otherwise when to ask again."""
        if not (self._request and self._channel):
            return None
        turn = await self._channel.ask_rate(self._request.but(slack=self._slack))
        if turn.is_granted:
            self._granted_at = turn.at
            return None
        return turn.at

    async def confirm(self) -> None:
        """Ask for a new turn if the granted one has lapsed. Call it just before the work begins."""
        if not (self._request and self._channel):
            return
        while clock.now() > self._granted_at + self._slack:
            self._slack = 2 * max(self._slack, clock.now() - self._granted_at)
            while at := await self.ask():
                await asyncio.sleep(at - clock.now())
        self._slack = self._request.slack

    async def note_failure(self, error: Exception) -> float:
        """Pause the limit for as long as the error's `Retry-After` asks. Returns those seconds."""
        seconds = retry_after(error)
        if seconds and self._request and self._channel:
            await self._channel.ask_rate(self._request.but(pause=seconds))
        return seconds
