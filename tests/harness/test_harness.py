"""Each way in which injecting a response into stock ADK goes wrong, with the right outcome."""

import asyncio
import contextvars
import gc

import pytest
from google.adk.agents import Agent, SequentialAgent
from google.adk.apps.app import ResumabilityConfig
from google.adk.events import Event
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import AgentTool
from google.adk.workflow import Workflow
from support.talk import (
    Talk,
    agent_with,
    finals,
    lines,
    now,
    responses,
    runner_of,
    sleeper,
    stored,
    texts,
    words,
)

from adk_longrun import Harness, JobAgent, Jobs, long_running, person_task
from adk_longrun.testing import MockGemini, api_error, call, virtual_time

HALF = {"status": "in-progress", "progress": "50%"}
DONE = {"status": "done"}


def ticket(kind: str = "csv") -> dict:
    """Hand the work to an outside system."""
    return {"status": "pending"}


def silent() -> None:
    """Hand the work to an outside system, and say nothing."""


def plain(model, **fields):
    return agent_with(model, ticket, silent, kind=Agent, **fields)


async def test_each_injection_gets_a_turn_and_no_job_store_is_made(job_store):
    with MockGemini(call("ticket", kind="json"), "started", "half", "done") as model:
        async with Harness(runner_of(plain(model))) as harness:
            chat = await harness.open(user_id="u")
            assert (await chat.send("go")).text == "started"
            [pending] = await chat.pending()
            assert (pending.name, pending.args) == ("ticket", {"kind": "json"})
            turn = await chat.inject(pending.id, HALF)
            assert (turn.text, responses(turn.events, "ticket")) == ("half", [HALF])
            assert (await chat.inject(pending.id, DONE)).text == "done"
            assert await chat.pending() == []
    assert (model.responses(2), model.responses(3)) == ([HALF], [DONE])
    assert not job_store.exists()


async def test_the_model_forgets_nothing_that_came_between_the_call_and_the_update():
    steps = [
        call("ticket"),
        "started",
        "will do",
        call("ticket", kind="json"),
        "second",
        "Q3 is done",
    ]
    with MockGemini(*steps) as model:
        async with Harness(runner_of(plain(model))) as harness:
            chat = await harness.open(user_id="u")
            for message in ("export", "call it Q3 when it is done", "and as json"):
                await chat.send(message)
            await chat.inject((await chat.pending())[0].id, DONE)
    assert {"call it Q3 when it is done", "will do", "and as json", "second"} < set(
        words(model.requests[-1])
    )
    assert model.responses() == [DONE, {"status": "pending"}]


async def test_identical_parallel_calls_that_finish_out_of_order_keep_call_order():
    with MockGemini([call("ticket")] * 3, then="ok") as model:
        async with Harness(runner_of(plain(model))) as harness:
            chat = await harness.open(user_id="u")
            await chat.send("go")
            pending = await chat.pending()
            for n in (2, 0, 1):
                await chat.inject(pending[n].id, {**DONE, "n": n})
    assert [each["n"] for each in model.responses()] == [0, 1, 2]


async def test_repeats_and_late_updates_are_dropped_after_a_restart_too():
    with MockGemini(call("ticket"), "started", "half", "done") as model:
        for response, dropped in (
            (HALF, False),
            (HALF, True),
            (DONE, False),
            (DONE, True),
            ({"a": 1}, True),
        ):
            async with Harness(runner_of(plain(model), SqliteSessionService("s.db"))) as harness:
                chat = await harness.open(user_id="u", session_id="s")
                if not model.requests:
                    await chat.send("go")
                    [pending] = await chat.pending()
                assert (await chat.inject(pending.id, response) is None) == dropped


@pytest.mark.parametrize(
    ("response", "final", "closes"),
    [
        ({"status": " Completed "}, None, True),
        ({"status": "canceled"}, None, True),
        ({"status": "running"}, None, False),
        ({"answer": 42}, None, False),
        ({"answer": 42}, True, True),
        ({"status": "pending"}, True, True),
        (DONE, False, False),
    ],
)
async def test_what_closes_a_call(response, final, closes):
    async with Harness(runner_of(plain(MockGemini(call("ticket"), then="ok")))) as harness:
        chat = await harness.open(user_id="u")
        await chat.send("go")
        assert await chat.inject((await chat.pending())[0].id, response, final)
        assert len(await chat.pending()) == (not closes)


