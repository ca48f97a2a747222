"""On default options, check-ins go by how long the function's jobs usually take."""

import asyncio
import random

import pytest
import sqlalchemy as sa
from support.jobs import ended, reaches, start
from support.talk import Talk, agent_with, responses, runner_of, stored

from adk_longrun import CheckIns, Harness, Job, JobError, Jobs, _engine, background, long_running
from adk_longrun._core import clock
from adk_longrun._core.policy import usual_seconds
from adk_longrun.testing import MockGemini, call, restart, virtual_time


async def nap(seconds: float):
    await asyncio.sleep(seconds)


def silent(**options):
    return long_running(name="nap", **options)(nap)


async def story(tool, **args):
    """The number of model calls, and each check-in with the job's age."""
    is_function = hasattr(tool, "__name__")
    name = tool.__name__ if is_function else tool.name
    model = MockGemini(call(name, **args), then="ok")
    agent = agent_with(model, tool) if is_function else agent_with(model, tools=[tool])
    updates = responses(await Talk(agent, session=str(clock.now())).say("go"), name)
    check_ins = [(round(u["elapsed_seconds"]), u["check_in"]) for u in updates if "check_in" in u]
    return len(model.requests), check_ins


async def ages(tool, **args):
    return [age for age, _ in (await story(tool, **args))[1]]


async def learn(tool, **args):
    for _ in range(3):
        await story(tool, **args)


@pytest.mark.parametrize(
    ("seconds", "calls", "at"), [(20, 3, []), (600, 5, [60, 300]), (7200, 7, [60, 300, 1260, 4860])]
)
@virtual_time
async def test_with_no_history_the_first_comes_after_a_minute(seconds, calls, at):
    made, check_ins = await story(silent(), seconds=seconds)
    assert (made, [age for age, _ in check_ins]) == (calls, at)


@pytest.mark.parametrize("seconds", [3, 20, 600, 7200])
@pytest.mark.parametrize("tool", [silent, lambda: background(nap)])
@virtual_time
async def test_a_job_that_takes_its_usual_time_costs_three_calls(tool, seconds):
    await learn(tool := tool(), seconds=seconds)
    assert await story(tool, seconds=seconds) == (3, [])


@virtual_time
async def test_a_short_job_that_hangs_is_noticed_soon_and_the_model_hears_what_is_usual():
    await learn(tool := silent(), seconds=5)
    _, check_ins = await story(tool, seconds=300)
    assert [age for age, _ in check_ins] == [10, 50, 210]
    assert check_ins[0][1]["usual_seconds"] == 7


@pytest.mark.parametrize("options", [{"check_ins": CheckIns()}, {"expected_seconds": 4}])
@virtual_time
async def test_an_authors_own_option_overrules_the_history(options):
    await learn(silent(), seconds=600)
    assert await ages(silent(**options), seconds=40) == [5, 15, 35]


@virtual_time
async def test_only_successful_runs_count():
    @long_running(name="work")
    async def work(seconds: float):
        await asyncio.sleep(seconds)
        raise JobError("It broke.")

    await learn(work, seconds=1)
    assert await ages(work, seconds=70) == [60]


@virtual_time
async def test_time_in_a_queue_or_with_a_person_does_not_count():
    @long_running(name="work", restartable=True, concurrency=1, hold_slot=True)
    async def work(seconds: float, job: Job):
        await job.step("nap", nap, seconds)
        await job.ask("Go on?", expires_seconds=3000, default="yes")

    for job_id in [await start(work, seconds=20) for _ in range(3)]:
        await reaches(job_id, "done", seconds=86400)
    _, check_ins = await story(work, seconds=40)
    assert (check_ins[0][0], check_ins[0][1]["usual_seconds"]) == (33, 30)


