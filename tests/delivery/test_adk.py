"""The behaviour of stock ADK that the library works around, so that an upgrade fails loudly."""

import asyncio
import json
import threading

import click
import pytest
from google.adk.agents import Agent, SequentialAgent
from google.adk.cli import cli_tools_click
from google.adk.errors import StaleSessionError
from google.adk.events import Event
from google.adk.flows.llm_flows import functions
from google.adk.models import BaseLlm, LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.sessions import DatabaseSessionService, InMemorySessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import (
    AgentTool,
    FunctionTool,
    LongRunningFunctionTool,
    ToolContext,
    exit_loop,
    transfer_to_agent,
)
from google.adk.workflow import Workflow
from google.adk.workflow._node_status import NodeStatus
from google.genai import types
from pydantic import BaseModel, ValidationError
from support.processes import ROOT
from support.talk import Talk, by_hand, calls, responses, texts, words

from adk_longrun import JobAgent, _adk
from adk_longrun._adk import lookup, resuming
from adk_longrun._delivery import services
from adk_longrun.testing import MockGemini, call


def ticket() -> dict:
    return {"status": "pending"}


def stock(model):
    return Talk(Agent(name="stock", model=model, tools=[LongRunningFunctionTool(ticket)]))


async def test_a_response_as_the_last_event_cuts_the_history_after_its_call():
    talk = stock(model := MockGemini(call("ticket"), then="ok"))
    [started] = calls(await talk.say("go"))
    await talk.say("call it Q3")
    await talk.say(by_hand(started.id, "ticket", {"status": "done"}))
    assert words(model.requests[-1]) == ["go"]


async def test_responses_are_sent_in_finishing_order_with_their_ids_stripped():
    talk = stock(model := MockGemini([call("ticket")] * 2, then="ok"))
    first, second = calls(await talk.say("go"))
    await talk.say(by_hand(second.id, "ticket", {"n": 2}))
    await talk.say(by_hand(first.id, "ticket", {"n": 1}))
    await talk.say("so?")
    assert model.responses() == [{"n": 2}, {"n": 1}]
    assert [part.function_response.id for part in model.requests[-1].contents[2].parts] == [
        None
    ] * 2


@pytest.mark.parametrize("kind", ["sqlite", "database"])
async def test_catching_up_makes_a_stale_snapshot_writable(kind):
    url = "sqlite+aiosqlite:///s.db"
    service = SqliteSessionService("s.db") if kind == "sqlite" else DatabaseSessionService(url)
    mine = await service.create_session(app_name="app", user_id="u")
    theirs = await service.get_session(app_name="app", user_id="u", session_id=mine.id)
    await service.append_event(theirs, Event(author="them"))
    with pytest.raises(StaleSessionError):
        await service.append_event(mine, Event(author="me"))
    await services.catch_up(service, mine)
    await service.append_event(mine, Event(author="me"))
    assert [event.author for event in mine.events] == ["them", "me"]
    if kind == "database":
        await service.close()


async def test_a_run_inside_an_agent_tool_is_recognised_and_leads_to_its_caller():
    seen = []

    def look(tool_context: ToolContext) -> None:
        ctx = tool_context.get_invocation_context()
        seen.append((_adk.inside_agent_tool(ctx), _adk.outermost_run(ctx).agent.name))

    inner = Agent(name="inner", model=MockGemini(call("look"), "ok"), tools=[look])
    model = MockGemini(call("look"), call("inner", request="go"), "ok")
    await Talk(Agent(name="outer", model=model, tools=[look, AgentTool(inner)])).say("go")
    assert seen == [(False, "outer"), (True, "outer")]


def test_the_names_of_adks_requests_to_the_client():
    assert _adk.CLIENT_REQUESTS == (
        functions.REQUEST_CONFIRMATION_FUNCTION_CALL_NAME,
        functions.REQUEST_EUC_FUNCTION_CALL_NAME,
        functions.REQUEST_INPUT_FUNCTION_CALL_NAME,
    )


