"""Small functions that classify one event or one response."""

from typing import Any

from google.adk.events import Event
from google.genai import types

from .. import _adk
from .._core import marks
from .._core.ids import JOB_ID
from .._core.marks import FindingsMark, Line, Mark, Speech, Update
from .prompt import quoting

#: A metadata key in a live session, used instead of a mark: the updates that the user has heard.
HEARD = "heard"
#: The prefix of the id of a call that the app has made with `Conversation.start`.
APP_CALL = "app-start-"


def is_app_call(call_id: str | None) -> bool:
    return (call_id or "").startswith(APP_CALL)


def mark_of(event: Event) -> Mark | None:
    """The event's mark, if it is of a kind that the library puts on such an event.

    ADK copies a client's metadata onto events, so any other mark may be forged.
    """
    if not event.custom_metadata or event.author == "user" or not event.content:
        return None
    mark = marks.decode(event.custom_metadata.get(marks.KEY))
    responds = responds_in(event)
    if isinstance(mark, Update):
        return mark if responds else None
    if isinstance(mark, Line):
        return mark if not responds and event.content.role == "user" else None
    # An interim reply goes without its role for a moment: see `HookedAgent._run_impl`.
    return mark if event.content.role != "user" else None


def responds_in(event: Event) -> bool:
    return bool(event.get_function_responses())


def text_of(event: Event) -> str:
    parts = event.content.parts if event.content else None
    return "".join(part.text for part in parts or () if part.text and not part.thought)


def pictures_in(line: Event) -> list[types.Part]:
    """A result's pictures are stored with its status line."""
    return [part for part in (line.content and line.content.parts) or () if part.inline_data]


def from_model(event: Event) -> bool:
    return bool(event.content and event.content.role == "model" and not event.partial)


def from_user(event: Event) -> bool:
    """Whether this is a user's message, as opposed to a function response from the client."""
    is_message = event.author == "user" and bool(event.content) and not responds_in(event)
    return is_message and not text_of(event).startswith(quoting.FROM_CLIENT)


def heard_in(event: Event) -> list[Any] | None:
    """The event ids that `set_heard` has stored, or None outside a live session."""
    note = (event.custom_metadata or {}).get(marks.KEY)
    return as_list(note[HEARD]) if isinstance(note, dict) and HEARD in note else None


def has_words(transcription: types.Transcription | None) -> bool:
    return bool(transcription and transcription.text and transcription.text.strip())


def is_pause(id: str | None, name: str | None) -> bool:
    """Whether this is the call with which a node has paused its graph for a job."""
    return name == _adk.INPUT and bool(JOB_ID.match(id or ""))


def resumes(message: types.Content) -> bool:
    """Whether the message only resumes a graph's pauses, and so is not the user's."""
    given = [part.function_response for part in message.parts or ()]
    return all(each and is_pause(each.id, each.name) for each in given)


def is_empty(event: Event) -> bool:
    """Whether it holds nothing but thoughts and white space."""
    parts = event.content.parts if event.content else None
    return not any(
        part.text.strip() and not part.thought
        if part.text is not None
        else part.model_dump(exclude_none=True, exclude={"thought", "thought_signature"})
        for part in parts or ()
    )


def status_of(response: dict[str, Any]) -> str:
    return str(response.get("status", "")).strip().lower()


def job_id_in(response: Any) -> str | None:
    """The job that this is a payload of, if it is one."""
    if not isinstance(response, dict) or "elapsed_seconds" not in response:
        return None
    job_id = response.get("job_id")
    return job_id if isinstance(job_id, str) and JOB_ID.fullmatch(job_id) else None


def is_model_call(event: Event, mark: Mark | None) -> bool:
    """Whether the event counts against `max_llm_calls`."""
    if isinstance(mark, Speech | FindingsMark) or event.actions.compaction:
        return False
    calls = event.get_function_calls()
    if any(is_app_call(call.id) for call in calls):
        return False
    is_adks = any(call.name in _adk.CLIENT_REQUESTS for call in calls)
    return (from_model(event) and not is_adks) or bool(event.usage_metadata or event.finish_reason)


def goes_first(event: Event) -> bool:
    """Whether the prompt puts this update before the user's message that was stored ahead of it."""
    mark = mark_of(event)
    return isinstance(mark, Update | Line) and bool(mark.goes_first)


def is_shown_result(event: Event) -> bool:
    """Whether this is a result that is shown as the agent's reply, for `skip_summarization`."""
    mark = mark_of(event)
    return isinstance(mark, Speech) and bool(mark.is_result)


def ends_turn(event: Event) -> bool:
    if is_shown_result(event):
        return False
    done = event.is_final_response() or event.actions.transfer_to_agent
    return bool(done) and not event.error_code and not is_empty(event)


def reads(reply: Event, update: Event) -> bool:
    """Whether the model that gave this reply had the update in its prompt."""
    return reply.author == update.author or reply.branch == update.branch


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