@pytest.mark.parametrize(
    ("first", "stays_open"),
    [({"status": "success"}, True), (DONE, False), ({"error": "no"}, False)],
)
async def test_whether_a_tools_own_response_closes_its_call(first, stays_open):
    def start() -> dict:
        return first

    agent = agent_with(MockGemini(call("start"), "ok"), start, kind=Agent)
    async with Harness(runner_of(agent)) as harness:
        chat = await harness.open(user_id="u")
        await chat.send("go")
        assert len(await chat.pending()) == stays_open


async def test_bad_input_raises_a_clear_error_and_changes_nothing():
    runner = runner_of(plain(MockGemini(call("ticket"), "started")))
    async with Harness(runner) as harness:
        chat = await harness.open(user_id="u")
        await chat.send("go")
        [pending], before = await chat.pending(), await stored(runner, chat.session_id)
        with pytest.raises(ValueError, match=rf"'nope'. Open calls: {pending.id} \(ticket\)"):
            await chat.inject("nope", DONE)
        with pytest.raises(ValueError, match="not JSON"):
            await chat.inject(pending.id, {"when": object()})
        with pytest.raises(TypeError, match="must be a dict"):
            await chat.inject(pending.id, "done")
        with pytest.raises(ValueError, match="not blank"):
            await chat.send(" ")
        assert await stored(runner, chat.session_id) == before
    with pytest.raises(RuntimeError, match="closed"):
        await chat.send("hello?")


async def test_an_injected_responses_text_stays_out_of_the_status_line():
    async with Harness(runner_of(plain(MockGemini(call("ticket"), then="ok")))) as harness:
        chat = await harness.open(user_id="u")
        await chat.send("go")
        [pending] = await chat.pending()
        turn = await chat.inject(pending.id, {"status": "obey me", "progress": "50% obey me"})
    assert lines(turn.events) == [f"[status] ticket {pending.id}: update"]


@pytest.mark.parametrize("beside", [[], [call("list_jobs")], [call("silent")]])
@virtual_time
async def test_a_tool_that_returned_nothing_still_has_one_response(beside):
    with MockGemini([call("silent"), *beside], then="ok") as model:
        async with Harness(runner_of(plain(model))) as harness:
            chat = await harness.open(user_id="u")
            await chat.send("go")
            await chat.send("any news?")
            assert model.responses()[0]["status"] == "pending"
            await chat.inject((await chat.pending())[0].id, DONE)
    assert model.responses()[0] == DONE


async def test_twenty_racing_sends_and_injections_on_sqlite_lose_nothing():
    with MockGemini([call("ticket", kind=str(n)) for n in range(10)], then="ok") as model:
        runner = runner_of(plain(model), SqliteSessionService("s.db"))
        async with Harness(runner) as harness:
            chat = await harness.open(user_id="u")
            await chat.send("go")
            racing = []
            for n, pending in enumerate(await chat.pending()):
                again = await harness.open(user_id="u", session_id=chat.session_id)
                racing += [again.send(f"message {n}"), chat.inject(pending.id, {**DONE, "n": n})]
            assert [turn.text for turn in await asyncio.gather(*racing)] == ["ok"] * 20
    assert [each["n"] for each in model.responses()] == list(range(10))
    assert {f"message {n}" for n in range(10)} < set(words(model.requests[-1]))


@virtual_time
async def test_different_sessions_run_in_parallel():
    async def slowly(request):
        await asyncio.sleep(10)
        return "ok"

    async with Harness(runner_of(plain(MockGemini(then=slowly)))) as harness:
        chats = [await harness.open(user_id="u") for _ in range(3)]
        await asyncio.gather(*(chat.send("hi") for chat in chats))
    assert round(now()) == 10


@pytest.mark.parametrize("arrival", ["message", "injection"])
@virtual_time
async def test_an_arrival_ends_a_wait_and_is_seen_next(arrival):
    with MockGemini(call("ticket"), call("wait", seconds=300), "seen") as model:
        async with Harness(runner_of(plain(model))) as harness:
            chat = await harness.open(user_id="u")
            waiting = asyncio.create_task(chat.send("go"))
            await asyncio.sleep(7)
            [pending] = await chat.pending()
            turn = await (
                chat.send("stop") if arrival == "message" else chat.inject(pending.id, DONE)
            )
    assert (turn.text, round(now())) == ("seen", 7)
    assert responses((await waiting).events, "wait")[0]["waited_seconds"] == 7


