"""`WaitTool`: lets an agent pass time, and wakes it when one of its jobs ends."""

import asyncio
import math
import time
from decimal import Decimal
from numbers import Real
from typing import Any

from google.adk.tools import BaseTool, ToolContext
from google.genai import types

from .._core import clock, policy
from .._core.limits import require_positive
from .._core.payload import payload_of
from .._core.text import one_line
from .._delivery import callers, long_results, outcomes, trees
from .._delivery.backlog import Backlog
from .._delivery.plan import FollowedJob
from .._delivery.screen import screen_for_tool
from .._delivery.session_lock import SessionLock

_DESCRIPTION = """\
Pause for up to {cap}, when something needs time, such as a build, a rollout or a rate \
limit. It ends early if a job has news. Do not use it to pace a chat."""


class WaitTool(BaseTool):
    """The tool `wait(seconds, reason)`, for any ADK agent. One call lasts `max_seconds` at most."""

    def __init__(self, max_seconds: float = 300) -> None:
        super().__init__(name="wait", description="")
        self.max_seconds = max_seconds

    @property
    def max_seconds(self) -> float:
        return self._max_seconds

    @max_seconds.setter
    def max_seconds(self, seconds: float) -> None:
        require_positive("max_seconds", seconds)
        self._max_seconds = seconds
        self.description = _DESCRIPTION.format(cap=_seconds_in_words(seconds))

    def run(self, seconds: float | str, reason: str | None = None) -> str:
        """Wait, blocking this thread, and return the message. In async code use `arun`."""
        requested = _parse_seconds(seconds)
        waited = min(requested, self.max_seconds)
        time.sleep(waited)
        return self._message(waited, requested, reason)

    async def arun(self, seconds: float | str, reason: str | None = None) -> str:
        """Wait, and return the message."""
        requested = _parse_seconds(seconds)
        waited = min(requested, self.max_seconds)
        await asyncio.sleep(waited)
        return self._message(waited, requested, reason)

    def _get_declaration(self) -> types.FunctionDeclaration:
        properties = {
            "seconds": types.Schema(type=types.Type.NUMBER),
            "reason": types.Schema(type=types.Type.STRING),
        }
        schema = types.Schema(type=types.Type.OBJECT, properties=properties, required=["seconds"])
        return types.FunctionDeclaration(
            name=self.name, description=self.description, parameters=schema
        )

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> dict[str, Any]:
        try:
            requested = _parse_seconds(args.get("seconds"))
        except ValueError as error:
            return {"error": str(error)}
        callers.note_run(tool_context.get_invocation_context())
        backlog = Backlog(tool_context.session)
        await backlog.load()
        # A message must not end a pipeline step's turn, since that would end the step.
        is_step = trees.is_step(tool_context.get_invocation_context())
        lock = None if is_step else SessionLock.find(tool_context.session)
        waited = await _wait(backlog, lock, min(requested, self.max_seconds))

        response: dict[str, Any] = {
            "message": self._message(waited, requested, args.get("reason")),
            "waited_seconds": waited,
            "capped": requested > self.max_seconds,
        }
        news = _jobs_with_news(backlog)
        for job in backlog.followed():
            record = job.record
            if not record.final or job in news:
                backlog.memo.show(record)
                payload = await outcomes.with_findings(
                    payload_of(record, clock.now()), tool_context
                )
                screened = await screen_for_tool(tool_context, record, job.calls[-1].args, payload)
                shown = long_results.cut(screened, record)
                listed = response.setdefault("ended" if record.final else "still_running", [])
                listed.append({"name": record.name, **shown})
        if "ended" in response:
            response["message"] += " A job has ended: see `ended`."
        if any(job.reason == "question" for job in news):
            response["message"] += " A job has a question."
        if any(job.reason == "finding" for job in news):
            response["message"] += " A job has new findings."
        if lock and lock.is_wanted:
            response["message"] += " The wait ended early because a message arrived."
            tool_context.actions.skip_summarization = True  # The message gets the next model call.
        return response

    def _message(self, waited: float, requested: float, reason: object) -> str:
        message = f"Waited {_seconds_in_words(waited)}."
        if requested > self.max_seconds:
            asked = _seconds_in_words(requested)
            cap = _seconds_in_words(self.max_seconds)
            message += (
                f" The request for {asked} was capped at {cap}; call again if more time is needed."
            )
        why = "" if reason is None else one_line(str(reason))
        if why:
            message += f" Reason: {why}"
        return message


async def _wait(backlog: Backlog, lock: SessionLock | None, seconds: float) -> float:
    """Wait until a job has news, or a message wants the lock. Gives the time waited."""
    loop = asyncio.get_running_loop()
    until = loop.time() + seconds
    with backlog.cache.wakeup() as wakeup:
        while (left := until - loop.time()) > 1e-6:
            if _jobs_with_news(backlog) or (lock and lock.is_wanted):
                return min(round(seconds - left, 1), seconds)
            ending = (job.record for job in backlog.followed() if not job.reason)
            due_in = [policy.complete_at(each) - clock.now() for each in ending if each.final]
            due_in += [
                job.findings_at - clock.now() for job in backlog.followed() if not job.reason
            ]
            await wakeup.wait(min([left, *(each for each in due_in if each > 0)]))
    return seconds


def _jobs_with_news(backlog: Backlog) -> list[FollowedJob]:
    """The jobs with news that neither an update nor a tool's response has reported yet."""
    jobs = (job for job in backlog.followed() if job.has_news)
    return [job for job in jobs if not backlog.transcript.was_reported(job.record)]


def _parse_seconds(seconds: object) -> float:
    number = math.nan
    if isinstance(seconds, Real | Decimal | str) and not isinstance(seconds, bool):
        try:
            number = float(seconds)
        except OverflowError:
            number = -math.inf if seconds < 0 else math.inf  # type: ignore[operator]
        except ValueError:
            pass
    if not number >= 0:
        raise ValueError(f"seconds must be a number, 0 or more, not {one_line(repr(seconds), 60)}.")
    return abs(number)


def _seconds_in_words(seconds: float) -> str:
    if seconds == math.inf:
        return "infinite seconds"
    digits = format(Decimal(repr(seconds)).normalize(), "f")
    return f"{digits} second{'' if seconds == 1 else 's'}"
