"""Steps: stored values, retries, replays and undo."""

import asyncio
import threading
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import pytest
from pydantic import BaseModel, SecretStr
from support.jobs import durable, ended, history, reached, reaches, start, undone, watch
from support.talk import Talk, agent_with, now

from adk_longrun import Job, JobError, JobRefused, Jobs, _engine, long_running
from adk_longrun.testing import MockGemini, call, restart, virtual_time


class Calls(list):
    """Makes step functions that note their calls."""

    def sync(self, name, value=None):
        return lambda *args: self.append((name, *args) if args else name) or value or name

    def slow(self, name, seconds):
        async def step():
            self.append(name)
            await asyncio.sleep(seconds)
            return name

        return step


@virtual_time
async def test_a_restart_repeats_only_the_step_that_was_under_way():
    calls = Calls()

    @durable
    async def work(job: Job):
        job.log("begun")
        job.report(1, 10)
        first = await job.step("first", calls.sync("first"))
        job.log("first is done")
        job.report(6, 10)
        return [first, await job.step("second", calls.slow("second", 100))]

    job_id = await start(work)
    await watch(job_id, lambda job: job["progress"] == "60%")
    await restart()
    for _ in range(20):
        assert (await Jobs().get(job_id))["progress"] == "60%"
        await asyncio.sleep(0.1)
    job = await reaches(job_id, "done", seconds=200)
    assert (job["result"], calls) == (["first", "second"], ["first", "second", "second"])
    assert (job["log"], job["restarts"], job["attempts"]) == ("begun\nfirst is done", 1, 2)


@virtual_time
async def test_a_step_that_runs_again_does_not_take_the_progress_backwards():
    @durable
    async def work(job: Job):
        async def count():
            for done in range(100):
                job.report(done, 100)
                job.log(f"row {done}")
                await asyncio.sleep(1)

        await job.step("count", count)

    job_id, seen = await start(work), []
    await asyncio.sleep(40.8)
    await restart()
    while (job := await Jobs().get(job_id))["state"] != "done":
        seen.append(int(job["progress"][:-1]))
        await asyncio.sleep(1)
    assert (seen[0], seen[-1], seen) == (40, 99, sorted(seen))
    assert job["log"].splitlines() == [f"row {done}" for done in range(100)]


class Order(BaseModel):
    day: date
    key: SecretStr


@dataclass
class Price:
    amount: Decimal


def an_order() -> Order:
    return Order(day=date(2031, 2, 3), key="hunter2")


def prices() -> dict[int, tuple[Price, ...]]:
    return {1: (Price(Decimal("1.10")),)}


def raw() -> bytes:
    return b"\xff\x00"


def unannotated():
    return {"pair": (1, 2), "day": date(2031, 2, 3)}


@virtual_time
async def test_a_value_has_the_same_type_on_the_first_run_and_on_a_replay():
    runs = []

    @durable
    async def work(job: Job):
        functions = (an_order, prices, raw, unannotated)
        runs.append([await job.step(each.__name__, each) for each in functions])
        await job.sleep(60)

    assert (await ended(work))["state"] == "done"
    assert runs == [[an_order(), prices(), raw(), {"pair": [1, 2], "day": "2031-02-03"}]] * 2


class Flaky(ConnectionError):
    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code, self.socket = code, object()


@virtual_time
async def test_retries_back_off_and_the_last_error_is_raised_again_on_a_replay():
    tries, caught = [], []

    async def flaky():
        tries.append(now())
        raise Flaky(503)

    @durable
    async def work(job: Job):
        try:
            await job.step("call", flaky, retries=4)
        except Flaky as error:
            caught.append((str(error), vars(error)))
        await job.sleep(60)

    job = await ended(work)
    assert [round(later - at) for at, later in pairwise(tries)] == [1, 2, 4, 8]
    assert caught == [("code 503", {"code": 503})] * 2
    assert history(job).count("parked") == 3
    assert job["log"].count("Trying again") == 4


@virtual_time
async def test_an_error_whose_words_need_what_is_not_json_is_still_caught_and_read():
    class Refused(Exception):
        def __init__(self, why):
            self.reply = type("Reply", (), {"text": why})

        def __str__(self):
            return self.reply.text

    async def call():
        raise Refused("over quota")

    @durable
    async def work(job: Job):
        with pytest.raises(Refused, match="over quota") as raised:
            await job.step("call", call)
        await job.sleep(60)
        raise raised.value

    assert (await ended(work))["error"].endswith("Refused: over quota")


