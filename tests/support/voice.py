"""A caller on a live call, and a job that ends when a test says so."""

import asyncio
import threading
from contextlib import aclosing, asynccontextmanager

from google.adk.agents import LiveRequestQueue, RunConfig
from google.genai import types

from adk_longrun import Job, Jobs, long_running
from adk_longrun.offline import Situation
from adk_longrun.testing import MockLive

PATIENCE = 20


class Caller:
    def __init__(self):
        self.queue, self.events = LiveRequestQueue(), []
        self._news = asyncio.Event()

    async def listen(self, events):
        try:
            async with aclosing(events):
                async for event in events:
                    self.events.append(event)
                    self._news.set()
        finally:
            self._news.set()

    def say(self, words):
        self.queue.send_realtime(MockLive.speech(words))

    def type(self, message):
        self.queue.send_content(types.UserContent(message))

    async def until(self, is_so):
        async with asyncio.timeout(PATIENCE):
            while not is_so():
                assert not self.task.done(), self.task.result()
                await self._news.wait()
                self._news.clear()

    async def hears_begin(self, words):
        await self.until(lambda: any(words in spoken(event) for event in self.events))

    async def hears(self, words):
        """Until the end of the turn that has these words."""

        def is_over():
            at = next((n for n, each in enumerate(self.events) if words in spoken(each)), None)
            return at is not None and any(each.turn_complete for each in self.events[at:])

        await self.until(is_over)

    async def asks(self, words, reply):
        self.say(words)
        await self.hears(reply)


def spoken(event):
    parts = event.content.parts if event.content and event.content.role == "model" else ()
    return "".join(p.inline_data.data.decode() if p.inline_data else p.text or "" for p in parts)


@asynccontextmanager
async def on_call(talk, **config):
    caller = Caller()
    events = talk.runner.run_live(
        **talk.ids, live_request_queue=caller.queue, run_config=RunConfig(**config)
    )
    caller.task = asyncio.create_task(caller.listen(events))
    try:
        yield caller
    finally:
        caller.queue.close()
        await asyncio.wait_for(caller.task, PATIENCE)


class Export:
    """`tool` reports 50% after `halfway`, if it has a milestone, and ends after `finish`."""

    def __init__(self, **options):
        self.may_end, self._is_halfway = threading.Event(), threading.Event()

        @long_running(**{"check_ins": None, "inline_seconds": 0, **options})
        def export(job: Job) -> dict:
            """Export the data."""
            self.id = job.id
            if options.get("milestones") and self._is_halfway.wait(PATIENCE):
                job.report(1, 2)
            self.may_end.wait(PATIENCE)
            return {"rows": 42}

        self.tool = export

    def halfway(self):
        self._is_halfway.set()

    async def finish(self):
        self.may_end.set()
        await until_job(lambda job: job["status"] == "done")


async def until_job(is_so):
    """The store has no event to wait on."""
    async with asyncio.timeout(PATIENCE):
        while not any(map(is_so, await Jobs().list())):
            await asyncio.sleep(0.01)


def news(request):
    return [each.response for each in Situation.of(request).news]


def tell(request):
    """A step that says what is new."""
    return " ".join(f"Rows: {each['result']['rows']}." for each in news(request))
