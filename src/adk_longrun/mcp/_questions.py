"""Puts a server's requests for input to a person, one field of its form at a time."""

from typing import Any

import pydantic

from .. import Job, JobError

_YES_NO = ["yes", "no"]
_TYPES: dict[str, Any] = {"integer": int, "number": float, "boolean": bool, "array": list[Any]}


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
    kind = field.get("type", "string")
    options = field.get("enum") or [each["const"] for each in field.get("oneOf", ())]
    choices = _YES_NO if kind == "boolean" else list(map(str, options))
    given = await job.ask(question, choices or None)
    while kind in _TYPES:
        try:
            return pydantic.TypeAdapter(_TYPES[kind]).validate_python(given)
        except pydantic.ValidationError:
            given = await job.ask(f"{question} The answer must be of the type {kind}.")
    return str(given)
