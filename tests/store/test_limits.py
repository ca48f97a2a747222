"""`concurrency`, `per_tenant` and `hold_slot`, on both databases and in virtual time."""

import asyncio
import re
import threading
from pathlib import Path

import pytest
from support.jobs import first_response, reached, reaches, settled, start, stored_text, watch
from support.talk import Talk, agent_with, responses

from adk_longrun import Job, JobError, Jobs, _engine, configure, long_running
from adk_longrun.testing import MockGemini, call, restart, virtual_time


@pytest.fixture(params=["sqlite", "postgresql", "virtual time"])
def everywhere(request, monkeypatch):
    if request.param == "postgresql":
        monkeypatch.setenv("LONGRUN_DATABASE_URL", request.getfixturevalue("postgres").url)
    if request.param == "virtual time":
        return lambda test: virtual_time(test)()
    return lambda test: asyncio.run(test())


def busy(began, **options):
    """Its jobs run until they are cancelled."""

    async def work(label: str):
        began.append(label)
        await asyncio.Future()

    return long_running(name="busy", check_ins=None, **options)(work)


def at_a_vendor(opened, **options):
    """Its jobs park until a signal, which may make them fail."""

    async def work(label: str, job: Job):
        async def submit():
            opened.append(label)

        await job.step("submit", submit)
        if await job.receive() == "fail":
            raise JobError("The vendor has given up.")

    return long_running(name="vendor", restartable=True, check_ins=None, **options)(work)


def test_one_tenants_backlog_delays_no_other(everywhere):
    async def test():
        began = []
        work = busy(began, concurrency=3, per_tenant=2)
        big = [await start(work, user="big", label=f"big {n}") for n in range(4)]
        await reaches(await start(work, user="small", label="small"), "running")
        last = await start(work, user="third", label="third")

        waiting = await Jobs().get(big[2])
        assert (waiting["waits_for"], {*waiting["slots_held_by"]}) == ("per_tenant", {*big[:2]})
        assert "2 at once for one tenant" in waiting["message"]
        assert (await Jobs().get(last))["waits_for"] == "concurrency"

        await Jobs().cancel(big[0])
        await reaches(last, "running")  # The tenant with the fewest slots goes first.
        await Jobs().cancel(big[1])
        await reaches(big[2], "running")
        assert (await Jobs().get(big[3]))["state"] == "queued"

    everywhere(test)


def test_a_held_slot_counts_what_is_open_at_a_vendor(everywhere):
    async def test():
        opened = []
        work = at_a_vendor(opened, concurrency=3, hold_slot=True)
        ids = [await start(work, label=str(n)) for n in range(6)]
        for job_id in ids[:3]:
            await reaches(job_id, "parked")
        assert sorted(opened) == ["0", "1", "2"]
        for done, following in zip(ids[:3], ids[3:], strict=True):
            assert (await Jobs().get(following))["state"] == "queued"
            await Jobs().signal(done, "ready")
            await reaches(following, "parked")

    everywhere(test)


def test_a_wait_frees_a_slot_that_is_not_held(everywhere):
    async def test():
        work = at_a_vendor([], concurrency=1)
        for job_id in [await start(work, label=str(n)) for n in range(3)]:
            await reaches(job_id, "parked")

    everywhere(test)


@pytest.mark.parametrize("end", ["done", "fail", "cancel", "deadline", "erase", "reassign"])
def test_no_slot_leaks_however_its_job_ends(everywhere, end):
    async def test():
        deadline = 1 if end == "deadline" else None
        work = at_a_vendor([], concurrency=1, hold_slot=True, deadline_seconds=deadline)
        first = await start(work, user="first", label="first")
        await watch(first, lambda job: job["state"] not in ("queued", "running"))
        if end in ("done", "fail"):
            await Jobs().signal(first, end)
        elif end == "cancel":
            await Jobs().cancel(first)
        elif end == "erase":
            await Jobs().erase(app="app", user="first")
        elif end == "reassign":
            await Jobs().reassign("vendor", "elsewhere")
        else:
            await settled(first)
        work = at_a_vendor([], concurrency=1, hold_slot=True)
        await reaches(await start(work, label="second"), "parked")

    everywhere(test)


async def test_no_slot_leaks_if_its_job_is_erased_before_its_thread_stops():
    began, release = threading.Event(), threading.Event()

    @long_running(concurrency=1, name="stubborn")
    def work():
        began.set()
        release.wait(60)

    await start(work, user="first")
    await reached(began)
    await Jobs().erase(app="app", user="first")
    release.set()
    await reaches(await start(work), "done", seconds=30)


@pytest.mark.parametrize("orderly", [True, False])
@virtual_time
async def test_a_slot_is_held_through_a_deploy_and_a_crash(orderly):
    began = []
    work = busy(began, restartable=True, concurrency=1, hold_slot=True)
    for label in ("first", "second"):
        await start(work, label=label)
    await asyncio.sleep(1)
    await restart(orderly=orderly, down_seconds=5)
    await asyncio.sleep(60)
    assert began == ["first", "first"]


