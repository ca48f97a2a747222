"""Arranges a session's events so that ADK builds the right prompt from them.

ADK moves a call's newest response back beside the call, and if a response is the last event it
forgets everything after that call. It also leaves out any event whose content has no role. So a
response that must not move loses its role, and travels with the status line that follows it.
Only copies are changed: the stored events stay as they are.
"""

from dataclasses import dataclass

from google.adk.agents import InvocationContext
from google.adk.events import Event
from google.genai import types

from ... import _adk
from ..._core import marks
from ..._core.marks import Line
from .. import status_lines, trees
from ..events import line_event, status_line
from ..memo import transcript_of
from ..reading import (
    from_model,
    from_user,
    goes_first,
    is_app_call,
    is_shown_result,
    mark_of,
    pictures_in,
)
from ..transcript import UNSTORED, Call, Transcript
from . import quoting


@dataclass(frozen=True)
class Ours:
    """Tags a text that the library wrote. A client sends JSON, so it cannot make one."""

    quotation: quoting.Quotation | None = None
    event_id: str | None = None

    def on(self, text: str) -> types.Part:
        return types.Part(text=text, part_metadata={marks.KEY: self})


def may_have_updates(ctx: InvocationContext) -> bool:
    """If not, the agent's requests are left exactly as ADK makes them."""
    root = getattr(ctx.agent, "root_agent", None)
    return trees.may_start_jobs(root) or transcript_of(ctx.session).has_slow_calls


def arrange(ctx: InvocationContext) -> None:
    """A plain agent builds its prompt from the run's snapshot, so that is what we arrange.

    We read the snapshot too, so there the stored events keep their order.
    """
    retell_hearsay(ctx)
    ctx.session.events[:] = arranged(ctx, keeps_order=True)


def retell_hearsay(ctx: InvocationContext) -> None:
    """ADK's summariser reads the snapshot, and would take a client's response for the job's."""
    if not ctx.events_compaction_config:
        return
    events = ctx.session.events
    transcript = transcript_of(ctx.session)
    for index, event in enumerate(events):
        if event.author != "user" or not (event.content and event.get_function_responses()):
            continue
        parts = []
        for part in event.content.parts or ():
            sent = part.function_response
            call = transcript.calls.get(sent.id or "") if sent else None
            is_forged = sent and call and transcript.is_hearsay(event, call)
            parts.append(hearsay(sent) if sent and is_forged else part)
        events[index] = _with(event, event.content.role, parts)


def arranged(ctx: InvocationContext, *, keeps_order: bool = False) -> list[Event]:
    session = ctx.session
    if not may_have_updates(ctx):
        return list(session.events)
    transcript = transcript_of(session)
    history = _History(transcript, keeps_order)
    positions = {event.id: position for position, event in enumerate(transcript.events)}
    for event in session.events:
        if event.id in positions:
            history.add(positions[event.id], event)
        elif not event.id.startswith(UNSTORED):
            history.events.append(event)  # It was rewound, and ADK will leave it out.
    history.announce(None)
    return history.events


@dataclass
class _Late:
    """A response that is waiting for its status line."""

    event: Event
    call: Call
    line: str
    quotation: quoting.Quotation | None


