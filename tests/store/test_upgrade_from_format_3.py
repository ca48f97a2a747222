"""Stores of format 3, from dumps that killed processes left. They must never be edited.

`support/upgrade_agent_v3.py` says how they were made. Each job has the session of its label.
"""

import asyncio
import json
import sys
from collections import Counter
from pathlib import Path

import pytest
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from support.dumps import contents, every_state
from support.faults import runs
from support.jobs import reaches, undone, watch
from support.processes import until
from support.talk import FINAL

from adk_longrun import Jobs

LINE = [f"line-{number}" for number in range(1, 7)]
STATES = {
    **dict.fromkeys(("delivered", "undelivered", "unhanded"), "done"),
    "failed": "failed",
    "cancelled": "cancelled",
    **dict.fromkeys((LINE[0], "interrupted", "background", "delegating"), "running"),
    **dict.fromkeys((*LINE[1:], "for-workers"), "queued"),
    **dict.fromkeys(("polling", "receiving", "sleeping", "retrying"), "parked"),
    **dict.fromkeys(("watching", "timer", "inner"), "parked"),
    **dict.fromkeys(("asking", "expiring", "mapped", "person"), "pending"),
}

# It dies with the jobs copied, DBOS's queues emptied, and one job back in them.
KILLED_HALFWAY = """
import asyncio, os
from adk_longrun import Jobs
from adk_longrun._store.dbos_queue import DbosQueue

put = DbosQueue.put
DbosQueue.put = lambda *args: (put(*args), os._exit(9))
asyncio.run(Jobs().list())
"""

# Nobody opens a session. It writes down each turn that it is handed.
SERVER = """
import asyncio
from google.adk.runners import Runner
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from adk_longrun import Harness
from upgraded.agent import note, root_agent

async def on_turn(conversation, turn):
    note("handed", f"{conversation.session_id}/{turn.id}")

async def main():
    sessions = SqliteSessionService("upgraded/.adk/session.db")
    runner = Runner(app_name="upgraded", agent=root_agent, session_service=sessions)
    async with Harness(runner, on_turn=on_turn):
        await asyncio.Future()

asyncio.run(main())
"""


@pytest.fixture
def old_store(each_database, job_store, request):
    """A connection to a store with the jobs of `STATES`."""
    with every_state("v3", each_database, job_store, request) as connection:
        yield connection


def label_of(args):
    return args.get("label") or args["note"]


async def jobs_by_label():
    return {label_of(job["args"]): job for job in await Jobs().list(None)}


def old_jobs(tables):
    blobs = {(row["job_id"], row["name"]): row["data"] for row in tables["longrun_blobs"]}
    return {
        label_of(json.loads(blobs[row["id"], "args"])): {**json.loads(row["record"]), **row}
        for row in tables["longrun_jobs"]
    }


def queue_rows(store):
    schema = "" if store.dialect.name == "sqlite" else "longrun_dbos."
    return sorted(store.exec_driver_sql(f"SELECT workflow_uuid FROM {schema}workflow_status"))


def noted(what):
    return [label for label, *_ in runs(what)]


async def events_of(session_id):
    sessions = SqliteSessionService("upgraded/.adk/session.db")
    session = await sessions.get_session(app_name="upgraded", user_id="u", session_id=session_id)
    return session.events


async def texts_of(session_id):
    events = await events_of(session_id)
    return [part.text for event in events if event.content for part in event.content.parts]


