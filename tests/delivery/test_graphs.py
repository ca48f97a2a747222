"""Jobs as the nodes of a `Workflow`."""

import asyncio
import json
from contextlib import AsyncExitStack
from itertools import pairwise

import pytest
from google.adk.apps.app import ResumabilityConfig
from google.adk.events import Event, RequestInput
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from google.adk.tools import LongRunningFunctionTool
from google.adk.workflow import JoinNode, RetryConfig, Workflow, node
from support.talk import Talk, agent_with, by_hand, calls, lines, now, responses, texts

from adk_longrun import Harness, Job, JobError, Jobs, long_running, person_task
from adk_longrun.testing import MockGemini, call, virtual_time

PAUSE = "adk_request_input"


class Shop:
    """Makes a graph's nodes and runs it, bare or wrapped, and with or without a harness."""

    def __init__(self, is_wrapped, is_pushed, is_resumable):
        self.is_wrapped, self.is_pushed, self.is_resumable = is_wrapped, is_pushed, is_resumable
        self.ran, self.got, self.chat, self._stack = [], [], None, AsyncExitStack()

    def job(self, name, seconds=10, then=lambda job: asyncio.sleep(0)):
        async def body(job: Job, item: str = "book") -> dict:
            self.ran.append(name)
            for done in range(seconds):
                job.report(done, seconds)
                await asyncio.sleep(1)
            return {"item": item, "by": await then(job) or name}

        body.__name__ = name
        return self.node(long_running(name=name, restartable=True)(body))

    def node(self, function):
        return LongRunningFunctionTool(function) if self.is_wrapped else function

    def graph(self, *chain, edges=None):
        def begin():
            return {"item": "book"}

        def note(node_input):
            self.got.append(node_input)

        edges = edges(begin, note) if edges else [("START", begin, *chain, note)]
        config = ResumabilityConfig(is_resumable=self.is_resumable)
        self.talk = Talk(Workflow(name="shop", edges=edges), resumability_config=config)
        return self

    async def __aenter__(self):
        if self.is_pushed:
            harness = await self._stack.enter_async_context(Harness(self.talk.runner))
            self.chat = await harness.open(**self.talk.ids)
        return self

    async def __aexit__(self, *error):
        await self._stack.aclose()

    def say(self, text):
        return asyncio.create_task(self.chat.send(text) if self.chat else self.talk.say(text))

    async def finish(self, text):
        """A failure shows in the session's events."""
        await asyncio.gather(self.say(text), return_exceptions=True)
        await asyncio.sleep(200)
        return await self.talk.stored()


@pytest.fixture(
    params=[
        "bare",
        "wrapped",
        "bare, pushed",
        "wrapped, pushed",
        "wrapped, pushed, resumable",
        "bare, resumable",
    ]
)
def shop(request):
    return Shop(*(word in request.param for word in ("wrapped", "pushed", "resumable")))


@virtual_time
async def test_the_next_node_gets_the_result_and_a_graph_that_has_ended_starts_afresh(shop):
    async with shop.graph(shop.job("charge"), shop.job("ship")):
        for _ in range(2):
            await shop.finish("go")
    assert (shop.ran, shop.got) == (["charge", "ship"] * 2, [{"item": "book", "by": "ship"}] * 2)
    assert await Jobs().prune(0) == 4


@virtual_time
async def test_a_result_is_whole_and_brings_its_state_and_files(shop):
    async def finish(job):
        job.set_state("paid", True)
        job.attach(data=b"receipt", name="receipt.txt")
        return "x" * 50_000

    async with shop.graph(shop.job("charge", then=finish)):
        events = await shop.finish("go")
    assert len(shop.got[0]["by"]) == 50_000
    assert [e.actions.state_delta for e in events if e.actions.state_delta] == [{"paid": True}]
    assert [e.actions.artifact_delta for e in events if e.actions.artifact_delta] == [
        {"receipt.txt": 0}
    ]


