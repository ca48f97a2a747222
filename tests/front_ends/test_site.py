"""`adk-longrun serve`: who may reach it, and its operator's routes."""

import signal
import socket
from importlib import import_module
from pathlib import Path

import httpx
import pytest
from support.jobs import ended, start
from support.postgres import free_port
from support.serving import client_of, eventually, new_session, say, stream_of
from support.talk import agent_with, runner_of

from adk_longrun import Job, JobError, Jobs, JobTools, long_running, person_task
from adk_longrun.http._site import site
from adk_longrun.testing import MockGemini, call

TOKEN = "a-long-enough-test-token"


@long_running(check_ins=None)
async def flaky() -> str:
    if not Path("mended").exists():
        raise JobError("Not yet.")
    return "fine"


def serving(model=None, token=None):
    return client_of(site([runner_of(agent_with(model or MockGemini(), flaky))], token))


async def test_other_sites_and_other_host_names_are_refused_except_for_callbacks():
    async with serving() as client:
        port = client.base_url.port
        for headers, status in [
            ({}, 201),
            ({"host": f"localhost:{port}", "origin": f"http://localhost:{port}"}, 201),
            ({"host": f"[::1]:{port}"}, 201),
            ({"origin": "https://other.example"}, 403),
            ({"origin": "http://127.0.0.1:1"}, 403),
            ({"origin": "null"}, 403),
            ({"host": "other.example", "origin": "http://other.example"}, 403),
            ({"host": "localhost.other.example"}, 403),
        ]:
            assert (await client.post("/apps/app/sessions", headers=headers)).status_code == status
        foreign = {"host": "tunnel.example", "origin": "https://vendor.example"}
        for prefix in ("", "/apps/app"):
            response = await client.post(f"{prefix}/callbacks/unknown", headers=foreign)
            assert (response.status_code, response.json()["detail"] != "Not Found") == (404, True)
        assert "default-src 'none'" in (await client.get("/")).headers["content-security-policy"]


async def test_with_a_token_only_the_page_itself_is_open():
    private = [
        "/longrun/site",
        "/apps/app/sessions",
        "/longrun/conversations",
        "/operator/jobs",
        "/operator/questions",
    ]
    async with serving(token=TOKEN) as client:

        async def statuses(paths, **headers):
            return {(await client.get(path, headers=headers)).status_code for path in paths}

        assert await statuses(["/", "/longrun/static/app.js", "/longrun/static/style.css"]) == {200}
        assert await statuses(private) == {401}
        assert await statuses(private, authorization="Bearer wrong") == {401}
        assert await statuses(private, authorization=f"Bearer {TOKEN}", host="box.example") == {200}
        assert (await client.post("/sign-in", json={"token": "wröng"})).status_code == 401
        assert (await client.post("/sign-in", json={"token": TOKEN})).status_code == 204
        assert await statuses(private) == {200}
        assert await statuses(private, origin="https://other.example") == {403}


async def test_the_operator_filters_inspects_and_retries():
    async with serving(MockGemini(call("flaky"), then="ok")) as client:

        async def jobs(state):
            return (await client.get("/operator/jobs", params={"state": state})).json()["jobs"]

        await say(client, await new_session(client, "/apps/app"), "go")
        [failed] = await eventually(lambda: jobs("failed"))
        assert (failed["error"], await jobs("done")) == ("Not yet.", [])
        assert "state must be one of" in (await client.get("/operator/jobs?state=nonsense")).text
        assert (await client.get("/operator/jobs/job-nothing")).status_code == 404
        Path("mended").touch()
        await client.post(f"/operator/jobs/{failed['job_id']}/retry")
        [done] = await eventually(lambda: jobs("done"))
        assert (await client.get(f"/operator/jobs/{done['job_id']}")).json()["result"] == "fine"
        assert (await client.post(f"/operator/jobs/{done['job_id']}/retry")).status_code == 409
        [listed] = (await client.get("/longrun/conversations")).json()["conversations"]
        assert listed["title"] == "go"


