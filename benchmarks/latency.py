"""From a job's end to the model's request, in one process, beside one bare injected response."""

import asyncio
import threading
import time

from google.adk.agents import Agent
from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import LongRunningFunctionTool
from google.genai import types

from adk_longrun import Harness, JobAgent, long_running
from adk_longrun.testing import call

from .common import drain, median_ms, message, new_session, real_client, row, spread

stamps = {}
may_end = threading.Event()


@long_running(check_ins=None)
def work() -> dict:
    """A job."""
    may_end.wait()
    may_end.clear()
    stamps["end"] = time.perf_counter()
    return {}


def ticket() -> dict:
    """A stock long-running tool."""
    return {"status": "in-progress"}


def decide(request):
    stamps["request"] = time.perf_counter()
    if request.contents[-1].parts[0].text == "go":
        return call(request.config.tools[0].function_declarations[0].name)
    return "ok"


async def settle():
    await asyncio.sleep(0.08)  # So that the start's own work is over.


async def bare(runner, session):
    """Baseline (c)."""
    [started] = (await drain(runner, session.id, message("go")))[0].get_function_calls()
    await settle()
    response = {"id": started.id, "name": "ticket", "response": {"status": "done"}}
    stamps["end"] = time.perf_counter()
    await drain(runner, session.id, types.UserContent(types.Part(function_response=response)))


async def follow(runner, session):
    timer = threading.Timer(0.08, may_end.set)
    async for event in runner.run_async(
        user_id="u", session_id=session.id, new_message=message("go")
    ):
        if timer.ident is None and event.content.parts[0].text == "ok":
            timer.start()


async def push(runner, session):
    async with Harness(runner) as harness:
        conversation = await harness.open(user_id="u", session_id=session.id)
        await conversation.send("go")
        await settle()
        may_end.set()
        await anext(conversation.updates())


async def compare(model, sessions, history, samples):
    def runner(kind, tool):
        agent = kind(name="agent", model=model, tools=[LongRunningFunctionTool(tool)])
        return Runner(app_name="app", agent=agent, session_service=sessions)

    ways = {
        bare: runner(Agent, ticket),
        follow: runner(JobAgent, work),
        push: runner(JobAgent, work),
    }
    times = {way: [] for way in ways}
    for _ in range(samples + 1):
        for way, its_runner in ways.items():
            session = await new_session(its_runner)
            pair = [("user", types.UserContent), ("agent", types.ModelContent)] * (history // 2)
            past = [
                Event(author=who, invocation_id="past", content=kind("Hello."))
                for who, kind in pair
            ]
            await sessions.append_events(session, past)
            await way(its_runner, session)
            times[way].append(stamps["request"] - stamps["end"])
            await sessions.delete_session(app_name="app", user_id="u", session_id=session.id)
    return {way: seconds[1:] for way, seconds in times.items()}


def run():
    rows = []
    with real_client(decide) as model:
        for label, sessions, history, samples in (
            ("in-memory sessions", InMemorySessionService(), 0, 50),
            ("SQLite sessions", SqliteSessionService("sessions.db"), 0, 40),
            ("a SQLite session of 1,000 events", SqliteSessionService("long.db"), 1000, 5),
        ):
            times = asyncio.run(compare(model, sessions, history, samples))
            for way in (follow, push):
                ratio = median_ms(times[way]) / median_ms(times[bare])
                result = f"{spread(times[way])}; (c) {spread(times[bare])}: {ratio:.2f}x"
                measure = f"Job's end to model request, {way.__name__}, {label}"
                rows.append(row(measure, result, "2x", ratio <= 2))
    return rows
