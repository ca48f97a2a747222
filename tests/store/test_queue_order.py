"""A limited function's jobs run in one order, whichever process asked for them."""

import asyncio
import shutil
import sys
from pathlib import Path

import pytest
from support import queue_agent
from support.faults import runs
from support.jobs import reaches, start
from support.serving import eventually

from adk_longrun import Jobs, _engine


@pytest.fixture
def other(each_database, processes):
    """Another agent process. It asks for a job for each label that is typed to it."""
    shutil.copy(queue_agent.__file__, "other.py")
    yield processes.start(sys.executable, "other.py")
    _engine.close()  # While its database is still up.


async def ask_in(other, label):
    other.type(label)
    await asyncio.to_thread(other.shows, f"asked for {label}")


async def test_a_process_that_asks_second_runs_second(other):
    print_label = queue_agent.limited()
    await reaches(await start(print_label, label="first"), "running")
    await ask_in(other, "second")
    later = [f"later-{number}" for number in range(10)]
    for label in later:
        await start(print_label, label=label)
    await ask_in(other, "last")
    Path("release").touch()
    await eventually(lambda: len(runs()) == 13)
    assert [label for label, *_ in runs()] == ["first", "second", *later, "last"]


async def test_a_job_is_not_held_up_by_an_older_one_that_is_cancelled_or_whose_process_died(other):
    print_label = queue_agent.limited()
    await reaches(await start(print_label, label="first"), "running")
    for label in ("cancelled", "orphaned"):
        await ask_in(other, label)
    await start(print_label, label="last")
    await Jobs().cancel((await Jobs().list())[1]["job_id"])
    other.kill()
    Path("release").touch()
    await eventually(lambda: len(runs()) == 3)
    assert sorted(label for label, *_ in runs()) == ["first", "last", "orphaned"]
