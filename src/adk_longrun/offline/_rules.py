"""A model that answers by rules."""

import os
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from google.adk.models import BaseLlm, LlmRequest, LlmResponse
from google.genai import types

from ._situation import Situation

Reply = str | types.Part | Sequence[str | types.Part]

_NOTICE = "(I am offline rules, not an LLM. Set GOOGLE_API_KEY in .env to use Gemini.)"


def call(name: str, /, **args: Any) -> types.Part:
    """A function call, as a reply or part of one."""
    return types.Part(function_call=types.FunctionCall(name=name, args=args))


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
