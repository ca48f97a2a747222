"""A session's lease: who holds it, for how long, and that none is left behind."""

import asyncio
import time

import pytest
from google.adk.agents import ParallelAgent
from google.adk.sessions import InMemorySessionService
from support.shared_sessions import SharedSessions, holders
from support.talk import Talk, agent_with, finals, runner_of, sleeper, texts

from adk_longrun import Harness, Jobs, _engine
from adk_longrun._core.clock import timing
from adk_longrun._core.record import Scope
from adk_longrun.offline import Situation
from adk_longrun.testing import MockGemini, call, virtual_time

KEY = Scope("app", "u", "s").key


@pytest.fixture
def short_leases(monkeypatch):
    """Gives the seconds after which a lease then expires."""
    monkeypatch.setattr(timing, "lease_seconds", 1.5)
    monkeypatch.setattr(timing, "lease_renewal_seconds", 0.1)
    return timing.lease_seconds


def echo(request):
    return f"heard {Situation.of(request).said}"


def another_replica_takes_it():
    return _engine.current().sessions.leases.take(KEY, "another replica", "", False)


async def talk_with_an_open_job(*steps):
    model = MockGemini(call("work", seconds=3600), "started", *steps, then=echo)
    talk = Talk(agent_with(model, sleeper(), follow_seconds=0), SharedSessions())
    await talk.say("go")
    return talk


@pytest.mark.parametrize("waiting", [2, 3])
@virtual_time
async def test_a_message_is_answered_though_an_earlier_one_still_waits_for_the_lease(waiting):
    talk = await talk_with_an_open_job()
    another_replica_takes_it()
    runs = []
    for number in range(waiting):
        runs.append(asyncio.create_task(talk.say(f"message {number}")))
        await asyncio.sleep(1)
    _engine.current().sessions.leases.release(KEY, "another replica", 1)

    async with asyncio.timeout(5):
        *earlier, last = await asyncio.gather(*runs)

    assert [texts(events) for events in earlier] == [[]] * (waiting - 1)
    assert f"message {waiting - 1}" in texts(last)[0]
    assert holders() == []


@virtual_time
async def test_a_run_stops_waiting_for_the_lease_once_its_holder_has_delivered_the_result():
    model = MockGemini(call("work", seconds=5), "started")
    run = asyncio.create_task(Talk(agent_with(model, sleeper()), SharedSessions()).say("go"))
    await asyncio.sleep(1)
    another_replica_takes_it()
    await asyncio.sleep(5)
    [job] = await Jobs().list()
    _engine.current().mark_delivered.blocking(job["job_id"], 0)

    assert texts(await asyncio.wait_for(run, 2)) == ["started"]


@pytest.mark.parametrize("has_harness", [False, True])
@virtual_time
async def test_a_wait_that_ends_for_a_message_which_never_comes_gets_its_reply(has_harness):
    async def ask_and_leave():
        await asyncio.sleep(1)
        _engine.current().sessions.leases.take(KEY, "another replica", "", True)

    talk = await talk_with_an_open_job(call("wait", seconds=60), "waited")
    asking = asyncio.create_task(ask_and_leave())
    if has_harness:
        async with Harness(talk.runner) as harness:
            await (await harness.open(**talk.ids)).send("wait a minute")
            await asyncio.sleep(10)
    else:
        await asyncio.wait_for(talk.say("wait a minute"), 10)
    await asking

    assert texts(await talk.stored()) == ["started", "waited"]


async def test_a_tool_that_blocks_the_event_loop_keeps_the_lease(short_leases):
    outcomes = []

    def block():
        """An ordinary sync tool."""
        time.sleep(1.5 * short_leases)
        outcomes.append(another_replica_takes_it())
        return "done"

    model = MockGemini(call("block"), "over")
    async with Harness(runner_of(agent_with(model, sleeper(), tools=[block]))) as harness:
        conversation = await harness.open(user_id="u", session_id="s")
        turn = await conversation.send("go")

    assert (outcomes, turn.text) == (["refused"], "over")
    assert holders() == []