@pytest.mark.parametrize("waits_for", ["a slot", "a person"])
@virtual_time
async def test_check_ins_before_the_work_do_not_put_off_the_news_of_a_hang(waits_for):
    @long_running(name="work", restartable=True, concurrency=1)
    async def work(seconds: float, job: Job, asks: bool = False):
        if asks:
            await job.ask("Go on?", expires_seconds=500, default="yes")
        await asyncio.sleep(seconds)

    await learn(work, seconds=100)
    if waits_for == "a slot":
        await start(work, seconds=500)
    model = MockGemini(call("work", seconds=700, asks=waits_for == "a person"), then="ok")
    runner = runner_of(agent_with(model, work))
    async with Harness(runner) as harness:
        await (await harness.open(user_id="u", session_id="s")).send("go")
        await asyncio.sleep(1300)
    updates = responses(await stored(runner), "work")
    after_the_wait = [round(u["elapsed_seconds"]) - 500 for u in updates if "check_in" in u]
    assert after_the_wait[2:] == [132, 612]


@virtual_time
async def test_a_stalled_job_does_not_wait_for_its_usual_time():
    @long_running(name="work", milestones=())
    async def work(stalls: bool, job: Job):
        for done in range(600):
            job.report(done, 600)
            await asyncio.sleep(30 if stalls and done == 20 else 1)

    await learn(work, stalls=False)
    [(age, check_in)] = (await story(work, stalls=True))[1]
    assert (age, check_in["state"]) == (pytest.approx(30, abs=1), "stalled")


@virtual_time
async def test_a_service_that_is_gone_does_not_wait_for_the_usual_time():
    @long_running(name="work", restartable=True)
    async def work(is_down: bool, job: Job):
        began = await job.step("begin", clock.now)

        async def check():
            if is_down and clock.now() < began + 40:
                raise OSError("It is down.")
            return clock.now() > began + 600 or None

        await job.poll(check, every=10)

    await learn(work, is_down=False)
    [(age, check_in)] = (await story(work, is_down=True))[1]
    assert (age, check_in["state"]) == (10, "service_not_answering")


@virtual_time
async def test_a_job_that_no_process_runs_does_not_wait_for_its_usual_time():
    await learn(tool := silent(restartable=True), seconds=600)
    telling = asyncio.create_task(story(tool, seconds=600))
    await asyncio.sleep(100)
    await restart(orderly=False, down_seconds=30)
    age, check_in = (await telling)[1][0]
    assert (age, check_in["state"]) == (110, "worker_gone")


@virtual_time
async def test_a_silent_jobs_time_left_comes_from_its_usual_time():
    await learn(tool := silent(), seconds=20)
    job_id = await start(tool, seconds=20)
    await asyncio.sleep(10)
    assert _engine.current().get.blocking(job_id).eta(clock.now()) == 20


@pytest.mark.parametrize("shortest", [4, 50, 1000])
def test_few_healthy_runs_outlast_the_usual_time(shortest):
    chance = random.Random(shortest)
    lengths = [chance.uniform(shortest, 3 * shortest) for _ in range(1000)]
    late = [lengths[n] > usual_seconds(lengths[max(n - 40, 0) : n]) for n in range(3, 1000)]
    assert sum(late) < 50


def test_the_usual_time_shows_no_single_length():
    assert usual_seconds([100, 100]) is None
    assert {usual_seconds([1, 1, longest]) for longest in range(520, 620)} == {600}


async def test_the_usual_time_is_read_through_an_index(job_store):
    plans = []

    def explain(connection, cursor, statement, values, *_):
        if statement.startswith("SELECT longrun_jobs.worked_seconds"):
            plans.extend(cursor.connection.execute(f"EXPLAIN QUERY PLAN {statement}", values))

    await Jobs().list()
    sa.event.listen(_engine.current().database.engine, "before_cursor_execute", explain)
    await ended(silent(), seconds=0)
    [(*_, plan)] = plans
    assert "USING INDEX ix_longrun_jobs_worked" in plan