async def test_an_event_with_no_role_is_left_out_of_the_prompt():
    talk = stock(model := MockGemini(then="ok"))
    await talk.say("one")
    service = talk.runner.session_service
    hidden = Event(author="stock", content=types.Content(parts=[types.Part(text="hidden")]))
    await service.append_event(await service.get_session(app_name="app", **talk.ids), hidden)
    await talk.say("two")
    assert words(model.requests[-1]) == ["one", "ok", "two"]


@pytest.fixture
def forget_internals():
    lookup.internal.cache_clear()
    yield
    lookup.internal.cache_clear()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("_run_impl", lambda self, *, context: None),
        ("_llm_flow", None),
        ("_LlmAgent__maybe_save_output_to_state", None),
    ],
)
def test_a_hook_that_adk_has_changed_is_named_with_the_versions_that_work(
    name, change, monkeypatch, forget_internals
):
    assert name in vars(Agent)
    monkeypatch.setattr(Agent, name, change) if change else monkeypatch.delattr(Agent, name)
    with pytest.raises(ImportError, match=rf"LlmAgent.{name}, .* works with google-adk>=2"):
        JobAgent(name="worker")


def test_the_versions_that_are_said_to_work_are_those_that_can_be_installed():
    assert f'"{_adk.WORKS_WITH}"' in (ROOT / "pyproject.toml").read_text()


def test_a_client_gets_neither_a_credentials_secret_nor_adks_own_notes():
    credential = {"authType": "oauth2", "oauth2": {"clientId": "us", "clientSecret": "hush"}}
    args = {"authConfig": {"rawAuthCredential": credential}}
    request = types.Part.from_function_call(name="adk_request_credential", args=args)
    metadata = {"__adk_internal_restored_event": True, "mine": 1}
    event = Event(author="stock", content=types.ModelContent(request), custom_metadata=metadata)
    sent = _adk.for_client(event)
    assert sent["customMetadata"] == {"mine": 1}
    assert '"oauth2": {"clientId": "us"}' in json.dumps(sent)
    assert "hush" not in json.dumps(sent)


@pytest.mark.parametrize(
    "moved",
    ["auth.auth_credential._redact_credential_secrets", "events._internal_metadata.public_event"],
)
def test_losing_a_name_that_only_the_router_needs_breaks_no_agent(
    moved, monkeypatch, forget_internals
):
    monkeypatch.delattr(f"google.adk.{moved}")
    assert JobAgent(name="worker").name == "worker"
    with pytest.raises(ImportError, match=moved.rpartition(".")[2]):  # Nothing is sent unredacted.
        _adk.for_client(Event(author="stock"))


async def test_callbacks_may_name_their_parameters_as_they_do_for_adk():
    callbacks = [lambda a, b: None, lambda tool, args: (tool, args), lambda a, b: "too late"]
    assert await _adk.first_answer(callbacks, tool=1, args=2) == (1, 2)


async def run_tool(tool, **app):
    agent = Agent(name="stock", model=MockGemini(call(tool.name), then="ok"), tools=[tool])
    return await Talk(agent, **app).say("go")


@pytest.mark.parametrize(
    ("get", "replies"), [(ToolContext.get_invocation_context, ["ok"]), (_adk.run_of, [])]
)
async def test_a_change_is_lost_on_the_public_copy_of_a_run(get, replies):
    class Ending(BasePlugin):
        async def before_agent_callback(self, *, agent, callback_context):
            get(callback_context).end_invocation = True

    talk = Talk(Agent(name="stock", model=MockGemini(then="ok")), plugins=[Ending("ending")])
    assert texts(await talk.say("go")) == replies


