"""samples/chat_bot.py on real slack_bolt, against the mock of Slack."""

import asyncio
import sys
from pathlib import Path

import chat_bot
import pytest
from chat_bot import Bot
from stand_ins.slack import APP_TOKEN, serving_slack
from support.processes import ROOT
from support.serving import eventually
from support.talk import agent_with, runner_of

from adk_longrun import Job, Jobs, long_running
from adk_longrun.offline import Situation
from adk_longrun.testing import MockGemini, api_error, call

SERVE = """
import asyncio, sys
import chat_bot
from slack_sdk.web.async_client import AsyncWebClient

asyncio.run(chat_bot.serve(AsyncWebClient("xoxb-made-up", base_url=sys.argv[1]), "xapp-made-up"))
"""


@long_running(restartable=True, check_ins=None, milestones=())
async def export(label: str, job: Job) -> str:
    job.report(1, 2, f"Exporting {label}")
    return await job.receive()


@long_running(restartable=True, check_ins=None)
async def publish(label: str, job: Job) -> str:
    is_private = label == "privately"
    answer = await job.ask("Publish it?", choices=["yes", "no"], operator_only=is_private)
    return f"{answer} to {label}"


def reply(request):
    now = Situation.of(request)
    if not now.said:
        result = now.news[-1].response.get("result")
        return f"Result: {result}" if result else "On it."
    tool, _, label = now.said.partition(" ")
    if tool == "fail":
        return api_error(400)
    return call(tool, label=label) if tool in ("export", "publish") else f"You said: {now.said}"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(chat_bot, "EDIT_SECONDS", 0)
    monkeypatch.setattr(chat_bot, "RETRY_SECONDS", 0)


@pytest.fixture
async def slack():
    async with serving_slack() as slack:
        yield slack


@pytest.fixture
def runner():
    return runner_of(agent_with(MockGemini(then=reply), export, publish))


def deployed(runner, slack):
    return Bot(runner, slack.client()).connected(APP_TOKEN)


async def finish(label, result):
    [job] = [job for job in await Jobs().list(0) if job["args"]["label"] == label]
    await Jobs().signal(job["job_id"], result)


def texts(slack):
    return sorted(post.text for post in slack.posts)


async def test_the_user_writes_while_one_message_shows_the_jobs_progress(runner, slack):
    async with deployed(runner, slack):
        thread = await slack.write("ada", "@bot export orders")
        progress = await slack.shows("Export: █████░░░░░ 50% Exporting orders")
        await slack.write("ada", "hello", thread)
        await slack.shows("You said: hello")
        await finish("orders", "orders.csv")
        await slack.shows("Result: ")
        assert await slack.shows("Export: done") is progress
    assert texts(slack) == ["Export: done", "On it.", "Result: orders.csv", "You said: hello"]
    assert ({post.thread for post in slack.posts}, progress.buttons) == ({thread}, {})


async def test_it_answers_only_those_who_talk_to_it(runner, slack):
    async with deployed(runner, slack):
        await slack.write("lin", "lunch?")
        thread = await slack.write("ada", "@bot one")
        await slack.write("lin", "an aside", thread)
        await slack.write("lin", "two", channel="D1")
        await slack.shows("one")
        await slack.write("ada", "three", thread)
        await slack.shows("two")
        await slack.shows("three")
    assert texts(slack) == ["You said: one", "You said: three", "You said: two"]


async def test_a_questions_buttons_work_once_and_only_for_the_jobs_owner(runner, slack):
    async with deployed(runner, slack):
        thread = await slack.write("ada", "@bot publish now")
        question = await slack.shows("Publish: Publish it?")
        buttons = question.buttons
        assert list(buttons) == ["yes", "no", "Cancel job"]
        await slack.write("lin", "@bot hello", thread)
        await slack.shows("You said: hello")
        for stranger in ("lin", "eve"):
            await slack.click(stranger, question, buttons["no"])
            await slack.click(stranger, question, buttons["Cancel job"])
        await eventually(lambda: texts(slack).count("That job is not yours.") == 4)
        await slack.click("ada", question, buttons["yes"])
        await slack.shows("Result: yes to now")
        await slack.click("ada", question, buttons["no"])
        assert (await slack.shows("no longer open")).only_for == "ada"
    assert len((await runner.session_service.list_sessions(app_name="app")).sessions) == 2


