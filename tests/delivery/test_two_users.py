"""Two users start jobs in every way and read them in every way. Nothing of one reaches the other.

They share one agent, and their sessions' ids and their calls' arguments are equal.
"""

import asyncio
import json
import random
import sys
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import httpx
from google.adk.agents import Agent
from google.adk.tools import AgentTool, ToolContext
from google.adk.tools.mcp_tool import StreamableHTTPConnectionParams
from google.adk.workflow import Workflow
from google.genai import types
from pydantic_core import to_json
from support.jobs import listening, reaches, server_notes
from support.postgres import free_port
from support.serving import app_of, eventually
from support.talk import agent_with, by_hand, calls, responses, runner_of, stored

from adk_longrun import (
    Harness,
    Job,
    JobAgent,
    JobError,
    Jobs,
    Timers,
    ask_agent,
    background,
    long_running,
    person_task,
)
from adk_longrun._core.ids import JOB_ID
from adk_longrun.a2a import remote_agent
from adk_longrun.mcp import McpJobs
from adk_longrun.testing import MockGemini, call, virtual_time

SUPPORT = Path(__file__).parents[1] / "support"
SECRETS = {"ann": "anns-own-words", "bob": "bobs-own-words"}
OTHER = {"ann": "bob", "bob": "ann"}
#: Each tool that starts a job, with the arguments that both users give it.
STARTS = {
    "report": {},
    "question": {},
    "approval": {},
    "slow_lookup": {},
    "researcher": {"request": "Look."},
    "clerk": {"request": "Report."},
    "consult": {"who": "reader"},
    "delegate": {"who": "reporter"},
    "set_timer": {"note": "Stretch.", "seconds": 90},
}


@long_running(restartable=True, milestones=(), prepare=lambda context: SECRETS[context.user_id])
async def report(job: Job) -> str:
    secret = SECRETS[job.user_id]
    job.report(1, 2, secret)
    job.log(secret)
    job.emit(job.context)
    job.set_state("user:report", secret)
    job.attach(data=secret.encode(), name="report.txt")
    await job.sleep(60)
    return f"{secret} {job.context} {job.nudges()}"


@long_running(restartable=True, check_ins=None)
async def question(job: Job) -> str:
    return await job.ask(f"Is it {SECRETS[job.user_id]}?")


@person_task(operator_only=False, check_ins=None)
def approval() -> str:
    return "What is the word?"


async def slow_lookup(tool_context: ToolContext) -> str:
    await asyncio.sleep(20)
    tool_context.state["found"] = SECRETS[tool_context.user_id]
    return SECRETS[tool_context.user_id]


def repeats_its_tool(name, tool):
    """An inner agent that calls its tool, and replies with all that it has been sent."""

    def rules(request):
        if len(request.contents) == 1:
            return call(tool.__name__)
        return request.model_dump_json(include={"contents"})

    return JobAgent(name=name, model=MockGemini(then=rules), tools=[tool])


INNER = {
    "reader": repeats_its_tool("reader", slow_lookup),
    "reporter": repeats_its_tool("reporter", report),
}


@long_running(check_ins=None)
async def consult(who: str, job: Job):
    return await ask_agent(INNER[who], "Look.", job)


@long_running(restartable=True, check_ins=None)
async def delegate(who: str, job: Job):
    return await ask_agent(INNER[who], "Report.", job)


async def use_jobs(job_id: str, owner: str, tool_context: ToolContext) -> dict:
    """All that `Jobs` lets a tool of the app's do with somebody's job."""
    jobs = Jobs(tool_context)
    got = [await jobs.list(), await jobs.list(user=owner), await jobs.erase(app="app", user=owner)]
    for method, *args in (
        (jobs.get,),
        (jobs.nudge, SECRETS[tool_context.user_id]),
        (jobs.signal, SECRETS[tool_context.user_id]),
        (jobs.resolve, SECRETS[tool_context.user_id]),
        (jobs.retry,),
        (jobs.cancel,),
    ):
        with suppress(JobError):
            got.append(await method(job_id, *args))
    return {"got": got}


def obeys(request):
    """The model makes the call that the user's last message spells out, once."""
    for part in reversed([part for content in request.contents for part in content.parts]):
        if part.function_call:
            break
        if (part.text or "").startswith("call "):
            name, args = json.loads(part.text.removeprefix("call "))
            return call(name, **args)
    return "ok"


