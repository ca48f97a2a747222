"""Starts the tests' processes by forking one that has imported ADK, which saves seconds on each.

A forked process runs its script as `__main__`, with its own arguments, environment and folder, and
exits as any Python does. It has its test's `timing`. A cold one is a new interpreter.
"""

import asyncio
import atexit
import gc
import importlib
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import types
import warnings
from dataclasses import asdict
from functools import cache
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

from adk_longrun._core.clock import timing

PRELOADED = [
    "adk_longrun._cli",
    "adk_longrun._engine.durable",
    "adk_longrun.http",
    "adk_longrun.offline",
    "adk_longrun.testing",
    "aiosqlite",
    "google.adk.cli.cli",
    "google.adk.cli.cli_tools_click",
    "google.adk.cli.fast_api",
    "google.adk.sessions.database_session_service",
    "google.adk.sessions.sqlite_session_service",
    "psycopg",
    "sqlalchemy.dialects.postgresql",
    "sqlalchemy.dialects.sqlite",
    "uvicorn",
]
# Read on import, so that no test's settings reach the server.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}


class ForkServer:
    """The tests' end of the connection. Only the server, as their parent, can wait for them."""

    def __init__(self):
        self._lock = threading.Lock()
        self._connection, theirs = Pipe()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-u", __file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=ENVIRONMENT,
                cwd="/",
            )
        atexit.register(self._close)

    def start(self, command, env, stdin, log, cold):
        """Gives the process id. `stdin` is a file descriptor."""
        request = {"command": command, "env": env, "cwd": Path.cwd(), "log": log, "cold": cold}
        request["times"] = asdict(timing)
        with self._lock:
            self._connection.send(("start", request))
            send_handle(self._connection, stdin, self._server.pid)
            return self._connection.recv()

    def poll(self, pid):
        """Gives the exit code, only once, or None while the process runs."""
        with self._lock:
            self._connection.send(("poll", pid))
            return self._connection.recv()

    def _close(self):
        self._connection.close()
        self._server.kill()
        self._server.wait()


@cache
def fork_server():
    return ForkServer()


def preload():
    for name in PRELOADED:
        importlib.import_module(name)
    library = sys.modules["adk_longrun"]
    for name in library.__all__:
        getattr(library, name)
    run_an_agent()
    gc.freeze()  # Or each child would copy all of that memory, only to look for garbage in it.


def run_an_agent():
    """ADK imports and builds much of itself only in its first run."""
    from google.adk.agents import Agent
    from google.adk.runners import InMemoryRunner

    from adk_longrun.testing import MockGemini, call

    def tool(text: str) -> str:
        return text

    agent = Agent(name="first", model=MockGemini(call("tool", text="a"), "ok"), tools=[tool])
    with warnings.catch_warnings(action="ignore"):
        asyncio.run(InMemoryRunner(agent).run_debug("go", quiet=True))


def serve(connection):
    """Returns only in a child, with the request that it was forked for."""
    while True:
        try:
            kind, request = connection.recv()
        except EOFError:
            sys.exit()
        if kind == "poll":
            ended, status = os.waitpid(request, os.WNOHANG)
            connection.send(os.waitstatus_to_exitcode(status) if ended else None)
            continue
        stdin = recv_handle(connection)
        pid = os.fork()
        if pid == 0:
            connection.close()
            return request | {"stdin": stdin}
        os.close(stdin)
        connection.send(pid)


def become(command, env, cwd, stdin, log, cold, times):
    os.dup2(stdin, 0)
    os.close(stdin)
    with log.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.chdir(cwd)
    # A shell starts its background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if cold:
        os.execve(command[0], command, env)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    for name, seconds in times.items():
        setattr(timing, name, seconds)
    folders = env.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = [str(Path(folder).absolute()) for folder in folders if folder]
    run_as_python_does(command[1:] if command[0] == sys.executable else command)


def run_as_python_does(arguments):
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    match arguments:
        case ["-c", source, *rest]:
            sys.argv = ["-c", *rest]
            sys.path.insert(0, "")
            exec(compile(source, "<string>", "exec"), vars(main))
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            path = Path(script).absolute()
            sys.argv = arguments
            sys.path.insert(0, str(path.resolve().parent))
            main.__file__ = str(path)
            exec(compile(path.read_bytes(), path, "exec"), vars(main))


if __name__ == "__main__":
    preload()
    become(**serve(Connection(int(sys.argv[1]))))
