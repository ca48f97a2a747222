"""A deploy changes a body while its job is open."""

import asyncio
import random
from collections import Counter

import pytest
from support.bodies import answered
from support.jobs import durable, ended, reaches, start, undone, watch
from support.talk import now

from adk_longrun import Job, JobRefused, Jobs, long_running
from adk_longrun.testing import restart, virtual_time

KINDS = ("step", "step", "step", "pair", "poll", "poll", "ask", "sleep")


def changed(rng, code):
    """The code is a list of operations, each a kind and a label."""
    code, at, new = list(code), rng.randrange(len(code)), f"new{rng.randrange(10**6)}"
    match rng.choice(["insert", "remove", "rename", "reorder"]):
        case "insert":
            code.insert(at, (rng.choice(KINDS), new))
        case "remove":
            del code[at]
        case "rename":
            code[at] = (code[at][0], new)
        case "reorder":
            code.insert(rng.randrange(len(code)), code.pop(at))
    return code


class Deploys:
    """Runs whichever code is deployed. A renamed step has the effect that it had before."""

    def __init__(self, code):
        self.code, self.effects, self.wrong_values = code, Counter(), []
        self.is_at_the_deploy, self.renamed = asyncio.Event(), {}

    async def effect(self, label):
        self.effects[self.renamed.get(label, label)] += 1
        return label

    async def check(self, label):
        return label

    async def run(self, job, kind, label):
        if kind == "sleep":
            return await job.sleep(20)
        if kind == "pair":
            return await asyncio.gather(*(self.run(job, "step", label + each) for each in "ab"))
        if kind == "step":
            value = await job.step(label, self.effect, label)
        else:
            value = await (job.ask(label) if kind == "ask" else job.poll(self.check, label))
        if value != label:
            self.wrong_values.append((label, value))
        return value

    def deploy(self, code):
        for (kind, old), (_, new) in zip(self.code, code, strict=False):
            if len(code) == len(self.code) and new.startswith("new") and kind in ("step", "pair"):
                self.renamed = {new + each: old + each for each in ("", "a", "b")}
        self.code = code


async def echo(question):
    return await asyncio.sleep(20, question)


@pytest.mark.parametrize("first_seed", range(0, 120, 30))
@virtual_time
async def test_under_any_change_no_effect_repeats_and_no_entry_takes_anothers_value(first_seed):
    @durable
    async def work(job: Job):
        for kind, label in deploys.code:
            await deploys.run(job, kind, label)

    outcomes = Counter()
    for seed in range(first_seed, first_seed + 30):
        rng = random.Random(seed)
        code = [(rng.choice(KINDS), f"op{count}") for count in range(6)]
        code.insert(rng.randrange(2, 7), ("sleep", "always"))
        deploys, waits = Deploys(code), sum(kind in ("sleep", "ask") for kind, _ in code)
        ending = asyncio.create_task(answered(job_id := await start(work), echo))
        await asyncio.sleep(20 * rng.randrange(waits) + 5)
        deploys.deploy(changed(rng, code))
        if rng.random() < 0.5:
            await restart()
        outcomes[(job := await ending)["state"]] += 1
        if job["state"] == "failed":
            assert "On its replay" in job["error"], (seed, job["error"])
            deploys.code = code
            job = await answered((await Jobs().retry(job_id))["job_id"], echo)

        assert job["state"] == "done", (seed, job.get("error"))
        assert (max(deploys.effects.values(), default=1), deploys.wrong_values) == (1, []), seed
        steps = sum({"step": 1, "pair": 2}.get(kind, 0) for kind, _ in deploys.code)
        assert len(deploys.effects) >= steps, seed
    assert min(outcomes["done"], outcomes["failed"]) >= 5


@virtual_time
async def test_a_poll_that_is_put_before_another_does_not_take_its_value():
    checks, seen = ["payment"], []

    async def payment():
        return "paid"

    async def fraud():
        return "fraud"

    @durable
    async def work(job: Job):
        for name in checks:
            seen.append((name, await job.poll({"payment": payment, "fraud": fraud}[name])))
        await job.sleep(60)

    await reaches(job_id := await start(work), "parked")
    checks.insert(0, "fraud")
    error = (await reaches(job_id, "failed", seconds=600))["error"]
    assert "comes to poll #1 (fraud" in error
    assert "had come to poll #1 (payment" in error
    assert seen == [("payment", "paid")]


