"""`Conversation.inject`: one more function response for a long-running call."""

import json
from typing import Any

from google.adk.agents import BaseAgent
from google.genai import types

from .. import _adk
from .._core.ids import digest
from .._core.marks import Line, Update
from .._delivery import updates
from .._delivery.events import line_event, response_event, response_part, status_line
from .._delivery.loop import Cause, UserMessage
from .._delivery.new_run import NewRun
from .._delivery.reading import status_of
from .._delivery.screen import screen
from .._delivery.transcript import FINAL_SPELLINGS, Call


class Injection:
    def __init__(self, call_id: str, response: object, final: bool | None) -> None:
        if not isinstance(response, dict):
            raise TypeError(f"A response must be a dict, not {type(response).__name__}.")
        try:  # As the session will give it back, so that a repeat is known after a restart too.
            text = json.dumps(response, allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError) as error:
            raise ValueError(f"The response is not JSON: {error}.") from None
        self._call_id = call_id
        self._response = dict[str, Any](json.loads(text))
        self._closes = status_of(self._response) in FINAL_SPELLINGS if final is None else final

    def is_old_news(self, via: NewRun) -> bool:
        call = via.backlog.transcript.calls.get(self._call_id)
        if not call or not (call.long_running or call.job_id):
            return False
        is_repeat = self._response in call.responses or digest(self._response) in call.digests
        return call.closed or (is_repeat and (not self._closes or bool(call.job_id)))

    async def store(self, via: NewRun) -> Cause | None:
        """Call it with the session's lock. Gives what the model is to reply to."""
        backlog = via.backlog
        response = self._response
        call = backlog.transcript.calls.get(self._call_id)
        open_calls = backlog.open_calls()
        if call is None or not (call.long_running or call.job_id or call in open_calls):
            listed = ", ".join(f"{each.id} ({each.name})" for each in open_calls) or "none"
            raise ValueError(
                f"There is no long-running call {self._call_id!r}. Open calls: {listed}."
            )
        if call not in open_calls or self.is_old_news(via):
            return None
        if call.name in _adk.CLIENT_REQUESTS:
            return UserMessage(types.UserContent(response_part(call, response)))
        results = await backlog.answer(call.id, response)
        if not results:
            return await self._add_to(call, via)
        await via.append(
            events := await updates.events(backlog, ctx := via.context(call), results), ctx
        )
        return events[-1]

    async def _add_to(self, call: Call, via: NewRun) -> Cause:
        response = self._response
        ctx = via.context(call)
        jobs = [job.record for job in via.backlog.followed() if call in job.calls]
        closes = self._closes and not jobs  # Only its own end closes a job's call.
        line = updates.line_of(jobs[0]) if jobs else status_line(call.name, call.id, response)
        shown, actions, _ = await screen(ctx, call, response, None)
        if closes and not isinstance(via.runner.agent, BaseAgent):
            # A workflow moves on only for a response that arrives as the message.
            closing = line_event(call.event, [line], Line(closes=call.id))
            closing.actions = actions
            return UserMessage(types.UserContent(response_part(call, shown)), then=closing)
        original = None if shown == response else digest(response)
        update = response_event(call, shown, Update(final=closes, digest=original))
        update.actions = actions
        await via.append(events := [update, line_event(call.event, [line])], ctx)
        return events[-1]
