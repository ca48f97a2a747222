"""An inner agent is its caller's: it has the app's plugins and limit, and its jobs end too."""

import asyncio
import sys
import types
from contextlib import suppress
from pathlib import Path

import pytest
from google.adk.agents import Agent, RunConfig
from google.adk.apps import App
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.plugins import BasePlugin
from google.adk.tools import AgentTool
from support.commands import command
from support.jobs import durable, reaches, server_notes, watch
from support.refunds import answers, asker, billing, note
from support.story import Story
from support.talk import Talk, agent_with, finals, responses

from adk_longrun import Job, JobError, Jobs, _engine, ask_agent, background, long_running
from adk_longrun._core.record import Caller, Scope
from adk_longrun._delivery import callers
from adk_longrun.testing import MockGemini, call, restart, virtual_time

HOUR, DAY = 3600, 86400


class Forbids(BasePlugin):
    def __init__(self, says="Forbidden."):
        super().__init__(name="forbids")
        self.says, self.is_closed = says, False

    async def before_tool_callback(self, *, tool, tool_args, tool_context):
        return {"result": self.says} if tool.name == "wipe" else None

    async def close(self):
        self.is_closed = True


def wiper():
    def wipe() -> str:
        note("wiped")
        return "Wiped."

    def rules(request):
        return known["wipe"]["result"] if (known := answers(request)) else call("wipe")

    return Agent(name="wiper", model=MockGemini(then=rules), tools=[wipe])


def calling(tool, name="ask", agent_name="worker", **args):
    """An agent that calls the tool once, and then says "ok" to everything."""

    def rules(request):
        return "ok" if answers(request) else call(name, **args)

    return agent_with(MockGemini(then=rules), tools=[tool], name=agent_name)


async def begin(talk, name, **options):
    events = await talk.say_until("go", lambda event: responses([event], name), **options)
    return responses(events, name)[0]["job_id"]


@pytest.fixture
def forget_plugins(monkeypatch):
    """Call it to leave this process knowing no more plugins than a new one would."""

    def forget():
        monkeypatch.setattr(callers, "_seen", {})
        monkeypatch.setattr(callers, "_kept", type(callers._kept)())

    forget()
    return forget


# Plugins


@pytest.mark.parametrize("through", ["itself", "an AgentTool", "another ask_agent"])
@virtual_time
async def test_a_plugin_of_the_app_forbids_an_inner_agents_tool(way, through):
    tool, name = asker(wiper()), "ask"
    if through == "an AgentTool":
        tool, name = AgentTool(calling(tool, agent_name="middle", request="Wipe.")), "middle"
    elif through == "another ask_agent":
        tool = asker(calling(tool, agent_name="middle", request="Wipe."), restartable=False)
    plugin, model = Forbids(), MockGemini(call(name, request="Wipe."), then="ok")
    async with Story(way, model, tools=[tool], app={"plugins": [plugin]}) as story:
        await story.finish("go")
    [job] = await Jobs().list(function="asker True")
    assert (job["result"], server_notes(), plugin.is_closed) == ("Forbidden.", [], False)


@pytest.mark.parametrize(
    ("plugins", "result"), [((), "Wiped."), ([Forbids("Not now.")], "Not now.")]
)
@virtual_time
async def test_given_plugins_take_the_place_of_the_apps(plugins, result):
    talk = Talk(calling(asker(wiper(), plugins=plugins), request="Wipe."), plugins=[Forbids()])
    assert finals(await talk.say("go"), "ask")[0]["result"] == result


def late_wipe():
    agent = wiper()

    @durable
    async def ask(job: Job):
        await job.step("hold", note, "held", undo=lambda _: note("let go"))
        await job.sleep(60)
        return await ask_agent(agent, "Wipe.", job)

    return ask


@virtual_time
async def test_two_runners_of_one_app_each_keep_their_own_plugins():
    tool = late_wipe()
    talks = [Talk(calling(tool), user=user, plugins=[Forbids(user)]) for user in ("ann", "bob")]
    jobs = [await begin(talk, "ask") for talk in talks]
    assert [(await reaches(job, "done", seconds=HOUR))["result"] for job in jobs] == ["ann", "bob"]


async def waiting_for_plugins(forget_plugins, tool=None):
    job_id = await begin(Talk(calling(tool or late_wipe()), plugins=[Forbids()]), "ask")
    forget_plugins()
    await asyncio.sleep(100)
    job = await Jobs().get(job_id)
    assert job["state"] == "parked", job
    assert "this process lacks: forbids" in job["message"]
    return job_id


