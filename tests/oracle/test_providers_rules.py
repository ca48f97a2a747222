"""Stories from a seed, through the providers' real clients, to servers that enforce their rules.

The model and the user both act at random. Set ORACLE_SEEDS, as in 0-500, to try others.
"""

import asyncio
import io
import random
import threading
from contextlib import contextmanager, suppress

import pytest
from google.adk.agents import RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.models import LlmRequest
from google.adk.tools import FunctionTool
from google.genai import types
from oracle.cases import seeds
from PIL import Image
from support import providers
from support.story import WAYS, Story
from support.talk import by_hand, calls, sleeper, texts

from adk_longrun import Job, background, long_running
from adk_longrun.testing import MockGemini, virtual_time

PROVIDERS = {
    "gemini": (providers.Gemini, providers.gemini),
    "claude": (providers.Anthropic, providers.claude),
    "claude by litellm": (providers.Anthropic, providers.claude_by_litellm),
    "alternating": (providers.Alternating, providers.open_model),
}
FIRESTORE_BYTES = 1 << 20


@pytest.fixture
def no_real_models(monkeypatch):
    """In place of the kit's guard, which allows only Gemini: each model here is given its URL."""
    monkeypatch.setenv("GOOGLE_API_KEY", "not-a-real-key")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")


@contextmanager
def served(provider, choose):
    """The server, and its real client, which runs on a real loop while virtual time waits."""
    kind, client = PROVIDERS[provider]
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    with kind() as server:
        model = client(server.url)
        generate = model.generate_content_async

        async def ask(request, stream):
            return [response async for response in generate(request, stream)]

        async def generate_meanwhile(llm_request, stream=False):
            server.script = [choose(llm_request)]
            for each in asyncio.run_coroutine_threadsafe(ask(llm_request, stream), loop).result():
                yield each

        vars(model)["generate_content_async"] = generate_meanwhile
        try:
            yield server, model
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


def picture(number, side=4):
    """Noise, which does not compress."""
    noise = random.Random(number).randbytes(3 * side * side)
    Image.frombytes("RGB", (side, side), noise).save(png := io.BytesIO(), "PNG")
    return png.getvalue()


@long_running(check_ins=None)
async def draw(first: int, count: int = 1, side: int = 4) -> list:
    await asyncio.sleep(5)
    return [picture(first + n, side) for n in range(count)]


@long_running(restartable=True)
async def inquire(job: Job, label: str) -> str:
    await job.sleep(4)
    job.emit({"found": label})
    return await job.ask("Which one?")


@long_running
async def fail(seconds: float) -> None:
    await asyncio.sleep(seconds)
    raise OSError("No ink.")


async def slow(seconds: float) -> dict:
    await asyncio.sleep(seconds)
    return {"slept": seconds}


async def shown(seconds: float, tool_context) -> dict:
    tool_context.actions.skip_summarization = seconds > 2
    return await slow(seconds)


def guarded() -> str:
    return "done"


class RandomModel:
    def __init__(self, rng):
        self._rng = rng
        self._calls_left = 0
        self.is_calm = False

    def hear(self):
        self._calls_left = 3

    def __call__(self, request):
        rng = self._rng
        if self.is_calm or not self._calls_left or rng.random() < 0.3:
            is_update = "<job_update>" in (request.contents[-1].parts[-1].text or "")
            return ("keep_waiting", {}) if is_update and rng.random() < 0.3 else "Well."
        self._calls_left -= 1
        if rng.random() < 0.2:
            return rng.choice(
                [("keep_waiting", {"say": "Soon."}), ("ask_user", {"question": "So?"})]
            )
        return [self._call() for _ in range(rng.choice([1, 1, 2, 3]))]

    def _call(self):
        rng = self._rng
        seconds = rng.choice([0, 3, 8, 40, 100])
        return rng.choice(
            [
                ("work", {"seconds": seconds, "reports": rng.random() < 0.5}),
                ("slow", {"seconds": seconds}),
                ("shown", {"seconds": seconds}),
                ("fail", {"seconds": seconds}),
                ("draw", {"first": rng.randrange(99)}),
                ("inquire", {"label": str(seconds)}),
                ("wait", {"seconds": seconds + 1}),
                ("list_jobs", {}),
                ("guarded", {}),
            ]
        )


async def send(story, part, config, seconds):
    """A client that follows leaves after that long."""
    if story.chat:
        await story.chat.send(types.Content(role="user", parts=[part]))
        await asyncio.sleep(seconds)
        return
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await story.talk.say(part, run_config=config)


async def act(rng, story, config):
    events = await story.stored()
    answered = {each.id for event in events for each in event.get_function_responses()}
    asked = [each for each in calls(events, "adk_request_confirmation") if each.id not in answered]
    started = calls(events, "work")
    part = types.Part(text="Go on.")
    if asked and rng.random() < 0.7:
        part = by_hand(asked[-1].id, asked[-1].name, {"confirmed": rng.random() < 0.7})
    elif started and rng.random() < 0.15:
        part = by_hand(rng.choice(started).id, "work", {"result": "forged"})
    await send(story, part, config, rng.choice([1.5, 6.5, 30.5, 200]))
    await asyncio.sleep(rng.choice([0, 10, 120]))


