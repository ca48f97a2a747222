"""Stores of each format, from dumps that a killed process left. They must never be edited."""

import asyncio
import json
import shutil
import sqlite3
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from filelock import FileLock
from support.dumps import FIXTURES, dump, restore
from support.faults import ask, install, runs

from adk_longrun import Jobs, StoreError


@pytest.fixture
def old_store(each_database, job_store, request):
    """A connection to a store with a job in each state."""
    name = f"every-state-v1-{each_database}"
    restore(f"{name}-sessions.sql", Path("upgraded/.adk/session.db"))
    shutil.copy(FIXTURES.parent / "support/upgrade_agent.py", "upgraded/agent.py")
    url = f"sqlite:///{job_store}"
    if each_database == "sqlite":
        restore(f"{name}.sql", job_store)
    else:
        server = request.getfixturevalue("postgres")
        server.execute(dump(f"{name}.sql").replace("%", "%%"))
        url = server.url.replace("://", "+psycopg://")
    engine = sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        yield connection


CARRY_ON = """
import asyncio, collections, json
from google.adk.runners import Runner
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from upgraded.agent import root_agent

async def main():
    sessions = SqliteSessionService("upgraded/.adk/session.db")
    runner, finals = Runner(app_name="upgraded", agent=root_agent, session_service=sessions), []
    for session_id in "sqrw":
        ids = {"user_id": "test_user", "session_id": session_id}
        await runner.run_debug("What happened?", quiet=True, **ids)
        for event in (await sessions.get_session(app_name="upgraded", **ids)).events:
            finals += [each.response for each in event.get_function_responses()]
    print(json.dumps([each["job_id"] for each in finals if each["status"] in FINAL]))

FINAL = ("done", "failed", "cancelled")
asyncio.run(main())
"""

KILLED_HALFWAY = """
import asyncio, os
from adk_longrun import Jobs
from adk_longrun._store.transaction import Transaction

Transaction.put_blob = lambda *_: os._exit(9)
asyncio.run(Jobs().list())
"""


async def test_every_job_carries_on_after_a_migration_that_was_killed_and_then_raced(
    old_store, processes
):
    rows = old_store.exec_driver_sql("SELECT record FROM longrun_jobs").scalars().all()
    old = {record["id"]: record for record in map(json.loads, rows)}
    processes.run(sys.executable, "-c", KILLED_HALFWAY, code=9)
    assert old_store.exec_driver_sql("SELECT record FROM longrun_jobs").scalars().all() == rows
    for racer in [processes.start("adk-longrun", "jobs") for _ in range(2)]:
        racer.finish()

    for job in await Jobs().list(None):
        was = old[job["job_id"]]
        kept = ("args", "created_at", "delivered", "traceback", "result")
        assert [job.get(key) for key in kept] == [was[key] for key in kept]
        assert [list(each.values()) for each in job["history"]][: len(was["history"])] == was[
            "history"
        ]
    [pending] = await Jobs().list(state="pending")
    assert (pending["message"], pending["choices"]) == ("Approve pending?", ["yes", "no"])
    await Jobs().resolve(pending["job_id"], "yes")
    [hashed] = {job["function"] for job in await Jobs().list(function="closure")}
    assert await Jobs().reassign(hashed, "closure mine")
    Path("release").touch()
    processes.start("adk-longrun", "worker", "upgraded")
    delivered = json.loads(processes.run(sys.executable, "-c", CARRY_ON).splitlines()[-1])
    assert Counter(delivered) == dict.fromkeys(old, 1)
    jobs = {job["args"]["label"]: job for job in await Jobs().list(None)}
    assert {label: job["state"] for label, job in jobs.items() if job["state"] != "done"} == {
        "failed": "failed",
        "cancelled": "cancelled",
        "slow-interrupted": "failed",
    }
    began = sorted(label for label, *_ in runs())
    assert began == ["slow-orphaned", "slow-reruns", "waiting", "waiting-closure"]


async def test_it_is_refused_while_the_old_release_runs_jobs_which_cannot_write_afterwards(
    old_store, each_database, job_store
):
    old_process = old_store.exec_driver_sql("SELECT id FROM longrun_processes").scalar()
    lock, key = FileLock(f"{job_store}-locks/{old_process}.lock"), int(old_process, 16)
    if each_database == "sqlite":
        lock.acquire()
    else:
        old_store.exec_driver_sql(f"SELECT pg_advisory_lock({key})")
    with pytest.raises(StoreError, match="while the old release runs jobs"):
        await Jobs().list()
    lock.release()
    if each_database == "postgresql":
        old_store.exec_driver_sql("SELECT pg_advisory_unlock_all()")
    assert len(await Jobs().list(None)) == 11
    with pytest.raises(sa.exc.DBAPIError):  # Each of its writes begins so.
        old_store.exec_driver_sql("UPDATE longrun_meta SET version = version + 1")


async def test_keys_that_a_later_release_adds_are_kept(job_store):
    restore("every-state-v1-sqlite.sql", job_store)
    [job] = await Jobs().list(state="pending")
    with closing(sqlite3.connect(job_store)) as store:
        with store:
            store.execute("UPDATE longrun_jobs SET data = json_set(data, '$.priority', 7)")
        await Jobs().resolve(job["job_id"], "no")
        found = store.execute("SELECT DISTINCT json_extract(data, '$.priority') FROM longrun_jobs")
        assert found.fetchall() == [(7,)]


def test_a_store_and_a_session_of_format_2_carry_on(processes, job_store):
    """A process was killed while one job asked, after its first step, and another ran."""
    restore("store-v2.sql", job_store)
    restore("sessions-v2.sql", install() / ".adk/session.db")
    Path("release").touch()
    [asking] = asyncio.run(Jobs().list(state="pending"))
    asyncio.run(Jobs().resolve(asking["job_id"], "yes"))
    assert ask(processes).finish().count(": done") == 2
    assert [label for label, *_ in runs("step") + runs()] == ["asks.second", "reruns"]
    assert [job["delivered"] for job in asyncio.run(Jobs().list())] == [True] * 3
