"""A body cleans up once, at the job's real end."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest
from support.jobs import durable, ended, reaches, settled, start, watch
from support.talk import now

from adk_longrun import Job, JobError, JobRefused, Jobs, long_running
from adk_longrun.testing import restart, virtual_time


class Cloud:
    def __init__(self):
        self.calls = []

    async def do(self, what, seconds=0):
        await asyncio.sleep(seconds)
        self.calls.append(what)
        return what

    async def never(self):
        return None


async def in_finally(job, cloud, work):
    try:
        await work()
    finally:
        await job.step("release", cloud.do, "release", 1)


async def by_stop_reason(job, cloud, work):
    try:
        await work()
    finally:
        if job.stop_reason != "parked":
            cloud.calls.append("release")


async def in_except(job, cloud, work):
    try:
        await work()
    except asyncio.CancelledError:
        await job.step("release", cloud.do, "release", 1)
        raise


async def in_a_context_manager(job, cloud, work):
    @asynccontextmanager
    async def machine():
        try:
            yield
        finally:
            await job.step("release", cloud.do, "release", 1)

    async with machine():
        await work()


async def in_a_shielded_task(job, cloud, work):
    async def release():
        await job.step("release", cloud.do, "release", 1)

    try:
        await work()
    finally:
        await asyncio.shield(asyncio.wait_for(release(), 30))


async def in_gathered_tasks(job, cloud, work):
    await asyncio.gather(asyncio.sleep(1e6), in_finally(job, cloud, work))


async def in_a_branch(job, cloud, work):
    async def branch(item, job):
        await in_finally(job, cloud, lambda: job.poll(cloud.never, every=60))

    await job.map("machines", branch, [1])


STYLES = [
    *(in_finally, by_stop_reason, in_except, in_a_context_manager),
    *(in_a_shielded_task, in_gathered_tasks, in_a_branch),
]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("where", ["parked", "in a step", "in plain code", "orphaned"])
@pytest.mark.parametrize("has_undo", [False, True])
@virtual_time
async def test_a_cancel_cleans_up_once_and_after_the_undo(style, where, has_undo):
    cloud = Cloud()

    async def undo(value):
        await cloud.do("undo", 5)

    @durable
    async def work(job: Job):
        async def wait():
            if where == "parked":
                await job.poll(cloud.never, every=60)
            elif where == "in plain code":
                await cloud.do("plain work", 1000)
            else:
                await job.step("work", cloud.do, "work", 1000)

        await job.step("rent", cloud.do, "rent", undo=undo if has_undo else None)
        await style(job, cloud, wait)
        await job.step("later", cloud.do, "later")

    job_id = await start(work)
    await asyncio.sleep(200)
    if where == "orphaned":
        restarting = asyncio.create_task(restart(down_seconds=10))
        await asyncio.sleep(5)
    assert cloud.calls == ["rent"]
    assert (await Jobs().cancel(job_id))["status"] == "cancelled"
    if where == "orphaned":
        await restarting
    job = await settled(job_id)
    assert cloud.calls == ["rent", *["undo"] * has_undo, "release"]
    assert "cleanup_error" not in job


@pytest.mark.parametrize("style", [in_finally, by_stop_reason])
def test_a_deadline_cleans_up_a_parked_job_with_its_context(on_each_engine, style):
    cloud = Cloud()

    @long_running(
        restartable=True, name="work", deadline_seconds=1, prepare=lambda _: {"token": "s3cret"}
    )
    async def work(job: Job):
        try:
            await style(job, cloud, lambda: job.sleep(600))
        finally:
            if job.stop_reason != "parked":
                cloud.calls.append((job.stop_reason, job.context["token"]))

    async def test():
        await settled(await start(work), seconds=60)
        assert cloud.calls == ["release", ("deadline", "s3cret")]

    on_each_engine(test)


@pytest.mark.parametrize("orderly", [True, False])
@pytest.mark.parametrize("as_step", [True, False])
@virtual_time
async def test_a_deploy_does_not_clean_up_a_job_that_goes_on(orderly, as_step):
    pages = []

    async def render(page):
        await asyncio.sleep(10)
        pages.append(page)

    @durable
    async def work(job: Job):
        try:
            for page in range(6):
                await job.step(f"page {page}", render, page)
            return len(pages)
        finally:
            if as_step:
                await job.step("tidy", pages.clear)
            elif job.stop_reason != "parked":
                pages.clear()

    job_id = await start(work)
    await asyncio.sleep(35)
    await restart(orderly=orderly)
    assert ((await settled(job_id))["result"], pages) == (6, [])


def test_a_clean_up_does_not_wait_for_a_slot(on_each_engine):
    cloud = Cloud()

    @long_running(restartable=True, name="work", concurrency=1)
    async def work(parks: bool, job: Job):
        if not parks:
            await asyncio.Future()
        await in_finally(job, cloud, lambda: job.sleep(600))

    async def test():
        await reaches(parked := await start(work, parks=True), "parked")
        await reaches(busy := await start(work, parks=False), "running")
        await Jobs().cancel(parked)
        await settled(parked, seconds=60)
        assert cloud.calls == ["release"]
        await Jobs().cancel(busy)

    on_each_engine(test)


@virtual_time
async def test_a_body_that_is_not_restartable_runs_its_clean_up_steps():
    cloud = Cloud()

    @long_running
    async def work(job: Job):
        await in_finally(job, cloud, asyncio.Future)

    await reaches(job_id := await start(work), "running")
    await Jobs().cancel(job_id)
    await settled(job_id)
    assert cloud.calls == ["release"]


@pytest.mark.parametrize("seconds", [1000, 1])
@virtual_time
async def test_no_step_runs_after_a_cancel_that_the_body_has_swallowed(seconds):
    cloud = Cloud()

    @durable
    async def work(job: Job):
        with suppress(asyncio.CancelledError):
            await job.poll(cloud.never, every=seconds)
        try:
            await asyncio.wait_for(asyncio.Future(), 1)
        except TimeoutError:
            await job.step("pay", cloud.do, "pay")

    job_id = await start(work)
    await asyncio.sleep(1.5)
    await Jobs().cancel(job_id)
    await settled(job_id)
    assert cloud.calls == []


@virtual_time
async def test_the_replay_goes_no_further_than_the_body_had_got():
    cloud = Cloud()

    @durable
    async def work(job: Job):
        await job.step("reserve", cloud.do, "reserve", 5, undo=lambda _: cloud.do("undo"))
        cloud.calls.append("charge")

    job_id = await start(work)
    await asyncio.sleep(1)
    await Jobs().cancel(job_id)
    await settled(job_id)
    assert cloud.calls == ["reserve", "undo"]


@virtual_time
async def test_an_answer_that_the_body_never_got_is_not_acted_on_after_a_cancel():
    acted = []

    @durable
    async def work(job: Job):
        acted.append(await job.ask("Publish?"))

    await reaches(job_id := await start(work), "pending")
    restarting = asyncio.create_task(restart(down_seconds=10))
    await asyncio.sleep(1)
    await Jobs().resolve(job_id, "yes")
    await Jobs().cancel(job_id)
    await restarting
    await settled(job_id)
    assert acted == []


@pytest.mark.parametrize("crash", [False, True])
@virtual_time
async def test_a_cancel_does_not_cut_short_a_finally_that_has_begun(crash):
    cloud = Cloud()

    @durable
    async def work(job: Job):
        try:
            await job.step("work", cloud.do, "work")
        finally:
            await job.step("stop", cloud.do, "stop", 20)
            await job.step("release", cloud.do, "release", 20)
        await job.step("later", cloud.do, "later")

    job_id = await start(work)
    await asyncio.sleep(5)
    restarting = asyncio.create_task(restart(down_seconds=10) if crash else asyncio.sleep(0))
    await asyncio.sleep(1)
    await Jobs().cancel(job_id)
    await restarting
    await settled(job_id)
    assert cloud.calls == ["work", "stop", "release"]


@virtual_time
async def test_a_crash_during_the_clean_up_repeats_no_finished_step():
    cloud = Cloud()

    @durable
    async def work(job: Job):
        try:
            await job.sleep(1000)
        finally:
            await job.step("stop", cloud.do, "stop", 10)
            await job.step("release", cloud.do, "release", 10)

    await reaches(job_id := await start(work), "parked")
    await Jobs().cancel(job_id)
    await asyncio.sleep(15)
    await restart()
    await settled(job_id)
    assert cloud.calls == ["stop", "release"]


@virtual_time
async def test_a_job_that_crashes_too_often_cleans_up():
    cloud = Cloud()

    @long_running(restartable=True, name="work", max_attempts=1)
    async def work(job: Job):
        await job.step("rent", cloud.do, "rent")
        await in_finally(job, cloud, lambda: job.step("work", cloud.do, "work", 1000))

    job_id = await start(work)
    await asyncio.sleep(1)
    await restart()
    assert ((await settled(job_id))["state"], cloud.calls) == ("failed", ["rent", "release"])


@virtual_time
async def test_each_round_cleans_up():
    cloud = Cloud()

    @durable
    async def work(job: Job, _round: int = 1):
        try:
            await job.sleep(100)
            if _round < 3:
                job.start_over(_round=_round + 1)
        finally:
            await job.step("release", cloud.do, _round)

    assert ((await ended(work))["state"], cloud.calls) == ("done", [1, 2, 3])


@pytest.mark.parametrize("why", ["a branch fails", "a timeout"])
@virtual_time
async def test_parked_and_working_branches_clean_up_when_their_map_ends_early(why):
    cloud = Cloud()

    async def branch(name, job):
        try:
            if name == "working":
                await job.step("work", asyncio.sleep, 1000)
            await job.sleep(1000 if name == "parked" or why == "a timeout" else 100)
            raise JobError("It broke.")
        finally:
            await job.step("release", cloud.do, name, 1)

    @durable
    async def work(job: Job):
        with suppress(JobError, TimeoutError):
            async with asyncio.timeout(200):
                await job.map("machines", branch, ["parked", "working", "other"])
        await job.sleep(100)

    assert (await ended(work))["state"] == "done"
    assert sorted(cloud.calls) == ["other", "parked", "working"]


@virtual_time
async def test_a_task_that_a_failing_body_leaves_behind_cleans_up():
    cloud = Cloud()

    @durable
    async def work(job: Job):
        async def fail():
            await job.step("try", asyncio.sleep, 10)
            raise JobError("It broke.")

        await asyncio.gather(fail(), in_finally(job, cloud, lambda: job.sleep(1000)))

    assert ((await ended(work))["error"], cloud.calls) == ("It broke.", ["release"])


@pytest.mark.parametrize("style", [in_finally, by_stop_reason])
@virtual_time
async def test_a_retry_needs_force_once_the_job_has_cleaned_up(style):
    cloud, is_broken = Cloud(), [True]

    async def use():
        if is_broken:
            raise JobError("It broke.")

    @durable
    async def work(job: Job):
        await job.step("rent", cloud.do, "rent")
        await style(job, cloud, lambda: job.step("use", use))

    job_id = (await ended(work))["job_id"]
    is_broken.clear()
    with pytest.raises(JobRefused, match=r"clean-up has run.*--force"):
        await Jobs().retry(job_id)
    await reaches((await Jobs().retry(job_id, force=True))["job_id"], "done")
    assert cloud.calls == ["rent", "release", "release"]
    assert (await Jobs().get(job_id))["state"] == "failed"


@virtual_time
async def test_a_retry_needs_no_force_after_a_finally_that_no_error_went_through():
    cloud, is_broken = Cloud(), [True]

    @durable
    async def work(job: Job):
        await in_finally(job, cloud, lambda: job.sleep(1))
        if is_broken:
            raise JobError("It broke.")

    job_id = (await ended(work))["job_id"]
    is_broken.clear()
    await reaches((await Jobs().retry(job_id))["job_id"], "done")
    assert cloud.calls == ["release"]


@pytest.mark.parametrize("style", [in_finally, by_stop_reason])
@pytest.mark.parametrize("then", ["retry", "cancel"])
@virtual_time
async def test_a_replay_that_meets_other_code_cleans_up_only_later(style, then):
    cloud, is_changed = Cloud(), []

    @durable
    async def work(job: Job):
        async def wait():
            await (job.receive() if is_changed else job.sleep(100))

        await style(job, cloud, wait)

    await reaches(job_id := await start(work), "parked")
    is_changed.append(True)
    assert ((await settled(job_id))["state"], cloud.calls) == ("failed", [])
    is_changed.clear()
    await settled((await getattr(Jobs(), then)(job_id))["job_id"])
    assert cloud.calls == ["release"]


@virtual_time
async def test_cancelling_a_failed_job_undoes_it_and_does_not_clean_up_again():
    cloud = Cloud()

    @durable
    async def work(job: Job):
        async def fail():
            await job.step("book", cloud.do, "book", undo=lambda _: cloud.do("undo"))
            raise JobError("It broke.")

        await by_stop_reason(job, cloud, fail)

    await Jobs().cancel(job_id := (await ended(work))["job_id"])
    await settled(job_id)
    assert cloud.calls == ["book", "release", "undo"]


@virtual_time
async def test_a_clean_up_that_fails_says_so_and_can_be_retried():
    tries, is_down = [], [True]

    async def release():
        tries.append(now())
        if is_down:
            raise OSError("The cloud is down.")

    @durable
    async def work(job: Job):
        try:
            await job.sleep(1000)
        finally:
            await job.step("release", release, retries=4)

    await reaches(job_id := await start(work), "parked")
    await Jobs().cancel(job_id)
    job = await settled(job_id)
    assert (job["cleanup_error"], len(tries)) == ("OSError: The cloud is down.", 5)
    is_down.clear()
    await Jobs().retry(job_id)
    assert ("cleanup_error" in await settled(job_id), len(tries)) == (False, 6)


@pytest.mark.parametrize(
    ("clean_up", "error"),
    [
        (lambda job: job.step("hang", asyncio.sleep, 1e6), "It took over 300 seconds"),
        (lambda job: asyncio.sleep(1e6), "It took over 300 seconds"),
        (lambda job: job.sleep(1), "job.sleep cannot be used in the clean-up"),
    ],
)
@virtual_time
async def test_a_clean_up_that_hangs_or_waits_is_reported(clean_up, error):
    @durable
    async def work(job: Job):
        try:
            await job.sleep(1000)
        finally:
            if job.stop_reason != "parked":
                await clean_up(job)

    await reaches(job_id := await start(work), "parked")
    await Jobs().cancel(job_id)
    assert error in (await watch(job_id, lambda job: "cleanup_error" in job, 400))["cleanup_error"]


@virtual_time
async def test_a_clean_up_step_can_report_and_attach():
    async def save_log(job):
        job.report(1, 1)
        job.attach(data=b"the log", name="run.log")

    @durable
    async def work(job: Job):
        try:
            await job.sleep(1000)
        finally:
            await job.step("save the log", save_log, job)

    await reaches(job_id := await start(work), "parked")
    await Jobs().cancel(job_id)
    assert (await settled(job_id))["files"] == ["run.log"]
