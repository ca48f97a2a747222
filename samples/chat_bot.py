"""A Slack bot whose users go on writing while their jobs run.

Each job has one message, which is edited to show its progress, and buttons for its question. A
result reaches its thread even after a redeploy.

    python samples/chat_bot.py            plays a story against a mock of Slack
    python samples/chat_bot.py --slack    connects with SLACK_BOT_TOKEN and SLACK_APP_TOKEN
"""

import asyncio
import hashlib
import html
import json
import logging
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any

from google.adk.runners import Runner
from google.adk.sessions import BaseSessionService, InMemorySessionService, Session
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from slack_bolt.adapter.socket_mode.aiohttp import AsyncSocketModeHandler
from slack_bolt.async_app import AsyncAck, AsyncApp, AsyncBoltContext
from slack_sdk.http_retry.builtin_async_handlers import AsyncRateLimitErrorRetryHandler
from slack_sdk.web.async_client import AsyncWebClient

from adk_longrun import (
    Conversation,
    Harness,
    Job,
    JobAgent,
    JobError,
    JobNotFound,
    Jobs,
    JobTools,
    Turn,
    long_running,
)
from adk_longrun.offline import Commands, Exchange, choose_model

Json = dict[str, Any]

#: Slack allows about 50 edits a minute.
EDIT_SECONDS = 1.5
RETRY_SECONDS = 10
OPEN = ("in-progress", "pending")
SORRY = "Sorry, something went wrong. Please write again."

logger = logging.getLogger("chat_bot")


# The job's message shows its progress, so the model needs no turn for that.
@long_running(restartable=True, milestones=())
async def make_report(topic: str, job: Job) -> str:
    """Write a report on a topic."""
    for chapter in range(3):
        job.report(chapter, 4, f"Writing chapter {chapter + 1} on {topic}")
        await job.step(f"chapter {chapter}", asyncio.sleep, 1)
    form = await job.ask(f"Which form should the {topic} report have?", choices=["PDF", "slides"])
    job.report(3, 4, f"Laying out the {form}")
    await job.step("lay out", asyncio.sleep, 1)
    return f"3 chapters, as {form}"


class Rules(Commands):
    """They stand in for the model when there is no key."""

    def subject(self, job: Exchange) -> str:
        return f"the {job.args['topic']} report"


rules = Rules({"Report on {topic=sales}": "make_report", "How is it going?": "status"})
agent = JobAgent(
    name="reporter",
    model=choose_model(rules, announce=False),
    instruction="You write reports for people in Slack. Reply in plain text, with no Markdown.",
    tools=[make_report, JobTools()],
)


class Thread:
    """The bot's messages in a Slack thread.

    Each carries a key, as the id of its first block. So Slack itself remembers what has been
    posted, and a new process finds the messages of an old one.
    """

    def __init__(self, slack: AsyncWebClient, channel: str, ts: str) -> None:
        self._slack = slack
        self._channel = channel
        self._ts = ts
        self.posted: dict[str, Json] = {}

    async def read(self) -> None:
        pages = await self._slack.conversations_replies(channel=self._channel, ts=self._ts)
        async for page in pages:
            for message in page["messages"]:
                if message.get("blocks"):
                    self.posted[message["blocks"][0].get("block_id", "")] = message

    async def show(self, key: str, text: str, buttons: Sequence[Json] = ()) -> None:
        """Post the message with this key, or edit it."""
        # Plain text cannot mention anybody, whoever worded it. A section holds 3,000 characters.
        blocks: list[Json] = [
            {"type": "section", "text": {"type": "plain_text", "text": text[at : at + 3000]}}
            for at in range(0, len(text), 3000)
        ]
        blocks[0]["block_id"] = key
        if buttons:
            blocks.append({"type": "actions", "elements": buttons})
        summary = html.escape(text[:3000], quote=False)
        message: Json = {"channel": self._channel, "text": summary, "blocks": blocks}
        if key in self.posted:
            ts = self.posted[key]["ts"]
            if self.posted[key]["blocks"] != blocks:
                await self._slack.chat_update(ts=ts, **message)
        else:
            sent = await self._slack.chat_postMessage(thread_ts=self._ts, mrkdwn=False, **message)
            ts = sent["ts"]
        self.posted[key] = message | {"ts": ts}

    def keys_with_buttons(self) -> list[str]:
        return [key for key, each in self.posted.items() if "elements" in each["blocks"][-1]]


