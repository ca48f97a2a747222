"""A seeded run of many jobs, with agent processes and workers killed, stopped or frozen.

`make faults` runs the long form.
"""

import asyncio
import json
import os
import random
import signal
import sys
import threading
import time
from collections import Counter

import sqlalchemy as sa
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from support.faults import ENQUEUE_ONLY, freeze, install, runs, worker
from support.jobs import history
from support.processes import until
from support.talk import FINAL

from adk_longrun._core.clock import timing

JOBS = int(os.environ.get("FAULT_JOBS", 30))
KILLS = int(os.environ.get("FAULT_KILLS", 3))


def test_no_result_is_lost_or_repeated_and_no_unsafe_body_runs_twice(
    processes, each_database, short_timing
):
    chance = random.Random(6)
    jobs = [
        [
            tool := chance.choice(["again", "once", "limited", "staged"]),
            f"{tool}-{n}",
            chance.uniform(0, 1),
        ]
        for n in range(JOBS)
    ]
    plans = {f"s{n}": jobs[n::6] for n in range(6)}
    agent = install() / "agent.py"

    def host(sessions, **settings):
        plan = json.dumps(dict(sessions))
        return lambda: processes.start(
            sys.executable, agent, plan, PYTHONPATH=str(agent.parents[1]), **settings
        )

    halves = list(plans.items())
    starters = [
        host(halves[:3]),
        host(halves[3:], **ENQUEUE_ONLY),
        *[lambda: worker(processes, "--drain-seconds", "0")] * 2,
    ]
    running = [start() for start in starters]
    frozen_for = timing.frozen_seconds + 5
    for kill in range(KILLS):
        share = (kill + 1) * JOBS * 0.8 / KILLS
        until(lambda share=share: len(runs()) + len(runs("step")) / 2 >= share)
        time.sleep(chance.uniform(0, 0.3))
        victim = chance.choice([n for n, process in enumerate(running) if process.poll() is None])
        if kill % 3 == 0:
            running[victim].kill()
            running[victim].wait()
        elif kill % 3 == 1:  # An orderly stop.
            running[victim].send_signal(signal.SIGINT)
            running[victim].wait()
        else:
            victim = chance.choice([2, 3])
            freeze(running[victim], each_database)
            threading.Timer(frozen_for, running[victim].send_signal, [signal.SIGCONT]).start()
        running[victim] = starters[victim]()
    for process in running[:2]:
        process.finish()

    stored = processes.jobs()
    delivered = asyncio.run(final_responses(plans))
    began = Counter(label for label, *_ in runs())
    print(
        f"\n{each_database}: {KILLS} kills, stops and freezes,",
        dict(Counter(job["state"] for job in stored)),
        end=" ",
    )
    steps = Counter(label for label, *_ in runs("step"))
    print(f"{began.total() - len(began)} reruns, {steps.total() - len(steps)} steps cut off")
    assert sorted(job["args"]["label"] for job in stored) == sorted(label for _, label, _ in jobs)
    assert delivered == {(job["job_id"], job["state"]): 1 for job in stored}
    assert [label for label, count in began.items() if label.startswith("once") and count > 1] == []
    assert all(job["state"] == "done" or "interrupted" in job["error"] for job in stored)
    for job in stored:
        if job["name"] == "staged":  # No step began after the run whose value was stored.
            label, answer, *ended = job["result"]
            stored_at = {f"{label}.first": ended[0], f"{label}.second": ended[1]}
            assert [run for run in runs("step") if run[2] > stored_at.get(run[0], run[2])] == []
            assert (answer, history(job).count("pending")) == ("yes", 1)
    assert most_open([job for job in stored if job["name"] == "staged"]) <= 3
    until(lambda: rows_in_queues() == 0)


def most_open(jobs):
    """How many were at once between their first run and their end."""
    spans = [
        (
            next(each["at"] for each in job["history"] if each["event"] == "running"),
            job["history"][-1]["at"],
        )
        for job in jobs
    ]
    return max(sum(began <= at < ended for began, ended in spans) for at, _ in spans)


def rows_in_queues():
    """Places and slots."""
    url = os.environ["LONGRUN_DATABASE_URL"]
    table = "longrun_dbos.workflow_status" if "://" in url else "workflow_status"
    url = url.replace("://", "+psycopg://") if "://" in url else f"sqlite:///{url}"
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        return connection.scalar(sa.text(f"SELECT count(*) FROM {table}"))


async def final_responses(session_ids):
    service, found = SqliteSessionService("sessions.db"), Counter()
    for session_id in session_ids:
        session = await service.get_session(app_name="app", user_id="u", session_id=session_id)
        answers = [
            each.response for event in session.events for each in event.get_function_responses()
        ]
        found.update(
            (each["job_id"], each["status"]) for each in answers if each.get("status") in FINAL
        )
    return found
