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
from ..status_lines import line_event, status_line
from ..transcript import UNSTORED, Call, Transcript
from . import quoting


@dataclass(frozen=True)
class LibraryText:
    """Tags a text as written by the library.

    A client sends JSON, so it cannot forge this object.
    """

    quotation: quoting.Quotation | None = None
    event_id: str | None = None

    def on(self, text: str) -> types.Part:
        return types.Part(text=text, part_metadata={marks.KEY: self})


def may_have_updates(ctx: InvocationContext) -> bool:
    """Whether the agent's tree can start jobs, or the session has had one.

    If not, the agent's requests are left exactly as ADK makes them.
    """
    root = getattr(ctx.agent, "root_agent", None)
    return trees.may_start_jobs(root) or transcript_of(ctx.session).has_slow_calls


def rewrite_snapshot(ctx: InvocationContext) -> None:
    """For a plain agent, rewrite the run's snapshot in place, since its prompt is built from that.

    The delivery loop reads the same snapshot, so the stored events keep their order.
    """
    rewrite_client_responses(ctx)
    ctx.session.events[:] = events_for_prompt(ctx, keeps_order=True)


def rewrite_client_responses(ctx: InvocationContext) -> None:
    """In the snapshot, turn a client's responses for jobs' calls into the user's text.

    ADK's summariser reads the snapshot, and would take them for the jobs' own.
    """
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
            is_forged = sent and call and transcript.is_from_client(event, call)
            parts.append(as_user_text(sent) if sent and is_forged else part)
        events[index] = _with(event, event.content.role, parts)


def events_for_prompt(ctx: InvocationContext, *, keeps_order: bool = False) -> list[Event]:
    """The session's events, as ADK should see them to build a prompt.

    Unless `keeps_order` is set, updates that the user has missed move before their message.
    """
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
    history.add_missing_lines(None)
    return history.events


@dataclass
class _LateResponse:
    """A response that came after the conversation had moved on, and awaits its status line."""

    event: Event
    call: Call
    line: str
    quotation: quoting.Quotation | None