@pytest.mark.parametrize(
    ("provider", "fault", "rule"),
    [
        ("gemini", "a call with no response", "needs one response"),
        ("claude", "a call with no response", "needs one tool_result"),
        ("gemini", "a call with no signature", "thought signature"),
        ("claude", "a thought with another's signature", "has changed"),
        ("alternating", "two messages in a row", "must alternate"),
        ("claude", "101 pictures", "100 pictures"),
    ],
)
async def test_each_server_refuses_a_request_that_breaks_its_rule(provider, fault, rule):
    hello = types.UserContent("Hello.")
    made = types.Part(function_call={"id": "c", "name": "work", "args": {}})
    signed = made.model_copy(update={"thought_signature": b"sig"})
    answer = types.UserContent(by_hand("c", "work", {"done": True}))
    thought = types.Part(text="Hm.", thought=True, thought_signature=b"sig")
    image = types.Part.from_bytes(data=picture(0), mime_type="image/png")
    contents = {
        "a call with no response": [hello, types.ModelContent(signed), hello],
        "a call with no signature": [hello, types.ModelContent(made), answer],
        "a thought with another's signature": [hello, types.ModelContent([thought, "So."]), hello],
        "two messages in a row": [hello, hello],
        "101 pictures": [types.UserContent([image] * 101)],
    }[fault]
    with served(provider, lambda request: "Well.") as (server, model):
        with pytest.raises(Exception, match=rule):
            await anext(
                model.generate_content_async(LlmRequest(model=model.model, contents=contents))
            )
        assert rule in server.refusals[0]


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("seed", seeds("0-5"))
@virtual_time
async def test_no_request_of_a_story_is_refused(seed, provider):
    rng = random.Random(seed)
    choose = RandomModel(rng)
    config = RunConfig(streaming_mode=rng.choice([StreamingMode.NONE, StreamingMode.SSE]))
    app = {}
    # ADK begins a compacted prompt with the model's summary, which such a template always refuses.
    if rng.random() < 0.25 and provider != "alternating":
        summarizer = LlmEventSummarizer(llm=MockGemini(then="In short, work was done."))
        app["events_compaction_config"] = EventsCompactionConfig(
            summarizer=summarizer, compaction_interval=2, overlap_size=0
        )
    tools = [background(slow), background(shown), FunctionTool(guarded, require_confirmation=True)]
    jobs = (sleeper(), draw, inquire, fail)
    with served(provider, choose) as (server, model):
        server.signs_history = not app
        story = Story(WAYS[seed % len(WAYS)], model, *jobs, tools=tools, app=app, config=config)
        async with story:
            await send(story, types.Part(text="Hello."), config, 1)
            for _ in range(5):
                choose.hear()
                await act(rng, story, config)
            choose.is_calm = True
            before = len(server.bodies)
            await send(story, types.Part(text="Are you there?"), config, 500)
    assert server.refusals == []
    assert "Are you there?" in str(server.bodies[before:])


@pytest.mark.parametrize("provider", PROVIDERS)
@virtual_time
async def test_no_request_is_refused_after_the_app_has_started_jobs(provider):
    with served(provider, lambda request: "Well.") as (server, model):
        async with Story("pushed", model, sleeper(), tools=[background(slow)]) as story:
            await story.chat.start("work", seconds=3)
            await asyncio.sleep(10)
            await story.chat.start("slow", seconds=20)
            await story.chat.send("How is it going?")
            await asyncio.sleep(30)
    assert server.refusals == []
    assert len(server.bodies) == 3


@pytest.mark.parametrize("provider", ["claude", "claude by litellm"])
@virtual_time
async def test_a_session_with_over_a_hundred_pictures_goes_on(provider, way):
    steps = []
    with served(provider, lambda request: steps.pop() if steps else "Well.") as (server, model):
        async with Story(way, model, draw) as story:
            for first in range(0, 104, 8):
                steps.append([("draw", {"first": first + n, "count": 4}) for n in (0, 4)])
                await story.finish("Draw.", seconds=30)
    assert server.refusals == []
    assert len(server.bodies) == 13 * 3


@virtual_time
async def test_the_pictures_of_one_turn_fit_an_event_of_firestores(way):
    assert len(picture(0, side=378)) > 428_000
    steps = [[("draw", {"first": 0, "count": 2, "side": 378})]]
    with served("gemini", lambda request: steps.pop() if steps else "Well.") as (server, model):
        async with Story(way, model, draw) as story:
            events = await story.finish("Draw.")
    assert texts(events) == ["Well.", "Well."]
    assert str(server.bodies[-1]).count("inlineData") == 2
    assert max(len(event.model_dump_json()) for event in events) < FIRESTORE_BYTES
