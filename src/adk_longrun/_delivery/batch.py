"""The tool calls of one model reply. ADK runs each in a task, and stores one event for them all."""

import asyncio
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from google.adk.events import Event, EventActions
from google.adk.sessions import Session
from google.adk.tools import ToolContext

_batches: "weakref.WeakValueDictionary[tuple[int, str | None], Batch]" = (
    weakref.WeakValueDictionary()
)
_current: ContextVar["Member | None"] = ContextVar("member", default=None)


@dataclass(eq=False)
class Member:
    """One call of a batch."""

    batch: "Batch"
    #: The context that ADK made for it, whose actions go into the reply's response event.
    context: ToolContext
    #: Set when the next call of the batch may begin.
    has_had_turn: asyncio.Event = field(default_factory=asyncio.Event)
    #: Whether ADK has its response.
    is_answered: bool = False
    #: Whether the after-tool callbacks must not see that response, because it is a placeholder or
    #: they have seen it already.
    skips_callbacks: bool = False


class Batch:
    """The calls of one reply, and how far each has come."""

    def __init__(self, session: Session) -> None:
        self.session = session
        #: In call order.
        self.members: list[Member] = []
        #: The state that the batch's `background` calls share.
        self.shared: Any = None
        #: Resolved once a call has raised an error that no callback has handled.
        self.failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        #: Called once every call has its response, before ADK merges and stores them.
        self.on_answered: Callable[[], None] = lambda: None

    @property
    def is_answered(self) -> bool:
        return all(each.is_answered for each in self.members)

    def note_answer(self, member: Member, task: "asyncio.Task[Any]") -> None:
        if not (task.cancelled() or self.failed.done()) and task.exception():
            self.failed.set_result(None)
        member.is_answered = True
        member.has_had_turn.set()
        if self.is_answered:
            self.on_answered()


async def join(context: ToolContext, *, holds_up_the_next: bool) -> None:
    """Add the call to its batch, and wait until stock ADK would begin it.

    On stock ADK an async call runs until it first awaits, and a sync one to its end, before the
    next call begins. Call this first in the call's task.

    Args:
        holds_up_the_next: Whether the call runs in another task or thread. The next call then waits
            for `has_had_turn`, which keeps that order.
    """
    event = event_with_call(context)
    key = (id(context.session), event.id if event else context.function_call_id)
    batch = _batches.get(key)
    if batch is None or batch.is_answered:
        batch = _batches[key] = Batch(context.session)
    earlier = list(batch.members)
    member = Member(batch, context)
    batch.members.append(member)
    _current.set(member)

    task = asyncio.current_task()
    assert task is not None
    task.add_done_callback(lambda _: batch.note_answer(member, task))
    if not holds_up_the_next:
        member.has_had_turn.set()

    async def wait_for_turn() -> None:
        for each in earlier:
            await each.has_had_turn.wait()

    try:
        await wait_for_turn()
    except asyncio.CancelledError:
        if not batch.failed.done():
            raise
        # A sibling has failed. Stock ADK would still begin this call, and cancel it at its first
        # await.
        task.uncancel()
        await wait_for_turn()
        asyncio.get_running_loop().call_soon(task.cancel)


def member_of(context: ToolContext) -> Member | None:
    """The current call's place in its batch.

    None if the run does not have our plugin, or `context` is not the one that ADK made.
    """
    member = _current.get()
    return member if member and member.context is context else None


def merge_actions(new: EventActions, into: EventActions) -> None:
    for name, value in new:
        known = getattr(into, name)
        if isinstance(value, dict) and known is not None:
            known.update(value)
        elif isinstance(value, list):
            setattr(into, name, [*(known or ()), *value])
        elif value is not None:
            setattr(into, name, value)


def event_with_call(context: ToolContext) -> Event | None:
    for event in reversed(context.session.events):
        if any(call.id == context.function_call_id for call in event.get_function_calls()):
            return event
    return None
