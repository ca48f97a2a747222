"""A session's lease: who holds it, for how long, and that none is left behind."""

import asyncio

import pytest
from support.shared_sessions import SharedSessions, holders
from support.talk import Talk, agent_with, sleeper, texts

from adk_longrun import _runtime
from adk_longrun._model.record import Scope
from adk_longrun.offline import Situation
from adk_longrun.testing import MockGemini, call, virtual_time

KEY = Scope("app", "u", "s").key


def echo(request):
    return f"heard {Situation.of(request).said}"


async def talk_with_an_open_job():
    model = MockGemini(call("work", seconds=3600), "started", then=echo)
    talk = Talk(agent_with(model, sleeper(), follow_seconds=0), SharedSessions())
    await talk.say("go")
    return talk


@pytest.mark.parametrize("waiting", [2, 3])
@virtual_time
async def test_a_message_is_answered_though_an_earlier_one_still_waits_for_the_lease(waiting):
    talk = await talk_with_an_open_job()
    leases = _runtime.current().sessions.leases
    leases.take(KEY, "another replica", "", False)
    runs = []
    for number in range(waiting):
        runs.append(asyncio.create_task(talk.say(f"message {number}")))
        await asyncio.sleep(1)
    leases.release(KEY, "another replica", 1)

    async with asyncio.timeout(5):
        *earlier, last = await asyncio.gather(*runs)

    assert [texts(events) for events in earlier] == [[]] * (waiting - 1)
    assert f"message {waiting - 1}" in texts(last)[0]
    assert holders() == []
