"""What must work on Windows. Elsewhere, the commands run with the POSIX-only parts taken away."""

import asyncio
import json
import os
import re
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from support.isolated import crash
from support.processes import ROOT, until
from support.talk import Talk, agent_with

from adk_longrun import Jobs
from adk_longrun._cli import main
from adk_longrun._core.files import safe_name
from adk_longrun.testing import MockGemini, call, virtual_time

COMMAND = (sys.executable, "-P", ROOT / "tests/support/like_windows.py")


@pytest.fixture(autouse=True)
def small_source(monkeypatch):
    """The table's name is not in the code page, and the file's name is not safe in a URL."""
    with closing(sqlite3.connect("my #1 100%.db")) as database:
        database.executescript("CREATE TABLE 東京 (name); INSERT INTO 東京 VALUES ('Ōta')")
    monkeypatch.setenv("EXPORT_SOURCE", "my #1 100%.db")


def start(processes, *args, **settings):
    """It starts cold, since what the imports need is part of the test."""
    return processes.start(*COMMAND, *args, cold=True, **settings)


def chat(processes, agent, message, **settings):
    process = start(processes, "chat", processes.agents() / agent, **settings)
    process.type(f"{message}\r")
    return process


def test_a_worker_runs_a_chats_export_and_the_commands_show_and_prune_it(processes):
    worker = start(processes, "worker", processes.agents())
    talk = chat(processes, "export_agent", "Export my data to CSV", LONGRUN_ENQUEUE_ONLY="true")
    assert "export is done" in talk.finish()
    [export] = Path("exports").iterdir()
    assert export.read_bytes() == "name\r\nŌta\r\n".encode()
    [saved] = processes.agents().glob(f"export_agent/.adk/artifacts/**/0/{export.name}")
    assert saved.read_bytes() == export.read_bytes()
    [job] = json.loads(start(processes, "jobs", "--json").finish())
    assert r"\u6771\u4eac" in start(processes, "show", job["job_id"]).finish()
    assert f":{worker.pid}" in start(processes, "workers").finish()
    assert "Deleted 1 job." in start(processes, "prune", "--older-than", "0").finish()
    assert "Traceback" not in worker.output + talk.output


def test_the_page_serves_every_sample_and_finishes_the_export_of_a_killed_chat(processes):
    slow = {"EXPORT_ROWS_PER_SECOND": "0.001"}
    talk = chat(processes, "export_agent", "Export my data to CSV", **slow).shows("has started")
    until(lambda: list(Path("exports").glob(".*.partial")))
    talk.kill()
    server = start(processes, "serve", processes.agents(), "--port", 0).shows("Serving")
    assert "build_agent" in server.output
    url = re.search(r"http://[\d.:]+", server.output)[0]
    script = httpx.get(f"{url}/longrun/static/app.js", timeout=60, trust_env=False)
    assert script.headers["content-type"].startswith("text/javascript")
    until(lambda: asyncio.run(Jobs().list(state="done")))
    assert [each.suffix for each in Path("exports").iterdir()] == [".csv"]


def test_a_build_says_that_it_needs_posix(processes):
    assert "need Linux or macOS" in chat(processes, "build_agent", "Build the app").finish()


async def test_an_isolated_job_says_that_it_needs_posix(monkeypatch):
    monkeypatch.delattr(os, "killpg", raising=False)
    model = MockGemini(call("crash"), then="Noted.")
    await Talk(agent_with(model, crash)).say("go")
    [job] = await Jobs().list()
    assert job["error"].startswith('isolation="process" needs Linux or macOS')


def test_arguments_are_not_expanded_as_file_names(monkeypatch, capsys):
    monkeypatch.setattr("click.core.os", SimpleNamespace(**{**vars(os), "name": "nt"}))
    monkeypatch.setattr(sys, "argv", ["adk-longrun", "*.db"])
    with pytest.raises(SystemExit):
        main()
    assert "No such command '*.db'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ('why? <a|b> "c*".txt', "why_ _a_b_ _c__.txt"),
        ("notes. .", "notes"),
        ("..", "file"),
        ("nul", "_nul"),
        ("COM1.tar.gz", "_COM1.tar.gz"),
        ("console.log", "console.log"),
    ],
)
def test_an_artifact_gets_a_name_that_windows_accepts(given, name):
    assert safe_name(given) == name


def test_virtual_time_is_exact_where_the_system_clock_is_coarse(monkeypatch):
    monkeypatch.setattr(time, "get_clock_info", lambda _: SimpleNamespace(resolution=1 / 64))

    async def wakes_at(seconds):
        await asyncio.sleep(seconds)
        return asyncio.get_running_loop().time()

    @virtual_time
    async def both():
        return await asyncio.gather(wakes_at(0.001), wakes_at(0.01))

    assert both() == pytest.approx([0.001, 0.01])