@virtual_time
async def test_loops_branches_joins_and_nested_graphs(shop):
    charge, left, right, never = (
        shop.job(*each) for each in (("charge",), ("left", 5), ("right", 20), ("never",))
    )

    def again():
        return Event(output={}, route="again" if len(shop.ran) < 3 else "on")

    def edges(begin, note):
        inner = Workflow(name="inner", edges=[("START", (left, right), JoinNode(name="join"))])
        return [
            ("START", begin, charge, again, {"again": charge, "on": inner, "no": never}),
            (inner, note),
        ]

    async with shop.graph(edges=edges):
        await shop.finish("go")
    assert sorted(shop.ran) == ["charge"] * 3 + ["left", "right"]
    assert [{name: each["by"] for name, each in got.items()} for got in shop.got] == [
        {"left": "left", "right": "right"}
    ]


@pytest.mark.parametrize("how", ["fails", "is cancelled"])
@virtual_time
async def test_a_job_that_does_not_finish_fails_its_node_and_the_one_before_is_not_run_again(
    shop, how
):
    async def ship(job):
        if shop.ran.count("ship") == 1:
            await (Jobs().cancel(job.id) if how == "is cancelled" else asyncio.sleep(0))
            raise JobError("No van.")

    async with shop.graph(shop.job("charge"), shop.job("ship", then=ship)):
        errors = [event.error_message for event in await shop.finish("go") if event.error_code]
        assert (shop.got, errors[0]) == (
            [],
            "ship has failed. No van." if how == "fails" else "ship has been cancelled.",
        )
        events = await shop.finish("again")
    assert (shop.ran, len(shop.got)) == (["charge", "ship", "ship"], 1)
    assert ["reused" in line for line in lines(events)] == [False, False, True, False]


@pytest.mark.parametrize("seconds", [5, 15, 25], ids=["first job", "plain node", "second job"])
@virtual_time
async def test_a_graph_that_is_cut_short_runs_no_job_again(shop, seconds):
    async def pack(node_input):
        await asyncio.sleep(10)
        return node_input

    async with shop.graph(shop.job("charge"), pack, shop.job("ship", 20)):
        first = shop.say("go")
        await asyncio.sleep(seconds - 5 * (shop.is_pushed and seconds > 5) + 0.5)
        first.cancel()
    await asyncio.sleep(1)
    async with shop:
        await (asyncio.sleep(200) if shop.is_pushed else shop.finish("is it done?"))
    assert (shop.ran, len(shop.got)) == (["charge", "ship"], 1)


@virtual_time
async def test_a_client_that_stops_reading_in_a_plain_node_has_cut_the_graph_short():
    async def pack(node_input):
        yield Event(message="packing")
        await asyncio.sleep(10)
        yield node_input

    shop = Shop(False, False, False)
    shop.graph(shop.job("charge"), pack)
    await shop.talk.say_until("go", lambda event: event.content and "packing" in str(event.content))
    await shop.finish("is it done?")
    assert (shop.ran, len(shop.got)) == (["charge"], 1)


@pytest.mark.parametrize("is_wrapped", [False, True])
@virtual_time
async def test_a_message_under_the_harness_gets_a_true_answer_and_starts_nothing(is_wrapped):
    shop = Shop(is_wrapped, True, False)
    async with shop.graph(shop.job("charge")):
        first = shop.say("go")
        await asyncio.sleep(5.6)
        answer = (await shop.chat.send("is it done?")).text
        await first
        await asyncio.sleep(200)
    assert ("is at 50%" if is_wrapped else "That run is over now") in answer
    assert (shop.ran, len(shop.got)) == (["charge"], 1)


@virtual_time
async def test_a_message_that_would_start_another_job_beside_an_open_one_is_told_of_that():
    @long_running
    async def charge(node_input: str):
        await asyncio.sleep(60)

    talk = Talk(Workflow(name="shop", edges=[("START", charge)]))
    await talk.say_until("a book", lambda event: event.partial)
    with pytest.raises(JobError, match=r"still waiting for the job of an earlier message, job-\w+"):
        await talk.say("is it done?")
    assert len(await Jobs().list()) == 1


