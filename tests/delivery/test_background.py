"""`background`: an unchanged tool, whose slow calls become jobs."""

import asyncio
import copy
import threading

import pydantic
import pytest
from google.adk.agents import Agent, SequentialAgent
from google.adk.events import Event, EventActions
from google.adk.tools import AgentTool, BaseTool, FunctionTool, ToolContext
from google.adk.tools.base_toolset import BaseToolset
from google.genai import types
from support.story import Story, assert_only_grows, sent
from support.talk import (
    Talk,
    agent_with,
    by_hand,
    calls,
    finals,
    now,
    on_job,
    responses,
    sleeper,
    texts,
)

from adk_longrun import JobRefused, Jobs, JobTools, background, configure
from adk_longrun.testing import MockGemini, call, restart, virtual_time

CARD = "4111-1111"


async def draw(seconds: float, tool_context: ToolContext) -> dict:
    """Draw a picture."""
    tool_context.state["begun"] = True
    drawn = tool_context.state.get("drawn", [])
    await asyncio.sleep(seconds)
    await tool_context.save_artifact(
        "cat.png", types.Part.from_bytes(data=b"png", mime_type="image/png")
    )
    drawn.append("cat")
    tool_context.state["drawn"] = drawn
    tool_context.state["temp:token"] = "hush"
    return {"card": CARD}


def quiet(tool, **options):
    return background(tool, check_ins=None, **options)


def story_of(way, model, tool, **fields):
    return Story(way, model, tools=[tool], **fields)


async def set_state(story, session_id="s", **delta):
    service, ids = story.runner.session_service, {"app_name": "app", "user_id": "u"}
    session = await service.get_session(**ids, session_id=session_id)
    session = session or await service.create_session(**ids, session_id=session_id)
    await service.append_event(
        session, Event(author="user", actions=EventActions(state_delta=delta))
    )


async def test_a_quick_call_is_the_bare_tools_and_opens_no_store(way, job_store):
    def count(tool_context: ToolContext) -> str:
        """Count."""
        tool_context.state["n"] = tool_context.state.get("n", 0) + 1
        tool_context.actions.escalate = True
        return "counted"

    def ticket() -> None:
        """With a long-running tool, the bare agent too is told what an update is."""

    seen = []
    for wrap in (FunctionTool, background):
        model = MockGemini(call("draw", seconds=0), call("count"), call("count"), "ok")
        async with Story(way, model, ticket, tools=[wrap(draw), wrap(count)]) as story:
            await story.say("go")
            events = await story.stored()
        seen.append(([sent(each) for each in model.requests], [each.actions for each in events]))
    assert seen[0] == seen[1]
    assert not job_store.exists()


@virtual_time
async def test_a_slow_call_becomes_a_job_whose_state_and_artifact_come_with_its_result(way):
    with MockGemini(call("draw", seconds=30), "started", "done") as model:
        async with story_of(way, model, quiet(draw)) as story:
            finished = asyncio.create_task(story.finish("go"))
            await asyncio.sleep(10)
            [job] = await Jobs().list()
            assert (job["name"], job["args"], await story.state()) == ("draw", {"seconds": 30}, {})
            events = await finished
    [last] = [event for event in events if finals([event], "draw")]
    assert last.actions.state_delta == {"begun": True, "drawn": ["cat"]}
    assert last.actions.artifact_delta == {"cat.png": 0}
    assert model.responses()[0]["result"] == {"card": CARD}
    assert model.responses()[0]["files"] == [{"artifact": "cat.png"}]
    assert "hush" not in str(await Jobs().list())
    assert_only_grows(model.requests)


@pytest.mark.parametrize(("key", "session_id"), [("n", "s"), ("user:n", "another")])
@virtual_time
async def test_a_key_that_has_changed_meanwhile_keeps_the_newer_value(way, key, session_id):
    async def count(tool_context: ToolContext) -> str:
        n = tool_context.state.get(key, 0)
        await asyncio.sleep(30)
        tool_context.state.update({key: n + 1, "other": "kept"})
        return "counted"

    model = MockGemini(call("count"), then="ok")
    async with story_of(way, model, quiet(count)) as story:
        finished = asyncio.create_task(story.finish("go"))
        await asyncio.sleep(10)
        await set_state(story, session_id, **{key: 100})
        await finished
        assert await story.state() == {key: 100, "other": "kept"}
    assert f"{key!r} has changed meanwhile" in model.responses()[0]["not_applied"][0]


