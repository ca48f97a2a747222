"""An agent whose jobs leave evidence of each run. Tests copy this file into an agent folder.

Its message is a JSON list of [tool, label, seconds]. As a script it is a host: it opens the
sessions that it is given, asks for whatever jobs they still lack, and ends when all have ended.
"""

import asyncio
import json
import os
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa
from google.adk.runners import Runner
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import LongRunningFunctionTool

from adk_longrun import CheckIns, Harness, Job, JobAgent, JobRefused, Jobs, RateLimit, long_running
from adk_longrun.offline import OfflineModel, call

VENDOR = RateLimit("vendor", 5)


@sa.event.listens_for(sa.Engine, "after_cursor_execute")
def freeze_inside_a_transaction(connection, cursor, statement, *_):
    if (pattern := os.environ.get("FAULT_FREEZE_AFTER")) and re.search(pattern, statement):
        del os.environ["FAULT_FREEZE_AFTER"]
        note("froze", "-")
        os.kill(os.getpid(), signal.SIGSTOP)


def note(what, label):
    with Path("runs.log").open("a") as log:
        log.write(f"{what} {label} {os.getpid()} {time.time()}\n")


def work(label, seconds, job):
    """Takes `seconds`, or if that is negative lasts until the file `release` exists."""
    note("began", label)
    began = time.monotonic()
    while (time.monotonic() < began + seconds) if seconds >= 0 else not Path("release").exists():
        job.report(1, 10)
        time.sleep(0.02)
    note("ended", label)
    return label


@long_running(restartable=True, check_ins=None)
def again(label: str, seconds: float, job: Job):
    return work(label, seconds, job)


@long_running(check_ins=None)
def once(label: str, seconds: float, job: Job):
    return work(label, seconds, job)


@long_running(restartable=True, concurrency=2, check_ins=CheckIns(every=1, backoff=1))
def limited(label: str, seconds: float, job: Job):
    return work(label, seconds, job)


@long_running(restartable=True, check_ins=None)
def fatal(label: str, seconds: float):
    note("began", label)
    os._exit(9)


@long_running(restartable=True, check_ins=None)
def forking(label: str, seconds: float):
    """Works in a forked child, which outlives a killed worker until the file `release` exists."""
    if not (child := os.fork()):
        work(label, seconds, Job("child"))
        os._exit(0)
    os.waitpid(child, 0)
    return label


@long_running(
    restartable=True, check_ins=None, max_attempts=1000, concurrency=4, per_tenant=3, hold_slot=True
)
async def staged(label: str, seconds: float, job: Job):
    """Each step gives the time at which it ran, so the result tells which run was stored."""

    def stage(name) -> float:
        note("step", f"{label}.{name}")
        time.sleep(seconds / 2)
        return time.time()

    first = await job.step("first", stage, "first", limit=VENDOR)
    answer = await job.ask(f"Go on with {label}?")
    return [label, answer, first, await job.step("second", stage, "second", limit=VENDOR)]


def rules(now):
    if now.said.startswith("["):
        return [call(tool, label=label, seconds=s) for tool, label, s in json.loads(now.said)]
    return json.dumps([each.response for each in now.news])


root_agent = JobAgent(
    name="faulty",
    model=OfflineModel(rules=rules, announce=False),
    tools=[
        LongRunningFunctionTool(each) for each in (again, once, limited, fatal, forking, staged)
    ],
)


async def host(plans):
    sessions = SqliteSessionService("sessions.db")

    async def see_through(harness, session_id, plan):
        chat = await harness.open(user_id="u", session_id=session_id)
        for job in plan:
            session = await sessions.get_session(app_name="app", user_id="u", session_id=session_id)
            answers = [each for event in session.events for each in event.get_function_responses()]
            answered = {each.id for each in answers if "job_id" in each.response}
            answered |= {each.id for each in await chat.pending()}
            asked = [each for event in session.events for each in event.get_function_calls()]
            if not any(each.args["label"] == job[1] and each.id in answered for each in asked):
                await chat.send(json.dumps([job]))
                await answer_until_all_have_ended(chat)
        await answer_until_all_have_ended(chat)

    async def answer_until_all_have_ended(chat):
        while await chat.pending():
            for job in chat.jobs():
                if job["status"] == "pending":
                    with suppress(JobRefused):
                        await Jobs().resolve(job["job_id"], "yes")
            await asyncio.sleep(0.2)

    async with Harness(
        Runner(app_name="app", agent=root_agent, session_service=sessions)
    ) as harness:
        await asyncio.gather(*(see_through(harness, *each) for each in plans.items()))


if __name__ == "__main__":
    from faulty.agent import host as imported_as_a_worker_does

    asyncio.run(imported_as_a_worker_does(json.loads(sys.argv[1])))
