"""What an agent's tools take: turns typed values into arguments, and finds the missing ones."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jsonschema
from google.genai import types
from referencing import Registry
from referencing.exceptions import Unresolvable

from ._syntax import ITEM, Command, Mistake, choice_in, is_quoted, unquote

#: The values that an argument takes: a list, a function that gives one, or a pattern.
Choices = Sequence[str] | Callable[[], Sequence[str]] | re.Pattern[str]
Schema = dict[str, Any]

_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_IN_WORDS = {
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "array": "a list",
    "object": "a JSON object",
    "string": "text",
}


class Tools:
    """The tools of one request, with what the author has said of their arguments."""

    def __init__(
        self,
        declarations: Mapping[str, types.FunctionDeclaration],
        choices: Mapping[str, Choices],
        required: Mapping[str, Callable[[], bool]],
        examples: Mapping[str, str],
    ) -> None:
        self.examples = examples
        self.descriptions = {name: each.description or "" for name, each in declarations.items()}
        self._schemas = {name: _schema_of(each) for name, each in declarations.items()}
        self._choices = dict(choices)
        self._required = required

    def __contains__(self, name: str) -> bool:
        return name in self._schemas

    def arguments(self, tool: str) -> dict[str, Schema]:
        return dict(self._schemas.get(tool, {}).get("properties") or {})

    def required(self, tool: str) -> list[str]:
        return list(self._schemas.get(tool, {}).get("required") or ())

    def missing(self, command: Command) -> list[str]:
        absent = [name for name in self.arguments(command.name) if name not in command.args]
        return [
            name
            for name in absent
            if name in self.required(command.name)
            or (name in self._required and self._required[name]())
        ]

    def choices(self, tool: str, name: str) -> list[str]:
        given = self._choices.get(name)
        if callable(given):
            given = self._choices[name] = given()
        if given is not None and not isinstance(given, re.Pattern):
            return list(given)
        forms = self._forms(tool, self.arguments(tool).get(name, {}))
        listed = [form["const"] for form in forms if "const" in form]
        listed += [value for form in forms for value in form.get("enum", ())]
        return [str(value) for value in listed if value is not None]

    def pattern(self, name: str) -> re.Pattern[str] | None:
        given = self._choices.get(name)
        return given if isinstance(given, re.Pattern) else None

    def kinds(self, tool: str, name: str) -> set[str]:
        return self._kinds(tool, self.arguments(tool).get(name, {}))

    def is_free(self, tool: str, name: str) -> bool:
        """Whether any words at all would pass for this argument's value."""
        kinds = self.kinds(tool, name)
        takes_text = not kinds or bool(kinds & {"string", "array"})
        return takes_text and not (self.choices(tool, name) or self.pattern(name))

    def typed(self, command: Command) -> Command:
        """The command with values of the right types. Raises a `Mistake` that names a wrong one."""
        if command.name not in self:
            return Command(command.name, {k: unquote(v) for k, v in command.args.items()})
        args = {name: self.value(command.name, name, text) for name, text in command.args.items()}
        return Command(command.name, args)

    def value(self, tool: str, name: str, typed: str) -> Any:
        schema = self.arguments(tool).get(name)
        if schema is None:
            raise Mistake(f"{tool} has no argument {name}.", tool)
        try:
            value = self._converted(tool, schema, typed)
        except (ValueError, RecursionError):
            wanted = self.in_words(tool, name)
            raise Mistake(f'{name} must be {wanted}, not "{unquote(typed)[:60]}".', tool) from None
        root = jsonschema.Draft202012Validator(self._schemas[tool], registry=Registry())
        with suppress(Unresolvable):  # The tool itself will judge it.
            for error in root.evolve(schema=schema).iter_errors(value):
                cause = jsonschema.exceptions.best_match([error])
                raise Mistake(f"{name} is wrong: {cause.message[:200]}.", tool)
        return value

    def strict_value(self, tool: str, name: str, typed: str) -> Any:
        """A value from a phrase or an answer, which must also be one of the author's choices."""
        choices = self.choices(tool, name)
        pattern = self.pattern(name)
        choice = choice_in(typed, choices)
        if (choices and not choice) or (pattern and not pattern.fullmatch(unquote(typed))):
            raise Mistake(f'"{unquote(typed)[:60]}" is not a valid {name}.', tool)
        if tool not in self:
            return choice or unquote(typed)
        if choice and "string" in self.kinds(tool, name):
            return choice
        return self.value(tool, name, choice or typed)

    def in_words(self, tool: str, name: str) -> str:
        kinds = self.kinds(tool, name)
        return " or ".join(words for kind, words in _IN_WORDS.items() if kind in kinds) or "text"

    def usage(self, tool: str) -> str:
        words = [tool]
        for name in self.arguments(tool):
            is_fixed = not callable(self._choices.get(name))  # Help must work with a source down.
            choices = self.choices(tool, name) if is_fixed else []
            kind = "|".join(sorted(self.kinds(tool, name))).replace("string", "text") or "text"
            word = f"{name}={'|'.join(choices) if 0 < len(choices) <= 6 else kind.upper()}"
            word = word.replace("=ARRAY", "=LIST")
            words.append(word if name in self.required(tool) else f"[{word}]")
        return " ".join(words)

    def _converted(self, tool: str, schema: Schema, typed: str) -> Any:
        kinds = self._kinds(tool, schema)
        forms = self._forms(tool, schema)
        text = unquote(typed)
        takes_text = not kinds or "string" in kinds
        if takes_text and (is_quoted(typed) or kinds == {"string"}):
            listed = [each for form in forms for each in form.get("enum", ())]
            return choice_in(text, [each for each in listed if isinstance(each, str)]) or text
        if "boolean" in kinds and text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        if kinds & {"integer", "number"} and re.fullmatch(r"[+-]?\d+", text):
            return int(text)
        with suppress(ValueError):
            if "number" in kinds and math.isfinite(float(text)):
                return float(text)
        if not kinds or (kinds & {"array", "object"} and typed.startswith(("[", "{"))):
            with suppress(ValueError):
                return json.loads(typed, parse_constant=_refuse)
        if "array" in kinds:
            item: Schema = next((form["items"] for form in forms if form.get("items")), {})
            inside = typed[1:-1] if typed.startswith("[") and typed.endswith("]") else typed
            if re.sub(r"[\s,]", "", ITEM.sub("", inside)):
                raise ValueError(typed)
            return [self._converted(tool, item, each) for each in ITEM.findall(inside)]
        if takes_text:
            return text
        raise ValueError(typed)

    def _kinds(self, tool: str, schema: Schema) -> set[str]:
        kinds: set[str] = set()
        for form in self._forms(tool, schema):
            kind = form.get("type", [])
            kinds.update([kind] if isinstance(kind, str) else kind)
        return kinds - {"null"}

    def _forms(self, tool: str, schema: Schema) -> list[Schema]:
        """The alternatives of a union, with references followed."""
        if not isinstance(schema, dict):
            return []
        definitions = self._schemas.get(tool, {}).get("$defs", {})
        schema = definitions.get(str(schema.get("$ref")).rpartition("/")[2], schema)
        options = schema.get("anyOf") or schema.get("oneOf") or ()
        return [form for each in options for form in self._forms(tool, each)] or [schema]


def _schema_of(declaration: types.FunctionDeclaration) -> Schema:
    if declaration.parameters:
        schema = declaration.parameters.json_schema
        return schema.model_dump(mode="json", by_alias=True, exclude_none=True)
    return declaration.parameters_json_schema or {}


def _refuse(constant: str) -> None:
    raise ValueError(constant)
