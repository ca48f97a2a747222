"""`WaitTool`: lets an agent pass time, and wakes it when one of its jobs ends."""

import asyncio
import math
import time
from decimal import Decimal
from numbers import Real
from typing import Any

from google.adk.tools import BaseTool, ToolContext
from google.genai import types

from .._delivery import adk, trees
from .._delivery.events import KEEP_ALIVE_SECONDS, keep_alive
from .._delivery.screen import screen_for_tool
from .._delivery.updates import Delivery, Followed
from .._model import clock
from .._model.policy import require_positive
from .._model.text import one_line

_DESCRIPTION = """\
Let time pass, for at most {cap} per call. A longer request is capped; call again if you need more.
Wait when something outside this conversation needs time: a build, a rollout, a batch job, an \
async API, or a rate limit. The pattern is: start the work, wait, check its status, and wait again \
if it is not finished. The wait ends early if one of your jobs ends or has a question.
Do not wait to pace a chat, or when you already have the answer. Waiting does not move any job \
forward."""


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
        self.description = _DESCRIPTION.format(cap=_spell(seconds))

    def run(self, seconds: float | str, reason: str | None = None) -> str:
        """Wait, blocking this thread, and return the message. In async code use `arun`."""
        requested = _parse(seconds)
        waited = min(requested, self.max_seconds)
        time.sleep(waited)
        return self._message(waited, requested, reason)

    async def arun(self, seconds: float | str, reason: str | None = None) -> str:
        """Wait, and return the message."""
        requested = _parse(seconds)
        waited = min(requested, self.max_seconds)
        await asyncio.sleep(waited)
        return self._message(waited, requested, reason)

    def _get_declaration(self) -> types.FunctionDeclaration:
        properties = {
            "seconds": types.Schema(type=types.Type.NUMBER, description="How long: 0 or more."),
            "reason": types.Schema(type=types.Type.STRING, description="What you are waiting for."),
        }
        schema = types.Schema(type=types.Type.OBJECT, properties=properties, required=["seconds"])
        return types.FunctionDeclaration(
            name=self.name, description=self.description, parameters=schema
        )

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> dict[str, Any]:
        try:
            requested = _parse(args.get("seconds"))
        except ValueError as error:
            return {"error": str(error)}
        delivery = Delivery(tool_context.session)
        await delivery.load()
        can_yield = not trees.is_step(tool_context.get_invocation_context())
        waited = await _wait(tool_context, delivery, min(requested, self.max_seconds), can_yield)

        response: dict[str, Any] = {
            "message": self._message(waited, requested, args.get("reason")),
            "waited_seconds": waited,
            "capped": requested > self.max_seconds,
        }
        news = _news(delivery)
        for job in delivery.followed():
            if not (record := job.record).final or job in news:
                delivery.desk.show(record)
                payload, called = record.payload(clock.now()), job.calls[-1].args
                shown = await screen_for_tool(tool_context, record.name, called, payload)
                listed = response.setdefault("ended" if record.final else "still_running", [])
                listed.append({"name": record.name, **shown})
        if "ended" in response:
            response["message"] += " A job has ended: see `ended`."
        if any(job.reason == "question" for job in news):
            response["message"] += " A job has a question."
        if "still_running" in response:
            response["message"] += " The jobs in `still_running` are not done yet; none has failed."
        if can_yield and delivery.desk.queued:
            response["message"] += " The wait ended early because a message arrived."
            tool_context.actions.skip_summarization = True  # The message gets the next model call.
        return response

    def _message(self, waited: float, requested: float, reason: object) -> str:
        message = f"Waited {_spell(waited)}."
        if requested > self.max_seconds:
            message += (
                f" The request for {_spell(requested)} was capped at {_spell(self.max_seconds)};"
                " call again if more time is needed."
            )
        if reason is not None and (why := one_line(str(reason))):
            message += f" Reason: {why}"
        return message


async def _wait(context: ToolContext, delivery: Delivery, seconds: float, can_yield: bool) -> float:
    """Wait until a job ends or asks, or a message is queued, if in time. Gives the time waited."""
    loop, board = asyncio.get_running_loop(), delivery.board
    began = alive_at = loop.time()
    with board.bell() as bell:
        while (left := began + seconds - loop.time()) > 1e-6:
            if _news(delivery) or (can_yield and delivery.desk.queued):
                return min(round(seconds - left, 1), seconds)
            if delivery.followed() and loop.time() + 1e-3 >= alive_at + KEEP_ALIVE_SECONDS:
                await adk.emit(context.get_invocation_context(), keep_alive(context.agent_name))
                alive_at = loop.time()
            next_alive = alive_at + KEEP_ALIVE_SECONDS - loop.time()
            held = delivery.seconds_to_next(finals_only=True)
            await bell.wait(min(left, next_alive, held) if delivery.followed() else left)
    return seconds


def _news(delivery: Delivery) -> list[Followed]:
    """A plain agent with no harness is sent no updates, so there only its tools' responses tell."""
    jobs = (job for job in delivery.followed() if job.has_news)
    return [job for job in jobs if not delivery.ledger.was_reported(job.record)]


def _parse(seconds: object) -> float:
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


def _spell(seconds: float) -> str:
    if seconds == math.inf:
        return "infinite seconds"
    digits = format(Decimal(repr(seconds)).normalize(), "f")
    return f"{digits} second{'' if seconds == 1 else 's'}"
