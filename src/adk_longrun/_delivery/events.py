"""The events that we add to a conversation."""

import re
from typing import Any

from google.adk.events import Event
from google.genai import types

from .._core import marks
from .._core.marks import Line, Mark, Speech, Update
from .prompt import quoting
from .reading import HEARD, status_of
from .transcript import FINAL_SPELLINGS, Call

_OPEN_SPELLINGS = ("in-progress", "in_progress", "pending", "running", "queued", "started")
_SAFE_STATUSES = {*FINAL_SPELLINGS, *_OPEN_SPELLINGS, "unknown"}
_NOT_A_NAME = re.compile(r"[^\w.-]", re.ASCII)
_PERCENT = re.compile(r"\d{1,3}(\.\d{1,3})?%", re.ASCII)
_SPEAKING_TOOLS = {"keep_waiting": "said", "ask_user": "asked"}


def beside(origin: Event, role: str, part: types.Part, mark: Mark) -> Event:
    """An event by the same agent, on the same branch, as `origin`."""
    return Event(
        author=origin.author,
        branch=origin.branch,
        isolation_scope=origin.isolation_scope,
        content=types.Content(role=role, parts=[part]),
        custom_metadata={marks.KEY: marks.encode(mark)},
    )


def response_part(call: Call, response: dict[str, Any]) -> types.Part:
    return types.Part(
        function_response=types.FunctionResponse(id=call.id, name=call.name, response=response)
    )


def response_event(call: Call, response: dict[str, Any], mark: Update) -> Event:
    # One event per response: ADK copies an event whole beside each call that it answers.
    return beside(call.event, "user", response_part(call, response), mark)


def status_line(name: str, id: str, response: dict[str, Any]) -> str:
    """The model reads this as the user's text, so it holds nothing that a job could have worded."""
    status = status_of(response)
    progress = str(response.get("progress"))
    facts = [status if status in _SAFE_STATUSES else "update"]
    if _PERCENT.fullmatch(progress) and status != "done":
        facts.append(progress)
    elapsed = response.get("elapsed_seconds")
    if isinstance(elapsed, int | float):
        facts.append(f"{elapsed:.1f} s")
    name, id = (_NOT_A_NAME.sub("", each)[:64] for each in (name, id))
    return f"{quoting.PREFIX} {name} {id}: {', '.join(facts)}"


def line_event(origin: Event, lines: list[str], mark: Line | None = None) -> Event:
    """Status lines, which stand in the prompt where their updates arrived."""
    return beside(origin, "user", types.Part(text="\n".join(lines)), mark or Line())


def speech(event: Event) -> Event | None:
    """The words of `keep_waiting` or `ask_user` as the agent's reply, which costs no model call."""
    said = {
        response.name: text
        for response in event.get_function_responses()
        if response.name in _SPEAKING_TOOLS
        and (text := (response.response or {}).get(_SPEAKING_TOOLS[response.name]))
    }
    if not said or not event.actions.skip_summarization:
        return None
    part = types.Part(text="\n".join(said.values()))
    return beside(event, "model", part, Speech(hand_back="ask_user" in said))


def set_mark(event: Event, mark: Mark) -> None:
    event.custom_metadata = {**(event.custom_metadata or {}), marks.KEY: marks.encode(mark)}


def set_heard(event: Event, updates: set[str]) -> None:
    """On a live call an event reads these updates, by their events' ids, and no others."""
    event.custom_metadata = {**(event.custom_metadata or {}), marks.KEY: {HEARD: sorted(updates)}}


def lets_the_model_go_on(event: Event) -> bool:
    """Whether the agent's next step after these tool responses is a model call."""
    actions = event.actions
    asks = actions.requested_tool_confirmations or actions.requested_auth_configs
    return not (asks or actions.skip_summarization or actions.transfer_to_agent)
