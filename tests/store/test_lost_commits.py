"""A process starts its own jobs with no queue, so it must not depend on hearing of its commit."""

import time

import pytest
import sqlalchemy as sa
from support.jobs import ended, history, reaches, start, watch
from support.serving import eventually

from adk_longrun import Job, JobError, Jobs, _runtime, long_running
from adk_longrun._model import clock
from adk_longrun._model.errors import StoreFull
from adk_longrun._model.offloading import offloaded
from adk_longrun._runtime.dispatcher import Dispatcher
from adk_longrun._runtime.durable import DurableEngine
from adk_longrun._store.transaction import Transaction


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

    def refuse(*_):
        raise StoreFull("The disk is full.")

    await reaches(job_id := await start(work), "parked")
    engine = _runtime.current()
    monkeypatch.setattr(clock, "source", lambda: time.time() + 3600)
    with monkeypatch.context() as full:
        full.setattr(Transaction, "save", refuse)
        with pytest.raises(StoreFull):
            engine.look_at(job_id)
        await eventually(lambda: not engine.attempts)
    await reaches(job_id, "done")


async def test_a_commit_that_lands_after_it_was_given_up_still_runs_its_job(postgres, monkeypatch):
    """It is tried on a start, a retry, and the waking of the retry, which lock different things."""
    monkeypatch.setenv("LONGRUN_DATABASE_URL", postgres.url)
    unsent = Transaction.unsent

    def give_up_early(self):
        if any(record.ticket and record.state != "parked" for record in self.saved):
            while self.afterwards:
                self.afterwards.pop()(False)
            time.sleep(0.2)
        return unsent(self)

    monkeypatch.setattr(Transaction, "unsent", give_up_early)
    runs = []

    @long_running(restartable=True, name="work")
    async def work(job: Job):
        runs.append(job.id)
        if len(runs) == 1:
            raise JobError("Not yet.")
        return await job.receive()

    failed = await ended(work)
    await reaches(job_id := (await Jobs().retry(failed["job_id"]))["job_id"], "parked")
    await Jobs().signal(job_id, "go")
    assert (await reaches(job_id, "done"))["result"] == "go"


async def test_a_job_cancelled_while_its_commit_was_in_doubt_neither_runs_nor_is_undone(
    lose, monkeypatch
):
    claim, runs = vars(Dispatcher)["claim"]._method, []

    def cancel_and_claim(self, job_id, *ticket):
        self.cancel.blocking(job_id)
        return claim(self, job_id, *ticket)

    @long_running
    def work():
        runs.append(1)

    monkeypatch.setattr(Dispatcher, "claim", offloaded(cancel_and_claim))
    lose(True)
    job_id = (await ended(work))["job_id"]
    await eventually(lambda: not _runtime.current().attempts)
    assert (history(await Jobs().get(job_id)), runs) == (["queued", "running", "cancelled"], [])
    assert _runtime.current().get.blocking(job_id).over
