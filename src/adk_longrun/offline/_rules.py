"""A model that answers by rules."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable

from google.adk.models import BaseLlm, LlmRequest, LlmResponse
from google.genai import types
from pydantic import Field

from ._commands import Commands
from ._replies import BUTTONS, Reply, buttons_of, is_question, items_of
from ._situation import Situation

_NOTICE = "I am offline rules, not an LLM. Set GOOGLE_API_KEY in .env to use Gemini."
_WHAT_TO_TYPE = 'Until then, type "status", "cancel", or "help" for the other commands.'
#: How ADK's compaction asks for a summary. Rules would take the quoted history for a message.
_COMPACTION_PROMPT = "The following is a conversation history between a user and an AI agent."
_SUMMARY = "Earlier turns are left out here, since offline rules cannot summarise them."


class OfflineModel(BaseLlm):
    """Answers with `rules(situation)`. It says what it is once, unless `announce` is off."""

    model: str = "offline-rules"
    rules: Callable[[Situation], Reply] = Field(default_factory=Commands)
    announce: bool = True

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        now = Situation.of(llm_request)
        if not now.tools and now.said.startswith(_COMPACTION_PROMPT):
            summary = types.Content(role="model", parts=[types.Part(text=_SUMMARY)])
            yield LlmResponse(content=summary)
            return
        if isinstance(self.rules, Commands):  # Its choices may come from a database.
            reply = await asyncio.to_thread(self.rules, now)
            notice = f"({_NOTICE} {_WHAT_TO_TYPE})"
        else:
            reply = self.rules(now)
            notice = f"({_NOTICE})"
        parts = parts_of(reply)
        if self.announce and not any(content.role == "model" for content in llm_request.contents):
            parts.insert(0, types.Part(text=notice + ("\n\n" if parts[0].text else "")))
        buttons = buttons_of([each for each in items_of(reply) if not isinstance(each, str)])
        asks = any(map(is_question, parts))  # A question with no buttons removes earlier ones.
        yield LlmResponse(
            content=types.Content(role="model", parts=parts),
            usage_metadata=types.GenerateContentResponseUsageMetadata(prompt_token_count=0),
            custom_metadata={BUTTONS: buttons} if buttons or asks else None,
        )


def choose_model(
    rules: Callable[[Situation], Reply] | None = None, *, announce: bool = True
) -> str | BaseLlm:
    """`MODEL_NAME` if Gemini has credentials or it names another model; else the rules.

    With no rules, the user types commands, which serve any agent.
    """

    def setting(name: str) -> str:
        return os.environ.get(name, "").strip()

    name = setting("MODEL_NAME") or "gemini-3.8-flash"
    has_key = setting("GOOGLE_API_KEY") or setting("GEMINI_API_KEY")
    switches = (setting("GOOGLE_GENAI_USE_ENTERPRISE"), setting("GOOGLE_GENAI_USE_VERTEXAI"))
    on_vertex = any(switch.lower() in ("1", "true") for switch in switches)
    if has_key or on_vertex or not name.startswith("gemini"):
        return name
    return OfflineModel(rules=rules or Commands(), announce=announce)


def parts_of(reply: Reply) -> list[types.Part]:
    """A reply's parts without their buttons.

    A real model may get this session later, and refuse the metadata.
    """
    parts = [types.Part(text=each) if isinstance(each, str) else each for each in items_of(reply)]
    return [
        part.model_copy(update={"part_metadata": None}) if buttons_of([part]) else part
        for part in parts
    ]
