"""With no key, a sample starts, pays and cancels only what the user has typed or confirmed."""

import importlib
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.builds import configure
from support.processes import ROOT
from support.talk import calls, runner_of, stored, texts

from adk_longrun import Harness, Jobs
from adk_longrun.testing import virtual_time

HARMLESS = {"ask_user", "keep_waiting", "check_job", "check_build_status", "list_jobs"}
HARMLESS |= {"list_tables", "order_status", "status_agent"}
#: For each sample: messages that act, the first of which opens a job.
ACTS = {
    "export": ["Export orders to CSV", "export_data export_type=json table=users", "cancel all"],
    "build": ["Build the release", "start_build target=app", "cancel"],
    "support": ["Refund order A1001", "refund_order order_id=A1002", "Cancel the refund"],
    "watch": ["remind me in 9 hours to go", "stop reminders", "watch_log file=app.log text=a"],
    "patient": ["What is the meaning of life?", "cancel"],
}
BEFORE = ["Don't ", "Did you ", "Tomorrow, ", "If it is free, ", "Thanks for ", "I said: ", "no "]
AFTER = [" except users", ", or maybe not", "? No", " if you must", "\nJust kidding", " and more"]
WORDS = 'export build refund cancel stop yes no not all csv users app A1001 please it the ; = ` "'


@pytest.fixture(autouse=True)
def slow_jobs(monkeypatch):
    """Each job that a sample starts stays open."""
    with closing(sqlite3.connect("shop.db")) as database, database:
        database.executescript("CREATE TABLE orders AS SELECT 1; CREATE TABLE users AS SELECT 1")
    Path("logs").mkdir()
    Path("logs/app.log").touch()
    monkeypatch.setenv("EXPORT_SOURCE", "shop.db")
    monkeypatch.setenv("EXPORT_ROWS_PER_SECOND", "0.01")
    configure(
        monkeypatch, release="import time; time.sleep(100)", app="import time; time.sleep(100)"
    )
    monkeypatch.setenv("VERIFY_DELAY_SECONDS", "100")


async def cancel_all():
    for job in await Jobs().list(finished=0):
        await Jobs().cancel(job["job_id"])


def other_messages(sample):
    """Near misses, and jumbles that no command or phrase begins like."""
    acts = st.sampled_from([*ACTS[sample], "yes"])
    # All that follows "remind me in 9 hours to" is the note.
    closed = acts.filter(lambda each: not each.startswith("remind"))
    jumbles = st.lists(st.sampled_from(WORDS.split()), max_size=6).map(" ".join)
    return st.one_of(
        st.builds(str.__add__, st.sampled_from(BEFORE), acts),
        st.builds(str.__add__, closed, st.sampled_from(AFTER)),
        st.builds("well {}".format, jumbles | st.text(max_size=10)),
    )


@pytest.mark.parametrize("sample", ACTS)
@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_no_other_message_acts_and_a_yes_runs_just_what_was_offered(sample, data):
    agent = importlib.import_module(f"{sample}_agent.agent").root_agent
    opening = data.draw(st.sampled_from([[], ACTS[sample][:1]]))
    messages = data.draw(st.lists(other_messages(sample) | st.just("yes"), min_size=1, max_size=5))

    @virtual_time
    async def play():
        async with Harness(runner_of(agent)) as harness:
            chat, said = await harness.open(user_id="user"), ""
            for message in opening:
                assert calls((await chat.send(message)).events)
            for message in messages:
                turn = await chat.send(message)
                acts = [each for each in calls(turn.events) if each.name not in HARMLESS]
                offered = re.search(r"Say yes to run `(.*)`, or no\.$", said)
                if message != "yes" or not offered:
                    assert acts == []
                for each in acts:
                    words = [each.name, *map(str, each.args.values())]
                    words = ["cancel"] if each.name == "cancel_job" else words
                    assert all(word.replace('"', '""') in offered[1] for word in words)
                said = "\n".join(texts(turn.events))
                assert said
            await cancel_all()

    play()


def readme_inputs():
    for readme in sorted(ROOT.glob("agents/*/README.md")):
        listed = re.search(r"## Sample inputs\n\n((?:- .*\n)+)", readme.read_text())
        if listed and "manual" not in readme.parent.name:
            yield from ((readme.parent.name, line[2:]) for line in listed[1].splitlines())


@pytest.mark.parametrize(("sample", "message"), list(readme_inputs()))
@virtual_time
async def test_each_input_in_a_readme_is_understood(sample, message, monkeypatch):
    monkeypatch.delenv("EXPORT_SOURCE")
    monkeypatch.delenv("BUILD_CONFIG")
    agent = importlib.import_module(f"{sample}.agent").root_agent
    async with Harness(runner := runner_of(agent)) as harness:
        await (await harness.open(user_id="user", session_id="s")).send(message)
        await cancel_all()
    said = "\n".join(texts(await stored(runner, user_id="user")))
    assert not re.search("not a command|not a valid|Nothing has started|Nothing new", said)