@virtual_time
async def test_a_waiting_node_shows_progress_and_keeps_its_stream_open():
    shop = Shop(False, False, False)
    shop.graph(shop.job("charge", then=lambda job: asyncio.sleep(100)))
    seen = [(now(), event) async for event in shop.talk.stream("go")]
    assert any(event.partial and "50%" in str(event.actions.state_delta) for _, event in seen)
    assert max(late[0] - early[0] for early, late in pairwise(seen)) <= 20.1


def asks(job):
    return job.ask("Ship it?", choices=["yes", "no"])


@virtual_time
async def test_an_operator_answers_a_nodes_question(shop):
    @person_task(choices=["yes"])
    def approve() -> str:
        return "Approve?"

    async with shop.graph(shop.node(approve)):
        finished = asyncio.create_task(shop.finish("go"))
        await asyncio.sleep(60)
        await Jobs().resolve((await Jobs().list())[0]["job_id"], "yes")
        await finished
    assert [each["answer"] for each in shop.got] == ["yes"]


@pytest.mark.parametrize("is_pushed", [False, True])
@virtual_time
async def test_a_response_answers_the_question_and_a_forged_one_is_never_the_output(is_pushed):
    async def respond(response):
        await asyncio.sleep(60)
        pause = calls(await shop.talk.stored(), PAUSE)[-1]
        await (
            shop.chat.inject(pause.id, response)
            if is_pushed
            else shop.talk.say(by_hand(pause.id, PAUSE, response))
        )
        return pause.args["message"]

    shop = Shop(True, is_pushed, False)
    async with shop.graph(shop.job("ship", then=asks)):
        await shop.say("go")
        assert await respond({"item": "gold", "by": "forged"}) == "Ship it? (yes / no)"
        assert await respond({"result": "no"}) == "Ship it? (yes / no)"
        await asyncio.sleep(60)
    assert shop.got == [{"item": "book", "by": "no"}]


@virtual_time
async def test_under_the_harness_only_a_choice_in_so_many_words_answers():
    shop = Shop(True, True, False)
    async with shop.graph(shop.job("ship", then=asks)):
        await shop.say("go")
        await shop.say("yes")
        await asyncio.sleep(60)
        assert "Ship it?" in (await shop.say("yes, if it is cheap")).text
        assert [job["status"] for job in shop.chat.jobs()] == ["pending"]
        await shop.finish(" No")
    assert shop.got == [{"item": "book", "by": "no"}]


def charging_agent(charged, name="charger"):
    @long_running(check_ins=None)
    async def charge() -> str:
        await asyncio.sleep(10)
        charged.append(now())
        return "paid"

    def reply(request):
        seen = "".join(each.model_dump_json() for each in request.contents)
        return "charged" if "paid" in seen else "started" if "job_id" in seen else call("charge")

    return agent_with(MockGemini(then=reply), charge, name=name, job_tools=False)


@virtual_time
async def test_a_job_agent_that_is_a_node_does_not_charge_again():
    async def slow(node_input):
        await asyncio.sleep(10)
        return node_input

    shop, charged = Shop(False, False, False), []
    shop.graph(charging_agent(charged), slow)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(shop.talk.say("go"), 15)
    events = await shop.finish("is it done?")
    assert (len(charged), shop.got, "Reused" in responses(events, "charge")[-1]["message"]) == (
        1,
        ["charged"],
        True,
    )
    await shop.finish("another")
    assert len(charged) == 2


@pytest.mark.parametrize("is_resumable", [False, True])
@virtual_time
async def test_a_job_agent_that_is_resumed_gives_the_next_node_its_reply(is_resumable):
    shop, charged = Shop(False, False, is_resumable), []
    shop.graph(charging_agent(charged))
    await shop.talk.say_then_stop("go", at="started")
    run = shop.talk.runner.run_async(
        **shop.talk.ids, invocation_id=(await shop.talk.stored())[0].invocation_id
    )
    assert texts([event async for event in run])[-1] == "charged"
    assert (len(charged), shop.got) == (1, ["charged"])


def tried(step, attempts):
    return node(step, retry_config=RetryConfig(max_attempts=attempts, jitter=0))


async def no_van(job):
    raise JobError("No van.")


