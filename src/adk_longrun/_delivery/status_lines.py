"""Makes status lines, and decides where they are stored.

The lines are for the model and for developers, and a chat front end would post them to its user. So
outside `adk web` and `adk run` their text is kept in an event's mark, where only the prompt finds
it. The lines of a batch of updates then get no event of their own, which a client would take for an
empty final response.
"""

import re
from dataclasses import replace
from typing import Any

from google.adk.agents import InvocationContext
from google.adk.events import Event
from google.genai import types

from .. import _adk
from .._core.marks import Line, Update
from .events import event_like, set_mark
from .prompt import quoting
from .reading import mark_of, pictures_in, status_of, text_of
from .transcript import FINAL_SPELLINGS

_OPEN_SPELLINGS = ("in-progress", "in_progress", "pending", "running", "queued", "started")
_SAFE_STATUSES = {*FINAL_SPELLINGS, *_OPEN_SPELLINGS, "unknown"}
_NOT_A_NAME = re.compile(r"[^\w.-]", re.ASCII)
_PERCENT = re.compile(r"\d{1,3}(\.\d{1,3})?%", re.ASCII)


def status_line(name: str, id: str, response: dict[str, Any]) -> str:
    """A line such as `[status] export job-1: done, 6.4 s`.

    The model reads it as the user's text, so it holds no text that a job could have chosen.
    """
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
    """An event of status lines. The prompt quotes their updates at this event's place."""
    return event_like(origin, "user", types.Part(text="\n".join(lines)), mark or Line())


def are_shown(ctx: InvocationContext) -> bool:
    """The `status_lines` setting of the running agent, or of the nearest parent that has one."""
    agent = ctx.agent
    while agent is not None:
        choice: bool | None = getattr(agent, "status_lines", None)
        if choice is not None:
            return choice
        agent = getattr(agent, "parent_agent", None)
    return _adk.is_developer_host()


def for_host(ctx: InvocationContext, events: list[Event]) -> list[Event]:
    """The events to store in place of these, with their status lines hidden unless `are_shown`."""
    if are_shown(ctx):
        return events
    stored: list[Event] = []
    for event in events:
        mark = mark_of(event)
        before = mark_of(stored[-1]) if stored else None
        if not isinstance(mark, Line):
            stored.append(event)
        elif mark == Line() and isinstance(before, Update) and not pictures_in(event):
            set_mark(stored[-1], replace(before, lines=text_of(event)))
        else:
            stored.append(_without_lines(event, mark))
    return stored


def _without_lines(event: Event, mark: Line) -> Event:
    text = text_of(event)
    # The user must still hear why no reply has come. The last line says that in plain words.
    notice = text.splitlines()[-1].removeprefix(quoting.PREFIX).strip() if mark.gave_up else ""
    parts = pictures_in(event) or [types.Part(text=notice)]
    hidden = event.model_copy(update={"content": types.Content(role="user", parts=parts)})
    set_mark(hidden, replace(mark, text=text))
    return hidden


def event_in(event: Event) -> Event | None:
    """The status lines that this stored event is or carries, as an event with their text."""
    mark = mark_of(event)
    if isinstance(mark, Update) and mark.lines:
        place = {key: getattr(event, key) for key in ("timestamp", "invocation_id", "node_info")}
        return line_event(event, [mark.lines]).model_copy(update=place)
    if isinstance(mark, Line) and mark.text:
        parts = [types.Part(text=mark.text), *pictures_in(event)]
        return event.model_copy(update={"content": types.Content(role="user", parts=parts)})
    return event if isinstance(mark, Line) else None