@virtual_time
async def test_a_job_error_is_not_retried_and_a_job_that_cannot_restart_retries_in_place():
    tries = []

    async def step(error):
        tries.append(error)
        raise {"refused": JobError, "flaky": OSError}[error]("no")

    @long_running
    async def work(error: str, job: Job):
        await job.step("call", step, error, retries=3)

    assert (await ended(work, error="refused"))["error"] == "no"
    assert "parked" not in history(await ended(work, error="flaky"))
    assert tries == ["refused", *["flaky"] * 4]


@virtual_time
async def test_a_step_that_may_not_repeat_fails_the_job_when_it_is_cut_off():
    calls = Calls()

    @durable
    async def work(job: Job):
        try:
            await job.step("pay", calls.slow("pay", 100), repeat=False)
        except Exception:
            return "caught"

    job_id = await start(work)
    await asyncio.sleep(1)
    await restart()
    assert "'pay' was interrupted" in (await reaches(job_id, "failed"))["error"]
    assert calls == ["pay"]


@virtual_time
async def test_only_crashes_use_up_attempts():
    @long_running(restartable=True, name="work", max_attempts=2)
    async def work(job: Job):
        try:
            await asyncio.Future()
        finally:
            reasons.append(job.stop_reason)

    job_id, reasons = await start(work), []
    for orderly in (True, True, True, False, False):
        await asyncio.sleep(1)
        await restart(orderly=orderly)
    assert "interrupted 2 times" in (await reaches(job_id, "failed"))["error"]
    assert reasons == ["parked"] * 5


@pytest.mark.parametrize("how", ["cancel", "deadline"])
@pytest.mark.parametrize("where", ["running", "parked"])
def test_finished_steps_are_undone_last_first_and_nothing_new_runs(on_each_engine, how, where):
    calls, is_open = Calls(), []

    @long_running(restartable=True, name="work", deadline_seconds=3 if how == "deadline" else None)
    async def work(job: Job):
        is_open.append(True)
        try:
            for name in ("flight", "hotel"):
                undo = calls.sync("undo")
                await job.step(name, calls.sync(name), undo=lambda it, u=undo: u(it, *is_open))
            job.log("booked")
            await (job.sleep(600) if where == "parked" else asyncio.Future())
            await job.step("pay", calls.sync("pay"))
        finally:
            is_open.clear()

    async def test():
        job_id = await start(work)
        await watch(job_id, lambda job: job["state"] == where and job.get("log"))
        if how == "cancel":
            await Jobs().cancel(job_id)
        job = await undone(job_id, 60)
        assert calls == ["flight", "hotel", ("undo", "hotel", True), ("undo", "flight", True)]
        assert [step["state"] for step in job["steps"][:2]] == ["undone"] * 2
        assert (job["undo"], job["log"]) == ("done", "booked")

    on_each_engine(test)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_step_that_finishes_after_the_cancel_is_undone_too(on_each_engine, kind):
    calls, began, release = Calls(), threading.Event(), threading.Event()

    def submit():
        began.set()
        return release.wait(30) and "ticket"

    async def submit_async():
        began.set()
        await reached(release)
        return "ticket"

    @durable
    async def work(job: Job):
        await job.step(
            "submit", submit if kind == "sync" else submit_async, undo=calls.sync("undo")
        )
        calls.append("went on")

    async def test():
        job_id = await start(work)
        await reached(began)
        await Jobs().cancel(job_id)
        release.set()
        await undone(job_id, 60)
        assert calls == [("undo", "ticket")]

    on_each_engine(test)


@virtual_time
async def test_undo_is_retried_survives_a_restart_and_has_its_failure_recorded(caplog):
    calls = Calls()

    async def undo(name):
        calls.append(name)
        if name == "a" or (name == "b" and calls.count("b") < 3):
            raise OSError("The service is down.")

    @durable
    async def work(job: Job):
        for name in "abc":
            await job.step(name, str, name, undo=undo)
        await job.receive()

    await reaches(job_id := await start(work), "parked")
    await Jobs().cancel(job_id)
    await restart(down_seconds=30)
    job = await undone(job_id)
    assert "".join(calls) == "cbbb" + "a" * 8
    assert history(job)[-1] == "undo failed: a: OSError: The service is down."
    assert [step["state"] for step in job["steps"][:3]] == ["done", "undone", "undone"]
    assert "undo failed" in caplog.text