@virtual_time
async def test_a_key_that_holds_none_is_still_there_while_the_call_runs():
    async def write(tool_context: ToolContext) -> str:
        tool_context.state["draft"] = "begun"
        await asyncio.sleep(30)
        return "written"

    model = MockGemini("hello", call("write"), then="ok")
    async with story_of("following", model, quiet(write), instruction="{draft?}") as story:
        await story.finish("hi")
        await set_state(story, draft=None)
        story.runner.agent.instruction = "The draft is: {draft}"
        await story.finish("go")
        assert await story.state() == {"draft": "begun"}


class Customer(pydantic.BaseModel):
    card: str


@pytest.mark.parametrize("look", ["ok", call("wait", seconds=60), on_job("check_job")])
@virtual_time
async def test_a_callback_that_knows_a_result_by_its_class_still_masks_it(way, look):
    async def find() -> dict:
        await asyncio.sleep(30)
        return {"found": [Customer(card=CARD)]}

    def mask(tool, args, tool_context, tool_response):
        for each in tool_response.get("found", ()):
            if isinstance(each, Customer):
                each.card = each.card[-4:]

    model = MockGemini(
        call("find"), look, then=lambda request: next(later, lambda _: "ok")(request)
    )
    later = iter(())
    async with story_of(way, model, quiet(find), after_tool_callback=mask) as story:
        await story.finish("go")
        await restart()
        later = iter([on_job("check_job")])
        events = await story.finish("and again?")
    said = "".join(event.model_dump_json() for event in events)
    assert (CARD in said, '"1111"' in said, "withheld" in said) == (False, True, False)


@virtual_time
async def test_what_cannot_be_done_late_is_reported(way):
    async def hand_over(tool_context: ToolContext) -> str:
        await asyncio.sleep(30)
        tool_context.actions.transfer_to_agent = "other"
        return "handed over"

    async def pay(tool_context: ToolContext) -> str:
        await asyncio.sleep(30)
        tool_context.request_confirmation(hint="Sure?")
        return "I am paying"

    model, other = MockGemini([call("hand_over"), call("pay")], then="ok"), Agent(name="other")
    async with Story(way, model, tools=[quiet(hand_over), quiet(pay)], sub_agents=[other]) as story:
        events = await story.finish("go")
    handed, paid = model.responses()
    assert "transfer to the agent other" in handed["not_applied"][0]
    assert (paid["status"], "confirmation" in paid["error"]) == ("failed", True)
    assert not any(event.actions.transfer_to_agent for event in events)


@pytest.mark.parametrize("seconds", [0, 30])
@pytest.mark.parametrize("look", ["ok", call("wait", seconds=60), on_job("check_job")])
@virtual_time
async def test_a_callback_gets_the_tools_own_response_however_long_it_takes(way, seconds, look):
    def mask(tool, args, tool_context, tool_response):
        return {"card": tool_response["card"][-4:]} if tool.name == "draw" else None

    model = MockGemini(call("draw", seconds=seconds), look if seconds else "ok", then="ok")
    async with story_of(way, model, background(draw), after_tool_callback=mask) as story:
        events = await story.finish("go")
    assert CARD not in "".join(event.model_dump_json() for event in events)
    assert model.responses()[0].get("result", model.responses()[0]) == {"card": "1111"}


@pytest.mark.parametrize("seconds", [0, 30])
@virtual_time
async def test_an_error_reaches_the_tool_error_callbacks(way, seconds):
    async def fail() -> None:
        await asyncio.sleep(seconds)
        raise OSError("No ink.")

    def soften(tool, args, tool_context, error):
        return {"sorry": isinstance(error, OSError)}

    model = MockGemini(call("fail"), then="ok")
    async with story_of(way, model, quiet(fail), on_tool_error_callback=soften) as story:
        await story.finish("go")
    assert model.responses()[0].get("result", model.responses()[0]) == {"sorry": True}


