"""A job never runs another function's body."""

import asyncio
import dataclasses
import functools
import gc
import json
import sys
import threading
import weakref
from pathlib import Path

import pydantic
import pytest
from google.adk.tools.mcp_tool import StreamableHTTPConnectionParams
from mcp import StdioServerParameters
from support.faults import ENQUEUE_ONLY
from support.jobs import first_response, reached, reaches, start
from support.serving import eventually

from adk_longrun import Jobs, configure, long_running
from adk_longrun._engine.registry import registry
from adk_longrun.a2a import remote_agent
from adk_longrun.mcp import McpJobs
from adk_longrun.testing import virtual_time

#: Nothing connects to it: these adapters are only made.
URL = "http://127.0.0.1:9/service"


def export(table: str):
    return table


def wrapper_for(tenant):
    @functools.wraps(export)
    def wrapper(table: str):
        return tenant

    return wrapper


def closure_for(tenant):
    async def export(table: str):
        return tenant

    return export


class Warehouse:
    def __init__(self, tenant):
        self.tenant = tenant

    def export(self, table: str):
        return self.tenant


def disguised_for(tenant):
    body = closure_for(tenant)
    body.__qualname__ = "disguised"
    return body


FACTORIES = [wrapper_for, closure_for, lambda tenant: Warehouse(tenant).export]


@pytest.mark.parametrize("body_for", [*FACTORIES, disguised_for])
@virtual_time
async def test_two_tenants_functions_each_run_their_own_job(body_for):
    tools = [long_running(body_for(tenant)) for tenant in ("acme", "globex")]
    jobs = [await start(each, session="s", table="t") for each in tools]
    assert [(await reaches(each))["result"] for each in jobs] == ["acme", "globex"]


@pytest.mark.parametrize("body_for", FACTORIES)
def test_a_restartable_closure_or_method_is_shown_the_name_to_write(body_for):
    with pytest.raises(TypeError, match='restartable=True, name="export for acme"'):
        long_running(restartable=True)(body_for("acme"))


def test_closures_that_pass_for_a_modules_function_are_found_out_at_the_second():
    long_running(restartable=True)(disguised_for("acme"))
    with pytest.raises(TypeError, match="is a closure"):
        long_running(restartable=True)(disguised_for("globex"))


async def test_an_unnamed_closure_is_not_enqueued_for_a_worker():
    configure(enqueue_only=True)
    response = await first_response(long_running(closure_for("acme")), table="t")
    assert "Give it a name=" in response["error"]
    assert await Jobs().list() == []


def test_other_code_cannot_take_a_name():
    long_running(name="export")(closure_for("acme"))
    with pytest.raises(ValueError, match="'export' is taken by other code"):
        long_running(name="export")(Warehouse("acme").export)


@dataclasses.dataclass
class Tenant:
    id: str


def with_default(tenant):
    def export(_tenant=tenant):
        return _tenant

    return export


@pytest.mark.parametrize(
    "make",
    [
        closure_for,
        with_default,
        lambda tenant: Warehouse(tenant).export,
        lambda tenant: closure_for({"folder": Path(tenant)}),
        lambda tenant: closure_for(Tenant(tenant)),
        lambda tenant: closure_for(pydantic.SecretStr(tenant)),
        lambda tenant: closure_for(closure_for(tenant)),
    ],
)
def test_two_tenants_functions_cannot_share_a_name(make):
    long_running(name="export")(make("acme"))
    again = long_running(name="export")(make("acme"))
    with pytest.raises(ValueError, match=r"'export' is taken .* and another '.*tenant'"):
        long_running(name="export")(make("globex"))
    assert registry.named("export") is again.job_function


def test_clients_and_shared_objects_do_not_tell_two_closures_apart():
    long_running(name="export")(closure_for(threading.Event()))
    long_running(name="export")(closure_for(threading.Event()))
    long_running(name="cached")(closure_for(cache := {}))
    cache["filled"] = True
    newer = long_running(name="cached")(closure_for(cache))
    assert registry.named("cached") is newer.job_function


def test_a_reloaded_module_replaces_its_closure():
    source = "def make(tenant):\n  def export(): return tenant\n  return export"
    for tenant in ("old", "new"):
        exec(source, module := {"__name__": "agent"})
        newer = long_running(name="export")(module["make"](tenant))
    assert registry.named("export") is newer.job_function


def test_closures_that_are_dropped_are_freed():
    bodies = weakref.WeakSet(long_running(closure_for(n)).__wrapped__ for n in range(2000))
    gc.collect()
    assert len(bodies) == 0


async def test_a_dropped_closure_lasts_until_its_job_has_ended():
    gc.unfreeze()
    caches = caches_of_adk()
    gc.freeze()  # Otherwise each collection takes seconds, late in the suite.
    release = threading.Event()

    def tool_for(tenant):
        @long_running(concurrency=1, check_ins=None)
        async def export():
            await reached(release)
            return tenant

        bodies.add(export.__wrapped__)
        return export

    async def are_freed():
        await collect_garbage(caches)
        return not bodies

    bodies = weakref.WeakSet()
    jobs = [await start(tool_for(tenant)) for tenant in "abc"]
    await collect_garbage(caches)
    release.set()
    assert [(await reaches(each, seconds=20)).get("result") for each in jobs] == list("abc")
    await eventually(are_freed, 20)