class _History:
    def __init__(self, transcript: Transcript, keeps_order: bool) -> None:
        self.events: list[Event] = []
        self._keeps_order = keeps_order
        #: Where in `events` the user's last message is, and the branches that have replied since.
        self._message_at: int | None = None
        self._replied: set[str | None] = set()
        self._transcript = transcript
        self._late: list[_Late] = []
        #: For each branch, the position of the last thing that was said on it.
        self._said_at: dict[str | None, int] = {}
        #: For each call, the id of the event with its tool's first response.
        self._first: dict[str, str] = {}
        requests = (each for each in transcript.calls.values() if each.name in _adk.CLIENT_REQUESTS)
        #: The calls whose tools have had to ask the client for something.
        self._held = {_adk.call_behind(each.args) for each in requests}
        #: Those of them whose run was stopped before it had stored the tool's first response.
        self._cut_off = self._held - {
            call_id
            for actions in (event.actions for event in transcript.events)
            for call_id in (*actions.requested_tool_confirmations, *actions.requested_auth_configs)
        }

    def add(self, position: int, event: Event) -> None:
        if not event.content or not event.content.parts:
            self.events.append(event)
        elif is_shown_result(event):  # The model reads it in its update.
            self.events.append(_with(event, None, event.content.parts))
        elif any(is_app_call(call.id) for call in event.get_function_calls()):
            self.events.append(_with(event, None, event.content.parts))  # No model has made it.
        elif isinstance(mark_of(event), Line):
            self._add_lines(position, event)
        elif event.get_function_responses():
            self._add_responses(position, event, event.content.parts)
            if event.id in self._transcript.updates:
                self._add_lines(position, event)
        else:
            self.announce(None if event.author == "user" else event.author)
            if event.author == "user":
                self._note_message()
            else:
                self._replied.add(event.branch)
            self.events.append(self._with_open_calls(event))
            asks = any(call.name in _adk.CLIENT_REQUESTS for call in event.get_function_calls())
            if from_user(event) or (from_model(event) and not asks):
                self._said_at[event.branch] = position

    def _note_message(self) -> None:
        self._message_at = len(self.events)
        self._replied = set()

    def _add_lines(self, position: int, event: Event) -> None:
        line = status_lines.event_in(event)
        if not line:
            return
        late = self._take(event.author)
        line = self._line(line if line.id == event.id else _made_up(line, event), late)
        self._said_at[event.branch] = position

        # A guardrail screens the last thing that the user's side has said. Let it be the user.
        at = self._message_at
        is_missed = any(map(goes_first, [event, *(each.event for each in late)]))
        if is_missed and at is not None and not (self._keeps_order or self._is_answered(line)):
            self.events.insert(at, line.model_copy(update={"timestamp": self.events[at].timestamp}))
            self._message_at = at + 1
        else:
            self.events.append(line)

    def _is_answered(self, line: Event) -> bool:
        return bool(self._replied & {None, line.branch})

    def announce(self, author: str | None) -> None:
        """Make up a status line for the late responses that no stored one follows."""
        while late := self._take(author or (self._late[0].call.event.author if self._late else "")):
            line = line_event(late[-1].call.event, [each.line for each in late])
            self.events.append(self._line(_made_up(line, late[-1].event), late))

    def _take(self, author: str) -> list[_Late]:
        taken = [each for each in self._late if each.call.event.author == author]
        self._late = [each for each in self._late if each.call.event.author != author]
        return taken

    def _line(self, event: Event, late: list[_Late]) -> Event:
        stored = event.content.parts if event.content else None
        parts = [Ours().on(part.text or "") for part in (stored or ())[:1]]
        # Another agent gets these as text, as it gets any response of this agent's tools.
        parts += [Ours(q, each.event.id).on(q.text()) for each in late if (q := each.quotation)]
        return _with(event, "user", parts + pictures_in(event))

    def _with_open_calls(self, event: Event) -> Event:
        """Mark a call as long-running if it has no first response, or ADK would drop it.

        No other call is marked, since ADK does not compact past an open long-running call.
        """
        made = (self._transcript.calls.get(each.id or "") for each in event.get_function_calls())
        ids = {c.id for c in made if c and (c.id in self._cut_off or (c.job_id and not c.returned))}
        if not ids:
            return event
        ids |= event.long_running_tool_ids or set()
        return event.model_copy(update={"long_running_tool_ids": ids})

    def _add_responses(self, position: int, event: Event, parts: list[types.Part]) -> None:
        hidden = [part for part in parts if self._sort(position, event, part)]
        if not hidden:
            self._replied.add(event.branch)
            self.events.append(event)
            return
        self.events.append(_with(event, None, parts))
        rest = [part for part in parts if not any(part is each for each in hidden)]
        if event.author == "user" and event.id not in self._transcript.updates:
            self._note_message()
            rest += [hearsay(each) for part in hidden if (each := part.function_response)]
        for n, part in enumerate(rest):  # One each, or ADK would move the texts with a response.
            self.events.append(_made_up(_with(event, "user", [part]), event, f"-{n}"))

    def _sort(self, position: int, event: Event, part: types.Part) -> bool:
        """Queue a late response for its status line, and say whether ADK must leave it out."""
        given = part.function_response
        call = self._transcript.calls.get(given.id or "") if given else None
        if not given or not call or call.name in _adk.CLIENT_REQUESTS:
            return False
        if call.position > position:
            return False  # It answers an earlier call that had the same id.
        response = given.response or {}
        quoted = True
        update = self._transcript.updates.get(event.id)
        if update:
            line = status_line(call.name, update.mark.job or call.id, update.facts)
        elif self._transcript.is_hearsay(event, call):
            return True
        elif is_app_call(call.id):
            if "error" in response and not call.job_id:
                return True  # It was refused, and only the app has heard of it.
            line = status_line(call.name, call.job_id or call.id, response)
            response = {quoting.STARTED_BY_APP: call.args, **response}
        elif event.author == "user" and call.long_running:
            line = status_line(call.name, call.id, response)
            quoted = False  # As in stock ADK.
        elif event.author != "user" and given.name == call.name and self._talked_past(call, event):
            line = status_line(call.name, call.id, {})  # Its tool waited for a confirmation.
        else:
            return False
        quotation = quoting.Quotation(call.name, call.id, response) if quoted else None
        self._late.append(_Late(event, call, line, quotation))
        return quoted

    def _talked_past(self, call: Call, event: Event) -> bool:
        """Whether the tool had answered or asked already, and the talk has moved on since."""
        first = self._first.setdefault(call.id, event.id)
        said = max(self._said_at.get(branch, -1) for branch in (None, call.event.branch))
        return (first != event.id or call.id in self._held) and said > call.position


def _with(event: Event, role: str | None, parts: list[types.Part]) -> Event:
    content = types.Content.model_construct(role=role, parts=parts)
    return event.model_copy(update={"content": content})


def _made_up(event: Event, after: Event, suffix: str = "") -> Event:
    """ADK orders events by time once it has summarised some, and filters them by node."""
    place = {key: getattr(after, key) for key in ("timestamp", "invocation_id", "node_info")}
    return event.model_copy(update={"id": f"{UNSTORED}{after.id}{suffix}", **place})


def hearsay(sent: types.FunctionResponse) -> types.Part:
    return types.Part(text=f"{quoting.HEARSAY} {sent.name}: {sent.response}")
