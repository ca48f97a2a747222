"""A plain `Runner`, and ways to read what was said."""

import asyncio
from contextlib import aclosing

from google.adk.apps import App
from google.adk.artifacts import InMemoryArtifactService
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.adk.tools import LongRunningFunctionTool
from google.genai import types

from adk_longrun import Job, JobAgent, JobTools, WaitTool, long_running
from adk_longrun._delivery import status_lines
from adk_longrun.offline import Situation
from adk_longrun.testing import call

FINAL = ("done", "failed", "cancelled")


def runner_of(agent, sessions=None, **app):
    return Runner(
        app=App(name="app", root_agent=agent, **app),
        session_service=sessions or InMemorySessionService(),
        artifact_service=InMemoryArtifactService(),
        auto_create_session=True,
    )


def agent_with(model, *jobs, kind=JobAgent, name="worker", tools=(), job_tools=True, **fields):
    generic = [WaitTool(), JobTools()] if job_tools else []
    tools = [*map(LongRunningFunctionTool, jobs), *generic, *tools]
    return kind(name=name, model=model, tools=tools, **fields)


class Talk:
    def __init__(self, agent, sessions=None, session="s", user="u", **app):
        self.runner = runner_of(agent, sessions, **app)
        self.ids = {"user_id": user, "session_id": session}

    def stream(self, message, **options):
        part = types.Part(text=message) if isinstance(message, str) else message
        content = types.Content(role="user", parts=[part])
        return self.runner.run_async(**self.ids, new_message=content, **options)

    async def say(self, message, **options):
        return [event async for event in self.stream(message, **options)]

    async def say_until(self, message, is_last, **options):
        """The events up to the first that meets `is_last`. Then leave, as the Stop button does."""
        events = []
        async with aclosing(self.stream(message, **options)) as stream:
            async for event in stream:
                events.append(event)
                if is_last(event):
                    break
        return events

    async def say_then_stop(self, message, at):
        """Leave once the agent has said `at`."""
        await self.say_until(message, lambda event: at in texts([event]))

    async def stored(self):
        return await stored(self.runner, **self.ids)


async def stored(runner, session_id="s", user_id="u"):
    ids = {"app_name": "app", "user_id": user_id, "session_id": session_id}
    return (await runner.session_service.get_session(**ids)).events


def by_hand(call_id, name, response):
    return types.Part(function_response={"id": call_id, "name": name, "response": response})


def texts(events, role="model"):
    contents = [e.content for e in events if e.content and e.content.role == role and not e.partial]
    return [part.text for content in contents for part in content.parts if part.text]


def is_reply(event):
    return bool(texts([event])) and not event.get_function_calls()


def lines(events):
    """The status lines that the model reads, whether or not the events show them."""
    shown = texts(filter(None, map(status_lines.event_in, events)), "user")
    return [line for text in shown for line in text.splitlines()]


def calls(events, name=None):
    return [c for e in events for c in e.get_function_calls() if name in (None, c.name)]


def responses(events, name):
    return [r.response for e in events for r in e.get_function_responses() if r.name == name]


def finals(events, name):
    return [each for each in responses(events, name) if each.get("status") in FINAL]


def statuses(events, name):
    return [(each.get("status"), each.get("progress")) for each in responses(events, name)]


def check_ins(events, name):
    return [each for each in responses(events, name) if "check_in" in each]


def words(request):
    return [part.text for content in request.contents for part in content.parts if part.text]


def job_id(request, index=0):
    started = [
        each.response["job_id"] for each in Situation.of(request).calls if "job_id" in each.response
    ]
    return started[index]


def on_job(tool, index=0, **args):
    """A step that calls a job tool on a job whose id is known only by then."""
    return lambda request: call(tool, job_id=job_id(request, index), **args)


def sleeper(**options):
    """A job that is silent for `seconds`, or with `reports` tells of each one."""

    @long_running(**{"check_ins": None, **options})
    async def work(job: Job, seconds: float, reports: bool = False, label: str = "") -> dict:
        """Do some work."""
        for done in range(int(seconds) if reports else 0):
            job.report(done, seconds)
            await asyncio.sleep(1)
        await asyncio.sleep(0 if reports else seconds)
        return {"slept": seconds, "label": label}

    return work


def now():
    return asyncio.get_running_loop().time()


def emitted(events, name):
    """The findings of each response that has any."""
    return [each["emitted"] for each in responses(events, name) if "emitted" in each]
