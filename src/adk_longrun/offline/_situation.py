"""Reads a model request as rules want to see it."""

import re
from dataclasses import dataclass, field
from typing import Any

from google.adk.models import LlmRequest
from google.genai import types

from .._core.record import FINAL
from .._delivery.prompt import quoting

_NO_REPLY = [types.Part(text=quoting.NO_REPLY)]
#: How ADK begins an instruction that it sends in the user's role.
_INSTRUCTION = "The text between <<<BEGIN_SYSTEM_INSTRUCTION>>>"
#: How ADK quotes what another agent has said and done, which it also sends in the user's role.
_OTHER_AGENT = re.compile(
    r"For context: below is a transcript|\[\w+\] [^\n]*\n<<<BEGIN_QUOTED_AGENT_CONTENT>>>"
)


@dataclass(eq=False)
class Exchange:
    """A tool call and its latest response."""

    name: str
    args: dict[str, Any]
    response: dict[str, Any]


@dataclass
class Situation:
    """A model request, as rules want to see it."""

    #: What the user has just said, or "" if this turn is about something else.
    said: str
    #: The calls whose responses are new on this turn.
    news: list[Exchange]
    #: Every call so far.
    calls: list[Exchange]
    #: The user's latest message. Unlike `said`, it is kept on later turns.
    last_said: str = ""
    #: What the model said between the user's previous message and that one.
    asked: str = ""
    #: All that the model has said and called, in order.
    history: list[str | Exchange] = field(default_factory=list)
    #: The part of `history` that follows the user's latest message.
    replied: list[str | Exchange] = field(default_factory=list)
    #: The `asked` and the `said` of each message before that one.
    earlier: list[tuple[str, str]] = field(default_factory=list)
    #: The agent's tools, by name.
    tools: dict[str, types.FunctionDeclaration] = field(default_factory=dict)

    @classmethod
    def of(cls, request: LlmRequest) -> "Situation":
        read = Reading(request)
        *earlier, (asked, said) = read.messages or [("", "")]
        replied = read.history[read.heard_at :]
        tools = {
            declaration.name or "": declaration
            for tool in (request.config and request.config.tools) or ()
            if isinstance(tool, types.Tool)
            for declaration in tool.function_declarations or ()
        }
        news = read.news()
        return cls(read.said, news, read.calls, said, asked, read.history, replied, earlier, tools)

    def facts(self, job: Exchange) -> dict[str, Any]:
        """The newest response about a job, whichever call got it."""
        job_id = job.response.get("job_id")
        others = [e.response for e in self.calls if job_id and e.response.get("job_id") == job_id]
        newest = max([*reversed(others), job.response], key=_recency)
        # A call that joins a job gets its question in other words, so the first wording is kept.
        asked = [each for each in others if each.get("question_id", 0) == newest.get("question_id")]
        return newest | {"message": asked[0]["message"]} if asked else newest

    def open_jobs(self) -> list[Exchange]:
        """The calls that started a job that has not ended."""
        jobs = job_starts(self.calls).values()
        return [
            each for each in jobs if self.facts(each).get("status") in ("in-progress", "pending")
        ]


