"""Generated bodies that race steps, timeouts and waits, and are crashed anywhere."""

import asyncio
import random
from contextvars import Context
from itertools import pairwise

import pytest
from support.bodies import Body, PlainJob, World, answered, generate
from support.jobs import durable, settled, start, watch

from adk_longrun import Job, Jobs, long_running
from adk_longrun.testing import restart, virtual_time

SEEDS = range(0, 80, 20)


class Crashes:
    """Crashes the process a few turns of the event loop, or a moment, after some of the events."""

    def __init__(self, rng, events, *, spares_timeouts):
        self.world, self.job_id = World(self._count), None
        #: How often each step had run when the store first said that it had ended.
        self.finished = {}
        #: A timeout that the job has not parked under begins anew after a crash.
        self.has_reset_a_timeout = False
        self._rng, self._tasks, self._spares_timeouts = rng, [], spares_timeouts
        self._after = set(rng.sample(range(1, events + 1), min(events, 2)))

    def _count(self):
        if len(self.world.times) in self._after:
            self._tasks.append(asyncio.create_task(self._crash(), context=Context()))

    async def _crash(self):
        for _ in range(self._rng.choice([0, 1, 2, 3, 5, 8, 13, 21, 34, 55])):
            await asyncio.sleep(0)
        if self._rng.random() < 0.3:
            await asyncio.sleep(self._rng.random())
        in_a_timeout = bool(self.world.open_timeouts) or self.world.timeout_closed_at is not None
        if in_a_timeout and self._spares_timeouts:
            self._after.add(len(self.world.times) + 1)
            return
        if self.job_id:
            for step in (await Jobs().get(self.job_id)).get("steps", []):
                if step["state"] != "began":
                    self.finished.setdefault(step["name"], len(self.world.calls[step["name"]]))
        self.world.life += 1
        self.has_reset_a_timeout |= in_a_timeout
        await restart(orderly=self._rng.random() < 0.2)

    async def stop(self):
        await asyncio.gather(*self._tasks)


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("first_seed", SEEDS)
@virtual_time
async def test_a_body_that_is_crashed_anywhere_ends_as_an_uninterrupted_one(first_seed, ties):
    @durable
    async def work(job: Job):
        crashes.job_id = job.id
        return await Body(crashes.world, job).run(body)

    compared = 0
    for seed in range(first_seed, first_seed + SEEDS.step):
        body, plain = generate(rng := random.Random(seed), ties=ties), World()
        expected = await Body(plain, PlainJob(plain)).run(body)
        crashes = Crashes(rng, len(plain.times), spares_timeouts=not ties and seed % 4 > 0)
        job = await answered(await start(work), crashes.world.answer)
        await crashes.stop()

        assert job["state"] == "done", (seed, job.get("error"))
        for name, count in crashes.finished.items():
            assert len(crashes.world.calls[name]) == count, (seed, name)
        is_close = any(1e-3 < later - at < 0.05 for at, later in pairwise(plain.times))
        if not (ties or is_close or crashes.has_reset_a_timeout):
            assert job["result"] == expected, seed
            compared += 1
    assert ties or compared >= 8


@pytest.mark.parametrize("first_seed", [0, 20])
@virtual_time
async def test_a_cancel_at_any_time_undoes_each_finished_step_once(first_seed):
    @durable
    async def work(job: Job):
        await Body(world, job).run(body)
        await job.receive()

    async def undo(name, value):
        undone.append(name)

    for seed in range(first_seed, first_seed + 20):
        body, world, undone = generate(rng := random.Random(seed)), World(), []
        world.undo = undo
        ending = asyncio.create_task(answered(job_id := await start(work), world.answer))
        await asyncio.sleep(rng.uniform(1, 80))
        await Jobs().cancel(job_id)
        assert (await ending)["state"] == "cancelled", seed
        job = await watch(
            job_id, lambda job: not job.get("still_running") and job.get("undo") != "owed"
        )
        steps = [each for each in job.get("steps", []) if each["kind"] == "step"]
        finished = [each["name"] for each in steps if each["state"] in ("done", "undone")]
        assert sorted(undone) == sorted(finished), (seed, job.get("not_undone"))


@pytest.mark.parametrize("first_seed", [0, 25, 50])
@virtual_time
async def test_through_deploys_and_a_cancel_at_any_time_each_finally_runs_once(first_seed):
    @long_running(restartable=True, check_ins=None, name="work", max_attempts=9)
    async def work(job: Job):
        await job.step("rent", asyncio.sleep, 0)
        try:
            world.entered.add("machine")
            await Body(world, job).run(body)
            await job.receive()
        finally:
            if job.stop_reason != "parked":
                ends.append(job.stop_reason)
            await job.step("machine", clean_up)

    async def clean_up():
        world.cleaned.append("machine")

    async def undo(name, value):
        undone.append(name)

    async def stop_the_process(down_seconds):
        world.life += 1
        await restart(orderly=rng.random() < 0.7, down_seconds=down_seconds)

    for seed in range(first_seed, first_seed + 25):
        rng, world, undone, ends = random.Random(seed), World(), [], []
        body = generate(rng, cleanups=True)
        world.undo = undo if seed % 2 else None
        ending = asyncio.create_task(answered(job_id := await start(work), world.answer))
        for _ in range(rng.randrange(3)):
            await asyncio.sleep(rng.uniform(1, 20))
            await stop_the_process(0)
        await asyncio.sleep(rng.uniform(1, 30))
        is_down = rng.random() < 0.3
        down = asyncio.create_task(stop_the_process(20) if is_down else asyncio.sleep(0))
        await asyncio.sleep(0.5)
        await Jobs().cancel(job_id)
        begun = {name: len(calls) for name, calls in world.calls.items()}
        await down
        assert (await ending)["state"] == "cancelled", seed
        job = await settled(job_id)

        assert "cleanup_error" not in job, (seed, job["cleanup_error"])
        assert ends == ["cancelled"], seed
        assert {name: len(calls) for name, calls in world.calls.items()} == begun, seed
        assert len(set(world.cleaned)) == len(world.cleaned), seed
        # A timeout or a race of the body's own cuts a step short, in a `finally` as anywhere.
        given_up = {each["name"] for each in job["steps"] if each.get("abandoned")}
        assert world.entered - given_up <= set(world.cleaned) <= world.entered, seed
        assert len(set(undone)) == len(undone), seed
