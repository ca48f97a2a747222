"""What a job knows of its caller, and who else may learn it."""

import asyncio
import contextvars

import pytest
from fastapi.openapi.models import APIKey
from google.adk.auth import AuthConfig, AuthCredential
from google.genai import types
from support.jobs import ended, first_response, reaches, start, stored_text
from support.talk import Talk, agent_with, by_hand, calls, finals

from adk_longrun import Job, JobRefused, Jobs, long_running
from adk_longrun.testing import MockGemini, call, virtual_time

TOKEN = "tok-4f9a77c1e0"


def test_a_body_gets_its_caller_and_an_upload_but_no_context_variable(on_each_engine):
    variable = contextvars.ContextVar("variable", default="unset")

    async def prepare(ctx):
        upload = await ctx.load_artifact("data.bin")
        return {"file": upload.inline_data.data, "bytes": ctx.state["plan"]}

    @long_running(prepare=prepare)
    def work(job: Job):
        assert job.context == {"file": b"\xff\x00", "bytes": "gold"}
        return [job.app_name, job.user_id, job.session_id, variable.get()]

    async def test():
        variable.set("the caller's")
        talk = Talk(agent_with(MockGemini(call("work"), then="ok"), work))
        upload = types.Part.from_bytes(data=b"\xff\x00", mime_type="application/octet-stream")
        await talk.runner.artifact_service.save_artifact(
            app_name="app", **talk.ids, filename="data.bin", artifact=upload
        )
        events = await talk.say("go", state_delta={"plan": "gold"})
        assert finals(events, "work")[0]["result"] == ["app", "u", "s", "unset"]

    on_each_engine(test)


@virtual_time
async def test_no_job_starts_if_prepare_raises_or_gives_what_cannot_be_stored():
    def work():
        pass

    for cause, prepare in {
        "KeyError: 'user:token'": lambda ctx: ctx.state["user:token"],
        "it holds a object": lambda ctx: {"client": object()},
        "over the limit of 20,971,520 bytes": lambda ctx: bytes(21 << 20),
    }.items():
        assert cause in (await first_response(long_running(prepare=prepare)(work)))["error"]
    assert await Jobs().list() == []


@virtual_time
async def test_the_job_starts_only_after_the_user_has_signed_in():
    scheme = APIKey.model_validate({"in": "header", "name": "x-key"})
    config = AuthConfig(auth_scheme=scheme, credential_key="vendor")

    def prepare(ctx):
        if credential := ctx.get_auth_response(config):
            return {"key": credential.api_key}
        return ctx.request_credential(config)

    @long_running(prepare=prepare)
    async def work(job: Job):
        return job.context == {"key": TOKEN}

    talk = Talk(agent_with(MockGemini(call("work"), then="ok"), work))
    [request] = calls(await talk.say("go"), "adk_request_credential")
    assert await Jobs().list() == []
    signed_in = config.model_copy(
        update={"exchanged_auth_credential": AuthCredential(auth_type="apiKey", api_key=TOKEN)}
    )
    answer = by_hand(request.id, request.name, signed_in.model_dump(mode="json", by_alias=True))
    assert finals(await talk.say(answer), "work")[0]["result"] is True


@virtual_time
async def test_calls_join_only_if_their_contexts_are_equal():
    @long_running(prepare=lambda ctx: ctx.state["token"])
    async def work():
        await asyncio.sleep(100)

    ids = [await start(work, session="s", state={"token": token}) for token in "aab"]
    assert (ids[0] == ids[1], ids[0] == ids[2]) == (True, False)


@pytest.mark.parametrize("end", ["done", "cancelled", "failed"])
async def test_the_context_is_shown_nowhere_and_is_erased_unless_a_retry_needs_it(
    end, job_store, caplog
):
    caplog.set_level("INFO", "adk_longrun")

    @long_running(restartable=True, name="work", prepare=lambda ctx: {"token": TOKEN})
    async def work(job: Job):
        job.log(f"using {job.context['token']}")
        job.report(1, message=f"using {job.context['token']}")
        if await job.receive() == "failed":
            raise OSError(f"{job.context['token']} was refused")

    parked = await reaches(job_id := await start(work), "parked")
    assert TOKEN in stored_text(job_store)
    await (Jobs().cancel(job_id) if end == "cancelled" else Jobs().signal(job_id, end))
    assert TOKEN not in f"{parked}{await reaches(job_id, end)}{caplog.text}"
    assert (TOKEN in stored_text(job_store)) == (end == "failed")


async def test_erase_stops_and_deletes_one_users_jobs_and_nobody_elses(job_store):
    undone = []

    @long_running(restartable=True, name="work", prepare=lambda ctx: f"context of {ctx.user_id}")
    async def work(note: str, job: Job):
        await job.step("submit", str, note, undo=undone.append)
        await job.receive()

    for user in ("alice", "bob"):
        await reaches(await start(work, user=user, note=f"note of {user}"), "parked")
    assert await Jobs().erase(app="app", user="alice", session="another") == 0
    assert await Jobs().erase(app="app", user="alice") == 1
    assert ([job["user"] for job in await Jobs().list()], undone) == (["bob"], ["note of alice"])
    assert "alice" not in stored_text(job_store)


@virtual_time
async def test_erase_keeps_a_job_whose_undo_is_not_over_until_it_is_asked_again():
    @long_running(restartable=True, name="work")
    async def work(job: Job):
        await job.step("submit", int, "600", undo=asyncio.sleep)
        await job.receive()

    await reaches(job_id := await start(work), "parked")
    with pytest.raises(JobRefused, match=f"not undone or cleaned up yet: {job_id}"):
        await Jobs().erase(app="app", user="u")
    assert (await Jobs().erase(app="app", user="u"), await Jobs().list()) == (1, [])


@virtual_time
async def test_list_filters_by_state_user_function_and_age():
    @long_running
    async def quick():
        pass

    @long_running(concurrency=1)
    async def slow():
        await asyncio.sleep(1000)

    old = (await ended(quick, user="alice"))["job_id"]
    await asyncio.sleep(100)
    running, queued = [await start(slow, user=user) for user in ("alice", "bob")]
    await reaches(running, "running")
    for filters, expected in [
        ({"state": "queued"}, [queued]),
        ({"user": "alice"}, [old, running]),
        ({"function": "quick"}, [old]),
        ({"older_than_seconds": 50}, [old]),
        ({"newer_than_seconds": 50, "user": "alice"}, [running]),
        ({"app": "another"}, []),
    ]:
        assert {job["job_id"] for job in await Jobs().list(**filters)} == set(expected)
    assert (await Jobs().get(queued))["slots_held_by"] == [running]
    assert (await Jobs().prune(0), await Jobs().prune(0, abandoned=True)) == (0, 1)


@virtual_time
async def test_only_what_is_secret_in_the_context_is_masked_and_in_each_form():
    shown = {"author": "Alice Smith", "keywords": ["budget"], "s3_key": "reports/q3.csv"}
    secret = {
        "headers": {"Authorization": "Bearer tok-111"},
        "apiKey": b"key-222",
        "password": "a\\b'cde",
    }

    @long_running(prepare=lambda ctx: shown | secret)
    async def work(job: Job):
        job.log(f"{list(shown.values())} tok-111 key-222 {secret['password']!r}")

    assert (await ended(work))["log"] == f'{list(shown.values())} *** *** "***"'
