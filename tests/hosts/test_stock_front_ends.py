"""In each of the front ends that ADK has, a user reads only the agent, and gets the result once.

The slow imports are inside their tests, since every worker of pytest imports this file.
"""

import asyncio
import json
import re
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from fastapi import FastAPI
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.cli.fast_api import get_fast_api_app
from google.adk.cli.utils.base_agent_loader import BaseAgentLoader
from google.adk.integrations.slack import SlackRunner
from google.adk.sessions import InMemorySessionService
from slack_bolt.adapter.socket_mode.aiohttp import AsyncSocketModeHandler
from slack_bolt.async_app import AsyncApp
from stand_ins.slack import APP_TOKEN, serving_slack
from support.serving import client_of, eventually, said
from support.talk import agent_with, runner_of, sleeper

from adk_longrun import Job, Jobs, long_running
from adk_longrun.offline import Situation
from adk_longrun.testing import MockGemini, call

REPLIES = ["I have started.", "Halfway.", "It is done."]


class Export:
    """An agent whose job is halfway once the model has said that it started, and so on."""

    def __init__(self, ends=True, **fields):
        self.may_end = asyncio.Event()

        @long_running(check_ins=None, name=f"export-{id(self)}")
        async def export(job: Job) -> str:
            await eventually(lambda: len(self.model.requests) >= 2)
            job.report(1, 2, "Writing rows")
            await eventually(lambda: len(self.model.requests) >= 3)
            await eventually(lambda: ends or self.may_end.is_set())
            return "data.csv"

        self.model = MockGemini(call("export"), *REPLIES, then="Anything else?")
        self.agent = agent_with(self.model, export, **fields)


@asynccontextmanager
async def slack_with(agent):
    async with serving_slack() as slack:
        app = AsyncApp(client=slack.client())
        SlackRunner(runner_of(agent), app)
        socket = AsyncSocketModeHandler(app, APP_TOKEN)
        await socket.connect_async()
        try:
            yield slack
        finally:
            await socket.close_async()


async def test_slack_gets_only_the_models_replies():
    async with slack_with(Export().agent) as slack:
        thread = await slack.write("ada", "Export", channel="D1")
        await slack.shows(REPLIES[-1])
        await slack.write("ada", "Thanks", thread, channel="D1")
        await slack.shows("Anything else?")
    assert [post.text for post in slack.posts] == [*REPLIES, "Anything else?"]


async def test_a_slack_user_writes_while_a_job_runs_and_gets_its_result_once():
    def reply(request):
        now = Situation.of(request)
        if now.said:
            return call("work", seconds=600) if now.said == "Export" else "Still at it."
        return f"It is {now.news[-1].response['status']}."

    async with slack_with(agent_with(MockGemini(then=reply), sleeper())) as slack:
        thread = await slack.write("ada", "Export", channel="D1")
        await slack.shows("It is in-progress.")
        await slack.write("ada", "And?", thread, channel="D1")
        await slack.shows("Still at it.")
        [job] = await Jobs().list()
        await Jobs().cancel(job["job_id"])
        await slack.shows("It is cancelled.")
    expected = ["It is in-progress.", "Still at it.", "It is cancelled."]
    assert [post.text for post in slack.posts] == expected


async def test_slack_would_post_status_lines_that_the_agent_asks_for():
    async with slack_with(Export(status_lines=True).agent) as slack:
        await slack.write("ada", "Export", channel="D1")
        await slack.shows(REPLIES[-1])
    assert any(post.text.startswith("[status] export") for post in slack.posts)


@pytest.mark.filterwarnings("ignore:AgentApplication.adapter", "ignore:.*web.RequestKey")
async def test_teams_gets_only_the_models_replies():
    from google.adk.integrations.teams import TeamsRunner
    from microsoft_agents.hosting import core as teams
    from microsoft_agents.hosting.aiohttp import CloudAdapter

    posts = []

    async def take(request):
        activity = await request.json()
        if activity["type"] == "message":
            posts.append(activity["text"])
        return web.json_response({"id": str(len(posts))})

    class NoSignIn:
        """The SDK's connections, for its anonymous mode."""

        def get_token_provider(self, *args):
            return teams.AnonymousTokenProvider()

    connector = web.Application()
    connector.router.add_post("/v3/conversations/{rest:.*}", take)
    app = teams.AgentApplication(
        storage=teams.MemoryStorage(),
        adapter=CloudAdapter(connection_manager=NoSignIn()),
        connection_manager=NoSignIn(),
    )
    bot = TeamsRunner(runner=runner_of(Export().agent), agent_app=app)
    served = bot.create_app(teams.AgentAuthConfiguration(anonymous_allowed=True))
    async with TestServer(connector) as service, TestClient(TestServer(served)) as client:
        for text, last in [("Export", REPLIES[-1]), ("Thanks", "Anything else?")]:
            message = {
                "type": "message",
                "id": text,
                "text": text,
                "channelId": "msteams",
                "serviceUrl": str(service.make_url("/")),
                "from": {"id": "ada"},
                "recipient": {"id": "bot"},
                "conversation": {"id": "chat"},
            }
            assert (await client.post("/api/messages", json=message)).ok
            await eventually(lambda last=last: last in posts)
    assert posts == [*REPLIES, "Anything else?"]


