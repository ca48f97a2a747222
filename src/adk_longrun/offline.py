"""The offline model: a few rules that stand in for an LLM, so that a sample runs with no key."""

import os
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from google.adk.models import BaseLlm, LlmRequest, LlmResponse
from google.genai import types

from ._delivery.events import STATUS_LINE

__all__ = ["Exchange", "OfflineModel", "Reply", "Situation", "call", "choose_model"]

Reply = str | types.Part | Sequence[str | types.Part]

_NOTICE = "(I am offline rules, not an LLM. Set GOOGLE_API_KEY in .env to use Gemini.)"


def call(name: str, /, **args: Any) -> types.Part:
    """A function call, as a reply or part of one."""
    return types.Part(function_call=types.FunctionCall(name=name, args=args))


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

    @classmethod
    def of(cls, request: LlmRequest) -> "Situation":
        calls: list[Exchange] = []
        answered: list[Exchange] = []
        said, announced = "", list[tuple[str, str]]()
        for content in request.contents:
            parts = content.parts or []
            if content.role == "model":
                asked = [part.function_call for part in parts if part.function_call]
                answered = [Exchange(each.name or "", each.args or {}, {}) for each in asked]
                calls += answered
                said, announced = "", []
                continue
            responses = [part.function_response for part in parts if part.function_response]
            for exchange, response in zip(answered, responses, strict=False):
                exchange.response = response.response or {}
            for text in (part.text for part in parts if part.text):
                if text.startswith("[status]"):
                    announced += STATUS_LINE.findall(text)
                else:
                    said, answered, announced = text, [], []
        # ADK puts an update beside its call; the status line is what says that it is new.
        starts = _starts(calls)
        # A response that was sent by hand need not hold the id, so there the name must do.
        by_name = {each.name: each for each in calls if "job_id" not in each.response}
        found = (starts.get(id) or by_name.get(name) for name, id in dict.fromkeys(announced))
        updated = [each for each in found if each]
        old = [*starts.values(), *updated] if updated else []
        return cls(said, [each for each in answered if each not in old] + updated, calls)

    def open_jobs(self) -> list[Exchange]:
        """The calls that started a job that has not ended."""
        jobs = _starts(self.calls).values()
        return [each for each in jobs if each.response.get("status") in ("in-progress", "pending")]


def _starts(calls: list[Exchange]) -> dict[str, Exchange]:
    starts: dict[str, Exchange] = {}
    for each in calls:
        if job_id := each.response.get("job_id"):
            starts.setdefault(str(job_id), each)
    return starts


class OfflineModel(BaseLlm):
    """Answers with `rules(situation)`. It says what it is once, unless `announce` is off."""

    model: str = "offline-rules"
    rules: Callable[[Situation], Reply]
    announce: bool = True

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        parts = _parts(self.rules(Situation.of(llm_request)))
        if self.announce and not any(content.role == "model" for content in llm_request.contents):
            parts.insert(0, types.Part(text=_NOTICE + ("\n" if parts[0].text else "")))
        usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=0)
        yield LlmResponse(content=types.Content(role="model", parts=parts), usage_metadata=usage)


def choose_model(rules: Callable[[Situation], Reply], *, announce: bool = True) -> str | BaseLlm:
    """`MODEL_NAME` if Gemini has credentials or it names another model; else the rules."""

    def setting(name: str) -> str:
        return os.environ.get(name, "").strip()

    name = setting("MODEL_NAME") or "gemini-3.8-flash"
    has_key = setting("GOOGLE_API_KEY") or setting("GEMINI_API_KEY")
    switches = (setting("GOOGLE_GENAI_USE_ENTERPRISE"), setting("GOOGLE_GENAI_USE_VERTEXAI"))
    on_vertex = any(switch.lower() in ("1", "true") for switch in switches)
    if has_key or on_vertex or not name.startswith("gemini"):
        return name
    return OfflineModel(rules=rules, announce=announce)


def _parts(reply: Reply) -> list[types.Part]:
    items = [reply] if isinstance(reply, str | types.Part) else reply
    return [types.Part(text=each) if isinstance(each, str) else each for each in items]
