"""The examples of docs/hosts.md, in ADK's own loader, servers and evaluator."""

import json
import re
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import httpx
import pytest
from google.adk.agents.config_agent_utils import from_config
from support.jobs import listening
from support.postgres import free_port
from support.processes import ROOT
from support.serving import said
from support.talk import Talk, calls, finals

from adk_longrun import CheckIns, JobAgent
from adk_longrun.testing import virtual_time

REPLIES = ["I have started.", "The report is ready."]


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / "docs/hosts.md").read_text())


@pytest.fixture
def printer(monkeypatch, tmp_path):
    (folder := Path("printer")).mkdir()
    (folder / "__init__.py").write_text("from . import agent\n")
    (folder / "agent.py").write_text("\n".join(blocks("python")))
    monkeypatch.syspath_prepend(tmp_path)
    yield folder
    for name in ("printer", "printer.agent"):
        sys.modules.pop(name, None)


def as_yaml(folder, more_tools=""):
    """The page's YAML agent, with the offline rules for its model."""
    code = (folder / "agent.py").read_text()
    (folder / "agent.py").write_text(f"{code}\nmodel = root_agent.model\ndel root_agent\n")
    text = re.sub("model: .*", "model_code: {name: printer.agent.model}", blocks("yaml")[0])
    if more_tools:
        text = re.sub(r"  - name: adk_longrun.*\n", "", text) + more_tools
    (folder / "root_agent.yaml").write_text(text)
    return str(folder / "root_agent.yaml")


def replies(events):
    return [said(e) for e in events if e.get("content", {}).get("role") == "model" and said(e)]


def serve(processes, command):
    processes.start("adk", command, "--port", port := free_port(), ".")
    listening(port)
    # The server closes a connection after an error, so none is used twice.
    headers = {"Connection": "close"}
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60)


def run(client, route):
    session = client.post("/apps/printer/users/u/sessions").json()["id"]
    message = {"role": "user", "parts": [{"text": "Render 2 pages"}]}
    body = {"appName": "printer", "userId": "u", "sessionId": session, "newMessage": message}
    text = client.post(route, json=body).raise_for_status().text
    return json.loads(text) if route == "/run" else map(json.loads, re.findall("data: (.*)", text))


async def test_tools_in_yaml_take_their_args(printer):
    agent = from_config(as_yaml(printer, blocks("yaml")[1]))
    render, job_tools, wait, mcp = agent.tools
    assert (type(agent), render.name, wait.max_seconds) == (JobAgent, "render", 60)
    names = [tool.name for tool in await job_tools.get_tools()]
    assert names == ["check_job", "cancel_job", "keep_waiting"]
    function = mcp.func.job_function
    assert (function.options.deadline_seconds, function.options.check_ins) == (
        600,
        CheckIns(every=30),
    )


@pytest.mark.parametrize(
    ("tool", "connection"),
    [("JobTools", ""), ("mcp.McpJobs", "sse_connection_params: {url: 'http://127.0.0.1:9'}, ")],
)
def test_a_misspelt_arg_in_yaml_is_refused(printer, tool, connection):
    entry = f"  - {{name: adk_longrun.{tool}, args: {{{connection}tool_fitler: [a]}}}}"
    with pytest.raises(TypeError, match="tool_fitler"):
        from_config(as_yaml(printer, entry))


async def test_a_stdio_command_in_yaml_needs_the_operators_consent(printer, monkeypatch):
    server = {
        "command": sys.executable,
        "args": [str(ROOT / "tests/support/mcp_server.py")],
        "env": {"FASTMCP_CHECK_FOR_UPDATES": "off"},
    }
    args = {"stdio_server_params": server, "tool_filter": ["add"]}
    path = as_yaml(printer, f"  - {json.dumps({'name': 'adk_longrun.mcp.McpJobs', 'args': args})}")
    with pytest.raises(ValueError, match="Stdio MCP servers are not allowed"):
        from_config(path)
    monkeypatch.setenv("ADK_ALLOW_CONFIG_STDIO_MCP_SERVERS", "1")
    toolset = from_config(path).tools[-1]
    assert [tool.name for tool in await toolset.get_tools()] == ["add"]
    await toolset.close()


def test_a_yaml_agent_does_its_job_in_adk_web_which_refuses_args(printer, processes):
    path = Path(as_yaml(printer))
    plain = path.read_text()
    with (printer / "agent.py").open("a") as code:
        code.write("from adk_longrun import WaitTool\nwait = WaitTool(max_seconds=60)\n")
    path.write_text(plain + "    args: {max_seconds: 60}\n")
    with serve(processes, "web") as client:
        with pytest.raises(httpx.HTTPStatusError) as refused:
            run(client, "/run")
        assert "Blocked key 'args'" in refused.value.response.text + processes.started[0].output
        path.write_text(plain.replace("adk_longrun.WaitTool", "printer.agent.wait"))
        assert replies(run(client, "/run_sse")) == REPLIES


def test_both_routes_of_adk_api_server_give_the_result(printer, processes):
    with serve(processes, "api_server") as client:
        assert replies(run(client, "/run")) == replies(run(client, "/run_sse")) == REPLIES


@virtual_time
async def test_the_manuals_loop_gets_the_result_that_a_break_would_miss(printer, capsys):
    page = runpy.run_path("printer/agent.py")
    await page["ask"]("Render 60 pages")
    assert capsys.readouterr().out.splitlines() == REPLIES
    events = await Talk(page["root_agent"]).say_until("Render 60", lambda e: e.is_final_response())
    assert (len(calls(events)), finals(events, "render")) == (1, [])


@pytest.mark.skipif(not find_spec("rouge_score"), reason="needs google-adk[eval]")
def test_the_manuals_eval_set_passes_at_any_speed_in_adk_eval(printer, processes):
    config, eval_set = blocks("json")
    [case] = (whole := json.loads(eval_set))["eval_cases"]
    whole["eval_cases"] = [
        json.loads(json.dumps(case).replace("7", pages)) | {"eval_id": f"pages_{pages}"}
        for pages in ("0", "7", "16")
    ]
    Path("set.evalset.json").write_text(json.dumps(whole))
    command = ["adk", "eval", "printer", "set.evalset.json", "--config_file_path", "config.json"]
    Path("config.json").write_text(config)
    assert "Tests passed: 3" in processes.run(*command)
    Path("config.json").write_text(config.replace("IN_ORDER", "EXACT"))
    assert "Tests failed: 2" in processes.run(*command, code=1)
