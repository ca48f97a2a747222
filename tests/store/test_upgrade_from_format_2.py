"""Stores of format 2, from dumps that a killed process left. They must never be edited.

`support/upgrade_agent_v2.py` and `support/upgrade_adapters_v2.py` say how they were made.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest
import sqlalchemy as sa
from filelock import FileLock
from support.dumps import contents, every_state, install, restore
from support.faults import runs
from support.jobs import reaches, undone, watch
from support.talk import FINAL
from support.upgrade_servers import Servers

from adk_longrun import Jobs, StoreError

STATES = {
    "delivered": "done",
    "undelivered": "done",
    "alice": "done",
    "bob": "done",
    "big": "done",
    "failed": "failed",
    "cancelled": "cancelled",
    "reruns": "running",
    "interrupted": "running",
    "behind": "queued",
    "for-workers": "queued",
    "polling": "parked",
    "receiving": "parked",
    "sleeping": "parked",
    "raced": "pending",
    "person": "pending",
    "acme": "parked",
    "zenith": "parked",
    "method": "parked",
}
#: The `name=` that the function of each job with a hashed name now has.
NEW_NAMES = {"acme": "export acme", "zenith": "export zenith", "method": "restock"}

KILLED_HALFWAY = """
import asyncio, os
from adk_longrun import Jobs
from adk_longrun._store.transaction import Transaction

put_entry = Transaction.put_entry
Transaction.put_entry = lambda *args: (put_entry(*args), os._exit(9))
asyncio.run(Jobs().list())
"""

# Speaks twice in each session. The first time in "asked", it answers the person's task.
CONVERSE = """
import asyncio, json, sys
from google.adk.artifacts import InMemoryArtifactService
from google.adk.runners import Runner
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai import types
from upgraded.agent import root_agent

sessions, artifacts = SqliteSessionService("upgraded/.adk/session.db"), InMemoryArtifactService()
runner = Runner(
    app_name="upgraded", agent=root_agent, session_service=sessions, artifact_service=artifacts
)

async def converse(**ids):
    where, parts = {"app_name": "upgraded", **ids}, [types.Part(text="What happened?")] * 2
    for event in (await sessions.get_session(**where)).events:
        for call in (each for each in event.get_function_calls() if each.name == "approve"):
            answer = {"id": call.id, "name": call.name, "response": {"answer": "yes"}}
            parts[0] = types.Part(function_response=answer)
    for message in (types.Content(role="user", parts=[part]) for part in parts):
        async for _ in runner.run_async(**ids, new_message=message):
            pass
    session, files = await sessions.get_session(**where), {}
    for name in await artifacts.list_artifact_keys(**where):
        part = await artifacts.load_artifact(**where, filename=name)
        files[name] = part.inline_data.data.decode()
    said = [each.response for event in session.events for each in event.get_function_responses()]
    finals = [each for each in said if each.get("status") in ("done", "failed", "cancelled")]
    return {"finals": finals, "files": files, "state": session.state}

async def main():
    found = {}
    for name in sys.argv[1:]:
        user, session = name.split("/")
        found[name] = await converse(user_id=user, session_id=session)
    with open("sessions.json", "w") as file:
        json.dump(found, file)

asyncio.run(main())
"""


@pytest.fixture
def old_store(each_database, job_store, request):
    """A connection to a store with the jobs of `STATES`."""
    with every_state("v2", each_database, job_store, request) as connection:
        yield connection


def old_jobs(tables):
    """Each job's record by its label, with its arguments and its whole outcome."""
    blobs = {(row["job_id"], row["name"]): row["data"] for row in tables["longrun_blobs"]}
    found = {}
    for row in tables["longrun_jobs"]:
        args = json.loads(blobs[row["id"], "args"])
        outcome = json.loads(blobs.get((row["id"], "outcome"), "{}"))
        extra = {"args": args, "state": row["state"]}
        found[args["label"]] = {**json.loads(row["record"]), **outcome, **extra}
    return found


async def jobs_by_label():
    return {job["args"]["label"]: job for job in await Jobs().list(None)}


