"""A process starts its own jobs with no queue, so it must not depend on hearing of its commit."""

import threading
import time

import pytest
import sqlalchemy as sa
from support.jobs import ended, history, reaches, start
from support.serving import eventually

from adk_longrun import Job, JobError, Jobs, _engine, long_running
from adk_longrun._core import clock


def lost(statement):
    return sa.exc.OperationalError(statement, None, OSError("the connection was lost"))


@pytest.fixture
def at_the_next_claim(monkeypatch):
    """Gives a list. Its first function is used up in place of the commit of the next claim."""
    commit = sa.Connection.commit
    faults = []
    doomed = {}

    def note_a_claim(connection, statement, many, values, options):
        is_claim = values.get("ticket") and values["ticket"] not in doomed.values()
        if faults and is_claim and values["state"] == "running":
            doomed[connection] = values["ticket"]

    def commit_or_break(connection):
        if connection not in doomed:
            return commit(connection)
        faults.pop(0)(connection, lambda: commit(connection))
        raise lost("COMMIT")

    sa.event.listen(sa.Engine, "before_execute", note_a_claim)
    monkeypatch.setattr(sa.Connection, "commit", commit_or_break)
    yield faults
    sa.event.remove(sa.Engine, "before_execute", note_a_claim)
    assert doomed
    assert not faults


@pytest.fixture
def lose(at_the_next_claim):
    """Breaks the connection at the next claim, before or after its commit takes effect."""
    return lambda is_stored: at_the_next_claim.append(lambda _, commit: is_stored and commit())


def commit_late(connection, _):
    """The client gives up on the connection, and the server commits a little later."""
    driver = connection.connection.dbapi_connection
    close = driver.close
    driver.close = lambda: None
    connection.invalidate()
    threading.Timer(0.3, lambda: (driver.commit(), close())).start()


async def no_attempt_is_left():
    await eventually(lambda: not _engine.current().dispatcher.attempts)


@pytest.mark.parametrize("is_stored", [True, False])
async def test_a_start_whose_commit_broke_runs_once(each_database, lose, is_stored):
    runs = []

    @long_running
    def work():
        runs.append(1)

    lose(is_stored)
    job = await ended(work)
    await no_attempt_is_left()
    assert (history(job), runs) == (["queued", "running", "done"], [1])
    assert len(await Jobs().list()) == 1


@pytest.mark.parametrize("is_stored", [True, False])
async def test_a_parked_job_goes_on_though_the_commit_of_its_waking_broke(lose, is_stored):
    @long_running(restartable=True, name="work")
    async def work(job: Job):
        return await job.receive()

    await reaches(job_id := await start(work), "parked")
    lose(is_stored)
    await Jobs().signal(job_id, "go")
    assert (await reaches(job_id, "done"))["result"] == "go"


async def test_a_waking_that_cannot_be_stored_leaves_no_attempt_behind(each_database, monkeypatch):
    @long_running(restartable=True, name="work")
    async def work(job: Job):
        await job.sleep(3600)

    def refuse(connection, statement, many, values, options):
        if values.get("ticket"):
            refused.append(values["ticket"])
            raise lost("UPDATE")

    refused = []
    await reaches(job_id := await start(work), "parked")
    sa.event.listen(sa.Engine, "before_execute", refuse)
    try:
        monkeypatch.setattr(clock, "source", lambda: time.time() + 3600)
        await eventually(lambda: refused)
        await no_attempt_is_left()
    finally:
        sa.event.remove(sa.Engine, "before_execute", refuse)
    await reaches(job_id, "done")


async def test_a_commit_that_lands_after_it_was_given_up_still_runs_its_job(
    postgres, monkeypatch, at_the_next_claim
):
    """It is tried on a start, and on a waking, which lock different things."""
    monkeypatch.setenv("LONGRUN_DATABASE_URL", postgres.url)
    runs = []

    @long_running(restartable=True, name="work")
    async def work(job: Job):
        runs.append(job.id)
        if len(runs) == 1:
            raise JobError("Not yet.")
        return await job.receive()

    at_the_next_claim.append(commit_late)
    failed = await ended(work)
    await reaches(job_id := (await Jobs().retry(failed["job_id"]))["job_id"], "parked")
    at_the_next_claim.append(commit_late)
    await Jobs().signal(job_id, "go")
    assert (await reaches(job_id, "done"))["result"] == "go"


async def test_a_job_cancelled_while_its_commit_was_in_doubt_neither_runs_nor_is_undone(
    postgres, monkeypatch, at_the_next_claim
):
    monkeypatch.setenv("LONGRUN_DATABASE_URL", postgres.url)
    runs = []

    def commit_and_cancel(connection, commit):
        commit()
        job_id = connection.scalar(sa.text("SELECT id FROM longrun_jobs"))
        _engine.current().cancel.blocking(job_id)

    @long_running
    def work():
        runs.append(1)

    at_the_next_claim.append(commit_and_cancel)
    job_id = (await ended(work))["job_id"]
    await no_attempt_is_left()
    assert (history(await Jobs().get(job_id)), runs) == (["queued", "running", "cancelled"], [])
    assert _engine.current().get.blocking(job_id).over
