"""`job.map`: branches that work and wait side by side, as one job."""

import asyncio
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from support.jobs import durable, ended, history, reaches, start, undone, watch
from support.story import Story
from support.talk import Talk, agent_with, finals, now, responses, statuses

from adk_longrun import Job, JobError, JobRefused, Jobs, _engine, ask_agent, long_running
from adk_longrun.testing import MockGemini, call, restart, virtual_time


class Page(BaseModel):
    number: int


class Vendor:
    """Each order takes as many seconds as its number."""

    def __init__(self):
        self.orders, self.withdrawn, self.ready_at = [], [], {}

    async def order(self, seconds):
        self.orders.append(seconds)
        self.ready_at[seconds] = now() + seconds
        return seconds

    async def withdraw(self, seconds):
        self.withdrawn.append(seconds)

    async def check(self, seconds):
        return f"order {seconds}" if now() >= self.ready_at[seconds] else None

    async def buy(self, seconds, job):
        await job.step("order", self.order, seconds)
        return await job.poll(self.check, seconds)

    async def buy_or_withdraw(self, seconds, job):
        await job.step("order", self.order, seconds, undo=self.withdraw)
        return await job.poll(self.check, seconds)


def mapping(function, items, concurrency=10, **options):
    @long_running(restartable=True, name="work", check_ins=None, **options)
    async def work(job: Job):
        return await job.map("buy", function, items, concurrency)

    return work


async def asks(job_id, text):
    return await watch(job_id, lambda job: job["message"] == text, 600)


@virtual_time
async def test_twenty_polled_items_cost_three_model_calls(way):
    vendor, items = Vendor(), [200 - 7 * n for n in range(20)]
    model = MockGemini(call("work"), "started", "done")
    async with Story(way, model, mapping(vendor.buy, items, milestones=())) as story:
        events = await story.finish("go")
    assert finals(events, "work")[0]["result"] == [f"order {each}" for each in items]
    assert (vendor.orders, len(model.requests)) == (items, 3)


@virtual_time
async def test_it_parks_when_all_wait_keeps_to_its_concurrency_and_reports():
    vendor = Vendor()
    job_id = await start(mapping(vendor.buy, [100, 500, 501, 502], concurrency=2))
    await reaches(job_id, "parked")
    assert vendor.orders == [100, 500]
    await asyncio.sleep(205)
    job = await reaches(job_id, "parked")
    assert (job["progress"], job["message"]) == ("25%", "1 of 4 are done.")
    assert vendor.orders == [100, 500, 501]


@virtual_time
async def test_a_wake_up_replays_only_the_branches_that_are_due():
    passes = Counter()

    async def nap(seconds, job):
        passes[seconds] += 1
        await job.sleep(seconds)

    await ended(mapping(nap, range(100, 1100, 100)))
    assert set(passes.values()) == {2}


@settings(max_examples=8)
@given(st.lists(st.floats(0, 40), max_size=2), st.integers(1, 4), st.booleans())
def test_crashes_repeat_no_finished_step_line_or_finding(pauses, concurrency, orderly):
    @virtual_time
    async def test():
        vendor, items = Vendor(), [30, 5, 20, 1, 45]

        async def buy(seconds, job):
            job.emit(f"began {seconds}")
            job.log("ordering")
            value = await vendor.buy(seconds, job)
            await job.step("pack", asyncio.sleep, 4)
            job.emit(f"ended {seconds}")
            return value

        job_id = await start(mapping(buy, items, concurrency))
        for seconds in pauses:
            await asyncio.sleep(seconds + 0.01)
            await restart(orderly=orderly)
        job = await reaches(job_id, "done", seconds=600)
        assert (job["result"], vendor.orders) == ([f"order {each}" for each in items], items)
        assert job["log"].splitlines() == [f"buy[{n}]: ordering" for n in range(5)]
        found = [each.data for each in _engine.current().get.blocking(job_id).delivery.findings]
        assert sorted(found) == sorted(f"{a} {b}" for a in ("began", "ended") for b in items)

    test()