async def converse(processes, **settings):
    """What each "user/session" that has a job holds, once its user is back."""
    names = {f"{job['user']}/{job['session']}" for job in await Jobs().list(None)}
    processes.run(sys.executable, "-c", CONVERSE, *sorted(names), **settings)
    return json.loads(Path("sessions.json").read_text())


def times_delivered(sessions):
    return Counter(each["job_id"] for session in sessions.values() for each in session["finals"])


async def waits_for_reassign(job_id):
    job = await watch(job_id, lambda job: "adk-longrun reassign" in job["message"])
    assert job["status"] == "in-progress"
    return job


def noted(what):
    return sorted(label for label, *_ in runs(what))


async def test_a_migration_that_was_killed_and_then_raced_keeps_every_job(old_store, processes):
    tables = contents(old_store)
    old = old_jobs(tables)
    assert {label: was["state"] for label, was in old.items()} == STATES
    processes.run(sys.executable, "-c", KILLED_HALFWAY, code=9)
    assert contents(old_store) == tables
    for racer in [processes.start("adk-longrun", "jobs") for _ in range(2)]:
        racer.finish()

    jobs = await jobs_by_label()
    assert jobs.keys() == old.keys()
    for label, was in old.items():
        job, history = jobs[label], was["history"]
        kept = ["args", "created_at", "function", "result", "details", "traceback"]
        # The others may have moved on: their waits are over, and their process is dead.
        kept += ["state", "error"] if was["state"] in (*FINAL, "pending") else []
        assert {key: job.get(key) for key in kept} == {key: was.get(key) for key in kept}
        assert (job["job_id"], job["delivered"]) == (was["id"], label == "delivered")
        assert [[each["at"], each["event"]] for each in job["history"]][: len(history)] == history
        assert [Path(each).name for each in job["files"]] == [
            Path(each).name for each in was.get("files", ())
        ]
    assert len(jobs["big"]["result"]["text"]) == 17_000
    assert jobs["cancelled"]["undo"] == "owed"
    person = jobs["person"]
    assert (person["message"], person["choices"]) == ("Approve person?", ["yes", "no"])


async def test_it_is_refused_while_the_old_release_runs_jobs_which_cannot_read_afterwards(
    old_store, each_database, job_store
):
    tables = contents(old_store)
    [old_process] = [row["id"] for row in tables["longrun_processes"]]
    lock = FileLock(f"{job_store}-locks/{old_process}.lock")
    if each_database == "sqlite":
        lock.acquire()
    else:
        old_store.exec_driver_sql(f"SELECT pg_advisory_lock({int(old_process, 16)})")
    with pytest.raises(StoreError, match="while the old release runs jobs"):
        await Jobs().list()
    assert contents(old_store) == tables
    lock.release()
    if each_database == "postgresql":
        old_store.exec_driver_sql("SELECT pg_advisory_unlock_all()")
    assert len(await Jobs().list(None)) == len(STATES)
    with pytest.raises(sa.exc.DBAPIError):  # This stops an old server that only enqueues.
        old_store.exec_driver_sql("SELECT activity FROM longrun_jobs")