async def test_the_operator_searches_every_job_by_id_tool_and_arguments(each_database, monkeypatch):
    @person_task(check_ins=None)
    def check_order(order: str) -> str:
        return "Is it right?"

    orders = ["A1001", 'Zoë\'s "100%"', "B_2", "C3"]
    ids = [await start(check_order, order=order) for order in orders]
    await Jobs().cancel(ids[3])
    monkeypatch.setattr(import_module("adk_longrun.http._site.operator"), "_PAGE", 2)
    async with serving() as client:

        async def found(words, page=0):
            reply = await client.get("/operator/jobs", params={"words": words, "page": page})
            return [ids.index(job["job_id"]) for job in reply.json()["jobs"]], reply.json()["more"]

        assert [await found("", page) for page in (0, 1)] == [([2, 1], True), ([0, 3], False)]
        for words, expected in [
            (ids[0], [0]),
            ("a1001", [0]),
            ("Check order A1001", [0]),
            ('zoë "100%"', [1]),
            ("%", [1]),
            ("A1001 B_2", []),
            ("\0 \\", []),
        ]:
            assert await found(words) == (expected, False), words


async def test_the_operator_finds_a_failed_job_by_the_words_of_its_error(each_database):
    @long_running(check_ins=None)
    async def print_page() -> None:
        raise JobError('Tray "B" (Zoë\'s) is out of paper: C:\\spool 100%')

    failed = await ended(print_page)
    async with serving() as client:

        async def found(words):
            reply = await client.get("/operator/jobs", params={"words": words})
            return [job["job_id"] for job in reply.json()["jobs"]]

        for words in ("PAPER tray", '"B"', "(Zoë's)", "c:\\spool", "100%", "print paper"):
            assert await found(words) == [failed["job_id"]], words
        for words in ("toner", "p.per", "[", "error", "history", "\0"):
            assert await found(words) == [], words


@pytest.mark.parametrize("passes_on", [False, True])
async def test_a_conversation_needs_an_answer_while_the_agent_or_a_job_asks(passes_on):
    @long_running(restartable=True, name="ship", check_ins=None)
    async def ship(job: Job):
        if passes_on:
            await job.ask("Ship it?")
        await job.receive()

    def reply(request):
        is_due = not passes_on or "Ship it?" in str(request.contents)
        return call("ask_user", question="Well?") if is_due else "started"

    agent = agent_with(MockGemini(call("ship"), then=reply), ship, tools=[JobTools()])
    async with client_of(site([runner_of(agent)])) as client:

        async def needs_answer():
            return (await client.get("/longrun/conversations")).json()["conversations"][0][
                "needs_answer"
            ]

        await say(client, session := await new_session(client, "/apps/app"), "go")
        async with stream_of(client, session) as stream:
            await stream.until_said("Well?")
        assert await needs_answer()
        if passes_on:
            await Jobs().resolve((await Jobs().list())[0]["job_id"], "yes")
            assert not await needs_answer()


@pytest.mark.parametrize(
    ("token", "cause"), [("", "Set LONGRUN_SERVE_TOKEN"), ("short", "at least 16 characters")]
)
def test_an_address_that_is_not_loopback_needs_a_token(token, cause, processes):
    # No machine has this address, so nothing would listen even without the check.
    command = ["adk-longrun", "serve", processes.agents() / "export_agent", "--host", "192.0.2.1"]
    assert cause in processes.run(*command, code=1, LONGRUN_SERVE_TOKEN=token)


def test_a_port_that_is_taken_is_a_clear_error(processes):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = ["serve", processes.agents() / "export_agent", "--port", taken.getsockname()[1]]
        assert "Try another --port" in processes.run("adk-longrun", *command, code=1)


def test_ctrl_c_ends_it_with_nothing_more_to_say(processes):
    agent, port = processes.agents() / "export_agent", free_port()
    server = processes.start("adk-longrun", "serve", agent, "--port", port).shows("Serving")
    assert httpx.get(f"http://127.0.0.1:{port}/", timeout=60).status_code == 200
    server.send_signal(signal.SIGINT)
    assert server.finish().splitlines()[-1].startswith("Serving")