def describe(job: Json) -> str:
    """After-tool callbacks may have removed any key but `name` and `status`."""
    title = job["name"].replace("_", " ").capitalize()
    if job["status"] not in OPEN:
        return f"{title}: {job['status']}"
    if job.get("operator_only"):
        return f"{title}: waiting for someone else"
    if job["status"] == "pending" or "progress" not in job:
        return f"{title}: {job.get('message', '')}"
    filled = int(job["progress"].rstrip("%")) // 10
    bar = "█" * filled + "░" * (10 - filled)
    return f"{title}: {bar} {job['progress']} {job.get('message', '')}"


def buttons_of(job: Json) -> list[Json]:
    """A question with no choices, or with more than fit, is answered by writing in the thread."""
    choices = [] if job.get("operator_only") else job.get("choices", [])[:24]
    buttons = [
        (choice, {"question_id": job["question_id"], "answer": choice}) for choice in choices
    ]
    buttons.append(("Cancel job", {}))
    return [
        {
            "type": "button",
            "action_id": f"job-{n}",
            "text": {"type": "plain_text", "text": label[:75]},
            "value": json.dumps({"job_id": job["job_id"]} | value),
        }
        for n, (label, value) in enumerate(buttons)
    ]


def reply_in(turn: Turn) -> str:
    """It is empty if the model chose silence."""
    has_failed = any(event.error_code for event in turn.events[-1:])
    return SORRY if has_failed else turn.text


def session_id_of(channel: str, thread: str, user: str) -> str:
    """Vertex AI takes up to 63 of `a-z0-9-`, with a letter first, and gives an id to one user."""
    return "chat-" + hashlib.sha256(f"{channel} {thread} {user}".encode()).hexdigest()[:32]


