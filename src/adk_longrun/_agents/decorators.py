"""The decorators that turn a function into a tool that starts a job."""

import asyncio
import functools
import inspect
import json
import secrets
from collections.abc import Callable, Sequence
from typing import Any, Protocol, overload

from google.adk.tools import ToolContext

from .. import _runtime
from .._delivery.ledger import scope_of
from .._model import clock
from .._model.errors import JobError, StoreUnavailable
from .._model.policy import CheckIns
from .._model.record import Progress, Record
from .._model.text import one_line
from .._runtime.board import Board
from .._runtime.function import JobFunction

Body = Callable[..., Any]
_CHECK_INS = CheckIns()


class Tool(Protocol):
    """A decorated function. Calling it starts a job; `__wrapped__` is the bare body."""

    __name__: str
    __wrapped__: Body

    async def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Any]: ...


@overload
def long_running(func: Body, /) -> Tool: ...
@overload
def long_running(
    *,
    expected_seconds: float | None = None,
    milestones: Sequence[float] = (50,),
    check_ins: CheckIns | None = _CHECK_INS,
    deadline_seconds: float | None = None,
    restartable: bool = False,
    concurrency: int | None = None,
    hint: str | None = None,
) -> Callable[[Body], Tool]: ...
def long_running(
    func: Body | None = None,
    /,
    *,
    expected_seconds: float | None = None,
    milestones: Sequence[float] = (50,),
    check_ins: CheckIns | None = _CHECK_INS,
    deadline_seconds: float | None = None,
    restartable: bool = False,
    concurrency: int | None = None,
    hint: str | None = None,
) -> Tool | Callable[[Body], Tool]:
    """Run a function, sync or async, as a durable job. Wrap it in `LongRunningFunctionTool`.

    Args:
        expected_seconds: How long it usually takes. No check-in comes before that.
        milestones: The percentages at which the model gets a turn.
        check_ins: When a quiet job earns the model a turn, or None for never.
        deadline_seconds: The job fails, and its body is stopped, this long after the call.
        restartable: Whether it is safe to run the body again, from its top, after a crash.
        concurrency: How many may run at once, across all processes. The rest queue.
        hint: Advice in plain words, shown to the model with each check-in.
    """

    def decorate(body: Body) -> Tool:
        function = JobFunction(
            body=body,
            expected_seconds=expected_seconds,
            milestones=tuple(milestones),
            check_ins=check_ins,
            deadline_seconds=deadline_seconds,
            restartable=restartable,
            concurrency=concurrency,
            hint=hint,
        )
        return _tool(function)

    return decorate if func is None else decorate(func)


def person_task(
    *,
    choices: Sequence[str] | None = None,
    expires_seconds: float | None = None,
    default: Any = None,
    check_ins: CheckIns | None = _CHECK_INS,
    hint: str | None = None,
) -> Callable[[Body], Tool]:
    """Make a job that is `pending` until a person answers it. The function returns the question.

    Args:
        choices: The answers that are accepted. Without it, any JSON is.
        expires_seconds: How long the person has.
        default: The answer if they miss that. Without it, the job fails.
        check_ins: When the silence earns the model a turn, or None for never.
        hint: Advice in plain words, shown to the model with each check-in.
    """
    if isinstance(choices, str):
        raise TypeError(f"choices must be a list of answers, not the string {choices!r}.")
    json.dumps(default, allow_nan=False)  # It is stored, so refuse now what cannot be.
    if default is not None and expires_seconds is None:
        raise ValueError("A default is the answer on expiry, so it needs expires_seconds.")
    if default is not None and choices and default not in choices:
        raise ValueError(f"The default {default!r} is not one of the choices {choices!r}.")

    def decorate(body: Body) -> Tool:
        function = JobFunction(
            body=body,
            for_person=True,
            choices=list(choices) if choices else None,
            deadline_seconds=expires_seconds,
            default=default,
            check_ins=check_ins,
            hint=hint,
        )
        if function.job_parameter:
            raise TypeError(f"{function.name} only words a question, so it cannot take a Job.")
        return _tool(function)

    return decorate


def _tool(function: JobFunction) -> Tool:
    @functools.wraps(function.body)
    async def start(*positional: Any, tool_context: Any = None, **args: Any) -> dict[str, Any]:
        if positional or tool_context is None:
            raise TypeError(
                f"{function.name} starts a job, which only an agent's tool call can do. "
                f"To run its body, call {function.name}.__wrapped__(...)."
            )
        try:
            return await _start(function, args, tool_context)
        except (JobError, StoreUnavailable) as error:
            return {"error": one_line(str(error))}

    # ADK builds the declaration from these, so the `Job` parameter is hidden from the model.
    context = inspect.Parameter(
        "tool_context", inspect.Parameter.KEYWORD_ONLY, annotation=ToolContext
    )
    parameters = [*function.parameters.values(), context]
    start.__annotations__ = {each.name: each.annotation for each in parameters}
    vars(start).update(__signature__=inspect.Signature(parameters), job_function=function)
    return start


async def _start(
    function: JobFunction, args: dict[str, Any], context: ToolContext
) -> dict[str, Any]:
    scope, call_id = scope_of(context.session), context.function_call_id or ""
    unknown = {
        name: value
        for name, value in _as_called(context).items()
        if name not in function.parameters
    }
    new = function.new_record(scope, call_id, unknown | args, clock.now())
    new.seal = secrets.token_hex(16)
    if function.for_person:
        new.state, new.progress = "pending", Progress(message=await _question(function, new))
    board = Board.of(scope)
    engine = await _runtime.serving(board)
    record = await engine.call(engine.start, new)
    payload = record.payload(clock.now())
    if record.id != new.id:
        payload["message"] = (
            f"The same job was open already; this call joined it. {payload['message']}"
        )
    elif not function.for_person:
        payload["message"] = "Started. Progress and the result will arrive by themselves."
    return payload


def _as_called(context: ToolContext) -> dict[str, Any]:
    """The model's own arguments. ADK drops those it does not know, which would hide a typo."""
    for event in reversed(context.session.events):
        for call in event.get_function_calls():
            if call.id == context.function_call_id:
                return call.args or {}
    return {}


async def _question(function: JobFunction, record: Record) -> str:
    question = await asyncio.to_thread(function.body, **function.parse(record.args))
    return str(await question if inspect.isawaitable(question) else question)
