"""Whatever the order of messages, updates, duplicates and restarts, the promises hold."""

import asyncio
from contextlib import AsyncExitStack

from google.adk.agents import Agent
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from support.talk import FINAL, Talk, agent_with, calls, sleeper, words

from adk_longrun import CheckIns, Harness, JobAgent
from adk_longrun.offline import Situation
from adk_longrun.testing import MockGemini, call, virtual_time

work = sleeper(check_ins=CheckIns())
SAY = st.sampled_from(
    ["chat", "ticket", "two tickets", "job", "job and ticket", "job and wait", "cancel"]
)
STEPS = st.one_of(
    st.tuples(st.just("say"), SAY),
    st.tuples(
        st.just("inject"), st.tuples(st.integers(0, 5), st.sampled_from(["25%", "50%", "done"]))
    ),
    st.tuples(st.just("sleep"), st.sampled_from([0, 1, 3, 20])),
    st.tuples(st.just("restart"), st.sampled_from([0, 20])),
)


def ticket() -> dict:
    return {"status": "pending"}


def decide(request):
    now = Situation.of(request)
    job = call("work", seconds=8, reports=len(now.calls) % 2 == 0)
    cancels = [call("cancel_job", job_id=each.response["job_id"]) for each in now.open_jobs()]
    return {
        "ticket": call("ticket"),
        "two tickets": [call("ticket")] * 2,
        "job": job,
        "job and ticket": [job, call("ticket")],
        "job and wait": [job, call("wait", seconds=60)],
        "cancel": cancels,
    }.get(now.said.partition(":")[0]) or "ok"


@seed(20261225)
@settings(max_examples=120, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(STEPS, min_size=4, max_size=16), st.sampled_from([Agent, JobAgent]))
def test_every_request_is_valid_and_every_result_is_delivered_once(steps, kind):
    virtual_time(play)(steps, kind)


async def play(steps, kind):
    model = MockGemini(then=decide)
    talk, under_way, said = Talk(agent_with(model, work, ticket, kind=kind)), [], []
    async with AsyncExitStack() as stack:

        async def reopen():
            return await (await stack.enter_async_context(Harness(talk.runner))).open(**talk.ids)

        chat = await reopen()
        for n, (action, what) in enumerate(steps):
            if action == "say":
                said.append(f"{what}: {n}")
                under_way.append(asyncio.create_task(chat.send(said[-1])))
            elif action == "inject" and (tickets := calls(await talk.stored(), "ticket")):
                response = {"status": "done"} if what[1] == "done" else {"progress": what[1]}
                under_way.append(
                    asyncio.create_task(chat.inject(tickets[what[0] % len(tickets)].id, response))
                )
            elif action == "sleep":
                await asyncio.sleep(what)
            elif action == "restart":
                await asyncio.gather(*under_way)
                await stack.aclose()
                await asyncio.sleep(what)
                chat = await reopen()
        await asyncio.gather(*under_way)
        for each in calls(await talk.stored(), "ticket"):
            await chat.inject(each.id, {"status": "done"})
        await asyncio.sleep(100)
        assert await chat.pending() == []
        await chat.send("bye")

    model.verify()
    events = await talk.stored()
    for each in calls(events, "work") + calls(events, "ticket"):
        answers = [
            r.response for e in events for r in e.get_function_responses() if r.id == each.id
        ]
        assert [answer for answer in answers if answer.get("status") in FINAL] == answers[-1:]
    assert [text for text in words(model.requests[-1]) if text in said] == said
