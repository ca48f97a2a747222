"""`McpJobs`, against a real fastmcp server on loopback and on stdio."""

import sys
from pathlib import Path

import pytest
from google.adk.tools.mcp_tool import StreamableHTTPConnectionParams
from mcp import StdioServerParameters
from support.jobs import listening, reaches, server_notes, start, stored_text, watch
from support.postgres import free_port
from support.talk import Talk, agent_with, responses

from adk_longrun import Jobs, _engine
from adk_longrun.mcp import McpJobs
from adk_longrun.testing import MockGemini, call

SERVER = Path(__file__).parents[1] / "support/mcp_server.py"
TOKEN = "Bearer tok-4f9a77c1e0"
OFFLINE = {"FASTMCP_CHECK_FOR_UPDATES": "off"}


class HttpServer:
    def __init__(self, processes):
        self.processes, self.port = processes, free_port()
        url = f"http://127.0.0.1:{self.port}/mcp"
        params = StreamableHTTPConnectionParams(url=url, headers={"Authorization": TOKEN})
        McpJobs(params, deadline_seconds=600)  # Another agent's, which must not tie with ours.
        self.tools = McpJobs(params, inline_seconds=0.01)

    def start(self):
        self.process = self.processes.start(sys.executable, SERVER, self.port, **OFFLINE)
        listening(self.port)
        return self


@pytest.fixture(params=["http", "stdio"])
async def params(request, processes, tmp_path):
    if request.param == "http":
        url = f"http://127.0.0.1:{HttpServer(processes).start().port}/mcp"
        yield StreamableHTTPConnectionParams(url=url)
    else:
        yield StdioServerParameters(
            command=sys.executable, args=[str(SERVER)], cwd=tmp_path, env=OFFLINE
        )


async def begin(toolset, name, **args):
    return await start(name, toolset=toolset, **args)


async def test_quick_and_slow_tools_tasks_questions_and_cancels(params):
    # One toolset and one story, since each server takes seconds to start.
    tools = McpJobs(params, tool_filter=lambda tool, _: tool.name != "hidden", inline_seconds=1)
    for name in ("plain", "task"):
        finishing, cancelled = [await begin(tools, name, label=f"{name}-{n}") for n in (1, 2)]
        await tools.close()
        job = await watch(finishing, lambda job: job["message"] == "grinding")
        assert (job["name"], job["args"]) == (name, {"label": f"{name}-1"})
        assert job["progress"] == ("30%" if name == "plain" else "0%")
        await watch(cancelled, lambda job: job["message"] == "grinding")
        await Jobs().cancel(cancelled)
        await watch(cancelled, lambda _, name=name: f"cancelled {name}-2" in server_notes())
        Path(f"{name}-1").touch()
        assert (await reaches(finishing, "done"))["result"] == {"label": f"{name}-1"}

    for name in ("book_plain", "book_task"):
        job_id = await begin(tools, name)
        answers = {'"seats"': "many", "does not fit": "4", '"outside"': "no", '"menu"': "lunch"}
        for question, answer in (answers | {'"extras"': '["nuts", "jam"]'}).items():
            await watch(job_id, lambda job, q=question: q in job["message"])
            await Jobs().resolve(job_id, answer)
        assert (await reaches(job_id, "done"))["result"] == {
            "seats": 4,
            "outside": False,
            "menu": "m1",
            "extras": ["nuts", "jam"],
        }

    for answers, action in (
        (["No, I decline"], "decline"),
        (["Rather not", "no"], "decline"),
        (["Old", "yes"], "accept"),
    ):
        job_id, asked = await begin(tools, "delete", table=answers[0]), None
        for answer in answers:
            job = await watch(job_id, lambda job, q=asked: job.get("question_id") not in (None, q))
            assert f'running delete with {{"table": "{answers[0]}"}}' in job["message"]
            await Jobs().resolve(job_id, answer, asked := job["question_id"])
        await reaches(job_id, "done")
        assert server_notes()[-1] == f"{action} {answers[0]}"

    model = MockGemini(call("chart"), then="ok")
    await Talk(agent_with(model, tools=[tools])).say("go")
    text, picture, link, document = (result := model.responses()[0]["result"])["content"]
    assert (result["structured_content"], text, link["name"]) == (
        {"total": 3},
        "Sales are up.",
        "Q3",
    )
    assert (picture["mime_type"], document["artifact"]) == ("image/png", "q3 sales.pdf")
    assert model.requests[-1].contents[-1].parts[-1].inline_data.mime_type == "image/jpeg"
    await tools.close()


async def test_a_quick_tool_answers_in_its_first_response(processes):
    url = f"http://127.0.0.1:{HttpServer(processes).start().port}/mcp"
    tools = McpJobs(StreamableHTTPConnectionParams(url=url), ["add"], inline_seconds=30)
    with MockGemini([call("add", a=1, b=2)] * 2, call("add", a=-1, b=2), "ok") as model:
        events = await Talk(agent_with(model, tools=[tools])).say("go")
    done, _, failed = responses(events, "add")
    assert (done["result"], failed["error"]) == ({"sum": 3}, "Only numbers above zero.")
    await reaches((await Jobs().retry(failed["job_id"]))["job_id"], "failed")
    assert server_notes() == ["added 1"] * 2 + ["added -1"] * 2
    assert [tool.name for tool in await tools.get_tools()] == ["add"]
    [declared] = model.requests[0].config.tools[0].function_declarations[-1:]
    assert (declared.name, declared.response_json_schema) == ("add", None)


async def test_restarts_of_either_side_and_a_server_that_is_down(processes, job_store):
    server = HttpServer(processes).start()
    task, plain, forgotten = [
        await begin(server.tools, name, label=label)
        for name, label in [("task", "kept"), ("plain", "cut"), ("task", "forgotten")]
    ]
    await watch(task, lambda _: len(server_notes()) == 3)
    assert TOKEN not in stored_text(job_store)
    _engine.close()
    Path("kept").touch()
    await Talk(agent_with(MockGemini("hello"), tools=[server.tools])).say("hi")
    assert (await reaches(task, "done"))["result"] == {"label": "kept"}
    assert "interrupted" in (await reaches(plain, "failed"))["error"]
    assert sum(note.startswith("began") for note in server_notes()) == 3

    server.process.kill()
    await watch(forgotten, lambda job: "last_poll_error" in job)
    refused = await reaches(await begin(server.tools, "add", a=1, b=2), "failed")
    assert "The MCP server is unreachable" in refused["error"]
    server.start()
    assert "has forgotten the task" in (await reaches(forgotten, "failed"))["error"]
    assert (await reaches(await begin(server.tools, "add", a=1, b=2), "done"))["result"]["sum"] == 3


def test_one_name_cannot_serve_two_tenants_credentials():
    def toolset(tenant):
        params = StreamableHTTPConnectionParams(url="http://127.0.0.1:9", headers={"x": tenant})
        return McpJobs(params, name="crm")

    for _ in range(2):
        toolset("acme")
    with pytest.raises(ValueError, match="'crm' is taken"):
        toolset("globex")


@pytest.mark.parametrize("extra", ["mcp", "a2a"])
def test_importing_an_adapter_without_its_extra_says_what_to_install(extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    monkeypatch.delitem(sys.modules, f"adk_longrun.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf"its \[{extra}\] extra"):
        __import__(f"adk_longrun.{extra}")
