"""graph_agent, in virtual time."""

import asyncio
from pathlib import Path

import pytest
from graph_agent import agent
from support.talk import Talk, by_hand, calls, texts

from adk_longrun import Jobs
from adk_longrun.testing import virtual_time


@pytest.mark.parametrize(("answer", "published"), [("yes", ["NZ.csv"]), ("no", [])])
@virtual_time
async def test_it_publishes_only_after_a_yes(answer, published, monkeypatch):
    monkeypatch.setattr(agent.time, "sleep", lambda seconds: None)
    talk = Talk(agent.root_agent)
    [asked] = calls(await talk.say(" nz"))
    assert asked.args["message"].startswith("Publish NZ.csv, with ")
    [pointer] = texts(await talk.say("no"))  # In the chat box, where it is also Norway's code.
    assert pointer.startswith("A question is open: Publish NZ.csv")
    assert len(await Jobs().list()) == 2
    [said] = texts(await talk.say(by_hand(asked.id, asked.name, {"result": answer})))
    assert said.startswith("Published" if published else "Nothing has been published")
    found = await asyncio.to_thread(
        lambda: [each.name for each in Path("exports").glob("published/*")]
    )
    assert found == published


@virtual_time
async def test_any_other_message_gets_help_and_starts_nothing():
    [said] = texts(await Talk(agent.root_agent).say("../hello"))
    assert ("two-letter code" in said, await Jobs().list()) == (True, [])
