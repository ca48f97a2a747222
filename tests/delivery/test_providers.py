"""The providers' real clients, against servers on loopback."""

import asyncio
import base64
import io
import json
import socket
import threading
from dataclasses import replace
from itertools import pairwise

import pytest
from google.adk.agents import Agent, RunConfig
from google.adk.agents.context_cache_config import ContextCacheConfig
from google.adk.agents.run_config import StreamingMode
from google.genai import types
from PIL import Image
from support import providers
from support.providers import Refused, claude, claude_by_litellm, gemini
from support.talk import Talk, agent_with

from adk_longrun import Harness, Job, JobAgent, Turn, long_running
from adk_longrun._delivery import plan
from adk_longrun.testing import MockGemini, api_error, call

STORY = [("export", {}), "started", ("keep_waiting", {"say": "half"}), "done", "bye"]
THINKING = types.GenerateContentConfig(thinking_config={"thinking_budget": 1024})
STREAMING = pytest.mark.parametrize("streaming", [StreamingMode.NONE, StreamingMode.SSE])


@pytest.fixture
def no_real_models(monkeypatch):
    """In place of the kit's guard, which allows only Gemini: each model here is given its URL."""
    monkeypatch.setenv("GOOGLE_API_KEY", "not-a-real-key")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")


@pytest.fixture
def pauses(monkeypatch):
    """The pauses that were asked for, none of which is made."""
    asked, after = [], plan.next_failure

    def at_once(*args):
        if failure := after(*args):
            asked.append(round(failure.retry_at - failure.at))
            return replace(failure, at=0)
        return None

    monkeypatch.setattr(plan, "next_failure", at_once)
    return asked


async def play(
    model, way="following", streaming=StreamingMode.NONE, app=None, chart=None, **fields
):
    """An export that moves on each time the agent has spoken. Gives the agent's words."""
    spoken = threading.Semaphore(0)

    @long_running(check_ins=None)
    def export(job: Job) -> dict:
        assert spoken.acquire(timeout=60)
        job.report(1, 2)
        assert spoken.acquire(timeout=60)
        return {"rows": 28298, **({"chart": chart} if chart else {})}

    kind, said = JobAgent if way == "following" else Agent, []
    talk = Talk(agent_with(model, export, kind=kind, **fields), **app or {})
    config = RunConfig(streaming_mode=streaming)

    def hear(events):
        for text in filter(None, (Turn([each]).text for each in events)):
            said.append(text)
            spoken.release()

    try:
        if way == "following":
            for message in ("go", "thanks"):
                async for event in talk.stream(message, run_config=config):
                    hear([event])
            return said
        async with asyncio.timeout(60), Harness(talk.runner, run_config=config) as harness:
            chat = await harness.open(**talk.ids)
            hear((await chat.send("go")).events)
            async for turn in chat.updates():
                hear(turn.events)
                if "done" in said:
                    break
            hear((await chat.send("thanks")).events)
        return said
    finally:
        spoken.release(2)


def assert_only_grows(bodies, key):
    for before, after in pairwise(each[key] for each in bodies):
        assert after[: len(before)] == before


@STREAMING
async def test_gemini(way, streaming):
    with providers.Gemini(*STORY) as server:
        assert await play(gemini(server.url), way, streaming) == ["started", "half", "done", "bye"]
    assert_only_grows(server.bodies, "contents")
    [part] = server.bodies[3]["contents"][-1]["parts"]
    assert list(part) == ["text"]
    line, quotation = part["text"].splitlines()
    assert (line.startswith("[status] export"), '"rows": 28298' in quotation) == (True, True)


async def test_geminis_explicit_cache_outlives_the_updates():
    app = {"context_cache_config": ContextCacheConfig()}
    with providers.Gemini(*STORY) as server:
        await play(gemini(server.url), app=app, instruction="Be helpful. " * 3000)
    assert_only_grows(server.bodies, "contents")
    assert [body.get("cachedContent") for body in server.bodies[2:]] == ["cachedContents/0"] * 3


