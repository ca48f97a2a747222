"""What the agent does when there is no API key. Like the agent, it needs only ADK."""

import os
from collections.abc import AsyncGenerator

from google.adk.models import BaseLlm, LlmRequest, LlmResponse
from google.genai import types

NOTICE = "(I am offline rules, not an LLM. Set GOOGLE_API_KEY in .env to use Gemini.)"


def choose_model() -> str | BaseLlm:
    env = {name: value.strip() for name, value in os.environ.items()}
    name = env.get("MODEL_NAME") or "gemini-3.8-flash"
    vertex = env.get("GOOGLE_GENAI_USE_ENTERPRISE") or env.get("GOOGLE_GENAI_USE_VERTEXAI", "")
    online = (
        env.get("GOOGLE_API_KEY") or env.get("GEMINI_API_KEY") or vertex.lower() in ("1", "true")
    )
    return name if online or not name.startswith("gemini") else Rules(model="offline-rules")


class Rules(BaseLlm):
    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        notice = [types.Part(text=NOTICE)] if len(llm_request.contents) == 1 else []
        replies = [_reply(part) for part in llm_request.contents[-1].parts or ()]
        yield LlmResponse(content=types.Content(role="model", parts=notice + replies))


def _reply(part: types.Part) -> types.Part:
    if part.function_response:
        facts = (
            f"{key}: {value}" for key, value in (part.function_response.response or {}).items()
        )
        return types.Part(text=f"The export reports {', '.join(facts)}.")
    for kind in ("csv", "json"):
        if kind in (part.text or "").lower():
            return types.Part.from_function_call(name="export_data", args={"export_type": kind})
    return types.Part(text=' Try "Export my data to CSV".')
