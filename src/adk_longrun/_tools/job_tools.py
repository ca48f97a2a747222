"""`JobTools`: what the model can do about its jobs. Each docstring below is a prompt."""

import copy
import functools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self

from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.tools import BaseTool, FunctionTool, ToolContext
from google.adk.tools.base_toolset import BaseToolset, ToolPredicate
from google.adk.tools.tool_configs import ToolArgsConfig
from google.genai import types

from .. import _adk, _engine
from .._core import clock, transitions
from .._core.errors import InvalidAnswer, JobError, JobRefused, StoreUnavailable
from .._core.text import bounded, one_line
from .._delivery import callers, long_results, outcomes, trees
from .._delivery.backlog import Backlog
from .._delivery.memo import transcript_of
from .._delivery.screen import screen_for_tool
from .._delivery.transcript import scope_of
from .jobs import Jobs

Response = dict[str, Any]
_LISTED = ("job_id", "name", "status", "progress", "elapsed_seconds", "next_firing")


async def list_jobs(tool_context: ToolContext) -> Response:
    """List this conversation's open and recent jobs."""
    jobs = map(_for_model, await Jobs(tool_context).list())
    brief = [
        {**{key: job[key] for key in _LISTED if key in job}, "args": _short_args(job)}
        for job in jobs
    ]
    return {"jobs": brief}


async def check_job(job_id: str, tool_context: ToolContext, offset: int | None = None) -> Response:
    """Look at a job when the user asks; never poll. `offset` reads on in a cut result."""
    if offset is not None and not (isinstance(offset, int) and offset >= 0):
        raise JobError("offset must be a whole number, 0 or more, or left out.")
    job = await Jobs(tool_context).get(job_id)
    return await _screened(job, tool_context, offset if job["status"] == "done" else None)


async def cancel_job(job_id: str, tool_context: ToolContext) -> Response:
    """Stop a job for good, if the user asks or it is not worth the wait. Only steps that it
    lists as `undone` are undone.
    """
    job = await Jobs(tool_context).cancel(job_id)
    is_cancelled = job["status"] == "cancelled"
    if job["state"] == "failed" and "cancelled_by" in job:
        message = "The job had failed, and is now given up."
    elif is_cancelled:
        message = "The job is cancelled."
    else:
        message = "Too late to cancel: the job had already ended."
    return await _screened(job, tool_context) | {"cancelled": is_cancelled, "message": message}


async def nudge_job(job_id: str, message: str, tool_context: ToolContext) -> Response:
    """Send a job a reminder or a new detail, once. It may be ignored."""
    job = await Jobs(tool_context).nudge(job_id, message)
    sent = job["status"] in ("in-progress", "pending")
    note = "The nudge is sent." if sent else "Not sent: the job had already ended."
    return await _screened(job, tool_context) | {"nudged": sent, "message": note}


async def answer_job(
    job_id: str, question_id: str, answer: str, tool_context: ToolContext
) -> Response:
    """Pass on the user's answer to a job's question. Never answer for them."""
    engine = await _engine.get()
    asked = str(question_id).strip()
    record = await engine.get(str(job_id).strip(), scope_of(tool_context.session))
    # Before the user has spoken, to be told that an answer is invalid would invite another guess.
    with suppress(InvalidAnswer):
        transitions.valid_answer(record, answer, asked, "model")
    if not transcript_of(tool_context.session).user_spoke_since(record.id, asked):
        raise JobRefused("The user has not spoken since this question. Put it to them first.")
    try:
        await engine.resolve(record.id, answer, asked, "model")
    except InvalidAnswer:  # Its message lists the choices, which have not been screened.
        raise JobRefused(
            "The answer must be one of the question's choices, word for word."
        ) from None
    job = await Jobs(tool_context).get(record.id)
    return await _screened(job, tool_context) | {"answered": True}


async def keep_waiting(
    tool_context: ToolContext, seconds: float | None = None, say: str | None = None
) -> Response:
    """End your turn at a check-in that needs no action. Call it alone. It is silent unless you
    give `say`. `seconds` sets the next check-in.
    """
    if seconds is not None:
        try:
            seconds = float(seconds)
        except (TypeError, ValueError, OverflowError):
            seconds = 0
        if not 0 < seconds < float("inf"):
            raise JobError("seconds must be a number above zero, or left out.")
    backlog = Backlog(tool_context.session)
    await backlog.load()
    records = [job.record for job in backlog.followed()]
    if not records:
        raise JobError("No job is open, so there is nothing to wait for. Reply to the user.")
    waiting = [record for record in records if not record.final]
    response: Response = {"waiting_for": [record.id for record in waiting]}
    timed = [record for record in waiting if record.options.check_ins]
    if seconds and timed:
        engine = await _engine.get()
        at = clock.now() + seconds
        for record in timed:
            await engine.set_check_in(record.id, at)
        response["next_check_in_seconds"] = seconds
    if say and waiting:  # "Still working" would be untrue of a job that has just ended.
        response["said"] = str(say)
    tool_context.actions.skip_summarization = True
    return response