@virtual_time
async def test_values_keep_their_type_and_a_finished_map_is_not_run_again():
    runs = []

    def read(page: Page, job: Job) -> Page:
        runs.append(page.number)
        return Page(number=page.number + 1)

    @durable
    async def work(job: Job):
        pages = await job.map("read", read, (Page(number=n) for n in range(3)), concurrency=1)
        await job.sleep(100)
        return [page.number for page in pages], await job.map("none", read, [])

    assert ((await ended(work))["result"], runs) == ([[1, 2, 3], []], [0, 1, 2])


@virtual_time
async def test_a_failure_stops_the_others_and_a_retry_keeps_what_was_finished():
    vendor, is_down, reasons = Vendor(), [True], []

    async def buy(seconds, job):
        value = await vendor.buy(seconds, job)
        if seconds == 20 and is_down:
            raise ValueError("It is broken.")
        try:
            await job.step("pack", asyncio.sleep, 100 if seconds == 2 else 0)
        finally:
            reasons.append(job.stop_reason)
        return value

    failed = await ended(mapping(buy, [1, 20, 2, 500, 3], concurrency=3))
    assert (failed["error"], failed["log"]) == ("ValueError: It is broken.", "buy[1] failed.")
    assert (vendor.orders, reasons) == ([1, 20, 2, 500], [None, "cancelled"])
    is_down.clear()
    job = await reaches(
        (await Jobs().retry(failed["job_id"], force=True))["job_id"], "done", seconds=900
    )
    assert job["result"] == [f"order {each}" for each in (1, 20, 2, 500, 3)]
    assert (vendor.orders, len(reasons)) == ([1, 20, 2, 500, 3], 6)


@virtual_time
async def test_the_body_can_catch_a_failure_or_time_the_map_out_on_every_replay():
    async def item(seconds, job):
        await job.sleep(seconds)
        raise KeyError(seconds)

    @durable
    async def work(job: Job):
        ways = []
        for name, seconds in (("failing", 10), ("slow", 1000)):
            try:
                async with asyncio.timeout(100):
                    await job.map(name, item, [seconds, 5000])
            except (KeyError, TimeoutError) as error:
                ways.append(type(error).__name__)
            await job.sleep(10)
        return ways

    job = await ended(work)
    assert (job["result"], round(job["elapsed_seconds"])) == (["KeyError", "TimeoutError"], 130)


@virtual_time
async def test_a_cancel_undoes_the_steps_of_every_branch_last_first():
    vendor = Vendor()

    @durable
    async def work(job: Job):
        await job.step("first", vendor.order, 0, undo=vendor.withdraw)
        await job.map("buy", vendor.buy_or_withdraw, [1, 500, 501, 502], concurrency=2)

    job_id = await start(work)
    await asyncio.sleep(50)
    await Jobs().cancel(job_id)
    job = await undone(job_id)
    assert (vendor.withdrawn, job["undo"]) == ([501, 500, 1, 0], "done")
    assert job["undone"] == ["first", "buy[0] order", "buy[1] order", "buy[2] order"]


@virtual_time
async def test_a_step_that_a_cancel_catches_at_work_is_finished_and_undone():
    vendor = Vendor()

    async def slowly(number):
        await asyncio.sleep(5)
        return number

    async def buy(number, job):
        await job.step("order", slowly, number, undo=vendor.withdraw)
        await job.sleep(100)

    job_id = await start(mapping(buy, [1, 2]))
    await asyncio.sleep(1)
    await Jobs().cancel(job_id)
    await undone(job_id)
    assert sorted(vendor.withdrawn) == [1, 2]


@virtual_time
async def test_after_a_deadline_a_retry_does_again_what_was_undone():
    vendor, nap = Vendor(), [1000]

    @long_running(restartable=True, name="work", deadline_seconds=100)
    async def work(job: Job):
        values = await job.map("buy", vendor.buy_or_withdraw, [1, 2])
        await job.sleep(nap[0])
        return values

    failed = await undone((await ended(work))["job_id"])
    assert ("deadline" in failed["error"], sorted(vendor.withdrawn)) == (True, [1, 2])
    nap[0] = 1
    job = await reaches((await Jobs().retry(failed["job_id"]))["job_id"], "done")
    assert (job["result"], vendor.orders) == (["order 1", "order 2"], [1, 2, 1, 2])


