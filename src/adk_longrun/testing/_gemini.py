"""A scripted model that is as strict as Gemini about the shape of a request."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractContextManager
from http import HTTPStatus
from typing import Any

from google.adk.models import BaseLlm, LlmRequest, LlmResponse
from google.genai import errors, types
from pydantic import PrivateAttr

from ..offline import Reply
from ..offline._rules import parts_of
from ..offline._situation import Reading

Step = Reply | Exception | Callable[[LlmRequest], Reply | Exception | Awaitable[Reply | Exception]]
_SIGNATURE = b"signed by MockGemini"


def api_error(code: int, message: str = "", *, retry_delay: float | None = None) -> errors.APIError:
    """The error that the Gemini client raises for an HTTP status, to use as a step."""
    status = HTTPStatus(code)
    error: dict[str, Any] = {
        "code": code,
        "status": status.name,
        "message": message or status.phrase,
    }
    if retry_delay is not None:
        kind = "type.googleapis.com/google.rpc.RetryInfo"
        error["details"] = [{"@type": kind, "retryDelay": f"{retry_delay:g}s"}]
    return (errors.ServerError if code >= 500 else errors.ClientError)(code, {"error": error})


class MockGemini(BaseLlm):
    """Answers each request with the next step.

    A step is text, a `call(...)`, a list of those, an exception to raise, or a function (sync or
    async) of the request that returns one of them. `then` answers all requests after the last
    step. Leaving a `with` block calls `verify`.
    """

    model: str = "gemini-mock"
    _steps: list[Step] = PrivateAttr()
    _then: Step | None = PrivateAttr()
    _requests: list[LlmRequest] = PrivateAttr(default_factory=list)
    _problems: list[str] = PrivateAttr(default_factory=list)

    def __init__(self, *steps: Step, then: Step | None = None) -> None:
        super().__init__(model="gemini-mock")
        self._steps = list(steps)
        self._then = then

    @property
    def requests(self) -> list[LlmRequest]:
        """Every request so far, in order."""
        return self._requests

    def responses(self, request: int = -1) -> list[dict[str, Any]]:
        """Each call's newest response in a request, in call order, be it first or quoted."""
        return [each.response for each in Reading(self._requests[request]).responded]

    def verify(self) -> None:
        """Fail if a request was refused, the script ran out, or steps are left."""
        unused = [f"{len(self._steps)} steps were not used: {self._steps!r}"] if self._steps else []
        problems = self._problems + unused
        if problems:
            raise AssertionError(f"MockGemini: {problems[0]}")

    def __enter__(self) -> "MockGemini":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.verify()

    def serve(self) -> AbstractContextManager[str]:
        """Serve the script on loopback. Gives the URL to put in `GOOGLE_GEMINI_BASE_URL`."""
        from ._server import serve

        return serve(self._answer)

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        content = await self._answer(llm_request)
        for part in (content.parts or ()) if stream else ():
            if part.text:
                yield LlmResponse(content=types.ModelContent(part.text), partial=True)
        size = len(llm_request.contents)
        usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=size)
        yield LlmResponse(content=content, usage_metadata=usage)

    async def _answer(self, request: LlmRequest) -> types.Content:
        self._requests.append(request.model_copy(update={"contents": list(request.contents)}))
        problem = _refusal(request.contents)
        if problem:
            self._problems.append(f"request {len(self._requests)} is invalid: {problem}")
            raise api_error(400, problem)
        step: Any = self._steps.pop(0) if self._steps else self._then
        if step is None:
            last = request.contents[-1].model_dump(exclude_none=True)
            self._problems.append(f"the script ran out at request {len(self._requests)}: {last}")
            raise AssertionError(f"MockGemini: {self._problems[-1]}")
        if callable(step):
            step = step(request)
            step = await step if inspect.isawaitable(step) else step
        if isinstance(step, Exception):
            raise step
        parts = [part.model_copy(deep=True) for part in parts_of(step)]
        first_call = next((part for part in parts if part.function_call), None)
        if first_call:
            first_call.thought_signature = _SIGNATURE
        return types.Content(role="model", parts=parts)


def _refusal(contents: list[types.Content]) -> str | None:
    if not contents:
        return "the request has no contents"
    if any(content.role not in ("user", "model") or not content.parts for content in contents):
        return "each content needs parts, and the role user or model"
    awaited: list[tuple[str | None, str | None]] = []
    unsigned = None
    last_role = None
    for content in [*contents, types.Content()]:
        parts = content.parts or []
        answers = [each for part in parts if (each := part.function_response)]
        given = [(each.name, each.id) for each in answers]
        if given != awaited:
            return f"the function calls {awaited} are followed by the responses {given}"
        calling = [part for part in parts if part.function_call]
        awaited = [(call.name, call.id) for part in calling if (call := part.function_call)]
        if calling and last_role != "user":
            return "a function call must come straight after a user's turn or a function response"
        last_role = content.role
        if calling and calling[0].thought_signature != _SIGNATURE:
            unsigned = awaited[0][0]
        elif content.role == "user" and not answers:
            unsigned = None  # Only the calls since the user last spoke need signatures.
    return f"the call of {unsigned} is missing its thought signature" if unsigned else None