def test_a_cancelled_job_leaves_its_queue_at_once(everywhere):
    async def test():
        work = busy([], concurrency=1)
        await reaches(await start(work, label="first"), "running")
        await Jobs().cancel(await start(work, label="second"))
        assert _engine.current().store.agenda()[0] == []

    everywhere(test)


async def test_a_job_that_has_ended_leaves_nothing_in_dbos(job_store):
    @long_running(concurrency=1, name="work")
    async def work():
        pass

    await reaches(job_id := await start(work), "done")
    # Only the id of a place has a hyphen before the job's.
    assert f"-{job_id}" not in stored_text(job_store)


def test_a_limit_for_each_tenant_can_be_added_to_a_backlog(everywhere):
    async def test():
        work = busy([], concurrency=1)
        ids = [await start(work, user=user, label=str(n)) for n, user in enumerate("aabb")]
        await reaches(ids[0], "running")
        work = busy([], concurrency=5, per_tenant=1)
        await reaches(await start(work, user="c", label="new"), "running")
        await reaches(ids[2], "running")
        for second in (ids[1], ids[3]):
            assert (await Jobs().get(second))["state"] == "queued"

    everywhere(test)


def test_a_closure_with_no_name_has_its_limit_in_its_own_process(everywhere):
    async def test():
        @long_running(per_tenant=1, check_ins=None)
        async def work(label: str):
            await asyncio.Future()

        first, second = [await start(work, label=label) for label in "ab"]
        await reaches(first, "running")
        assert (await Jobs().get(second))["waits_for"] == "per_tenant"
        await Jobs().cancel(first)
        await reaches(second, "running")

    everywhere(test)


@virtual_time
async def test_the_model_is_told_that_a_job_waits_for_a_limit():
    work = busy([], per_tenant=1)
    await start(work, label="first")
    response = await first_response(work, label="second")
    assert "1 at once for one tenant (per_tenant)" in response["message"]


def test_the_model_is_told_which_calls_of_one_reply_wait(everywhere):
    async def test():
        configure(enqueue_only=True)  # So that none has a slot yet.
        work = busy([], concurrency=2)
        model = MockGemini([call("work", label=label) for label in "abcde"], then="started")
        events = await Talk(agent_with(model, work)).say_until(
            "go", lambda event: responses([event], "work")
        )
        messages = [response["message"] for response in responses(events, "work")]
        assert messages.count("Started.") == 2
        assert sum("(concurrency)" in message for message in messages) == 3

    everywhere(test)


async def test_the_app_says_whose_tenant_a_call_is(processes):
    configure(tenant=lambda context: context.state["org"])

    @long_running
    def whose(job: Job):
        return job.tenant

    ids = {org: await start(whose, state={"org": org}) for org in ("acme", "zenith")}
    assert (await reaches(ids["acme"], "done"))["result"] == "acme"
    assert [job["job_id"] for job in await Jobs().list(tenant="zenith")] == [ids["zenith"]]
    listed = processes.run("adk-longrun", "jobs", "--all", "--tenant", "acme")
    assert re.findall(r"job-\w+", listed) == [ids["acme"]]


@pytest.mark.parametrize("state", [{}, {"org": None}, {"org": ""}, {"org": ["acme"]}])
@virtual_time
async def test_a_call_with_no_tenant_starts_nothing(state):
    configure(tenant=lambda context: context.state["org"])
    response = await first_response(busy([]), state=state, label="first")
    assert "tenant" in response["error"]
    assert await Jobs().list() == []


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"per_tenant": 0}, "per_tenant must be"),
        ({"per_tenant": 1.5}, "whole number"),
        ({"per_tenant": True}, "per_tenant must be"),
        ({"per_tenant": 3, "concurrency": 2}, "could never be reached"),
        ({"hold_slot": True}, "needs a concurrency"),
        ({"hold_slot": "yes", "concurrency": 2}, "True or False"),
    ],
)
def test_a_bad_limit_is_refused_at_the_definition(options, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        busy([], **options)


LABELS = """
from pathlib import Path
from adk_longrun import JobAgent, long_running

@long_running(concurrency=3, name="printer")
def print_label(label: str):
    with Path("printed").open("a") as log:
        print(label, file=log)

root_agent = JobAgent(name="labels", model="gemini-3.8-flash", tools=[print_label])
"""


async def test_a_worker_with_room_for_one_job_runs_them_in_order(each_database, processes):
    Path("labels").mkdir()
    Path("labels/agent.py").write_text(LABELS)
    configure(enqueue_only=True)

    @long_running(concurrency=3, name="printer")
    def print_label(label: str):
        raise AssertionError

    ids = [await start(print_label, label=str(n)) for n in range(12)]
    processes.start("adk-longrun", "worker", "labels", "--max-jobs", "1")
    await reaches(ids[-1], "done")
    assert Path("printed").read_text().split() == [str(n) for n in range(12)]


async def test_show_names_each_item_of_a_map(processes):
    @long_running(restartable=True, name="work")
    async def work(job: Job):
        return await job.map("study", lambda topic, job: len(topic), ["cats", "dogs"])

    await reaches(job_id := await start(work), "done")
    assert "study[1]: done, item: dogs" in processes.run("adk-longrun", "show", job_id)
