"""The agent of the `every-state-v3` fixtures. Its message is a JSON list of [tool, label].

The dumps were made with commit e50fe6d, from this file, by three processes that each got SIGKILL.
The first served the router. Its `on_turn` never returned for "unhanded", and its model never
answered the first of two messages in "inbox". The second started the other jobs with a `Runner`,
leaving each run before a result came, but for the first. It was frozen once every job had ended,
parked or come to wait for the file `release`. The third only enqueued: it cancelled "cancelled",
and started "for-workers" and the last two in the line. They are dumped as those of format 2 are.
"""

import asyncio
import json
from pathlib import Path

from google.adk.tools import LongRunningFunctionTool

from adk_longrun import (
    Job,
    JobAgent,
    JobError,
    Timers,
    ask_agent,
    background,
    long_running,
    person_task,
)
from adk_longrun.offline import OfflineModel, call

durable = long_running(restartable=True, check_ins=None)


def note(what, label):
    with Path("runs.log").open("a") as log:
        log.write(f"{what} {label} 0 0\n")


def make(label):
    note("step", label)
    return label


def discard(label):
    note("undo", label)


def verdict():
    return "approved" if Path("release").exists() else None


async def released():
    while not verdict():
        await asyncio.sleep(0.1)


def make_if_released(label):
    if not verdict():
        raise OSError("Not yet.")
    return make(label)


@long_running(check_ins=None)
async def once(label: str, job: Job):
    note("began", label)
    if label == "interrupted":
        await released()
    job.set_state("last", label)
    return label


@durable
async def fails(label: str, job: Job):
    await job.step("reserve", make, f"{label}.reserve", undo=discard)
    raise JobError("It broke.", {"code": 2})


@long_running(restartable=True, check_ins=None, concurrency=1)
async def in_line(label: str, job: Job):
    note("turn", label)
    first = await job.step("first", make, f"{label}.first")
    await released()
    return [first, await job.step("second", make, f"{label}.second")]


@durable
async def polls(label: str, job: Job):
    ticket = await job.step("submit", make, f"{label}.submit", undo=discard)
    return [ticket, await job.poll(verdict, every=60)]


@durable
async def receives(label: str, job: Job):
    return [await job.receive(), await job.receive(topic="paid")]


@durable
async def sleeps(label: str, job: Job):
    await job.sleep(600)
    return await job.receive(topic="early")


@durable
async def retries(label: str, job: Job):
    return await job.step("call", make_if_released, f"{label}.call", retries=20)


@durable
async def asks(label: str, job: Job):
    await job.step("draft", make, f"{label}.draft")
    expiry = {"expires_seconds": 600, "default": "no"} if label == "expiring" else {}
    return await job.ask("Publish?", choices=["yes", "no"], **expiry)


async def review(item, job):
    await job.step("read", make, f"mapped.{item}")
    if item == "polled":
        return await job.poll(verdict, every=60)
    return await job.ask(f"Keep {item}?") if item != "plain" else item


@durable
async def maps(label: str, job: Job):
    return await job.map("review", review, ["plain", "cats", "dogs", "polled"])


@durable
async def watches(label: str, job: Job):
    job.emit("first")
    job.emit("second")
    await job.sleep(600)
    job.emit("third")


@person_task(choices=["yes", "no"], check_ins=None)
def approve(label: str):
    return f"Approve {label}?"


async def draw(label: str):
    note("began", label)
    await released()
    return label


def rules(now):
    if now.said.startswith("["):
        return [
            call(tool, note=label, seconds=600) if tool == "set_timer" else call(tool, label=label)
            for tool, label in json.loads(now.said)
        ]
    return f"Heard {now.said}" if now.said else "ok"


model = OfflineModel(rules=rules, announce=False)
colleague = JobAgent(name="colleague", model=model, tools=[LongRunningFunctionTool(polls)])


@durable
async def delegates(label: str, job: Job):
    return await ask_agent(colleague, '[["polls", "inner"]]', job)


async def hold_up(callback_context, llm_request):
    if llm_request.contents[-1].parts[0].text == "slow":
        await released()


plain = (once, fails, in_line, polls, receives, sleeps, retries, asks, maps, watches, delegates)
root_agent = JobAgent(
    name="upgraded",
    model=model,
    before_model_callback=hold_up,
    tools=[
        *map(LongRunningFunctionTool, (*plain, approve)),
        background(draw, after_seconds=0.1, check_ins=None),
        Timers(),
    ],
)
