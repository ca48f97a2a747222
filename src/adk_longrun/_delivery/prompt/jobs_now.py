"""Adds `jobs_now` to a tool's response, to tell the model within a turn how its jobs stand.

Updates are stored only between turns, and a turn with tool calls may take many seconds. The note
holds none of a job's own text. It is added before the response is stored, since each request must
begin with the whole of the last.
"""

from typing import Any

from google.adk.agents import InvocationContext
from google.adk.events import Event

from ..._core import clock
from .. import trees
from ..backlog import Backlog
from ..reading import mark_of
from . import quoting

_ENDED = "It has ended since you last heard of it. Its result comes after this turn."


def add_jobs_now(ctx: InvocationContext, event: Event) -> None:
    responses = event.get_function_responses()
    if not responses or event.author == "user" or mark_of(event) or trees.is_live(ctx):
        return
    if event.actions.skip_summarization:  # No request follows.
        return
    backlog = Backlog(ctx.session, lambda call: call.event.author == event.author)
    jobs = _unseen(backlog, {each.id for each in responses})
    if jobs:
        responses[-1].response = {**(responses[-1].response or {}), quoting.JOBS_NOW: jobs}


def _unseen(backlog: Backlog, just_answered: set[str | None]) -> list[dict[str, Any]]:
    """The jobs whose end the model has not read, and those whose check-in this turn is about."""
    transcript = backlog.transcript
    found = []
    for job in backlog.followed():
        record = job.record
        updates = transcript.of_job.get(record.id)
        is_checked_on = bool(
            updates
            and updates[-1].mark.reason == "check_in"
            and updates[-1].position > transcript.last_message
        )
        has_ended = record.final and not (record.damaged or backlog.memo.has_shown(record))
        if job.calls[-1].id in just_answered or not (is_checked_on or has_ended):
            continue
        facts = {
            "job_id": record.id,
            "name": record.name,
            "status": record.status,
            "elapsed_seconds": record.elapsed(clock.now()),
        }
        found.append(facts | {"note": _ENDED} if has_ended else facts)
    return found
