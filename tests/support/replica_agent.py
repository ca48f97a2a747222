"""An agent whose model calls and `on_turn` calls leave evidence. As a script it is a replica.

A message is `work LABEL SECONDS`, `wait`, `block SECONDS`, or anything else, which is echoed. The
model holds its reply to a result, or to `hold on`, for as long as the file `hold` exists.
"""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import DatabaseSessionService
from google.adk.tools import LongRunningFunctionTool
from google.genai import types

from adk_longrun import Harness, JobAgent, WaitTool, long_running
from adk_longrun.http import router
from adk_longrun.offline import Situation, call


def note(what, **facts):
    with Path("evidence.log").open("a") as log:
        log.write(json.dumps({"what": what, "pid": os.getpid(), "at": time.time(), **facts}) + "\n")


@long_running(restartable=True, check_ins=None, max_attempts=100)
async def work(label: str, seconds: float):
    """Takes `seconds`, or if that is negative lasts until the file `release` exists."""
    await asyncio.sleep(max(seconds, 0))
    while seconds < 0 and not Path("release").exists():
        await asyncio.sleep(0.02)
    return label


def block(seconds: float):
    """An ordinary sync tool, which ADK runs on the event loop."""
    note("block")
    time.sleep(seconds)
    return {"blocked": seconds}


class Model(BaseLlm):
    model: str = "evidence"

    async def generate_content_async(self, llm_request, stream=False):
        now = Situation.of(llm_request)
        words = now.said.split()
        results = [each.response["result"] for each in now.news if "result" in each.response]
        first, length = llm_request.contents[0].parts[0].text, len(llm_request.contents)
        note("model", said=now.said, results=results, first=first, length=length)
        await asyncio.sleep(0.1)
        while (results or words[:1] == ["hold"]) and Path("hold").exists():
            await asyncio.sleep(0.02)
        if words[:1] == ["work"]:
            part = call("work", label=words[1], seconds=float(words[2]))
        elif words[:1] == ["block"]:
            part = call("block", seconds=float(words[1]))
        elif words == ["wait"]:
            part = call("wait", seconds=300)
        else:
            part = types.Part(text=f"done {results}" if results else f"heard {now.said}")
            part.text += f" heard {now.said}" if results and words else ""
        yield LlmResponse(content=types.ModelContent([part]))


root_agent = JobAgent(
    name="replica", model=Model(), tools=[LongRunningFunctionTool(work), WaitTool(), block]
)


async def on_turn(conversation, turn):
    await asyncio.sleep(0.1)
    given = (each.response for event in turn.events for each in event.get_function_responses())
    results = [each["result"] for each in given if "result" in each]
    note("on_turn", id=turn.id, session=conversation.session_id, results=results, text=turn.text)


async def the_user():
    return "u"


def main(port, sessions_url, mode):
    def runner():
        sessions = DatabaseSessionService(sessions_url)
        return Runner(app_name="app", agent=root_agent, session_service=sessions)

    app, plain = FastAPI(), runner()
    harness = Harness(runner(), on_turn=on_turn if mode == "on_turn" else None)
    app.include_router(router(harness, user=the_user))

    @app.post("/sessions/{session_id}/run")
    async def run_in_a_plain_runner(session_id: str, text: str):
        message = types.UserContent(text)
        async for _ in plain.run_async(user_id="u", session_id=session_id, new_message=message):
            pass

    uvicorn.run(app, port=int(port))


if __name__ == "__main__":
    from replica.agent import main as imported_as_a_worker_does

    imported_as_a_worker_does(*sys.argv[1:])
