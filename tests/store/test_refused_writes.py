"""A write that can never succeed fails its job. One that may succeed later is waited for."""

import asyncio
import os
import tempfile
from pathlib import Path

import pytest
import sqlalchemy as sa
from support.jobs import ended, reaches, settled, start
from support.postgres import pgbouncer

from adk_longrun import Job, Jobs, StoreError, _engine, long_running
from adk_longrun._store.location import locate


def execute(*statements):
    url = locate(os.environ["LONGRUN_DATABASE_URL"])
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


def refuse(database, table, action="INSERT", when="1 = 1"):
    trigger = f"CREATE TRIGGER refuse BEFORE {action} ON {table} FOR EACH ROW WHEN ({when})"
    if database == "sqlite":
        execute(f"{trigger} BEGIN SELECT RAISE(ABORT, 'not here'); END")
    else:
        execute(
            "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS "
            "$$ BEGIN RAISE 'not here' USING ERRCODE = 'program_limit_exceeded'; END $$",
            f"{trigger} EXECUTE FUNCTION refuse()",
        )


@pytest.mark.parametrize("what", ["step", "file"])
async def test_a_write_that_is_refused_for_good_fails_the_job_and_frees_its_slot(
    each_database, what
):
    calls = []

    @long_running(restartable=True, name="work", concurrency=1)
    async def work(is_refused: bool, job: Job):
        if is_refused and what == "step":
            await job.step("first", calls.append, "first")
            await job.step("second", calls.append, "second")
        elif is_refused:
            job.attach(data=b"text", name="report.txt")

    await Jobs().list()
    if what == "step":
        refuse(each_database, "longrun_journal")
    else:
        refuse(each_database, "longrun_blobs", when="substr(NEW.name, 1, 4) = 'file'")
    refused = await start(work, is_refused=True)
    assert (await ended(work, is_refused=False))["state"] == "done"
    job = await settled(refused, seconds=60)
    assert (job["state"], "not here" in job["error"], "second" in calls) == ("failed", True, False)


async def test_a_result_is_kept_while_the_store_refuses_everything(caplog):
    is_refusing = asyncio.Event()

    @long_running
    async def work(job: Job):
        while not is_refusing.is_set():
            await asyncio.sleep(0.01)
        return "kept"

    await reaches(job_id := await start(work), "running")
    refuse("sqlite", "longrun_jobs", "UPDATE")
    is_refusing.set()
    async with asyncio.timeout(60):
        while "cannot be failed either" not in caplog.text:
            await asyncio.sleep(0.05)
    execute("DROP TRIGGER refuse")
    assert (await reaches(job_id, "done"))["result"] == "kept"


@pytest.mark.parametrize("fault", ["unreadable", "gone"])
async def test_a_file_that_cannot_be_read_when_it_is_stored_fails_the_job(monkeypatch, fault):
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))

    @long_running
    def work(job: Job):
        with _engine.current().dispatcher.write():  # Nothing is stored meanwhile.
            job.attach(data=b"text", name="report.txt")
            [copy] = Path().glob("adk-longrun-*/*")
            copy.unlink()
            if fault == "unreadable":
                copy.mkdir()

    job = await settled(await start(work), seconds=60)
    assert (job["state"], "could not be stored" in job["error"]) == ("failed", True)


async def test_a_pooler_in_transaction_mode_is_refused_at_the_start(postgres_server, monkeypatch):
    with pgbouncer(postgres_server, mode="transaction") as url:
        monkeypatch.setenv("LONGRUN_DATABASE_URL", url)
        with pytest.raises(StoreError, match="behind a pooler in transaction mode"):
            await Jobs().list()
    assert postgres_server.execute("SELECT to_regclass('longrun_jobs')") == [(None,)]


async def test_a_url_that_was_written_for_asyncpg_works(postgres, monkeypatch):
    url = postgres.url.replace("://", "+asyncpg://")
    monkeypatch.setenv("LONGRUN_DATABASE_URL", f"{url}?ssl=require")
    with pytest.raises(StoreError, match="server does not support SSL, but SSL was required"):
        await Jobs().list()
    monkeypatch.setenv("LONGRUN_DATABASE_URL", f"{url}?command_timeout=5")
    with pytest.raises(StoreError, match="has the option 'command_timeout'"):
        await Jobs().list()
    monkeypatch.setenv("LONGRUN_DATABASE_URL", f"{url}?ssl=prefer&prepared_statement_cache_size=0")
    assert await Jobs().list() == []
