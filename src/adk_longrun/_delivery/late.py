"""Applies what a `background` call did with its context, now that the conversation has moved on.

Stock ADK would have finished the call before anything that came later. So a later call, or the
user, wins a key, and an earlier call loses it. Whatever is lost is named to the model.
"""

from collections.abc import Sequence
from typing import Any

from google.adk.events import Event, EventActions
from google.adk.events.ui_widget import UiWidget
from google.adk.sessions import Session
from pydantic_core import to_jsonable_python

from .._model.ids import digest
from .._model.record import Late
from .transcript import Call, Transcript

_KEPT = "The state's {!r} has changed meanwhile, and keeps that value. This call's is lost."
_REPLACED = "The state's {!r} was set by an earlier call meanwhile. That value is lost."
_STALE = "It read the state's {!r} before an earlier call had set it, so it used the old value."
_EXPIRED = "The state's {!r} lasts for one run, which has ended."


def plain(value: Any) -> Any:
    """A value of the state, as a session service that stores JSON gives it back."""
    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=str)


def apply(
    late: Late,
    call: Call,
    transcript: Transcript,
    session: Session,
    unstored: Sequence[Event],
    changes: EventActions,
) -> list[str]:
    """Add the call's changes to `changes`, and give the payload's `not_applied`.

    `unstored` are the updates that come just before this one.
    """
    state = dict(session.state)
    for event in unstored:
        state.update(event.actions.state_delta)
    changes.artifact_delta.update(late.artifacts)
    changes.render_ui_widgets = [UiWidget.model_validate(each) for each in late.widgets] or None
    notes = list(late.not_applied)
    notes += [_EXPIRED.format(key) for key in late.temp_keys if key not in state]

    since = [*transcript.events[call.began_at :], *unstored]
    last_writes = {key: event for event in since for key in event.actions.state_delta}
    for key in {**late.state, **late.read}:
        now = plain(state.get(key))
        write = last_writes.get(key)
        writer = _call_behind(write, transcript) if write else None
        if write and plain(write.actions.state_delta[key]) != now:
            writer = None  # Another session has changed it since.
        is_earlier = writer is not None and writer.began_at < call.began_at
        is_sibling = writer is not None and writer.began_at == call.began_at
        is_first_response = writer is not None and write is transcript.events[call.began_at]
        is_stale = key in late.read and late.read[key] != digest(now)

        if key not in late.state:
            if is_earlier and is_stale:
                notes.append(_STALE.format(key))
            continue
        value = late.state[key]
        is_unchanged = now == late.state_before.get(key)
        # Of the calls of one reply, the last to end has merged the others' values with its own.
        if is_first_response:
            if not late.ended_first:
                changes.state_delta[key] = value
        elif is_sibling:
            if writer and writer.id in late.merged_calls:
                changes.state_delta[key] = value
        elif (is_earlier and not is_stale) or (not write and is_unchanged):
            changes.state_delta[key] = value
            if key in late.copied and not is_unchanged and now != value:
                notes.append(_REPLACED.format(key))
        elif now != value or is_stale:
            notes.append(_KEPT.format(key))
    return notes


def _call_behind(event: Event, transcript: Transcript) -> Call | None:
    responses = event.get_function_responses() if event.author != "user" else []
    return transcript.calls.get(responses[0].id or "") if responses else None
