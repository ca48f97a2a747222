"""What the agent does when there is no API key. Like the agent, it needs only ADK."""

import os
from collections.abc import AsyncGenerator

from google.adk.models import BaseLlm, LlmRequest, LlmResponse
from google.genai import types

NOTICE = "(I am offline rules, not an LLM. Set GOOGLE_API_KEY in .env to use Gemini.)"
PHRASES = {
    "export my data to csv": "csv",
    "export my data to json": "json",
    "start a csv data export": "csv",
    "start a json data export": "json",
}
HELP = ' You can type "Export my data to CSV", "Start a JSON data export" or "Is it done?".'


def choose_model() -> str | BaseLlm:
    env = {name: value.strip() for name, value in os.environ.items()}
    name = env.get("MODEL_NAME") or "gemini-3.8-flash"
    vertex = env.get("GOOGLE_GENAI_USE_ENTERPRISE") or env.get("GOOGLE_GENAI_USE_VERTEXAI", "")
    has_key = env.get("GOOGLE_API_KEY") or env.get("GEMINI_API_KEY")
    online = has_key or vertex.lower() in ("1", "true")
    return name if online or not name.startswith("gemini") else Rules(model="offline-rules")


class Rules(BaseLlm):
    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        notice = [types.Part(text=NOTICE)] if len(llm_request.contents) == 1 else []
        parts = [part for content in llm_request.contents for part in content.parts or ()]
        reports = [part.function_response for part in parts if part.function_response]
        replies = [_reply(part, reports) for part in llm_request.contents[-1].parts or ()]
        yield LlmResponse(content=types.Content(role="model", parts=notice + replies))


def _reply(part: types.Part, reports: list[types.FunctionResponse]) -> types.Part:
    if part.function_response:
        return types.Part(text=f"The export reports {_facts(part.function_response)}.")
    message = " ".join((part.text or "").lower().split()).rstrip(".!?")
    message = message.removeprefix("please ").removesuffix(" please").rstrip(",")
    if message in PHRASES:
        args = {"export_type": PHRASES[message]}
        return types.Part.from_function_call(name="export_data", args=args)
    known = "".join(f" An export last reported {_facts(each)}." for each in reports)
    if message == "is it done":
        return types.Part(text=known.strip() or " No export has started.")
    return types.Part(text=f"{HELP}{known}")


def _facts(report: types.FunctionResponse) -> str:
    return ", ".join(f"{key}: {value}" for key, value in (report.response or {}).items())
