"""Messages, stops, deletions and crashes on one session, in a seeded order and at seeded times.

`INTERLEAVINGS=2000` tries that many seeds.
"""

import asyncio
import os
import random
import re
from collections import Counter
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest
from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.sessions import InMemorySessionService
from google.genai import types
from support.shared_sessions import SharedSessions, holders
from support.talk import Talk, agent_with, finals, now, runner_of, texts, words

from adk_longrun import Harness, Jobs, _engine, long_running
from adk_longrun._core.record import Scope
from adk_longrun._delivery.session_lock import SessionLock
from adk_longrun._harness import pool_of
from adk_longrun._store.leases import is_held
from adk_longrun._store.tables import leases
from adk_longrun.http._deleting import delete
from adk_longrun.testing import MockGemini, call, restart, virtual_time

#: In these, the reply of an overlapping run lands just before a job's call.
OVERLAPPING = (108, 116)
SEEDS = sorted({*range(int(os.environ.get("INTERLEAVINGS", 24))), *OVERLAPPING})
SCOPE = Scope("app", "u", "s")
IDS = {"app_name": "app", "user_id": "u", "session_id": "s"}
NAME = re.compile(r"\bm\d+\b")
QUIET_SECONDS = 35
GAPS = (0, 0, 0.01, 0.05, 0.3, 1, 3)


@long_running(restartable=True, check_ins=None, max_attempts=100)
async def work(seconds: float, label: str) -> str:
    """Do some work."""
    await asyncio.sleep(seconds)
    return "worked"


@dataclass
class Sent:
    name: str
    way: str
    kind: str
    task: asyncio.Task | None = None
    #: Whether its sender has left or crashed, and so expects nothing.
    is_dropped: bool = False
    #: Whether the session has been deleted since.
    is_deleted: bool = False


class Crashed(Exception):
    pass


class Replica:
    """A plain runner and a harness. After a crash, nothing of theirs reaches the session."""

    def __init__(self, world):
        self.is_dead = False
        self.sent = []
        self.service = world.rows if world.is_in_memory else SharedSessions(world.rows, self.delay)
        self._chance = world.chance
        agent = agent_with(MockGemini(then=world.reply), work)
        self.talk = Talk(agent, self.service)
        self.harness = Harness(runner_of(agent, self.service), on_turn=lambda *_: None)
        self.inside = pool_of(self.harness)

    def delay(self):
        if self.is_dead:
            raise Crashed
        return self._chance.choice((0, 0, 0.002, 0.02))


