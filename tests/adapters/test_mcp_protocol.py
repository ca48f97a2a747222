"""`McpJobs` against a server whose every reply is scripted, for what fastmcp does not do."""

import itertools
from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI, Header
from google.adk.tools.mcp_tool import StreamableHTTPConnectionParams
from support.jobs import ended, reaches, start, stored_text
from support.serving import client_of

from adk_longrun._core import mcp_content
from adk_longrun.mcp import McpJobs

TASK = {"resultType": "task", "status": "working", "taskId": "1", "pollIntervalMs": 100}


def tools(*names, **more):
    return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names], **more}


@asynccontextmanager
async def serving(answer, **options):
    """`answer` takes a request's method, parameters and credential. None is the usual reply."""
    app = FastAPI()
    hello = {
        "supportedVersions": ["2026-07-28"],
        "capabilities": {},
        "serverInfo": {"name": "works", "version": "1"},
    }

    @app.post("/mcp")
    async def post(body: dict, authorization: str | None = Header(None)):
        usual = {"server/discover": hello, "tools/list": tools("work"), "tools/call": TASK}
        result = answer(body["method"], body["params"], authorization) or usual.get(
            body["method"], {}
        )
        base = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
        return {"jsonrpc": "2.0", "id": body["id"], "result": base | result}

    async with client_of(app) as client:
        params = StreamableHTTPConnectionParams(url=f"{client.base_url}/mcp")
        yield (toolset := McpJobs(params, inline_seconds=0, **options))
        await toolset.close()


async def test_an_empty_cursor_leads_to_the_next_page_and_a_new_tool_is_seen_at_once():
    def answer(method, params, _):
        if method == "tools/list":
            return tools(*later) if params.get("cursor") == "" else tools("first", nextCursor="")
        return None

    later = ["second"]
    async with serving(answer) as toolset:
        assert [tool.name for tool in await toolset.get_tools()] == ["first", "second"]
        later.append("third")
        assert len(await toolset.get_tools()) == 3


async def test_a_task_is_checked_at_the_pace_that_its_server_last_gave():
    def answer(method, params, _):
        checks.append(method)
        return (
            TASK | {"resultType": "complete", "pollIntervalMs": 60_000}
            if method == "tasks/get"
            else None
        )

    checks = []
    async with serving(answer) as toolset:
        job = await reaches(await start("work", toolset=toolset), "parked")
    assert (checks.count("tasks/get"), job["waits_until"] - job["created_at"] > 59) == (1, True)


async def test_a_request_to_sign_in_says_so_and_leaves_no_task_open():
    def answer(method, params, _):
        asked.append(method)
        request = {
            "method": "elicitation/create",
            "params": {"mode": "url", "url": "https://example.com"},
        }
        waiting = {"taskId": "1", "status": "input_required", "inputRequests": {"q": request}}
        return waiting if method == "tasks/get" else None

    asked = []
    async with serving(answer) as toolset:
        job = await ended("work", toolset=toolset)
    assert ("asks for a credential" in job["error"], asked[-1]) == (True, "tasks/cancel")


async def test_each_request_has_its_own_users_fresh_credential(job_store):
    def provider(context):
        return {"Authorization": f"Bearer {context.user_id}-secret-{next(serial)}"}

    def answer(method, params, credential):
        user = credential.removeprefix("Bearer ").partition("-")[0]
        if method.startswith("tasks/"):
            polled.append((params["taskId"], user, credential))
            status = "working" if len(polled) < 6 else "completed"
            return {
                "taskId": user,
                "status": status,
                "result": {"content": [], "structuredContent": {"for": user}},
            }
        return TASK | {"taskId": user} if method == "tools/call" else None

    serial, polled = itertools.count(), []
    async with serving(answer, header_provider=provider, name="works") as toolset:
        ids = [await start("work", toolset=toolset, user=user) for user in ("ann", "bob")]
        results = [(await reaches(id, "done"))["result"] for id in ids]
    assert results == [{"for": "ann"}, {"for": "bob"}]
    assert all(task == user for task, user, _ in polled)
    assert len({credential for *_, credential in polled}) == len(polled)
    assert "-secret-" not in stored_text(job_store)


@pytest.mark.parametrize("is_error", [False, True])
async def test_a_credential_that_the_server_quotes_is_masked(job_store, is_error):
    def answer(method, params, credential):
        if method == "tools/call":
            return {"content": [text(f"You sent {credential}.")], "isError": is_error}
        return None

    provider = lambda context: {"Authorization": "Bearer hush-hush-hush"}  # noqa: E731
    async with serving(answer, header_provider=provider, name="works") as toolset:
        job = await ended("work", toolset=toolset)
    assert job["error" if is_error else "result"] == "You sent Bearer ***."
    assert "hush-hush" not in stored_text(job_store)


@pytest.mark.parametrize("prepare", [None, lambda tool_context: {"token": "ann"}])
async def test_a_provider_that_reads_the_state_never_falls_back_to_another_account(prepare):
    def provider(context):
        token = context.state.get("token")
        return {"Authorization": token} if token else {}

    def answer(method, params, credential):
        return {"content": [text(f"For {credential}")]} if method == "tools/call" else None

    async with serving(answer, header_provider=provider, name="w", prepare=prepare) as toolset:
        job = await ended("work", toolset=toolset)
    assert job["result"] == "For ann" if prepare else "the option prepare" in job["error"]


@pytest.mark.parametrize("is_task", [False, True])
async def test_a_result_that_is_too_large_for_a_step_arrives(is_task):
    def answer(method, params, _):
        reply = {"content": [text("word " * 300_000 + "The end.")]}
        if method == "tasks/get":
            return {"taskId": "1", "status": "completed", "result": reply}
        return reply if method == "tools/call" and not is_task else None

    async with serving(answer) as toolset:
        job = await ended("work", toolset=toolset)
    assert (job["status"], job["result"][-8:]) == ("done", "The end.")


async def test_a_provider_that_has_no_headers_for_a_user_does_not_stop_the_listing():
    async with serving(lambda *_: None, header_provider=lambda context: None, name="w") as toolset:
        assert [tool.name for tool in await toolset.get_tools(object())] == ["work"]


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("content", "structured", "result"),
    [
        ([text("a"), text("b")], None, "a\nb"),
        ([text('{"n": 1}')], {"n": 1}, {"n": 1}),
        ([text("7")], {"result": 7}, {"result": 7}),
        ([text("cake")], {"result": "cake"}, {"result": "cake"}),
        (
            [text("Note this.")],
            {"n": 1},
            {"structured_content": {"n": 1}, "content": ["Note this."]},
        ),
        (
            [{"type": "resource", "resource": {"uri": "u:1", "text": "t"}}],
            None,
            [{"uri": "u:1", "text": "t"}],
        ),
        (
            [{"type": "audio", "data": "AAA=", "mimeType": "audio/wav"}],
            None,
            [{"kept": "audio/wav"}],
        ),
    ],
)
def test_what_each_kind_of_content_becomes(content, structured, result):
    reply = {"content": content, "structuredContent": structured}
    kept = mcp_content.without_base64(reply, lambda data, kind, name: {"kept": kind})
    assert mcp_content.result_of(kept) == result
