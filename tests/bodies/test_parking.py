"""The waits that park a job: sleep, poll, receive and ask."""

import asyncio
import sqlite3
from contextlib import closing, suppress
from unittest.mock import Mock

import pytest
from support.jobs import durable, ended, history, reaches, start, watch
from support.talk import Talk, agent_with, check_ins, now

from adk_longrun import (
    CheckIns,
    InvalidAnswer,
    Job,
    JobError,
    JobNotFound,
    JobRefused,
    Jobs,
    configure,
    long_running,
)
from adk_longrun.testing import MockGemini, call, restart, virtual_time


@virtual_time
async def test_a_long_sleep_parks_and_keeps_its_time_across_a_restart():
    unwound = []

    @durable
    async def work(seconds: float, job: Job):
        try:
            await job.sleep(seconds)
        finally:
            unwound.append(job.stop_reason)

    began, job_id = now(), await start(work, seconds=1000)
    await asyncio.sleep(400)
    await restart(down_seconds=100)
    job = await reaches(job_id, "done", seconds=900)
    assert (round(job["elapsed_seconds"]), now() - began < 1010) == (1000, True)
    assert (unwound, job["attempts"]) == (["parked", None], 1)
    assert "parked" not in history(await ended(work, seconds=2))


def test_a_parked_job_holds_no_slot_and_a_signal_wakes_it(on_each_engine):
    @long_running(restartable=True, name="work", concurrency=1)
    async def work(job: Job):
        return await job.receive()

    async def test():
        jobs = [await start(work) for _ in range(3)]
        for job_id in jobs:
            await reaches(job_id, "parked")
        for count, job_id in enumerate(jobs):
            await Jobs().signal(job_id, count)
        assert [(await reaches(each, "done"))["result"] for each in jobs] == [0, 1, 2]

    on_each_engine(test)


@virtual_time
async def test_a_body_cannot_swallow_its_parking():
    @durable
    async def work(how: str, job: Job):
        if how == "gather":
            return await asyncio.gather(job.receive(), return_exceptions=True)
        if how == "group":
            async with asyncio.TaskGroup() as group:
                task = group.create_task(job.receive())
            return [task.result()]
        with suppress(BaseException):
            return [await job.receive()]
        return "too early"

    for how in ("gather", "group", "except"):
        await reaches(job_id := await start(work, how=how), "parked")
        await Jobs().signal(job_id, "data")
        assert (await reaches(job_id, "done"))["result"] == ["data"]


@virtual_time
async def test_a_replay_that_comes_to_another_wait_fails_clearly():
    runs = []

    @durable
    async def work(job: Job):
        runs.append(job.id)
        await (job.sleep(10) if len(runs) == 1 else job.receive())

    assert "comes to receive #1, where it had come to sleep #1" in (await ended(work))["error"]


@virtual_time
async def test_a_poll_outlasts_errors_and_a_signal_makes_it_check_now():
    checks, answers = [], [None, OSError("refused"), None, None, 0]

    async def check(ticket):
        checks.append((ticket, round(now() - began)))
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    @durable
    async def work(job: Job):
        return [await job.poll(check, "t", every=60), await job.receive()]

    began = now()
    job_id = await start(work)
    await asyncio.sleep(130)
    await Jobs().signal(job_id, "kept for receive")
    job = await reaches(job_id, "done", seconds=100)
    assert (job["result"], job["log"]) == (
        [0, "kept for receive"],
        "A check failed. OSError: refused",
    )
    assert checks == [("t", at) for at in (0, 60, 120, 130, 190)]


@virtual_time
async def test_a_job_error_from_a_check_fails_the_job():
    async def check():
        raise JobError("The service has forgotten the task.")

    @durable
    async def work(job: Job):
        await job.poll(check)

    assert (await ended(work))["error"] == "The service has forgotten the task."


@virtual_time
async def test_a_check_in_tells_not_yet_from_no_answer_and_checks_cost_no_model_call():
    async def check():
        if 100 < now() - began < 200:
            raise ConnectionError("refused")
        return "ready" if now() - began > 250 else None

    @long_running(restartable=True, name="work", check_ins=CheckIns(every=90, backoff=1))
    async def work(job: Job):
        return await job.poll(check, every=5)

    began, model = now(), MockGemini(call("work"), then="ok")
    events = await Talk(agent_with(model, work)).say("go")
    said = [each["check_in"] for each in check_ins(events, "work")]
    assert [(each["state"], each.get("last_error")) for each in said] == [
        ("waiting_for_service", None),
        ("service_not_answering", "ConnectionError: refused"),
    ]
    assert len(model.requests) == 5


async def test_a_poll_that_finds_nothing_does_not_grow_the_store(job_store):
    checks = []

    @long_running(
        restartable=True, name="work", check_ins=None, concurrency=1
    )  # So each check is queued.
    async def work(job: Job):
        await job.poll(lambda: checks.append(1), every=1000)

    def size():
        with closing(sqlite3.connect(job_store)) as database:
            tables = ("longrun_jobs", "longrun_journal", "longrun_blobs", "workflow_status")
            return [database.execute(f"SELECT count(*) FROM {each}").fetchone() for each in tables]

    job_id = await start(work)
    for count in range(1, 6):
        job = await watch(job_id, lambda job, n=count: (job["state"], len(checks)) == ("parked", n))
        await Jobs().signal(job_id)
    assert history(job) == ["queued", "running", "parked"]
    await watch(job_id, lambda job: size() == [(1,), (1,), (1,), (0,)])


