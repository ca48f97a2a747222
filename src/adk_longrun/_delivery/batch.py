"""The tool calls of one model reply. ADK runs each in a task, and answers them all together."""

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
    #: It is set when the next call may begin.
    has_had_turn: asyncio.Event = field(default_factory=asyncio.Event)
    #: Whether ADK has its response.
    is_answered: bool = False
    #: Whether that response is a placeholder, or has passed the after-tool callbacks already.
    skips_callbacks: bool = False


class Batch:
    def __init__(self, session: Session) -> None:
        self.session = session
        #: In call order.
        self.members: list[Member] = []
        #: What its `background` calls have in common.
        self.shared: Any = None
        #: It is done once a call has raised an error that no callback has handled.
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
    """Call it first in the call's task. It returns when stock ADK would begin the call.

    There, a call runs until it first awaits, and a sync one to its end, before the next begins.
    A call that runs in another task or thread must hold up the next one to keep that order.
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
        # ADK begins every call before it hears of an error. The cancel comes at the first await.
        task.uncancel()
        await wait_for_turn()
        asyncio.get_running_loop().call_soon(task.cancel)


def member_of(context: ToolContext) -> Member | None:
    """None if the run does not have our plugin, or this is not the context that ADK made."""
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
