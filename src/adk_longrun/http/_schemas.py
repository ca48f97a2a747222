"""The shapes of the routes' responses, for the app's OpenAPI document."""

from typing import Any

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field


class Created(BaseModel):
    id: str


class ListedSession(BaseModel):
    id: str
    updated_at: float = Field(description="Seconds since 1970")


class Problem(BaseModel):
    detail: str


class JobSummary(BaseModel):
    """A job's payload, as the app's after-tool callbacks leave it. They may change its keys."""

    model_config = ConfigDict(extra="allow")

    job_id: str
    status: str = Field(description="in-progress, pending, done, failed or cancelled")
    name: str | None = Field(None, description="The tool's")
    state: str | None = Field(None, description="As status, or queued, running, parked or orphaned")
    call_id: str | None = None
    args: dict[str, Any] | None = None
    progress: str | None = Field(None, examples=["50%"])
    message: str | None = Field(None, description="The latest report, or the question")
    elapsed_seconds: float | None = None
    eta_seconds: float | None = None
    question_id: str | None = None
    choices: list[str] | None = None
    operator_only: bool | None = None
    result: Any = None
    error: str | None = None
    files: list[dict[str, Any]] | None = None


class OpenJob(JobSummary):
    session_id: str


def gives(shape: Any, status: int = 200) -> dict[str, Any]:
    """The options that document a route's response. FastAPI does not check or filter by them."""
    return {"status_code": status, "response_model": None, "responses": {status: {"model": shape}}}


def streams(media_type: str) -> dict[str, Any]:
    content = {media_type: {"schema": {"type": "string"}}}
    return {"response_class": Response, "responses": {200: {"content": content}}}


def takes(shape: type[BaseModel], *, required: bool = True) -> dict[str, Any]:
    """A route's `openapi_extra`. FastAPI cannot see a body that we read ourselves."""
    content = {"application/json": {"schema": shape.model_json_schema()}}
    return {"requestBody": {"required": required, "content": content}}
