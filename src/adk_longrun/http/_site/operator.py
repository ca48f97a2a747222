"""The routes of the Jobs view. They reach every job, unscreened, so `router` has none of them."""

from typing import Any, get_args

from fastapi import APIRouter, Depends, HTTPException, Request

from ... import Jobs
from ..._model.record import State
from .._bodies import MAX_ANSWER_BYTES, Answer, read_json
from .._errors import errors_as_json

_FINISHED = 100
_IN_A_ROW = (
    *("job_id", "name", "app", "user", "state", "progress"),
    *("message", "error", "elapsed_seconds", "created_at"),
)

operator = APIRouter(prefix="/operator", dependencies=[Depends(errors_as_json, scope="function")])


@operator.get("/jobs")
async def list_jobs(state: str = "", app: str = "") -> list[dict[str, Any]]:
    if state and state not in get_args(State):
        raise HTTPException(422, f"state must be one of: {', '.join(get_args(State))}.")
    jobs = await Jobs().list(_FINISHED, state=state or None, app=app or None)
    return [{key: job.get(key) for key in _IN_A_ROW} for job in reversed(jobs)]


@operator.get("/jobs/{job_id}")
async def show(job_id: str) -> dict[str, Any]:
    return await Jobs().get(job_id)


@operator.post("/jobs/{job_id}/cancel")
async def cancel(job_id: str) -> dict[str, Any]:
    return await Jobs().cancel(job_id, by="operator")


@operator.post("/jobs/{job_id}/retry")
async def retry(job_id: str) -> dict[str, Any]:
    return await Jobs().retry(job_id)


@operator.post("/jobs/{job_id}/resolve")
async def resolve(job_id: str, request: Request) -> dict[str, Any]:
    given = await read_json(request, Answer, MAX_ANSWER_BYTES)
    return await Jobs().resolve(job_id, given.answer, question_id=given.question_id)
