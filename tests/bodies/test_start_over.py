"""`job.start_over`: the same job, with an empty journal."""

import asyncio
import os
from pathlib import Path

import pytest
import sqlalchemy as sa
from pydantic import SecretStr
from support.jobs import durable, ended, reaches, start, undone, watch
from support.talk import Talk, agent_with, finals

from adk_longrun import Job, JobRefused, Jobs, _engine, long_running
from adk_longrun._store.tables import blobs, jobs, journal
from adk_longrun.testing import MockGemini, call, restart, virtual_time


def test_each_round_has_its_own_steps_arguments_and_id(on_each_engine):
    seen = []

    @long_running(prepare=lambda ctx: "context")
    async def work(job: Job, key: SecretStr, left: int = 2, label: str = "x"):
        seen.append(await job.step("look", lambda: job.id))
        if left:
            job.start_over(left=left - 1, **({"key": "renewed"} if left == 1 else {}))
        return key.get_secret_value(), label, job.context

    async def test():
        job = await ended(work, key="first", label="kept")
        assert job["result"] == ["renewed", "kept", "context"]
        assert job["args"] == {"key": "**********", "left": 0, "label": "kept"}
        assert (len(set(seen)), seen[0], job["attempts"]) == (3, job["job_id"], 1)
        assert (await Jobs().get(seen[2]))["job_id"] == job["job_id"]

    on_each_engine(test)


async def test_a_sync_body_starts_over_even_if_it_swallows_everything():
    @long_running
    def work(job: Job, left: int = 2):
        try:
            return job.start_over(left=left - 1) if left else "the end"
        except BaseException:
            return "swallowed"

    assert (await ended(work))["result"] == "the end"


@virtual_time
async def test_an_endless_loop_neither_grows_nor_replays_more_nor_runs_out_of_attempts():
    passes = []

    @durable
    async def work(job: Job, number: int = 100):
        passes.append(number)
        await job.step(f"look {number}", asyncio.sleep, 2)
        await job.sleep(8)
        job.start_over(number=number + 1)

    def size():
        rows = _engine.current().store.database.rows
        counts = [len(rows(sa.select(table))) for table in (blobs, journal)]
        return (
            counts,
            len(_engine.current().get.blocking(job_id).history),
            len(rows(sa.select(jobs))),
        )

    job_id = await start(work)
    await asyncio.sleep(105)
    early = size()
    await asyncio.sleep(1000)
    assert (size(), len(passes)) == (early, 221)
    for _ in range(5):
        await reaches(job_id, "running")
        await restart()
        await asyncio.sleep(3)
        await watch(job_id, lambda job: job["state"] == "parked")
        await asyncio.sleep(7.5)
    assert (await Jobs().get(job_id))["status"] == "in-progress"


@virtual_time
async def test_a_cancel_undoes_only_this_rounds_steps():
    withdrawn = []

    @durable
    async def work(job: Job, number: int = 0):
        await job.step("order", int, number, undo=withdrawn.append)
        await job.sleep(100)
        job.start_over(number=number + 1)

    job_id = await start(work)
    await asyncio.sleep(250)
    await Jobs().cancel(job_id)
    await undone(job_id)
    assert withdrawn == [2]


@virtual_time
async def test_an_answer_to_one_rounds_question_does_not_reach_the_next():
    @durable
    async def work(job: Job):
        await job.ask("Again?")
        job.start_over()

    first = await reaches(job_id := await start(work), "pending")
    await Jobs().resolve(job_id, "yes", first["question_id"])
    await asyncio.sleep(1)
    with pytest.raises(JobRefused, match="asks question"):
        await Jobs().resolve(job_id, "yes", first["question_id"])


@virtual_time
async def test_a_later_round_attaches_the_file_as_it_is_then():
    @durable
    async def work(job: Job, again: bool = True):
        job.attach("report.txt")
        if again:
            Path("report.txt").write_text("new")
            os.utime("report.txt", (0, 0))
            job.start_over(again=False)

    Path("report.txt").write_text("old")
    talk = Talk(agent_with(MockGemini(call("work"), then="ok"), work))
    assert finals(await talk.say("go"), "work")
    file = await talk.runner.artifact_service.load_artifact(
        app_name="app", **talk.ids, filename="report.txt"
    )
    assert file.inline_data.data == b"new"


@virtual_time
async def test_arguments_are_checked_at_the_call():
    @durable
    async def work(job: Job, number: int = 0):
        job.start_over(numbr=1)

    assert "numbr: no such argument" in (await ended(work))["error"]


@virtual_time
async def test_the_model_neither_sees_nor_sets_a_parameter_with_an_underscore():
    @durable
    async def work(name: str, job: Job, _seen: tuple[int, ...] = ()):
        return _seen or job.start_over(_seen=(1, 2))

    model = MockGemini(call("work", name="x", _seen=[7]), then="ok")
    assert finals(await Talk(agent_with(model, work)).say("go"), "work")[0]["result"] == [1, 2]
    assert "_seen" not in model.requests[0].config.model_dump_json()
    assert (await Jobs().list())[0]["args"] == {"name": "x"}
