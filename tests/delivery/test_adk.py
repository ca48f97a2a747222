"""The behaviour of stock ADK that the library works around, so that an upgrade fails loudly."""

import json

import pytest
from google.adk.agents import Agent
from google.adk.errors import StaleSessionError
from google.adk.events import Event
from google.adk.flows.llm_flows import functions
from google.adk.sessions import DatabaseSessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import AgentTool, LongRunningFunctionTool, ToolContext
from google.genai import types
from support.processes import ROOT
from support.talk import Talk, by_hand, calls, words

from adk_longrun import JobAgent
from adk_longrun._delivery import adk, services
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


async def test_a_run_inside_an_agent_tool_is_recognised():
    seen = []

    def look(tool_context: ToolContext) -> None:
        seen.append(adk.inside_agent_tool(tool_context.get_invocation_context()))

    inner = Agent(name="inner", model=MockGemini(call("look"), "ok"), tools=[look])
    model = MockGemini(call("look"), call("inner", request="go"), "ok")
    await Talk(Agent(name="outer", model=model, tools=[look, AgentTool(inner)])).say("go")
    assert seen == [False, True]


def test_the_names_of_adks_requests_to_the_client():
    assert adk.CLIENT_REQUESTS == (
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
    adk._internal.cache_clear()
    yield
    adk._internal.cache_clear()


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
    assert f'"{adk.WORKS_WITH}"' in (ROOT / "pyproject.toml").read_text()


def test_a_client_gets_neither_a_credentials_secret_nor_adks_own_notes():
    credential = {"authType": "oauth2", "oauth2": {"clientId": "us", "clientSecret": "hush"}}
    args = {"authConfig": {"rawAuthCredential": credential}}
    request = types.Part.from_function_call(name="adk_request_credential", args=args)
    metadata = {"__adk_internal_restored_event": True, "mine": 1}
    event = Event(author="stock", content=types.ModelContent(request), custom_metadata=metadata)
    sent = adk.for_client(event)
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
        adk.for_client(Event(author="stock"))


async def test_callbacks_may_name_their_parameters_as_they_do_for_adk():
    callbacks = [lambda a, b: None, lambda tool, args: (tool, args), lambda a, b: "too late"]
    assert await adk.first_answer(callbacks, tool=1, args=2) == (1, 2)
