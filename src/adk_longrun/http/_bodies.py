"""Reads request bodies, within limits, and says what is wrong with them."""

from typing import Annotated, Any, Self, TypeVar

from fastapi import HTTPException, Request
from google.genai import types
from pydantic import BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema, model_validator

from .._core.text import one_line

MAX_MESSAGE_BYTES = 10 << 20
MAX_ANSWER_BYTES = 64 << 10

_ALLOWED_PARTS = ({"text"}, {"inline_data"}, {"function_response"})
# ADK's own schema of a content lists the many kinds of part that are refused here.
_PART_SCHEMA = {
    "type": "object",
    "maxProperties": 1,
    "properties": {
        "text": {"type": "string"},
        "inlineData": {"type": "object", "required": ["mimeType", "data"]},
        "functionResponse": {"type": "object", "required": ["id", "name", "response"]},
    },
}
_CONTENT_SCHEMA = {
    "type": "object",
    "properties": {"parts": {"type": "array", "items": _PART_SCHEMA}},
}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_by_name=True)


class NewSession(Body):
    """It has no fields: the server chooses a session's id and its state."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, given: Any) -> Any:
        if isinstance(given, dict) and "state" in given:
            raise ValueError("a client cannot set the state. Give the router state= for that")
        return given


class Message(Body):
    text: str | None = None
    new_message: Annotated[types.Content, WithJsonSchema(_CONTENT_SCHEMA)] | None = Field(
        None, alias="newMessage"
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.text is None) == (self.new_message is None):
            raise ValueError("send either text or newMessage")
        # Other kinds of part would let a client name files for the model to read, or speak as it.
        for part in self.content.parts or ():
            if set(part.model_dump(exclude_none=True)) not in _ALLOWED_PARTS:
                raise ValueError("each part must be one of text, inlineData and functionResponse")
            if part.inline_data and not (part.inline_data.data and part.inline_data.mime_type):
                raise ValueError("inlineData needs data and a mimeType")
        return self

    @property
    def content(self) -> types.Content:
        parts = self.new_message.parts if self.new_message else [types.Part(text=self.text)]
        return types.Content(role="user", parts=parts)


class Answer(Body):
    answer: Any
    question_id: str


B = TypeVar("B", bound=Body)


async def read_json(request: Request, shape: type[B], limit: int) -> B:
    return parse(request, await read(request, limit), shape)


def parse(request: Request, body: bytes, shape: type[B]) -> B:
    # A page on another site can post a form with the user's cookies, but cannot call it JSON.
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        raise HTTPException(415, "Send the body as JSON, with Content-Type: application/json.")
    try:
        return shape.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "The body"
        cause = first["msg"].removeprefix("Value error, ")
        raise HTTPException(422, one_line(f"{place}: {cause}.")) from None


async def read(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"The body is over the limit of {limit:,} bytes.")
    declared = request.headers.get("content-length", "")
    body = bytearray()
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)
