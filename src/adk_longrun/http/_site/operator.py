"""The routes of the Jobs view. They reach every job, unscreened, so `router` has none of them."""

from collections.abc import Sequence
from typing import Annotated, Any, get_args

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from google.adk.runners import Runner

from ... import JobError, Jobs, _engine
from ..._core import clock, transitions
from ..._core.queries import Filter
from ..._core.record import Record, State
from ..._core.text import bounded
from ..._delivery import services
from ..._delivery.reading import as_list
from ..._delivery.transcript import Transcript
from ..._engine import descriptions
from ..._store.store import Store
from .._bodies import MAX_ANSWER_BYTES, Answer, read_json
from .._errors import errors_as_json

_PAGE = 50
_MAX_WORDS = 10
_SHOWN_FINDINGS = 20
_VALUE_CHARS = 200
_IN_A_ROW = ("job_id", "name", "state", "progress", "message", "error", "elapsed_seconds")

operator = APIRouter(prefix="/operator", dependencies=[Depends(errors_as_json, scope="function")])


def operator_routes(runners: Sequence[Runner]) -> APIRouter:
    routes = APIRouter(dependencies=[Depends(errors_as_json, scope="function")])
    by_name = {runner.app_name: runner for runner in runners}

    @routes.get("/operator/jobs/{job_id}")
    async def show(job_id: str) -> dict[str, Any]:
        job = await Jobs().get(job_id)
        engine = await _engine.get()
        record = await engine.get(job["job_id"])
        findings = await _findings(by_name.get(record.scope.app), record)
        return job | {"can_retry": _can_retry(record), "findings": findings}

    routes.include_router(operator)
    return routes


@operator.get("/jobs")
async def list_jobs(
    state: str = "", app: str = "", words: str = "", page: Annotated[int, Query(ge=0, le=10**6)] = 0
) -> dict[str, Any]:
    """One page of the jobs that match, and whether there are more."""
    if state and state not in get_args(State):
        raise HTTPException(422, f"state must be one of: {', '.join(get_args(State))}.")
    engine = await _engine.get()
    which = Filter(states=[state] if state else None, app=app or None)
    wanted = words.split()
    found = await engine.store.search(which, wanted[:_MAX_WORDS], page * _PAGE, _PAGE + 1)
    rows = await _rows(engine.store, found[:_PAGE])
    return {"jobs": rows, "more": len(found) > _PAGE}


@operator.get("/questions")
async def count_questions() -> int:
    engine = await _engine.get()
    return sum((await engine.store.count(["pending"])).values())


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


async def _rows(store: Store, records: list[Record]) -> list[dict[str, Any]]:
    rows = []
    described = await descriptions.for_conversation(store, records)
    for job, record in zip(described, records, strict=True):
        row = {key: job[key] for key in _IN_A_ROW if key in job}
        row |= {"app": record.scope.app, "created_at": record.created_at}
        row["args"] = {name: bounded(each, _VALUE_CHARS)[0] for name, each in job["args"].items()}
        if record.options.for_person:
            row["result"] = record.outcome.result
        elif asked := await descriptions.last_answer(store, record):
            row["answer"] = bounded(asked.value, _VALUE_CHARS)[0]
        rows.append(row)
    return rows


async def _findings(runner: Runner | None, record: Record) -> list[dict[str, Any]]:
    """A job's newest findings. Those that the model has read are in the session, not the store."""
    found = []
    if runner and record.delivery.emitted > len(record.delivery.findings):
        session = await services.read(runner.session_service, record.scope)
        updates = Transcript(session).of_job.get(record.id, ()) if session else ()
        # Each of the calls that share a job gets its last update.
        for update in {each.mark.emitted: each for each in updates}.values():
            values = as_list(update.response.get("emitted"))
            found += [{"value": value, "at": update.event.timestamp} for value in values]
    found += [{"value": each.data} for each in record.delivery.findings]
    return found[-_SHOWN_FINDINGS:]


def _can_retry(record: Record) -> bool:
    try:
        transitions.supersede(record, record.id, clock.now())
    except JobError:
        return (
            "failed" in (record.outcome.undo, record.outcome.cleanup)
            and not record.outcome.retried_as
        )
    return True
