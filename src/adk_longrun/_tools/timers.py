"""`Timers`: lets the model set reminders and schedules. A timer is a job that sleeps."""

from typing import Any, Self

from google.adk.agents import InvocationContext
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.tools import BaseTool, ToolContext
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.tool_configs import ToolArgsConfig

from .. import _adk
from .._core import clock
from .._core.errors import JobError
from .._core.function import JobFunction
from .._core.options import JobOptions
from .._core.record import Activity, Progress
from .._core.schedule import LIFETIME_DAYS, NO_LIMIT_DAYS, Schedule, schedule, zone_named
from .._delivery import trees
from .._delivery.reading import is_app_call
from .._engine.registry import registry
from .._execution.job import Job, operations_of
from . import starting
from .job_tools import tool_of

MAX_NOTE_CHARS = 2000
_LATE_SECONDS = 60
_UNREAD_DAYS = 30
_STEP_MINUTES = 10


async def _timer(note: str, plan: dict[str, Any], job: Job) -> str:
    current = Schedule(**plan)
    run_state = operations_of(job).run_state
    await job.sleep(max(0, current.due - clock.now()))
    # The time is a step, so that a rerun emits the very same firing.
    now = await job.step("firing", _time)
    following = current.after(now)
    unread_since = run_state.findings.unread_since
    if following:
        run_state.note(next_firing=following.local.isoformat())
        job.report(0, message=_describe_next_firings(following))
    if unread_since is None:  # While a firing is unread, no other is added.
        firing = {"note": note, "due": current.in_words()}
        if now > current.due + _LATE_SECONDS:
            firing["late"] = "It stands for any firings missed since."
        job.emit(firing)
    elif now > unread_since + _UNREAD_DAYS * 86400:
        return f"The timer has ended, since nobody read its firing for {_UNREAD_DAYS} days."
    if following:
        job.start_over(plan=following._asdict())
    if current.repeats:
        return f"The timer has ended. One lasts for {LIFETIME_DAYS} days at most."
    return "It was due once, and is over."


async def _time() -> float:
    return clock.now()


def _describe_next_firings(plan: Schedule) -> str:
    """Three firings show the model whether a cron means what it was meant to."""
    second = plan.after(plan.due)
    later = [each.in_words() for each in (second, second and second.after(second.due)) if each]
    then = f" Then {', and '.join(later)}." if later else ""
    return f"Next due: {plan.in_words()}.{then}"


def _refuse_in_a_step(plan: Schedule, ctx: InvocationContext) -> None:
    """A pipeline's step replies only once its jobs have ended, so a long timer would block it."""
    follows_to_the_end = trees.is_step(ctx) and isinstance(ctx.agent, _adk.HookedAgent)
    if not (follows_to_the_end or trees.is_inner(ctx)):
        return
    if plan.repeats:
        problem = "repeats"
    elif plan.due > clock.now() + _STEP_MINUTES * 60 and not trees.is_in_a_job(ctx):
        problem = f"is due in more than {_STEP_MINUTES} minutes"
    else:
        return
    raise JobError(
        "No timer is set. You are a step of a larger task, which cannot wait for a timer that "
        f"{problem}. Reply that the agent that talks to the user must set it, with Timers()."
    )


_TIMER = JobFunction(
    body=_timer,
    handle=Job,
    options=JobOptions(name="adk_longrun.timer", restartable=True, milestones=(), check_ins=None),
)
registry.add(_TIMER)
registry.tool_names.add("set_timer")


class Timers(BaseToolset):
    """The tool `set_timer`. `timezone`, such as "Europe/Berlin", is its default zone."""

    job_function = _TIMER

    def __init__(self, timezone: str | None = None) -> None:
        super().__init__()
        try:
            self.timezone = timezone and zone_named(timezone).key
        except JobError as error:
            raise ValueError(str(error)) from None

    @classmethod
    def from_config(cls, config: ToolArgsConfig, config_abs_path: str) -> Self:
        return cls(**config.model_dump())

    async def get_tools(self, readonly_context: ReadonlyContext | None = None) -> list[BaseTool]:
        tool = tool_of(self.set_timer)
        vars(tool.func)["job_function"] = _TIMER
        return [tool]

    async def set_timer(
        self,
        note: str,
        tool_context: ToolContext,
        seconds: float | None = None,
        at: str | None = None,
        cron: str | None = None,
        every_seconds: float | None = None,
        timezone: str | None = None,
    ) -> Any:
        """Set a reminder or a schedule, as a job. When it is due you get your `note` back: do then
        what the user has asked for, and no more. Give one of: `seconds` from now; `at`, such as
        2030-01-31T09:00, tomorrow 09:00, or 09:00 for the next such time; `cron`, such as
        0 9 * * 1-5; and `every_seconds`. Give a `timezone`, such as Europe/Berlin, only if you know
        the user's. Tell them when it is due.
        """
        if not isinstance(note, str) or not 0 < len(note.strip()) <= MAX_NOTE_CHARS:
            raise JobError(f"The note must be text of 1 to {MAX_NOTE_CHARS:,} characters.")
        days = NO_LIMIT_DAYS if is_app_call(tool_context.function_call_id) else LIFETIME_DAYS
        zone = timezone or self.timezone
        plan = schedule(clock.now(), seconds, at, cron, zone, every_seconds, days)
        _refuse_in_a_step(plan, tool_context.get_invocation_context())
        given = {
            "note": note,
            "seconds": seconds,
            "at": at,
            "cron": cron,
            "timezone": timezone,
            "every_seconds": every_seconds,
        }
        shown = Activity(
            next_firing=plan.local.isoformat(),
            progress=Progress(message=_describe_next_firings(plan)),
        )
        call = starting.ModelCall("set_timer", {k: v for k, v in given.items() if v}, shown)
        if plan.repeats:
            call = call._replace(identity=[plan.cron or plan.every, plan.zone])
        return await starting.start(
            _TIMER, {"note": note, "plan": plan._asdict()}, tool_context, call
        )
