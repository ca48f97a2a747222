"""A damaged row in the store harms its own job alone, which can be listed and erased."""

import asyncio
import json
import os

import pytest
import sqlalchemy as sa
from support.commands import command
from support.jobs import durable, reaches, start

from adk_longrun import Job, JobRefused, Jobs, long_running

CUT_SHORT = "UPDATE longrun_jobs SET data = substr(data, 1, 40){} WHERE id = :job"


def execute(sql, job_id):
    url = os.environ["LONGRUN_DATABASE_URL"]
    url = url.replace("://", "+psycopg://") if "://" in url else f"sqlite:///{url}"
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        connection.execute(sa.text(sql), {"job": job_id})


async def nap(seconds: float, job: Job):
    await job.step("tuck in", str)
    await job.sleep(seconds)
    return "rested"


async def order(job: Job):
    await job.step("reserve", str)
    return await job.ask("Go on?")


async def sleeping(user="u"):
    job_id = await start(durable(nap), user=user, seconds=3600)
    await reaches(job_id, "parked")
    return job_id


async def asking():
    job_id = await start(durable(order))
    await reaches(job_id, "pending")
    return job_id


async def test_other_jobs_sleeps_and_deadlines_fire_when_a_damaged_job_is_due(each_database):
    @long_running(deadline_seconds=0.5)
    async def late():
        await asyncio.Future()

    execute(CUT_SHORT.format(", due_at = 1"), damaged := await sleeping())
    napping, overdue = await start(durable(nap), seconds=3), await start(late)
    assert "deadline" in (await reaches(overdue, "failed", seconds=20))["error"]
    assert (await reaches(napping, "done", seconds=20))["result"] == "rested"
    # It has been stored as failed, and so is not due for ever.
    assert damaged in [job["job_id"] for job in await Jobs().list(state="failed")]


async def test_every_command_works_beside_a_damaged_record_and_on_it(each_database):
    pruned, erased, whole = [await sleeping(user) for user in ("ann", "bob", "eve")]
    for job_id in (pruned, erased):
        execute(CUT_SHORT.format(""), job_id)
    listed = {job["job_id"]: job["state"] for job in json.loads(await command("jobs", "--json"))}
    assert listed == {pruned: "failed", erased: "failed", whole: "parked"}
    assert (await command("jobs")).count("is damaged") == 2
    assert "is damaged" in await command("show", pruned)
    assert "cannot be retried" in await command("retry", pruned, "--force", code=1)
    assert "is given up" in await command("cancel", pruned)
    assert "Deleted 1 job." in await command("erase", "--app", "app", "--user", "bob")
    assert "Deleted 1 job." in await command("prune", "--older-than", "0", "--abandoned")
    assert [job["job_id"] for job in await Jobs().list()] == [whole]


@pytest.mark.parametrize("damaged", ["holder", "waiter"])
async def test_a_damaged_job_keeps_no_other_from_its_slot(each_database, damaged):
    @long_running(concurrency=1, hold_slot=True, restartable=True, name="limited")
    async def limited(job: Job):
        return await job.receive()

    ids = {name: await start(limited) for name in ("holder", "waiter", "last")}
    await reaches(ids["holder"], "parked")
    execute(CUT_SHORT.format(""), ids[damaged])
    for job_id in ids.values():
        await Jobs().signal(job_id, "ran")
    assert (await reaches(ids["last"], "done", seconds=20))["result"] == "ran"


@pytest.mark.parametrize("entry", ["reserve", "Go on?"])
async def test_a_damaged_journal_fails_its_job_and_is_retried_only_by_force(each_database, entry):
    damage = "UPDATE longrun_journal SET entry = '{' WHERE job_id = :job AND entry LIKE '%"
    execute(f"{damage}{entry}%'", job_id := await asking())
    assert "damaged" in await command("show", job_id)
    await Jobs().resolve(job_id, "yes")
    assert "journal in the job store is damaged" in (await reaches(job_id, "failed"))["error"]
    with pytest.raises(JobRefused, match=r"a finished step may run again.*--force"):
        await Jobs().retry(job_id)
    again = await Jobs().retry(job_id, force=True)
    await reaches(again["job_id"], "pending")
    await Jobs().resolve(again["job_id"], "no")
    assert (await reaches(again["job_id"], "done"))["result"] == "no"


@pytest.mark.parametrize(
    "damage", ["UPDATE longrun_blobs SET data = X'7b'", "DELETE FROM longrun_blobs"]
)
async def test_damaged_arguments_fail_their_job(damage):
    async def greet(job: Job, name: str = "nobody"):
        return [await job.ask("Go on?"), name]

    await reaches(job_id := await start(durable(greet), name="Ann"), "pending")
    execute(f"{damage} WHERE job_id = :job", job_id)
    await Jobs().resolve(job_id, "yes")
    assert "arguments in the job store are damaged" in (await reaches(job_id, "failed"))["error"]


async def test_a_job_goes_on_without_its_damaged_progress():
    execute("UPDATE longrun_jobs SET progress = '{' WHERE id = :job", job_id := await asking())
    await Jobs().resolve(job_id, "yes")
    assert (await reaches(job_id, "done"))["result"] == "yes"


async def test_a_damaged_signal_fails_the_job_that_receives_it():
    async def listen(job: Job):
        await job.ask("Listen?")
        return await job.receive()

    await reaches(job_id := await start(durable(listen)), "pending")
    await Jobs().signal(job_id, {"paid": True})
    execute("UPDATE longrun_signals SET data = '{' WHERE job_id = :job", job_id)
    await Jobs().resolve(job_id, "yes")
    assert "damaged" in (await reaches(job_id, "failed", seconds=20))["error"]
