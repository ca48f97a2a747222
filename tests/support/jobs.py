"""Starts a job through an agent, and then watches it as an operator would."""

import asyncio
import secrets
import socket
import sqlite3
from contextlib import closing
from pathlib import Path

from adk_longrun import Jobs, long_running
from adk_longrun.testing import MockGemini, call

from .processes import until
from .talk import FINAL, Talk, agent_with, responses


def durable(body):
    """A restartable job with no check-ins, which may be defined inside a test."""
    return long_running(restartable=True, check_ins=None, name=body.__name__)(body)


async def first_response(tool, user="u", session=None, state=None, toolset=None, **args):
    """`tool` is a job function, or the name of a tool in `toolset`."""
    name = tool if toolset else tool.__name__
    model = MockGemini(call(name, **args), then="started")
    talk = Talk(
        agent_with(model, tools=[toolset]) if toolset else agent_with(model, tool),
        user=user,
        session=session or secrets.token_hex(4),
    )
    events = await talk.say_until("go", lambda event: responses([event], name), state_delta=state)
    found = responses(events, name)
    assert found, "The tool gave no response."
    return found[0]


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


async def settled(job_id, seconds=3600):
    """The job once it has ended, and has nothing left to undo or to clean up."""

    def is_settled(job):
        is_busy = job.get("still_running") or "owed" in (job.get("undo"), job.get("cleanup"))
        return job["state"] in FINAL and not is_busy

    return await watch(job_id, is_settled, seconds)


async def reached(event):
    async with asyncio.timeout(60):
        while not event.is_set():
            await asyncio.sleep(0.01)


def stored_text(path):
    """All that a SQLite store holds."""
    with closing(sqlite3.connect(path)) as store:
        tables = store.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return repr([store.execute(f"SELECT * FROM {name}").fetchall() for (name,) in tables])


def server_notes():
    return Path("server.log").read_text().splitlines() if Path("server.log").exists() else []


def listening(port):
    def accepts():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    until(accepts)


def history(job):
    return [entry["event"] for entry in job["history"]]
