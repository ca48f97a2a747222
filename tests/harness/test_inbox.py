"""An accepted message is answered once, whatever fails first. These run in virtual time."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest
from google.adk.agents import Agent, SequentialAgent
from google.adk.sessions import InMemorySessionService
from google.adk.workflow import Workflow
from support.serving import app_of, say
from support.talk import agent_with, finals, now, runner_of, sleeper, texts

from adk_longrun import Harness, Jobs, _engine
from adk_longrun._core.record import Scope
from adk_longrun.testing import MockGemini, call, virtual_time

IDS = {"app_name": "app", "user_id": "u", "session_id": "s"}
SESSION = "/sessions/s"


class Failing(InMemorySessionService):
    def refuses(self, event):
        return False

    async def append_event(self, session, event):
        if self.refuses(event):
            raise OSError("The database is down.")
        return await super().append_event(session, event)

    async def said(self):
        events = (await self.get_session(**IDS)).events
        return texts(events, "user"), texts(events)


@asynccontextmanager
async def serving(agent, sessions, on_turn=None):
    if not await sessions.get_session(**IDS):
        await sessions.create_session(**IDS)
    async with Harness(runner_of(agent, sessions), on_turn=on_turn) as harness:
        transport = httpx.ASGITransport(app_of(harness))
        options = {"base_url": "http://app", "headers": {"x-user": "u"}}
        async with httpx.AsyncClient(transport=transport, **options) as client:
            yield client


@pytest.mark.parametrize("kind", [Agent, SequentialAgent, Workflow])
@virtual_time
async def test_the_next_server_goes_on_with_a_turn_that_was_cut_short(kind):
    async def reply(request):
        return "hello" if now() > 10 else await asyncio.Future()

    def agent():
        first = Agent(name="first", model=MockGemini(then=reply))
        steps = [first, Agent(name="second", model=MockGemini(then="again"))]
        shape = {"edges": [("START", *steps)]} if kind is Workflow else {"sub_agents": steps}
        return first if kind is Agent else kind(name="line", **shape)

    async with serving(agent(), sessions := Failing()) as client:
        await say(client, SESSION, "hi")
        await asyncio.sleep(10)
    async with serving(agent(), sessions, on_turn=print):
        await asyncio.sleep(30)
    heard, replies = await sessions.said()
    assert (heard.count("hi"), replies) == (1, ["hello"] if kind is Agent else ["hello", "again"])


@pytest.mark.parametrize("authors", [["user", "worker"], ["worker"]])
@virtual_time
async def test_a_message_outlasts_an_outage_of_the_session_service(authors):
    sessions = Failing()
    sessions.refuses = lambda event: event.author in authors and now() < 100
    async with serving(agent_with(MockGemini(then="hello")), sessions) as client:
        await say(client, SESSION, "hi")
        await asyncio.sleep(600)
    assert await sessions.said() == (["hi"], ["hello"])


@virtual_time
async def test_a_message_that_always_fails_is_dropped_and_the_next_is_answered():
    sessions = Failing()
    sessions.refuses = lambda event: "poison" in texts([event], "user")
    async with serving(agent_with(MockGemini("hello")), sessions) as client:
        for text in ("poison", "hi"):
            await say(client, SESSION, text)
        await asyncio.sleep(600)
    assert (await sessions.get_session(**IDS)).events[0].error_code == "DROPPED"
    assert await sessions.said() == (["hi"], ["hello"])


@virtual_time
async def test_a_result_that_a_message_has_waited_for_reaches_on_turn():
    async def on_turn(conversation, turn):
        turns.append(turn)

    turns, model = (
        [],
        MockGemini("hello", call("work", seconds=9), call("wait", seconds=60), "done"),
    )
    async with serving(agent_with(model, sleeper()), Failing(), on_turn) as client:
        sent = [await say(client, SESSION, text) for text in ("hi", "go")]
        await asyncio.sleep(60)
    assert [(t.id, t.text, len(finals(t.events, "work"))) for t in turns] == [(sent[1], "done", 1)]


@virtual_time
async def test_a_new_session_with_a_deleted_ones_id_gets_its_message():
    async with serving(agent_with(MockGemini("one", "two")), sessions := Failing()) as client:
        await say(client, SESSION, "a")
        await asyncio.sleep(1)
        await sessions.delete_session(**IDS)
        await sessions.create_session(**IDS)
        await say(client, SESSION, "b")
        await asyncio.sleep(10)
    assert await sessions.said() == (["b"], ["two"])


@virtual_time
async def test_a_full_inbox_says_so_and_erasing_the_user_empties_it():
    async with serving(
        agent_with(MockGemini(then=lambda _: asyncio.Future())), Failing()
    ) as client:
        for n in range(100):
            await say(client, SESSION, str(n))
        response = await client.post(f"{SESSION}/messages", json={"text": "one more"})
        assert (response.status_code, "100 messages" in response.json()["detail"]) == (429, True)
        await Jobs().erase(app="app", user="u")
        await say(client, SESSION, "one more")


@virtual_time
async def test_a_failure_of_the_session_service_is_a_json_error():
    async def fail(**ids):
        raise OSError("postgresql://secret")

    async with serving(agent_with(MockGemini()), sessions := Failing()) as client:
        sessions.get_session = fail
        response = await client.get(f"{SESSION}/jobs")
    assert (response.status_code, response.json()) == (
        500,
        {"detail": "The request failed with OSError. The server's log has the rest."},
    )


@virtual_time
async def test_a_damaged_message_is_dropped_with_a_word_and_the_next_is_answered():
    async with serving(agent_with(MockGemini("hello")), sessions := Failing()) as client:
        owed = (await _engine.get()).sessions.owed
        owed.accept.blocking(Scope(*IDS.values()), "cut-short", '{"role": "user", "par')
        await say(client, SESSION, "hi")
        await asyncio.sleep(10)
    assert "damaged" in (await sessions.get_session(**IDS)).events[0].error_message
    assert await sessions.said() == (["hi"], ["hello"])