async def ask_user(question: str, tool_context: ToolContext) -> Response:
    """Ask the user something while a job is open; otherwise they may get no turn to answer. Call
    it alone.
    """
    if trees.is_step(tool_context.get_invocation_context()):
        raise JobError("You are a step of a larger task, and cannot reach the user. Decide alone.")
    if not str(question).strip():
        raise JobError("The question is empty.")
    tool_context.actions.skip_summarization = True
    return {"asked": str(question)}


async def _screened(
    job: Response, tool_context: ToolContext, offset: int | None = None
) -> Response:
    """A job's description, after the after-tool callbacks of the tool that started it."""
    about = {"name": job["name"], "args": _short_args(job), "state": job["state"]}
    payload = {key: value for key, value in _for_model(job).items() if key not in about}
    payload = await outcomes.with_findings(payload, tool_context)
    engine = await _engine.get()
    record = await engine.get(job["job_id"])
    screened = await screen_for_tool(tool_context, record, job["args"], payload)
    if offset is None:
        return long_results.cut(screened, record) | about
    return long_results.page(screened, record, offset) | about


def _for_model(job: Response) -> Response:
    """Leave out a `progress` of 0%, which a model takes to mean that the job is stuck."""
    return {key: value for key, value in job.items() if (key, value) != ("progress", "0%")}


def _short_args(job: Response) -> Any:
    return bounded(job["args"], 300)[0]


class _CompactTool(FunctionTool):
    def _get_declaration(self) -> types.FunctionDeclaration | None:
        """Leave out pydantic's titles and null defaults, which cost tokens in each request."""
        declaration = copy.deepcopy(super()._get_declaration())
        schema = declaration.parameters_json_schema if declaration else None
        if schema:
            for each in (schema, *schema["properties"].values()):
                each.pop("title", None)
                # `required` already shows that such an argument is optional.
                if each.get("default", ...) is None:
                    del each["default"]
                    each.update(each.pop("anyOf")[0])
        if declaration and declaration.description:
            declaration.description = " ".join(declaration.description.split())
        return declaration


def tool_of(function: Callable[..., Awaitable[Response]]) -> FunctionTool:
    """A tool that turns a `JobError` into a response with an `error`."""
    return _CompactTool(_with_errors_as_responses(function))


def _with_errors_as_responses(
    function: Callable[..., Awaitable[Response]],
) -> Callable[..., Awaitable[Response]]:
    @functools.wraps(function)
    async def wrapper(**args: Any) -> Response:
        try:
            return await function(**args)
        except (JobError, StoreUnavailable) as error:
            return {"error": one_line(str(error))}

    return wrapper


# They are wrapped once, since ADK then builds each one's declaration only once.
_JOB_FUNCTIONS = [
    _with_errors_as_responses(function)
    for function in (
        list_jobs,
        check_job,
        cancel_job,
        nudge_job,
        answer_job,
        keep_waiting,
        ask_user,
    )
]


class JobTools(BaseToolset):
    """`list_jobs`, `check_job`, `cancel_job`, `nudge_job`, `answer_job`, `keep_waiting` and
    `ask_user`.
    """

    def __init__(self, *, tool_filter: ToolPredicate | list[str] | None = None) -> None:
        super().__init__(tool_filter=tool_filter)
        self._tools = [_CompactTool(function) for function in _JOB_FUNCTIONS]

    @classmethod
    def from_config(cls, config: ToolArgsConfig, config_abs_path: str) -> Self:
        return cls(**config.model_dump())

    async def get_tools(self, readonly_context: ReadonlyContext | None = None) -> list[BaseTool]:
        tools: list[BaseTool] = [
            tool for tool in self._tools if self._is_tool_selected(tool, readonly_context)
        ]
        if readonly_context is None:
            return tools
        ctx = _adk.run_of(readonly_context)
        callers.note_run(ctx)
        if trees.is_live(ctx):
            # In a voice call, the text of these two would be shown but never spoken.
            return [tool for tool in tools if tool.name not in ("keep_waiting", "ask_user")]
        return tools
