"""A real server on loopback in the test's own loop, and a client that reads its event streams."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import httpx
import uvicorn
from fastapi import FastAPI, Header

from adk_longrun.http import router


async def eventually(condition, seconds=60):
    """For what only the store or a session shows. `condition` may be async."""
    async with asyncio.timeout(seconds):
        while True:
            result = condition()
            if result := await result if asyncio.iscoroutine(result) else result:
                return result
            await asyncio.sleep(0.02)


async def named_in_header(x_user: str | None = Header(None)):
    return x_user


def app_of(harness):
    app = FastAPI()
    app.include_router(router(harness, user=named_in_header))
    return app


@asynccontextmanager
async def client_of(app):
    """Serves the app, and gives a client that is signed in as "u"."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await eventually(lambda: server.started or serving.done())
            async with httpx.AsyncClient(
                base_url=url, headers={"x-user": "u"}, timeout=60
            ) as client:
                yield client
        finally:
            server.should_exit = True
            await serving


async def new_session(client, prefix=""):
    return f"{prefix}/sessions/{(await client.post(f'{prefix}/sessions')).json()['id']}"


async def say(client, session, text, **headers):
    response = await client.post(f"{session}/messages", json={"text": text}, headers=headers)
    assert response.status_code == 202, response.text
    return response.json()["id"]


class Stream:
    def __init__(self, response):
        self.lines, self.items = response.aiter_lines(), []

    async def next(self):
        """The next block as a dict of its fields. A comment has the name ""."""
        item = {}
        while line := await anext(self.lines):
            name, _, value = line.partition(": ")
            item[name] = json.loads(value) if name == "data" else value
        self.items.append(item)
        return item

    async def until(self, kind, condition):
        async with asyncio.timeout(60):
            while not (
                (item := await self.next()).get("event") == kind and condition(item["data"])
            ):
                pass
        return item["data"]

    async def until_said(self, text):
        return await self.until(
            "event", lambda event: text in said(event) and "partial" not in event
        )

    async def until_job(self, **fields):
        return await self.until("job", lambda job: fields.items() <= job.items())

    @property
    def stored(self):
        return [item["data"] for item in self.items if "id" in item]


def said(event):
    return "".join(part.get("text", "") for part in event.get("content", {}).get("parts", []))


@asynccontextmanager
async def stream_of(client, session, after=None):
    headers = {"Last-Event-ID": after} if after else {}
    async with client.stream("GET", f"{session}/events", headers=headers) as response:
        assert response.status_code == 200
        yield Stream(response)
