"""Generates bodies that race steps and waits, and a world for them to act on."""

import asyncio
import itertools
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from adk_longrun import JobRefused, Jobs
from adk_longrun._execution import telemetry

from .talk import FINAL, now

WAITS = ("sleep", "poll", "ask")
RACES = ("as_completed", "first", "first, then the rest", "gather", "group")
TIMEOUTS = ("timeout", "wait_for", "wait")


class Node(NamedTuple):
    kind: str
    name: str
    seconds: float = 0
    parts: tuple["Node", ...] = ()


def generate(rng, *, ties=False, cleanups=False):
    """Without `ties`, two things seldom happen so close together that a crash could swap them.

    With `cleanups`, some parts run in a `try` whose `finally` has a step.
    """
    numbers = itertools.count()

    def node(depth, may_wait):
        name = f"n{next(numbers)}"
        seconds = rng.choice([1, 2, 5]) if ties else rng.uniform(1, rng.choice([3, 40]))
        kind = rng.choice(["step", "step", "flaky", "failing", *WAITS * may_wait])
        if depth and rng.random() < 0.75:
            kind = rng.choice([*RACES, *TIMEOUTS, *TIMEOUTS, "each", "each", "each"])
        if kind in RACES:  # A job can have one wait at a time.
            waiting = rng.randrange(count := rng.randint(2, 3))
            parts = [node(depth - 1, may_wait and each == waiting) for each in range(count)]
        else:
            count = 2 if kind == "each" else kind in TIMEOUTS
            parts = [node(depth - 1, may_wait) for _ in range(count)]
        made = Node(kind, name, seconds, tuple(parts))
        if cleanups and rng.random() < 0.3:
            return Node("finally", f"{name} cleanup", rng.uniform(0.1, 2), (made,))
        return made

    return Node("each", "body", 0, (node(3, True), node(2, True), Node("sleep", "last", 10)))


class World:
    """Its services go on with a request while the job is down, as they do for a repeated key."""

    def __init__(self, on_event=lambda: None):
        self.on_event = on_event
        #: Counts the crashes. A run from before the last one can do nothing more.
        self.life = 0
        #: For each step, what the body had seen each time that it ran it.
        self.calls = defaultdict(list)
        self.times = []
        self.open_timeouts = 0
        #: When the last one closed, until a later step shows that the journal has its outcome.
        self.timeout_closed_at = None
        #: A function makes every step undoable.
        self.undo = None
        self.answers = {}
        #: The `try` blocks that any run has entered, and the clean-ups that have taken effect.
        self.entered, self.cleaned = set(), []
        self._ends = {}

    def left(self, name, seconds):
        return self._ends.setdefault(name, now() + seconds) - now()

    async def answer(self, question):
        await asyncio.sleep(self.answers[question] - now())
        return f"yes to {question}"

    def event(self):
        self.times.append(now())
        self.on_event()