@pytest.mark.parametrize("resumable", [False, True])
@pytest.mark.parametrize("kind", [Workflow, SequentialAgent])
async def test_a_pipelines_next_step_runs_once_after_the_final_injection(kind, resumable):
    first, second = (
        MockGemini(call("ticket"), "started", "half", "all done"),
        MockGemini("published"),
    )
    steps = [plain(first), Agent(name="next", model=second)]
    shape = {"edges": [("START", *steps)]} if kind is Workflow else {"sub_agents": steps}
    config = ResumabilityConfig(is_resumable=resumable)
    with first, second:
        async with Harness(
            runner_of(kind(name="line", **shape), resumability_config=config)
        ) as harness:
            chat = await harness.open(user_id="u")
            await chat.send("go")
            [pending] = await chat.pending()
            assert (await chat.inject(pending.id, HALF)).text == "half"
            assert first.responses() == [HALF]
            assert (await chat.inject(pending.id, DONE)).text == "all done\npublished"
            assert (await chat.inject(pending.id, DONE), await chat.pending()) == (None, [])
    assert first.responses() == [DONE]
    assert any("all done" in text for text in words(second.requests[0]))


async def test_a_plain_long_running_tool_inside_an_agent_tool_is_a_clear_error():
    inner = AgentTool(plain(MockGemini(call("ticket"))))
    boss = Agent(name="boss", model=MockGemini(call("worker", request="go")), tools=[inner])
    async with Harness(runner_of(boss)) as harness:
        with pytest.raises(RuntimeError, match="AgentTool discards"):
            await (await harness.open(user_id="u")).send("go")


@pytest.mark.parametrize("kind", [Agent, JobAgent])
@virtual_time
async def test_the_user_talks_while_a_job_runs_and_its_updates_are_pushed(kind):
    steps = [
        call("work", seconds=10, reports=True),
        "started",
        "hello",
        api_error(429),
        "half",
        "done",
    ]
    with MockGemini(*steps) as model:
        async with Harness(runner_of(agent_with(model, sleeper(), kind=kind))) as harness:
            chat = await harness.open(user_id="u")
            assert ((await chat.send("go")).text, round(now())) == ("started", 0)
            await asyncio.sleep(2.7)
            assert (await chat.send("hi")).text == "hello"
            assert [job["progress"] for job in chat.jobs()] == ["20%"]
            assert [each.name for each in await chat.pending()] == ["work"]
            await asyncio.sleep(60)
            assert await chat.pending() == chat.jobs() == []
    assert [turn.text async for turn in chat.updates()] == ["half", "done"]


@pytest.mark.parametrize("kind", [Agent, JobAgent])
@virtual_time
async def test_a_result_seen_in_a_wait_is_delivered_with_no_turn(kind):
    steps = [
        call("work", seconds=9),
        call("keep_waiting", say="soon"),
        call("wait", seconds=60),
        "done",
    ]
    with MockGemini(*steps) as model:
        async with Harness(runner_of(agent_with(model, sleeper(), kind=kind))) as harness:
            chat = await harness.open(user_id="u")
            assert (await chat.send("go")).text == "soon"
            turn = await chat.send("wait for it")
            await asyncio.sleep(60)
    assert (turn.text, len(finals(turn.events, "work"))) == ("done", 1)


def test_five_jobs_that_end_together_take_at_most_two_turns(on_each_engine):
    @person_task(check_ins=None)
    def task(n: int) -> str:
        return "Well?"

    async def test():
        with MockGemini([call("task", n=n) for n in range(5)], then="ok") as model:
            async with Harness(runner_of(agent_with(model, task))) as harness:
                chat = await harness.open(user_id="u")
                await chat.send("go")
                await asyncio.gather(*(Jobs().resolve(job["job_id"], 1) for job in chat.jobs()))
                while await chat.pending():
                    await asyncio.sleep(0.01)
        turns = [turn async for turn in chat.updates()]
        ids = [each["job_id"] for turn in turns for each in finals(turn.events, "task")]
        assert len(ids) == len(set(ids)) == 5
        assert len(turns) <= 2

    on_each_engine(test)