class _History:
    """Builds that list of events, one stored event at a time."""

    def __init__(self, transcript: Transcript, keeps_order: bool) -> None:
        self.events: list[Event] = []
        self._keeps_order = keeps_order
        #: Where in `events` the user's last message is, and the branches that have replied since.
        self._message_at: int | None = None
        self._replied: set[str | None] = set()
        self._transcript = transcript
        self._late: list[_LateResponse] = []
        #: For each branch, the position of the last thing that was said on it.
        self._said_at: dict[str | None, int] = {}
        #: For each call, the id of the event with its tool's first response.
        self._first: dict[str, str] = {}
        requests = (each for each in transcript.calls.values() if each.name in _adk.CLIENT_REQUESTS)
        #: The calls that have asked the client for a confirmation or a credential.
        self._asked_client = {_adk.call_behind(each.args) for each in requests}
        #: Those of them whose run was stopped before it had stored the tool's first response.
        self._cut_off = self._asked_client - {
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
            # The app has made this call, not a model.
            self.events.append(_with(event, None, event.content.parts))
        elif isinstance(mark_of(event), Line):
            self._add_lines(position, event)
        elif event.get_function_responses():
            self._add_responses(position, event, event.content.parts)
            if event.id in self._transcript.updates:
                self._add_lines(position, event)
        else:
            self.add_missing_lines(None if event.author == "user" else event.author)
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
        line = self._line(line if line.id == event.id else _unstored_copy(line, event), late)
        self._said_at[event.branch] = position

        # A guardrail screens the last user content, so a missed update goes before the user's
        # message.
        at = self._message_at
        is_missed = any(map(goes_first, [event, *(each.event for each in late)]))
        if is_missed and at is not None and not (self._keeps_order or self._is_answered(line)):
            self.events.insert(at, line.model_copy(update={"timestamp": self.events[at].timestamp}))
            self._message_at = at + 1
        else:
            self.events.append(line)

    def _is_answered(self, line: Event) -> bool:
        return bool(self._replied & {None, line.branch})

    def add_missing_lines(self, author: str | None) -> None:
        """Add a status line for the late responses that have no stored one.

        With no `author`, do so for every agent.
        """
        while late := self._take(author or (self._late[0].call.event.author if self._late else "")):
            line = line_event(late[-1].call.event, [each.line for each in late])
            self.events.append(self._line(_unstored_copy(line, late[-1].event), late))

    def _take(self, author: str) -> list[_LateResponse]:
        taken = [each for each in self._late if each.call.event.author == author]
        self._late = [each for each in self._late if each.call.event.author != author]
        return taken

    def _line(self, event: Event, late: list[_LateResponse]) -> Event:
        """The status line's event, with the quotations of these responses added to it."""
        stored = event.content.parts if event.content else None
        parts = [LibraryText().on(part.text or "") for part in (stored or ())[:1]]
        # Another agent gets these as text, as it gets any response of this agent's tools.
        parts += [
            LibraryText(q, each.event.id).on(q.text()) for each in late if (q := each.quotation)
        ]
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
        hidden = [part for part in parts if self._hide_or_queue(position, event, part)]
        if not hidden:
            self._replied.add(event.branch)
            self.events.append(event)
            return
        self.events.append(_with(event, None, parts))
        rest = [part for part in parts if not any(part is each for each in hidden)]
        if event.author == "user" and event.id not in self._transcript.updates:
            self._note_message()
            rest += [as_user_text(each) for part in hidden if (each := part.function_response)]
        for n, part in enumerate(rest):  # One each, or ADK would move the texts with a response.
            self.events.append(_unstored_copy(_with(event, "user", [part]), event, f"-{n}"))

    def _hide_or_queue(self, position: int, event: Event, part: types.Part) -> bool:
        """Return whether to hide this response from ADK.

        If it is late, queue it for a status line.
        """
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
        elif self._transcript.is_from_client(event, call):
            return True
        elif is_app_call(call.id):
            if "error" in response and not call.job_id:
                return True  # It was refused, and only the app has heard of it.
            line = status_line(call.name, call.job_id or call.id, response)
            response = {quoting.STARTED_BY_APP: call.args, **response}
        elif event.author == "user" and call.long_running:
            line = status_line(call.name, call.id, response)
            quoted = False  # As in stock ADK.
        elif event.author != "user" and given.name == call.name and self._is_late(call, event):
            line = status_line(call.name, call.id, {})  # Its tool waited for a confirmation.
        else:
            return False
        quotation = quoting.Quotation(call.name, call.id, response) if quoted else None
        self._late.append(_LateResponse(event, call, line, quotation))
        return quoted

    def _is_late(self, call: Call, event: Event) -> bool:
        """Whether this is not the tool's first response, and somebody has spoken since the call."""
        first = self._first.setdefault(call.id, event.id)
        said = max(self._said_at.get(branch, -1) for branch in (None, call.event.branch))
        return (first != event.id or call.id in self._asked_client) and said > call.position


def _with(event: Event, role: str | None, parts: list[types.Part]) -> Event:
    content = types.Content.model_construct(role=role, parts=parts)
    return event.model_copy(update={"content": content})


def _unstored_copy(event: Event, after: Event, suffix: str = "") -> Event:
    """A copy for the prompt alone, with the time and the node of `after`.

    ADK sorts events by time once it has summarised some, and filters them by node.
    """
    place = {key: getattr(after, key) for key in ("timestamp", "invocation_id", "node_info")}
    return event.model_copy(update={"id": f"{UNSTORED}{after.id}{suffix}", **place})


def as_user_text(sent: types.FunctionResponse) -> types.Part:
    """A client's response for a job's call, as text that says who has sent it."""
    return types.Part(text=f"{quoting.FROM_CLIENT} {sent.name}: {sent.response}")