@pytest.mark.parametrize("others", ["poll", "work"])
@virtual_time
async def test_questions_come_one_at_a_time_and_stay_open_while_the_others_go_on(others):
    vendor = Vendor()

    async def buy(item, job):
        if isinstance(item, str):
            return await job.ask(f"Buy {item}?", choices=["yes", "no"])
        if others == "work":
            return await job.step("work", asyncio.sleep, item, f"order {item}")
        return await vendor.buy(item, job)

    job_id, ids = await start(mapping(buy, ["a", 300, "b"])), []
    for item, answer in (("a", "no"), ("b", "yes")):
        ids.append((await asks(job_id, f"Buy {item}?"))["question_id"])
        for _ in range(100):
            await asyncio.sleep(0.5)
            assert (await Jobs().get(job_id))["question_id"] == ids[-1]
        await restart(orderly=True)
        await Jobs().resolve(job_id, answer, ids[-1])
        with pytest.raises(JobRefused):
            await Jobs().resolve(job_id, answer, ids[-1])
    job = await reaches(job_id, "done", seconds=600)
    assert (job["result"], history(job).count("pending")) == (["no", "order 300", "yes"], 2)


@virtual_time
async def test_an_earlier_branchs_question_waits_for_the_one_that_is_open():
    async def buy(seconds, job):
        await job.sleep(seconds)
        return await job.ask(f"Buy {seconds}?")

    job_id = await start(mapping(buy, [60, 5]))
    await asyncio.sleep(120)
    for seconds in (5, 60):
        job = await Jobs().get(job_id)
        assert job["message"] == f"Buy {seconds}?"
        await Jobs().resolve(job_id, f"yes to {seconds}", job["question_id"])
        await asyncio.sleep(10)
    assert (await Jobs().get(job_id))["result"] == ["yes to 60", "yes to 5"]


@virtual_time
async def test_a_question_has_its_whole_time_from_when_it_is_shown():
    async def buy(item, job):
        return await job.ask(f"Buy {item}?", expires_seconds=100, default="silence")

    job_id = await start(mapping(buy, ["a", "b", "c"]))
    await asyncio.sleep(190)
    await Jobs().resolve(job_id, "yes", (await asks(job_id, "Buy b?"))["question_id"])
    job = await reaches(job_id, "done", seconds=600)
    assert (job["result"], round(job["elapsed_seconds"])) == (["silence", "yes", "silence"], 290)


@virtual_time
async def test_the_model_hears_each_question_once_and_passes_on_its_answer():
    async def buy(item, job):
        return await job.ask(f"Buy {item}?") if item else await job.poll(bool_or_none, every=5)

    async def bool_or_none():
        return now() > 100 or None

    def answer(request):
        asked = model.responses()[0]
        return call("answer_job", answer="yes", **{k: asked[k] for k in ("job_id", "question_id")})

    model = MockGemini(call("work"), "started", "Buy a?", answer, "passed on", "done")
    talk = Talk(agent_with(model, mapping(buy, ["a", ""], milestones=())))
    await talk.say("go")
    await asyncio.sleep(50)
    await talk.say("yes")
    events = await talk.stored()
    assert [status for status, _ in statuses(events, "work")] == ["in-progress", "pending", "done"]
    assert responses(events, "work")[-1]["result"] == ["yes", True]


@virtual_time
async def test_a_failure_withdraws_another_branchs_question():
    async def buy(item, job):
        await (job.ask("Buy?") if item else job.sleep(50))
        raise JobError("no")

    @durable
    async def work(job: Job):
        with pytest.raises(JobError):
            await job.map("buy", buy, [True, False])
        await job.sleep(500)

    await asks(job_id := await start(work), "Buy?")
    await asyncio.sleep(100)
    assert (await Jobs().get(job_id))["status"] == "in-progress"