class Body:
    """One run of a generated body. It notes all that it learns, and passes that to each step."""

    def __init__(self, world, job):
        self.world, self.job, self.life, self.seen = world, job, world.life, []

    async def run(self, node):
        if node.kind in RACES:
            value = await self._race(node)
        elif node.kind in TIMEOUTS:
            self.world.open_timeouts += 1
            try:
                value = await self._limit(node)
            finally:
                self.world.open_timeouts -= 1
                self.world.timeout_closed_at = now()
        elif node.kind == "finally":
            self.world.entered.add(node.name)
            try:
                value = await self.run(node.parts[0])
            finally:
                await self.job.step(node.name, self._clean_up, node, retries=0, undo=None)
        elif node.kind == "each":
            value = [await self.run(part) for part in node.parts]
        else:
            value = await self._operation(node)
            self.seen.append(node.name)
        self.world.event()
        return value

    async def _operation(self, node):
        job, seen = self.job, sorted(self.seen)
        if node.kind == "sleep":
            return await job.sleep(node.seconds)
        if node.kind == "poll":
            every = max(self.world.left(node.name, node.seconds), 0.01)
            return await job.poll(self._check, node.name, node.seconds, every=every)
        if node.kind == "ask":
            self.world.answers.setdefault(node.name, now() + node.seconds)
            return await job.ask(node.name)
        try:
            retries = 3 * (node.kind == "flaky")
            undo = self.world.undo and partial(self.world.undo, node.name)
            value = await job.step(node.name, self._work, node, seen, retries=retries, undo=undo)
        except OSError as error:
            return str(error)
        assert value == seen, f"{node.name} ran after {value}, and is replayed after {seen}"
        return node.name

    async def _work(self, node, seen):
        if self.life != self.world.life:
            await asyncio.Future()
        self.world.calls[node.name].append(seen)
        if self.world.timeout_closed_at != now():
            self.world.timeout_closed_at = None
        self.world.event()
        if node.kind == "flaky" and self.world.left(f"{node.name} is down", 5) > 0:
            raise OSError("It is down.")
        await asyncio.sleep(self.world.left(node.name, node.seconds))
        self.world.event()
        if node.kind == "failing":
            raise OSError(f"{node.name} failed")
        return seen

    async def _clean_up(self, node):
        await asyncio.sleep(node.seconds)
        if self.life != self.world.life:
            await asyncio.Future()
        self.world.cleaned.append(node.name)
        self.world.event()

    async def _check(self, name, seconds):
        return name if self.world.left(name, seconds) <= 0.01 else None

    async def _race(self, node):
        if node.kind == "gather":
            return await asyncio.gather(*map(self.run, node.parts))
        if node.kind == "group":
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self.run(part)) for part in node.parts]
            return [task.result() for task in tasks]
        tasks = [asyncio.create_task(self.run(part)) for part in node.parts]
        try:
            if node.kind == "as_completed":
                return [await each for each in asyncio.as_completed(tasks)]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            winners = [task.result() for task in tasks if task in done]
            return winners if node.kind == "first" else [winners, await asyncio.gather(*tasks)]
        finally:
            await _cancel(tasks)

    async def _limit(self, node):
        [part] = node.parts
        if node.kind == "wait":
            task = asyncio.create_task(self.run(part))
            try:
                for count in range(2):
                    if (await asyncio.wait([task], timeout=node.seconds))[0]:
                        return [count, task.result()]
                    self.world.event()
            finally:
                await _cancel([task])
        else:
            with suppress(TimeoutError):
                if node.kind == "wait_for":
                    return await asyncio.wait_for(self.run(part), node.seconds)
                async with asyncio.timeout(node.seconds):
                    return await self.run(part)
        self.seen.append(node.name)
        return f"{node.name} timed out"


async def _cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class PlainJob:
    """What the operations mean in plain asyncio, with no journal, no parking and no replay."""

    sleep = staticmethod(asyncio.sleep)

    def __init__(self, world):
        self._world, self._working, self._idle = world, 0, asyncio.Event()

    async def step(self, name, function, *args, retries, undo):
        for count in range(retries):
            with suppress(OSError):
                return await self._try(function, args)
            await asyncio.sleep(2**count)
        return await self._try(function, args)

    async def _try(self, function, args):
        self._working += 1
        try:
            return await function(*args)
        finally:
            self._working -= 1
            if not self._working:
                self._idle.set()

    async def poll(self, check, *args, every):
        while (value := await check(*args)) is None:
            await asyncio.sleep(every)
        return value

    async def ask(self, question):
        """A question can be answered only while no step is at work."""
        answer = await self._world.answer(question)
        while self._working:
            self._idle.clear()
            await self._idle.wait()
            await asyncio.sleep(1e-4)
        return answer


async def answered(job_id, answer):
    """The job once it has ended. Meanwhile `await answer(question)` answers each question."""
    changed, answers = asyncio.Event(), []

    def notice(transition):
        if transition.after.state in ("pending", *FINAL):
            changed.set()

    async def reply(job):
        with suppress(JobRefused):  # The body has stopped waiting for it, or is at work.
            await Jobs().resolve(job_id, await answer(job["message"]), job["question_id"])

    telemetry.subscribers.append(notice)
    try:
        async with asyncio.timeout(10_000):
            while (job := await Jobs().get(job_id))["state"] not in FINAL:
                if job["state"] == "pending":
                    answers.append(asyncio.create_task(reply(job)))
                await changed.wait()
                changed.clear()
    finally:
        telemetry.subscribers.remove(notice)
        await _cancel(answers)
    return job
