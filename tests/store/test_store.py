"""The store's format, and what is refused."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.dumps import restore
from support.faults import ask, install, runs, worker
from support.postgres import free_port
from support.processes import until

from adk_longrun import Jobs, StoreError


def test_a_store_and_sessions_of_format_1_open_whole(processes, job_store):
    """The fixtures are dumps left by a killed process. Every release must pass with them as is."""
    restore("store-v1.sql", job_store)
    restore("sessions-v1.sql", install() / ".adk" / "session.db")
    Path("release").touch()
    followed = ask(processes).finish()
    worker(processes)
    assert '"result": "queued"' in ask(processes, session="w").finish()
    assert followed.count("[status]") == 3
    assert {job["args"]["label"]: (job["state"], job["delivered"]) for job in processes.jobs()} == {
        "delivered": ("done", True),
        "reruns": ("done", True),
        "interrupted": ("failed", True),
        "cancelled": ("cancelled", True),
        "queued": ("done", True),
    }
    assert sorted(label for label, *_ in runs()) == ["queued", "reruns"]


def test_the_store_holds_json_and_no_pickle(processes, job_store):
    agent = ask(processes, ["limited", "a", -1])
    until(runs)
    with closing(sqlite3.connect(job_store)) as database:
        formats = database.execute("SELECT serialization FROM workflow_status").fetchall()
        Path("release").touch()
        agent.finish()
        [(record,)] = database.execute("SELECT data FROM longrun_jobs")
    assert (json.loads(record)["outcome"]["result"], formats) == ("a", [("portable_json",)])


def overwrite(path, at, data):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)


@pytest.mark.parametrize(
    ("sql", "damage", "cause"),
    [
        ("UPDATE longrun_meta SET format = 99;", None, "has format 99, which is newer"),
        ("DROP TABLE longrun_meta;", None, "is damaged"),
        ("DROP TABLE longrun_jobs;", None, "is damaged"),
        ("DELETE FROM longrun_meta;", None, "is damaged"),
        ("", lambda path: path.write_text("not a database, but somebody's notes"), "is damaged"),
        ("", lambda path: path.write_bytes(path.read_bytes()[:20_000]), "is damaged"),
        ("", lambda path: overwrite(path, 40_960, b"\xff" * 8192), "is damaged"),
    ],
)
async def test_a_newer_or_damaged_store_is_refused_by_name_and_untouched(
    job_store, sql, damage, cause
):
    restore("store-v1.sql", job_store, sql)
    if damage:
        damage(job_store)
    before = job_store.read_bytes()
    with pytest.raises(StoreError, match=f"{job_store} {cause}"):
        await Jobs().list()
    assert (job_store.read_bytes(), list(Path().iterdir())) == (before, [Path(job_store.name)])


@pytest.mark.parametrize("dump", ["store-v1.sql", "store-v2.sql"])
async def test_a_damaged_record_does_not_stop_the_upgrade_of_the_others(job_store, dump):
    restore(dump, job_store, "UPDATE longrun_jobs SET record = '{' WHERE delivered;")
    with closing(sqlite3.connect(job_store)) as database:
        was_delivered = dict(database.execute("SELECT id, delivered FROM longrun_jobs"))
    jobs = await Jobs().list()
    assert {job["job_id"]: "damaged" in job.get("error", "") for job in jobs} == was_delivered
    assert await Jobs().prune(0) == 1


def test_a_newer_store_on_postgresql_is_refused(processes, postgres, monkeypatch):
    monkeypatch.setenv("LONGRUN_DATABASE_URL", postgres.url)
    assert processes.jobs() == []
    postgres.execute("UPDATE longrun_meta SET format = 99")
    assert "longrun:***@127.0.0.1" in processes.run("adk-longrun", "jobs", code=1)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://me:hunter2@127.0.0.1:{port}/db", "is unavailable"),
        ("postgresql://me@127.0.0.1:{port}/db?password=hunter2", "is unavailable"),
        ("postgresql://me:a@hunter2@127.0.0.1/db", "as %40"),
        ("postgresql://me:hunter2@127.0.0.1:port/db", "must be a SQLite path"),
        ("mysql://me:hunter2@127.0.0.1/db", "must be a SQLite path"),
        ("host=127.0.0.1 password=hunter2", "must be a SQLite path"),
        ("sqlite:///:memory:", "must be a SQLite path"),
        (".", "unable to open"),
    ],
)
async def test_a_bad_url_is_a_clear_error_with_no_password(monkeypatch, url, cause):
    monkeypatch.setenv("LONGRUN_DATABASE_URL", url.format(port=free_port()))
    with pytest.raises(StoreError, match=cause) as error:
        await Jobs().list()
    assert "hunter2" not in str(error.value)


async def test_the_store_is_read_from_dot_env_unless_the_environment_names_one(monkeypatch):
    monkeypatch.delenv("PYTHON_DOTENV_DISABLED")
    monkeypatch.delenv("LONGRUN_DATABASE_URL")
    monkeypatch.setenv("LONGRUN_ENQUEUE_ONLY", "off")
    text = 'LONGRUN_DATABASE_URL = "my jobs/é?.db"\r\nLONGRUN_ENQUEUE_ONLY=nonsense\r\n'
    Path(".env").write_bytes(text.encode("utf-8-sig"))
    assert await Jobs().list() == []
    assert [path.name for path in Path("my jobs").glob("*.db")] == ["é?.db"]