def test_each_branch_has_its_own_id_and_gets_its_own_signals(on_each_engine, monkeypatch):
    monkeypatch.setenv("LONGRUN_PUBLIC_URL", "https://jobs.invalid")
    seen = {}

    async def wait(item, job):
        seen.setdefault(item, set()).add((job.id, job.callback_url))
        return await job.receive(topic="shared" if item == "c" else None)

    async def test():
        await reaches(job_id := await start(mapping(wait, ["a", "b", "c"])), "parked")
        engine, [(a, _)], [(b, url)] = _engine.current(), seen["a"], seen["b"]
        assert (len({a, b, job_id}), (await Jobs().get(a))["job_id"]) == (3, job_id)
        await engine.signal_by_token(url.rpartition("/")[2], "for b", None, "1")
        await Jobs().signal(job_id, "for c", topic="shared")
        await watch(job_id, lambda job: job["progress"] == "66%")
        await Jobs().signal(a, "for a")
        assert (await reaches(job_id, "done"))["result"] == ["for a", "for b", "for c"]
        assert list(map(len, seen.values())) == [1, 1, 1]

    on_each_engine(test)


@virtual_time
async def test_branches_attach_set_state_and_ask_agents_and_may_use_the_outer_job_to_tell():
    helper = agent_with(MockGemini(then="an answer"), name="helper", job_tools=False)

    @durable
    async def work(job: Job):
        async def write(name, branch):
            file = Path(await branch.step("write", make, name))
            branch.attach(file)
            branch.set_state(name, await ask_agent(helper, name, branch))
            job.emit(name)
            await branch.step("tidy", file.unlink)
            await branch.sleep(100 * len(name))

        await job.map("write", write, ["a", "bb"], concurrency=1)

    def make(name):
        Path(name).mkdir()
        Path(name, "out.txt").write_text(name)
        return f"{name}/out.txt"

    async with Story("following", MockGemini(call("work"), then="ok"), work) as story:
        events = await story.finish("go")
        assert await story.state() == {"a": "an answer", "bb": "an answer"}
    assert len(finals(events, "work")[0]["files"]) == 2
    assert [x for each in responses(events, "work") for x in each.get("emitted", ())] == ["a", "bb"]
    assert len(helper.model.requests) == 2


async def test_sync_branches_run_on_threads_in_a_job_that_is_not_restartable():
    def spin(item, job):
        begun.append(item)
        while True:
            job.report(0)
            time.sleep(0.01)

    @long_running
    async def work(job: Job):
        await job.map("spin", spin, range(5), concurrency=2)

    begun = []
    await watch(job_id := await start(work), lambda job: len(begun) == 2)
    await Jobs().cancel(job_id)
    await watch(job_id, lambda job: not job.get("still_running"))
    assert sorted(begun) == [0, 1]


@virtual_time
async def test_a_replay_with_other_items_fails_before_it_runs_anything():
    vendor, items = Vendor(), [100, 200]
    await reaches(job_id := await start(mapping(vendor.buy, items)), "parked")
    items.reverse()
    assert "comes to map buy" in (await reaches(job_id, "failed"))["error"]
    items.reverse()
    await reaches((await Jobs().retry(job_id))["job_id"], "done", seconds=600)
    assert vendor.orders == [100, 200]


async def _nap(item, job):
    await job.sleep(10)


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda job: asyncio.gather(job.sleep(10), job.sleep(10)), "job.map"),
        (lambda job: job.map("m", _nap, {1, 2}), "sort a set"),
        (lambda job: job.map("m", _nap, "text"), "not a str"),
        (lambda job: job.map("m", _nap, iter(int, 1)), "10,000 items"),
        (lambda job: job.map("m", _nap, [1], concurrency=0), "concurrency"),
        (lambda job: job.map(_nap, [1], [1]), 'job.map("name"'),
        (lambda job: job.map("m", [1], _nap), "a function of an item and a job"),
        (lambda job: job.map("m", lambda _, each: each.map("n", _nap, [1]), [1]), "flat list"),
        (lambda job: job.map("m", lambda _, each: job.sleep(1), [1]), "the job that it is given"),
        (lambda job: job.map("m", lambda _, each: each.start_over(), [1]), "start_over cannot"),
        (lambda job: job.map("m", lambda _, each: object(), [1]), "not JSON"),
    ],
)
@virtual_time
async def test_a_mistake_fails_the_job_and_names_the_cure(use, error):
    @durable
    async def work(job: Job):
        await use(job)

    assert error in (await ended(work))["error"]


