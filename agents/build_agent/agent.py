from typing import Annotated, Any

from google.adk.tools import LongRunningFunctionTool, ToolContext
from pydantic import AfterValidator

from adk_longrun import Job, JobAgent, JobError, Jobs, JobTools, WaitTool, long_running
from adk_longrun.offline import choose_model

from . import build, config, offline


@long_running(restartable=True, concurrency=2, deadline_seconds=3600)
async def start_build(
    target: Annotated[str, AfterValidator(config.known_target)], job: Job
) -> dict[str, Any]:
    """Start building a target, such as "app". The job_id that it returns is the build's id."""
    return await build.run(config.load()[target], job)


async def check_build_status(build_id: str, tool_context: ToolContext) -> dict[str, Any]:
    """Get a build's status and the end of its log, when the user asks about either."""
    try:
        job = await Jobs(tool_context).get(build_id)
    except JobError as error:
        return {"error": str(error)}
    status = {"done": "passed", "orphaned": "queued"}.get(job["state"], job["state"])
    facts = {key: job[key] for key in job if key not in ("job_id", "status", "state", "name")}
    return {"build_id": job["job_id"], "status": status, **facts}


root_agent = JobAgent(
    name="build_agent",
    model=choose_model(offline.rules),
    description="Runs a project's builds and reports how they went.",
    instruction=(
        "You run builds, only when the user asks for one. After start_build, say that it has "
        "begun: its result comes by itself. If an update brings a build's question, put it to the "
        'user with ask_user until it gets a clear answer, which "ok thanks" is not. Then call '
        "answer_job with the user's answer. Say how each build ended, and if it was restarted or "
        "cancelled. For a failure, give the step, the exit code and the cause that the log shows. "
        "Show a log in a code block."
    ),
    tools=[
        LongRunningFunctionTool(func=start_build),
        check_build_status,  # It takes the place of check_job.
        WaitTool(),
        JobTools(tool_filter=["list_jobs", "cancel_job", "answer_job", "keep_waiting", "ask_user"]),
    ],
)
