"""Runs the real commands."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from .fork_server import fork_server

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def need(program, path=None):
    found = shutil.which(program, path=path)
    if not found:
        (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(f"needs {program}")
    return found


def until(condition, seconds=90):
    """For what another process does, which no event of ours announces."""
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "gave up waiting"
        time.sleep(0.02)
    return result


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


class Process:
    """As `subprocess.Popen`, for a child of the fork server."""

    def __init__(self, command, log, env, cold):
        self.log = log
        self.returncode = None
        self._polling = threading.Lock()
        log.write_bytes(b"")
        theirs, ours = os.pipe()
        self.stdin = os.fdopen(ours, "wb")
        self.pid = fork_server().start(command, env, theirs, log, cold)
        os.close(theirs)

    def poll(self):
        with self._polling:
            if self.returncode is None:
                self.returncode = fork_server().poll(self.pid)
            return self.returncode

    def wait(self, seconds=150):
        until(lambda: self.poll() is not None, seconds)
        return self.returncode

    def send_signal(self, number):
        with self._polling:
            if self.returncode is None:  # Until it has been polled, its id is nobody else's.
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    @property
    def output(self):
        return self.log.read_text()

    def shows(self, text, times=1):
        until(lambda: self.output.count(text) >= times or self.poll() is not None)
        assert self.output.count(text) >= times, self.output
        return self

    def type(self, line):
        self.stdin.write(f"{line}\n".encode())
        self.stdin.flush()

    def finish(self, code=0):
        self.stdin.close()
        assert self.wait() == code, self.output
        return self.output


class Processes:
    def __init__(self, folder):
        self.folder, self.started = folder, []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.started:
            process.kill()
            process.wait()
            process.stdin.close()

    def start(self, program, *args, cold=False, **settings):
        """`cold` is for a test of what is imported, or from where: it gets a new interpreter."""
        log = self.folder / f"process-{len(self.started)}.log"
        # ADK keeps its logs in the temporary folder, and asks about telemetry under the home one.
        places = {"TMPDIR": str(self.folder), "HOME": str(self.folder)}
        env = {**os.environ, "PYTHONUNBUFFERED": "1", **places, **settings}
        if "PYTHONPATH" in settings and "PYTHONPATH" in os.environ:  # It may lead to the library.
            env["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
        command = [str(each) for each in (BIN / program, *args)]
        self.started.append(Process(command, log, env, cold))
        return self.started[-1]

    def run(self, program, *args, code=0, **settings):
        return self.start(program, *args, **settings).finish(code)

    def jobs(self):
        return json.loads(self.run("adk-longrun", "jobs", "--json", "--all").splitlines()[-1])

    def agents(self):
        """A copy of the sample agents, so that their sessions are this test's own."""
        if not (copy := self.folder / "agents").exists():
            shutil.copytree(ROOT / "agents", copy, ignore=shutil.ignore_patterns(".adk"))
        return copy
