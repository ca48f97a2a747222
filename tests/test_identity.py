"""A job never runs another function's body."""

import functools
import itertools
import json
import sys
from datetime import date
from pathlib import Path

import pytest
from support.faults import ENQUEUE_ONLY
from support.jobs import ended, first_response

from adk_longrun import configure, long_running
from adk_longrun.testing import virtual_time


def export(table: str):
    return table


def in_region(region):
    @functools.wraps(export)
    def wrapper(table: str):
        return f"{region}:{table}"

    return long_running(wrapper)


class Client:
    def __init__(self, held):
        self.held = held

    def export(self):
        pass


def opaque(tenant):
    hidden = itertools.repeat(tenant)  # No hash can see inside it.

    def work():
        return next(hidden)

    return work


@virtual_time
async def test_tools_of_one_factory_each_run_themselves():
    tools = [in_region("eu"), in_region("us")]
    assert [(await ended(each, table="t"))["result"] for each in tools] == ["eu:t", "us:t"]
    tied = [long_running(opaque(tenant)) for tenant in ("acme", "globex")]
    assert [(await ended(each, session="s"))["result"] for each in tied] == ["acme", "globex"]


async def test_a_tie_is_refused_where_only_a_worker_could_run_it():
    configure(enqueue_only=True)
    tied = [long_running(opaque(tenant)) for tenant in ("acme", "globex")]
    assert "Give each a name=" in (await first_response(tied[0]))["error"]


@virtual_time
async def test_dates_and_the_apps_own_nested_objects_tell_functions_apart():
    held = [date(2031, 1, 1), date(2031, 1, 2), Client(Client("acme")), Client(Client("globex"))]
    jobs = [await ended(long_running(Client(each).export)) for each in held]
    assert len({job["function"] for job in jobs}) == 4


def test_one_name_cannot_serve_two_functions():
    long_running(name="export")(in_region("eu").__wrapped__)
    with pytest.raises(ValueError, match="'export' is taken"):
        long_running(name="export")(in_region("us").__wrapped__)


TENANTS = """
import asyncio, json, os, sys
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool
from adk_longrun import JobAgent, Jobs, long_running
from adk_longrun.offline import OfflineModel, call

async def export_for(tenant):
    await asyncio.sleep(600 if "crash" in sys.argv else 0)
    return tenant

class Warehouse:
    def __init__(self, tenant):
        self.tenant = tenant
    async def method(self):
        return await export_for(self.tenant)

def tools_of(tenant):
    hidden = type("Pool", (), {"tenant": tenant})()
    async def closure():
        return await export_for(tenant)
    async def named():
        return await export_for(hidden.tenant)
    async def tied():
        return await export_for(hidden.tenant)
    return [
        *map(long_running(restartable=True), [closure, Warehouse(tenant).method, tied]),
        long_running(restartable=True, name=f"export {tenant}")(named),
    ]

async def main():
    order = ["acme", "globex"] if "crash" in sys.argv else ["globex", "acme"]
    tools = {tenant: tools_of(tenant) for tenant in order}["acme"]
    rules = lambda now: [call(each.__name__) for each in tools] if now.said == "go" else "ok"
    agent = JobAgent(
        name="a", model=OfflineModel(rules=rules), tools=list(map(LongRunningFunctionTool, tools))
    )
    message = "go" if "crash" in sys.argv else "hello"
    run = asyncio.create_task(InMemoryRunner(agent).run_debug(message, session_id=message))
    wanted = ("running",) if "crash" in sys.argv else ("done", "failed")
    while [job["state"] in wanted for job in await Jobs().list()] != [True] * 4:
        await asyncio.sleep(0.05)
    if "crash" in sys.argv:
        os._exit(9)
    await run
    jobs = await Jobs().list()
    print(json.dumps({job["name"]: job.get("result") or job["error"] for job in jobs}))

asyncio.run(main())
"""


def test_after_a_crash_a_tenants_job_finds_its_own_function_or_says_why_not(processes):
    Path("tenants.py").write_text(TENANTS)
    processes.run(sys.executable, "tenants.py", "crash", code=9)
    results = json.loads(processes.run(sys.executable, "tenants.py").splitlines()[-1])
    assert "Give each a name=" in results.pop("tied")
    assert results == dict.fromkeys(["closure", "method", "named"], "acme")


FACTORY = """
from google.adk.tools import LongRunningFunctionTool
from adk_longrun import JobAgent, long_running
from adk_longrun.offline import OfflineModel, call
import httpx, threading

def make(tenant):
    client, lock = httpx.Client(), threading.Lock()
    @long_running
    def export():
        with lock, client:
            return f"data of {tenant}"
    return export

rules = lambda now: call("export") if now.said else str(now.news[-1].response)
root_agent = JobAgent(
    name="a", model=OfflineModel(rules=rules), tools=[LongRunningFunctionTool(make("acme"))]
)
"""


def test_a_factory_that_server_and_worker_each_call_once_needs_no_name(processes):
    Path("factory").mkdir()
    Path("factory/agent.py").write_text(FACTORY)
    processes.start("adk-longrun", "worker", "factory")
    assert "data of acme" in processes.run("adk", "run", "factory", "go", **ENQUEUE_ONLY)