@STREAMING
async def test_geminis_interactions_api(way, streaming):
    with providers.Interactions(*STORY) as server:
        said = await play(gemini(server.url, use_interactions_api=True), way, streaming)
    assert (said, server.refusals) == (["started", "half", "done", "bye"], [])
    assert ["28298" in json.dumps(body["input"]) for body in server.bodies[2:]] == [
        False,
        True,
        False,
    ]


@STREAMING
@pytest.mark.parametrize("model", [claude, claude_by_litellm])
async def test_claude_with_thinking(model, way, streaming):
    with providers.Anthropic(*STORY) as server:
        said = await play(model(server.url), way, streaming, generate_content_config=THINKING)
    assert (said, server.refusals) == (["started", "half", "done", "bye"], [])
    assert "28298" in json.dumps(server.bodies[3]["messages"][-1])
    assert json.dumps(server.bodies[-1]["messages"]).count('"signature"') == 4


EACH_PROVIDER = pytest.mark.parametrize(
    ("server", "model"),
    [
        (providers.Gemini, gemini),
        (providers.Anthropic, claude),
        (providers.Anthropic, claude_by_litellm),
    ],
)


@EACH_PROVIDER
async def test_a_results_picture_goes_as_a_picture_after_its_text(server, model):
    Image.new("RGB", (4, 4)).save(png := io.BytesIO(), "PNG")
    with server(*STORY) as served:
        said = await play(model(served.url), chart=png.getvalue(), generate_content_config=THINKING)
    assert (said, served.refusals) == (["started", "half", "done", "bye"], [])
    if server is providers.Gemini:
        text, picture = served.bodies[3]["contents"][-1]["parts"]
        data = picture["inlineData"]["data"]
    else:
        *_, text, picture = served.bodies[3]["messages"][-1]["content"]
        data = picture["source"]["data"]
    assert ("28298" in text["text"], base64.urlsafe_b64decode(data)) == (True, png.getvalue())


@EACH_PROVIDER
async def test_a_retry_after_header_is_obeyed(server, model, pauses):
    busy = [Refused("Slow down.", 429, {"Retry-After": "30"}), Refused("Overloaded.", 503)]
    with server(*STORY[:3], *busy, *STORY[3:]) as served:
        assert await play(model(served.url)) == ["started", "half", "done", "bye"]
    assert pauses == [30, 2]


async def test_geminis_retry_delay_is_obeyed(pauses):
    steps = [call("export"), "started", "half"]
    with (
        MockGemini(*steps, api_error(429, retry_delay=30), "done", "bye") as mock,
        mock.serve() as url,
    ):
        await play(gemini(url))
    assert pauses == [30]


async def test_an_answer_with_no_parts_is_not_a_reply(pauses):
    with providers.Gemini(*STORY[:3], "", *STORY[3:]) as server:
        assert await play(gemini(server.url)) == ["started", "half", "done", "bye"]
    assert pauses == [1]


@pytest.mark.parametrize(
    ("server", "model"),
    [
        (providers.Gemini, gemini),
        (providers.Interactions, lambda url: gemini(url, use_interactions_api=True)),
        (providers.Anthropic, claude),
    ],
    ids=["gemini", "interactions", "claude"],
)
async def test_a_refused_connection_on_the_results_turn_is_retried(server, model, pauses):
    with server(*STORY) as served, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        up, down = model(served.url), model(f"http://127.0.0.1:{deaf.getsockname()[1]}")

        class Sometimes(type(up)):
            def generate_content_async(self, llm_request, stream=False):
                is_down = len(served.bodies) == 3 and not pauses
                return (down if is_down else up).generate_content_async(llm_request, stream)

        said = await play(Sometimes(**up.model_dump(exclude_unset=True)))
    assert (said, pauses) == (["started", "half", "done", "bye"], [1])
