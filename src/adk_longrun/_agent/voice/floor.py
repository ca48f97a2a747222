"""Tracks who has the floor (whose turn it is to speak) in a live session. It does no I/O."""

import math

from google.adk.agents import LiveRequest
from google.adk.events import Event
from google.genai import types

from ..._delivery.reading import from_model, is_empty

#: Silence for this long after a turn is a pause, in which an update may be sent.
PAUSE_SECONDS = 0.7
#: A turn is taken to be over after this long with no sign of it. A model may choose not to reply.
SILENCE_SECONDS = 10.0
#: The same limit once the model has begun to speak. Audio arrives faster than it plays, and
#: `turn_complete` comes only after the playback. A connection lasts about this long.
PLAYBACK_SECONDS = 600.0


class Floor:
    """The turn-taking state of one connection to the model."""

    def __init__(self, now: float) -> None:
        self._active_at = now
        #: Whether the model is in a turn, or is expected to begin one.
        self._is_taken = False
        self._user_speaks = False
        self._model_speaks = False
        #: The calls whose responses the model waits for.
        self._calls: set[str | None] = set()
        #: Whether the next `turn_complete` only follows a tool call or an interruption, so that the
        #: turn goes on.
        self._goes_on = False
        #: The ids of the updates that the model has been given for its present turn.
        self.given: set[str] = set()
        #: Those of them that the model has begun to speak about.
        self._spoken: set[str] = set()

    @property
    def free_at(self) -> float:
        """When a pause will have begun, if nothing more happens."""
        if self._user_speaks or self._calls:
            return math.inf
        if self._model_speaks:
            return self._active_at + PLAYBACK_SECONDS
        return self._active_at + (SILENCE_SECONDS if self._is_taken else PAUSE_SECONDS)

    def expect_turn(self, now: float) -> None:
        self._is_taken = True
        self._active_at = now

    def note_request(self, request: LiveRequest, now: float) -> None:
        """Note what the client has sent. Audio is ignored, since a microphone sends silence too."""
        if request.activity_start or request.activity_end:
            self._user_speaks = bool(request.activity_start)
        elif not request.content:
            return
        parts = (request.content and request.content.parts) or ()
        self._calls -= {part.function_response.id for part in parts if part.function_response}
        self.expect_turn(now)

    def note_event(self, event: Event, now: float) -> set[str]:
        """Note an event from the model.

        If it ends a turn, return the updates that the user has heard.
        """
        calls = {call.id for call in event.get_function_calls()}
        said = event.output_transcription and (event.output_transcription.text or "").strip()
        if said or (_has_words(event) and not calls):
            self._spoken |= self.given
            self._goes_on = False
        # A transcription does not count here, since it may come after the end of its turn.
        self._model_speaks |= _has_words(event) and not calls
        if event.interrupted or event.turn_complete:
            self._model_speaks = False
        activity = event.voice_activity
        if activity:
            self._user_speaks = activity.voice_activity_type == "ACTIVITY_START"
        if event.interrupted:
            self.given = set()
            self._spoken = set()
            self._calls = set()
        self._calls |= calls
        self._goes_on |= bool(calls or event.interrupted)
        if said or activity or event.content or event.input_transcription or event.interrupted:
            self.expect_turn(now)
        if not event.turn_complete:
            return set()
        goes_on = self._goes_on or event.interaction_status == types.InteractionStatus.IN_PROGRESS
        heard = self._spoken
        self._spoken = set()
        self._is_taken = goes_on
        self._active_at = now
        self._goes_on = False
        self.given = self.given - heard if goes_on else set()
        self._calls = self._calls if goes_on else set()
        return heard


def _has_words(event: Event) -> bool:
    """Whether it holds the model's audio or text."""
    return from_model(event.model_copy(update={"partial": False})) and not is_empty(event)