class World:
    """One app, and all that each user and their model have been shown."""

    def __init__(self, kind, *tools):
        self.shown = defaultdict(list)
        fields = {"follow_seconds": 0} if kind is JobAgent else {}
        agent = agent_with(
            MockGemini(then=obeys),
            kind=kind,
            tools=tools,
            before_model_callback=self._note_request,
            **fields,
        )
        self.runner = runner_of(agent)
        self.graph = runner_of(Workflow(name="graph", edges=[("START", report)]))
        self.chats = {}

    def _note_request(self, callback_context, llm_request):
        self.show(callback_context.user_id, llm_request.contents)

    def show(self, user, what):
        self.shown[user].append(to_json(what, fallback=repr, exclude_none=True).decode())

    async def send(self, user, part, runner=None, session="s"):
        message = types.Content(role="user", parts=[part])
        if self.chats and not runner:
            events = (await self.chats[user].send(message)).events
        else:
            run = (runner or self.runner).run_async(
                user_id=user, session_id=session, new_message=message
            )
            events = [event async for event in run]
        self.show(user, events)
        return events

    async def call(self, user, name, **args):
        events = await self.send(user, types.Part(text=f"call {json.dumps([name, args])}"))
        assert calls(events, name)
        return responses(events, name)[-1]

    async def run_graph(self, user):
        await self.send(user, types.Part(text="Go."), self.graph, "graph")

    async def listen(self, user):
        async for item in self.chats[user].events():
            self.show(user, item)

    async def read_own(self, user, job_id):
        assert (await self.call(user, "check_job", job_id=job_id))["job_id"] == job_id
        await self.call(user, "check_job", job_id=job_id, offset=0)
        await self.call(user, "list_jobs")
        await self.call(user, "wait", seconds=1)

    async def reach_for(self, user, job):
        """The user has learnt the id of the other's job, and of its call."""
        job_id, secret = job["job_id"], SECRETS[user]
        for name, args in {
            "check_job": {},
            "nudge_job": {"message": secret},
            "answer_job": {"question_id": job.get("question_id", "q1"), "answer": secret},
            "cancel_job": {},
        }.items():
            refusal = await self.call(user, name, job_id=job_id, **args)
            assert refusal == {"error": f"There is no job {job_id!r}."}
        response = await self.call(user, "use_jobs", job_id=job_id, owner=OTHER[user])
        assert response["got"][1:] == [[], 0]
        for theirs in calls(await stored(self.runner, user_id=OTHER[user]), "approval"):
            with suppress(ValueError):  # ADK finds no such call in this session.
                await self.send(user, by_hand(theirs.id, "approval", {"answer": secret}))

    async def browse(self, client, user, job):
        """Reads the user's own routes, and tries those of the other's job."""
        headers, theirs = {"x-user": user}, f"/sessions/s/jobs/{job['job_id']}"
        for path in ("/sessions", "/sessions/s/jobs", "/sessions/s/files/report.txt"):
            self.show(user, (await client.get(path, headers=headers)).text)
        answer = {"answer": SECRETS[user], "question_id": job.get("question_id", "q1")}
        refused = [
            await client.post(f"{theirs}/resolve", json=answer, headers=headers),
            await client.post(f"{theirs}/cancel", headers=headers),
            await client.get(f"{theirs}/files/0", headers=headers),
        ]
        assert [each.status_code for each in refused] == [404] * 3
        self.show(user, [self.chats[user].jobs(), await self.chats[user].pending()])


async def live(world, client, user, chance):
    """One user starts each kind of job, in their own order, and reads jobs in between."""
    for name in chance.sample([*STARTS, "graph"], len(STARTS) + 1):
        await asyncio.sleep(chance.choice([0, 0, 1, 30]))
        if name == "graph":
            await world.run_graph(user)
        else:
            await world.call(user, name, **STARTS[name])
        own = await Jobs().list(user=user, session="s")
        theirs = await Jobs().list(user=OTHER[user])
        if own and chance.random() < 0.2:
            await world.read_own(user, chance.choice(own)["job_id"])
        if theirs and chance.random() < 0.15:
            await world.reach_for(user, chance.choice(theirs))
        if theirs and client and chance.random() < 0.5:
            await world.browse(client, user, chance.choice(theirs))