@pytest.mark.parametrize("source", ["a run", "the module's app"])
@virtual_time
async def test_a_job_waits_for_a_process_that_has_the_plugins(forget_plugins, monkeypatch, source):
    job_id = await waiting_for_plugins(forget_plugins)
    agent, plugins = agent_with(MockGemini("Hello.")), [Forbids("After the restart.")]
    if source == "a run":
        await Talk(agent, session="other", plugins=plugins).say("hi")
    else:
        module = types.ModuleType("shop.agent")
        module.app = App(name="app", root_agent=agent, plugins=plugins)
        monkeypatch.setitem(sys.modules, module.__name__, module)
    assert (await reaches(job_id, "done"))["result"] == "After the restart."


@virtual_time
async def test_a_branch_waits_for_the_plugins_too(forget_plugins):
    agent = wiper()

    @durable
    async def ask(job: Job):
        await job.sleep(60)
        return await job.map(
            "each", lambda text, branch: ask_agent(agent, text, branch), ["a", "b"]
        )

    job_id = await waiting_for_plugins(forget_plugins, ask)
    await Talk(agent_with(MockGemini("Hello.")), session="other", plugins=[Forbids()]).say("hi")
    assert (await reaches(job_id, "done"))["result"] == ["Forbidden."] * 2


@virtual_time
async def test_a_job_that_is_cancelled_while_it_lacks_plugins_is_undone(forget_plugins):
    job_id = await waiting_for_plugins(forget_plugins)
    await Jobs().cancel(job_id)
    await watch(job_id, lambda job: job.get("undo") == "done")
    assert server_notes() == ["held", "let go"]


@virtual_time
async def test_a_job_that_cannot_wait_for_the_plugins_fails_and_says_what_to_write(forget_plugins):
    @long_running(check_ins=None)
    async def ask(job: Job):
        forget_plugins()
        return await ask_agent(wiper(), "Wipe.", job)

    job_id = await begin(Talk(calling(ask), plugins=[Forbids()]), "ask")
    error = (await reaches(job_id, "failed"))["error"]
    assert ("app = App(name='app'" in error, server_notes()) == (True, [])


# The limit on model calls


def each_minute(agent, how):
    @durable
    async def ask(job: Job):
        while True:
            if how == "in a step":
                await job.step("ask", ask_agent, agent, "Look.", job)
            else:
                await ask_agent(agent, "Look.", job)
            await job.sleep(60)
            if how != "in a loop":
                job.start_over()

    return ask


@pytest.mark.parametrize("how", ["in a loop", "starting over", "in a step"])
@virtual_time
async def test_a_job_that_asks_each_minute_keeps_to_the_callers_limit(how):
    model = MockGemini(then="Nothing new.")
    talk = Talk(calling(each_minute(Agent(name="other", model=model), how)))
    job_id = await begin(talk, "ask", run_config=RunConfig(max_llm_calls=5))
    await asyncio.sleep(150)
    await restart()
    job = await reaches(job_id, "failed", seconds=HOUR)
    assert len(model.requests) == 5
    assert job["error"].startswith("The job's agents have made 5 model calls in 24 hours")


@virtual_time
async def test_the_limit_frees_its_calls_after_a_day():
    model = MockGemini(then="Nothing new.")
    agent = Agent(name="other", model=model)

    @durable
    async def ask(job: Job):
        try:
            await ask_agent(agent, "Look.", job)
        except JobError:
            job.log("Refused.")
        await job.sleep(5 * HOUR)
        job.start_over()

    await begin(Talk(calling(ask)), "ask", run_config=RunConfig(max_llm_calls=3))
    await asyncio.sleep(DAY)
    assert len(model.requests) == 3
    await asyncio.sleep(DAY)
    assert len(model.requests) == 6


@pytest.mark.parametrize("through", ["an AgentTool", "another ask_agent"])
@virtual_time
async def test_agents_inside_an_inner_agent_share_its_limit(through):
    deep = Agent(name="ask", model=MockGemini(then="Fine."))
    tool = AgentTool(deep) if through == "an AgentTool" else asker(deep, restartable=False)
    numbers = iter(range(100))
    model = MockGemini(then=lambda _: call("ask", request=f"Look {next(numbers)}."))
    talk = Talk(calling(asker(agent_with(model, tools=[tool], name="middle")), request="Go."))
    job_id = await begin(talk, "ask", run_config=RunConfig(max_llm_calls=6))
    assert "max_llm_calls" in (await reaches(job_id, "failed", seconds=HOUR))["error"]
    assert len(model.requests) + len(deep.model.requests) == 6


