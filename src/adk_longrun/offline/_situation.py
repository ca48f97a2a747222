"""Reads a model request as rules want to see it."""

from dataclasses import dataclass
from typing import Any

from google.adk.models import LlmRequest

from .._delivery.events import STATUS_LINE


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
