"""An agent as a job, in each of its forms: its progress, questions, nudges, state and crashes."""

import asyncio

import pydantic
import pytest
from google.adk.agents import Agent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.events import Event
from google.adk.tools import AgentTool, ToolContext
from google.adk.workflow import JoinNode, Workflow
from google.genai import types
from support.jobs import reaches, server_notes
from support.refunds import QUESTION, answers, asker, billing, note
from support.talk import Talk, agent_with, finals, responses, runner_of, stored, texts, words

from adk_longrun import Harness, JobError, Jobs, background
from adk_longrun.testing import MockGemini, call, restart, virtual_time

IDS = {"user_id": "u", "session_id": "s"}
FORMS = ["in process", "restartable", "ask_agent"]
each_form = pytest.mark.parametrize("form", FORMS)


def as_tool(agent, form):
    if form == "ask_agent":
        return asker(agent)
    return background(agent, restartable=form == "restartable")


def harness_of(tool, model=None, **fields):
    model = model or MockGemini(then="Noted.")
    return Harness(runner_of(agent_with(model, tools=[tool], **fields)))


async def begin(harness, tool, **arguments):
    chat = await harness.open(**IDS)
    return chat, (await chat.start(tool, **(arguments or {"request": "Go."})))["job_id"]


def step(name, seconds=20):
    async def work(secret: str, tool_context: ToolContext) -> str:
        note(f"{name} began")
        await asyncio.sleep(seconds)
        tool_context.state[f"{name}_worked"] = True
        await tool_context.save_artifact(f"{name}.txt", types.Part(text=name))
        note(f"{name} ended")
        return "ok"

    def rules(request):
        if "work" not in answers(request):
            return call("work", secret="s3cret")
        return f"{name} got {answers(request)['work']}"

    return Agent(name=name, model=MockGemini(then=rules), tools=[work], output_key=name)


def pipeline():
    return SequentialAgent(name="pipeline", sub_agents=[step("first"), step("second", 25)])


def workflow():
    return Workflow(name="pipeline", edges=[("START", step("first"), step("second", 25))])


async def state_of(harness_runner):
    return (await harness_runner.session_service.get_session(app_name="app", **IDS)).state


@each_form
@virtual_time
async def test_progress_names_the_agent_and_the_tool_and_costs_no_model_call(form):
    model = MockGemini("Done.")
    tool = as_tool(pipeline(), form)
    async with harness_of(tool, model) as harness:
        chat, job_id = await begin(harness, tool)
        await asyncio.sleep(30)
        job = await Jobs().get(job_id)
        assert job["log"] == "first calls work.\nsecond calls work."
        if form == "ask_agent":
            assert job["message"] == "second is calling work."
        else:
            assert job["message"] == "Step 2 of 2: second is calling work."
            assert job["progress"] == "50%"
        assert (await anext(chat.updates())).reason == "result"
    assert len(model.requests) == 1


@each_form
@pytest.mark.parametrize(("given", "result"), [("yes", "Paid."), ("no", "Not paid.")])
def test_a_confirmation_is_the_jobs_question_and_is_screened(on_each_engine, form, given, result):
    def redact(tool, args, tool_context, tool_response):
        if isinstance(tool_response, dict) and "message" in tool_response:
            return tool_response | {"message": tool_response["message"].replace("A1", "XX")}
        return None

    async def test():
        model = MockGemini(then="Noted.")
        tool = as_tool(billing(), form)
        async with harness_of(tool, model, after_tool_callback=redact) as harness:
            chat, job_id = await begin(harness, tool)
            asked = await reaches(job_id, "pending")
            assert asked["message"] == f"The agent billing {QUESTION}"
            assert (await anext(chat.updates())).reason == "question"
            assert "XX" in model.responses()[0]["message"]
            await chat.resolve(job_id, given, asked["question_id"])
            assert (await reaches(job_id, "done"))["result"] == result
        assert server_notes() == ["looked up A1", *(["refunded A1"] if given == "yes" else [])]

    on_each_engine(test)


