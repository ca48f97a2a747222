"""What the library adds to a quick call and to a report."""

import asyncio
import time
import timeit

from google.adk.runners import InMemoryRunner
from google.adk.tools import FunctionTool, LongRunningFunctionTool, ToolContext

from adk_longrun import Job, JobAgent, background, long_running
from adk_longrun.testing import MockGemini, call

from .common import Forgetful, drain, median_ms, message, new_session, row


async def result_of(agent, tool, **args):
    runner = InMemoryRunner(agent.clone({"model": MockGemini(call(tool, **args), then="ok")}))
    events = await drain(runner, (await new_session(runner)).id, message("go"))
    return [each for event in events for each in event.get_function_responses()][-1].response[
        "result"
    ]


def quick_call():
    """A whole turn, with a mock that takes no time. The sides take turns."""

    def plain(tool_context: ToolContext) -> dict:
        """Count."""
        tool_context.state["n"] = tool_context.state.get("n", 0) + 1
        return {}

    async def waited(tool_context: ToolContext) -> dict:
        """Count."""
        return plain(tool_context)

    async def turns(tool):
        def decide(request):
            return call(tool.__name__) if request.contents[-1].parts[-1].text else "ok"

        tools, seconds = (FunctionTool(tool), background(tool)), ([], [])
        agents = [JobAgent(name="agent", model=Forgetful(decide), tools=[each]) for each in tools]
        runners = list(map(InMemoryRunner, agents))
        for _ in range(300):
            for runner, times in zip(runners, seconds, strict=True):
                session, began = await new_session(runner), time.perf_counter()
                await drain(runner, session.id, message("go"))
                times.append(time.perf_counter() - began)
        return map(median_ms, seconds)

    rows = []
    for kind, tool in (("an async", waited), ("a sync", plain)):
        bare, ours = asyncio.run(turns(tool))
        result = f"{ours:.2f} ms; the bare tool {bare:.2f} ms: {ours / bare:.2f}x"
        measure = f"A turn with a quick `background` call of {kind} function"
        rows.append(row(measure, result, "1.1x", ours <= 1.1 * bare))
    return rows


class Empty:
    def report(self, done, total, message=None):
        pass


def nanoseconds(job, count=2_000_000):
    """The time of one call, less that of the loop around it."""
    loops = ("for n in range(count): job.report(n, count)", "for n in range(count): pass")
    names = {"job": job, "count": count}
    calls, loop = (min(timeit.repeat(each, globals=names, number=1, repeat=7)) for each in loops)
    return (calls - loop) / count * 1e9


def report():
    @long_running(check_ins=None)
    def count(job: Job) -> list:
        """Report in a tight loop."""
        return [nanoseconds(job), nanoseconds(Empty())]

    agent = JobAgent(name="agent", tools=[LongRunningFunctionTool(count)])
    ours, empty = asyncio.run(result_of(agent, "count"))
    result = f"{ours:.0f} ns; an empty method {empty:.0f} ns: {ours / empty:.1f}x"
    return [row("`job.report` in a tight loop", result, "5x", ours <= 5 * empty)]
