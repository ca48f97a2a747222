"""The other direction: an agent with jobs that is served over A2A."""

from a2a.server.agent_execution import RequestContext
from a2a.server.events import EventQueue
from google.adk.a2a.converters.request_converter import convert_a2a_request_to_agent_run_request
from google.adk.a2a.executor.a2a_agent_executor import A2aAgentExecutor
from google.adk.runners import Runner

from .. import Jobs
from .._model import clock


class CancellingExecutor(A2aAgentExecutor):
    """Makes the cancel of a task cancel the jobs that it started.

    Use it as `to_a2a(agent, agent_executor_factory=CancellingExecutor)`.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner=runner)
        self._app_name = runner.app_name
        #: For each task that is being worked on: its user, its session, and when it began.
        self._tasks: dict[str | None, tuple[str | None, str | None, float]] = {}

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        run = convert_a2a_request_to_agent_run_request(context)
        self._tasks[context.task_id] = (run.user_id, run.session_id, clock.now())
        await super().execute(context, event_queue)
        self._tasks.pop(context.task_id, None)

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        user, session, began = self._tasks.pop(context.task_id, (None, None, 0))
        await super().cancel(context, event_queue)
        if user and session:
            for job in await Jobs().list(0, app=self._app_name, user=user, session=session):
                if job["created_at"] >= began:
                    await Jobs().cancel(job["job_id"], by="user")
