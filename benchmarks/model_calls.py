"""Model calls and prompt size for one job, in virtual time."""

import asyncio

from google.adk.agents import Agent, RunConfig
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool

from adk_longrun import Job, JobAgent, JobTools, WaitTool, long_running
from adk_longrun.testing import call, virtual_time

from .common import Forgetful, drain, message, new_session

LENGTHS = {"10 s": 10, "10 min": 600, "2 h": 7200}
UNLIMITED = RunConfig(max_llm_calls=100_000)


def now():
    return asyncio.get_running_loop().time()


class Meter:
    def __init__(self, decide):
        self.calls = self.characters = 0
        self.decide, self.model = decide, Forgetful(self.answer)

    def answer(self, request):
        self.calls += 1
        self.last_call_at = now()
        sent = [request.config, *request.contents]
        self.characters += sum(len(each.model_dump_json(exclude_none=True)) for each in sent)
        return self.decide(request.contents[-1].parts[-1])

    async def converse(self, kind, tools):
        runner = InMemoryRunner(kind(name="agent", model=self.model, tools=tools))
        session = await new_session(runner)
        await drain(runner, session.id, message("go"), run_config=UNLIMITED)
        return runner, session


@virtual_time
async def blind_wait(seconds, interval):
    """Baseline (a): sleep, check, and again, with stock ADK."""

    def start() -> dict:
        """Start the job."""
        return {"status": "running"}

    async def sleep(seconds: float) -> dict:
        """Let time pass."""
        await asyncio.sleep(seconds)
        return {"slept": seconds}

    async def check() -> dict:
        """Get the job's status."""
        return {"status": "done" if now() >= seconds - 1e-3 else "running"}

    def decide(last):
        if last.text:
            return call("start")
        if last.function_response.name == "sleep":
            return call("check")
        done = last.function_response.response["status"] == "done"
        return "Done." if done else call("sleep", seconds=interval)

    meter = Meter(decide)
    await meter.converse(Agent, [start, sleep, check])
    return meter


@virtual_time
async def turn_every_5_seconds(seconds):
    """Baseline (b): the host wakes the model on a fixed beat, with stock ADK."""

    async def start() -> dict:
        """Start the job."""
        return {"status": "running"}

    meter = Meter(lambda last: call("start") if last.text == "go" else "Noted.")
    runner, session = await meter.converse(Agent, [LongRunningFunctionTool(start)])
    for elapsed in range(5, seconds + 1, 5):
        await asyncio.sleep(5)
        state = "done" if elapsed >= seconds else "still running"
        await drain(runner, session.id, message(f"The job is {state} after {elapsed} s."))
    return meter


@virtual_time
async def ours(seconds, reports, expected=None):
    @long_running(expected_seconds=expected)
    async def start(job: Job) -> dict:
        """Start the job."""
        for done in range(seconds):
            if reports:
                job.report(done, seconds)
            await asyncio.sleep(1)
        return {}

    meter = Meter(lambda last: call("start") if last.text == "go" else "Noted.")
    await meter.converse(JobAgent, [LongRunningFunctionTool(start), WaitTool(), JobTools()])
    return meter


def run():
    ways = {
        "adk-longrun, reporting every second": lambda n: ours(n, True),
        "adk-longrun, silent, its first run": lambda n: ours(n, False),
        "adk-longrun, silent, `expected_seconds` set": lambda n: ours(n, False, n),
        "(a) blind wait of 30 s, then a check": lambda n: blind_wait(n, 30),
        "(a) blind wait of 5 s, then a check": lambda n: blind_wait(n, 5),
        "(b) a model turn every 5 s": turn_every_5_seconds,
    }

    def cell(name, seconds):
        if " 5 s" in name and seconds > 600:  # Thousands of growing prompts take many minutes.
            return None
        meter = ways[name](seconds)
        return meter.calls, meter.characters

    table = {name: {label: cell(name, n) for label, n in LENGTHS.items()} for name in ways}
    return [{"calls": table}]
