"""A decorated function: its options, its argument checks, and the registry that finds it."""

import inspect
import json
import sys
import typing
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pydantic

from .._model.errors import JobError
from .._model.policy import CheckIns, require_positive
from .._model.record import Record, Scope, new_job_id
from .job import Job

MAX_ARGS_BYTES = 1 << 20

registry: dict[str, "JobFunction"] = {}


@dataclass(kw_only=True, eq=False)
class JobFunction:
    body: Callable[..., Any]
    expected_seconds: float | None = None
    milestones: tuple[float, ...] = ()
    check_ins: CheckIns | None = None
    deadline_seconds: float | None = None
    restartable: bool = False
    concurrency: int | None = None
    hint: str | None = None
    for_person: bool = False
    choices: list[str] | None = None
    default: Any = None

    key: str = field(init=False)
    job_parameter: str | None = field(init=False, default=None)
    parameters: dict[str, inspect.Parameter] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self._check_options()
        self._read_signature()
        self.key = _unique_key(self.body)
        registry[self.key] = self

    @property
    def name(self) -> str:
        return self.body.__name__

    def _check_options(self) -> None:
        for option in ("expected_seconds", "deadline_seconds", "concurrency"):
            if (value := getattr(self, option)) is not None:
                require_positive(option, value)
        if not isinstance(self.concurrency, int | None):
            raise ValueError(f"concurrency must be a whole number, not {self.concurrency!r}.")
        if not all(isinstance(each, int | float) and 0 < each < 100 for each in self.milestones):
            raise ValueError(f"milestones must be above 0 and below 100, not {self.milestones!r}.")
        if not isinstance(self.check_ins, CheckIns | None):
            raise TypeError(f"check_ins must be a CheckIns or None, not {self.check_ins!r}.")
        if not inspect.isroutine(self.body):
            raise TypeError(f"Expected a function, not {self.body!r}. Give options by keyword.")
        if inspect.isgeneratorfunction(self.body) or inspect.isasyncgenfunction(self.body):
            raise TypeError(f"{self.name} is a generator. Use job.report() and return a result.")

    def _read_signature(self) -> None:
        hints = typing.get_type_hints(self.body, localns={"Job": Job}, include_extras=True)
        for name, parameter in inspect.signature(self.body).parameters.items():
            hint = hints.get(name, Any)
            kinds = (hint, *typing.get_args(hint)) if hint == (Job | None) else (hint,)
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"{self.name} must take its arguments by name, unlike {parameter}.")
            if name == "tool_context" or getattr(hint, "__module__", "").startswith("google.adk"):
                raise TypeError(
                    f"{self.name} cannot take {name}: a job outlives the turn that started it. "
                    "Pass what it needs as JSON arguments."
                )
            if Job in kinds:
                self.job_parameter = name
            else:
                self.parameters[name] = parameter.replace(
                    annotation=hint, kind=parameter.KEYWORD_ONLY
                )

    @cached_property
    def _adapters(self) -> dict[str, pydantic.TypeAdapter[Any]]:
        return {name: pydantic.TypeAdapter(p.annotation) for name, p in self.parameters.items()}

    def parse(self, args: dict[str, Any]) -> dict[str, Any]:
        """Check arguments against the signature, and return the values that the body takes."""
        values, problems = {}, []
        for name in args.keys() - self.parameters.keys():
            problems.append(f"{name}: no such argument (valid: {', '.join(self.parameters)})")
        for name, parameter in self.parameters.items():
            if name in args and not (args[name] is None and parameter.default is None):
                try:
                    values[name] = self._adapters[name].validate_python(args[name])
                except pydantic.ValidationError as error:
                    problems += [_describe(name, each) for each in error.errors()[:5]]
            elif parameter.default is parameter.empty:
                problems.append(f"{name}: this argument is required")
        if problems:
            raise JobError(f"Invalid arguments for {self.name}. {'; '.join(problems)}.")
        return values

    def new_record(self, scope: Scope, call_id: str, args: dict[str, Any], now: float) -> Record:
        # Defaults are left out, so that a call is the same with or without them.
        stored = {
            name: self._adapters[name].dump_python(value, mode="json", by_alias=True)
            for name, value in self.parse(args).items()
            if value != self.parameters[name].default
        }
        try:
            size = len(json.dumps(stored, allow_nan=False))
        except ValueError as error:
            raise JobError(f"Invalid arguments for {self.name}: {error}.") from None
        if size > MAX_ARGS_BYTES:
            raise JobError(f"The arguments are {size:,} bytes; the limit is {MAX_ARGS_BYTES:,}.")
        return Record(
            id=new_job_id(),
            scope=scope,
            function=self.key,
            name=self.name,
            args=stored,
            calls=[call_id],
            created_at=now,
            restartable=self.restartable,
            expected_seconds=self.expected_seconds,
            deadline_seconds=self.deadline_seconds,
            check_ins=asdict(self.check_ins) if self.check_ins else None,
            hint=self.hint,
            choices=self.choices,
            default=self.default,
        )


def _describe(name: str, problem: Any) -> str:
    where = ".".join(map(str, [name, *problem["loc"]]))
    return f"{where}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}"


def _unique_key(body: Callable[..., Any]) -> str:
    """A name that means the same function in every process that has this code."""
    module = body.__module__
    if module == "__main__":
        module = Path(getattr(sys.modules[module], "__file__", module)).stem
    key = name = f"{module}.{body.__qualname__}"
    # A reloaded module replaces its functions. Those that one factory makes are numbered.
    number = 1
    while key in registry and ("<locals>" in name or inspect.ismethod(body)):
        number += 1
        key = f"{name}#{number}"
    return key
