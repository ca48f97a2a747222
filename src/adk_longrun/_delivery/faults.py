"""Classifies the error of a failed turn, and puts time limits on the app's own code."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from google.adk.agents.callback_context import CallbackContext
from google.adk.agents.invocation_context import LlmCallsLimitExceededError
from google.adk.sessions import Session

from .._core.retrying import fixed_pauses, retry
from .memo import transcript_of
from .plan import FailedTry
from .transcript import scope_of

#: How long one try of a callback, or of the artifact service, may take.
CALLBACK_SECONDS = 60
_SERVICE_PAUSES = (0.5, 2)
_TRANSIENT = ("408", "429", "500", "502", "503", "504", "529")
# Connection errors are matched by class name, because each provider brings its own client: httpx,
# httpx2, aiohttp, or the SDK of Anthropic or OpenAI.
_UNREACHABLE = {
    *("TransportError", "ClientConnectionError", "ClientPayloadError", "APIConnectionError"),
    *("ConnectionError", "TimeoutError"),
}
_RAISED_BY = "_longrun_raised_by"

T = TypeVar("T")

logger = logging.getLogger("adk_longrun")


class TakenOver(RuntimeError):
    """Ends a pipeline's step when its session has a newer run, which takes over its jobs."""


def note_model_error(context: CallbackContext, error: Exception) -> None:
    """Tag an error as the model's, with its session and agent, for `failure_of`."""
    vars(error)[_RAISED_BY] = (scope_of(context.session), context.agent_name)


def failure_of(error: Exception, session: Session, began_at: float = math.inf) -> FailedTry:
    """Classify the error that ended a turn which began at `began_at`.

    Only a turn about a job can be an outage, which is retried. Any other fails as on stock ADK.
    """
    transcript = transcript_of(session)
    is_ours = transcript.about_a_job()
    if isinstance(error, LlmCallsLimitExceededError) and is_ours:
        return FailedTry("spent", transcript.events[-1].author, error=error)
    scope, agent = vars(error).get(_RAISED_BY, (None, ""))
    if scope != scope_of(session):
        # The error is not the model's. If a tool has been called, a retry could repeat its work.
        acts = (
            e for e in transcript.model_calls if e.timestamp >= began_at and e.get_function_calls()
        )
        acted = next(acts, None)
        if acted:
            return FailedTry("refusal", acted.author, error=error)
        return FailedTry("fault", code=transient_code(error), error=error)
    if is_ours and (code := transient_code(error)):
        return FailedTry("outage", agent, code, error, asked_seconds=_retry_after(error))
    return FailedTry("refusal", agent, error=error)


def transient_code(error: Exception) -> str | None:
    """A short code for a service's error, or None if a retry is unlikely to help."""
    if any(kind.__name__ in _UNREACHABLE for kind in type(error).__mro__):
        return "UNREACHABLE"
    code = str(getattr(error, "status_code", None) or getattr(error, "code", None))
    return code if code in _TRANSIENT else None


def _retry_after(error: object) -> float:
    """The seconds in a `Retry-After` header, or in the `retryDelay` of Google's APIs."""
    delays = []
    with suppress(AttributeError, KeyError, TypeError):
        delays.append(error.litellm_response_headers["retry-after"])  # type: ignore[attr-defined]
    with suppress(AttributeError, KeyError, TypeError):
        delays.append(error.response.headers["retry-after"])  # type: ignore[attr-defined]
    with suppress(AttributeError, KeyError, TypeError):
        details = error.details["error"]["details"]  # type: ignore[attr-defined]
        delays += [each["retryDelay"] for each in details if "retryDelay" in each]
    for each in delays:
        with suppress(ValueError):
            return max(0, float(str(each).removesuffix("s")))
    return 0


async def call_app_code(work: Callable[[], Awaitable[T]], what: str) -> T:
    """Give a callback or a service of the app's three tries, each with a time limit."""
    return await retry(
        lambda: within(CALLBACK_SECONDS, work(), what), fixed_pauses(_SERVICE_PAUSES)
    )


async def within(seconds: float, work: Awaitable[T], what: str) -> T:
    """Await the work, or log a warning and raise `TimeoutError` after `seconds`."""
    try:
        async with asyncio.timeout(seconds) as limit:
            return await work
    finally:
        if limit.expired():
            logger.warning("%s did not return within %g seconds, and was stopped.", what, seconds)
