"""Calls ADK's `header_provider` for a job, which may run later and in another process."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NoReturn

from google.adk.agents import InvocationContext
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.sessions import InMemorySessionService, Session

from .._core.errors import JobError
from .._execution import purposes
from .._execution.job import Job

HeaderProvider = Callable[[ReadonlyContext], Mapping[str, str] | Awaitable[Mapping[str, str]]]


class _NoState(dict[str, Any]):
    """Raises on any read. With an empty state, a request could go out as the wrong account."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise JobError(
            "header_provider reads the session's state, which a job does not have. Find the "
            "credential by context.user_id, or give the job what it needs with the option prepare."
        )

    get = __getitem__ = __contains__ = __iter__ = __len__ = keys = items = values = copy = _refuse


def context_of(job: Job) -> ReadonlyContext:
    """A context with the job's app, user and session id. Its state is `job.context`, if a dict."""
    session = Session(id=job.session_id, app_name=job.app_name, user_id=job.user_id)
    session.state = job.context if isinstance(job.context, dict) else _NoState()
    return ReadonlyContext(
        InvocationContext(
            session_service=InMemorySessionService(), invocation_id=job.id, session=session
        )
    )


async def headers_for(
    context: ReadonlyContext, provider: HeaderProvider | None, fixed: Mapping[str, str]
) -> dict[str, str]:
    """The headers of one request. The provider's replace fixed ones of the same name."""
    if provider is None:
        return dict(fixed)
    # A sync provider may block while it renews a token, and all async bodies share this loop.
    given = await asyncio.to_thread(provider, context)
    fresh = (await given if inspect.isawaitable(given) else given) or {}
    if not isinstance(fresh, Mapping) or not all(map(_is_valid, (*fresh, *fresh.values()))):
        # The HTTP client's own error would quote the value.
        raise JobError(
            "header_provider must return a dict of printable ASCII text, with no space or line "
            "break at either end."
        )
    replaced = {name.lower() for name in fresh}
    kept = {name: value for name, value in fixed.items() if name.lower() not in replaced}
    return {**kept, **fresh}


def identity_of(provider: HeaderProvider | None) -> str | None:
    """A provider's fingerprint, so that adapters with different ones cannot share a name."""
    return None if provider is None else purposes.of_function(provider)


def _is_valid(text: object) -> bool:
    return isinstance(text, str) and text.isascii() and text.isprintable() and text == text.strip()
