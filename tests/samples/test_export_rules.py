"""The offline rules of export_agent and manual_export_agent."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from export_agent import offline
from export_agent.agent import root_agent
from manual_export_agent.agent import root_agent as manual_agent
from support.stage import Stage
from support.talk import Talk, by_hand, calls, is_reply, texts

from adk_longrun import Jobs

BOTH = "Export orders to CSV and JSON"


@pytest.fixture(autouse=True)
def shop(monkeypatch):
    with closing(sqlite3.connect("shop.db")) as database, database:
        for table in ("orders", "customers", "Order Details"):
            database.execute(f'CREATE TABLE "{table}" AS SELECT 1 AS id')
    monkeypatch.setenv("EXPORT_SOURCE", "shop.db")


@pytest.fixture
async def busy(monkeypatch):
    """A conversation with two exports that wait for a worker, after the user has pressed Stop."""
    monkeypatch.setenv("LONGRUN_ENQUEUE_ONLY", "true")
    talk = Talk(root_agent)
    await talk.say_until(BOTH, is_reply)
    return talk


def started(events):
    return [(c.args["table"], c.args["export_type"]) for c in calls(events, "export_data")]


def staged(*tables):
    tables = list(tables or ["orders", "customers", "Order Details"])
    default = tables[0] if len(tables) == 1 else None
    return Stage(offline.rules, list_tables={"tables": tables, "default": default})


@pytest.mark.parametrize(
    ("messages", "exports"),
    [
        (["Can you export customers to CSV?"], [("customers", "csv")]),
        (["Export the Order Details table to CSV"], [("Order Details", "csv")]),
        (["I need a CSV of the customers for Excel"], [("customers", "excel")]),
        (["Dump customers and orders as json"], [("customers", "json"), ("orders", "json")]),
        (
            ["Export customers to CSV and orders to JSON"],
            [("customers", "csv"), ("orders", "json")],
        ),
        (["Export orders to CSV, not JSON"], [("orders", "csv")]),
        (["Export my data to CSV", "customers"], [("customers", "csv")]),
        (["Export my data", "order details", "JSONL please"], [("Order Details", "jsonl")]),
        (["Export the customers in Berlin to CSV", "yeah"], [("customers", "csv")]),
        (["Export the customers in Berlin to CSV", "no", "yes"], []),
        (["Export orders", "Export customers to CSV"], [("customers", "csv")]),
        (["Export orders to XML", "json"], [("orders", "json")]),
        (["Export my data to CSV", "what?", "orders"], [("orders", "csv")]),
        (["Export orders as JSON Lines"], [("orders", "jsonl")]),
        (["Export orders from customers to CSV"], []),
        (["Export orders to CSV", "Download the CSV", "Send me the orders"], [("orders", "csv")]),
        (["Export orders to CSV", "Get me a fresh CSV of orders"], [("orders", "csv")] * 2),
        (["Has my CSV export finished?", "Thanks for the CSV", "Abort the CSV export"], []),
        (["Don't export orders to CSV", "Which tables can you export to CSV?", "ok"], []),
    ],
)
def test_what_is_exported(messages, exports):
    stage = staged()
    for message in messages:
        assert stage.say(message).text
    assert [(job.args["table"], job.args["export_type"]) for job in stage.jobs] == exports


@pytest.mark.parametrize("table", ["logs", "results", "passengers", "status", "no_shows", "json"])
def test_a_table_may_be_named_like_a_word_that_the_rules_know(table):
    stage = staged("orders", table).say(f"Export the {table} table to CSV")
    assert stage.did("export_data") == [{"export_type": "csv", "table": table}]
    assert stage.say(f"Is the {table} export done?").did("check_job") == [{"job_id": "job-1"}]
    assert stage.say(f"Cancel the {table} export").did("cancel_job") == [{"job_id": "job-1"}]


def test_an_export_of_the_only_table_is_found_by_that_tables_name():
    stage = staged("airports").say("Export my data to CSV")
    stage.update(stage.jobs[0], status="in-progress", progress="50%")
    assert stage.say("Is the airports export done?").text == "The CSV export is at 50%."
    assert stage.say("Cancel the airports export").text == "The CSV export is cancelled."


def test_what_is_not_understood_is_said_with_the_commands_that_fit():
    assert staged("airports").say("Sing a song").text == (
        'I did not understand "sing a song". I export tables. Say "Export airports to CSV", JSON, '
        'JSONL or Excel; "Is it done?"; or "Cancel". The tables are: airports.'
    )


def test_a_results_note_is_passed_on():
    stage = staged().say("Export orders to CSV")
    result = {"rows": 1, "path": "a.csv", "note": "1 cell gained a mark."}
    assert stage.update(stage.jobs[0], status="done", result=result).text.endswith(result["note"])


async def test_the_default_table_yields_to_a_named_one_and_the_reply_names_it(monkeypatch):
    monkeypatch.setenv("EXPORT_TABLE", "orders")
    talk = Talk(root_agent)
    first = texts(await talk.say("Export customers to CSV"))
    second = texts(await talk.say("Export my data to CSV"))
    assert "The CSV export of customers is done" in first[-1]
    assert "The CSV export of orders is done" in second[-1]
    assert "no table 'invoices'" in texts(await talk.say("Export the invoices table to CSV"))[-1]
    assert started(await talk.say("Export invoices to CSV")) == []
    await talk.say("no")
    asked = await talk.say("Has the customers export finished?")
    assert (started(asked), "export of customers is done" in texts(asked)[-1]) == ([], True)


@pytest.mark.parametrize(
    ("messages", "left"),
    [
        (["Cancel the JSON export but keep the CSV"], ["csv"]),
        (["Abort everything except the JSON"], ["json"]),
        (["Stop the exports"], []),
        (["cancel", "the CSV one"], ["json"]),
        (["cancel", "both"], []),
        (["Cancel the CSV export?", "yep"], ["json"]),
        (["Is it going? Please stop it, it is slow", "the JSON export"], ["csv"]),
        (["Don't stop, keep going"], ["csv", "json"]),
        (["Should I cancel?", "Did you stop it?"], ["csv", "json"]),
        (["Cancel the customers export"], ["csv", "json"]),
        (["Cancel the orders export"], ["csv", "json"]),
        (["Cancel all but the JSON"], ["json"]),
        (["Cancel all except"], ["csv", "json"]),
        (["Cancel the CSV export?", "Is it done?", "hmm", "yes"], ["json"]),
        (["Cancel the JSON export and export customers to JSONL"], ["csv", "jsonl"]),
    ],
)
def test_what_is_cancelled_and_that_each_cancel_is_said_once(messages, left):
    stage = staged().say(BOTH)
    said = "".join(stage.say(message).text for message in messages)
    assert sorted(job.args["export_type"] for job in stage.running()) == left
    assert said.count("is cancelled") == len({"csv", "json"} - set(left))


async def test_a_message_that_arrives_with_a_result_is_answered(busy):
    [csv] = [job for job in await Jobs().list() if job["args"]["export_type"] == "csv"]
    await Jobs().cancel(csv["job_id"])
    said = "".join(texts(await asyncio.wait_for(busy.say("cancel"), 60)))
    assert [said.count(f"{kind} export of orders is cancelled") for kind in ("CSV", "JSON")] == [
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("message", "starts"),
    [
        ("Export my data to CSV", 1),
        ("Start a JSON data export", 1),
        ("Can you export my data as JSON?", 1),
        ("Has my CSV export finished?", 0),
        ("Did you export my data to CSV?", 0),
        ("Please do not export to CSV", 0),
        ("Thanks for the CSV", 0),
    ],
)
async def test_the_manual_agent_too_starts_only_on_a_request(message, starts):
    assert len(calls(await Talk(manual_agent).say(message))) == starts


async def test_the_manual_agent_answers_from_the_last_response():
    talk = Talk(manual_agent)
    [export] = calls(await talk.say("Export my data to CSV"))
    assert "status: in-progress" in texts(await talk.say("Is it done?"))[-1]
    await talk.say(by_hand(export.id, export.name, {"status": "done"}))
    assert texts(await talk.say("Is it done?")) == ["An export last reported status: done."]