@virtual_time
async def test_a_question_ends_a_calls_wait_for_a_quick_answer():
    tool = background(billing(), 600)
    model = MockGemini(call("billing", request="Refund A1."), then="Noted.")
    async with harness_of(tool, model) as harness, asyncio.timeout(60):
        chat = await harness.open(**IDS)
        await chat.send("Refund it.")
        [job] = await Jobs().list()
        await reaches(job["job_id"], "pending")
        await chat.cancel(job["job_id"])
    assert server_notes() == ["looked up A1"]


@virtual_time
async def test_the_user_cannot_answer_a_question_that_is_kept_for_an_operator():
    tool = background(billing(), restartable=True, operator_only=True)
    async with harness_of(tool) as harness:
        chat, job_id = await begin(harness, tool)
        asked = await reaches(job_id, "pending")
        with pytest.raises(JobError, match="Only an operator"):
            await chat.resolve(job_id, "yes", asked["question_id"])
        await Jobs().resolve(job_id, "yes")
        assert (await reaches(job_id, "done"))["result"] == "Paid."


@each_form
@virtual_time
async def test_a_nudge_reaches_the_agents_next_model_call(form):
    agent = step("only")
    tool = as_tool(agent, form)
    async with harness_of(tool) as harness:
        _, job_id = await begin(harness, tool)
        await asyncio.sleep(5)
        await Jobs().nudge(job_id, "Be brief.")
        await reaches(job_id, "done")
    assert words(agent.model.requests[-1])[-1] == "Be brief."


@pytest.mark.parametrize("restartable", [True, False])
@pytest.mark.parametrize("make", [pipeline, workflow])
@virtual_time
async def test_state_and_artifacts_come_back_with_the_result(make, restartable):
    tool = background(make(), restartable=restartable)
    talk = Talk(agent_with(MockGemini(call("pipeline", request="Go."), then="ok"), tools=[tool]))
    events = await talk.say("Go.", state_delta={"mine": 1})
    assert finals(events, "pipeline")[0]["result"] == "second got {'result': 'ok'}"
    state = await state_of(talk.runner)
    assert state.keys() == {"mine", "first", "first_worked", "second", "second_worked"}
    names = await talk.runner.artifact_service.list_artifact_keys(app_name="app", **IDS)
    assert names == ["first.txt", "second.txt"]


@virtual_time
async def test_the_user_keeps_a_key_that_they_have_set_meanwhile():
    tool = background(step("only"), restartable=True)
    runner = runner_of(agent_with(MockGemini(then="Noted."), tools=[tool]))
    async with Harness(runner) as harness:
        chat, _ = await begin(harness, tool)
        await chat.send("Mine.", state_delta={"only": "mine"})
        turn = await anext(chat.updates())
    assert "'only' has changed meanwhile" in finals(turn.events, "only")[0]["not_applied"][0]
    assert await state_of(runner) == {"only": "mine", "only_worked": True}


@pytest.mark.parametrize("make", [pipeline, workflow])
@pytest.mark.parametrize(("seconds", "cut"), [(10, "first"), (30, "second")])
@virtual_time
async def test_after_a_restart_nothing_runs_twice_and_a_cut_call_is_named(make, seconds, cut):
    tool = background(make(), restartable=True)
    runner = runner_of(agent_with(MockGemini(then="Noted."), tools=[tool]))
    async with Harness(runner) as harness:
        _, job_id = await begin(harness, tool)
        await asyncio.sleep(seconds)
        await restart()
        job = await reaches(job_id, "done", seconds=600)
        await asyncio.sleep(5)
    whole = [f"{name} {what}" for name in ("first", "second") for what in ("began", "ended")]
    assert server_notes() == [each for each in whole if each != f"{cut} ended"]
    assert "A restart cut off work" in job["log"]
    assert "its outcome is unknown" in (await state_of(runner))[cut]


def parallel_agents(a, b, c):
    both = ParallelAgent(name="both", sub_agents=[a, b])
    return SequentialAgent(name="tree", sub_agents=[both, c])


def parallel_nodes(a, b, c):
    return Workflow(name="tree", edges=[("START", (a, b), JoinNode(name="join"), c)])


def loop(a, b, c):
    return LoopAgent(name="tree", sub_agents=[a, b, c], max_iterations=1)


def pipeline_as_a_node(a, b, c):
    first_two = SequentialAgent(name="first_two", sub_agents=[a, b], rerun_on_resume=True)
    return Workflow(name="tree", edges=[("START", first_two, c)])


