"""A replay fails, and does not go on with a stored value, if a step is given something else."""

import asyncio
import dataclasses
import json
import os
import tempfile
from decimal import Decimal
from functools import partial
from pathlib import Path

import pytest
from support.jobs import durable, ended, reaches, settled, start

from adk_longrun import Job, JobError, Jobs, _engine, long_running
from adk_longrun._core.ids import digest
from adk_longrun.testing import virtual_time


async def charge(amount):
    return "charged"


@dataclasses.dataclass
class Order:
    price: object


STEPS = {
    "an argument": lambda job, price: job.step("charge", charge, price),
    "a field": lambda job, price: job.step("charge", charge, Order(price)),
    "a partial": lambda job, price: job.step("charge", partial(charge, amount=price)),
    "a lambda": lambda job, price: job.step("charge", lambda: charge(price)),
    "a default": lambda job, price: job.step("charge", lambda price=price: charge(price)),
    "a poll": lambda job, price: job.poll(charge, price),
}


@pytest.mark.parametrize("way", STEPS)
@pytest.mark.parametrize("kind", [int, Decimal, Path])
@virtual_time
async def test_a_price_that_changes_after_it_is_charged_fails_the_job(way, kind):
    prices = ["10", "99"]

    @durable
    async def work(job: Job):
        await STEPS[way](job, kind(prices.pop(0)))
        await job.sleep(60)

    error = (await ended(work))["error"]
    assert "another value for its" in error
    assert ("poll #1" if way == "a poll" else "step 'charge'") in error
    assert "Fetch whatever changes inside the step" in error


@pytest.mark.parametrize("way", ["argument", "lambda", "method"])
@virtual_time
async def test_a_temporary_folder_that_a_wait_has_emptied_fails_the_job(way):
    def fill(folder):
        Path(folder, "page").touch()

    @durable
    async def work(job: Job):
        with tempfile.TemporaryDirectory() as folder:
            if way == "argument":
                await job.step("fill", fill, folder)
            else:
                touch = Path(folder, "page").touch
                await job.step("fill", touch if way == "method" else lambda: fill(folder))
            await job.ask("Go on?", expires_seconds=60, default="yes")
            return await job.step("list", os.listdir, folder)

    assert "step 'fill'" in (await ended(work))["error"]


@virtual_time
async def test_key_order_clients_and_renewed_secrets_make_no_difference():
    runs = []

    async def each(item, job):
        await job.sleep(10)

    @durable
    async def work(job: Job):
        runs.append(len(runs))
        os.environ["ACME_API_KEY"] = key = f"key-0000000-{len(runs)}"
        pairs = [("a", 1), ("b", {3, 4})][:: 1 if len(runs) % 2 else -1]
        await job.step("charge", charge, [dict(pairs), asyncio.Event(), f"Bearer {key}"])
        await job.map("each", each, [dict(pairs)])

    try:
        assert ((await ended(work))["state"], runs) == ("done", [0, 1])
    finally:
        del os.environ["ACME_API_KEY"]


@virtual_time
async def test_a_retrys_new_id_and_callback_url_make_no_difference():
    is_down = [True]

    @durable
    async def work(job: Job):
        url = await job.step("url", lambda: str(job.callback_url))
        await job.step("submit", charge, [f"{job.id}/key", job.callback_url, url])
        if is_down:
            raise JobError("It is down.")

    job_id = (await ended(work))["job_id"]
    is_down.clear()
    await reaches((await Jobs().retry(job_id))["job_id"], "done")


@virtual_time
async def test_a_step_that_only_pins_a_value_keeps_it():
    prices = [10, 99]

    @durable
    async def work(job: Job):
        price = prices.pop(0)
        pinned = await job.step("pin", lambda: price)
        await job.sleep(60)
        return pinned

    assert (await ended(work))["result"] == 10


@virtual_time
async def test_a_step_that_has_not_finished_takes_its_new_arguments():
    tokens = ["old", "new", "new"]

    async def send(token):
        if token == "old":
            raise OSError("It has expired.")

    @durable
    async def work(job: Job):
        await job.step("send", send, tokens.pop(0), retries=5)
        await job.sleep(60)

    assert (await ended(work))["state"] == "done"


@virtual_time
async def test_a_forced_retry_accepts_the_difference():
    price = [10]

    @durable
    async def work(job: Job):
        await job.step("charge", charge, price[0])
        price[0] += 1
        await job.sleep(60)

    job = await ended(work)
    job = await reaches((await Jobs().retry(job["job_id"]))["job_id"], "failed")
    await reaches((await Jobs().retry(job["job_id"], force=True))["job_id"], "done")


@virtual_time
async def test_undo_and_clean_up_do_not_compare():
    price, calls = [10], []

    @long_running(restartable=True, name="work")
    async def work(job: Job):
        price[0] += 1
        await job.step("charge", charge, price[0], undo=calls.append)
        try:
            await job.sleep(60)
        finally:
            await job.step("release", calls.append, "released")

    await reaches(job_id := await start(work), "parked")
    await Jobs().cancel(job_id)
    await settled(job_id)
    assert calls == ["charged", "released"]


@virtual_time
async def test_entries_of_the_last_release_match_whichever_python_wrote_them():
    async def each(item, job):
        await job.sleep(60)
        return job.id

    @durable
    async def work(job: Job):
        rows = [1]
        await job.step("3.11", lambda: [str(row) for row in rows])
        await job.step("3.12", lambda: [str(row) for row in rows])
        await job.poll(charge, 10)
        ids.append(await job.map("each", each, [{"b": 1, "a": 2}]))

    ids = []
    await reaches(job_id := await start(work), "parked")
    items = digest(json.dumps([{"b": 1, "a": 2}]))[:12]
    purposes = {
        "3.11": "a lambda of rows",
        "3.12": "a lambda of rows, str",
        "#1": "charge, arguments 0a1b2c",
        "#map each": f"each, items {items}",
    }
    with _engine.current().dispatcher.editing(job_id) as edit:
        for entry in edit.transaction.entries(job_id):
            if entry.branch:
                edit.transaction.put_entry(job_id, entry.but(state="dropped"))
                entry = entry.but(branch=f"each[0]@{items}")
            else:
                entry = entry.but(purpose=purposes[entry.name])
            edit.transaction.put_entry(job_id, entry.but(arguments=None))
    await reaches(job_id, "done", seconds=90)
    assert ids == [[f"{job_id}-b{digest([0, f'each[0]@{items}'])[:12]}"]]
