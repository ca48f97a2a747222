"""`background` in a step or an `AgentTool`, where nobody could speak meanwhile."""

import asyncio
import threading

import pytest
from google.adk.agents import Agent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.tools import AgentTool, FunctionTool, ToolContext
from support.story import Story
from support.talk import Talk, agent_with, finals, now, responses, sleeper, texts

from adk_longrun import JobAgent, Jobs, background
from adk_longrun.testing import MockGemini, call, restart, virtual_time


def story_of(way, root):
    story = Story(way, MockGemini())
    story.runner.agent = root
    return story


def step(way, name, model, *tools, **fields):
    kind = Agent if way == "pushed to a plain agent" else JobAgent
    return kind(name=name, model=model, tools=list(tools), **fields)


async def review(seconds: float, tool_context: ToolContext) -> dict:
    tool_context.state["begun"] = True
    await asyncio.sleep(seconds)
    tool_context.state["temp:verdict"] = "good"
    tool_context.actions.escalate = True
    return {"verdict": "good"}


@virtual_time
async def test_a_slow_tool_ends_its_loop_and_the_next_step_reads_its_temp_state(way):
    with MockGemini(call("review", seconds=30), "approved") as critic, MockGemini("sent") as last:
        rounds = [step(way, "critic", critic, background(review))]
        steps = [
            LoopAgent(name="loop", sub_agents=rounds, max_iterations=5),
            Agent(name="last", model=last, instruction="It was {temp:verdict}."),
        ]
        async with story_of(way, SequentialAgent(name="line", sub_agents=steps)) as story:
            events = await story.finish("go")
    assert responses(events, "review") == [{"verdict": "good"}]
    assert "It was good." in last.requests[0].config.system_instruction
    assert [job["status"] for job in await Jobs().list()] == ["done"]


@virtual_time
async def test_a_cancel_ends_the_wait_and_changes_no_state(way):
    with MockGemini(call("review", seconds=300), "stopped") as model:
        steps = [step(way, "critic", model, background(review))]
        async with story_of(way, SequentialAgent(name="line", sub_agents=steps)) as story:
            finished = asyncio.create_task(story.finish("go"))
            await asyncio.sleep(10)
            await Jobs().cancel((await Jobs().list())[0]["job_id"])
            events = await finished
            assert await story.state() == {}
    assert [each["status"] for each in responses(events, "review")] == ["cancelled"]


@pytest.mark.parametrize("how", ["stop", "disconnect"])
@pytest.mark.parametrize("place", ["step", "parallel step", "agent tool"])
@virtual_time
async def test_the_call_outlasts_a_client_that_leaves(place, how):
    model = MockGemini(call("review", seconds=30), then="reviewed")
    critic = JobAgent(name="critic", model=model, tools=[background(review)])
    if place == "agent tool":
        model = MockGemini(call("critic", request="go"), then="ok")
        root = JobAgent(name="root", model=model, tools=[AgentTool(critic)])
    else:
        kind = SequentialAgent if place == "step" else ParallelAgent
        root = kind(name="root", sub_agents=[critic])
    talk = Talk(root)

    stop = asyncio.Event()
    run = asyncio.create_task(talk.say("go", abort_signal=stop))
    await asyncio.sleep(10)
    stop.set() if how == "stop" else run.cancel()
    await asyncio.wait([run])
    await asyncio.sleep(60)
    events = await talk.say("and?")
    assert model.responses()[0]["result"] in ("reviewed", {"verdict": "good"})
    assert {"begun": True} in [event.actions.state_delta for event in events]


@pytest.mark.parametrize("slow", ["background", "long_running"])
@pytest.mark.parametrize("cause", ["escalation", "error"])
@virtual_time
async def test_a_branch_that_its_parallel_agent_stops_loses_its_job(way, slow, cause):
    published = []

    async def work(seconds: float) -> None:
        await asyncio.sleep(seconds)
        published.append(now())

    async def veto(tool_context: ToolContext) -> str:
        await asyncio.sleep(10)
        if cause == "error":
            raise OSError("No.")
        tool_context.actions.escalate = True
        return "vetoed"

    writer = MockGemini(call("work", seconds=60), then="started")
    tool = background(work) if slow == "background" else sleeper()
    branches = [
        step(way, "writer", writer, tool),
        step(way, "censor", MockGemini(call("veto"), then="ok"), veto),
    ]
    async with story_of(way, ParallelAgent(name="both", sub_agents=branches)) as story:
        [outcome] = await asyncio.gather(story.finish("go"), return_exceptions=True)
        await asyncio.sleep(200)
    [job] = await Jobs().list()
    assert isinstance(outcome, OSError) == (cause == "error")
    assert (job["status"], job["cancelled_by"], published) == ("cancelled", "program", [])
    assert len(writer.requests) == (1 if slow == "background" else 2)  # Its end gets no turn.


