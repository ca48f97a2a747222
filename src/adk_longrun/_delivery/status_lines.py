"""Status lines are for the model and for developers. A chat front end would post them to its user.

So outside `adk web` and `adk run` their text is kept in an event's mark, where only the prompt
finds it. The lines of a batch of updates then need no event of their own, which a client would
take for a final response with nothing in it.
"""

from dataclasses import replace

from google.adk.agents import InvocationContext
from google.adk.events import Event
from google.genai import types

from .. import _adk
from .._core.marks import Line, Update
from .events import line_event, set_mark
from .prompt import quoting
from .reading import mark_of, pictures_in, text_of


def are_shown(ctx: InvocationContext) -> bool:
    """The running agent decides, or else the nearest one above it that says."""
    agent = ctx.agent
    while agent is not None:
        choice: bool | None = getattr(agent, "status_lines", None)
        if choice is not None:
            return choice
        agent = getattr(agent, "parent_agent", None)
    return _adk.is_developer_host()


def for_host(ctx: InvocationContext, events: list[Event]) -> list[Event]:
    """The events to store in place of these."""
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