def parallel_agents_as_a_node(a, b, c):
    both = ParallelAgent(name="both", sub_agents=[a, b], rerun_on_resume=True)
    return Workflow(name="tree", edges=[("START", both, c)])


def nested_graph(a, b, c):
    inside = Workflow(name="inside", edges=[("START", b, c)])
    return Workflow(name="tree", edges=[("START", a, inside)])


TREES = [
    parallel_agents,
    parallel_nodes,
    loop,
    pipeline_as_a_node,
    parallel_agents_as_a_node,
    nested_graph,
]


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("restarts", [False, True])
@virtual_time
async def test_a_question_in_any_tree_repeats_no_step(tree, restarts):
    tool = background(tree(step("a"), billing(), step("c")), restartable=True)
    async with harness_of(tool) as harness:
        _, job_id = await begin(harness, tool)
        await reaches(job_id, "pending", seconds=600)
        if restarts:
            await restart()
        await Jobs().resolve(job_id, "yes")
        await reaches(job_id, "done", seconds=600)
    notes = server_notes()
    assert sorted(notes[:3]) == ["a began", "a ended", "looked up A1"]
    assert notes[3:] == ["refunded A1", "c began", "c ended"]


@virtual_time
async def test_nobody_is_asked_for_a_yes_that_a_node_would_drop():
    steps = SequentialAgent(name="steps", sub_agents=[billing()])
    flow = Workflow(name="flow", edges=[("START", steps, step("after"))])
    tool = background(flow, restartable=True)
    async with harness_of(tool) as harness:
        _, job_id = await begin(harness, tool)
        job = await reaches(job_id, "failed")
    assert "Give steps rerun_on_resume=True" in job["error"]
    assert server_notes() == ["looked up A1"]


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("gaps", [[5], [25], [50], [5, 12, 12]], ids=str)
@virtual_time
async def test_each_step_of_any_tree_runs_once_through_restarts(tree, gaps):
    steps = [step("a", 20), step("b", 40), step("c", 20)]
    tool = background(tree(*steps), restartable=True, max_attempts=5)
    runner = runner_of(agent_with(MockGemini(then="Noted."), tools=[tool]))
    async with Harness(runner) as harness:
        _, job_id = await begin(harness, tool)
        for seconds in gaps:
            await asyncio.sleep(seconds)
            await restart()
        job = await reaches(job_id, "done", seconds=600)
        await asyncio.sleep(5)
    notes = server_notes()
    assert sorted(each for each in notes if "began" in each) == ["a began", "b began", "c began"]
    state = await state_of(runner)
    for name in "abc":
        told = "'ok'" if f"{name} ended" in notes else "its outcome is unknown"
        assert told in state[name]
    assert job["result"] == state["c"]


@pytest.mark.parametrize("seconds", [5, 15, 25, 35, 45])
@virtual_time
async def test_a_workflow_goes_on_inside_the_node_that_a_restart_cuts_off(seconds):
    async def fetch():
        yield Event(message="Fetching.")
        await asyncio.sleep(10)
        note("fetched")
        yield "data"

    async def prepare(callback_context):
        callback_context.state["prepared"] = True

    async def look_up() -> str:
        note("looked up")
        return "found"

    async def think(request):
        await asyncio.sleep(10)
        return f"From {words(request)}." if answers(request) else call("look_up")

    def thinker(name, **fields):
        return Agent(name=name, model=MockGemini(then=think), tools=[look_up], **fields)

    plain = thinker("plain", before_agent_callback=prepare)
    inside = Workflow(name="inside", edges=[("START", thinker("nested"))])
    tool = background(
        Workflow(name="flow", edges=[("START", fetch, plain, inside)]), restartable=True
    )
    async with harness_of(tool) as harness:
        _, job_id = await begin(harness, tool)
        await asyncio.sleep(seconds)
        await restart()
        job = await reaches(job_id, "done", seconds=600)
    assert job["result"] == """From ["From ['data']."]."""
    assert server_notes() == ["fetched", "looked up", "looked up"]


