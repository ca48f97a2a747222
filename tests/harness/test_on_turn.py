"""`on_turn`, `events()` and two harnesses on one session, in virtual time."""

import asyncio
import gc
import weakref
from collections import Counter

import pytest
from google.adk.agents import Agent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.errors import StaleSessionError
from google.adk.events import Event
from google.adk.sessions import InMemorySessionService
from google.genai import types
from support.talk import (
    agent_with,
    finals,
    now,
    responses,
    runner_of,
    sleeper,
    stored,
    texts,
    words,
)

from adk_longrun import Harness, Job, JobAgent, Jobs, long_running
from adk_longrun._core import clock
from adk_longrun.offline import Situation
from adk_longrun.testing import MockGemini, api_error, call, virtual_time


def reply(request):
    """A number starts a job of that many seconds."""
    situation = Situation.of(request)
    if situation.said.isdigit():
        return call("work", seconds=int(situation.said), reports=True)
    return f"re {situation.said}" if situation.said else situation.calls[-1].response["status"]


def replicas(count=1, model=None, kind=JobAgent, job=None, sessions=None):
    sessions, job = sessions or InMemorySessionService(), job or sleeper()
    model = model or MockGemini(then=reply)
    return [runner_of(agent_with(model, job, kind=kind), sessions) for _ in range(count)]


async def start_and_leave(runner, *session_ids, message="10"):
    async with Harness(runner) as harness:
        for session_id in session_ids:
            await (await harness.open(user_id="u", session_id=session_id)).send(message)


class Handler(list):
    async def __call__(self, conversation, turn):
        self.append((conversation.user_id, conversation.session_id, turn.text))


@pytest.mark.parametrize("kind", [Agent, JobAgent])
@virtual_time
async def test_a_closed_session_gets_its_result_once_and_no_milestone(kind):
    old, new, other = replicas(3, kind=kind)
    await start_and_leave(old, "s")
    async with Harness(new, on_turn=(handed := Handler())), Harness(other, on_turn=handed):
        await asyncio.sleep(86400)
    assert handed == [("u", "s", "done")]
    assert texts(await stored(new)) == ["in-progress", "done"]


@virtual_time
async def test_an_open_session_gets_its_milestones_too_and_the_handler_may_send():
    async def on_turn(conversation, turn):
        handed.append(turn.text)
        if turn.text == "done":
            handed.append((await conversation.send("thanks")).text)
            await conversation.close()

    handed = []
    async with Harness(*replicas(), on_turn=on_turn) as harness:
        await (await harness.open(user_id="u")).send("200")
        await asyncio.sleep(300)
    assert handed == ["in-progress", "done", "re thanks"]


@virtual_time
async def test_a_question_wakes_a_closed_session_once():
    @long_running(restartable=True, name="work", check_ins=None)
    async def work(job: Job, seconds: int, reports: bool):
        await job.sleep(seconds)
        return await job.ask("Publish?")

    [runner] = replicas(job=work)
    await start_and_leave(runner, "s")
    handed = Handler()
    for _ in range(2):
        async with Harness(runner, on_turn=handed):
            await asyncio.sleep(600)
    async with Harness(runner, on_turn=handed):
        await Jobs().resolve((await Jobs().list())[0]["job_id"], "yes")
        await asyncio.sleep(10)
    assert [text for *_, text in handed] == ["pending", "done"]


@virtual_time
async def test_a_failing_handler_is_retried_with_backoff_and_holds_up_no_other_session():
    tries, others = [], []

    async def on_turn(conversation, turn):
        if conversation.session_id.startswith("hangs"):
            await asyncio.Future()
        elif conversation.session_id == "fine":
            others.append(now())
        else:
            tries.append((now(), turn.id, turn.text))
            if len(tries) < 7:
                raise OSError("The chat service is down.")

    [runner] = replicas(model=(model := MockGemini(then=reply)))
    await start_and_leave(runner, "fails", *(f"hangs-{n}" for n in range(22)), "fine", message="1")
    async with Harness(runner, on_turn=on_turn):
        await asyncio.sleep(120)
    assert [at < 5 for at in others] == [True]
    assert (len(tries), len({each[1:] for each in tries})) == (7, 1)
    assert tries[-1][0] - tries[-2][0] >= 32 > 4 * (tries[1][0] - tries[0][0])
    assert len(model.requests) == 24 * 3