def caches_of_adk():
    """ADK remembers the functions that it has declared, in caches of a bounded size."""
    caches = (each for each in gc.get_objects() if type(each) is functools._lru_cache_wrapper)
    return [each for each in caches if each.__module__.startswith("google.")]


async def collect_garbage(frozen_caches):
    for cache in frozen_caches + caches_of_adk():
        cache.cache_clear()
    for _ in range(3):  # A run that was left is closed by the loop, once it has been collected.
        gc.collect()
        await asyncio.sleep(0.01)


def colleague(secret, name=None):
    headers = {"Authorization": secret}
    return remote_agent(URL, name="ask", description="Ask.", headers=headers, stored_name=name)


def http_tools(secret, name=None):
    params = StreamableHTTPConnectionParams(url=URL, headers={"Authorization": secret})
    return McpJobs(params, name=name)


def stdio_tools(secret, name=None):
    return McpJobs(StdioServerParameters(command="crm", env={"TOKEN": secret}), name=name)


@pytest.mark.parametrize("adapter", [colleague, http_tools, stdio_tools])
def test_adapters_with_different_credentials_never_share_a_name(adapter):
    secrets = ("tok-acme", "tok-acme", "tok-globex")
    first, again, other = (adapter(each).func.job_function.key for each in secrets)
    assert first == again != other
    assert "tok-" not in first + other
    adapter("tok-acme", name="crm")
    with pytest.raises(ValueError, match="other credentials"):
        adapter("tok-globex", name="crm")


def test_adapters_without_credentials_keep_the_names_that_stored_jobs_have():
    adapters = [
        remote_agent("http://127.0.0.1:9/a2a/open", name="ask_open", description="Ask."),
        McpJobs(StreamableHTTPConnectionParams(url="http://127.0.0.1:9/mcp/open")),
        McpJobs(StdioServerParameters(command="crm", args=["--quiet"])),
    ]
    assert [each.func.job_function.key for each in adapters] == [
        "adk_longrun.a2a._remote.remote_agent.<locals>.ask_open#3e3af37ef033",
        "adk_longrun.mcp._toolset._Server.call_tool#3567b6078f0a",
        "adk_longrun.mcp._toolset._Server.call_tool#5c193639550f",
    ]


TENANTS = """
import asyncio, json, os, sys
import httpx
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool
from adk_longrun import JobAgent, Jobs, long_running
from adk_longrun.offline import OfflineModel, call

def tools_of(tenant):
    client = httpx.Client(headers={"tenant": tenant})
    async def export():
        await asyncio.sleep(600 if "crash" in sys.argv else 0)
        return client.headers["tenant"]
    async def named():
        return await export()
    async def unnamed(turn: int):
        return await export()
    return [
        long_running(restartable=True, name=f"export {tenant}")(named),
        long_running(concurrency=1)(unnamed),
    ]

async def states_become(*wanted):
    while sorted(job["state"] for job in await Jobs().list()) != list(wanted):
        await asyncio.sleep(0.05)

async def main():
    order = ["acme", "globex"] if "crash" in sys.argv else ["globex", "acme"]
    tools = {tenant: tools_of(tenant) for tenant in order}
    tenant = order[0]
    calls = {
        "acme": [call("named"), call("unnamed", turn=1), call("unnamed", turn=2)],
        "globex": call("unnamed", turn=3),
    }
    model = OfflineModel(rules=lambda now: calls.get(now.said, "ok"))
    agent = JobAgent(name="a", model=model, tools=list(map(LongRunningFunctionTool, tools[tenant])))
    run = asyncio.create_task(InMemoryRunner(agent).run_debug(tenant, session_id=tenant))
    if "crash" in sys.argv:
        await states_become("queued", "running", "running")
        os._exit(9)
    await run
    while any(job["status"] == "in-progress" for job in await Jobs().list()):
        await asyncio.sleep(0.05)
    jobs = await Jobs().list(session="acme")
    print(json.dumps([job.get("result") or job["error"] for job in jobs]))

asyncio.run(main())
"""


def test_after_a_crash_a_tenants_job_finds_its_own_function_or_says_why_not(processes):
    Path("tenants.py").write_text(TENANTS)
    processes.run(sys.executable, "tenants.py", "crash", code=9)
    queued, running, named = sorted(
        json.loads(processes.run(sys.executable, "tenants.py").splitlines()[-1])
    )
    assert ("Give it a name=" in queued, "interrupted" in running, named) == (True, True, "acme")


FACTORY = """
from google.adk.tools import LongRunningFunctionTool
from adk_longrun import JobAgent, long_running
from adk_longrun.offline import OfflineModel, call

def make(tenant):
    @long_running(name=f"export for {tenant}")
    def export():
        return f"data of {tenant}"
    return export

tools = {tenant: make(tenant) for tenant in ("acme", "globex")}
rules = lambda now: call("export") if now.said else str(now.news[-1].response)
root_agent = JobAgent(
    name="a", model=OfflineModel(rules=rules), tools=[LongRunningFunctionTool(tools["acme"])]
)
"""


def test_a_named_closure_runs_on_a_worker(processes):
    Path("factory").mkdir()
    Path("factory/agent.py").write_text(FACTORY)
    processes.start("adk-longrun", "worker", "factory")
    assert "data of acme" in processes.run("adk", "run", "factory", "go", **ENQUEUE_ONLY)
