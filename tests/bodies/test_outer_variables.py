"""Finished work is not replayed, so it must not change the body's own variables."""

import asyncio
import functools
from dataclasses import dataclass, field

import pydantic
import pytest
from support.jobs import durable, ended, reaches, settled

from adk_longrun import Job, JobRefused, Jobs, long_running
from adk_longrun.testing import virtual_time


async def appends(job):
    pages = []
    await job.step("read", lambda: pages.append(1))


async def appends_after_a_pause(job):
    pages = []

    async def read():
        await asyncio.sleep(1)
        pages.append(1)

    await job.step("read", read)


async def assigns(job):
    pages = 0

    async def read():
        nonlocal pages
        pages += 1

    await job.step("read", read)


async def calls_a_helper(job):
    pages = set()

    def note():
        pages.add(1)

    await job.step("read", lambda: note())


async def is_a_method(job):
    pages = {}
    await job.step("read", pages.update, {"first": 1})


async def replaces_an_item(job):
    pages = {"read": 0}
    await job.step("read", lambda: pages.update(read=5))


async def adds_to_an_item(job):
    pages = {"read": []}
    await job.step("read", lambda: pages["read"].append(1))


@dataclass
class Pages:
    count: int = 0
    texts: list = field(default_factory=list)
    _token: str = ""

    async def turn(self):
        self.count += 1

    async def sign_in(self):
        self._token = "fresh"
        return self.title

    @functools.cached_property
    def title(self):
        return "Pages"


class PagesModel(pydantic.BaseModel):
    count: int = 0


async def sets_a_field(job):
    pages = PagesModel()

    async def read():
        pages.count = 5

    await job.step("read", read)


async def adds_to_a_field(job):
    pages = Pages()
    await job.step("read", lambda: pages.texts.append("one"))


async def is_a_method_of_a_dataclass(job):
    pages = Pages()
    await job.step("read", pages.turn)


async def is_a_branch_that_sets_a_field(job):
    pages = Pages()

    async def read(page, job):
        await job.sleep(10 * page)
        pages.count += 1

    await job.map("read", read, range(1, 6))


async def is_given_it(job):
    async def read(found):
        found.append(1)

    async def one(found):
        await job.step("read", read, found)

    pages = []
    await asyncio.gather(one(pages))


async def then_fails(job):
    pages = []

    async def read():
        pages.append(1)
        raise OSError("It is down.")

    await job.step("read", read, retries=3)


async def is_a_check(job):
    pages = []

    async def read():
        pages.append(1)

    await job.poll(read)


async def is_a_branch(job):
    pages = []

    async def read(page, job):
        await job.sleep(10 * page)
        pages.append(page)

    await job.map("read", read, range(1, 6))


async def is_a_branch_that_parks(job):
    pages = []

    async def read(page, job):
        pages.append(page)
        await job.receive()

    await job.map("read", read, range(5))


@pytest.mark.parametrize(
    "body",
    [
        *(appends, appends_after_a_pause, assigns, calls_a_helper, is_a_method, is_given_it),
        *(
            replaces_an_item,
            adds_to_an_item,
            then_fails,
            is_a_check,
            is_a_branch,
            is_a_branch_that_parks,
        ),
        *(sets_a_field, adds_to_a_field, is_a_method_of_a_dataclass, is_a_branch_that_sets_a_field),
    ],
)
@virtual_time
async def test_work_that_changes_a_variable_of_the_body_fails_the_job(body):
    @durable
    async def work(job: Job):
        await body(job)

    error = (await ended(work))["error"]
    assert "changed 'pages', a variable of the body" in error
    assert "Return the value" in error


@virtual_time
async def test_a_step_may_change_private_fields_caches_and_the_object_that_the_job_belongs_to():
    @dataclass
    class Service(Pages):
        async def work(self, job: Job):
            pages = Pages()
            await job.step("count", self.turn)
            return await job.step("sign in", pages.sign_in)

    service = Service()
    work = long_running(restartable=True, name="service")(service.work)

    assert ((await ended(work))["result"], service.count) == ("Pages", 1)


@pytest.mark.parametrize("is_sync", [False, True])
def test_a_step_is_not_blamed_for_what_the_body_does_meanwhile(on_each_engine, is_sync):
    @durable
    async def work(job: Job):
        pages = []

        async def wait_for_pages():
            while len(pages) < 3:
                await asyncio.sleep(0.01)

        async def fill():
            for page in range(3):
                await asyncio.sleep(0.01)
                pages.append(page)

        read = (lambda: asyncio.run(wait_for_pages())) if is_sync else wait_for_pages
        await asyncio.gather(job.step("read", read), fill())
        return pages

    async def test():
        assert (await ended(work))["result"] == [0, 1, 2]

    on_each_engine(test)


@virtual_time
async def test_what_the_body_does_not_own_may_be_changed():
    calls = []

    async def helper(job, shared):
        await job.step("helper", lambda: shared.append("helper"))

    async def branch(page, job):
        own = [page]
        await job.sleep(10)
        own.append(page)
        calls.append(len(own))

    @durable
    async def work(job: Job):
        await job.step("outer", lambda: calls.append("outer"))
        await helper(job, calls)
        await job.map("pages", branch, [1])

    assert ((await ended(work))["state"], calls) == ("done", ["outer", "helper", 2])


@virtual_time
async def test_a_body_that_is_never_replayed_may_be_changed_by_its_steps():
    @long_running
    async def work(job: Job):
        await appends(job)

    assert (await ended(work))["state"] == "done"


@virtual_time
async def test_the_step_can_be_undone_and_only_a_forced_retry_runs_it_again():
    is_mended, calls = [], []

    @durable
    async def work(job: Job):
        seats = []

        async def book():
            calls.append("book")
            if not is_mended:
                seats.append("12A")
            return "12A"

        return await job.step("book", book, undo=calls.append)

    job_id = (await ended(work))["job_id"]
    await Jobs().cancel(job_id)
    await settled(job_id)
    assert calls == ["book", "12A"]

    job_id = (await ended(work))["job_id"]
    is_mended.append(True)
    with pytest.raises(JobRefused, match="changed the variable 'seats'"):
        await Jobs().retry(job_id)
    job = await reaches((await Jobs().retry(job_id, force=True))["job_id"], "done")
    assert (job["result"], calls[2:]) == ("12A", ["book", "book"])
