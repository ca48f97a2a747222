"""A process starts its own jobs with no queue, so it must not depend on hearing of its commit."""

import pytest
import sqlalchemy as sa
from support.jobs import ended, history, reaches, start, watch

from adk_longrun import Job, Jobs, _runtime, long_running
from adk_longrun._runtime.durable import DurableEngine


@pytest.fixture
def lose(monkeypatch):
    """Breaks the connection at the commit of the next ticket, before or after it takes effect."""
    enqueue, commit, doomed = DurableEngine.enqueue, sa.Connection.commit, {}

    def arm(is_stored):
        def enqueue_and_doom(self, transaction, *args):
            monkeypatch.setattr(DurableEngine, "enqueue", enqueue)
            doomed[transaction.connection] = is_stored
            return enqueue(self, transaction, *args)

        monkeypatch.setattr(DurableEngine, "enqueue", enqueue_and_doom)

    def commit_or_break(self):
        if self not in doomed:
            return commit(self)
        if doomed[self]:
            commit(self)
        raise sa.exc.OperationalError("COMMIT", None, OSError("the connection was lost"))

    monkeypatch.setattr(sa.Connection, "commit", commit_or_break)
    yield arm
    assert doomed


@pytest.mark.parametrize("is_stored", [True, False])
async def test_a_start_whose_commit_broke_runs_once(each_database, lose, is_stored):
    runs = []

    @long_running
    def work():
        runs.append(1)

    lose(is_stored)
    job = await ended(work)
    await watch(job["job_id"], lambda _: not _runtime.current().attempts)
    assert (history(job), runs) == (["queued", "running", "done"], [1])
    assert len(await Jobs().list()) == 1


@pytest.mark.parametrize("is_stored", [True, False])
async def test_a_parked_job_goes_on_though_the_commit_of_its_waking_broke(lose, is_stored):
    @long_running(restartable=True)
    async def work(job: Job):
        return await job.receive()

    await reaches(job_id := await start(work), "parked")
    lose(is_stored)
    await Jobs().signal(job_id, "go")
    assert (await reaches(job_id, "done"))["result"] == "go"