async def test_an_operators_question_has_no_answers_to_click_but_can_be_cancelled(runner, slack):
    async with deployed(runner, slack):
        await slack.write("ada", "@bot publish privately")
        waiting = await slack.shows("Publish: waiting for someone else")
        [cancel] = waiting.buttons.values()
        await slack.click("ada", waiting, cancel)
        await slack.shows("Publish: cancelled")
    assert [job["cancelled_by"] for job in await Jobs().list()] == ["user"]


async def test_a_job_that_ends_between_two_deployments_reaches_its_thread(runner, slack):
    async with deployed(runner, slack):
        thread = await slack.write("ada", "@bot hello")
        for n in range(6):  # The job's message is on the second page of the thread.
            await slack.shows("hello" if n == 0 else f"said: {n - 1}")
            await slack.write("ada", str(n), thread)
        await slack.write("ada", "export orders", thread)
        progress = await slack.shows("Exporting orders")
    await finish("orders", "orders.csv")

    async def has_ended():
        return await Jobs().list(state="done")

    await eventually(has_ended)
    async with deployed(runner, slack):
        assert (await slack.shows("Result: orders.csv")).thread == thread
        assert await slack.shows("Export: done") is progress


async def test_a_turn_that_comes_twice_is_posted_once(runner, slack):
    class Twice(Bot):
        async def on_turn(self, conversation, turn):
            await super().on_turn(conversation, turn)
            await super().on_turn(conversation, turn)
            repeated.set()

    repeated = asyncio.Event()
    async with Twice(runner, slack.client()).connected(APP_TOKEN):
        await slack.write("ada", "@bot export orders")
        await slack.shows("Exporting orders")
        await finish("orders", "orders.csv")
        await repeated.wait()
    assert texts(slack).count("Result: orders.csv") == 1


async def test_a_result_and_an_edit_outlast_errors_of_slack(runner, slack):
    async with deployed(runner, slack):
        await slack.write("ada", "@bot export orders")
        await slack.shows("Exporting orders")
        slack.failures = {"chat.update": 2, "chat.postMessage": 1}
        await finish("orders", "orders.csv")
        await slack.shows("Result: ")
        await slack.shows("Export: done")
    assert texts(slack) == ["Export: done", "On it.", "Result: orders.csv"]


async def test_text_stays_text_and_a_long_reply_arrives_whole(runner, slack):
    text = "<!channel> & " + "x" * 7000
    async with deployed(runner, slack):
        await slack.write("ada", text, channel="D1")
        [sent] = (await slack.shows("You said")).versions
    assert "".join(block["text"]["text"] for block in sent["blocks"]) == f"You said: {text}"
    assert {block["text"]["type"] for block in sent["blocks"]} == {"plain_text"}
    assert "<" not in sent["text"]


async def test_a_user_hears_that_the_model_has_failed(runner, slack):
    async with deployed(runner, slack):
        await slack.write("ada", "@bot fail")
        await slack.shows("Sorry")
    assert texts(slack) == [chat_bot.SORRY]


async def test_a_new_process_edits_the_old_ones_message_and_posts_the_result(slack, processes):
    def start():
        settings = {"PYTHONPATH": str(ROOT / "samples")}
        return processes.start(sys.executable, "serve.py", f"{slack.url}/api/", **settings)

    Path("serve.py").write_text(SERVE)
    old = start()
    await slack.write("ada", "@bot Report on sales")
    progress = await slack.shows("Make report: ")
    old.terminate()
    assert await asyncio.to_thread(old.wait) == 0
    new = start()
    assert await slack.shows("Make report: Which form") is progress
    await slack.click("ada", progress, progress.buttons["PDF"])
    await slack.shows("3 chapters, as PDF")
    assert await slack.shows("Make report: done") is progress
    assert sum("3 chapters" in post.text for post in slack.posts) == 1
    assert "Traceback" not in old.output + new.output