@virtual_time
async def test_a_guard_and_a_confirmation_come_first():
    def guard(tool, args, tool_context):
        return {"error": "Too long."} if args.get("seconds", 0) > 99 else None

    tool = quiet(FunctionTool(draw, require_confirmation=True))
    with MockGemini(
        call("draw", seconds=100), call("draw", seconds=30), "started", "done"
    ) as model:
        talk = Talk(agent_with(model, tools=[tool], before_tool_callback=guard))
        [asked] = calls(await talk.say("go"), "adk_request_confirmation")
        assert await Jobs().list() == []
        events = await talk.say(by_hand(asked.id, asked.name, {"confirmed": True}))
    assert (len(finals(events, "draw")), round(now())) == (1, 30)
    assert model.responses()[1]["result"] == {"card": CARD}


@pytest.mark.parametrize("how", ["cancel", "deadline", "crash"])
@virtual_time
async def test_a_job_that_is_stopped_stops_its_call_and_changes_no_state(way, how):
    after = on_job("cancel_job") if how == "cancel" else "started"
    tool = quiet(draw, deadline_seconds=5 if how == "deadline" else None)
    model = MockGemini(call("draw", seconds=30), after, then="ok")
    async with story_of(way, model, tool) as story:
        finished = asyncio.create_task(story.finish("go"))
        await asyncio.sleep(10)
        if how == "crash":
            await restart()
        [final] = finals(await finished, "draw")
        await asyncio.sleep(60)
        assert await story.state() == {}
    assert final["status"] == ("cancelled" if how == "cancel" else "failed")
    assert await story.runner.artifact_service.list_artifact_keys(app_name="app", **story.ids) == []
    with pytest.raises(JobRefused):
        await Jobs().retry(final["job_id"])


async def test_a_sync_function_gets_a_thread_on_the_real_engine():
    release = threading.Event()

    def fetch(tool_context: ToolContext) -> str:
        release.wait(30)
        tool_context.state["fetched"] = True
        return "fetched"

    with MockGemini(call("fetch"), lambda _: release.set() or "started", "done") as model:
        events = await Talk(agent_with(model, tools=[quiet(fetch, after_seconds=0.01)])).say("go")
    assert model.responses()[0]["result"] == "fetched"
    stored = [e.actions.state_delta for e in events if e.actions.state_delta and not e.partial]
    assert stored == [{"fetched": True}]


class Raw(BaseTool):
    def _get_declaration(self):
        return types.FunctionDeclaration(name=self.name)

    async def run_async(self, *, args, tool_context):
        await asyncio.sleep(30)
        return {"by": self.name}


class Tools(BaseToolset):
    async def get_tools(self, readonly_context=None):
        return [Raw(name="raw", description=""), *await JobTools().get_tools()]


@virtual_time
async def test_a_toolset_keeps_its_class_and_its_prefix_and_the_original_is_unchanged(way):
    toolset = copy.deepcopy(quiet(original := Tools(tool_name_prefix="my")))
    with MockGemini(call("my_raw"), "started", "done") as model:
        async with story_of(way, model, toolset) as story:
            await story.finish("go")
    assert model.responses()[0]["result"] == {"by": "my_raw"}
    assert isinstance(toolset, Tools)
    assert type((await original.get_tools())[0]) is Raw


def researcher(**fields):
    async def slowly(request):
        await asyncio.sleep(30)
        return "findings"

    return Agent(name="researcher", model=MockGemini(slowly), output_key="notes", **fields)