async def test_a_bare_job_maps():
    async def double(number, job):
        return await job.step("double", lambda: number * 2)

    assert await Job("any").map("double", double, {1: 0, 2: 0}.keys()) == [2, 4]


@pytest.mark.parametrize("stop", ["a failure", "a deploy"])
@virtual_time
async def test_a_sync_branch_that_runs_to_its_end_after_a_stop_is_kept(stop):
    sent, broken, go_on = [], {"c"} if stop == "a failure" else set(), threading.Event()

    def send(to, job):
        if to in broken:
            raise JobError("no")
        go_on.wait(60)
        sent.append(to)

    job_id = await start(mapping(send, ["a", "b", "c"]))
    await asyncio.sleep(0.2)
    asyncio.get_running_loop().call_later(0.1, go_on.set)
    if broken:
        await reaches(job_id, "failed")
        broken.clear()
        job_id = (await Jobs().retry(job_id))["job_id"]
    else:
        await restart(orderly=True)
    await reaches(job_id, "done")
    assert sorted(sent) == ["a", "b", "c"]


@virtual_time
async def test_each_run_of_a_branch_gets_its_item_as_it_was():
    async def double(item, job):
        item["page"].number *= 2
        await (job.sleep(10) if item["naps"] else job.step("work", asyncio.sleep, 30))
        return item["page"].number

    items = [{"naps": naps, "page": Page(number=100)} for naps in (True, False)]
    assert (await ended(mapping(double, items)))["result"] == [200, 200]


@virtual_time
async def test_a_question_that_waits_for_its_turn_does_not_expire_in_a_restart():
    async def buy(item, job):
        if item == "work":
            return await job.step("work", asyncio.sleep, 100)
        return await job.ask(f"Buy {item}?", expires_seconds=60, default="yes")

    job_id = await start(mapping(buy, ["a", "b", "c", "work"]))
    await asyncio.sleep(80)
    await restart(orderly=True)
    await asks(job_id, "Buy c?")


@virtual_time
async def test_a_question_that_its_branch_gives_up_on_is_closed():
    async def buy(item, job):
        with suppress(TimeoutError):
            async with asyncio.timeout(50):
                await job.ask("Buy?")
        await job.sleep(500)

    await asks(job_id := await start(mapping(buy, [1])), "Buy?")
    await asyncio.sleep(100)
    assert (await Jobs().get(job_id))["status"] == "in-progress"


@virtual_time
async def test_a_signal_to_one_branch_makes_no_other_check():
    ids, ready, checks = {}, set(), Counter()

    async def check(item):
        checks[item] += 1
        return item in ready or None

    async def wait(item, job):
        ids[item] = job.id
        return await job.poll(check, item, every=3600)

    job_id = await start(mapping(wait, range(5)))
    for item in range(5):
        await asyncio.sleep(5)
        ready.add(item)
        await Jobs().signal(ids[item])
    await reaches(job_id, "done")
    assert list(checks.values()) == [2] * 5


@virtual_time
async def test_a_map_whose_values_outgrow_the_journal_fails_before_it_runs_the_rest():
    begun = []

    async def buy(item, job):
        begun.append(item)
        return "x" * 900_000

    assert "bytes, the limit" in (await ended(mapping(buy, range(40), 1)))["error"]
    assert len(begun) == 19


@virtual_time
async def test_a_long_map_keeps_few_entries_and_every_value_through_a_crash_and_a_retry():
    begun = []

    async def square(number, job) -> int:
        await job.step("note", begun.append, number)
        await job.sleep(10)
        if number == 230 and not Path("mended").exists():
            raise JobError("It broke.")
        return number**2

    @durable
    async def work(job: Job):
        return await job.map("squares", square, range(250), concurrency=50)

    job_id = await start(work)
    await asyncio.sleep(35)
    await restart(orderly=False)
    failed = await reaches(job_id, "failed", seconds=600)
    assert [step["batch"] for step in failed["steps"] if "batch" in step] == [100, 100]
    Path("mended").touch()
    retried = await reaches((await Jobs().retry(job_id))["job_id"], "done", seconds=600)
    assert retried["result"] == [number**2 for number in range(250)]
    assert sorted(begun) == list(range(250))