@virtual_time
async def test_a_job_that_a_pushed_turn_starts_has_the_harnesss_whole_limit():
    @long_running(check_ins=None)
    async def first():
        await asyncio.sleep(5)

    inner = MockGemini(then="Nothing new.")
    tool = each_minute(Agent(name="other", model=inner), "starting over")
    model = MockGemini(call("first"), "Started.", call("ask"), then="ok")
    async with Story("pushed", model, first, tool, config=RunConfig(max_llm_calls=8)) as story:
        await story.finish("go")
    assert len(inner.requests) == 8


# An inner agent's jobs

WAYS_IN = ["ask_agent", "two ask_agents", "AgentTool", "background", "AgentTool in ask_agent"]


def with_an_inner_job(way_in):
    """An agent whose inner agent starts a job that sleeps, and then notes that it went on."""

    @durable
    async def pay(card: str, job: Job):
        job.attach(data=b"receipt", name="receipt.txt")
        await job.sleep(HOUR)
        await job.step("pay", note, "paid")

    agent = calling(pay, "pay", "payer", card="4111")
    if way_in in ("AgentTool", "AgentTool in ask_agent"):
        agent = calling(AgentTool(agent), "payer", "middle", request="Pay.")
    if way_in == "background":
        return calling(background(agent), "payer", request="Pay.")
    if way_in == "two ask_agents":
        agent = calling(asker(agent, restartable=False), agent_name="middle", request="Pay.")
    return agent if way_in == "AgentTool" else calling(asker(agent), request="Pay.")


async def inner_job(user="u"):
    await asyncio.sleep(10)
    [job] = await Jobs().list(function="pay", user=user)
    assert job["state"] == "parked"
    return job["job_id"]


@pytest.mark.parametrize("way_in", WAYS_IN)
@virtual_time
async def test_deleting_the_session_cancels_its_inner_jobs_and_ends_its_run(way_in):
    talk = Talk(with_an_inner_job(way_in))
    saying = asyncio.create_task(talk.say("go"))
    job_id = await inner_job()
    await talk.runner.session_service.delete_session(app_name="app", **talk.ids)
    assert (await Jobs().get(job_id))["state"] == "cancelled"
    with suppress(SessionNotFoundError):  # ADK ends a turn that is under way with this.
        await asyncio.wait_for(saying, 60)
    assert {job["state"] for job in await Jobs().list()} == {"cancelled"}
    await asyncio.sleep(2 * HOUR)
    assert server_notes() == []


@pytest.mark.parametrize("session", [None, "s"])
@pytest.mark.parametrize("way_in", WAYS_IN)
@virtual_time
async def test_erasing_a_user_or_a_session_deletes_its_inner_jobs(way_in, session):
    agent = with_an_inner_job(way_in)
    await asyncio.gather(Talk(agent).say("go"), Talk(agent, user="other").say("go"))
    others = await Jobs().list(user="other")
    assert await Jobs().erase(app="app", user="u", session=session) == len(others)
    assert await Jobs().list() == others
    assert "pay" in [job["name"] for job in others]


@virtual_time
async def test_erasing_a_user_deletes_inner_jobs_that_were_stored_under_the_shared_user():
    agent = with_an_inner_job("ask_agent")
    await asyncio.gather(Talk(agent).say("go"), Talk(agent, user="other").say("go"))
    for job in await Jobs().list(function="pay"):
        old = {"scope": Scope("longrun", "caller", job["session"]), "caller": Caller()}
        with _engine.current().dispatcher.editing(job["job_id"]) as edit:
            edit.record = edit.record.but(**old)
            edit.transaction.save_scope(edit.record)
    [others] = await Jobs().list(user="other")
    assert await Jobs().erase(app="app", user="u") == 2
    assert [others["job_id"] in job["session"] for job in await Jobs().list(user="caller")] == [
        True
    ]


@pytest.mark.parametrize("way_in", [each for each in WAYS_IN if each != "AgentTool"])
@virtual_time
async def test_cancelling_a_job_cancels_its_inner_jobs(way_in):
    saying = asyncio.create_task(Talk(with_an_inner_job(way_in)).say("go"))
    job_id = await inner_job()
    [outer] = await Jobs().list(session="s")
    await Jobs().cancel(outer["job_id"])
    await reaches(job_id, "cancelled")
    await asyncio.wait_for(saying, 60)


