"""Puts another party's question to a person, so that they see who asks and can always say no.

`ask` is `job.ask`, or works like it. `who` is our own name for the party, such as "The agent
billing". The party's words are quoted, so that they cannot pass for ours.
"""

import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jsonschema
import pydantic
import referencing.exceptions
from google.genai import types

from .. import _adk
from .._core.errors import JobError

Ask = Callable[[str, Sequence[str] | None], Awaitable[Any]]

_YES_NO = ("yes", "no")
_DECLINE = "decline"
_REFUSAL = re.compile(r"\W*(no\W+)?((i|we) )?(decline|refuse)(d?\W*$|[,.;:!]| to\b)", re.IGNORECASE)
_TYPES: dict[str, Any] = {
    "integer": int,
    "number": pydantic.FiniteFloat,
    "array": list,
    "object": dict,
}
_LIMITS = (
    *("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "minItems", "maxItems"),
)


class Declined(JobError):
    """The person would not give what was asked for."""


async def confirm(
    ask: Ask, who: str, action: str, arguments: Any, hint: str = "", payload: Any = None
) -> dict[str, Any]:
    """Ask for a confirmation, and give the response that ADK expects. Only a yes approves.

    `payload` is what the tool expects back. It may be a blank form, so the person can change it.
    """
    says = f" It says: {_quoted(hint)}" if hint else ""
    wants = f"{who} wants to run {_quoted(action)} with {_quoted(arguments)}.{says}"
    if payload is None:
        return {"confirmed": await ask(f"{wants} Allow it?", _YES_NO) == "yes"}
    choices = (*_YES_NO, "change") if isinstance(payload, dict) else _YES_NO
    with suppress(Declined):
        while True:
            given = await ask(f"{wants} Allow it, and send it {_quoted(payload)}?", choices)
            if given == "yes":
                return {"confirmed": True, "payload": payload}
            if given != "change":
                break
            change = f"What shall {_quoted(action)} get in place of {_quoted(payload)}?"
            payload = await _ask_for_field(ask, who, change, {"type": "object"})
    return {"confirmed": False}


def for_a_person(hint: str) -> str:
    """Drop ADK's default hint for a confirmation, which is written for client developers."""
    return "" if "FunctionResponse" in hint else hint


async def request_input(
    ask: Ask, who: str, message: str, schema: Mapping[str, Any] | None = None
) -> Any:
    """A value of the JSON schema's type, or any answer without one. Raises `Declined`."""
    question = f"{who} asks: {_quoted(message)}"
    schema = schema or {}
    if "properties" not in schema:
        return await _ask_for_field(ask, who, question, schema)
    fields = schema["properties"] or {}
    form = {}
    for name in schema.get("required") or fields:
        field = fields.get(name, {})
        label = field.get("description") or field.get("title") or name
        form[name] = await _ask_for_field(ask, who, f"{question} Field: {_quoted(label)}.", field)
    # Free text may be a refusal in any words, so such a form needs a yes before it is sent.
    if not form or any(_is_free_text(fields.get(name, {})) for name in form):
        last = f"{question} Agree, and send {_quoted(form)}?" if form else f"{question} Agree?"
        if await ask(last, _YES_NO) != "yes":
            raise _declined(who)
    return form


def no_credential(who: str) -> JobError:
    """The error to raise. The caller must also cancel the other party's open request."""
    return JobError(
        f"{who} asks for a credential, which a job cannot get from the user. "
        "Give it the credential beforehand."
    )


async def respond(ask: Ask, who: str, calls: Sequence[types.FunctionCall]) -> list[types.Part]:
    """The responses to the calls at which an ADK agent has stopped."""
    if any(call.name == _adk.CREDENTIAL for call in calls):
        raise no_credential(who)
    parts = []
    for call in calls:
        response = await _response_to(ask, who, call.name or "", call.args or {})
        answer = types.FunctionResponse(id=call.id, name=call.name, response=response)
        parts.append(types.Part(function_response=answer))
    return parts


async def _response_to(ask: Ask, who: str, name: str, args: dict[str, Any]) -> dict[str, Any]:
    if name == _adk.CONFIRMATION:
        call = args.get("originalFunctionCall") or {}
        asked = args.get("toolConfirmation") or {}
        hint = for_a_person(str(asked.get("hint") or ""))
        action = call.get("name", "")
        arguments = call.get("args") or {}
        return await confirm(ask, who, action, arguments, hint, asked.get("payload"))
    if name == _adk.INPUT:
        message = str(args.get("message") or "What now?")
        schema = args.get("response_schema")
        if args.get("payload") is not None:
            message += f" {_quoted(args['payload'])}"
    else:
        message = f"What is the result of {name} with {_quoted(args)}?"
        schema = {"enum": args.get("options")} if name == "get_user_choice" else None
    return {"result": await request_input(ask, who, message, schema)}


async def _ask_for_field(ask: Ask, who: str, question: str, field: Mapping[str, Any]) -> Any:
    kind = _type_of(field)
    options = {"yes": True, "no": False} if kind == "boolean" else _options(field)
    if options:
        has_own = _DECLINE in map(str.casefold, options)
        given = await ask(question, [*options] if has_own else [*options, _DECLINE])
        if given not in options:
            raise _declined(who)
        return options[given]
    question = f'{question}{_describe_constraints(field)} To refuse, answer "{_DECLINE}".'
    again = ""
    while True:
        given = await ask(again + question, None)
        if isinstance(given, str) and _REFUSAL.match(given):
            raise _declined(who)
        with suppress(pydantic.ValidationError):
            value = _parse_answer(given, field)
            if _is_valid(value, field):
                return value
        again = "That answer does not fit. "


def _describe_constraints(field: Mapping[str, Any]) -> str:
    kind = _type_of(field)
    wanted = f" Give a JSON {kind}." if kind in _TYPES else ""
    options = _item_options(field)
    if options:
        wanted += f" Choose from {_quoted([*options])}."
    limits = {key: field[key] for key in _LIMITS if key in field}
    if limits:
        wanted += f" It must meet {_quoted(limits)}."
    return wanted


def _parse_answer(given: Any, field: Mapping[str, Any]) -> Any:
    kind = _type_of(field)
    if kind not in _TYPES:
        return given if kind != "string" or isinstance(given, str) else _quoted(given)
    text = given if isinstance(given, str) else json.dumps(given)
    value = pydantic.TypeAdapter(_TYPES[kind]).validate_json(text)
    options = _item_options(field)
    if options:
        return [options.get(str(each), each) for each in value]
    return value


def _is_valid(value: Any, field: Mapping[str, Any]) -> bool:
    """Whether the value meets the schema. An invalid schema accepts any value."""
    checker = jsonschema.Draft202012Validator
    # With an empty registry, a `$ref` in the other party's schema is never fetched.
    validator = checker(
        field, registry=referencing.Registry(), format_checker=checker.FORMAT_CHECKER
    )
    try:
        checker.check_schema(field)
        return bool(validator.is_valid(value))
    except (jsonschema.SchemaError, referencing.exceptions.Unresolvable):
        return True


def _item_options(field: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a multi-select field, or none for any other field."""
    items = field.get("items")
    return _options(items) if _type_of(field) == "array" and isinstance(items, dict) else {}


def _type_of(field: Mapping[str, Any]) -> str:
    """The field's JSON type, apart from "null". It is "" if the field allows several."""
    given = field.get("type") or [each.get("type") for each in field.get("anyOf") or ()]
    kinds = {str(each).lower() for each in (given if isinstance(given, list) else [given])}
    kinds.discard("null")
    return kinds.pop() if len(kinds) == 1 else ""


def _is_free_text(field: Mapping[str, Any]) -> bool:
    return _type_of(field) not in ("boolean", *_TYPES) and not _options(field)


def _options(field: Mapping[str, Any]) -> dict[str, Any]:
    """Each allowed value, keyed by the label that a person sees."""
    titled = field.get("oneOf") or field.get("anyOf") or ()
    named = {
        str(each.get("title", each["const"])): each["const"] for each in titled if "const" in each
    }
    return named or {str(each): each for each in field.get("enum") or ()}


def _declined(who: str) -> Declined:
    return Declined(f"{who} asked a question, and the user declined to answer it.")


def _quoted(value: Any) -> str:
    """JSON that is the same on every replay, though protobuf loses integer types and key order."""

    def number(text: str) -> float:
        parsed = float(text)  # From 2**53 on a float has lost digits, so it stays a float.
        return int(parsed) if parsed.is_integer() and abs(parsed) < 2**53 else parsed

    plain = json.loads(json.dumps(value, default=str), parse_float=number)
    return json.dumps(plain, ensure_ascii=False, sort_keys=True)
