"""Model calls for waits that last, for many jobs at once, and for a model that never gives up."""

import asyncio
import logging

from google.adk.agents import RunConfig
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool

from adk_longrun import Harness, Job, JobAgent, JobError, long_running, person_task
from adk_longrun.offline import Situation
from adk_longrun.testing import call, virtual_time

from .common import Forgetful, row

DAY = 86400


@long_running(restartable=True)
async def nap(job: Job) -> None:
    await job.sleep(DAY)


@person_task(expires_seconds=DAY, default="no")
def approval() -> str:
    return "May we?"


@long_running
async def quiet(seconds: int, label: int = 0) -> None:
    await asyncio.sleep(seconds)


@long_running(check_ins=None)
async def doomed() -> None:
    await asyncio.sleep(1)
    raise JobError("No luck.")


def ticks() -> dict:
    return {"status": "pending"}


@virtual_time
async def requests_of(calls, seconds, *, retries=False, limit=500):
    """Have the model make these calls a second apart. Gives each request's time and kind.

    Each call follows an injected tick, since a message of the user's would put check-ins off.
    """
    loop, seen = asyncio.get_running_loop(), []

    def decide(request):
        now = Situation.of(request)
        seen.append((loop.time(), any("check_in" in each.response for each in now.news)))
        if retries and not now.open_jobs():
            return call("doomed")
        is_cued = now.said or any("tick" in each.response for each in now.news)
        return calls.pop(0) if is_cued else "Noted."

    async def on_turn(conversation, turn):
        pass

    tools = [LongRunningFunctionTool(each) for each in (nap, approval, quiet, doomed, ticks)]
    runner = InMemoryRunner(JobAgent(name="agent", model=Forgetful(decide), tools=tools))
    config = RunConfig(max_llm_calls=limit)
    async with Harness(runner, run_config=config, on_turn=on_turn) as harness:
        conversation = await harness.open(user_id="u")
        await conversation.send("go")
        while calls and not retries:
            await asyncio.sleep(1)
            await conversation.inject((await conversation.pending())[0].id, {"tick": len(calls)})
        await asyncio.sleep(seconds)
    return seen


def check_in_turns(jobs):
    starts = [call("ticks"), *(call("quiet", seconds=600, label=n) for n in range(jobs))]
    return sum(is_check_in for _, is_check_in in requests_of(starts, 700))


def run():
    logging.getLogger("adk_longrun").disabled = True  # It would report each doomed job.
    slept = len(requests_of([call("nap")], DAY + 60))
    asked = len(requests_of([call("approval")], DAY + 60))
    many, few = check_in_turns(30), check_in_turns(3)
    retried = len(requests_of([call("doomed")], DAY - 60, retries=True, limit=50))
    return [
        row("Model calls for a day's `job.sleep`", str(slept), "3", slept <= 3),
        row("Model calls for a day's wait for a person", str(asked), "8", asked <= 8),
        row(
            "Check-in turns for 30 quiet jobs of 10 minutes, begun a second apart, beside 3",
            f"{many} and {few}: {many / few:.1f}x",
            "3x",
            many <= 3 * few,
        ),
        row(
            "Model calls in a day if the model retries a failing job for ever, `max_llm_calls=50`",
            str(retried),
            "50",
            retried <= 50,
        ),
    ]
