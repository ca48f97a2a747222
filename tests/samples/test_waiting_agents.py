"""The stories of support_agent and patient_agent, offline and in virtual time."""

import asyncio
import functools
import re
import sqlite3
from contextlib import closing

import pytest
from patient_agent.agent import root_agent as patient_agent
from support import talk as talking
from support.talk import calls, check_ins, now, responses, texts
from support_agent import offline, orders
from support_agent.agent import root_agent as support_agent

from adk_longrun import Jobs
from adk_longrun.offline import OfflineModel
from adk_longrun.testing import MockGemini, call, virtual_time

Talk = functools.partial(talking.Talk, user="user")


def rows(table):
    with closing(sqlite3.connect(".adk/support.db")) as book:
        return book.execute(f"SELECT * FROM {table}").fetchall()


async def timeline(talk, message):
    """What the agent said, and when, less the offline notice."""
    said = [(int(now()), text) async for event in talk.stream(message) for text in texts([event])]
    return [(at, text) for at, text in said if "offline rules" not in text]


@virtual_time
async def test_it_asks_for_the_order_id_and_refunds_a_verified_order_once():
    talk = Talk(support_agent)
    assert "order id" in texts(await talk.say("I want a refund"))[-1]
    assert (await timeline(talk, "a1001"))[-1] == (
        4,
        "I have refunded $79.99 for the headphones of order A1001.",
    )
    assert "already been refunded" in texts(await talk.say("Refund A1001"))[-1]
    assert rows("refunds") == [("A1001", 7999, "verification")]


@pytest.mark.parametrize(("order", "why"), [("Z9999", "no order Z9999"), ("A1003", "final sale")])
@virtual_time
async def test_it_explains_why_not(order, why):
    assert why in texts(await Talk(support_agent).say(f"Refund {order}"))[-1]
    assert rows("refunds") == []


@pytest.mark.parametrize(
    ("answer", "reply"),
    [("approve", "refunded"), ("deny", "has denied"), (None, "no supervisor answered")],
)
@virtual_time
async def test_the_5_10_15_30_story(monkeypatch, answer, reply):
    monkeypatch.setenv("VERIFY_DELAY_SECONDS", "800")
    talk = Talk(support_agent)
    (_, _), (reassured, _), (offered, offer) = await timeline(talk, "Refund A1002")
    events = await talk.stored()
    assert [int(each["elapsed_seconds"]) for each in check_ins(events, "verify_order")] == [
        10,
        15,
        30,
    ]
    assert (reassured, offered, "supervisor" in offer) == (15, 30, True)
    assert len(calls(events, "status_agent")) == 1

    waiting = asyncio.create_task(talk.say("yes"))
    await asyncio.sleep(22)
    if answer:
        await Jobs().resolve((await Jobs().list())[-1]["job_id"], answer)
    assert any(reply in text for text in texts(await waiting))
    assert [job["status"] for job in await Jobs().list()] == ["cancelled", "done"]
    orders.verify("A1001")  # Unless there was a refund, nothing has created the order book yet.
    assert [row[2] for row in rows("refunds")] == (["supervisor"] if answer == "approve" else [])


@virtual_time
async def test_ten_minutes_of_waiting_for_a_supervisor_are_cheap_and_show_only_that(monkeypatch):
    def counted(now):
        turns.append(now)
        return offline.rules(now)

    monkeypatch.setenv("VERIFY_DELAY_SECONDS", "800")
    turns, talk = [], Talk(support_agent.clone({"model": OfflineModel(rules=counted)}))
    await talk.say("Refund A1001")
    events = await talk.say("yes")
    assert (int(now()), "no supervisor answered" in "".join(texts(events))) == (630, True)
    assert len(turns) <= 11  # The half minute before the offer is counted too.
    assert "Order A1001 is waiting for a supervisor." in "".join(texts(events))
    [waiting] = [
        each for each in responses(events, "ask_supervisor") if each["status"] == "pending"
    ]
    assert waiting["message"] == "Waiting for a supervisor."
    assert not re.search("adk-longrun|Approve a refund", "".join(map(str, events)))


@virtual_time
async def test_when_the_service_is_down_it_says_so_and_records_a_ticket(monkeypatch):
    monkeypatch.setenv("VERIFY_SERVICE_STATUS", "down")
    talk = Talk(support_agent)
    at, offer = (await timeline(talk, "Refund A1001"))[-1]
    assert (at, "down" in offer, "ticket" in offer) == (10, True, True)
    assert any("ticket T-1" in text for text in texts(await talk.say("yes please")))
    assert ([row[1] for row in rows("tickets")], rows("refunds")) == (["A1001"], [])


@virtual_time
async def test_code_refuses_a_refund_that_the_model_is_not_entitled_to():
    async def approve(request):
        await Jobs().resolve((await Jobs().list())[0]["job_id"], "approve")
        return [refund("A1002"), refund("A1001"), refund(" a1001")]

    def refund(order):
        return call("refund_order", order_id=order)

    steps = [call("ask_supervisor", order_id="A1001", reason="x"), refund("A1001"), approve, "ok"]
    with MockGemini(refund("' OR 1=1 --"), *steps) as model:
        events = await Talk(support_agent.clone({"model": model})).say("go")
    assert sum("refunded" in each for each in responses(events, "refund_order")) == 1
    assert rows("refunds") == [("A1001", 7999, "supervisor")]


@pytest.mark.parametrize("delay", [31, 101])
@virtual_time
async def test_the_patient_agent_keeps_the_user_company_without_repeating_itself(
    monkeypatch, delay
):
    monkeypatch.setenv("COLLEAGUE_DELAY_SECONDS", str(delay))
    said = await timeline(Talk(patient_agent), "What is the meaning of life?")
    assert [at for at, _ in said] == [*range(0, delay, 5), delay]
    assert len({text for _, text in said}) == len(said)
    assert said[-1][1].endswith("42")


@pytest.mark.parametrize(
    ("message", "tools"),
    [
        ("Is it done yet?", ["check_job"]),
        ("Don't cancel", []),
        ("Should I cancel?", []),
        ("Thanks!", []),
        ("Cancel", ["cancel_job"]),
    ],
)
@virtual_time
async def test_the_patient_agent_asks_no_second_question_about_the_first(message, tools):
    talk = Talk(patient_agent)
    await talk.say_then_stop("Should I take the job?", at="My colleague is thinking it over.")
    assert [e.name for e in calls(await talk.say(message)) if e.name != "ask_user"] == tools
    assert calls(await talk.say("Thank you"), "ask_colleague") == []


@pytest.mark.parametrize("question", ["How do I cancel my gym?", "Why not me?"])
@virtual_time
async def test_the_patient_agent_offers_to_pass_on_any_other_question(question):
    talk = Talk(patient_agent)
    assert calls(await talk.say(question)) == []
    assert [each.args for each in calls(await talk.say("yes"))] == [{"question": question}]
