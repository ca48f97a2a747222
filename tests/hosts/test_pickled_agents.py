"""Agent Engine's SDK deep-copies an agent, and cloudpickles it for another process."""

import copy
import json
import sys
from pathlib import Path

import cloudpickle
import pytest
from support.jobs import listening, reaches, start
from support.postgres import free_port
from support.processes import ROOT

from adk_longrun import long_running
from adk_longrun._engine.registry import registry
from adk_longrun.testing import virtual_time

DEPLOY = """
from __future__ import annotations

import asyncio, copy, os, sys
from pathlib import Path

import cloudpickle
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool
from mcp import StdioServerParameters
from pydantic import BaseModel

from adk_longrun import Job, JobAgent, Jobs, JobTools, WaitTool, long_running, person_task
from adk_longrun.a2a import remote_agent
from adk_longrun.mcp import McpJobs
from adk_longrun.offline import OfflineModel, call

class Order(BaseModel):
    count: int

@long_running(restartable=True)
async def double(order: Order, job: Job):
    return [double.__name__, await job.step("double", lambda: order.count * 2)]

@person_task()
def approve(what: str):
    return f"Approve {what}?"

def export_for(tenant, tool, **options):
    async def export(is_slow: bool = False):
        await asyncio.sleep(600 if is_slow and "crash" in sys.argv else 0)
        return tenant
    export.__name__ = tool
    return long_running(**options)(export)

CALLS = {
    "all": [
        call("double", order={"count": 2}), call("approve", what="it"), call("unnamed"),
        call("named"), call("ask", request="quick"), call("add", a=1, b=2),
    ],
    "warm": [call("double", order={"count": 1}), call("add", a=1, b=1)],
    "slow": [call("named", is_slow=True), *(call("unnamed", is_slow=True) for _ in "12")],
    "one": call("unnamed"),
}
jobs = [
    double,
    approve,
    export_for("globex", "unnamed", concurrency=1),
    export_for("acme", "named", restartable=True, name="export for acme"),
]
tools = [*map(LongRunningFunctionTool, jobs), JobTools(), WaitTool()]
if sys.argv[1] != "crash":
    server = StdioServerParameters(
        command=sys.executable, args=[sys.argv[2]], env={"FASTMCP_CHECK_FOR_UPDATES": "off"}
    )
    tools += [remote_agent(sys.argv[1], name="ask", description="Ask."), McpJobs(server)]
model = OfflineModel(rules=lambda now: CALLS.get(now.said, "ok"))
agent = JobAgent(name="a", model=model, tools=tools)

async def main():
    runner = InMemoryRunner(agent)
    run = asyncio.create_task(runner.run_debug("slow" if "crash" in sys.argv else "warm"))
    if "crash" in sys.argv:
        while sorted(job["state"] for job in await Jobs().list()) != ["queued", *["running"] * 2]:
            await asyncio.sleep(0.05)
    else:
        await run  # The agent is pickled with its caches full and its connection open.
    Path("agent.pkl").write_bytes(cloudpickle.dumps(copy.deepcopy(agent)))
    if "crash" in sys.argv:
        os._exit(9)
    await runner.close()

asyncio.run(main())
"""
HOST = """
import asyncio, json, pickle, sys
from pathlib import Path

agent = pickle.loads(Path("agent.pkl").read_bytes())

from google.adk.runners import InMemoryRunner
from adk_longrun import Jobs

async def main():
    async with InMemoryRunner(agent) as runner:
        run = asyncio.create_task(runner.run_debug(sys.argv[1], session_id="host"))
        while not run.done() or any(job["status"] == "in-progress" for job in await Jobs().list()):
            for job in await Jobs().list(state="pending"):
                await Jobs().resolve(job["job_id"], job["message"])
            await asyncio.sleep(0.05)
        await run
    jobs = await Jobs().list(session=sys.argv[2])
    print("JOBS", json.dumps([[job["name"], job.get("result") or job["error"]] for job in jobs]))

asyncio.run(main())
"""


@pytest.fixture
def deploy(processes):
    def run(*args, code=0):
        Path("deploy.py").write_text(DEPLOY)
        processes.run(sys.executable, "deploy.py", *args, code=code)
        Path("deploy.py").unlink()

    return run


def host(processes, message, session):
    """The outcomes of a session's jobs, once a new process has run the pickled agent."""
    output = processes.run(sys.executable, "-c", HOST, message, session)
    return json.loads(output.partition("JOBS ")[2].splitlines()[0])


def test_every_kind_of_job_runs_in_the_process_that_unpickles_it(processes, deploy):
    processes.start(sys.executable, ROOT / "tests/support/a2a_server.py", port := free_port())
    deploy(f"http://127.0.0.1:{port}", ROOT / "tests/support/mcp_server.py")
    listening(port)
    assert dict(host(processes, "all", "host")) == {
        "double": ["double", 4],
        "approve": {"answer": "Approve it?", "answered_by": "person"},
        "unnamed": "globex",
        "named": "acme",
        "ask": "At once.",
        "add": {"sum": 3},
    }
    names = {job["name"]: job["function"] for job in processes.jobs()}
    assert (names["double"], names["named"]) == ("deploy.double", "export for acme")


def test_after_a_crash_a_copy_takes_over_named_jobs_and_no_unnamed_ones(processes, deploy):
    deploy("crash", code=9)
    named, queued, running = sorted(host(processes, "one", "debug_session_id"))
    assert named == ["named", "acme"]
    assert "Give it a name=" in queued[1]
    assert "interrupted" in running[1]


def closure_with(notes):
    async def note():
        notes.append("ran")
        return len(notes)

    return long_running(note)


@virtual_time
async def test_a_closure_and_its_unpickled_copy_each_run_their_own_jobs():
    original = closure_with(notes := [])
    unpickled = cloudpickle.loads(cloudpickle.dumps(original))
    jobs = [await start(each) for each in (original, unpickled)]
    assert [(await reaches(each))["result"] for each in jobs] == [1, 1]
    assert notes == ["ran"]


def test_a_deep_copy_shares_a_function_and_leaves_its_name_alone():
    function = long_running(name="export")(lambda: None).job_function
    assert copy.deepcopy(function) is function is registry.named("export")


def test_an_isolated_job_of_a_script_is_refused_when_it_is_pickled(processes):
    Path("script.py").write_text(
        "import cloudpickle, adk_longrun\n"
        "def work(): pass\n"
        "cloudpickle.dumps(adk_longrun.long_running(isolation='process')(work))\n"
    )
    assert "a module that both processes have" in processes.run(sys.executable, "script.py", code=1)
