"""Puts a server's requests for input to a person, one field of its form at a time."""

from typing import Any

import pydantic

from .. import Job, JobError

_YES_NO = ["yes", "no"]
_TYPES: dict[str, Any] = {"integer": int, "number": float, "boolean": bool}


async def answer(job: Job, requests: dict[str, Any]) -> dict[str, Any]:
    return {key: await _elicit(job, request) for key, request in requests.items()}


async def _elicit(job: Job, request: dict[str, Any]) -> dict[str, Any]:
    params = request.get("params") or {}
    if request.get("method") != "elicitation/create" or params.get("mode") == "url":
        raise JobError(f"The MCP server asks for {request.get('method')}, and not with a form.")
    message, form = params.get("message") or "Go on?", params.get("requestedSchema") or {}
    fields = form.get("properties") or {}
    if not fields:
        is_accepted = await job.ask(message, _YES_NO) == "yes"
        return {"action": "accept", "content": {}} if is_accepted else {"action": "decline"}
    content = {}
    for name in form.get("required") or fields:
        field = fields.get(name, {})
        label = field.get("description") or field.get("title") or name
        question = f"{message} ({label})" if len(fields) > 1 else message
        content[name] = await _ask(job, question, field)
    return {"action": "accept", "content": content}


async def _ask(job: Job, question: str, field: dict[str, Any]) -> Any:
    kind, options = field.get("type", "string"), _options(field.get("items") or field)
    if options and kind != "array":
        return options[await job.ask(question, list(options))]
    if kind == "array":
        among = f" of: {', '.join(options)}" if options else ""
        question += f" Give one or more, with commas between them{among}."
    given = await job.ask(question, _YES_NO if kind == "boolean" else None)
    while True:
        try:
            return _convert(given, kind, options)
        except (KeyError, pydantic.ValidationError):
            given = await job.ask(f"{question} The answer must be of the type {kind}.")


def _options(field: dict[str, Any]) -> dict[str, Any]:
    """Each allowed value, by what a person should see."""
    titled = field.get("oneOf") or field.get("anyOf") or ()
    named = {
        str(each.get("title", each["const"])): each["const"] for each in titled if "const" in each
    }
    return named or {str(each): each for each in field.get("enum", ())}


def _convert(given: Any, kind: str, options: dict[str, Any]) -> Any:
    if kind != "array":
        return (
            pydantic.TypeAdapter(_TYPES[kind]).validate_python(given)
            if kind in _TYPES
            else str(given)
        )
    words = [
        str(each).strip() for each in (given if isinstance(given, list) else str(given).split(","))
    ]
    known = {title.casefold(): value for title, value in options.items()}
    return [known[word.casefold()] if options else word for word in words if word]