@virtual_time
async def test_steps_may_run_side_by_side_and_a_wait_parks_only_after_them():
    calls = Calls()

    @durable
    async def work(job: Job):
        steps = [job.step(name, calls.slow(name, 20), undo=calls.sync("undo")) for name in "ab"]
        await asyncio.gather(*steps, job.sleep(1000))

    await reaches(job_id := await start(work), "parked")
    await Jobs().cancel(job_id)
    await undone(job_id)
    assert calls == ["a", "b", ("undo", "b"), ("undo", "a")]


@virtual_time
async def test_a_retry_keeps_the_finished_steps_and_answers_but_not_what_was_undone():
    calls = Calls()

    @long_running(
        restartable=True, name="work", deadline_seconds=100, prepare=lambda ctx: "context"
    )
    async def work(size: int, job: Job):
        await job.step("read", calls.sync("read"))
        answer = await job.ask("Go on?")
        await job.step("submit", calls.sync("submit"), undo=calls.sync("undo"))
        await job.sleep(10)
        await job.step("fetch", calls.slow("fetch", 1 if "fetch" in calls else 500))
        return [size, answer, job.context]

    await reaches(job_id := await start(work, size=3), "pending")
    with pytest.raises(JobRefused, match="Only a failed job"):
        await Jobs().retry(job_id)
    await Jobs().resolve(job_id, "yes")
    await undone(job_id)
    began, again = now(), await Jobs().retry(job_id)
    job = await reaches(again["job_id"], "done")
    assert (job["result"], job["retry_of"]) == ([3, "yes", "context"], job_id)
    assert calls == ["read", "submit", "fetch", ("undo", "submit"), "submit", "fetch"]
    assert now() - began > 10
    with pytest.raises(JobRefused, match="retried already"):
        await Jobs().retry(job_id)


def a_lock() -> threading.Event:
    raise AssertionError("It must be refused before it runs.")


def not_a_number() -> int:
    return "many"


async def nested(job):
    await job.sleep(1)


async def twice(job):
    for _ in range(2):
        await job.step("fetch", str)


async def big_steps(job):
    for count in range(17):
        await job.step(str(count), lambda: "x" * 1_000_000)


async def endless(job):
    for count in range(10_001):
        await job.step(str(count), asyncio.sleep, 0)


MISUSES = {
    "Two steps are named 'fetch'": twice,
    "one wait at a time": lambda job: asyncio.gather(job.sleep(1), job.sleep(1)),
    "cannot be used inside a step": lambda job: job.step("outer", nested, job),
    "not a call of it": lambda job: job.step("a", asyncio.sleep(0)),
    "A step's name must be": lambda job: job.step(str, "a"),
    "Event, which cannot be stored": lambda job: job.step("a", a_lock),
    "does not fit its annotation": lambda job: job.step("a", not_a_number),
    "too many positional arguments": lambda job: job.poll(lambda: None, "ticket"),
    "is not JSON": lambda job: job.step("a", object),
    "the limit is 1,048,576": lambda job: job.step("a", lambda: "x" * (2 << 20)),
    "steps hold over 16,777,216 bytes": big_steps,
    "the limit is 65,536": lambda job: job.set_state("key", "x" * 70_000),
    "1 to 16,000 characters": lambda job: job.ask("x" * 16_001),
}


@virtual_time
async def test_misuse_and_limits_fail_the_job_and_say_what_to_change():
    @durable
    async def work(cause: str, job: Job):
        await MISUSES[cause](job)

    @long_running
    async def not_restartable(undo: bool, job: Job):
        await (job.step("a", str, undo=print) if undo else job.sleep(1))

    @durable
    def sync(job: Job):
        job.sleep(1)

    for cause in MISUSES:
        assert cause in (await ended(work, cause=cause))["error"]
    for undo in (True, False):
        assert "needs restartable=True" in (await ended(not_restartable, undo=undo))["error"]
    assert "`async def`" in (await ended(sync))["error"]


