"""What export_agent and manual_export_agent do with no key."""

import sqlite3
from contextlib import closing

import pytest
from export_agent.agent import root_agent
from manual_export_agent.agent import root_agent as manual_agent
from support.talk import Talk, by_hand, calls, texts

from adk_longrun import Jobs
from adk_longrun.testing import virtual_time

BOTH = "Export my data to both CSV and JSON simultaneously"


@pytest.fixture(autouse=True)
def shop(monkeypatch):
    with closing(sqlite3.connect("shop.db")) as database, database:
        for table in ("orders", "users", "Order Details", "status", "__order_items__"):
            database.execute(f'CREATE TABLE "{table}" AS SELECT 1 AS id')
    monkeypatch.setenv("EXPORT_SOURCE", "shop.db")


@pytest.mark.parametrize(
    ("messages", "exports"),
    [
        (["Export all tables to CSV except users"], []),
        (["Export all tables to CSV except users", "yes"], []),
        (["Export all tables to CSV except users", "yes", "orders"], [("orders", "csv")]),
        ([BOTH, "users"], [("users", "csv"), ("users", "json")]),
        (["Export the order details table as JSONL"], [("Order Details", "jsonl")]),
        (["Export my data to CSV", "what?", "status"], [("status", "csv")]),
        (["export_data", "JSON please", "order details"], [("Order Details", "json")]),
        (["Export orders to XML", "json"], [("orders", "json")]),
        (["Export invoices to CSV", "orders"], [("orders", "csv")]),
        (["Dump users and orders as json", "yes"], [("orders", "json"), ("users", "json")]),
        (["Export orders from users to CSV"], []),
        (["Has my CSV export finished?", "Thanks for the CSV", "Abort the CSV export"], []),
    ],
)
@virtual_time
async def test_what_is_exported(messages, exports):
    talk = Talk(root_agent)
    for message in messages:
        assert texts(await talk.say(message))
    made = [(job["result"]["table"], job["result"]["format"]) for job in await Jobs().list()]
    assert sorted(made) == exports


@virtual_time
async def test_the_default_table_yields_to_a_named_one_whose_name_is_shown_as_written(monkeypatch):
    monkeypatch.setenv("EXPORT_TABLE", "orders")
    talk = Talk(root_agent)
    assert "in exports/orders-" in texts(await talk.say("Export my data to CSV"))[-1]
    said = texts(await talk.say("Export __order_items__ to CSV"))[-1]
    assert said.startswith("The CSV export of `__order_items__` is done: 1 row")


@virtual_time
async def test_a_source_that_cannot_be_read_is_named_and_help_still_works(monkeypatch):
    monkeypatch.setenv("EXPORT_SOURCE", "absent.db")
    talk = Talk(root_agent)
    assert "there is no such file" in texts(await talk.say("Export my data to CSV"))[-1]
    assert "export_data export_type=" in texts(await talk.say("help"))[-1]


@virtual_time
async def test_the_reply_to_an_export_of_over_20_mib_points_to_the_button():
    with closing(sqlite3.connect("shop.db")) as database, database:
        database.execute("INSERT INTO orders VALUES (zeroblob(16 << 20))")
    said = texts(await Talk(root_agent).say("Export orders to JSON"))[-1]
    assert "has a button to download it" in said


@pytest.mark.parametrize(
    ("message", "starts"),
    [
        ("Export my data to CSV", 1),
        ("Please start a JSON data export.", 1),
        ("Did you export my data to CSV?", 0),
        ("Please do not export to CSV", 0),
    ],
)
async def test_the_manual_agent_too_starts_only_on_a_phrase(message, starts):
    assert len(calls(await Talk(manual_agent).say(message))) == starts


async def test_the_manual_agent_answers_from_the_last_response():
    talk = Talk(manual_agent)
    [export] = calls(await talk.say("Export my data to CSV"))
    assert "status: in-progress" in texts(await talk.say("Is it done?"))[-1]
    await talk.say(by_hand(export.id, export.name, {"status": "done"}))
    assert texts(await talk.say("Is it done?")) == ["An export last reported status: done."]
