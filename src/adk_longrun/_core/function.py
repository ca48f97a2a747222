"""A decorated function: its options, and the checks on its arguments."""

import inspect
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pydantic

from .errors import JobError
from .identity import is_closure, new_instance, qualified_name
from .limits import require_positive
from .options import JobOptions
from .record import Question, StoredOptions
from .redaction import scrub
from .stored import Stored
from .text import MAX_SHOWN_CHARS, printable
from .values import dump, resolve_hints, to_bytes

MAX_ARGS_BYTES = 1 << 20
_TOPIC = re.compile(r"[\w.:/-]{1,100}")


class Private(Stored):
    """The inputs of a job that listings do not show: its context, secrets and defaults."""

    #: The real values of the arguments that are listed in another form, such as secrets.
    given: dict[str, Any] = {}  # noqa: RUF012  (pydantic copies a default)
    #: The defaults as they were at the call, so that a deploy does not change a queued job.
    defaults: dict[str, Any] = {}  # noqa: RUF012
    context: Any = None
    #: Whether `given` holds every argument. The listed ones are then only for display.
    is_complete: bool = False


class Parameters:
    """The parameters of a body. `handle` is the class that marks the one for its `Job`."""

    def __init__(self, body: Callable[..., Any], handle: type) -> None:
        self._name = name = body.__name__
        self.for_job: str | None = None
        self.for_model: dict[str, inspect.Parameter] = {}
        signature = inspect.signature(body)
        # The return annotation is left out, since it may name a type that only a checker imports.
        annotations = {name: each.annotation for name, each in signature.parameters.items()}
        hints = resolve_hints(body, annotations, {handle.__name__: handle})
        for key, parameter in signature.parameters.items():
            hint = hints.get(key, Any)
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"{name} must take its arguments by name, unlike {parameter}.")
            if key in ("self", "cls") and not self.for_model and "." in body.__qualname__:
                raise TypeError(
                    f"{name} is a method. Decorate it once it has an object, as in "
                    f'long_running(instance.{name}, name="a name for that object").'
                )
            if key == "tool_context" or getattr(hint, "__module__", "").startswith("google.adk"):
                raise TypeError(
                    f"{name} cannot take {key}: a job outlives the turn that started it. "
                    "Read what it needs in prepare=, and use job.context."
                )
            if hint in (handle, handle | None):
                self.for_job = key
            else:
                self.for_model[key] = parameter.replace(
                    annotation=hint, kind=parameter.KEYWORD_ONLY
                )

    @property
    def declared(self) -> list[inspect.Parameter]:
        """The parameters that the model sees.

        One with an underscore and a default is hidden, and only `job.start_over` sets it.
        """
        every = self.for_model.values()
        return [each for each in every if each.name[0] != "_" or each.default is each.empty]

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_adapters"}

    @cached_property
    def _adapters(self) -> dict[str, pydantic.TypeAdapter[Any]]:
        return {name: pydantic.TypeAdapter(p.annotation) for name, p in self.for_model.items()}

    def parse(self, args: dict[str, Any]) -> dict[str, Any]:
        """Check arguments against the signature, and return the values that the body takes."""
        values = {}
        problems = []
        for name in args.keys() - self.for_model.keys():
            valid = ", ".join(each.name for each in self.declared)
            problems.append(f"{name}: no such argument (valid: {valid})")
        for name, parameter in self.for_model.items():
            if name in args and not (args[name] is None and parameter.default is None):
                try:
                    values[name] = self._adapters[name].validate_python(args[name])
                except pydantic.ValidationError as error:
                    problems += [_describe(name, each) for each in error.errors()[:5]]
            elif parameter.default is parameter.empty:
                problems.append(f"{name}: this argument is required")
        if problems:
            raise JobError(f"Invalid arguments for {self._name}. {'; '.join(problems)}.")
        return values

    def store(self, args: dict[str, Any], raw: dict[str, Any]) -> tuple[dict[str, Any], Private]:
        """The arguments as listings show them, and the rest of what `load` needs.

        `raw` is the model's own JSON. It is kept wherever it gives the value that the tool was
        passed, since a value does not always survive being dumped.
        """
        listed = {}
        given = {}
        defaults = {}
        values = self.parse({name: raw[name] for name in raw.keys() - self.for_model} | args)
        for name, parameter in self.for_model.items():
            adapter = self._adapters[name]
            value = values.get(name, parameter.default)
            # Defaults are not listed, so that a call is the same with or without them.
            if name in values and value != parameter.default:
                listed[name] = adapter.dump_python(value, mode="json", by_alias=True)
                options = [listed[name], *([raw[name]] if name in raw else [])]
                exact = next(
                    (each for each in options if _round_trips(adapter, each, value)), _NOTHING
                )
                if exact is not listed[name]:
                    given[name] = dump(adapter, value) if exact is _NOTHING else exact
                if parameter not in self.declared:
                    given[name] = given.get(name, listed.pop(name))
            else:
                with suppress(ValueError):  # A default that is not JSON stays with the code.
                    stored = dump(adapter, value)
                    if _round_trips(adapter, stored, value):
                        to_bytes(stored)
                        defaults[name] = stored
        try:
            size = len(to_bytes(listed | given))
        except ValueError as error:
            raise JobError(f"Invalid arguments for {self._name}: {error}.") from None
        if size > MAX_ARGS_BYTES:
            raise JobError(f"The arguments are {size:,} bytes; the limit is {MAX_ARGS_BYTES:,}.")
        return listed, Private(given=given, defaults=defaults)

    def load(self, listed: dict[str, Any], private: Private) -> dict[str, Any]:
        defaults = {
            name: value
            for name, value in private.defaults.items()
            if name in self.for_model and not self._is_default(name, value)
        }
        return self.parse(defaults | ({} if private.is_complete else listed) | private.given)

    def _is_default(self, name: str, stored: Any) -> bool:
        """Whether this is still the default. The body then gets its own default object."""
        return _round_trips(self._adapters[name], stored, self.for_model[name].default)


