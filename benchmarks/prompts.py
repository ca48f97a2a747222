"""What the library puts in a prompt, and how much of it a provider's prefix cache can serve."""

import asyncio
import itertools
import os.path

from google.adk.agents import Agent
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool

from adk_longrun import Job, JobAgent, JobTools, WaitTool, long_running
from adk_longrun.testing import MockGemini, call, virtual_time

from .common import drain, message, new_session, row


def pieces(request):
    return [each.model_dump_json(exclude_none=True) for each in (request.config, *request.contents)]


@virtual_time
async def cache():
    @long_running(check_ins=None, milestones=range(10, 100, 10))
    async def work(job: Job) -> dict:
        """A job with nine milestones and a result."""
        for done in range(1, 11):
            await asyncio.sleep(10)
            job.report(done, 10)
        return {"rows": 10}

    # The job is started first, which is the worst case: all the talk comes after its call.
    talk = " ".join(f"Line {number:06}." for number in range(200_000 // 13))
    model = MockGemini(call("work"), talk, then="Noted.")
    tools = [LongRunningFunctionTool(work), WaitTool(), JobTools()]
    runner = InMemoryRunner(JobAgent(name="agent", model=model, tools=tools))
    await drain(runner, (await new_session(runner)).id, message("go"))
    sent = [pieces(request) for request in model.requests[1:]]
    assert len(sent) == 11, len(sent)
    missed = new = 0
    for before, after in itertools.pairwise(sent):
        shared = os.path.commonprefix(["".join(before), "".join(after)])  # noqa: RUF071
        # The talk is new to the first update's request on any design, so it is left out.
        talk_size = sum(len(each) for each in after if talk in each and each not in before)
        missed += len("".join(after)) - len(shared) - talk_size
        new += len("".join(after)) - len("".join(before)) - talk_size
    return [
        row(
            "Characters that a prefix cache cannot serve, 10 updates in a 200,000-character talk",
            f"{missed:,}; the new text {new:,}: {missed / new:.2f}x",
            "1.1x",
            missed <= 1.1 * new,
        )
    ]


@virtual_time
async def additions():
    async def work() -> dict:
        """A job."""
        return {}

    async def size(kind, *tools):
        model = MockGemini("ok")
        runner = InMemoryRunner(kind(name="agent", model=model, tools=list(tools)))
        await drain(runner, (await new_session(runner)).id, message("go"))
        return len("".join(pieces(model.requests[0])))

    ours = await size(JobAgent, LongRunningFunctionTool(long_running(work)), WaitTool(), JobTools())
    added = ours - await size(Agent, LongRunningFunctionTool(work))
    measure = "Characters added to each request, with `WaitTool` and `JobTools`"
    return [row(measure, f"{added:,}", "2,600", added <= 2600)]
