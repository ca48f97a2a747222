"""Delivery on the session services that are not in memory, Vertex AI's above all."""

import asyncio
import threading
import time
from datetime import UTC, datetime

import pytest
from google.adk.events import Event, EventActions
from google.adk.events.event_actions import EventCompaction
from google.adk.sessions import Session
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai import types
from support.serving import app_of, client_of
from support.talk import Talk, agent_with, finals, runner_of, texts
from support.vertex import vertex_sessions

from adk_longrun import Harness, Job, _engine, long_running
from adk_longrun._delivery import services
from adk_longrun.testing import MockGemini, call


@pytest.fixture
def no_real_models():
    """In place of the kit's guard, which refuses any Vertex client. This one is on loopback."""


@pytest.fixture
def vertex():
    with vertex_sessions() as made:
        yield made


def exporter():
    """Its job passes 50% and ends, each once the model has replied to the step before."""
    steps = threading.Semaphore(0)

    @long_running(check_ins=None)
    def work(job: Job):
        steps.acquire(timeout=30)
        job.report(1, 2)
        steps.acquire(timeout=30)

    replies = [lambda _, text=text: steps.release() or text for text in ("started", "half")]
    return agent_with(MockGemini(call("work"), *replies, then="done"), work)


async def test_a_job_in_a_long_vertex_session_reloads_none_of_it(vertex):
    service, backend = vertex
    await service.create_session(app_name="app", user_id="u", session_id="s")
    for n in range(250):
        event = Event(author="user", invocation_id="old", content=types.UserContent(f"old {n}"))
        stamp = datetime.fromtimestamp(time.time() - 3600 + 10 * n, UTC).isoformat()
        raw = event.model_dump(mode="json", by_alias=True, exclude_none=True)
        stored = {"author": "user", "invocationId": "old", "timestamp": stamp, "rawEvent": raw}
        backend.events["s"].append(stored)
    assert texts(await Talk(exporter(), service).say("go")) == ["started", "half", "done"]
    assert (backend.counts["append"], backend.counts["list all"]) == (8, 1)


@pytest.mark.parametrize(("kind", "statuses"), [("append", [429, 429]), ("list some", [503])])
async def test_a_run_outlasts_vertexs_passing_errors(vertex, kind, statuses, monkeypatch):
    monkeypatch.setattr(services, "_APPEND_PAUSES", (0.01,))
    (service, backend), left = vertex, list(statuses)
    backend.fails = lambda each, _: (
        left.pop() if each == kind and left and backend.counts["append"] >= 7 else None
    )
    talk = Talk(exporter(), service)
    assert texts(await talk.say("go")) == ["started", "half", "done"]
    assert (len(finals(await talk.stored(), "work")), left) == (1, [])


async def test_on_vertex_two_opens_make_one_session_and_another_user_gets_404(vertex):
    service, backend = vertex
    async with Harness(runner_of(exporter(), service)) as harness:
        ids = {"user_id": "ann", "session_id": "s"}
        first, second = await asyncio.gather(harness.open(**ids), harness.open(**ids))
        assert (first is second, list(backend.sessions)) == (True, ["s"])
        with pytest.raises(ValueError, match="another user's"):
            await harness.open(user_id="u", session_id="s")
        async with client_of(app_of(harness)) as client:
            for session in ("s", "not.an.id"):
                assert (await client.get(f"/sessions/{session}/jobs")).status_code == 404


async def test_a_message_is_kept_though_a_result_is_stored_just_before_it():
    has_loaded, has_stored, release = asyncio.Event(), asyncio.Event(), threading.Event()

    class Racing(SqliteSessionService):
        async def append_event(self, session, event):
            if "meanwhile" in texts([event], "user"):
                has_loaded.set()
                await has_stored.wait()
            return await super().append_event(session, event)

    @long_running(check_ins=None)
    def work():
        release.wait(30)

    talk = Talk(agent_with(MockGemini(call("work"), "started", then="ok"), work), Racing("s.db"))
    async for event in talk.stream("go"):
        if texts([event]) == ["started"]:
            second = asyncio.create_task(talk.say("meanwhile"))
            await has_loaded.wait()
            release.set()
    has_stored.set()
    assert texts(await second) == ["ok"]
    events = await talk.stored()
    assert ("meanwhile" in texts(events, "user"), len(finals(events, "work"))) == (True, 1)


async def test_a_stream_that_is_dropped_while_its_lease_is_being_released_still_frees_it(
    monkeypatch,
):
    engine, releasing, dropped = await _engine.get(), asyncio.Event(), asyncio.Event()
    real_call, real_take, takes = engine.database.call, engine.sessions.leases.take, []

    async def slow_to_release(method, *args, **options):
        if getattr(method, "__name__", "") == "release":
            releasing.set()
            await dropped.wait()
        return await real_call(method, *args, **options)

    def take(*args):
        takes.append(real_take(*args))
        return takes[-1]

    @long_running(check_ins=None)
    async def work():
        await asyncio.sleep(60)

    monkeypatch.setattr(engine.database, "call", slow_to_release)
    monkeypatch.setattr(engine.sessions.leases, "take", take)
    model = MockGemini(call("work"), "started", "yes")
    talk = Talk(agent_with(model, work), SqliteSessionService("s.db"))
    first = asyncio.create_task(talk.say("go"))
    await releasing.wait()
    first.cancel()
    await asyncio.wait([first])
    dropped.set()
    await talk.say_then_stop("still there?", at="yes")
    assert "taken over" not in takes


def test_an_event_is_dated_after_what_a_summary_covers_though_the_clock_is_behind():
    covered = EventCompaction(
        start_timestamp=100, end_timestamp=100, compacted_content=types.ModelContent("In short.")
    )
    summary = Event(author="user", timestamp=90, actions=EventActions(compaction=covered))
    events = [Event(author="worker", timestamp=100), summary]
    session = Session(app_name="app", user_id="u", id="s", events=events, last_update_time=90)
    update = Event(author="worker", timestamp=91)
    services.set_timestamp(update, session)
    assert update.timestamp > 100
