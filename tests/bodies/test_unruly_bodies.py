"""Users' code cannot stall the engine, and the engine fails plainly."""

import asyncio
import functools
import logging
import os
import sqlite3
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
from support.faults import ask, install, runs, worker
from support.jobs import ended, reached, reaches, start, watch
from support.processes import is_running, until
from support.serving import eventually
from support.talk import Talk, agent_with, finals

from adk_longrun import Job, Jobs, StoreError, _engine, configure, long_running
from adk_longrun._core import transitions
from adk_longrun._execution import threads
from adk_longrun._store import database
from adk_longrun.testing import MockGemini, call, virtual_time


async def test_a_blocking_async_body_harms_no_sync_job_and_is_named(caplog):
    began, release = threading.Event(), threading.Event()

    @long_running(deadline_seconds=3)
    async def blocker():
        began.set()
        release.wait(60)

    @long_running
    def sync():
        return "unharmed"

    try:
        blocked = await start(blocker)
        await reached(began)
        assert (await ended(sync))["result"] == "unharmed"
        await watch(
            blocked, lambda job: job["state"] == "failed" and "blocker blocks" in caplog.text
        )
    finally:
        release.set()


async def test_async_bodies_share_one_loop_that_outlives_a_task_that_exits():
    loops, tasks = [], []

    async def leave():
        sys.exit(1)

    @long_running
    async def work():
        loops.append(asyncio.get_running_loop())
        tasks.append(asyncio.create_task(leave()))
        await asyncio.wait(tasks)
        return repr(tasks.pop().exception())

    assert [(await ended(work))["result"] for _ in range(2)] == ["SystemExit(1)"] * 2
    assert loops[0] is loops[1] is not asyncio.get_running_loop()


def test_an_async_body_behind_a_sync_decorator_is_stopped_at_its_deadline(on_each_engine):
    stopped = threading.Event()

    async def hang():
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    async def test():
        tool = long_running(deadline_seconds=2)(functools.wraps(hang)(lambda: hang()))
        assert (await ended(tool))["state"] == "failed"
        await reached(stopped)

    on_each_engine(test)


@pytest.mark.parametrize("is_stuck", [False, True])
async def test_an_attached_file_arrives_after_the_deadline_as_it_was_last_attached(is_stuck):
    release = threading.Event()

    @long_running(deadline_seconds=2)
    def build(job: Job):
        with Path("build.log").open("w", buffering=1) as log:
            try:
                log.write("begun\n")
                job.attach(log.name)
                while not release.wait(60 if is_stuck else 0.01):
                    job.report(1)
            finally:
                log.write("stopped\n")
                job.attach(log.name)

    talk = Talk(agent_with(MockGemini(call("build"), then="ok"), build))
    [final] = finals(await talk.say("go"), "build")
    release.set()
    file = await talk.runner.artifact_service.load_artifact(
        app_name="app", **talk.ids, filename=final["files"][0]["artifact"]
    )
    assert file.inline_data.data == (b"begun\n" if is_stuck else b"begun\nstopped\n")


FORKING = """
import asyncio, json, os, sys
from google.adk.runners import InMemoryRunner
from adk_longrun import Jobs
from faulty.agent import root_agent

def serve(label):
    plan = json.dumps([["once", label, 0]])
    asyncio.run(InMemoryRunner(root_agent).run_debug(plan, session_id=label, quiet=True))

asyncio.run(Jobs().list())
for label in ("opened", "launched"):
    if not os.fork():
        serve(f"child-of-{label}")
        sys.exit()
    assert os.wait()[1] == 0
    serve(f"parent-{label}")
print([job["state"] for job in asyncio.run(Jobs().list())])
"""


def test_a_forked_child_and_its_parent_both_work(processes, each_database):
    output = processes.run(sys.executable, "-c", FORKING, PYTHONPATH=os.fspath(install().parent))
    assert output.splitlines()[-1] == str(["done"] * 4)
    assert "Traceback" not in output


def test_a_child_that_a_body_has_left_behind_does_not_keep_its_dead_worker_alive(
    processes, each_database
):
    doomed = worker(processes).shows("is ready")
    agent = ask(processes, ["forking", "a", -1], LONGRUN_ENQUEUE_ONLY="true")
    [(_, child, _)] = until(runs)
    doomed.kill()
    worker(processes)
    until(lambda: len(runs()) == 2)
    assert is_running(child)
    Path("release").touch()
    assert '"result": "a"' in agent.finish()