async def test_a_bare_job_serves_to_test_a_body_with_steps():
    @durable
    async def work(job: Job):
        job.log("hello")
        job.set_state("key", 1)
        order = await job.step("order", an_order, undo=print)
        await job.sleep(0.01)
        polled = await job.poll(iter([None, 7]).__next__, every=0.01)
        return order, polled, job.context, await job.ask("Go?", expires_seconds=9, default="no")

    assert await work.__wrapped__(Job("any-id", context="mine")) == (an_order(), 7, "mine", "no")
    with pytest.raises(JobError, match="10,000 steps and waits"):
        await endless(Job("any-id"))
    with pytest.raises(JobError, match="virtual_time"):
        await Job("any-id").ask("Go?")


@virtual_time
async def test_the_log_is_a_bounded_masked_tail():
    @long_running
    async def work(job: Job):
        for count in range(1000):
            job.log(f"line {count}")
        job.log("GET /?key=abcdefgh12 \x1b[2J\n" + "x" * 5000)

    first, *lines, masked, long = (await ended(work))["log"].splitlines()
    assert (first, lines[-1], len(lines)) == ("[802 earlier lines cut]", "line 999", 198)
    assert (masked, len(long)) == ("GET /?key=*** \ufffd[2J", 1000)


@virtual_time
async def test_state_and_files_survive_replays_that_lack_the_file():
    @durable
    async def work(job: Job):
        job.set_state("stage", "begun")
        await job.step("download", Path("data").write_text, "x")
        job.attach("data")
        Path("data").unlink(missing_ok=True)
        await job.step("mark", job.set_state, "stage", "marked")
        await job.sleep(60)
        job.set_state("file", "data")
        Path("report").write_text("y")
        job.attach("report")
        return await job.step("mean", not_a_mean) != 0

    talk = Talk(agent_with(MockGemini(call("work"), then="ok"), work))
    [*_, done] = [each for each in await talk.say("go") if each.get_function_responses()]
    assert done.actions.state_delta == {"stage": "marked", "file": "data"}
    assert list(done.actions.artifact_delta) == ["data", "report"]


def not_a_mean() -> float:
    return float("nan")


@pytest.mark.parametrize("notices", [False, True])
@virtual_time
async def test_a_body_that_ends_during_an_orderly_stop_is_done_unless_it_knew(notices):
    began, release = threading.Event(), threading.Event()

    @long_running
    def work(job: Job):
        began.set()
        release.wait(30)
        return "partial" if notices and job.stop_reason else "whole"

    job_id = await start(work)
    await reached(began)
    asyncio.get_running_loop().call_later(0.05, release.set)
    await restart(orderly=True)
    assert (await reaches(job_id))["state"] == ("failed" if notices else "done")


@virtual_time
async def test_a_retry_that_is_interrupted_at_once_keeps_its_files():
    runs = []

    @durable
    async def work(job: Job):
        runs.append(job.id)
        await asyncio.sleep(10)
        await job.step("make", lambda: Path("file").touch() or job.attach("file"))
        assert len(runs) > 1

    again = (await Jobs().retry((await ended(work))["job_id"]))["job_id"]
    await reaches(again, "running")
    await restart()
    assert len((await reaches(again, "done"))["files"]) == 1


@virtual_time
async def test_cancel_waits_for_a_quick_undo_so_that_a_script_may_end():
    @durable
    async def work(job: Job):
        await job.step("submit", float, "0.2", undo=asyncio.sleep)
        await job.receive()

    await reaches(job_id := await start(work), "parked")
    assert (await Jobs().cancel(job_id))["undo"] == "done"


@pytest.mark.parametrize("module", ["adk_longrun._errors", "adk_longrun._moved.errors"])
@virtual_time
async def test_a_job_error_that_an_earlier_release_stored_is_still_one(module):
    async def refuse():
        raise JobError("No.")

    @durable
    async def work(job: Job):
        with suppress(JobError):
            await job.step("ask", refuse)
        await job.sleep(60)

    await reaches(job_id := await start(work), "parked")
    with _engine.current().dispatcher.editing(job_id) as edit:
        entry = edit.transaction.entry(job_id, "ask", None)
        failure = entry.failure.but(kinds=[f"{module}.JobError", "builtins.Exception"])
        edit.transaction.put_entry(job_id, entry.but(failure=failure))
    await reaches(job_id, "done", seconds=120)