def data_in(stream):
    return [json.loads(each) for each in re.findall("data: (.*)", stream)]


@asynccontextmanager
async def ag_ui_with(agent, **settings):
    """Gives a function that sends a message, and returns the events of its run."""
    from ag_ui_adk import ADKAgent, add_adk_fastapi_endpoint

    middleware = ADKAgent(agent, user_id="u", session_service=InMemorySessionService(), **settings)
    app = FastAPI()
    add_adk_fastapi_endpoint(app, middleware, path="/agent")
    messages = []

    async def send(text, leave_at=None):
        messages.append({"id": text, "role": "user", "content": text})
        run = {"threadId": "t", "runId": text, "messages": messages, "state": {}}
        run |= {"tools": [], "context": [], "forwardedProps": {}}
        received = ""
        async with client.stream("POST", "/agent", json=run) as response:
            async for line in response.aiter_lines():
                received += f"{line}\n"
                if leave_at and leave_at in line:
                    break
        return data_in(received)

    try:
        async with client_of(app) as client:
            yield send
    finally:
        await middleware.close()


def deltas(events, kind):
    return [event["delta"] for event in events if event["type"] == kind]


async def test_ag_ui_gets_the_replies_as_text_and_the_progress_as_shared_state():
    async with ag_ui_with(Export().agent) as send:
        events = await send("Export")
        later = await send("Thanks")
    assert deltas(events + later, "TEXT_MESSAGE_CONTENT") == [*REPLIES, "Anything else?"]
    patches = [patch for each in deltas(events, "STATE_DELTA") for patch in each]
    assert {patch["path"] for patch in patches} == {"/longrun_jobs"}
    jobs = [job for patch in patches for job in patch["value"].values()]
    assert ("50%", "Writing rows") in [(job.get("progress"), job.get("message")) for job in jobs]
    assert jobs[-1]["status"] == "done"
    snapshot, end = events[-2:]
    assert ("longrun_jobs" in snapshot["snapshot"], end["type"]) == (False, "RUN_FINISHED")


async def test_a_result_that_outlasts_an_ag_ui_run_comes_once_with_the_next_message():
    export = Export(ends=False, follow_seconds=0.5)
    async with ag_ui_with(export.agent) as send:
        assert (await send("Export"))[-1]["type"] == "RUN_FINISHED"
        export.may_end.set()
        events = []
        for n in range(60):
            events += await send(f"Is it done? {n}")
            if "data.csv" in str(events):
                break
        events += await send("Thanks")
    results = [event for event in events if event["type"] == "TOOL_CALL_RESULT"]
    assert sum("data.csv" in event["content"] for event in results) == 1


async def test_an_ag_ui_client_that_left_a_run_gets_its_result_in_the_next_snapshot():
    export = Export(ends=False, after_agent_callback=lambda callback_context: has_ended.set())
    has_ended = asyncio.Event()
    async with ag_ui_with(export.agent, emit_messages_snapshot=True) as send:
        await send("Export", leave_at="Halfway.")
        export.may_end.set()
        await has_ended.wait()
        events = await send("Thanks")
    [messages] = [each["messages"] for each in events if each["type"] == "MESSAGES_SNAPSHOT"]
    shown = [each.get("content") for each in messages if each["role"] in ("user", "assistant")]
    assert list(filter(None, shown)) == ["Export", *REPLIES, "Thanks", "Anything else?"]


async def test_an_a2a_task_has_only_the_models_replies_and_ends_with_the_last():
    message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "Export"}]}
    body = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
    async with client_of(to_a2a(Export().agent, host="127.0.0.1")) as client:
        response = await client.post("/", json=body, headers={"A2A-Version": "1.0"})
    task = response.json()["result"]["task"]

    def texts_in(holders):
        return [part["text"] for each in holders for part in each["parts"] if "text" in part]

    assert task["status"]["state"] == "TASK_STATE_COMPLETED"
    assert texts_in(task["history"]) == ["Export", *REPLIES]
    assert texts_in(task["artifacts"]) == REPLIES[-1:]


async def test_run_sse_has_only_the_models_replies_as_text_and_progress_as_data():
    class Loader(BaseAgentLoader):
        def load_agent(self, agent_name):
            return agent

        def list_agents(self):
            return ["app"]

    agent = Export().agent
    app = get_fast_api_app(agents_dir=".", agent_loader=Loader(), web=False)
    async with client_of(app) as client:
        await client.post("/apps/app/users/u/sessions", json={"sessionId": "s"})
        message = {"role": "user", "parts": [{"text": "Export"}]}
        body = {"appName": "app", "userId": "u", "sessionId": "s", "newMessage": message}
        events = data_in((await client.post("/run_sse", json=body)).text)
        stored = (await client.get("/apps/app/users/u/sessions/s")).json()
    assert list(filter(None, map(said, events))) == REPLIES
    shared = [each for each in events if "longrun_jobs" in each["actions"].get("stateDelta", {})]
    assert {each["partial"] for each in shared} == {True}
    assert "50%" in str(shared)
    assert "longrun_jobs" not in str(stored)