async def test_a_migration_that_was_killed_and_then_raced_keeps_every_job(old_store, processes):
    tables, queued = contents(old_store), queue_rows(old_store)
    old = old_jobs(tables)
    assert {label: was["state"] for label, was in old.items()} == STATES
    assert [old[label]["stage"] for label in LINE[1:]] == ["enqueued"] * 3 + ["held"] * 2
    processes.run(sys.executable, "-c", KILLED_HALFWAY, code=9)
    assert (contents(old_store), queue_rows(old_store)) == (tables, queued)
    for racer in [processes.start("adk-longrun", "jobs") for _ in range(2)]:
        racer.finish()

    jobs = await jobs_by_label()
    assert jobs.keys() == old.keys()
    for label, was in old.items():
        job, history = jobs[label], was["history"]
        kept = ["created_at", "function", "details", "delivered"]
        # The others may have moved on: their waits are over, and their process is dead.
        kept += ["state", "result", "error"] if was["state"] in FINAL else []
        assert {key: job.get(key) for key in kept} == {key: was.get(key) for key in kept}
        assert (job["job_id"], job["tenant"]) == (was["id"], "u")
        assert [[each["at"], each["event"]] for each in job["history"]][: len(history)] == history
    assert jobs["cancelled"]["undo"] == "owed"
    assert jobs["watching"]["emitted"] == ["first", "second"]
    for label, question in (("person", "Approve person?"), ("asking", "Publish?")):
        assert (jobs[label]["message"], jobs[label]["choices"]) == (question, ["yes", "no"])
    assert jobs["mapped"]["message"] in ("Keep cats?", "Keep dogs?")


async def test_everything_goes_on_once_and_in_order(old_store, processes):
    [unhanded] = contents(old_store)["longrun_turns"]
    ids = {label: job["job_id"] for label, job in (await jobs_by_label()).items()}
    Path("release").touch()
    processes.start("adk-longrun", "worker", "upgraded").shows("is ready")
    processes.start(sys.executable, "-c", SERVER, LONGRUN_ENQUEUE_ONLY="true")
    await Jobs().signal(ids["receiving"], "new", topic="paid")
    for label in ("asking", "person"):
        await Jobs().resolve(ids[label], "yes")
    for _ in ("cats", "dogs"):
        asked = await watch(ids["mapped"], lambda job: job["status"] == "pending")
        await Jobs().resolve(ids["mapped"], asked["message"].upper(), asked["question_id"])
    for job_id in ids.values():
        await reaches(job_id)
        await watch(job_id, lambda job: job["delivered"])
    assert (await undone(ids["cancelled"], 60))["undo"] == "done"
    assert (await jobs_by_label()).keys() == STATES.keys()  # The inner agent started no other.

    told, findings = {}, {}
    for label in STATES.keys() - {"inner"}:
        events = await events_of(label)
        said = [each.response for event in events for each in event.get_function_responses()]
        [told[label]] = [each for each in said if each.get("status") in FINAL]
        findings[label] = [found for each in said for found in each.get("emitted", ())]
    assert findings["watching"] == ["first", "second", "third"]
    assert [firing["note"] for firing in findings["timer"]] == ["timer"]
    assert told.pop("timer")["status"] == "done"
    assert told.pop("cancelled")["status"] == "cancelled"
    for label in ("interrupted", "background"):
        assert "interrupted" in told.pop(label)["error"]
    assert told.pop("failed")["details"] == {"code": 2}
    assert {each["status"] for each in told.values()} == {"done"}
    assert {label: each.get("result") for label, each in told.items()} == {
        **{label: label for label in ("delivered", "undelivered", "for-workers")},
        **{label: [f"{label}.first", f"{label}.second"] for label in LINE},
        "unhanded": [1, 2],
        "polling": ["polling.submit", "approved"],
        "receiving": ["read", "new"],
        "sleeping": "unread",
        "retrying": "retrying.call",
        "asking": "yes",
        "expiring": "no",
        "mapped": ["plain", "KEEP CATS?", "KEEP DOGS?", "approved"],
        "watching": None,
        "person": {"answer": "yes", "answered_by": "person"},
        "delegating": "ok",
    }

    assert (noted("turn"), noted("began")) == (LINE, ["for-workers"])
    steps = [f"{label}.{step}" for label in LINE for step in ("first", "second")]
    assert Counter(noted("step")) == Counter([*steps[1:], "retrying.call"])
    assert noted("undo") == ["cancelled.submit"]
    assert queue_rows(old_store) == []

    async with asyncio.timeout(60):
        while "Heard next" not in await texts_of("inbox"):
            await asyncio.sleep(0.1)
    assert await texts_of("inbox") == ["slow", "Heard slow", "next", "Heard next"]
    until(lambda: {each.partition("/")[0] for each in noted("handed")} >= {"unhanded", "timer"})
    handed = [each for each in noted("handed") if each.startswith("unhanded/")]
    assert handed == [f"unhanded/{unhanded['id']}"]