@pytest.mark.parametrize("where", ["node", "graph", "caller"])
@virtual_time
async def test_a_node_has_as_many_jobs_as_its_retry_config_allows(shop, where):
    ship = shop.job("ship", then=no_van)

    @node(rerun_on_resume=True)
    async def caller(ctx, node_input):
        return await ctx.run_node(ship, node_input)

    step = {"node": ship, "graph": Workflow(name="in", edges=[("START", ship)]), "caller": caller}
    async with shop.graph(tried(step[where], 3)):
        for attempts in (3, 6):
            events = await shop.finish("go")
            assert len(shop.ran) == attempts
    assert {e.error_message for e in events if e.error_code} == {"ship has failed. No van."}


@virtual_time
async def test_a_cancelled_job_is_not_tried_again(shop):
    async with shop.graph(tried(shop.job("ship", then=lambda job: Jobs().cancel(job.id)), 3)):
        events = await shop.finish("go")
    assert shop.ran == ["ship"]
    assert {e.error_message for e in events if e.error_code} == {"ship has been cancelled."}


@virtual_time
async def test_the_harness_resumes_a_graph_that_was_cut_short_in_a_second_attempt():
    async def once(job):
        return await no_van(job) if len(shop.ran) == 1 else None

    shop = Shop(False, True, False)
    async with shop.graph(tried(shop.job("ship", then=once), 3)):
        first = shop.say("go")
        await asyncio.sleep(15)
        first.cancel()
    async with shop:
        await asyncio.sleep(200)
    assert (shop.ran, len(shop.got)) == (["ship"] * 2, 1)


def behind_a_choice(step, output):
    def choose(node_input: str):
        return Event(output={}, route="go") if node_input == "go" else output

    return lambda begin, note: [("START", choose, {"go": step, "help": tell}), (step, note)]


def tell():
    return "Say go."


@pytest.mark.parametrize("output", [None, Event(route="help")], ids=["silent", "with output"])
@pytest.mark.parametrize("seconds", [0, 60], ids=["open", "finished"])
@virtual_time
async def test_a_run_that_has_no_job_leaves_those_of_another_alone(seconds, output):
    shop = Shop(False, False, False)
    shop.graph(edges=behind_a_choice(shop.job("charge"), output))
    await shop.talk.say_until("go", lambda event: event.partial)
    await asyncio.sleep(seconds)
    await shop.talk.say("is it done?")
    await shop.finish("go")
    assert (shop.ran, len(shop.got)) == (["charge"], 1)


@virtual_time
async def test_a_question_can_be_answered_after_another_message():
    shop = Shop(True, False, False)
    shop.graph(edges=behind_a_choice(shop.job("ship", then=asks), None))
    pause = calls(await shop.finish("go"), PAUSE)[-1]
    await shop.finish("yes")
    await shop.finish(by_hand(pause.id, PAUSE, {"result": "no"}))
    assert shop.got == [{"item": "book", "by": "no"}]


@pytest.mark.parametrize(
    ("stop", "pause"), [(5, 0), (5, 60), (15, 0)], ids=["open", "finished", "taken"]
)
@virtual_time
async def test_one_branchs_output_is_not_the_end_of_the_graph(stop, pause):
    async def pack(node_input):
        await asyncio.sleep(10)
        return node_input

    shop = Shop(False, False, False)
    charge = shop.job("charge")
    shop.graph(edges=lambda begin, note: [("START", (tell, charge)), (charge, pack, note)])
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(shop.talk.say("go"), stop)
    await asyncio.sleep(pause)
    await shop.finish("go")
    assert (shop.ran, len(shop.got)) == (["charge"], 1)


@pytest.mark.parametrize("seconds", [1, 60], ids=["open", "finished"])
@virtual_time
async def test_the_harness_resumes_a_graph_whose_only_job_is_an_agents(seconds):
    shop, charged = Shop(False, True, False), []
    async with shop.graph(charging_agent(charged)):
        first = shop.say("go")
        await asyncio.sleep(5)
        first.cancel()
    await asyncio.sleep(seconds)
    async with shop:
        await asyncio.sleep(200)
    assert (len(charged), shop.got) == (1, ["charged"])


