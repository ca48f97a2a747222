"""Starts a job through an agent, and then watches it as an operator would."""

import asyncio
import secrets

from adk_longrun import Jobs
from adk_longrun.testing import MockGemini, call

from .talk import FINAL, Talk, agent_with, responses


async def first_response(tool, user="u", session=None, state=None, **args):
    talk = Talk(
        agent_with(MockGemini(call(tool.__name__, **args), then="started"), tool),
        user=user,
        session=session or secrets.token_hex(4),
    )
    stream = talk.stream("go", state_delta=state)
    async for event in stream:
        if found := responses([event], tool.__name__):
            await stream.aclose()
            return found[0]
    raise AssertionError("The tool gave no response.")


async def start(tool, **options):
    return (await first_response(tool, **options))["job_id"]


async def watch(job_id, condition, seconds=60):
    """The job's description, once it meets the condition."""
    pause = 0.01
    async with asyncio.timeout(seconds):
        while not condition(job := await Jobs().get(job_id)):
            await asyncio.sleep(pause := min(pause * 1.5, seconds / 300))
    return job


async def reaches(job_id, *states, seconds=60):
    """Fails at once if the job ends in another state."""
    job = await watch(job_id, lambda job: job["state"] in (*states, *FINAL), seconds)
    assert job["state"] in (states or FINAL), job
    return job


async def ended(tool, **options):
    return await reaches(await start(tool, **options), seconds=3600)


async def undone(job_id, seconds=600):
    return await watch(job_id, lambda job: job.get("undo") in ("done", "failed"), seconds)


async def reached(event):
    async with asyncio.timeout(60):
        while not event.is_set():
            await asyncio.sleep(0.01)


def history(job):
    return [entry["event"] for entry in job["history"]]
