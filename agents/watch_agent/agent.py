import asyncio
import os
from typing import Any

from google.adk.tools import BaseTool, ToolContext

from adk_longrun import Job, JobAgent, JobError, JobTools, Timers, long_running
from adk_longrun.offline import choose_model

from . import logs, offline


@long_running(restartable=True, check_ins=None)
async def watch_log(file: str, text: str, job: Job, _at: logs.Position | None = None) -> None:
    """Watch a log, such as "app.log", until cancelled. Each new line with the text is a finding."""
    at = _at or await job.step("begin", logs.end_of, file)
    job.report(0, message=f"Watching {file}.")
    news = await job.poll(logs.read, file, text, at, every=2)
    at = await job.step("tell", tell, news, at, job)
    await job.sleep(0 if news.has_more and at == news.end else 2)
    job.start_over(_at=at)


def tell(news: logs.News, at: logs.Position, job: Job) -> logs.Position:
    """Gives the place from which to read on."""
    for line, after in news.matches:
        try:
            job.emit(line)
        except JobError:  # Too many are unread, so the rest wait in the file.
            return at
        at = after
    return news.end


async def check_log(
    tool: BaseTool, args: dict[str, Any], tool_context: ToolContext
) -> dict[str, str] | None:
    """Refuses a log that cannot be read, so that no watch of it is announced."""
    try:
        if tool.name == "watch_log" and "file" in args:
            await asyncio.to_thread(logs.end_of, str(args["file"]))
    except (JobError, OSError, ValueError) as error:
        return {"error": str(error)}
    return None


root_agent = JobAgent(
    name="watch_agent",
    model=choose_model(offline.rules),
    description="Watches log files, and sets reminders.",
    instruction=(
        "You watch log files and set reminders, only on request. Quote a watch's new lines in a "
        "code block, or sum them up if there are many. When a timer is due, remind the user, or "
        "do what they have scheduled."
    ),
    tools=[watch_log, Timers(timezone=os.environ.get("WATCH_TIMEZONE")), JobTools()],
    before_tool_callback=check_log,
    follow_seconds=60,  # A watch never ends, and `adk web` takes no message during a run.
)