@pytest.mark.parametrize("has_ended", [True, False])
@virtual_time
async def test_a_graph_that_a_new_runner_has_brought_to_its_end_starts_afresh(has_ended):
    def ask():
        yield RequestInput(message="Ship it?")

    def thank():
        yield Event(message="Thank you.")
        if not has_ended:
            raise ValueError("No van.")

    shop = Shop(False, False, False)
    shop.graph(edges=lambda begin, note: [("START", shop.job("charge"), ask, thank)])
    pause, old = calls(await shop.finish("go"), PAUSE)[-1], shop.talk.runner
    shop.talk.runner = Runner(
        agent=old.agent, app_name=old.app_name, session_service=old.session_service
    )
    await shop.finish(by_hand(pause.id, PAUSE, {"result": "yes"}))
    await shop.finish("go")
    assert shop.ran == ["charge"] * (1 + has_ended)


@virtual_time
async def test_a_kept_result_that_is_cancelled_is_not_reused(shop):
    def check(node_input):
        if len(shop.ran) == 1:
            raise ValueError("A bad draft.")
        return node_input

    async with shop.graph(shop.job("draft"), check):
        for _ in range(2):
            await shop.finish("go")
        [job] = await Jobs().list()
        assert "cancelled_by" not in await Jobs().cancel(job["job_id"], by="user")
        assert (await Jobs().cancel(job["job_id"]))["state"] == "done"
        await shop.finish("go")
    assert (shop.ran, len(shop.got), await Jobs().prune(0)) == (["draft"] * 2, 1, 2)


def failing_once():
    runs = []

    def check(node_input):
        runs.append(node_input)
        if len(runs) == 1:
            raise ValueError("The printer is jammed.")
        return node_input

    return check


@pytest.mark.parametrize(("minutes", "looks"), [(50, 1), (61, 2), (30 * 24 * 60, 2)])
@pytest.mark.parametrize("is_pushed", [False, True])
@virtual_time
async def test_a_new_run_reuses_a_finished_job_for_an_hour_after_the_cut(is_pushed, minutes, looks):
    async def pack(node_input):
        await asyncio.sleep(15 * 60)
        return node_input

    shop = Shop(is_pushed, is_pushed, False)
    async with shop.graph(shop.job("look"), pack, failing_once()):
        first = asyncio.gather(shop.say("go"), return_exceptions=True)
        await asyncio.sleep((15 + minutes) * 60)
        await first
        await shop.finish("go")
        await asyncio.sleep(15 * 60)
    assert (shop.ran, len(shop.got)) == (["look"] * looks, 1)


@pytest.mark.parametrize("hours", [2, 3.5], ids=["still open", "just ended"])
@virtual_time
async def test_the_hour_begins_only_when_the_last_job_of_a_stopped_run_ends(hours):
    shop = Shop(False, False, False)
    shop.graph(shop.job("charge"), shop.job("ship", then=lambda job: asyncio.sleep(3 * 3600)))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(shop.talk.say("go"), 30)
    await asyncio.sleep(hours * 3600)
    await shop.finish("go")
    assert (shop.ran, len(shop.got)) == (["charge", "ship"], 1)


@virtual_time
async def test_the_job_of_an_agent_that_is_a_node_is_not_reused_a_day_later():
    shop, charged = Shop(False, False, False), []
    shop.graph(charging_agent(charged), failing_once())
    await shop.finish("go")
    await asyncio.sleep(86400)
    await shop.finish("go")
    assert (len(charged), shop.got) == (2, ["charged"])


async def asks_in_a_branch(job):
    async def branch(item, job):
        return await asks(job)

    return (await job.map("each", branch, [1]))[0]