@pytest.mark.parametrize("stopped_in", ["the model", "on_turn"])
@virtual_time
async def test_a_turn_that_a_stop_cut_short_is_handed_over_by_the_next_harness(stopped_in):
    async def model_step(request):
        if stopped_in == "the model" and 9 < now() < 20:
            await asyncio.Future()
        return reply(request)

    async def on_turn(conversation, turn):
        turns.append(turn)
        if now() < 20:
            await asyncio.Future()

    turns, [runner] = [], replicas(model=MockGemini(then=model_step))
    await start_and_leave(runner, "s")
    for _ in range(2):
        async with Harness(runner, on_turn=on_turn):
            await asyncio.sleep(30)
    assert len(turns) == {"the model": 1, "on_turn": 2}[stopped_in]
    assert len({turn.id for turn in turns}) == 1
    assert (turns[-1].text, len(finals(turns[-1].events, "work"))) == ("done", 1)
    assert len(finals(await stored(runner), "work")) == 1


@virtual_time
async def test_a_model_outage_ends_in_one_turn_for_the_handler():
    model = MockGemini(then=lambda request: api_error(503) if 5 < now() < 200 else reply(request))
    [runner] = replicas(model=model)
    await start_and_leave(runner, "s")
    async with Harness(runner, on_turn=(handed := Handler())):
        await asyncio.sleep(900)
    assert handed == [("u", "s", "done")]


@virtual_time
async def test_a_backlog_is_taken_at_a_bounded_rate():
    seconds = Counter()

    async def on_turn(conversation, turn):
        seconds[int(now())] += 1

    [runner] = replicas()
    await start_and_leave(runner, *map(str, range(45)), message="1")
    await asyncio.sleep(5)
    async with Harness(runner, on_turn=on_turn):
        await asyncio.sleep(10)
    assert (seconds.total(), max(seconds.values()) <= 21) == (45, True)


@virtual_time
async def test_an_idle_conversation_is_let_go_and_one_that_is_held_still_works():
    async with Harness(*replicas(), on_turn=(handed := Handler())) as harness:
        held, idle = [await harness.open(user_id="u", session_id=id) for id in ("held", "idle")]
        await idle.send("2")
        idle = weakref.ref(idle)
        await asyncio.sleep(120)
        gc.collect()
        assert idle() is None
        await held.send("2")
        await asyncio.sleep(10)
    assert ("u", "held", "done") in handed


@virtual_time
async def test_the_jobs_of_another_session_service_are_left_alone():
    [theirs], [ours] = replicas(), replicas()
    await start_and_leave(theirs, "s")
    async with Harness(ours, on_turn=(handed := Handler())):
        await asyncio.sleep(60)
    async with Harness(theirs) as harness:
        chat = await harness.open(user_id="u", session_id="s")
        assert ((await anext(chat.updates())).text, handed) == ("done", [])


@virtual_time
async def test_opening_a_session_while_another_replica_answers_repeats_no_model_turn():
    async def slowly(request):
        await asyncio.sleep(30)
        return "done"

    with MockGemini(call("work", seconds=5), "started", slowly) as model:
        a, b = replicas(2, model)
        async with Harness(a) as first, Harness(b) as second:
            await (await first.open(user_id="u", session_id="s")).send("go")
            await asyncio.sleep(10)
            await second.open(user_id="u", session_id="s")
            await asyncio.sleep(100)
    assert texts(await stored(a)) == ["started", "done"]


@pytest.mark.parametrize("frozen_in", ["the model", "the write"])
@virtual_time
async def test_a_frozen_holder_loses_the_session_and_its_reply_is_dropped(frozen_in, caplog):
    thaw, replies = asyncio.Event(), iter(["old", "new"])

    class Sessions(InMemorySessionService):
        async def append_event(self, session, event):
            if frozen_in == "the write":  # Then only the service's own check can stop it.
                if texts([event]) == ["old"]:
                    await thaw.wait()
                if (await stored(a))[-1:] and (await stored(a))[-1].id != session.events[-1].id:
                    raise StaleSessionError
            return await super().append_event(session, event)

    async def answer(request):
        if (text := next(replies)) == "new":
            thaw.set()
            await asyncio.sleep(5)
        elif frozen_in == "the model":
            await thaw.wait()
            await asyncio.sleep(3)
        return text

    model = MockGemini(call("work", seconds=1), "started", answer, answer)
    a, b = replicas(2, model, sessions=Sessions())
    async with Harness(a) as first, Harness(b) as second:
        await (await first.open(user_id="u", session_id="s")).send("go")
        await asyncio.sleep(2)
        clock.source = lambda earlier=clock.source: earlier() + 60
        await second.open(user_id="u", session_id="s")
        await asyncio.sleep(60)
    assert texts(await stored(a)) == ["started", "new"]
    assert [each.message for each in caplog.records if each.name == "adk_longrun"] == []