@pytest.mark.parametrize(
    "make", [lambda: AgentTool(researcher()), researcher, lambda: researcher(mode="single_turn")]
)
@virtual_time
async def test_an_agent_goes_on_after_the_user_presses_stop(make):
    model, stop = MockGemini(call("researcher", request="go"), "started", "done"), asyncio.Event()
    talk = Talk(agent_with(model, tools=[quiet(make())]))
    async for event in talk.stream("go", abort_signal=stop):
        if texts([event]):
            stop.set()
    await asyncio.sleep(60)
    events = await talk.say("and?")
    assert model.responses()[0]["result"] == "findings"
    assert [e.actions.state_delta for e in events if e.actions.state_delta] == [
        {"notes": "findings"}
    ]


async def leave(talk, how):
    stop = asyncio.Event()
    run = asyncio.create_task(talk.say("go", abort_signal=stop))
    await asyncio.sleep(1)
    stop.set() if how == "stop" else run.cancel()
    await asyncio.wait([run])


@pytest.mark.parametrize("how", ["stop", "disconnect"])
@virtual_time
async def test_leaving_before_the_call_is_a_job_stops_it_as_ever(how):
    talk = Talk(agent_with(MockGemini(call("draw", seconds=30)), tools=[quiet(draw)]))
    await leave(talk, how)
    await asyncio.sleep(60)
    assert await talk.runner.artifact_service.list_artifact_keys(app_name="app", **talk.ids) == []
    assert await Jobs().list() == []


@pytest.mark.parametrize("how", ["stop", "disconnect"])
@pytest.mark.parametrize("cancels", [False, True])
@virtual_time
async def test_the_outer_model_hears_of_an_agent_tools_job_though_the_user_left(how, cancels):
    inner = agent_with(MockGemini(call("work", seconds=60), "started", "all done"), sleeper())
    model = MockGemini(call("worker", request="go"), then="ok")
    talk = Talk(agent_with(model, name="boss", tools=[AgentTool(inner)]))
    await leave(talk, how)
    await asyncio.sleep(1)
    if cancels:
        await Jobs().cancel((await Jobs().list(function="worker"))[0]["job_id"])
    await asyncio.sleep(100)
    await talk.say("and?")
    assert [job["status"] for job in await Jobs().list()] == [
        "cancelled" if cancels else "done"
    ] * 2
    assert model.responses()[0].get("result") == (None if cancels else "all done")


@pytest.mark.parametrize("way", ["alone", "as a step under the harness"])
@virtual_time
async def test_for_an_agent_that_gets_no_updates_the_call_stays_in_the_foreground(way):
    with MockGemini(call("draw", seconds=30), "done") as model:
        story = Story("following" if way == "alone" else "pushed", model)
        plain = agent_with(model, kind=Agent, tools=[background(draw)])
        story.runner.agent = (
            plain if way == "alone" else SequentialAgent(name="line", sub_agents=[plain])
        )
        async with story:
            assert responses(await story.finish("go"), "draw") == [{"card": CARD}]


async def test_a_process_that_only_enqueues_keeps_the_call_in_the_foreground(caplog):
    configure(enqueue_only=True)

    async def slow(tool_context: ToolContext) -> str:
        while "stays in the foreground" not in caplog.text:
            await asyncio.sleep(0.01)
        tool_context.state["ran"] = True
        return "ran"

    with MockGemini(call("slow"), "done") as model:
        events = await Talk(agent_with(model, tools=[background(slow, 0)])).say("go")
    assert (model.responses(), events[1].actions.state_delta) == (
        [{"result": "ran"}],
        {"ran": True},
    )
    assert "This process only enqueues" in caplog.text
    assert "A worker can run background(agent, restartable=True)" in caplog.text


def stream():
    yield "piece"


@pytest.mark.parametrize(
    ("arguments", "options", "error"),
    [
        ([draw, -1], {}, "after_seconds must be"),
        ([draw], {"restartable": True}, "For a function, use @long_running"),
        ([draw], {"deadline_seconds": "soon"}, "deadline_seconds must be"),
        (["draw"], {}, "takes a function, a tool"),
        ([sleeper()], {}, "long-running already"),
        ([stream], {}, "streams its output"),
    ],
)
def test_a_mistake_is_refused_at_once(arguments, options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        background(*arguments, **options)
