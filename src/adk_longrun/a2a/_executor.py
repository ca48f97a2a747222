"""The other direction: an agent with jobs that is served over A2A."""

from contextlib import suppress

from a2a.server.agent_execution import RequestContext
from a2a.server.events import EventQueue
from google.adk.a2a.executor.a2a_agent_executor import A2aAgentExecutor
from google.adk.runners import Runner

from .. import JobNotFound, Jobs
from .._core.record import OPEN
from .._tools.starting import started_jobs


class CancellingExecutor(A2aAgentExecutor):
    """Makes the cancel of a task cancel the jobs that it started.

    Use it as `to_a2a(agent, agent_executor_factory=CancellingExecutor)`.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner=runner)
        #: The jobs of each task that is being worked on.
        self._jobs: dict[str | None, set[str]] = {}

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        token = started_jobs.set(self._jobs.setdefault(context.task_id, set()))
        try:
            await super().execute(context, event_queue)
        finally:
            started_jobs.reset(token)
        self._jobs.pop(context.task_id, None)

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        jobs = self._jobs.pop(context.task_id, set())
        await super().cancel(context, event_queue)
        for job_id in jobs.difference(*self._jobs.values()):  # Equal calls share one job.
            with suppress(JobNotFound):
                if (await Jobs().get(job_id))["state"] in OPEN:
                    await Jobs().cancel(job_id, by="user")