@virtual_time
async def test_signals_may_come_early_late_or_for_no_job_and_have_limits():
    @durable
    async def work(job: Job):
        await job.sleep(100)
        heard = [await job.receive() for _ in range(100)]
        try:
            await job.receive(expires_seconds=50)
        except TimeoutError as error:
            await job.sleep(10)
            return [heard, str(error)]

    job_id = await start(work)
    with pytest.raises(JobRefused, match="the limit is 65,536"):
        await Jobs().signal(job_id, "x" * 70_000)
    for count in range(100):
        await Jobs().signal(job_id, count)
    with pytest.raises(JobRefused, match="100 unread signals"):
        await Jobs().signal(job_id, "too many")
    job = await reaches(job_id, "done", seconds=500)
    assert job["result"] == [list(range(100)), "No signal came within 50 seconds."]
    assert await Jobs().signal(job_id, "late") == job
    with pytest.raises(JobNotFound):
        await Jobs().signal("job-000000000000")


@virtual_time
async def test_the_callback_url_survives_replays_and_stays_out_of_logs_and_errors(caplog):
    configure(public_url="https://app.example/agent/")
    urls = []

    @durable
    async def work(job: Job):
        urls.append(job.callback_url)
        await job.sleep(10)
        job.log(f"posting {job.callback_url}")
        raise OSError(f"bad hook {job.callback_url}")

    job = await ended(work)
    prefix, _, token = urls[0].rpartition("/")
    assert (prefix, urls) == ("https://app.example/agent/callbacks", [urls[0]] * 2)
    assert job["log"] == f"posting {prefix}/***"
    assert token not in str(job) + caplog.text


def test_a_job_can_ask_twice_and_an_answer_to_an_earlier_question_is_refused(on_each_engine):
    @durable
    async def work(job: Job):
        return [await job.ask("Publish?", choices=["yes", "no"]), await job.ask("Title?")]

    async def test():
        first = await reaches(job_id := await start(work), "pending")
        assert (first["message"], first["choices"]) == ("Publish?", ["yes", "no"])
        with pytest.raises(InvalidAnswer):
            await Jobs().resolve(job_id, "perhaps")
        await Jobs().resolve(job_id, "YES", first["question_id"])
        await watch(job_id, lambda job: job["message"] == "Title?")
        with pytest.raises(JobRefused, match="asks question q2 now"):
            await Jobs().resolve(job_id, "no", first["question_id"])
        await Jobs().resolve(job_id, {"any": "json"})
        job = await reaches(job_id, "done")
        assert job["result"] == ["yes", {"any": "json"}]
        assert [step["answered_by"] for step in job["steps"]] == ["operator"] * 2

    on_each_engine(test)


@virtual_time
async def test_an_unanswered_question_gives_its_default_or_raises():
    @durable
    async def work(job: Job):
        job.log(await job.ask("First?", expires_seconds=60, default="no"))
        await job.ask("Second?", expires_seconds=1)

    job = await ended(work)
    assert (job["log"], job["error"]) == ("no", "TimeoutError: Nobody answered within 1 seconds.")


@virtual_time
async def test_a_signal_for_a_failed_job_goes_to_its_retry():
    @durable
    async def work(job: Job):
        return await job.receive(expires_seconds=60)

    failed = (await ended(work))["job_id"]
    again = (await Jobs().retry(failed))["job_id"]
    await Jobs().signal(failed, "late")
    assert (await reaches(again, "done"))["result"] == "late"


@virtual_time
async def test_an_answer_is_never_applied_to_another_question():
    prices, paid = [10, 1000, 5000], []

    @durable
    async def work(job: Job):
        price = prices.pop(0)
        await job.ask(f"Pay ${price}?")
        paid.append(price)

    await reaches(job_id := await start(work), "pending")
    await Jobs().resolve(job_id, "yes")
    await watch(job_id, lambda job: job["message"] == "Pay $1000?")
    await Jobs().resolve(job_id, "yes")
    assert "it has asked again once already" in (await reaches(job_id, "failed"))["error"]
    assert paid == []


async def test_a_callback_url_needs_the_public_url_except_in_virtual_time():
    @durable
    async def work(job: Job):
        return job.callback_url[:20]

    assert "needs LONGRUN_PUBLIC_URL" in (await ended(work))["error"]
    virtual = await asyncio.to_thread(virtual_time(ended), work)
    assert virtual["result"] == "https://job.invalid/"


@virtual_time
async def test_a_polls_checks_are_not_counted_as_waits_in_the_queue(monkeypatch):
    monkeypatch.setattr("adk_longrun._execution.telemetry._wait", histogram := Mock())
    answers = ["ready", None, None, None]

    async def check():
        return answers.pop()

    @durable
    async def work(job: Job):
        return await job.poll(check, every=10)

    assert (await ended(work))["result"] == "ready"
    assert histogram.record.call_count == 1
