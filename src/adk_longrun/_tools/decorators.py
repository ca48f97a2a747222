"""The decorators that turn a function into a tool that starts a job."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, overload

from google.adk.tools import ToolContext

from .._core.function import JobFunction, check_question
from .._core.limits import Limits
from .._core.policy import CheckIns, DefaultCheckIns
from .._engine.isolation.parent import is_importable
from .._engine.registry import registry
from .._execution.job import Job
from . import starting

Body = Callable[..., Any]
_CHECK_INS = DefaultCheckIns()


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
    per_tenant: int | None = None,
    hold_slot: bool = False,
    hint: str | None = None,
    name: str | None = None,
    prepare: Callable[[ToolContext], Any] | None = None,
    isolation: Literal["process"] | None = None,
    inline_seconds: float = 0,
    max_attempts: int = 3,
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
    per_tenant: int | None = None,
    hold_slot: bool = False,
    hint: str | None = None,
    name: str | None = None,
    prepare: Callable[[ToolContext], Any] | None = None,
    isolation: Literal["process"] | None = None,
    inline_seconds: float = 0,
    max_attempts: int = 3,
) -> Tool | Callable[[Body], Tool]:
    """Run a function, sync or async, as a durable job. Wrap it in `LongRunningFunctionTool`.

    Args:
        expected_seconds: How long it usually takes. No check-in comes before that.
        milestones: The percentages at which the model gets a turn.
        check_ins: When a quiet job earns the model a turn, or None for never. With neither this
            nor `expected_seconds`, that goes by how long its recent jobs have taken.
        deadline_seconds: The job fails, and its body is stopped, this long after the call.
        restartable: Whether it is safe to run the body again, from its top, after a crash.
        concurrency: How many may run at once, across all processes. The rest queue.
        per_tenant: How many of one tenant's jobs may run at once. See `configure(tenant=)`.
        hold_slot: Whether a job counts against those two until it ends, even while it waits.
        hint: Advice in plain words, shown to the model with the first check-in.
        name: Its identity in the store. A closure or a bound method needs one to be
            restartable, or to run on a worker.
        prepare: A function of the `ToolContext`, run in the turn. Its value is `job.context`.
        isolation: "process" runs the body in a child process, which a cancel kills. It needs
            Linux or macOS.
        inline_seconds: A job that ends this soon gives its result as the first response.
        max_attempts: How many runs a restartable job gets, if each one ends in a crash.
    """

    def decorate(body: Body) -> Tool:
        function = JobFunction(
            body=body,
            handle=Job,
            stored_name=name,
            remote=getattr(body, "remote", None),
            prepare=prepare,
            isolation=isolation,
            inline_seconds=inline_seconds,
            max_attempts=max_attempts,
            expected_seconds=expected_seconds,
            milestones=tuple(milestones),
            check_ins=check_ins,
            deadline_seconds=deadline_seconds,
            restartable=restartable,
            limits=Limits.checked(concurrency, per_tenant, hold_slot),
            hint=hint,
        )
        if isolation and not is_importable(body):
            raise TypeError(
                f'{function.name} cannot have isolation="process", because a child process could '
                "not import it. Define it at the top level of a module."
            )
        return as_tool(function)

    return decorate if func is None else decorate(func)


def person_task(
    *,
    choices: Sequence[str] | None = None,
    expires_seconds: float | None = None,
    default: Any = None,
    check_ins: CheckIns | None = _CHECK_INS,
    hint: str | None = None,
    operator_only: bool = True,
) -> Callable[[Body], Tool]:
    """Make a job that is `pending` until a person answers it. The function returns the question.

    Args:
        choices: The answers that are accepted. Without it, any JSON is.
        expires_seconds: How long the person has.
        default: The answer if they miss that. Without it, the job fails.
        check_ins: When the silence earns the model a turn, or None for never.
        hint: Advice in plain words, shown to the model with the first check-in.
        operator_only: False lets the conversation's own user answer, as a response to the call.
    """
    question = check_question(choices, expires_seconds, default, operator_only)

    def decorate(body: Body) -> Tool:
        function = JobFunction(
            body=body,
            handle=Job,
            question=question,
            deadline_seconds=expires_seconds,
            check_ins=check_ins,
            hint=hint,
        )
        if function.parameters.for_job:
            raise TypeError(f"{function.name} only words a question, so it cannot take a Job.")
        return as_tool(function)

    return decorate


def as_tool(function: JobFunction) -> Tool:
    registry.add(function)

    @functools.wraps(function.body)
    async def start(*positional: Any, tool_context: Any = None, **args: Any) -> Any:
        if positional or tool_context is None:
            raise TypeError(
                f"{function.name} starts a job, which only an agent's tool call can do. "
                f"To run its body, call {function.name}.__wrapped__(...)."
            )
        return await starting.start(function, args, tool_context)

    # ADK builds the declaration from these, so the `Job` parameter is hidden from the model.
    context = inspect.Parameter(
        "tool_context", inspect.Parameter.KEYWORD_ONLY, annotation=ToolContext
    )
    parameters = [*function.parameters.declared, context]
    start.__annotations__ = {each.name: each.annotation for each in parameters}
    vars(start).update(__signature__=inspect.Signature(parameters), job_function=function)
    return start