async def test_a_renewal_says_which_holders_are_left_and_who_is_awaited(each_database):
    sessions = (await _engine.get()).sessions
    keys = {name: Scope("app", "u", name).key for name in ("quiet", "mail", "urgent", "gone")}
    for name in ("quiet", "mail", "urgent"):
        sessions.leases.take(keys[name], name, "", False)
    sessions.leases.take(keys["gone"], "its successor", "", False)
    sessions.leases.take(keys["urgent"], "a plain run", "", True)
    sessions.owed.accept.blocking(Scope("app", "u", "mail"), "message-1", "{}")

    assert sessions.leases.renew(keys) == {"quiet": False, "mail": True, "urgent": True}


@virtual_time
async def test_a_slow_model_keeps_the_lease():
    async def slowly(request):
        await asyncio.sleep(60)
        return another_replica_takes_it()

    talk = await talk_with_an_open_job(slowly)
    assert texts(await talk.say("think")) == ["refused"]


@virtual_time
async def test_a_reader_that_stops_loses_the_lease_though_a_message_keeps_asking_for_it():
    talk = await talk_with_an_open_job()
    stream = talk.stream("hello")
    await anext(stream)
    store = _engine.current().sessions.leases

    for _ in range(2 * timing.lease_seconds + 1):
        await asyncio.sleep(0.5)
        outcome = store.take(KEY, "another replica", "", True)
        if outcome != "refused":
            break

    assert outcome == "taken over"
    await stream.aclose()


@virtual_time
async def test_a_branch_that_works_keeps_the_lease_while_another_waits_for_the_reader():
    async def slowly(request):
        await asyncio.sleep(1.5 * timing.lease_seconds)
        outcomes.append(another_replica_takes_it())
        return "thought"

    async def soon(request):
        await asyncio.sleep(1)
        return "quick"

    outcomes, work = [], sleeper()
    branches = [
        agent_with(MockGemini(call("work", seconds=100, label=name), step), work, name=name)
        for name, step in (("slow", slowly), ("quick", soon))
    ]
    talk = Talk(ParallelAgent(name="both", sub_agents=branches), SharedSessions())
    stream = talk.stream("go")
    while texts([await anext(stream)]) != ["quick"]:
        pass
    await asyncio.sleep(2 * timing.lease_seconds)
    await stream.aclose()

    assert outcomes == ["refused"]


def test_a_run_whose_event_loop_has_stopped_loses_the_lease(short_leases):
    async def for_ever(request):
        loop.stop()
        await asyncio.Event().wait()

    loop = asyncio.new_event_loop()
    talk = loop.run_until_complete(talk_with_an_open_job(for_ever))
    run = loop.create_task(talk.say("think"))
    loop.run_forever()
    try:
        give_up = time.monotonic() + 30
        while (outcome := another_replica_takes_it()) == "refused" and time.monotonic() < give_up:
            time.sleep(0.05)
        assert outcome == "taken over"
    finally:
        run.cancel()
        loop.run_until_complete(asyncio.wait([run]))
        loop.close()


@pytest.mark.parametrize("opens_after", [0, 6])
@virtual_time
async def test_a_run_and_a_harness_on_in_memory_sessions_answer_a_result_once(opens_after):
    async def slowly(request):
        await asyncio.sleep(3)
        return "it is done"

    sessions = InMemorySessionService()
    model = MockGemini(call("work", seconds=5), "started", then=slowly)
    agent = agent_with(model, sleeper())
    talk = Talk(agent, sessions)
    run = asyncio.create_task(talk.say("go"))
    await asyncio.sleep(opens_after + 0.1)
    async with Harness(runner_of(agent, sessions)) as harness:
        await harness.open(user_id="u", session_id="s")
        await run
        await asyncio.sleep(30)

    events = await talk.stored()
    assert (len(finals(events, "work")), texts(events)) == (1, ["started", "it is done"])
    assert len(model.requests) == 3
