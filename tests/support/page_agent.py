"""An agent for the page's tests: it streams, says what it is told to, and has unruly jobs."""

import asyncio
import json
from pathlib import Path

from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import FunctionTool, LongRunningFunctionTool
from google.genai import types
from PIL import Image

from adk_longrun import Job, JobAgent, JobError, Timers, long_running, person_task
from adk_longrun.offline import Situation, call


async def released(name):
    while not Path(name).exists():
        await asyncio.sleep(0.02)


@long_running(check_ins=None)
async def noisy(text: str, job: Job):
    job.report(1, 10, text)
    if Path("mended").exists():
        return "It worked this time."
    await released("fail")
    raise JobError(text)


@long_running(check_ins=None, restartable=True)
async def linger(text: str):
    await released(text)


@long_running(check_ins=None, restartable=True)
async def deploy(text: str, job: Job):
    return {"deployed": await job.ask(text, choices=["yes", "no"]) == "yes"}


@long_running(check_ins=None)
def make_files(text: str, job: Job):
    Image.new("RGB", (240, 120), "teal").save("chart.png")
    Path("large.bin").write_bytes(bytes(21 << 20))
    job.attach("chart.png")
    job.attach("large.bin")


@long_running(check_ins=None)
async def find(text: str, job: Job):
    for finding in ("first", "the secret", {"rows": 3}):
        job.emit(finding)
    await released("found")
    job.emit(text)


def mask(tool, args, tool_context, tool_response):
    if "secret" in (text := json.dumps(tool_response)):
        return json.loads(text.replace("secret", "****"))
    return None


@person_task(choices=["approve", "deny"], check_ins=None)
def refund(text: str):
    return f"Refund {text}?"


@person_task(check_ins=None, operator_only=False)
def ask(text: str):
    return text


@person_task(choices=["red", "blue"], check_ins=None, operator_only=False)
def choose(text: str):
    return text


@person_task(check_ins=None, operator_only=False)
def ask_the_account_manager_for_a_reference(text: str):
    return text


def wipe(text: str):
    return "wiped"


class Parrot(BaseLlm):
    """Takes the user's first word as a command, and the rest as its text. An & makes more calls."""

    model: str = "parrot"

    async def generate_content_async(self, llm_request, stream=False):
        now = Situation.of(llm_request)
        command, _, text = now.said.partition(" ")
        if command == "stream":
            for piece in text.partition(" "):
                yield LlmResponse(content=types.ModelContent(piece), partial=True)
                await released("stream")
        files = [part.inline_data for part in llm_request.contents[-1].parts if part.inline_data]
        if command in llm_request.tools_dict:
            parts = [call(command, text=each) for each in text.split(" & ")]
        elif command == "remind":
            parts = [call("set_timer", note=text, seconds=2 * 86400 + 1800)]
        elif command == "read":
            parts = [types.Part(text=f"{f.display_name}: {len(f.data)} bytes. ") for f in files]
        else:
            news = [each.response.get("result", each.response.get("status")) for each in now.news]
            parts = [types.Part(text=text or f"News: {news}")]
        yield LlmResponse(content=types.ModelContent(parts))


root_agent = JobAgent(
    name="parrot",
    model=Parrot(),
    after_tool_callback=mask,
    tools=[
        *map(
            LongRunningFunctionTool, (noisy, linger, deploy, make_files, find, refund, ask, choose)
        ),
        LongRunningFunctionTool(ask_the_account_manager_for_a_reference),
        Timers(),
        FunctionTool(wipe, require_confirmation=True),
    ],
)
