"""What a job brings to the session: its payload and, once it has ended, its files and state."""

from typing import Any

from google.adk.artifacts import BaseArtifactService
from google.adk.events import EventActions
from google.adk.tools import ToolContext

from .. import _runtime
from .._model import clock
from .._model.record import Record
from . import files, trees
from .desk import desk_of
from .screen import after_error_callbacks


async def of(
    record: Record, artifacts: BaseArtifactService | None, now: float
) -> tuple[dict[str, Any], EventActions]:
    payload, changes = record.payload(now), EventActions()
    if record.final and record.files:
        payload["files"], changes.artifact_delta = await files.save(record, artifacts)
    if record.state == "done":
        changes.state_delta = dict(record.state_delta)
    return payload, changes


async def inline(record: Record, args: dict[str, Any], context: ToolContext) -> dict[str, Any]:
    """The first response of a job that has ended already. ADK runs the after-tool callbacks."""
    ctx = context.get_invocation_context()
    payload, changes = await of(record, ctx.artifact_service, clock.now())
    context.state.update(changes.state_delta)
    context.actions.artifact_delta.update(changes.artifact_delta)
    if trees.gets_updates(ctx):
        desk_of(context.session).inline.add((record.id, context.function_call_id or ""))
    else:  # Nothing will look at the session later.
        engine = await _runtime.get()
        await engine.call(engine.mark_delivered, record.id)
    return await after_error_callbacks(context, args, payload, record.name)