async def test_a_result_that_the_disk_has_no_room_for_is_logged_and_fails(monkeypatch, caplog):
    full = (*database._SQLITE_SETTINGS, "PRAGMA max_page_count = 500")
    monkeypatch.setattr(database, "_SQLITE_SETTINGS", full)

    @long_running
    def work():
        return "x" * 8_000_000

    assert "has no room" in (await ended(work))["error"]
    assert "disk is full" in caplog.text


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_job_that_can_get_no_thread_fails_and_the_next_one_runs(monkeypatch, is_async):
    start_thread = threading.Thread.start

    def refuse(thread):
        if thread.name in ("longrun-job", "longrun-bodies"):
            raise RuntimeError("can't start new thread")
        start_thread(thread)

    def on_thread():
        pass

    async def on_loop():
        pass

    work = long_running(on_loop if is_async else on_thread)
    monkeypatch.setattr(threads, "_shared", threads._SharedLoop())
    with monkeypatch.context() as exhausted:
        exhausted.setattr(threading.Thread, "start", refuse)
        job = await reaches(await start(work), "failed")
    assert "can't start new thread" in job["error"]
    await reaches(await start(work), "done")


@virtual_time
async def test_each_transition_is_logged_with_its_facts_and_a_failure_with_its_traceback(caplog):
    caplog.set_level(logging.INFO, "adk_longrun")

    @long_running(name="tenant a")
    async def work():
        raise OSError("Authorization: Bearer abcdefgh12345")

    job = await ended(work, user="alice")
    records = [each for each in caplog.records if hasattr(each, "job_id")]
    assert [(each.job_event, each.levelname) for each in records] == [
        ("queued", "INFO"),
        ("running", "INFO"),
        ("failed", "ERROR"),
    ]
    last = records[-1]
    assert (last.job_id, last.job_function, last.job_user) == (job["job_id"], "tenant a", "alice")
    assert ("Traceback" in last.message, "abcdefgh12345" in caplog.text) == (True, False)


async def test_configure_wins_over_the_environment_until_the_store_is_open(job_store):
    configure(database_url=Path("mine.db"))
    with pytest.raises(ValueError, match=r"LONGRUN_PUBLIC_URL \(public_url\) must be an http"):
        configure(public_url="app.example")
    assert await Jobs().list() == []
    assert (Path("mine.db").exists(), job_store.exists()) == (True, False)
    configure(database_url="mine.db", public_url="https://app.example")
    with pytest.raises(StoreError, match="open already"):
        configure(database_url="other.db")


async def test_an_attempt_that_has_lost_its_ticket_can_write_nothing(job_store):
    """The ticket is taken behind the engine's back, so no notice stops the body first."""
    began, release, over = threading.Event(), threading.Event(), threading.Event()

    @long_running(restartable=True, name="work")
    async def work(how: str, job: Job):
        began.set()
        try:
            await reached(release)
            job.report(9, 10)
            await (job.step("late", str) if how == "step" else asyncio.sleep(0.3))
        finally:
            over.set()

    for how in ("step", "result"):
        for event in (began, release, over):
            event.clear()
        job_id = await start(work, how=how)
        await reached(began)
        with closing(sqlite3.connect(job_store)) as store, store:
            store.execute(
                "UPDATE longrun_jobs SET ticket = 'theirs', "
                "data = json_set(data, '$.run.ticket', 'theirs')"
            )
        release.set()
        await reached(over)
        await asyncio.sleep(0.3)  # Nothing announces a write that is refused.
        job = await reaches(job_id, "running")
        assert (job["progress"], job.get("steps")) == ("0%", None)


async def test_a_result_does_not_overwrite_a_cancel_that_its_process_has_not_heard_of():
    began, release = threading.Event(), threading.Event()

    @long_running
    def work() -> bool:
        began.set()
        return release.wait(30)

    job_id = await start(work)
    await reached(began)
    engine = await _engine.get()
    with engine.store.write() as transaction:  # The engine ignores its own store's notices.
        transaction.save(transitions.cancel(transaction.lock(job_id), "operator", time.time()))
    release.set()
    await eventually(lambda: not engine.dispatcher.attempts)
    assert (await Jobs().get(job_id))["state"] == "cancelled"