async def test_a_stop_reaches_each_copy_of_a_run_but_a_shielded_one():
    seen = []

    async def stop(tool_context: ToolContext) -> None:
        plain, shielded = (tool_context.get_invocation_context() for _ in range(2))
        signal = _adk.shield_from_abort(shielded)
        _adk.run_of(tool_context).abort()
        seen.append((plain.is_aborted, shielded.is_aborted, signal.is_set()))

    events = await run_tool(FunctionTool(stop))
    assert seen == [(True, False, True)]
    assert events[-1].error_code == _adk.ABORTED


async def test_a_sync_tool_runs_on_the_loop_unless_it_is_given_a_runner():
    threads = []

    def where() -> None:
        threads.append(threading.current_thread())

    await run_tool(FunctionTool(where))
    with _adk.sync_tools_run_by(lambda function, args: asyncio.to_thread(function, **args)):
        await run_tool(FunctionTool(where))
    assert [each is threading.current_thread() for each in threads] == [True, False]


async def test_after_a_run_a_plugin_can_tell_that_its_client_has_left():
    seen = []

    class After(BasePlugin):
        async def after_run_callback(self, *, invocation_context):
            seen.append(_adk.is_closing_early())

    def node() -> str:
        return "done"

    talk = Talk(Workflow(name="graph", edges=[("START", node)]), plugins=[After("after")])
    await talk.say("go")
    await talk.say_until("go", lambda event: True)
    assert seen == [False, True]


@pytest.mark.parametrize(("name", "is_one"), [("web", True), ("run", True), ("api_server", False)])
def test_adks_commands_for_developers_are_recognised(name, is_one):
    with click.Context(cli_tools_click.main.commands[name]):
        assert _adk.is_developer_host() == is_one


async def test_an_event_of_ours_gets_what_a_plugin_does_to_a_runs():
    class Masking(BasePlugin):
        async def before_run_callback(self, *, invocation_context):
            self.run = invocation_context

        async def on_event_callback(self, *, invocation_context, event):
            return Event(author=event.author, content=types.ModelContent("masked"))

    talk = Talk(Agent(name="stock", model=MockGemini("plain")), plugins=[plugin := Masking("m")])
    ours = Event(author="stock", content=types.ModelContent("plain"))
    theirs = await talk.say("go")
    passed = await _adk.through_plugins(talk.runner, plugin.run, ours)
    assert (texts([passed]), passed.id) == (texts(theirs), ours.id)


async def test_a_call_that_no_model_has_made_runs_between_its_callbacks():
    answers = []

    async def call_it(callback_context):
        part = types.Part(function_call={"id": "mine", "name": "ticket", "args": {}})
        event = Event(author="stock", content=types.ModelContent(part))
        ctx = callback_context.get_invocation_context()
        answers.append(await _adk.call_tools(ctx, event, [FunctionTool(ticket)]))

    def note(tool, args, tool_context, tool_response):
        return tool_response | {"noted": True}

    callbacks = {"before_agent_callback": call_it, "after_tool_callback": note}
    await Talk(Agent(name="stock", model=MockGemini("ok"), **callbacks)).say("go")
    [given] = answers[0].get_function_responses()
    assert (given.id, given.response) == ("mine", {"status": "pending", "noted": True})


async def test_an_event_that_is_sent_from_inside_a_node_is_stored_as_no_nodes():
    async def node(ctx) -> str:
        event = Event(author="graph", content=types.ModelContent("meanwhile"))
        await _adk.emit(ctx.get_invocation_context(), event)
        return "done"

    talk = Talk(Workflow(name="graph", edges=[("START", node)]))
    await talk.say("go")
    [sent] = [event for event in await talk.stored() if texts([event])]
    assert not sent.node_info.path


async def test_a_runner_appends_through_the_wrapper_on_its_service():
    authors = []

    async def noting(service, append, session, event):
        authors.append(event.author)
        return await append(session=session, event=event)

    service = InMemorySessionService()
    for _ in range(2):
        _adk.wrap(service, "append_event", noting)
    await Talk(Agent(name="stock", model=MockGemini("ok")), service).say("go")
    assert authors == ["user", "stock"]