_NOTHING = object()


def _round_trips(adapter: pydantic.TypeAdapter[Any], stored: Any, value: Any) -> bool:
    try:
        return bool(adapter.validate_python(stored) == value)
    except ValueError:
        return False


def _describe(name: str, problem: Any) -> str:
    where = ".".join(map(str, [name, *problem["loc"]]))
    return f"{where}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}"


def check_question(
    choices: Collection[str] | None, expires_seconds: Any, default: Any, operator_only: bool
) -> Question:
    """Check the options of a question, and return it with no text yet."""
    if isinstance(choices, str) or not all(isinstance(each, str) for each in choices or ()):
        raise TypeError(f"choices must be a list of answers, each a string, not {choices!r}.")
    to_bytes(default)  # It is stored, so refuse now what cannot be.
    if expires_seconds is not None:
        require_positive("expires_seconds", expires_seconds)
    elif default is not None:
        raise ValueError("A default is the answer on expiry, so it needs expires_seconds.")
    if default is not None and choices and default not in choices:
        raise ValueError(f"The default {default!r} is not one of the choices {choices!r}.")
    return Question(
        id="q1",
        text="",
        choices=list(choices) if choices else None,
        default=default,
        operator_only=bool(operator_only),
    )


def check_topic(topic: object) -> None:
    if topic is not None and not (isinstance(topic, str) and _TOPIC.fullmatch(topic)):
        raise ValueError(
            f"A topic must be 1 to 100 letters, digits or the signs _ . : / -, not {topic!r:.120}."
        )


def word_question(text: str) -> str:
    """Mask a question.

    A long one is refused, not cut, since a person must see all that they approve.
    """
    if not 0 < len(text.strip()) <= MAX_SHOWN_CHARS:
        raise JobError(
            f"A question must have 1 to {MAX_SHOWN_CHARS:,} characters, not {len(text):,}."
        )
    return printable(scrub(text.strip(), wide=False))


@dataclass(kw_only=True, eq=False)
class JobFunction:
    """A body with its options."""

    body: Callable[..., Any]
    #: The class `Job`, which this layer cannot import.
    handle: type
    options: JobOptions = field(default_factory=JobOptions)
    #: For an adapter: its address and credentials. Its steps stand for a task that runs there, so
    #: a retry keeps none of them.
    remote: object = field(default=None, repr=False)
    #: For a person's task, its question without the words, which the body supplies.
    question: Question | None = None

    #: Tells this object from any other, in any process.
    instance: str = field(init=False, default_factory=new_instance)
    parameters: Parameters = field(init=False)
    #: Whether its name fits other functions too, so that only this process can run its jobs.
    is_local: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        if not inspect.isroutine(self.body):
            raise TypeError(f"Expected a function, not {self.body!r}. Give options by keyword.")
        if inspect.isgeneratorfunction(self.body) or inspect.isasyncgenfunction(self.body):
            raise TypeError(f"{self.name} is a generator. Use job.report() and return a result.")
        self.parameters = Parameters(self.body, self.handle)
        if not (self.options.name or self.question) and is_closure(self.body):
            self.make_local()

    def __deepcopy__(self, memo: object) -> "JobFunction":
        """A deep copy of an agent shares it, as it does any function."""
        return self

    def make_local(self) -> None:
        if self.options.restartable:
            raise TypeError(
                f"{self.name} is a closure or a bound method, so after a restart nothing would "
                "tell it from another made by the same code. Name it, with what makes it differ: "
                f'long_running(restartable=True, name="{self.name} for acme").'
            )
        self.is_local = True

    @cached_property
    def key(self) -> str:
        """Its name in the store."""
        return self.options.name or qualified_name(self.body)

    @property
    def name(self) -> str:
        return self.body.__name__

    def stored_options(self) -> StoredOptions:
        return self.options.stored().but(
            for_person=self.question is not None, retries_afresh=self.remote is not None
        )
