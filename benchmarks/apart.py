"""Runs a measurement in a fresh process and folder, on a store of its own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.postgres import Postgres

ROOT = Path(__file__).parents[1]

_SCRIPT = """
import asyncio, inspect, json, sys, benchmarks.{module}
result = benchmarks.{name}(*json.loads(sys.argv[1]))
print(json.dumps(asyncio.run(result) if inspect.iscoroutine(result) else result))
"""


def command(name, *args):
    """`name` is "module.function". The process prints what the function returns, as JSON."""
    script = _SCRIPT.format(module=name.partition(".")[0], name=name)
    return [sys.executable, "-c", script, json.dumps(args)]


def apart(name, *args, url=None):
    env = {"PYTHONPATH": str(ROOT), "PYTHON_DOTENV_DISABLED": "1", "PYTHONWARNINGS": "ignore"}
    env |= {"LONGRUN_DATABASE_URL": url} if url else {}
    with tempfile.TemporaryDirectory() as folder:
        output = subprocess.check_output(command(name, *args), cwd=folder, env=os.environ | env)
    return json.loads(output)


@contextmanager
def postgres():
    if not (initdb := shutil.which("initdb", path=Postgres.search_path())):
        sys.exit("This benchmark needs PostgreSQL's server programs, and initdb was not found.")
    with Postgres(initdb) as server:
        yield server


def on_each_store(name, *args):
    yield "SQLite", apart(name, *args, url="jobs.db")
    with postgres() as server:
        yield "PostgreSQL", apart(name, *args, url=server.url)
