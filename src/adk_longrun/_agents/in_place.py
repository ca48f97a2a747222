"""Asks a person while the body goes on running, for a body that cannot be parked and replayed."""

import asyncio
import secrets
from collections.abc import Sequence
from typing import Any

from .. import _runtime
from .._model import clock, transitions
from .._model.ids import split_id
from .._runtime.body.job import Job, operations_of


async def ask_in_place(job: Job, text: str, choices: Sequence[str] | None) -> Any:
    """The job is `pending` meanwhile, and keeps its task and its slot."""
    operations, name = operations_of(job), f"#question {secrets.token_hex(6)}"
    notes, parking, job_id = operations.notes, operations.parking, split_id(job.id)[0]
    with notes.working():
        async with notes.turn_to_ask:
            wait = await notes.begin_question(name, text, choices)
            engine = await _runtime.get()

            async def apply(transition: Any, what: Any) -> None:
                await engine.apply.persistently(job_id, lambda it, now: transition(it, what, now))

            announcing = asyncio.create_task(apply(transitions.ask_in_place, wait))
            try:
                await asyncio.shield(announcing)
                while True:
                    signals_seen = parking.signals
                    for entry in await engine.store.entries.persistently(job_id):
                        if entry.name == name and entry.ended:
                            return entry.value
                    await parking.pause(wait, clock.now(), signals_seen)
            except asyncio.CancelledError:
                if not operations.tally.stop_reason:  # The body has given up, as at a timeout.
                    await announcing
                    await apply(transitions.end_wait, name)
                raise
