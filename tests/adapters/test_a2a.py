"""`remote_agent`, against real A2A servers on loopback."""

import asyncio
import sys
from pathlib import Path

import httpx
import pytest
import uvicorn
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import Agent
from support.jobs import (
    ended,
    listening,
    reaches,
    server_notes,
    start,
    stored_text,
    undone,
    watch,
)
from support.postgres import free_port
from support.serving import eventually
from support.talk import Talk, agent_with, sleeper

from adk_longrun import Jobs, _engine
from adk_longrun.a2a import CancellingExecutor, remote_agent
from adk_longrun.offline import Situation
from adk_longrun.testing import MockGemini, call

SERVER = Path(__file__).parents[1] / "support/a2a_server.py"
TOKEN = "Bearer tok-4f9a77c1e0"


def colleague(port, path=""):
    options = {"headers": {"Authorization": TOKEN}, "poll_seconds": 0.2}
    return remote_agent(
        f"http://127.0.0.1:{port}{path}", name="ask", description="Ask.", **options
    ).func


def serve(processes, port):
    process = processes.start(sys.executable, SERVER, port)
    listening(port)
    return process


async def test_answers_questions_failures_and_cancels(processes, job_store):
    ask = colleague(port := free_port())
    early = await start(ask, request="quick")
    await watch(early, lambda job: "Step find failed" in job.get("log", ""))
    serve(processes, port)
    assert (await reaches(early, "done"))["result"] == "At once."
    assert "task is failed. It cannot be done." in (await ended(ask, request="impossible"))["error"]

    job_id = await start(ask, request="vague")
    for question, answer in [("vague?", "vaguer"), ("vaguer?", "cats")]:
        await watch(job_id, lambda job, q=question: f'"What do you mean by {q}"' in job["message"])
        await Jobs().resolve(job_id, answer)
    await watch(job_id, lambda job: job["message"] == "Thinking.")
    Path("cats").touch()
    assert (await reaches(job_id, "done"))["result"] == "About cats."
    assert server_notes()[-1] == f"began cats for {TOKEN}"
    assert TOKEN not in stored_text(job_store)


async def test_restarts_of_either_side(processes):
    ask, server = (
        colleague(port := free_port(), "/.well-known/agent-card.json"),
        serve(processes, port),
    )
    kept, cancelled, forgotten = [await start(ask, request=each) for each in ("a", "b", "c")]
    for job_id in (kept, cancelled, forgotten):
        await watch(job_id, lambda job: job["message"] == "Thinking.")
    _engine.close()
    assert (await Jobs().cancel(cancelled))["undo"] == "owed"
    Path("a").touch()
    assert len(server_notes()) == 3
    await Talk(agent_with(MockGemini("hello"), ask)).say("hi")
    assert (await reaches(kept, "done"))["result"] == "About a."
    assert ((await undone(cancelled, 60))["undo"], server_notes()[3:]) == ("done", ["cancelled"])

    server.kill()
    await watch(forgotten, lambda job: "last_poll_error" in job)
    serve(processes, port)
    assert (await reaches(forgotten, "failed"))["error"] == "The agent has forgotten its task."


async def test_cancelling_the_task_of_a_served_job_agent_cancels_its_jobs():
    port, model = free_port(), MockGemini(call("work", seconds=600), then="ok")
    served = agent_with(model, sleeper())
    app = to_a2a(served, host="127.0.0.1", port=port, agent_executor_factory=CancellingExecutor)
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=port, log_config=None))
    serving = asyncio.create_task(server.serve())
    try:
        ours = await start(colleague(port), request="Work, please.")
        await watch(ours, lambda job: len(model.requests) == 2 and job["state"] == "parked")
        await Jobs().cancel(ours)
        [theirs] = await Jobs().list(function="work")
        assert (await reaches(theirs["job_id"], "cancelled"))["cancelled_by"] == "user"
    finally:
        server.should_exit = True
        await serving


async def test_cancelling_one_task_leaves_the_jobs_of_another_in_its_session():
    def reply(request):
        said = Situation.of(request).said
        return call("work", seconds=int(said)) if said else "ok"

    async def rpc(method, **params):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return (await http.post("/", json=body)).json()["result"]

    async def begin(seconds):
        message = {"messageId": seconds, "contextId": "one", "role": "ROLE_USER"}
        message["parts"] = [{"text": seconds}]
        sent = await rpc("SendMessage", message=message, configuration={"returnImmediately": True})
        await eventually(lambda: len(model.requests) == 2 * len(tasks) + 2)
        tasks.append(sent["task"]["id"])

    async def hold(callback_context, llm_request):
        """Keeps each task at work."""
        if Situation.of(llm_request).news:
            model.requests.append(llm_request)
            await asyncio.Future()

    port, model, tasks = free_port(), MockGemini(then=reply), []
    served = Agent(name="served", model=model, tools=[sleeper()], before_model_callback=hold)
    app = to_a2a(served, host="127.0.0.1", port=port, agent_executor_factory=CancellingExecutor)
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=port, log_config=None))
    serving = asyncio.create_task(server.serve())
    base = {"base_url": f"http://127.0.0.1:{port}", "headers": {"A2A-Version": "1.0"}}
    try:
        await eventually(lambda: server.started)
        async with httpx.AsyncClient(**base) as http:
            await begin("600")
            await begin("700")
            await rpc("CancelTask", id=tasks[0])
            first, second = await Jobs().list(function="work")
            await reaches(first["job_id"], "cancelled")
            assert (await Jobs().get(second["job_id"]))["state"] == "running"
            await rpc("CancelTask", id=tasks[1])
            await reaches(second["job_id"], "cancelled")
    finally:
        server.should_exit = True
        await serving


def test_patient_agent_killed_halfway_gets_its_remote_colleagues_one_answer(processes):
    port, agents = free_port(), processes.agents()
    url = {"COLLEAGUE_URL": f"http://127.0.0.1:{port}"}
    serving = {"PYTHONPATH": str(agents), "COLLEAGUE_DELAY_SECONDS": "12", **url}
    server = processes.start(sys.executable, "-m", "patient_agent.serve", **serving)
    listening(port)
    command = ["adk", "run", agents / "patient_agent", "--session_id", "s"]
    processes.start(*command, "What is the meaning of life?", **url).shows(
        "thinking it over"
    ).kill()
    output = processes.run(*command, "Is it done yet?", **url)
    assert output.count("The answer is: 42") == 1
    assert [job["state"] for job in processes.jobs()] == ["done"]
    assert server.output.count("agent-card.json") == 2  # Once by each process: it is not stored.


def test_a_mistake_in_its_arguments_is_refused_at_once():
    with pytest.raises(ValueError, match="must begin with http"):
        remote_agent("localhost:8001", name="ask", description="Ask.")
    with pytest.raises(ValueError, match="must suit a tool"):
        remote_agent("http://127.0.0.1", name="my colleague", description="Ask.")
