"""`Conversation.inject`: one more function response for a long-running call."""

import json
from typing import Any

from google.adk.agents import BaseAgent
from google.genai import types

from .. import _adk
from .._core.ids import digest
from .._core.marks import Line, Update
from .._delivery import updates
from .._delivery.events import response_event, response_part
from .._delivery.loop import Cause, UserMessage
from .._delivery.new_run import NewRun
from .._delivery.reading import status_of
from .._delivery.screen import screen
from .._delivery.status_lines import line_event, status_line
from .._delivery.transcript import FINAL_SPELLINGS, Call


class Injection:
    """One call of `Conversation.inject`."""

    def __init__(self, call_id: str, response: object, final: bool | None) -> None:
        if not isinstance(response, dict):
            raise TypeError(f"A response must be a dict, not {type(response).__name__}.")
        # Normalise it as the session service will, so that a repeat is recognised after a restart
        # too.
        try:
            text = json.dumps(response, allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError) as error:
            raise ValueError(f"The response is not JSON: {error}.") from None
        self._call_id = call_id
        self._response = dict[str, Any](json.loads(text))
        self._closes = status_of(self._response) in FINAL_SPELLINGS if final is None else final

    def is_repeat_or_late(self, transport: NewRun) -> bool:
        """Whether the call is closed, or has had this very response."""
        call = transport.backlog.transcript.calls.get(self._call_id)
        if not call or not (call.long_running or call.job_id):
            return False
        is_repeat = self._response in call.responses or digest(self._response) in call.digests
        return call.closed or (is_repeat and (not self._closes or bool(call.job_id)))

    async def store(self, transport: NewRun) -> Cause | None:
        """Store the response, and return what the model is to reply to.

        It needs the session's lock.
        """
        backlog = transport.backlog
        response = self._response
        call = backlog.transcript.calls.get(self._call_id)
        open_calls = backlog.open_calls()
        if call is None or not (call.long_running or call.job_id or call in open_calls):
            listed = ", ".join(f"{each.id} ({each.name})" for each in open_calls) or "none"
            raise ValueError(
                f"There is no long-running call {self._call_id!r}. Open calls: {listed}."
            )
        if call not in open_calls or self.is_repeat_or_late(transport):
            return None
        if call.name in _adk.CLIENT_REQUESTS:
            return UserMessage(types.UserContent(response_part(call, response)))
        results = await backlog.answer(call.id, response)
        if not results:
            return await self._add_to(call, transport)
        ctx = transport.context(call)
        events = await updates.events(backlog, ctx, results)
        await transport.append(events, ctx)
        return events[-1]

    async def _add_to(self, call: Call, transport: NewRun) -> Cause:
        response = self._response
        ctx = transport.context(call)
        jobs = [job.record for job in transport.backlog.followed() if call in job.calls]
        closes = self._closes and not jobs  # Only its own end closes a job's call.
        line = updates.line_of(jobs[0]) if jobs else status_line(call.name, call.id, response)
        shown, actions, _ = await screen(ctx, call, response, None)
        if closes and not isinstance(transport.runner.agent, BaseAgent):
            # A workflow moves on only for a response that arrives as the message.
            closing = line_event(call.event, [line], Line(closes=call.id))
            closing.actions = actions
            return UserMessage(types.UserContent(response_part(call, shown)), then=closing)
        original = None if shown == response else digest(response)
        update = response_event(call, shown, Update(final=closes, digest=original))
        update.actions = actions
        events = [update, line_event(call.event, [line])]
        await transport.append(events, ctx)
        return events[-1]
