"""Builds the events that the library adds to a session."""

from typing import Any

from google.adk.events import Event
from google.genai import types

from .._core import marks
from .._core.marks import Mark, Speech, Update
from .reading import HEARD
from .transcript import Call

_SPEAKING_TOOLS = {"keep_waiting": "said", "ask_user": "asked"}


def event_like(origin: Event, role: str, part: types.Part, mark: Mark) -> Event:
    """A marked event with the author, the branch and the isolation scope of `origin`."""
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
    return event_like(call.event, "user", response_part(call, response), mark)


def reply_from_tool(event: Event) -> Event | None:
    """The text given to `keep_waiting` or `ask_user`, as a reply that costs no model call."""
    said = {
        response.name: text
        for response in event.get_function_responses()
        if response.name in _SPEAKING_TOOLS
        and (text := (response.response or {}).get(_SPEAKING_TOOLS[response.name]))
    }
    if not said or not event.actions.skip_summarization:
        return None
    part = types.Part(text="\n".join(said.values()))
    return event_like(event, "model", part, Speech(hand_back="ask_user" in said))


def set_mark(event: Event, mark: Mark) -> None:
    event.custom_metadata = {**(event.custom_metadata or {}), marks.KEY: marks.encode(mark)}


def set_heard(event: Event, updates: set[str]) -> None:
    """In a live session: note which updates the user has now heard, by their events' ids."""
    event.custom_metadata = {**(event.custom_metadata or {}), marks.KEY: {HEARD: sorted(updates)}}


def leads_to_model_call(event: Event) -> bool:
    """Whether the agent's next step after these tool responses is a model call."""
    actions = event.actions
    asks = actions.requested_tool_confirmations or actions.requested_auth_configs
    return not (asks or actions.skip_summarization or actions.transfer_to_agent)