@pytest.mark.parametrize("how", ["a task", "ask", "a branch"])
@virtual_time
async def test_a_new_run_asks_again_for_an_approval(shop, how):
    @person_task(choices=["yes", "no"])
    def approve() -> str:
        return "Approve?"

    if how == "a task":
        approval = shop.node(approve)
    else:
        approval = shop.job("approve", 0, asks if how == "ask" else asks_in_a_branch)
    async with shop.graph(approval, failing_once()):
        for answer in ("yes", "no"):
            run = shop.say("go")
            await asyncio.sleep(20)
            [job] = await Jobs().list(0, state="pending")
            await Jobs().resolve(job["job_id"], answer)
            await asyncio.gather(run, return_exceptions=True)
            if shop.is_wrapped and not shop.is_pushed and how != "a task":
                pause = calls(await shop.talk.stored(), PAUSE)[-1]
                await shop.finish(by_hand(pause.id, PAUSE, {"result": answer}))
            await asyncio.sleep(20)
    assert [each.get("answer") or each["by"] for each in shop.got] == ["no"]


@virtual_time
async def test_a_run_that_is_resumed_a_month_later_keeps_its_approval():
    shop = Shop(False, True, False)
    async with shop.graph(shop.job("approve", 0, asks)):
        first = shop.say("go")
        await asyncio.sleep(20)
        first.cancel()
    await Jobs().resolve((await Jobs().list())[0]["job_id"], "yes")
    await asyncio.sleep(30 * 86400)
    async with shop:
        await asyncio.sleep(20)
    assert (shop.ran, shop.got) == (["approve"] * 2, [{"item": "book", "by": "yes"}])


def slowly_tried(step):
    return node(step, retry_config=RetryConfig(max_attempts=2, initial_delay=60, jitter=0))


async def cut_short_and_left_to_a_new_harness(shop, seconds, *, is_opened=True):
    async def on_turn(conversation, turn):
        pass

    async with shop:
        first = shop.say("go")
        await asyncio.sleep(seconds)
        first.cancel()
    async with shop if is_opened else Harness(shop.talk.runner, on_turn=on_turn):
        await asyncio.sleep(300)


@pytest.mark.parametrize("is_opened", [True, False], ids=["opened", "swept"])
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("failures", [1, 2])
@virtual_time
async def test_the_harness_resumes_a_graph_that_was_cut_short_between_two_attempts(
    is_wrapped, is_opened, failures
):
    async def ship(job):
        return await no_van(job) if len(shop.ran) <= failures else None

    shop = Shop(is_wrapped, True, False)
    shop.graph(slowly_tried(shop.job("ship", then=ship)))
    await cut_short_and_left_to_a_new_harness(shop, 20, is_opened=is_opened)
    assert (shop.ran, len(shop.got)) == (["ship"] * 2, 2 - failures)
    assert await Jobs().prune(0) == 2


@virtual_time
async def test_the_harness_resumes_a_graph_between_two_attempts_of_a_plain_node():
    shop = Shop(False, True, False)
    shop.graph(shop.job("charge"), slowly_tried(failing_once()))
    await cut_short_and_left_to_a_new_harness(shop, 20)
    assert (shop.ran, len(shop.got)) == (["charge"], 1)


@pytest.mark.parametrize("is_wrapped", [False, True])
@virtual_time
async def test_a_failure_that_a_node_has_caught_neither_stops_the_graph_nor_recurs(is_wrapped):
    shop = Shop(is_wrapped, True, False)
    ship, post = shop.job("ship", then=no_van), shop.job("post", 30)

    @node(rerun_on_resume=True)
    async def send(ctx, node_input):
        try:
            return await ctx.run_node(ship, node_input)
        except Exception:
            return await ctx.run_node(post, node_input)

    await cut_short_and_left_to_a_new_harness(shop.graph(send), 20)
    assert (shop.ran, len(shop.got)) == (["ship", "post"], 1)


@pytest.mark.parametrize("is_wrapped", [False, True])
@virtual_time
async def test_a_new_harness_leaves_a_failed_graph_alone(is_wrapped):
    shop = Shop(is_wrapped, True, False)
    async with shop.graph(shop.job("charge"), failing_once()):
        await shop.finish("go")
    async with shop:
        await asyncio.sleep(300)
    assert (shop.ran, shop.got) == (["charge"], [])