@virtual_time
async def test_leaving_lets_a_handler_finish_so_that_it_is_not_called_again():
    async def on_turn(conversation, turn):
        calls.put_nowait(turn.id)
        await asyncio.sleep(2)

    calls, [runner] = asyncio.Queue(), replicas()
    await start_and_leave(runner, "s")
    async with Harness(runner, on_turn=on_turn):
        await calls.get()
    async with Harness(runner, on_turn=on_turn):
        await asyncio.sleep(60)
    assert calls.empty()


@virtual_time
async def test_a_replica_pushes_the_job_that_another_started():
    a, b = replicas(2)
    async with Harness(b) as harness:
        chat = await harness.open(user_id="u", session_id="s")
        await start_and_leave(a, "s")
        await asyncio.sleep(60)
    assert [turn.text async for turn in chat.updates()] == ["in-progress", "done"]


@virtual_time
async def test_a_message_to_one_harness_ends_a_wait_in_another():
    with MockGemini(call("wait", seconds=300), "seen") as model:
        a, b = replicas(2, model)
        async with Harness(a) as first, Harness(b) as second:
            waiting = asyncio.create_task(
                (await first.open(user_id="u", session_id="s")).send("go")
            )
            await asyncio.sleep(40)
            turn = await (await second.open(user_id="u", session_id="s")).send("stop")
    assert (turn.text, round(now())) == ("seen", 40)
    assert responses((await waiting).events, "wait")[0]["waited_seconds"] == 40


@virtual_time
async def test_every_reader_on_every_replica_gets_every_event_and_the_progress():
    async def read(conversation, after=None, pause=0):
        return [await asyncio.sleep(pause, item) async for item in conversation.events(after)]

    a, b = replicas(2)
    streaming = RunConfig(streaming_mode=StreamingMode.SSE)
    async with Harness(a, run_config=streaming) as first, Harness(b) as second:
        here, there = [await each.open(user_id="u", session_id="s") for each in (first, second)]
        last = (await here.send("hello")).events[-1]
        reads = (read(here), read(there), read(there, pause=20), read(there, after=last.id))
        readers = asyncio.gather(*reads)
        await asyncio.sleep(1)
        await here.send("10")
        await asyncio.sleep(60)
    local, remote, slow, late = await readers

    def ids(items):
        return [each.id for each in items if isinstance(each, Event) and not each.partial]

    def progress(items):
        return [each["progress"] for each in items if isinstance(each, dict)]

    assert ids(local) == ids(remote) == ids(slow) == ids(await stored(a))
    assert ids(late) == ids(local)[2:]
    assert {"30%", "70%", "100%"} < set(progress(remote))
    assert progress(slow) == ["100%"]
    assert [any(getattr(e, "partial", False) for e in each) for each in (local, remote)] == [1, 0]


async def test_send_takes_content_and_a_change_of_state(job_store):
    picture = types.Part.from_bytes(data=b"\xff", mime_type="image/png")
    with MockGemini("seen", "again") as model:
        runner = runner_of(Agent(name="a", model=model, instruction="Speak {language}."))
        async with Harness(runner) as harness:
            chat = await harness.open(user_id="u", session_id="s")
            await chat.send(types.UserContent(["look", picture]), state_delta={"language": "Welsh"})
            await chat.send(message="by keyword")
            for blank in (types.Content(parts=[]), types.UserContent(" "), None, 5):
                with pytest.raises(ValueError, match="not blank"):
                    await chat.send(blank)
            assert texts([await anext(chat.events())], "user") == ["look"]
    assert model.requests[0].contents[0].parts[1] == picture
    assert "Speak Welsh." in model.requests[0].config.system_instruction
    assert (words(model.requests[1])[-1], job_store.exists()) == ("by keyword", False)


@virtual_time
async def test_a_handler_that_hangs_once_is_stopped_logged_and_called_again(caplog):
    async def on_turn(conversation, turn):
        called_at.append(round(now()))
        if len(called_at) == 1:
            await asyncio.Future()

    called_at, [runner] = [], replicas()
    await start_and_leave(runner, "s")
    async with Harness(runner, on_turn=on_turn):
        await asyncio.sleep(1000)
    assert (len(called_at), called_at[1] - called_at[0] >= 300) == (2, True)
    assert "on_turn did not return within 300 seconds" in caplog.text
