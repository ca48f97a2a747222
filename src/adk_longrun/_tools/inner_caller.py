"""What an inner agent takes from the run that started its job: its plugins, and its limit."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from google.adk.agents import RunConfig
from google.adk.agents.callback_context import CallbackContext
from google.adk.models import LlmRequest
from google.adk.plugins import BasePlugin

from .. import _engine
from .._core import clock, transitions
from .._core.errors import JobError, JobRefused
from .._core.record import Caller, Wait
from .._delivery import callers
from .._execution.job import Job, operations_of

_LOOK_SECONDS = 15


async def caller_inside(job: Job) -> Caller:
    """The job's own caller, as the jobs of its inner agent keep it."""
    if operations_of(job).replay.is_bare:
        return Caller(plugins=(), session=job.session_id)
    engine = await _engine.get()
    record = await engine.get.persistently(job.id)
    caller = record.caller
    return caller.but(
        session=caller.session or job.session_id,
        job=record.id,
        first_job=caller.first_job or record.id,
        is_cleanup=record.final,
    )


def run_config(caller: Caller) -> RunConfig:
    if caller.max_llm_calls is None:
        return RunConfig()
    return RunConfig().model_copy(update={"max_llm_calls": caller.max_llm_calls})


class AppPlugins:
    """Finds the app's plugins for one call of `ask_agent`, whose notes begin with `name`."""

    def __init__(self, job: Job, name: str) -> None:
        self._job = job
        self._operations = operations_of(job)
        self._note = f"{name} plugins"
        self._has_waited = bool(self._operations.notes.recall(self._note))

    async def find(self, agent_name: str, caller: Caller) -> Sequence[BasePlugin]:
        """A job that can park waits for a process that has them. Any other fails."""
        operations = self._operations
        if operations.replay.is_bare:
            return ()
        await operations.notes.go_on(self._note)
        while (plugins := callers.plugins_of(self._job.app_name, caller)) is None:
            await self._wait(self._why_not(agent_name, caller))
        if self._has_waited:
            await operations.notes.keep(self._note, True)  # This ends the job's wait.
        return plugins

    async def _wait(self, reason: str) -> None:
        operations = self._operations
        has_timeout = operations.replay.timeouts.next_deadline() is not None
        if has_timeout or not operations.notes.can_keep():
            raise JobError(reason)
        if not self._has_waited:
            await operations.notes.keep(self._note, True)
            self._has_waited = True
        now = clock.now()
        wait = Wait(
            kind="poll",
            entry=self._note,
            branch=operations.run_state.branch,
            until=now + _LOOK_SECONDS,
            every=_LOOK_SECONDS,
            reason=reason,
        )
        await operations.parking.pause(wait, now)

    def _why_not(self, agent_name: str, caller: Caller) -> str:
        return (
            f"{agent_name} does not run without its app's plugins, which this process lacks: "
            f"{', '.join(caller.plugins or ())}. In the agent's module, write "
            f"app = App(name={self._job.app_name!r}, root_agent=..., plugins=[...]), "
            "or pass plugins= to ask_agent."
        )


class CallLimit(BasePlugin):
    """Counts model calls in the store, against the job that the conversation itself started."""

    def __init__(self, caller: Caller) -> None:
        super().__init__(name="adk_longrun_call_limit")
        self._job_id = caller.first_job
        self._limit = run_config(caller).max_llm_calls
        self._refusal: str | None = None

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Raise a refusal as it is. ADK wraps what a plugin raises, or turns it into an event."""
        try:
            yield
        except Exception:
            if self._refusal is None:
                raise
        if self._refusal is not None:
            raise JobError(self._refusal)

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> None:
        if self._job_id is None or self._limit <= 0:
            return
        engine = await _engine.get()
        try:
            await engine.apply.persistently(
                self._job_id,
                lambda record, now: transitions.count_llm_call(record, self._limit, now),
            )
        except JobRefused as refusal:
            self._refusal = str(refusal)
            raise