@pytest.mark.parametrize("how", ["cancelled while no process runs it", "killed for good"])
@virtual_time
async def test_inner_jobs_end_with_a_job_whose_body_cannot_end_them(how):
    @durable
    async def pay(job: Job):
        await job.sleep(HOUR)

    tool = asker(calling(pay, "pay", "payer"), restartable=how != "killed for good")
    outer = await begin(Talk(calling(tool, request="Pay.")), "ask")
    job_id = await inner_job()
    restarting = asyncio.create_task(restart(down_seconds=60))
    await asyncio.sleep(30)
    if how != "killed for good":
        assert (await Jobs().get(job_id))["state"] == "parked"
        await Jobs().cancel(outer)
    assert (await Jobs().get(job_id))["state"] == "cancelled"
    await restarting


def test_a_job_that_is_cancelled_while_its_agent_asks_leaves_no_inner_job(each_database):
    @durable
    async def pay(job: Job):
        await job.sleep(HOUR)

    async def test():
        agent = billing(model=lambda r: [call("pay"), call("refund", order="A1", euros=40)])
        agent.tools.append(pay)
        outer = await begin(Talk(calling(asker(agent), request="Pay.")), "ask")
        await reaches(outer, "pending")
        await Jobs().cancel(outer)
        assert [job["state"] for job in await Jobs().list(function="pay")] == ["cancelled"]

    asyncio.run(test())


@virtual_time
async def test_a_job_that_asks_again_and_again_does_not_collect_inner_sessions():
    @durable
    async def pay():
        return "Paid."

    agent = calling(pay, "pay", "payer")

    @durable
    async def ask(job: Job):
        await ask_agent(agent, "Pay.", job)
        await job.sleep(60)
        job.start_over()

    job_id = await begin(Talk(calling(ask)), "ask")
    await asyncio.sleep(600)
    assert len(await Jobs().list(function="pay")) == 10
    assert len(_engine.current().get.blocking(job_id).inner.inner_sessions) == 1


@virtual_time
async def test_a_cancelled_jobs_clean_up_can_ask_an_agent_that_starts_a_job():
    @durable
    async def refund():
        note("refunded")

    agent = calling(refund, "refund", "payer")

    @durable
    async def ask(job: Job):
        try:
            await job.sleep(HOUR)
        finally:
            await job.step("refund", ask_agent, agent, "Refund.", job)

    job_id = await begin(Talk(calling(ask)), "ask")
    await reaches(job_id, "parked")
    await Jobs().cancel(job_id)
    await watch(job_id, lambda _: server_notes() == ["refunded"])


# Other processes

SHOP = """
from google.adk.agents import Agent
from google.adk.apps import App
from google.adk.plugins import BasePlugin

from adk_longrun import Job, JobAgent, ask_agent, long_running
from adk_longrun.testing import MockGemini, call


class Forbids(BasePlugin):
    async def before_tool_callback(self, *, tool, tool_args, tool_context):
        return {{"result": "Forbidden."}} if tool.name == "wipe" else None


def wipe() -> str:
    return "Wiped."


def repeat(request):
    return request.contents[-1].parts[0].function_response.response["result"]


@long_running(restartable=True, isolation={isolation!r})
async def ask(job: Job):
    wiper = Agent(name="wiper", model=MockGemini(call("wipe"), repeat), tools=[wipe])
    return await ask_agent(wiper, "Wipe.", job)


model = MockGemini(call("ask"), then="ok")
root_agent = JobAgent(name="shop", model=model, tools=[ask], follow_seconds=0)
"""
APP = 'app = App(name="shop", root_agent=root_agent, plugins=[Forbids("forbids")])'


def shop(folder, isolation=None, app=APP):
    (path := Path(folder, "shop")).mkdir(parents=True)
    (path / "__init__.py").write_text("from . import agent")
    (path / "agent.py").write_text(SHOP.format(isolation=isolation) + app)
    return path


async def test_a_worker_runs_an_inner_agent_only_with_the_plugins_of_the_modules_app(processes):
    processes.run("adk", "run", shop("whole", "process"), "go", LONGRUN_ENQUEUE_ONLY="true")
    [job] = await Jobs().list()
    lacking = processes.start("adk-longrun", "worker", shop("bare", app=""))
    await reaches(job["job_id"], "parked")
    assert "plugins, which this process lacks: forbids" in await command("jobs")
    lacking.terminate()
    lacking.finish()
    processes.start("adk-longrun", "worker", "whole")
    await Jobs().signal(job["job_id"])  # It would look again by itself, but only after 15 seconds.
    assert (await reaches(job["job_id"], "done"))["result"] == "Forbidden."