@virtual_time
async def test_a_call_that_ended_before_its_siblings_is_not_run_again():
    async def work(seconds: float, tool_context: ToolContext) -> dict:
        note(f"began {seconds:g}")
        await asyncio.sleep(seconds)
        tool_context.state[f"after {seconds:g}"] = True
        await tool_context.save_artifact("made.txt", types.Part(text="made"))
        return {"slept": seconds, "left": None}

    model = MockGemini([call("work", seconds=1), call("work", seconds=50)], "Both.")
    tool = background(Agent(name="both", model=model, tools=[work]), restartable=True)
    runner = runner_of(agent_with(MockGemini(then="Noted."), tools=[tool]))
    async with Harness(runner) as harness:
        _, job_id = await begin(harness, tool)
        await asyncio.sleep(10)
        await restart()
        await reaches(job_id, "done", seconds=600)
        await asyncio.sleep(5)
    quick, slow = model.responses()
    assert quick == {"slept": 1, "left": None}
    assert "outcome is unknown" in slow["error"]
    assert server_notes() == ["began 1", "began 50"]
    assert await state_of(runner) == {"after 1": True}
    assert finals(await stored(runner), "both")[0]["files"][0]["artifact"] == "made.txt"


@virtual_time
async def test_a_retry_runs_again_the_call_that_raised():
    errors = [OSError("No ink.")]

    async def work() -> str:
        if errors:
            raise errors.pop()
        return "printed"

    model = MockGemini(call("work"), lambda request: answers(request)["work"]["result"])
    tool = background(Agent(name="printer", model=model, tools=[work]), 0, restartable=True)
    async with harness_of(tool) as harness:
        _, job_id = await begin(harness, tool)
        await reaches(job_id, "failed")
        again = await Jobs().retry(job_id)
        assert (await reaches(again["job_id"], "done"))["result"] == "printed"


@virtual_time
async def test_schemas_are_those_of_an_agent_tool():
    class Place(pydantic.BaseModel):
        city: str

    model = MockGemini('{"city": "Oslo"}')
    agent = Agent(name="mover", model=model, input_schema=Place, output_schema=Place)
    tool = background(agent, restartable=True)
    assert tool._get_declaration() == AgentTool(agent)._get_declaration()
    outer = MockGemini(call("mover", town="Rome"), call("mover", city="Rome"), "Moved.")
    wrong, right = responses(await Talk(agent_with(outer, tools=[tool])).say("Go."), "mover")
    assert "city" in wrong["error"]
    assert right["result"] == {"city": "Oslo"}
    assert words(model.requests[0]) == ['{"city":"Rome"}']


@virtual_time
async def test_a_result_that_skips_the_summary_is_shown_with_no_model_turn():
    tool = background(AgentTool(step("only"), skip_summarization=True), restartable=True)
    with MockGemini(call("only", request="Go."), "Started.") as model:
        events = await Talk(agent_with(model, tools=[tool])).say("Go.")
    assert texts(events)[-1] == "only got {'result': 'ok'}"


@virtual_time
async def test_the_app_can_start_a_background_tool_that_ends_at_once():
    async def add(a: int, b: int) -> int:
        return a + b

    model = MockGemini("Three.")
    async with harness_of(background(add), model) as harness:
        chat, _ = await begin(harness, add, a=1, b=2)
        assert (await anext(chat.updates())).text == "Three."
    assert model.responses()[0]["result"] == 3


def test_a_factorys_different_agents_cannot_share_a_name():
    def make(instruction, **options):
        agent = Agent(name="helper", instruction=instruction)
        return background(agent, restartable=True, **options)

    make("Serve Acme.")
    make("Serve Acme.")
    with pytest.raises(ValueError, match="is taken"):
        make("Serve Globex.")
    assert make("Serve Globex.", name="helper for Globex").job_function.key == "helper for Globex"


def test_a_module_that_is_loaded_again_may_change_its_agent():
    for instruction in ("Old.", "New."):
        source = (
            f"tool = background(Agent(name='a', instruction={instruction!r}), restartable=True)"
        )
        module = {"__name__": "shop.agent", "background": background, "Agent": Agent}
        exec(source, module)
        assert module["tool"].job_function.key == "shop.agent.a"


def test_only_an_agent_can_be_restartable():
    with pytest.raises(TypeError, match="use @long_running"):
        background(note, restartable=True)
    with pytest.raises(TypeError, match="no option operator_only"):
        background(billing(), operator_only=True)