@virtual_time
async def test_a_renamed_step_is_not_run_again_and_a_retry_works_once_the_code_is_put_right():
    names, charges = ["charge"], []

    async def charge():
        charges.append(20)
        return "receipt"

    @durable
    async def work(job: Job):
        receipt = await job.step(names[-1], charge)
        await job.sleep(1000)
        return receipt

    began = now()
    await reaches(job_id := await start(work), "parked")
    names.append("take payment")
    error = (await reaches(job_id, "failed", seconds=2000))["error"]
    assert "does not come to step 'charge'" in error
    assert "comes to step 'take payment'" in error
    await reaches(too_soon := (await Jobs().retry(job_id))["job_id"], "failed")
    names.pop()
    job = await reaches((await Jobs().retry(too_soon))["job_id"], "done", seconds=2000)
    assert (job["result"], charges) == ("receipt", [20])
    assert now() - began < 1100, "The sleep began anew."


@virtual_time
async def test_a_body_that_leaves_out_a_finished_step_fails():
    steps = ["reserve"]

    @durable
    async def work(job: Job):
        if steps:
            await job.step(steps.pop(), asyncio.sleep, 0)
            await job.sleep(60)

    assert "ends without step 'reserve'" in (await ended(work))["error"]


@virtual_time
async def test_a_cancel_after_an_argument_is_renamed_records_a_failure_that_a_retry_mends():
    released = []

    async def hold(job, seat):
        await job.step("hold", asyncio.sleep, 0, seat, undo=released.append)
        await job.receive()

    async def first(seat: str, job: Job):
        await hold(job, seat)

    async def second(place: str, job: Job):
        await hold(job, place)

    first, _ = (long_running(restartable=True, name=f.__name__)(f) for f in (first, second))
    await reaches(job_id := await start(first, seat="12A"), "parked")
    assert await Jobs().reassign("first", "second") == 1
    await Jobs().cancel(job_id)
    job = await undone(job_id)
    assert (job["undo"], released) == ("failed", [])
    assert any("hold: the replay did not reach it" in each["event"] for each in job["history"])
    assert await Jobs().reassign("second", "first") == 1
    await Jobs().retry(job_id)
    await watch(job_id, lambda job: job["undo"] == "done")
    assert released == ["12A"]


@virtual_time
async def test_a_reworded_question_is_asked_again_and_takes_no_answer_to_the_old_words():
    words = ["Publish?"]

    @durable
    async def work(job: Job):
        return await job.ask(words[-1], choices=["yes", "no"])

    first = await reaches(job_id := await start(work), "pending")
    words.append("Publish to everyone?")
    await Jobs().resolve(job_id, "yes", first["question_id"])
    again = await watch(job_id, lambda job: job["state"] not in ("queued", "running"))
    assert (again["state"], again["message"]) == ("pending", "Publish to everyone?")
    with pytest.raises(JobRefused, match="asks question"):
        await Jobs().resolve(job_id, "yes", first["question_id"])
    await Jobs().resolve(job_id, "no", again["question_id"])
    assert (await reaches(job_id, "done"))["result"] == "no"


@pytest.mark.parametrize("second_answer", ["yes", "no"])
@virtual_time
async def test_a_reworded_question_that_was_acted_on_must_get_the_same_answer(second_answer):
    words, acts = ["Publish?"], []

    @durable
    async def work(job: Job):
        answer = await job.ask(words[-1])
        await job.step("act", acts.append, answer)
        await job.sleep(60)
        return answer

    await reaches(job_id := await start(work), "pending")
    await Jobs().resolve(job_id, "yes")
    await reaches(job_id, "parked")
    words.append("Publish now?")
    await reaches(job_id, "pending", seconds=600)
    await Jobs().resolve(job_id, second_answer)
    job = await reaches(job_id, seconds=600)
    if second_answer == "yes":
        assert job["result"] == "yes"
    else:
        assert "than the one that it has acted on" in job["error"]
    assert acts == ["yes"]
