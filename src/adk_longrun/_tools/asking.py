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
    """ADK's response to a confirmation, which only a clear yes approves.

    A tool's payload is what it expects back, and may be only a blank for the person to fill in.
    """
    says = f" It says: {_shown(hint)}" if hint else ""
    wants = f"{who} wants to run {_shown(action)} with {_shown(arguments)}.{says}"
    if payload is None:
        return {"confirmed": await ask(f"{wants} Allow it?", _YES_NO) == "yes"}
    choices = (*_YES_NO, "change") if isinstance(payload, dict) else _YES_NO
    with suppress(Declined):
        while True:
            given = await ask(f"{wants} Allow it, and send it {_shown(payload)}?", choices)
            if given == "yes":
                return {"confirmed": True, "payload": payload}
            if given != "change":
                break
            change = f"What shall {_shown(action)} get in place of {_shown(payload)}?"
            payload = await _field(ask, who, change, {"type": "object"})
    return {"confirmed": False}


def for_a_person(hint: str) -> str:
    """ADK's own hint for a confirmation is for whoever writes a client."""
    return "" if "FunctionResponse" in hint else hint


async def request_input(
    ask: Ask, who: str, message: str, schema: Mapping[str, Any] | None = None
) -> Any:
    """A value of the JSON schema's type, or any answer without one. Raises `Declined`."""
    question = f"{who} asks: {_shown(message)}"
    schema = schema or {}
    if "properties" not in schema:
        return await _field(ask, who, question, schema)
    fields = schema["properties"] or {}
    form = {}
    for name in schema.get("required") or fields:
        field = fields.get(name, {})
        label = field.get("description") or field.get("title") or name
        form[name] = await _field(ask, who, f"{question} Field: {_shown(label)}.", field)
    # To send a form is to agree to it, and free text may be a refusal in any words.
    if not form or any(_is_free_text(fields.get(name, {})) for name in form):
        last = f"{question} Agree, and send {_shown(form)}?" if form else f"{question} Agree?"
        if await ask(last, _YES_NO) != "yes":
            raise _declined(who)
    return form


def no_credential(who: str) -> JobError:
    """The caller must also end what is open on the other side."""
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
        response = await _response(ask, who, call.name or "", call.args or {})
        answer = types.FunctionResponse(id=call.id, name=call.name, response=response)
        parts.append(types.Part(function_response=answer))
    return parts


async def _response(ask: Ask, who: str, name: str, args: dict[str, Any]) -> dict[str, Any]:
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
            message += f" {_shown(args['payload'])}"
    else:
        message = f"What is the result of {name} with {_shown(args)}?"
        schema = {"enum": args.get("options")} if name == "get_user_choice" else None
    return {"result": await request_input(ask, who, message, schema)}


async def _field(ask: Ask, who: str, question: str, field: Mapping[str, Any]) -> Any:
    kind = _kind(field)
    options = {"yes": True, "no": False} if kind == "boolean" else _options(field)
    if options:
        has_own = _DECLINE in map(str.casefold, options)
        given = await ask(question, [*options] if has_own else [*options, _DECLINE])
        if given not in options:
            raise _declined(who)
        return options[given]
    question = f'{question}{_wanted(field)} To refuse, answer "{_DECLINE}".'
    again = ""
    while True:
        given = await ask(again + question, None)
        if isinstance(given, str) and _REFUSAL.match(given):
            raise _declined(who)
        with suppress(pydantic.ValidationError):
            value = _typed(given, field)
            if _fits(value, field):
                return value
        again = "That answer does not fit. "


def _wanted(field: Mapping[str, Any]) -> str:
    kind = _kind(field)
    wanted = f" Give a JSON {kind}." if kind in _TYPES else ""
    options = _item_options(field)
    if options:
        wanted += f" Choose from {_shown([*options])}."
    limits = {key: field[key] for key in _LIMITS if key in field}
    if limits:
        wanted += f" It must meet {_shown(limits)}."
    return wanted


def _typed(given: Any, field: Mapping[str, Any]) -> Any:
    kind = _kind(field)
    if kind not in _TYPES:
        return given if kind != "string" or isinstance(given, str) else _shown(given)
    text = given if isinstance(given, str) else json.dumps(given)
    value = pydantic.TypeAdapter(_TYPES[kind]).validate_json(text)
    options = _item_options(field)
    if options:
        return [options.get(str(each), each) for each in value]
    return value


def _fits(value: Any, field: Mapping[str, Any]) -> bool:
    """A schema that cannot be applied is left to the party that sent it."""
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
    """Those of a multi-select."""
    items = field.get("items")
    return _options(items) if _kind(field) == "array" and isinstance(items, dict) else {}


def _kind(field: Mapping[str, Any]) -> str:
    """An optional field has its type beside "null"."""
    given = field.get("type") or [each.get("type") for each in field.get("anyOf") or ()]
    kinds = {str(each).lower() for each in (given if isinstance(given, list) else [given])}
    kinds.discard("null")
    return kinds.pop() if len(kinds) == 1 else ""


def _is_free_text(field: Mapping[str, Any]) -> bool:
    return _kind(field) not in ("boolean", *_TYPES) and not _options(field)


def _options(field: Mapping[str, Any]) -> dict[str, Any]:
    """Each allowed value, by what a person should see."""
    titled = field.get("oneOf") or field.get("anyOf") or ()
    named = {
        str(each.get("title", each["const"])): each["const"] for each in titled if "const" in each
    }
    return named or {str(each): each for each in field.get("enum") or ()}


def _declined(who: str) -> Declined:
    return Declined(f"{who} asked a question, and the user declined to answer it.")


def _shown(value: Any) -> str:
    """The same words on every replay, though protobuf keeps neither integers nor keys' order."""

    def number(text: str) -> float:
        parsed = float(text)  # A larger one has lost digits, and must not look exact.
        return int(parsed) if parsed.is_integer() and abs(parsed) < 2**53 else parsed

    plain = json.loads(json.dumps(value, default=str), parse_float=number)
    return json.dumps(plain, ensure_ascii=False, sort_keys=True)
