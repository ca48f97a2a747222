"""Deleting a session cancels its jobs, and takes their contexts and files out of the store."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from google.adk.agents import Agent
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import ToolContext
from google.adk.workflow import Workflow
from google.genai import types
from support.jobs import durable, reaches, server_notes, stored_text, undone
from support.refunds import asker, note
from support.serving import app_of, client_of, eventually, new_session, say
from support.talk import Talk, agent_with, responses, runner_of

from adk_longrun import Harness, Job, JobAgent, JobError, Jobs, _engine, background, long_running
from adk_longrun.testing import MockGemini, call, virtual_time


@long_running(restartable=True, check_ins=None)
async def ship(job: Job):
    await job.sleep(600)
    await job.step("ship", note, "shipped")


async def delete(talk):
    await talk.runner.session_service.delete_session(app_name="app", **talk.ids)


async def begin(talk, name):
    events = await talk.say_until("go", lambda event: responses([event], name))
    return responses(events, name)[0]["job_id"]


def blob_names(path, job_id):
    with closing(sqlite3.connect(path)) as store:
        rows = store.execute("SELECT name FROM longrun_blobs WHERE job_id = ?", [job_id])
        return {name.partition(":")[0] for (name,) in rows}


@pytest.mark.parametrize("root", ["a JobAgent", "a plain agent", "a graph", "a background tool"])
@virtual_time
async def test_deleting_an_in_memory_session_of_a_plain_runner_cancels_its_job(root):
    async def pack():
        await asyncio.sleep(600)
        note("packed")

    tool = background(pack) if root == "a background tool" else ship
    model = MockGemini(call("ship" if tool is ship else "pack"), then="ok")
    agent = (Agent if root == "a plain agent" else JobAgent)(name="a", model=model, tools=[tool])
    talk = Talk(Workflow(name="graph", edges=[("START", ship)]) if root == "a graph" else agent)
    saying = asyncio.create_task(talk.say("go"))
    await asyncio.sleep(10)
    await delete(talk)
    assert [job["state"] for job in await Jobs().list()] == ["cancelled"]
    await asyncio.sleep(3600)
    assert (saying.done(), server_notes()) == (True, [])
    saying.exception()  # A graph's run ends with an error.


@pytest.mark.parametrize("seen", ["by a harness", "in another session's run"])
async def test_a_new_process_cancels_the_jobs_of_a_session_that_it_deletes(seen):
    def talk(agent, session):
        return Talk(agent, SqliteSessionService("sessions.db"), session)

    job_id = await begin(talk(agent_with(MockGemini(call("ship")), ship), "s"), "ship")
    await reaches(job_id, "parked")
    await asyncio.to_thread(_engine.close)
    other = talk(JobAgent(name="a", model=MockGemini("Hello.")), "other")
    if seen == "by a harness":
        async with Harness(other.runner):
            pass
    else:
        await other.say("hi")
    await other.runner.session_service.delete_session(app_name="app", user_id="u", session_id="s")
    assert (await Jobs().get(job_id))["state"] == "cancelled"


async def test_deleting_a_session_creates_no_store(job_store):
    talk = Talk(JobAgent(name="a", model=MockGemini("Hello.")))
    await talk.say("hi")
    await delete(talk)
    assert not job_store.exists()


async def test_a_deleted_conversations_large_file_leaves_the_store(job_store):
    @long_running(check_ins=None)
    def export(job: Job):
        job.attach(data=bytes(25 << 20), name="export.csv")

    model = MockGemini(then=lambda request: call("export") if len(request.contents) == 1 else "ok")
    async with client_of(app_of(Harness(runner_of(agent_with(model, export))))) as client:
        session = await new_session(client)
        await say(client, session, "go")
        [job] = await eventually(lambda: Jobs().list(state="done"))
        assert blob_names(job_store, job["job_id"]) == {"args", "file"}
        assert (await client.delete(session)).status_code == 204
        assert blob_names(job_store, job["job_id"]) == {"args"}


@pytest.mark.parametrize("how", ["undo", "clean-up"])
async def test_a_context_and_files_stay_only_until_the_job_has_cleaned_up(job_store, how):
    may_undo = asyncio.Event()

    @long_running(restartable=True, name="rent", check_ins=None, prepare=lambda _: "a-key")
    async def rent(job: Job):
        async def give_back(machine):
            await eventually(may_undo.is_set)
            note(f"gave back {machine} with {job.context}")

        job.attach(data=b"a plan", name="plan.txt")
        machine = await job.step("rent", lambda: "m1", undo=give_back if how == "undo" else None)
        try:
            await job.sleep(600)
        finally:
            if how == "clean-up":
                await job.step("give back", give_back, machine)

    talk = Talk(agent_with(MockGemini(call("rent"), then="ok"), rent))
    job_id = await begin(talk, "rent")
    await reaches(job_id, "parked")
    await delete(talk)
    assert blob_names(job_store, job_id) >= {"private", "file"}
    may_undo.set()
    await eventually(lambda: blob_names(job_store, job_id) == {"args"})
    assert server_notes() == ["gave back m1 with a-key"]


@virtual_time
async def test_a_failed_job_of_a_deleted_session_is_undone_only_if_an_operator_cancels_it():
    @durable
    async def rent(job: Job):
        await job.step("rent", lambda: "m1", undo=note)
        raise JobError("No.")

    talk = Talk(agent_with(MockGemini(call("rent"), then="ok"), rent))
    job_id = await begin(talk, "rent")
    await reaches(job_id, "failed")
    await delete(talk)
    await asyncio.sleep(60)
    assert server_notes() == []
    await Jobs().cancel(job_id)
    await undone(job_id)
    assert server_notes() == ["m1"]


async def test_an_inner_agents_files_leave_the_store_with_the_session(job_store):
    async def save(tool_context: ToolContext) -> str:
        await tool_context.save_artifact("receipt.txt", types.Part(text="forty-two euros"))
        return "Saved."

    tool = asker(Agent(name="clerk", model=MockGemini(call("save"), "Done."), tools=[save]))
    talk = Talk(agent_with(MockGemini(call("ask", request="Save."), then="ok"), tool))
    await talk.say("go")
    assert "forty-two" in stored_text(job_store)
    await delete(talk)
    assert "forty-two" not in stored_text(job_store)