class Reading:
    """Goes through a request once, and pairs each response and quotation with its call."""

    def __init__(self, request: LlmRequest) -> None:
        self.said = ""
        self.heard_at = 0
        self.messages: list[tuple[str, str]] = []
        self.calls: list[Exchange] = []
        self.history: list[str | Exchange] = []
        #: The calls that have a response.
        self.responded: list[Exchange] = []
        self._by_id: dict[str | None, Exchange] = {}
        # These three hold what has come since the model last spoke.
        self._answered: list[Exchange] = []
        self._quoted: dict[Exchange, list[Any]] = {}
        self._announced: list[tuple[str, str]] = []
        for content in request.contents:
            read = self._model_turn if content.role == "model" else self._user_turn
            if content.role != "model" or content.parts != _NO_REPLY:
                read(content.parts or [])

    def news(self) -> list[Exchange]:
        # A response sent by hand stands beside its call, so only its status line says it is new.
        starts = job_starts(self.calls)
        # A response that was sent by hand need not hold the id, so there the name must do.
        plain = [each for each in self.calls if "job_id" not in each.response]
        by_name = {each.name: each for each in (*plain, *self._quoted) if each in plain}
        # Once a call has joined a job, the updates are that call's, and the first has stale ones.
        quoted = job_starts(list(self._quoted))
        found = (
            quoted.get(id) or starts.get(id) or self._by_id.get(id) or by_name.get(name)
            for name, id in self._announced
        )
        updated = [each for each in dict.fromkeys(found) if each]
        old = [*starts.values(), *self._quoted, *updated] if updated else []
        return [each for each in self._answered if each not in old] + updated

    def _model_turn(self, parts: list[types.Part]) -> None:
        self.said = ""
        self._answered = []
        self._quoted = {}
        self._announced = []
        texts = [part.text for part in parts if part.text and not part.thought]
        for call in (part.function_call for part in parts if part.function_call):
            self._answered.append(Exchange(call.name or "", call.args or {}, {}))
            if call.id:
                self._by_id[call.id] = self._answered[-1]
        self.calls += self._answered
        self.history += [*texts, *self._answered]

    def _user_turn(self, parts: list[types.Part]) -> None:
        responses = [part.function_response for part in parts if part.function_response]
        for exchange, response in zip(self._answered, responses, strict=False):
            given = response.response or {}
            exchange.response = {key: given[key] for key in given if key != quoting.JOBS_NOW}
            self.responded.append(exchange)
        for text in (part.text for part in parts if part.text):
            if text.startswith(quoting.PREFIX):
                self._announced += quoting.STATUS_LINE.findall(text)
                for quotation in quoting.quotations(text):
                    self._update(quotation)
            elif not text.startswith((quoting.FROM_CLIENT, _INSTRUCTION)):
                if _OTHER_AGENT.match(text):
                    continue
                spoken = [each for each in self.history[self.heard_at :] if isinstance(each, str)]
                self.messages.append(("\n".join(spoken), text))
                self.said = text
                self._answered = []
                self.heard_at = len(self.history)

    def _update(self, quotation: quoting.Quotation) -> None:
        exchange = self._by_id.get(quotation.call_id) or self._guess(quotation)
        # Of several updates in one turn, the last stands, but with the findings of them all.
        seen = self._quoted.setdefault(exchange, [])
        response = quotation.response
        # Otherwise it is a repeat.
        if isinstance(response.get("emitted"), list) and response not in seen:
            seen.append(response)
        emitted = [finding for each in seen for finding in each["emitted"]]
        exchange.response = response | {"emitted": emitted} if emitted else response
        if quotation.call_id:
            self._by_id[quotation.call_id] = exchange

    def _guess(self, quotation: quoting.Quotation) -> Exchange:
        """ADK strips the ids of Gemini's calls, so take the first call that can be the one."""
        if quotation.call_number:
            alike = [each for each in self.calls if each.name == quotation.name]
            return alike[quotation.call_number - 1]
        taken = set(self._by_id.values())
        job_id = quotation.response.get("job_id")
        free = [each for each in self.calls if each.name == quotation.name and each not in taken]
        for wanted in (job_id, None):
            for each in free:
                if each.response.get("job_id") == wanted:
                    return each
        if free and not job_id:
            return free[0]
        arguments = quotation.response.get(quoting.STARTED_BY_APP, {})
        trimmed = Exchange(quotation.name, arguments, {})
        self.calls.append(trimmed)
        self.responded.append(trimmed)
        return trimmed


def _recency(facts: dict[str, Any]) -> tuple[bool, float, bool]:
    return facts.get("status") in FINAL, facts.get("elapsed_seconds", 0), "question_id" in facts


def job_starts(calls: list[Exchange]) -> dict[str, Exchange]:
    """The first call that names each job, by the job's id."""
    starts: dict[str, Exchange] = {}
    for each in calls:
        job_id = each.response.get("job_id")
        if job_id:
            starts.setdefault(str(job_id), each)
    return starts