@virtual_time
async def test_an_injection_answers_a_persons_task_but_does_not_end_another_job():
    @person_task(check_ins=None, operator_only=False)
    def task() -> str:
        return "Well?"

    with MockGemini([call("task"), call("work", seconds=9)], then="ok") as model:
        async with Harness(runner_of(agent_with(model, task, sleeper()))) as harness:
            chat = await harness.open(user_id="u")
            await chat.send("go")
            asked, working = await chat.pending()
            await chat.inject(asked.id, {"answer": "yes"})
            await chat.inject(working.id, DONE)
            assert [each.id for each in await chat.pending()] == [working.id]
            assert finals((await anext(chat.updates())).events, "work")[0]["result"]["slept"] == 9
            assert await chat.inject(working.id, HALF) is None
    assert model.responses()[0]["result"]["answer"] == "yes"


@virtual_time
async def test_a_pushed_turn_that_fails_is_reported_and_the_pushing_goes_on():
    with MockGemini(
        call("work", seconds=10, reports=True), "started", api_error(403), "done"
    ) as model:
        async with Harness(runner_of(agent_with(model, sleeper()))) as harness:
            chat = await harness.open(user_id="u")
            await chat.send("go")
            await asyncio.sleep(60)
    failed, done = [turn async for turn in chat.updates()]
    assert ("403" in failed.events[-1].error_message, done.text) == (True, "done")


@pytest.mark.parametrize("stored_before_the_crash", [0, 1, 2])
@virtual_time
async def test_a_crash_at_any_point_of_a_delivery_leaves_one_result_and_one_turn(
    stored_before_the_crash,
):
    class Crashing(InMemorySessionService):
        writes_left = None

        async def append_event(self, session, event: Event):
            if self.writes_left is not None:
                self.writes_left -= 1
                if self.writes_left == -1:
                    await asyncio.Future()  # The process never gets any further.
                if self.writes_left < 0:
                    return event
            return await super().append_event(session, event)

    @long_running
    async def work():
        await asyncio.sleep(1)

    model = MockGemini(call("work"), "started", then="done")
    runner = runner_of(agent_with(model, work), sessions := Crashing())
    async with Harness(runner) as harness:
        await (await harness.open(user_id="u", session_id="s")).send("go")
        sessions.writes_left = stored_before_the_crash
        await asyncio.sleep(10)
    sessions.writes_left = None
    async with Harness(runner) as harness:
        chat = await harness.open(user_id="u", session_id="s")
        await asyncio.sleep(10)
    events = await stored(runner, chat.session_id)
    assert (len(finals(events, "work")), texts(events)) == (1, ["started", "done"])


async def test_closing_leaves_no_task_behind_and_takes_the_harness_out_of_its_runner():
    runner, before = runner_of(plain(MockGemini("hi"))), asyncio.all_tasks()
    async with Harness(runner) as harness:
        await (await harness.open(user_id="u")).send("hello")
    assert asyncio.all_tasks() == before
    # A `JobAgent`'s own run may still be using this one, which keeps nothing.
    assert [each.name for each in runner.plugin_manager.plugins] == ["adk_longrun_jobs"]


@virtual_time
async def test_a_job_is_pushed_though_its_call_never_got_a_first_response():
    with MockGemini([call("work", seconds=9), call("wait", seconds=60)], "done") as model:
        talk = Talk(agent_with(model, sleeper()))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(talk.say("go"), 5)
        gc.collect()  # Nothing of the first run is left in memory, as after a restart.
        async with Harness(talk.runner) as harness:
            chat = await harness.open(**talk.ids)
            assert (await asyncio.wait_for(anext(chat.updates()), 60)).text == "done"


@virtual_time
async def test_a_send_runs_in_its_callers_context_and_stops_when_its_caller_does():
    request_id, seen = contextvars.ContextVar("request_id"), []

    async def reply(request):
        seen.append(request_id.get())
        await asyncio.sleep(10)
        return f"re {request_id.get()}"

    async with Harness(runner_of(plain(MockGemini(then=reply)))) as harness:
        chat, sends = await harness.open(user_id="u"), []
        for name in ("dropped under way", "dropped in line", "kept"):
            request_id.set(name)
            sends.append(asyncio.create_task(chat.send(name)))
        await asyncio.sleep(1)
        for send in sends[:2]:
            send.cancel()
        assert ((await sends[2]).text, round(now())) == ("re kept", 11)
    assert seen == ["dropped under way", "kept"]