class World:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.is_in_memory = seed % 4 == 0
        self.rows = InMemorySessionService()
        self.replicas = []
        self.sent = []
        self.dead_tokens = set()
        self.log = []

    async def reply(self, request):
        """Does what the last message asks, and then names every message that has had no reply."""
        await asyncio.sleep(self.chance.choice((0, 0.1, 0.1, 1, 4)))
        last = request.contents[-1].parts[-1].text or ""
        if asked := re.fullmatch(r"m(\d+) work (\d+)", last):
            return call("work", seconds=int(asked[2]), label=asked[1])
        if re.fullmatch(r"m\d+ wait", last):
            return call("wait", seconds=8)
        counts = Counter(NAME.findall(" ".join(words(request))))
        return " ".join(["heard", *(name for name, count in counts.items() if count == 1)])

    async def start_replica(self):
        replica = Replica(self)
        await replica.harness.__aenter__()
        self.replicas.append(replica)

    def send(self, replica, way, kind=""):
        sent = Sent(f"m{len(self.sent)}", way, kind)
        sent.task = asyncio.create_task(getattr(self, way)(replica, sent, sent.name + kind))
        self.sent.append(sent)
        replica.sent.append(sent)
        return sent

    async def run(self, replica, sent, text):
        await replica.talk.say(text)

    async def run_and_leave(self, replica, sent, text):
        """It reads a few events, and may then keep the run waiting before it closes it."""
        async with aclosing(replica.talk.stream(text)) as events:
            async for _ in events:
                if self.chance.random() < 0.4:
                    sent.is_dropped = True
                    await asyncio.sleep(self.chance.choice((0, 0, 2, 30)))
                    break

    async def converse(self, replica, sent, text):
        conversation = await replica.harness.open(user_id="u", session_id="s")
        await conversation.send(text)

    async def post(self, replica, sent, text):
        """As the router does."""
        task = replica.inside.task(SCOPE)
        await task.inbox.post(types.UserContent(text), sent.name)
        task.wake()

    def stop(self):
        running = [each for each in self.sent if not each.task.done() and each.way != "post"]
        if running:
            sent = self.chance.choice(running)
            self.log.append(sent.name)
            sent.is_dropped = True
            sent.task.cancel()

    async def delete(self, replica):
        await asyncio.sleep(0)
        await delete(replica.inside.task(SCOPE))
        with suppress(AlreadyExistsError):
            await self.rows.create_session(**IDS)
        for sent in self.sent:
            sent.is_deleted = True

    async def crash(self, replica):
        await asyncio.sleep(0)
        replica.is_dead = True
        self.replicas.remove(replica)
        for token, lock in list(_engine.current().sessions._leaseholders.items()):
            if lock.service is replica.service:
                self.dead_tokens.add(token)
        for sent in replica.sent:
            sent.is_dropped |= sent.task.cancel()
        for task in list(replica.inside._tasks.values()):
            task.is_closed = True
        await replica.inside.harness.cancel_tasks()
        await restart()
        await self.start_replica()

    async def step(self):
        chance, replica = self.chance, self.chance.choice(self.replicas)
        [what] = chance.choices(["message", "stop", "delete", "crash"], [14, 3, 1, 1])
        self.log.append(f"\n{now():.3f} replica {self.replicas.index(replica)}: {what}")
        if what == "message":
            way = chance.choice(["run", "run", "run_and_leave", "converse", "post"])
            kind = chance.choice(["", "", " wait", f" work {chance.choice((1, 3, 15))}"])
            self.log += [self.send(replica, way, kind).name, way, kind]
        elif what == "stop":
            self.stop()
        elif what == "delete":
            await self.delete(replica)
        elif not self.is_in_memory:
            await self.crash(replica)
        await asyncio.sleep(chance.choice(GAPS))

    async def events(self):
        return (await self.rows.get_session(**IDS)).events

    async def come_to_rest(self):
        """Wait until nothing has been stored for longer than any job, wait or reader takes."""
        for _ in range(20):
            count = len(await self.events())
            await asyncio.sleep(QUIET_SECONDS)
            if len(await self.events()) == count:
                return
        pytest.fail("The session never comes to rest.")

    def check_answers(self, events):
        """A newer message's turn answers the older ones too, unless its own sender has left."""
        stored = [name for text in texts(events, "user") for name in NAME.findall(text)]
        answered = set(NAME.findall(" ".join(texts(events))))
        by_name = {each.name: each for each in self.sent}
        assert len(stored) == len(set(stored))
        for sent in self.sent:
            error = None if sent.task.cancelled() else sent.task.exception()
            if sent.is_dropped or sent.is_deleted:
                continue
            assert error is None or isinstance(error, StaleSessionError | SessionNotFoundError), (
                sent
            )
            if sent.name not in stored:
                assert error, f"{sent.name} is lost"
            elif sent.name not in answered:
                newer = [by_name[name] for name in stored[stored.index(sent.name) + 1 :]]
                may_give_way = sent.way != "post" or sent.kind == " wait"
                is_excused = may_give_way and any(e.is_dropped or e.is_deleted for e in newer)
                assert is_excused, f"{sent.name} has no answer"


@pytest.mark.parametrize("seed", SEEDS)
@virtual_time(start=datetime(2030, 1, 1, tzinfo=UTC))
async def test_every_message_is_answered_and_no_lease_is_left(seed, monkeypatch):
    world, engine = World(seed), _engine.current()
    other_runs, release = SessionLock._other_runs, engine.sessions.leases.release

    def other_runs_of_its_replica(lock):
        return [each for each in other_runs(lock) if each.service is lock.service]

    def release_unless_dead(key, token, version):
        if token not in world.dead_tokens:
            release(key, token, version)

    monkeypatch.setattr(SessionLock, "_other_runs", other_runs_of_its_replica)
    monkeypatch.setattr(engine.sessions.leases, "release", release_unless_dead)
    await world.rows.create_session(**IDS)
    for _ in range(1 if seed % 2 == 0 else 2):
        await world.start_replica()

    try:
        for _ in range(12):
            await world.step()
        await world.come_to_rest()

        assert [each.name for each in world.sent if not each.task.done()] == []
        assert [job for job in await Jobs().list() if not job["delivered"]] == []
        await world.replicas[0].harness.open(user_id="u", session_id="s")  # The page reconnects.
        await world.come_to_rest()
        events = await world.events()
        world.check_answers(events)
        results = Counter(each["job_id"] for each in finals(events, "work"))
        assert set(results.values()) <= {1}
        database = engine.store.database
        assert database.rows(leases.select().where(is_held(database))) == []
        assert set(holders()) <= world.dead_tokens

        for way in ("run", "converse"):
            last = world.send(world.replicas[0], way)
            await asyncio.wait_for(last.task, 10)
            assert last.name in texts(await world.events())[-1]
    finally:
        print(*world.log)
        for event in await world.events():
            print(f"{event.timestamp % 3600:.3f}", event.invocation_id[-4:], event.author, end=" ")
            print(
                event.error_code or "",
                event.content and event.content.model_dump(exclude_none=True),
            )
        for replica in world.replicas:
            await replica.harness.__aexit__(None, None, None)