class Bot:
    """Each user has a session of their own in each thread."""

    def __init__(self, runner: Runner, slack: AsyncWebClient) -> None:
        self._runner = runner
        self._slack = slack
        self._harness = Harness(runner, on_turn=self.on_turn)
        self._followers: dict[str, asyncio.Task[None]] = {}

    @asynccontextmanager
    async def connected(self, app_token: str) -> AsyncIterator[None]:
        app = AsyncApp(client=self._slack)
        app.event("message")(self.on_message)
        app.action(re.compile(r"job-\d+"))(self.on_click)
        socket = AsyncSocketModeHandler(app, app_token)
        async with self._harness:
            try:
                for job in await Jobs().list(finished=0, app=self._runner.app_name):
                    self.follow(job["user"], job["session"])
                await socket.connect_async()  # type: ignore[no-untyped-call]
                yield
            finally:
                await socket.close_async()  # type: ignore[no-untyped-call]
                for follower in self._followers.values():
                    follower.cancel()

    async def on_message(self, event: Json, context: AsyncBoltContext) -> None:
        """It answers direct messages, mentions, and whoever goes on in a thread after one."""
        if event.get("bot_id") or event.get("subtype") not in (
            None,
            "file_share",
            "thread_broadcast",
        ):
            return
        user = event["user"]
        place = {"channel": event["channel"], "ts": event.get("thread_ts", event["ts"])}
        session_id = session_id_of(place["channel"], place["ts"], user)
        mention = f"<@{context.bot_user_id}>"
        is_addressed = event.get("channel_type") == "im" or mention in event["text"]
        text = html.unescape(event["text"].replace(mention, "")).strip()
        if not text or not (is_addressed or await self._session(user, session_id)):
            return
        try:
            conversation = await self._harness.open(user_id=user, session_id=session_id)
            reply = reply_in(await conversation.send(text, state_delta={"slack_thread": place}))
        except Exception:
            logger.exception("A message could not be answered.")
            reply = SORRY
        try:
            if reply:
                await Thread(self._slack, **place).show(f"reply-{event['ts']}", reply)
        finally:
            self.follow(user, session_id)

    async def on_turn(self, conversation: Conversation, turn: Turn) -> None:
        """After a failure or a crash the harness calls this again, with the same `turn.id`."""
        thread = await self._thread(conversation.user_id, conversation.session_id)
        if thread and reply_in(turn) and turn.id not in thread.posted:
            await thread.show(turn.id, reply_in(turn))
        self.follow(conversation.user_id, conversation.session_id)

    async def on_click(self, ack: AsyncAck, body: Json, action: Json) -> None:
        """The job is looked for in the session of whoever clicked, so only its owner reaches it."""
        await ack()
        user = body["user"]["id"]
        channel = body["channel"]["id"]
        thread = body["message"]["thread_ts"]
        session_id = session_id_of(channel, thread, user)
        button = json.loads(action["value"])
        try:
            if not await self._session(user, session_id):
                raise JobNotFound(button["job_id"])
            conversation = await self._harness.open(user_id=user, session_id=session_id)
            if "answer" in button:
                await conversation.resolve(**button)
            else:
                await conversation.cancel(**button)
        except JobError as error:
            is_others = isinstance(error, JobNotFound)
            text = "That job is not yours." if is_others else "That question is no longer open."
            await self._slack.chat_postEphemeral(
                channel=channel, thread_ts=thread, user=user, text=text
            )

    def follow(self, user: str, session_id: str) -> None:
        """Keep the messages of a session's jobs up to date, until all of them have ended."""
        if session_id not in self._followers:
            self._followers[session_id] = asyncio.create_task(self._follow(user, session_id))

    async def _follow(self, user: str, session_id: str) -> None:
        while True:
            try:
                if thread := await self._thread(user, session_id):
                    conversation = await self._harness.open(user_id=user, session_id=session_id)
                    await self._show_jobs(conversation, thread)
                    if conversation.jobs():  # One has started meanwhile.
                        continue
                del self._followers[session_id]
                return
            except Exception:
                logger.exception("A job's message could not be updated.")
                await asyncio.sleep(RETRY_SECONDS)

    async def _show_jobs(self, conversation: Conversation, thread: Thread) -> None:
        prefix = f"{conversation.session_id}/"  # Other users' jobs may be in the thread too.
        unfinished = {prefix + job["job_id"] for job in conversation.jobs()}
        unfinished |= {key for key in thread.keys_with_buttons() if key.startswith(prefix)}
        if not unfinished:
            return
        async with aclosing(conversation.events()) as items:
            async for job in items:
                if not isinstance(job, dict):
                    continue
                key = prefix + job["job_id"]
                if job["status"] in OPEN:
                    unfinished.add(key)
                    await thread.show(key, describe(job), buttons_of(job))
                    await asyncio.sleep(EDIT_SECONDS)  # Changes in this time come as one.
                elif key in unfinished:
                    await thread.show(key, describe(job))
                    unfinished.remove(key)
                    if not unfinished:
                        return

    async def _session(self, user: str, session_id: str) -> Session | None:
        return await self._runner.session_service.get_session(
            app_name=self._runner.app_name, user_id=user, session_id=session_id
        )

    async def _thread(self, user: str, session_id: str) -> Thread | None:
        session = await self._session(user, session_id)
        if not session or "slack_thread" not in session.state:
            return None
        thread = Thread(self._slack, **session.state["slack_thread"])
        await thread.read()
        return thread


async def serve(slack: AsyncWebClient, app_token: str) -> None:
    """Runs until Ctrl+C or SIGTERM. On a host with no lasting disk, use PostgreSQL."""
    slack.retry_handlers.append(AsyncRateLimitErrorRetryHandler(max_retry_count=3))
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(stop.set))
    sessions = SqliteSessionService("chat_bot_sessions.db")
    async with (
        Runner(app_name="chat_bot", agent=agent, session_service=sessions) as runner,
        Bot(runner, slack).connected(app_token),
    ):
        await stop.wait()


async def play_story(sessions: BaseSessionService) -> None:
    from stand_ins.slack import APP_TOKEN, serving_slack

    runner = Runner(app_name="chat_bot", agent=agent, session_service=sessions)
    async with runner, serving_slack() as slack:
        async with Bot(runner, slack.client()).connected(APP_TOKEN):
            thread = await slack.write("ada", "@bot Report on sales")
            await slack.shows("Make report: ")
            await slack.write("ada", "How is it going?", thread)
            question = await slack.shows("Make report: Which form")
        print("(The bot is redeployed.)")
        async with Bot(runner, slack.client()).connected(APP_TOKEN):
            await slack.click("ada", question, question.buttons["slides"])
            await slack.shows("3 chapters, as slides")
            await slack.shows("Make report: done")


if __name__ == "__main__":
    if "--slack" in sys.argv:
        client = AsyncWebClient(os.environ["SLACK_BOT_TOKEN"])
        asyncio.run(serve(client, os.environ["SLACK_APP_TOKEN"]))
    else:
        asyncio.run(play_story(InMemorySessionService()))