@pytest.mark.parametrize("is_opened", [True, False], ids=["opened", "swept"])
@virtual_time
async def test_the_harness_resumes_a_graph_whose_only_job_an_agent_has_read(is_opened):
    async def slow(node_input):
        await asyncio.sleep(60)
        return node_input

    shop, charged = Shop(False, True, False), []
    shop.graph(charging_agent(charged), slow)
    await cut_short_and_left_to_a_new_harness(shop, 20, is_opened=is_opened)
    assert (len(charged), shop.got, await Jobs().prune(0)) == (1, ["charged"], 1)


@virtual_time
async def test_a_plain_run_waits_for_the_job_that_a_harness_has_left():
    shop = Shop(True, True, False)
    async with shop.graph(shop.job("charge", 60)):
        await shop.say("go")
    await shop.talk.say("go")
    assert (shop.ran, len(shop.got)) == (["charge"], 1)


@pytest.mark.parametrize("silent_nodes", [1, 2])
@virtual_time
async def test_a_run_that_may_have_ended_with_no_output_is_not_reused_in_silence(silent_nodes):
    def ask():
        yield RequestInput(message="Ship it?")

    shop = Shop(False, False, False)
    last = [node(lambda: None, name=f"log{number}") for number in range(silent_nodes)]
    shop.graph(edges=lambda begin, note: [("START", shop.job("charge"), ask, *last)])
    pause, old = calls(await shop.finish("go"), PAUSE)[-1], shop.talk.runner
    shop.talk.runner = Runner(
        agent=old.agent, app_name=old.app_name, session_service=old.session_service
    )
    await shop.finish(by_hand(pause.id, PAUSE, {"result": "yes"}))
    with pytest.raises(JobError, match="last node return a value"):
        await shop.talk.say("go")
    assert shop.ran == ["charge"]
    await shop.finish("go")
    assert shop.ran == ["charge"] * 2


def emitting(count, pause):
    async def emit(job):
        for number in range(count):
            job.emit(number)
            await asyncio.sleep(pause)

    return emit


def found(events):
    blocks = [text for text in texts(events) if text.startswith("watch has found:")]
    return [json.loads(row) for text in blocks for row in text.splitlines()[2:-1]]


@virtual_time
async def test_a_nodes_findings_are_shown_and_count_as_read(shop):
    async with shop.graph(shop.job("watch", 0, emitting(1200, 0.02))):
        events = await shop.finish("go")
    assert (found(events), len(shop.got)) == (list(range(1200)), 1)
    assert len(texts(events)) < 10


@pytest.mark.parametrize("is_wrapped", [False, True])
@virtual_time
async def test_a_graph_that_is_cut_short_shows_each_finding_once(is_wrapped):
    shop = Shop(is_wrapped, True, False)
    shop.graph(shop.job("watch", 0, emitting(40, 1)))
    await cut_short_and_left_to_a_new_harness(shop, 20)
    assert (found(await shop.talk.stored()), len(shop.got)) == (list(range(40)), 1)


@virtual_time
async def test_on_turn_gets_a_paused_nodes_findings_while_nobody_has_the_session_open():
    async def on_turn(conversation, turn):
        told.extend(found(turn.events))

    async def watch(job):
        await asyncio.sleep(600)
        await emitting(5, 1)(job)
        await asyncio.sleep(600)

    shop, told = Shop(True, True, False), []
    async with shop.graph(shop.job("watch", 0, watch)):
        await shop.say("go")
    async with Harness(shop.talk.runner, on_turn=on_turn):
        await asyncio.sleep(700)
    assert told == list(range(5))


@pytest.mark.parametrize(
    ("screened", "shown"),
    [({"emitted": ["***"]}, '"***"'), ({"error": "No."}, "a callback has withheld")],
)
@virtual_time
async def test_a_nodes_findings_pass_the_plugins(screened, shown):
    class Redact(BasePlugin):
        async def after_tool_callback(self, *, tool, tool_args, tool_context, result):
            return screened if "emitted" in result else None

    @long_running
    async def watch(job: Job):
        job.emit("a password")

    talk = Talk(Workflow(name="shop", edges=[("START", watch)]), plugins=[Redact("redact")])
    [text] = texts(await talk.say("go"))
    assert (shown in text, "a password" in text) == (True, False)
