"""A secret in an A2A agent's or an MCP server's URL stays out of what its jobs say."""

import traceback

import pytest
from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from google.adk.tools.mcp_tool import SseConnectionParams, StreamableHTTPConnectionParams
from support.jobs import ended, start, stored_text, watch
from support.serving import client_of

from adk_longrun.a2a import remote_agent
from adk_longrun.mcp import McpJobs

CARD = "/s3cret/agent/.well-known/agent-card.json"


def secret_url(client):
    return f"http://s3cret-user:s3cret-word@127.0.0.1:{client.base_url.port}/s3cret/agent?t=s3cret2"


def colleague(client):
    return remote_agent(secret_url(client), name="ask", description="Ask.").func


def agent_at(path):
    """An app whose card sends its callers to `path`."""
    app = FastAPI()

    @app.get(CARD)
    async def card(t: str, request: Request):
        url = f"http://127.0.0.1:{request.url.port}{path}"
        way = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        return {"name": "colleague", "supportedInterfaces": [way]}

    return app


async def test_an_agent_with_no_card(job_store):
    async with client_of(FastAPI()) as client:
        job_id = await start(colleague(client), request="?")
        job = await watch(job_id, lambda job: "Step find failed" in job.get("log", ""))
    assert f"from http://127.0.0.1:{client.base_url.port}/*** (HTTP 404)" in job["log"]
    assert "s3cret" not in f"{job} {stored_text(job_store)}"


async def test_an_agent_whose_card_names_another_secret_url():
    async with client_of(agent_at("/other-s3cre7?t=s3cre7")) as client:
        job = await ended(colleague(client), request="?")
    assert "404 Not Found" in job["error"]
    assert "s3cre" not in str(job)


async def test_an_agent_that_quotes_its_own_path():
    app = agent_at("/")

    @app.post("/")
    async def send(body: dict):
        words = {"parts": [{"text": "/s3cret/agent has expired. See https://example.com/renew"}]}
        task = {"id": "1", "status": {"state": "TASK_STATE_FAILED", "message": words}}
        return {"jsonrpc": "2.0", "id": body["id"], "result": {"task": task}}

    async with client_of(app) as client:
        job = await ended(colleague(client), request="?")
    assert job["error"].endswith("*** has expired. See https://example.com/renew")


@pytest.mark.parametrize("params", [SseConnectionParams, StreamableHTTPConnectionParams])
async def test_an_mcp_server_that_cannot_be_reached(params):
    app = FastAPI()

    @app.api_route("/s3cret/agent", methods=["GET", "POST"])
    async def moved(request: Request):
        if request.method == "GET":
            return Response(status_code=403)
        return RedirectResponse(f"http://localhost:{request.url.port}/other-s3cre7")

    async with client_of(app) as client:
        with pytest.raises(ConnectionError, match=r"unreachable.*:\d+/\*\*\*") as failure:
            await McpJobs(params(url=secret_url(client))).get_tools()
    assert "s3cre" not in "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize(
    "reply",
    [
        {"error": {"code": -32000, "message": "s3cret2 has expired.", "data": "s3cret2"}},
        {
            "result": {
                "isError": True,
                "content": [{"type": "text", "text": "s3cret2 has expired."}],
            }
        },
    ],
    ids=["the protocol's error", "the tool's error"],
)
async def test_an_mcp_server_that_quotes_its_query(reply):
    app, about = FastAPI(), {"name": "works", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": about}
    replies = {
        "initialize": {"result": hello},
        "tools/list": {"result": {"tools": [{"name": "add", "inputSchema": {"type": "object"}}]}},
        "tools/call": reply,
    }

    @app.post("/s3cret/agent")
    async def answer(body: dict):
        if "id" not in body:
            return Response(status_code=202)
        unknown = {"error": {"code": -32601, "message": "No such method."}}
        return {"jsonrpc": "2.0", "id": body["id"], **replies.get(body["method"], unknown)}

    async with client_of(app) as client:
        tools = McpJobs(StreamableHTTPConnectionParams(url=secret_url(client)))
        job = await ended("add", toolset=tools)
        await tools.close()
    assert job["error"].endswith("*** has expired.")
    assert "s3cret" not in str(job)
