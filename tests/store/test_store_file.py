"""The SQLite store's files: who may read them, and paths and text that cannot be used."""

import os
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from support.faults import install
from support.jobs import ended
from support.talk import Talk, agent_with, responses

from adk_longrun import Jobs, StoreError, _engine, configure, long_running
from adk_longrun._cli import main
from adk_longrun.testing import MockGemini, call


@long_running
def echo(text: str) -> str:
    return text


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes(store):
    found = store.parent.glob(f"{store.name}*")
    return {each.name.removeprefix(store.name): stat.S_IMODE(each.stat().st_mode) for each in found}


async def test_a_new_store_is_private_to_its_owner(job_store, open_umask):
    await ended(echo, text="a")
    assert modes(job_store) == {"": 0o600, "-wal": 0o600, "-shm": 0o600, "-locks": 0o700}


async def test_a_store_that_its_owner_shares_with_a_group_stays_shared(job_store, open_umask):
    job_store.touch(0o660)
    await ended(echo, text="a")
    assert modes(job_store) == {"": 0o660, "-wal": 0o660, "-shm": 0o660, "-locks": 0o770}


async def test_a_locks_folder_that_cannot_be_made_is_a_store_error(job_store):
    await Jobs().list()
    shutil.rmtree(locks := Path(f"{job_store}-locks"))
    locks.touch()
    with pytest.raises(StoreError, match=f"File exists: '{locks}'"):
        await _engine.current().serve()


UNUSABLE = {
    "5,000 characters": "x" * 5000,
    "5,000 characters in a URL": "sqlite:///" + "x/" * 2500,
    "too long for SQLite": "folder/" * 80 + "jobs.db",
    "no room for a suffix": "x" * 250,
    "a folder's name too long": "x" * 300 + "/jobs.db",
    "a NUL": "a\0b.db",
    "a NUL in a URL": "sqlite:///a%00b.db",
    "a lone surrogate": "a\ud800.db",
    "not UTF-8": "a\udcff.db",
    "nobody's home": "~nobody-of-this-name/jobs.db",
    "under a file": "file/jobs.db",
    "a loop of links": "loop",
    "a pipe": "pipe",
    "a folder": "fleet",
}


@pytest.fixture
def obstacles():
    Path("file").touch()
    Path("loop").symlink_to("loop")
    os.mkfifo("pipe")
    install()
    before = set(Path().iterdir())
    yield
    assert set(Path().iterdir()) == before


@pytest.fixture
def unusable(request, obstacles):
    configure(database_url=UNUSABLE[request.param])


@pytest.mark.parametrize("unusable", UNUSABLE, indirect=True)
async def test_an_unusable_path_is_a_short_error_that_names_the_setting(unusable):
    with pytest.raises(StoreError, match="LONGRUN_DATABASE_URL") as error:
        await Jobs().list()
    assert len(str(error.value)) < 500


@pytest.mark.parametrize("unusable", ["5,000 characters", "a NUL"], indirect=True)
@pytest.mark.parametrize(
    "command",
    [
        "jobs",
        "show job-1",
        "workers",
        "cancel job-1",
        "resolve job-1 yes",
        "retry job-1",
        "prune",
        "erase --app a --user u",
    ],
)
def test_a_command_refuses_an_unusable_path_in_one_line(unusable, command):
    result = CliRunner().invoke(main, command)
    [line] = result.output.splitlines()
    assert (result.exit_code, line[:6], "LONGRUN_DATABASE_URL" in line) == (1, "Error:", True)


@pytest.mark.parametrize("command", ["worker fleet", "serve fleet", "chat fleet/faulty"])
def test_a_command_that_runs_agents_refuses_an_unusable_path(processes, command):
    install()
    output = processes.run("adk-longrun", *command.split(), code=1, LONGRUN_DATABASE_URL="x" * 5000)
    assert "cannot be used: its path is too long" in output.splitlines()[-1]
    assert "Traceback" not in output


async def test_the_longest_path_that_is_accepted_works():
    folder = Path().resolve()
    configure(database_url=folder / ("y" * (255 - len(bytes(folder)))) / ("z" * 247))
    assert (await ended(echo, text="a"))["result"] == "a"


async def test_a_text_that_is_not_utf_8_does_not_fail_a_listing(job_store):
    for text in ("damaged", "whole"):
        await ended(echo, text=text)
    with closing(sqlite3.connect(job_store, timeout=30)) as store, store:
        store.execute("UPDATE longrun_jobs SET data = replace(data, 'damaged', X'64ff')")
    assert [job["result"] for job in await Jobs().list()] == ["d\ufffd", "whole"]


@pytest.fixture
def unwritable_folder(monkeypatch):
    monkeypatch.delenv("LONGRUN_DATABASE_URL")
    monkeypatch.setattr("tempfile.tempdir", os.fspath(Path.cwd()))
    Path(".adk").write_text("Root can write to any folder, but not into a file.")


async def test_an_unwritable_folder_gets_a_temporary_store_if_sessions_are_in_memory(
    unwritable_folder, caplog
):
    assert (await ended(echo, text="a"))["result"] == "a"
    assert "will not outlive this process" in caplog.text


async def test_an_unwritable_folder_starts_no_job_if_sessions_are_in_a_database(unwritable_folder):
    model = MockGemini(call("echo", text="a"), then="Sorry.")
    talk = Talk(agent_with(model, echo), SqliteSessionService("sessions.db"))
    [response] = responses(await talk.say("go"), "echo")
    assert "must set LONGRUN_DATABASE_URL" in response.get("error", "")
    assert await Jobs().list() == []