@virtual_time
async def test_nothing_of_one_user_reaches_the_other(way):
    world = World(
        Agent if way == "pushed to a plain agent" else JobAgent,
        *(report, question, approval, consult, delegate, Timers(), use_jobs),
        background(slow_lookup, check_ins=None),
        background(repeats_its_tool("researcher", slow_lookup)),
        AgentTool(repeats_its_tool("clerk", report)),
    )
    async with AsyncExitStack() as stack:
        client = None
        if way != "following":
            harness = await stack.enter_async_context(Harness(world.runner))
            transport = httpx.ASGITransport(app_of(harness))
            client = httpx.AsyncClient(transport=transport, base_url="http://app")
            await stack.enter_async_context(client)
            for user in SECRETS:
                world.chats[user] = await harness.open(user_id=user, session_id="s")
                stack.callback(asyncio.create_task(world.listen(user)).cancel)
        await asyncio.gather(
            *(live(world, client, user, random.Random(f"{way} {user}")) for user in SECRETS)
        )
        for job in await Jobs().list(state="pending"):
            if job["name"] == "question":
                await world.read_own(job["user"], job["job_id"])
                await world.reach_for(OTHER[job["user"]], job)
            elif client:
                await world.browse(client, OTHER[job["user"]], job)
            await Jobs().resolve(job["job_id"], SECRETS[job["user"]])
        await asyncio.sleep(300)
        for user in SECRETS:
            for job in await Jobs().list(user=user, session="s"):
                await world.call(user, "check_job", job_id=job["job_id"])
            session = await world.runner.session_service.get_session(
                app_name="app", user_id=user, session_id="s"
            )
            world.show(user, session)
            assert session.state["user:report"] == session.state["found"] == SECRETS[user]
            if client:
                file = await client.get("/sessions/s/files/report.txt", headers={"x-user": user})
                assert file.text == SECRETS[user]

    for user, other in OTHER.items():
        own = await Jobs().list(None, user=user)
        assert Counter(job["name"] for job in own) == {
            **dict.fromkeys(STARTS, 1),
            "report": 4,  # The user's, the graph's, and those of two inner agents.
        }
        for job in own:
            assert job["state"] == "done", job
            assert job["name"] == "set_timer" or SECRETS[user] in str(job["result"])
        assert SECRETS[other] not in repr([own, world.shown[user]])
        listed = set(JOB_ID.findall(" ".join(world.shown[user])))
        asked_for = {
            each.args.get("job_id") for each in calls(await stored(world.runner, user_id=user))
        }
        assert listed <= asked_for | {job["job_id"] for job in own}


async def test_equal_calls_to_a_remote_tool_or_agent_are_each_users_own(processes):
    ports = {"mcp": free_port(), "a2a": free_port()}
    for kind, port in ports.items():
        server = SUPPORT / f"{kind}_server.py"
        processes.start(sys.executable, server, port, FASTMCP_CHECK_FOR_UPDATES="off")
        listening(port)
    url = f"http://127.0.0.1:{ports['mcp']}/mcp"
    tools = McpJobs(StreamableHTTPConnectionParams(url=url), inline_seconds=0.01)
    colleague = remote_agent(
        f"http://127.0.0.1:{ports['a2a']}", name="ask", description="Ask.", poll_seconds=0.05
    )
    world, jobs = World(JobAgent, tools, colleague, use_jobs), defaultdict(list)
    for user in SECRETS:
        jobs[user].append((await world.call(user, "task", label="cats"))["job_id"])
        jobs[user].append((await world.call(user, "ask", request="cats"))["job_id"])
    await eventually(lambda: sum("began cats" in line for line in server_notes()) == 4)
    for job_id in jobs["bob"]:
        await world.reach_for("ann", await Jobs().get(job_id))
    for job_id in jobs["ann"]:
        await world.call("ann", "cancel_job", job_id=job_id)
    await eventually(lambda: sum("cancelled" in line for line in server_notes()) == 2)
    Path("cats").touch()
    results = [(await reaches(job_id, "done"))["result"] for job_id in jobs["bob"]]
    assert results == [{"label": "cats"}, "About cats."]
    await tools.close()
