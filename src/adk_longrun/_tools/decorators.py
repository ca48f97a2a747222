"""The decorators that turn a function into a tool that starts a job."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, overload

from google.adk.tools import ToolContext

from .._core.function import JobFunction, check_question
from .._core.options import JobOptions
from .._core.policy import CheckIns
from .._engine.isolation.parent import is_importable
from .._engine.registry import registry
from .._execution.job import Job
from . import starting

Body = Callable[..., Any]
P = ParamSpec("P")


class Tool(Protocol):
    """A decorated function. Calling it starts a job; `__wrapped__` is the bare body."""

    __name__: str
    __wrapped__: Body

    async def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Any]: ...


class _Decorator(Protocol[P]):
    """The type of `long_running`, which can be used with or without its options `P`."""

    @overload
    def __call__(self, func: Body, /, *_: P.args, **options: P.kwargs) -> Tool: ...
    @overload
    def __call__(self, *_: P.args, **options: P.kwargs) -> Callable[[Body], Tool]: ...


def _with_keywords_of(options: Callable[P, JobOptions]) -> Callable[[Body], _Decorator[P]]:
    """Show the fields of `JobOptions` as a function's keywords, to type checkers and to `help`."""

    def declare(function: Any) -> Any:
        signature = inspect.signature(function)
        keywords = inspect.signature(options).parameters.values()
        parameters = [signature.parameters["func"], *keywords]
        function.__signature__ = signature.replace(parameters=parameters)
        return function

    return declare


@_with_keywords_of(JobOptions)
def long_running(func: Body | None = None, /, **options: Any) -> Tool | Callable[[Body], Tool]:
    """Run a function, sync or async, as a durable job. Wrap it in `LongRunningFunctionTool`.

    The options, such as `restartable=True` or `concurrency=5`, are described in the manual's
    reference and in `JobOptions`, which declares them.
    """
    checked = JobOptions(**options)

    def decorate(body: Body) -> Tool:
        remote = getattr(body, "remote", None)
        function = JobFunction(body=body, handle=Job, options=checked, remote=remote)
        if checked.isolation and not is_importable(body):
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
    check_ins: CheckIns | None = JobOptions.check_ins,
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
    options = JobOptions(deadline_seconds=expires_seconds, check_ins=check_ins, hint=hint)

    def decorate(body: Body) -> Tool:
        function = JobFunction(body=body, handle=Job, options=options, question=question)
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
