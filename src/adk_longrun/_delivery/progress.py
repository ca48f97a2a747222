"""The progress of a run's jobs as data, for a front end to draw.

It goes out as the `state_delta` of a partial event. ADK does not store that, and AG-UI makes it
shared state.
"""

from typing import Any

from google.adk.agents import InvocationContext

from .._core import clock
from .._core.payload import payload_of, progress_of
from .._core.record import Record
from .backlog import Backlog
from .plan import FollowedJob
from .screen import screen

STATE_KEY = "longrun_jobs"

Summary = dict[str, Any]

_CLOCKS = ("elapsed_seconds", "eta_seconds")


def summary_of(record: Record) -> Summary:
    """The job's status and numbers. It holds none of the job's own text, so needs no screening."""
    now = clock.now()
    summary = {
        "job_id": record.id,
        "name": record.name,
        "call_id": record.calls[-1],
        "status": record.status,
        "progress": progress_of(record),
        "elapsed_seconds": record.elapsed(now),
        "eta_seconds": record.eta(now),
    }
    return {key: value for key, value in summary.items() if value is not None}


class ProgressEvents:
    """Keeps the summaries that one run has sent, and finds when they have changed."""

    def __init__(self, ctx: InvocationContext) -> None:
        self._ctx = ctx
        # The key is replaced whole, so a parallel branch must also give the other branches' jobs.
        self._backlog = Backlog(ctx.session)
        self._summaries: dict[str, Summary] = {}
        #: For each job, its last `job.report` message, and what the callbacks made of that.
        self._messages: dict[str, tuple[str, Any]] = {}

    async def news(self) -> dict[str, Summary] | None:
        """The summary of each job that this run has followed, by id.

        None if only time has passed.
        """
        summaries = {job_id: self._if_ended(each) for job_id, each in self._summaries.items()}
        for job in self._backlog.followed():
            if not job.record.final:  # An end is shown once the callbacks have passed it.
                summaries[job.record.id] = await self._open(job)
        is_same = _without_clocks(summaries) == _without_clocks(self._summaries)
        self._summaries = summaries
        return None if is_same else summaries

    async def _open(self, job: FollowedJob) -> Summary:
        summary = summary_of(job.record)
        message = await self._message(job)
        if message:
            summary["message"] = message
        return summary

    async def _message(self, job: FollowedJob) -> Any:
        """The job's progress message, screened. The callbacks run once for each new message."""
        record = job.record
        session = self._ctx.session
        text = record.progress.message
        if not text or record.state != "running" or record.question:
            return None
        if record.id not in self._messages or self._messages[record.id][0] != text:
            # The callbacks get a copy of the state, so that their writes are dropped.
            copy = session.model_copy(update={"state": dict(session.state)})
            ctx = self._ctx.model_copy(update={"session": copy})
            screened = await screen(ctx, job.calls[-1], payload_of(record, clock.now()), record)
            self._messages[record.id] = (text, screened.response.get("message"))
        return self._messages[record.id][1]

    def _if_ended(self, summary: Summary) -> Summary:
        """The job's final summary if its result is in the session, and otherwise this one."""
        updates = self._backlog.transcript.of_job.get(summary["job_id"], ())
        for update in reversed(updates):
            if update.mark.final:
                known = {key: summary[key] for key in ("job_id", "name", "call_id")}
                keys = ("progress", "elapsed_seconds")
                shown = {key: update.response[key] for key in keys if key in update.response}
                return known | shown | {"status": update.mark.job_status}
        return summary


def _without_clocks(summaries: dict[str, Summary]) -> list[Summary]:
    return [
        {key: value for key, value in summary.items() if key not in _CLOCKS}
        for summary in summaries.values()
    ]
