"""`isolation="process"`, with real children."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import isolated
from support.jobs import ended, reaches, settled, start, watch
from support.processes import is_running, until

from adk_longrun import Jobs, long_running
from adk_longrun._engine.isolation.parent import ProcessExecutor


async def test_reports_logs_files_steps_and_questions_work_in_a_child():
    job = await reaches(job_id := await start(isolated.staged, user="alice"), "pending")
    assert (job["progress"], job["log"]) == ("50%", "alice b'\\xff'")
    assert job["files"] == [str(Path("stage.txt").absolute())]
    await Jobs().resolve(job_id, "yes")
    first, second, answer = (await reaches(job_id, "done"))["result"]
    assert (len({first, second, os.getpid()}), answer) == (3, "yes")


async def test_a_crash_fails_that_job_alone_and_a_cancel_kills_a_stuck_body_with_its_descendants():
    stuck = await start(isolated.stuck)
    assert "was killed by SIGSEGV" in (await ended(isolated.crash))["error"]
    await watch(stuck, lambda job: job["state"] == "running" and Path("pids").exists())
    pids = isolated.pids()
    assert all(map(is_running, pids))
    await Jobs().cancel(stuck)
    until(lambda: not any(map(is_running, pids)), 10)


async def test_a_child_is_not_killed_while_its_clean_up_step_runs():
    job_id = await start(isolated.renting)
    await watch(job_id, lambda job: job["progress"] == "50%")
    await Jobs().cancel(job_id)
    await settled(job_id, seconds=60)
    assert Path("released").exists()


async def test_a_result_is_kept_when_the_parent_writes_to_its_child_before_reading_it(monkeypatch):
    relay = ProcessExecutor._relay

    async def write_and_relay(self, link):
        until(Path("returned").exists)
        with suppress(subprocess.TimeoutExpired):
            self._warden.wait(0.5)  # A child that did not wait for us would be gone by then.
        self._send_control()
        return await relay(self, link)

    monkeypatch.setattr(ProcessExecutor, "_relay", write_and_relay)
    assert (await ended(isolated.brief)).get("result") == "whole"


SCRIPT = """
import asyncio
import multiprocessing  # It must not hide the script from the child.
from support import isolated
from support.jobs import start
from adk_longrun import long_running

@long_running(isolation="process")
def in_a_script():
    isolated.stuck.__wrapped__()

async def main():
    await start(in_a_script)
    await asyncio.Future()

if __name__ == "__main__":
    asyncio.run(main())
"""


@pytest.mark.parametrize("command", ["app/main.py", "-m app.main"])
def test_a_stuck_child_dies_with_its_parent(processes, command):
    Path("app").mkdir()
    Path("app/helper.py").touch()
    Path("app/main.py").write_text(("from . import helper" if "-m" in command else "") + SCRIPT)
    parent = processes.start(
        sys.executable, *command.split(), PYTHONPATH=str(Path(__file__).parents[1])
    )
    until(Path("pids").exists)
    parent.send_signal(signal.SIGKILL)
    until(lambda: not any(map(is_running, isolated.pids())), 10)


def test_a_function_that_a_child_could_not_import_is_refused_at_once():
    def local():
        pass

    for body in (local, lambda: None, Path().resolve):
        with pytest.raises(TypeError, match="top level of a module"):
            long_running(isolation="process")(body)
