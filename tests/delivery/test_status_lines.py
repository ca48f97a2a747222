"""Outside ADK's developer hosts a user reads only the agent, and progress comes as data."""

import asyncio
import re

import click
import pytest
from google.adk.agents import Agent, ParallelAgent, RunConfig, SequentialAgent
from google.adk.cli import cli_tools_click
from google.adk.tools import AgentTool
from google.adk.workflow import Workflow
from support.story import WAYS, Story, sent
from support.talk import Talk, agent_with, lines, sleeper, texts

from adk_longrun import Job, JobError, _adk, long_running
from adk_longrun.testing import MockGemini, api_error, call, virtual_time

START = call("work", seconds=10, reports=True)
REPLIES = ["started", "half", "done"]


def all_texts(events):
    parts = (part for event in events if event.content for part in event.content.parts)
    return [part.text for part in parts if part.text]


def shared(events):
    deltas = (event.actions.state_delta for event in events)
    return [delta["longrun_jobs"] for delta in deltas if "longrun_jobs" in delta]


async def state_of(talk):
    return (await talk.runner.session_service.get_session(app_name="app", **talk.ids)).state


@virtual_time
async def test_a_client_gets_only_the_models_words_and_no_empty_final_response():
    events = await Talk(agent_with(MockGemini(START, *REPLIES), sleeper())).say("go")
    assert all_texts(events) == REPLIES
    assert all_texts(each for each in events if each.is_final_response()) == REPLIES
    assert sum(each.is_final_response() for each in events) == len(REPLIES)


@pytest.mark.parametrize("way", WAYS)
@virtual_time
async def test_the_model_reads_the_same_whether_or_not_the_lines_are_stored(way, monkeypatch):
    async def prompts_and_texts(is_shown):
        monkeypatch.setattr(_adk, "is_developer_host", lambda: is_shown)
        model = MockGemini([START, call("work", seconds=10)], "started", api_error(503), then="ok")
        async with Story(way, model, sleeper()) as story:
            await story.finish("go")
            events = await story.finish("and?")
        prompts = re.sub(r"(job|call|adk)-[\w-]+", "id", str(list(map(sent, model.requests))))
        return prompts, " ".join(all_texts(events))

    (shown_prompts, shown), (prompts, hidden) = [await prompts_and_texts(e) for e in (True, False)]
    assert "[status] work id: in-progress, 50%" in prompts
    assert prompts == shown_prompts
    assert ("[status]" in shown, "[status]" in hidden) == (True, False)


@pytest.mark.parametrize(
    ("command", "choice", "is_shown"),
    [
        (cli_tools_click.cli_web, None, True),
        (cli_tools_click.cli_run, None, True),
        (cli_tools_click.cli_run, False, False),
        (cli_tools_click.cli_api_server, None, False),
        (cli_tools_click.cli_api_server, True, True),
        (click.Command("run", callback=print), None, False),
    ],
)
@virtual_time
async def test_the_host_decides_unless_the_agent_does(command, choice, is_shown):
    talk = Talk(agent_with(MockGemini(START, *REPLIES), sleeper(), status_lines=choice))
    with click.Context(command):
        events = await talk.say("go")
    assert any("[status]" in text for text in all_texts(events)) == is_shown


@virtual_time
async def test_a_user_is_told_in_plain_words_that_the_model_calls_are_used_up():
    talk = Talk(agent_with(MockGemini(call("work", seconds=10), "started"), sleeper()))
    events = await talk.say("go", run_config=RunConfig(max_llm_calls=2))
    notice = "The model calls for this message are used up. Send a message to go on."
    assert all_texts(events) == ["started", notice]
    assert lines(events)[-1] == f"[status] {notice}"


@pytest.mark.parametrize("root", ["itself", "a pipeline", "a graph"])
@virtual_time
async def test_progress_is_a_partial_events_state_and_is_never_stored(root):
    agent = agent_with(MockGemini(START, *REPLIES), sleeper())
    if root == "a pipeline":
        agent = SequentialAgent(name="steps", sub_agents=[agent])
    elif root == "a graph":
        agent = Workflow(name="steps", edges=[("START", agent)])
    events = await (talk := Talk(agent)).say("go")
    jobs = [job for each in shared(events) for job in each.values()]
    assert [job["progress"] for job in jobs if "progress" in job][-10:] == [
        f"{percent}%" for percent in range(10, 101, 10)
    ]
    assert (jobs[-1]["name"], jobs[-1]["status"]) == ("work", "done")
    assert shared(each for each in events if not each.partial) == []
    assert (shared(await talk.stored()), await state_of(talk)) == ([], {})


@virtual_time
async def test_a_nodes_progress_is_shared_too():
    @long_running
    async def render(job: Job) -> str:
        job.report(1, 2, "unscreened")
        await asyncio.sleep(5)
        return "rendered"

    events = await (talk := Talk(Workflow(name="w", edges=[("START", render)]))).say("go")
    assert "50%" in str(shared(events))
    assert [job["status"] for job in shared(events)[-1].values()] == ["done"]
    assert "unscreened" not in str(shared(events))
    assert (all_texts(events), await state_of(talk)) == ([], {})


@virtual_time
async def test_each_parallel_branch_shares_every_job():
    def branch(name):
        model = MockGemini(call("work", seconds=10, reports=True, label=name), then="ok")
        return agent_with(model, sleeper(), name=name)

    events = await Talk(ParallelAgent(name="p", sub_agents=[branch("a"), branch("b")])).say("go")
    assert [job["status"] for job in shared(events)[-1].values()] == ["done", "done"]


@virtual_time
async def test_an_agent_tool_does_not_put_progress_in_its_callers_state():
    inner = agent_with(MockGemini(START, *REPLIES), sleeper())
    model = MockGemini(call("worker", request="go"), "finished")
    talk = Talk(Agent(name="boss", model=model, tools=[AgentTool(inner)]))
    assert texts(await talk.say("go")) == ["finished"]
    assert await state_of(talk) == {}


@virtual_time
async def test_shared_progress_holds_only_text_that_the_callbacks_have_passed():
    @long_running(milestones=(), check_ins=None)
    async def pay(job: Job) -> None:
        for done in range(4):
            job.report(done, 4, "card 4111")
            await asyncio.sleep(1)
        raise JobError("card 4111 was refused")

    seen = []

    def hide(tool, args, tool_context, tool_response):
        seen.append(tool_response.get("message"))
        tool_context.state["seen"] = len(seen)
        return {key: str(value).replace("4111", "****") for key, value in tool_response.items()}

    model = MockGemini(call("pay"), "started", "failed")
    events = await Talk(agent_with(model, pay, after_tool_callback=hide)).say("go")
    assert "card ****" in str(shared(events))
    assert "card 4111" not in str(shared(events))
    assert seen[1:] == ["card 4111", "Failed."]
