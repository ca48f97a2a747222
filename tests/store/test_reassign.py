"""`reassign` hands jobs to a function of another name."""

import pytest
from support.commands import command
from support.jobs import ended, first_response, history, reaches, start, watch

from adk_longrun import Job, JobError, JobRefused, Jobs, _engine, configure, long_running
from adk_longrun.testing import virtual_time


def version(name, **options):
    @long_running(restartable=True, name=name, check_ins=None, **options)
    async def publish(job: Job, asks: bool = False, fails: bool = False):
        drafted = await job.step("draft", lambda: name)
        if asks:
            await job.ask("Publish?")
        if fails and name == "old":
            raise JobError("It broke.")
        return f"drafted by {drafted}, published by {name}"

    return publish


@virtual_time
async def test_open_and_failed_jobs_go_on_in_the_new_function_with_their_steps():
    old, other, _ = map(version, ["old", "other", "new"])
    done, failed = await ended(old), await ended(old, fails=True)
    waiting, others = await start(old, asks=True), await start(other, asks=True)
    for job_id in (waiting, others):
        await reaches(job_id, "pending")

    assert await Jobs().reassign("old", "new") == 2
    assert await Jobs().reassign("old", "new") == 0
    await Jobs().resolve(waiting, "yes")
    retried = await Jobs().retry(failed["job_id"])
    for job_id in (waiting, retried["job_id"]):
        assert (await reaches(job_id))["result"] == "drafted by old, published by new"
    assert "reassigned to new" in history(await Jobs().get(waiting))
    untouched = [await Jobs().get(job_id) for job_id in (done["job_id"], others)]
    assert [job["function"] for job in untouched] == ["old", "other"]


@pytest.mark.parametrize("concurrency", [None, 1])
async def test_the_command_frees_a_job_that_is_queued_under_a_name_that_is_gone(
    each_database, concurrency
):
    configure(enqueue_only=True)
    job_id = await start(version("old", concurrency=concurrency))
    await watch(job_id, lambda job: "adk-longrun reassign old NEW_NAME" in job["message"])
    assert await command("reassign", "old", "new") == "Handed 1 job to new.\n"

    _engine.close()
    configure(enqueue_only=False)
    await ended(version("new", concurrency=concurrency))
    assert (await reaches(job_id))["result"] == "drafted by new, published by new"


async def test_the_command_says_when_it_finds_nothing_or_the_name_will_not_do():
    await reaches(job_id := await start(version("old"), asks=True), "pending")
    assert "No open or failed job" in await command("reassign", "publish", "new", code=1)
    for name in ("", "x" * 201, "two\nlines"):
        assert "printable characters" in await command("reassign", "old", name, code=2)
    assert (await Jobs().get(job_id))["function"] == "old"


@virtual_time
async def test_a_failed_job_of_an_unnamed_closure_is_retried_under_its_new_name():
    def broken():
        raise JobError("It broke.")

    failed = await ended(long_running(broken))
    long_running(name="mended")(lambda: "whole")
    assert await Jobs().reassign(failed["function"], "mended") == 1
    retried = await Jobs().retry(failed["job_id"])
    assert (await reaches(retried["job_id"]))["result"] == "whole"


@virtual_time
async def test_a_conversation_cannot_reassign():
    async def hand_over(tool_context):
        with pytest.raises(JobRefused, match="Only an operator"):
            await Jobs(tool_context).reassign("old", "new")
        return {"refused": True}

    assert await first_response("hand_over", toolset=hand_over) == {"refused": True}
