"""Slack's Web API and Socket Mode, as far as a bot needs them, and users who type and click."""

import asyncio
import html
import itertools
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from aiohttp.test_utils import TestServer
from slack_sdk.web.async_client import AsyncWebClient

Json = dict[str, Any]

BOT = "UBOT"
APP_TOKEN = "xapp-made-up"
_PAGE = 5


@dataclass
class Post:
    """A message of the bot's."""

    channel: str
    thread: str
    ts: str
    #: Its `text` and `blocks` when it was posted, and after each edit.
    versions: list[Json] = field(default_factory=list)
    only_for: str | None = None

    @property
    def text(self) -> str:
        return html.unescape(self.versions[-1]["text"])

    @property
    def buttons(self) -> dict[str, Json]:
        rows = [block["elements"] for block in self.versions[-1]["blocks"] if "elements" in block]
        return {button["text"]["text"]: button for row in rows for button in row}


class Slack:
    def __init__(self) -> None:
        self.url = ""
        self.posts: list[Post] = []
        #: For a method of the API, how many of its next calls are to fail.
        self.failures: dict[str, int] = {}
        self._sockets: list[web.WebSocketResponse] = []
        self._changed = asyncio.Condition()
        self._serial = itertools.count(1)

    def client(self) -> AsyncWebClient:
        return AsyncWebClient("xoxb-made-up", base_url=f"{self.url}/api/")

    async def write(
        self, user: str, text: str, thread: str | None = None, channel: str = "C1"
    ) -> str:
        """Gives the message's thread. A channel whose id begins with D is a direct message."""
        print(f"{user}: {text}")
        event = {
            "type": "message",
            "channel": channel,
            "channel_type": "im" if channel.startswith("D") else "channel",
            "user": user,
            "text": html.escape(text, quote=False).replace("@bot", f"<@{BOT}>"),
            "ts": self._new_ts(),
        }
        if thread:
            event["thread_ts"] = thread
        await self._send("events_api", {"type": "event_callback", "team_id": "T1", "event": event})
        return thread or event["ts"]

    async def click(self, user: str, post: Post, button: Json) -> None:
        print(f"{user} clicks [{button['text']['text']}]")
        click = {
            "type": "block_actions",
            "team": {"id": "T1"},
            "user": {"id": user},
            "channel": {"id": post.channel},
            "message": {"ts": post.ts, "thread_ts": post.thread},
            "actions": [button],
        }
        await self._send("interactive", click)

    async def shows(self, text: str) -> Post:
        """Waits for a post that has this text."""
        await self._until(lambda: any(text in post.text for post in self.posts))
        return next(post for post in self.posts if text in post.text)

    async def _until(self, condition: Callable[[], object]) -> None:
        async with asyncio.timeout(60), self._changed:
            await self._changed.wait_for(condition)

    async def _announce(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    def _new_ts(self) -> str:
        return f"1712345678.{next(self._serial):06}"

    async def _send(self, kind: str, payload: Json) -> None:
        await self._until(lambda: self._sockets)
        envelope = {"type": kind, "envelope_id": self._new_ts(), "payload": payload}
        await self._sockets[-1].send_json(envelope)

    async def on_socket(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        self._sockets.append(socket)
        await self._announce()
        try:
            async for _acknowledgement in socket:
                pass
        finally:
            self._sockets.remove(socket)
        return socket

    async def on_call(self, request: web.Request) -> web.Response:
        is_json = request.content_type == "application/json"
        args = {**request.query, **(await request.json() if is_json else await request.post())}
        method = request.match_info["method"]
        if self.failures.get(method):
            self.failures[method] -= 1
            return web.json_response({"ok": False, "error": "internal_error"})
        if not _fit_the_limits(args.get("blocks") or []):
            return web.json_response({"ok": False, "error": "invalid_blocks"})
        answer = self._answer(method, args)
        await self._announce()
        return web.json_response({"ok": True} | answer)

    def _answer(self, method: str, args: Json) -> Json:
        match method:
            case "auth.test":
                return {"user_id": BOT, "bot_id": "B1", "team_id": "T1"}
            case "apps.connections.open":
                return {"url": self.url.replace("http", "ws") + "/socket"}
            case "chat.postMessage" | "chat.postEphemeral":
                post = Post(args["channel"], args["thread_ts"], self._new_ts())
                post.only_for = args.get("user")
                self.posts.append(post)
                return self._change(post, args, "bot")
            case "chat.update":
                [post] = [each for each in self.posts if each.ts == args["ts"]]
                return self._change(post, args, "bot edits")
            case "chat.delete":
                self.posts = [each for each in self.posts if each.ts != args["ts"]]
                return {}
            case "conversations.replies":
                return self._replies(args["ts"], int(args.get("cursor") or 0))
        return {"ok": False, "error": "unknown_method"}

    def _change(self, post: Post, args: Json, who: str) -> Json:
        post.versions.append({"text": args["text"], "blocks": args.get("blocks") or []})
        print(f"{who}: {post.text}", *(f"[{label}]" for label in post.buttons))
        return {"ts": post.ts, "channel": post.channel}

    def _replies(self, thread: str, start: int) -> Json:
        messages = [
            {"ts": post.ts, "user": BOT} | post.versions[-1]
            for post in self.posts
            if post.thread == thread and not post.only_for
        ]
        end = start + _PAGE
        cursor = str(end) if end < len(messages) else ""
        return {"messages": messages[start:end], "response_metadata": {"next_cursor": cursor}}


def _fit_the_limits(blocks: list[Json]) -> bool:
    texts = [block["text"]["text"] for block in blocks if "text" in block]
    rows = [block["elements"] for block in blocks if "elements" in block]
    buttons = [button for row in rows for button in row]
    return (
        len(blocks) <= 50
        and all(0 < len(text) <= 3000 for text in texts)
        and all(0 < len(row) <= 25 for row in rows)
        and all(len(each["text"]["text"]) <= 75 and len(each["value"]) <= 2000 for each in buttons)
    )


@asynccontextmanager
async def serving_slack() -> AsyncIterator[Slack]:
    slack = Slack()
    app = web.Application()
    app.router.add_get("/socket", slack.on_socket)
    app.router.add_route("*", "/api/{method}", slack.on_call)
    async with TestServer(app, host="127.0.0.1") as server:
        slack.url = f"http://127.0.0.1:{server.port}"
        yield slack
