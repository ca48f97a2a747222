"""An MCP task as a job. It asks a question, which the user answers in the conversation.

It needs the package's `mcp` extra, and `fastmcp[tasks]` for the server.
"""

import asyncio
import sys
from pathlib import Path

from google.adk.runners import InMemoryRunner
from mcp import StdioServerParameters

from adk_longrun import JobAgent, JobTools
from adk_longrun.mcp import McpJobs
from adk_longrun.offline import Reply, Situation, call, choose_model

KITCHEN = Path(__file__).parent / "stand_ins" / "kitchen.py"


def rules(now: Situation) -> Reply:
    if now.said:
        for job in (each.response for each in now.open_jobs()):
            ids = {"job_id": job["job_id"], "question_id": job["question_id"]}
            return call("answer_job", **ids, answer=now.said)
        return call("bake")
    job = now.news[-1].response
    return str(job.get("result") or job.get("error") or job["message"])


async def main() -> None:
    kitchen = McpJobs(StdioServerParameters(command=sys.executable, args=[str(KITCHEN)]))
    agent = JobAgent(name="baker", model=choose_model(rules), tools=[kitchen, JobTools()])
    async with InMemoryRunner(agent) as runner:
        await runner.run_debug(["Bake me a cake", "Lemon"])


if __name__ == "__main__":
    asyncio.run(main())
