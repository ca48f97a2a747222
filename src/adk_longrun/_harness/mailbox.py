"""What passes between a `Conversation` and its session's task: requests in, and turns out."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from .._delivery.loop import Cause
from .._delivery.new_run import NewRun, Turn

CLOSED = "This conversation is closed."
_MAX_UNREAD_TURNS = 1000


@dataclass(eq=False)
class Request:
    """A call of `send` or `inject` that waits for its turn."""

    #: Called with the session's lock. It gives what the model is to reply to, if anything.
    begin: Callable[[NewRun], Awaitable[Cause | None]]
    caller: contextvars.Context = field(default_factory=contextvars.copy_context)
    turn: asyncio.Future[Turn] = field(default_factory=asyncio.Future)

    def finish(self, outcome: Turn | BaseException) -> None:
        if self.turn.done():  # Its caller has been cancelled.
            return
        if isinstance(outcome, Turn):
            self.turn.set_result(outcome)
        else:
            self.turn.set_exception(outcome)


class PushedTurns:
    """The turns that wait for `updates()`, and whether the conversation is closed."""

    def __init__(self) -> None:
        self.turns: deque[Turn] = deque(maxlen=_MAX_UNREAD_TURNS)
        self.changed = asyncio.Event()
        self.is_closed = False

    def add(self, turn: Turn) -> None:
        self.turns.append(turn)
        self.changed.set()

    def close(self) -> None:
        self.is_closed = True
        self.changed.set()