@pytest.mark.parametrize("has_left", [False, True])
@virtual_time
async def test_an_agents_answer_is_shown_word_for_word_with_no_model_turn(way, has_left):
    async def slowly(request):
        await asyncio.sleep(30)
        return "Clause 4 stands."

    lawyer = AgentTool(Agent(name="lawyer", model=MockGemini(slowly)), skip_summarization=True)
    with MockGemini(call("lawyer", request="go"), "asked", "welcome") as model:
        tools = [background(lawyer, check_ins=None)]
        async with Story(way, model, tools=tools, output_key="answer") as story:
            if has_left:
                await story.say("go")
                await asyncio.sleep(60)
            else:
                await story.finish("go")
                assert await story.state() == {"answer": "Clause 4 stands."}
            events = await story.finish("thanks")
    assert texts(events) == ["asked", "Clause 4 stands.", "welcome"]
    assert model.requests[-1].contents[-1].parts[-1].text == "thanks"
    assert model.responses()[0]["result"] == "Clause 4 stands."


@pytest.mark.parametrize("include_plugins", [True, False])
async def test_an_inner_agents_sync_tools_leave_the_loop_free_and_keep_their_order(include_plugins):
    has_replied = threading.Event()

    def add(name: str, tool_context: ToolContext) -> str:
        cart = tool_context.state.get("cart", [])
        assert has_replied.wait(30)
        tool_context.state["cart"] = [*cart, name]
        return name

    adding = MockGemini([call("add", name=name) for name in "abc"], "added")
    shopper = Agent(name="shopper", model=adding, tools=[add])
    tool = background(AgentTool(shopper, include_plugins=include_plugins), 0.01, check_ins=None)
    steps = [call("shopper", request="go"), lambda _: has_replied.set() or "started", "done"]
    with MockGemini(*steps) as model:
        events = await Talk(agent_with(model, tools=[tool])).say("go")
    [final] = [event for event in events if finals([event], "shopper")]
    assert final.actions.state_delta == {"cart": ["a", "b", "c"]}


@pytest.mark.parametrize("is_step", [False, True])
@virtual_time
async def test_after_a_crash_the_model_is_told_of_the_job_inside_an_agent_tool(way, is_step):
    shipping = MockGemini(call("work", seconds=300), then="shipping")
    shipper = AgentTool(agent_with(shipping, sleeper(), name="shipper"))
    model = MockGemini(call("shipper", request="Ship it."), then="ok")
    root = step(way, "clerk", model, shipper)
    root = SequentialAgent(name="line", sub_agents=[root]) if is_step else root
    async with story_of(way, root) as story:
        running = asyncio.create_task(story.finish("go"))
        await asyncio.sleep(10)
        [inner] = [job for job in await Jobs().list() if job["name"] == "work"]
        running.cancel()
        await restart()
        await story.finish("Has it shipped?")
    prompt = model.requests[-1].model_dump_json(include={"contents"})
    assert "Ship it." in prompt
    assert inner["job_id"] in prompt
    assert "Its outcome is unknown" in prompt


@pytest.mark.parametrize("is_step", [False, True])
@pytest.mark.parametrize("seconds", [0, 10])
@virtual_time
async def test_an_unhandled_error_stops_the_other_calls_of_its_reply(is_step, seconds):
    effects = []

    async def jam() -> None:
        if seconds:
            await asyncio.sleep(seconds)
        raise OSError("Jammed.")

    async def ship() -> None:
        effects.append("begun")
        await asyncio.sleep(30)
        effects.append("shipped")

    with MockGemini([call("jam"), call("ship")]) as model:
        root = JobAgent(name="clerk", model=model, tools=[background(jam, 60), background(ship)])
        root = SequentialAgent(name="line", sub_agents=[root]) if is_step else root
        with pytest.raises(OSError, match="Jammed"):
            await Talk(root).say("go")
        await asyncio.sleep(60)
    assert effects == ["begun"]
    assert [job["status"] for job in await Jobs().list()] == (["cancelled"] if seconds else [])


@pytest.mark.parametrize("wrap", [FunctionTool, background])
async def test_an_unhandled_error_loses_nothing_of_a_later_sync_call(wrap):
    def jam() -> None:
        raise OSError("Jammed.")

    def ship(tool_context: ToolContext) -> None:
        tool_context.state["shipped"] = True

    states = []
    for kind, tools in [(Agent, [jam, ship]), (JobAgent, [wrap(jam), background(ship, 60)])]:
        model = MockGemini([call("jam"), call("ship")])
        talk = Talk(kind(name="clerk", model=model, tools=tools))
        with pytest.raises(OSError, match="Jammed"):
            await talk.say("go")
        states.append([each.actions.state_delta for each in await talk.stored()])
    assert states[0] == states[1]