async def test_a_request_for_a_confirmation_names_its_call():
    guarded, request = calls(await run_tool(FunctionTool(ticket, require_confirmation=True)))
    assert (request.name, _adk.call_behind(request.args)) == (_adk.CONFIRMATION, guarded.id)


def test_the_name_of_a_transfer():
    assert transfer_to_agent.__name__ == _adk.TRANSFER


async def test_the_code_of_a_reply_with_nothing_in_it():
    class Silent(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            yield LlmResponse(content=types.Content(role="model", parts=[]), finish_reason="STOP")

    [event] = await Talk(Agent(name="stock", model=Silent(model="silent"))).say("go")
    assert event.error_code == _adk.NO_CONTENT


class Answer(BaseModel):
    text: str


class Question(BaseModel):
    topic: str


async def test_a_pipelines_schemas_and_its_parsed_reply_are_those_of_an_agent_tool():
    reply = '{"text": "Cats purr."}'
    first = Agent(name="first", model=MockGemini("Well."), input_schema=Question)
    last = Agent(name="last", model=MockGemini(reply), output_schema=Answer)
    pipeline = SequentialAgent(name="pipeline", sub_agents=[first, last])
    model = MockGemini(call("pipeline", topic="cats"), "ok")
    events = await Talk(Agent(name="stock", model=model, tools=[AgentTool(pipeline)])).say("go")
    assert _adk.schemas_of(pipeline) == (Question, Answer)
    assert "topic" in str(model.requests[0].config.tools)
    assert responses(events, "pipeline") == [_adk.parse_reply(Answer, reply)]


async def test_the_tools_that_only_direct_a_run_or_go_on_in_its_session_are_recognised():
    def step(node_input: Question) -> str:
        return "done"

    graph = Workflow(
        name="graph", description="A graph.", input_schema=Question, edges=[("START", step)]
    )
    helpers = [Agent(name=mode, mode=mode) for mode in ("chat", "task", "single_turn")]
    tools = [ticket, exit_loop, graph, AgentTool(Agent(name="apart"))]
    offered = {}

    def note(callback_context, llm_request):
        offered.update(llm_request.tools_dict)

    fields = {"tools": tools, "sub_agents": helpers, "before_model_callback": note}
    await Talk(Agent(name="stock", model=MockGemini("ok"), **fields)).say("go")
    unsafe = {name for name, tool in offered.items() if not _adk.is_safe_to_resume(tool)}
    assert unsafe == {"ticket", "apart"}
    assert offered.keys() - unsafe == {"exit_loop", "graph", "task", "single_turn", _adk.TRANSFER}


def test_the_status_of_a_running_node_in_a_checkpoint():
    assert NodeStatus.RUNNING.value == resuming._RUNNING


class Hooked(_adk.HookedAgent):
    """It leaves out the first message, and takes "soon" for an interim reply."""

    def _events(self, ctx):
        return self.model_turn(ctx)

    def _history(self, ctx):
        return ctx.session.events[1:] or ctx.session.events

    def _is_interim(self, event):
        return event.content.parts[0].text == "soon"


async def test_the_hooks_change_the_prompts_history_and_not_the_runs():
    lengths = []

    def measure(callback_context, llm_request):
        lengths.append((len(llm_request.contents), len(callback_context.session.events)))

    talk = Talk(Hooked(name="hooked", model=MockGemini(then="ok"), before_model_callback=measure))
    await talk.say("one")
    await talk.say("two")
    assert lengths == [(1, 1), (2, 3)]


@pytest.mark.parametrize("is_node", [False, True])
async def test_only_the_hooks_exempt_a_reply_from_the_output_schema(is_node):
    def talk(kind):
        agent = kind(name="a", model=MockGemini("soon"), output_schema=Answer, output_key="out")
        return Talk(Workflow(name="graph", edges=[("START", agent)]) if is_node else agent)

    with pytest.raises(ValidationError):
        await talk(Agent).say("go")
    assert texts(await talk(Hooked).say("go")) == ["soon"]
