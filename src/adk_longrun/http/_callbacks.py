"""The route behind `job.callback_url`. The token in the URL is its only authentication."""

import json
from typing import Any

from fastapi import APIRouter, Depends, HTTPException, Request

from .. import _engine
from .._core.function import check_topic
from ._bodies import MAX_ANSWER_BYTES, read
from ._errors import errors_as_json
from ._schemas import Problem

_ANY_JSON: dict[str, Any] = {"requestBody": {"content": {"application/json": {"schema": {}}}}}

callbacks = APIRouter(dependencies=[Depends(errors_as_json, scope="function")])


@callbacks.post(
    "/callbacks/{token}",
    status_code=202,
    responses={"4XX": {"model": Problem}},
    openapi_extra=_ANY_JSON,
)
async def signal(token: str, request: Request, topic: str | None = None) -> dict[str, str]:
    """Signal a job. A repeat of one `webhook-id` is dropped."""
    try:
        check_topic(topic)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    body = await read(request, MAX_ANSWER_BYTES)
    try:
        data = json.loads(body) if body.strip() else None
    except (ValueError, RecursionError) as error:
        raise HTTPException(422, f"The body is not JSON: {error}.") from None
    engine = await _engine.get()
    await engine.signal_by_token(token, data, topic, request.headers.get("webhook-id"))
    return {}