async def test_every_job_carries_on_and_each_result_enters_its_session_once(old_store, processes):
    ids = {label: job["job_id"] for label, job in (await jobs_by_label()).items()}
    Path("release").touch()
    processes.start("adk-longrun", "worker", "upgraded").shows("is ready")
    await Jobs().signal(ids["receiving"], {"signal": "new"})
    await Jobs().resolve(ids["raced"], "yes")
    for label in STATES.keys() - NEW_NAMES.keys() - {"person"}:
        await reaches(ids[label])
    assert (await undone(ids["cancelled"], 60))["undo"] == "done"

    hashed = {label: (await waits_for_reassign(ids[label]))["function"] for label in NEW_NAMES}
    processes.run("adk-longrun", "reassign", hashed["acme"], NEW_NAMES["acme"])
    await reaches(ids["acme"], "done")
    for label in ("zenith", "method"):
        await waits_for_reassign(ids[label])
        assert await Jobs().reassign(hashed[label], NEW_NAMES[label]) == 1
        await reaches(ids[label], "done")

    sessions, jobs = await converse(processes), await jobs_by_label()
    assert times_delivered(sessions) == dict.fromkeys(ids.values(), 1)
    assert all(job["delivered"] for job in jobs.values())
    finals = {each["job_id"]: each for session in sessions.values() for each in session["finals"]}
    told = {label: finals[job_id] for label, job_id in ids.items()}
    assert told.pop("big")["truncated"]
    assert told.pop("cancelled")["status"] == "cancelled"
    assert "interrupted" in told.pop("interrupted")["error"]
    failed = told.pop("failed")
    assert (failed["error"], failed["details"]) == ("It broke.", {"code": 2})
    assert {label: each.get("result") for label, each in told.items()} == {
        "delivered": "delivered",
        "undelivered": "undelivered",
        "alice": "alice",
        "bob": "bob",
        "reruns": ["reruns.first", "reruns.second"],
        "behind": ["behind.first", "behind.second"],
        "for-workers": {"label": "for-workers", "text": "0123456789"},
        "polling": ["polling.submit", "approved"],
        "receiving": [{"signal": "read"}, {"signal": "new"}],
        "sleeping": {"signal": "unread"},
        "raced": "hare",
        "person": {"answer": "yes", "answered_by": "person"},
        "acme": "acme by acme",
        "zenith": "zenith by zenith",
        "method": "method in Leeds",
    }

    assert (noted("began"), noted("wrote")) == (["for-workers"], [])
    assert noted("step") == ["behind.first", "behind.second", "book.hare", "reruns.second"]
    assert noted("undo") == ["cancelled.submit"]

    for user in ("alice", "bob"):
        assert sessions[f"{user}/own"]["files"] == {"report.txt": f"Report for {user}."}
        assert sessions[f"{user}/own"]["state"]["report"] == user
    assert sessions["test_user/open"]["files"] == {"draft.txt": "Draft for polling."}
    ended = sessions["test_user/ended"]
    assert ended["state"]["report"] == "undelivered"
    assert ended["files"]["report.txt"] == "Report for undelivered."
    assert ended["files"]["failure.txt"] == "What went wrong."
    assert ended["files"]["draft.txt"] == "Draft for cancelled."

    # Its body comes to the step only if the context that `prepare` gave it is still there.
    await Jobs().cancel(ids["failed"])
    assert (await undone(ids["failed"], 60))["undo"] == "done"
    assert (noted("undo"), noted("wrote")) == (["cancelled.submit", "failed.acct-7"], [])


async def test_adapters_jobs_carry_on_but_those_with_headers_wait_to_be_reassigned(
    processes, job_store
):
    install("upgrade_adapters_v2.py", "adapters-v2-sqlite")
    restore("adapters-v2-sqlite.sql", job_store)
    ids = {job["name"]: job["job_id"] for job in await Jobs().list()}
    with Servers() as servers:

        def about_tasks():
            listing = ("server/discover", "tools/list")
            return {request for request in servers.requests if request[1] not in listing}

        processes.start("adk-longrun", "worker", "upgraded", **servers.settings).shows("is ready")
        for tool in ("ask_open", "run_open"):
            await reaches(ids[tool], "done")
        names = {"ask_locked": "locked colleague", "run_locked": "locked tools"}
        hashed = {tool: (await waits_for_reassign(ids[tool]))["function"] for tool in names}
        without_headers = {("a2a-open", "GetTask", None), ("mcp-open", "tasks/get", None)}
        assert about_tasks() == without_headers

        for tool, name in names.items():
            assert await Jobs().reassign(hashed[tool], name) == 1
            await reaches(ids[tool], "done")
        sessions = await converse(processes, **servers.settings)
        assert about_tasks() - without_headers == {
            ("a2a-locked", "GetTask", "Bearer tok-4f9a77c1e0"),
            ("mcp-locked", "tasks/get", "Bearer tok-4f9a77c1e0"),
        }

    assert times_delivered(sessions) == dict.fromkeys(ids.values(), 1)
    assert {job["name"]: job["result"] for job in await Jobs().list()} == {
        "ask_open": "Result of a2a-open.",
        "ask_locked": "Result of a2a-locked.",
        "run_open": "Result of mcp-open.",
        "run_locked": "Result of mcp-locked.",
    }
