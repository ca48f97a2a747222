"""`remote_agent`: whole answers, questions and credentials, against real servers on loopback."""

import asyncio
import itertools
from contextlib import asynccontextmanager
from functools import partial

import pytest
import uvicorn
from a2a import types
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.utils.errors import InvalidParamsError
from fastapi.openapi.models import APIKey
from google.adk.a2a.executor.a2a_agent_executor import A2aAgentExecutor
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import Agent
from google.adk.auth import AuthConfig, AuthCredential
from google.adk.tools import ToolContext, request_input
from google.genai import types as genai
from google.protobuf.json_format import ParseDict
from starlette.applications import Starlette
from support.jobs import ended, reaches, server_notes, start, stored_text, watch
from support.postgres import free_port
from support.refunds import QUESTION, answers, billing, killed_while_it_asks, remote, serve
from support.talk import Talk, agent_with, finals

from adk_longrun import Jobs, _engine
from adk_longrun.a2a import _remote
from adk_longrun.testing import MockGemini, call

PAID, NOT_PAID = ["looked up A1", "refunded A1"], ["looked up A1"]
PDF = types.Part(raw=b"%PDF" + bytes(2 << 20), media_type="application/pdf", filename="a.pdf")
PDF_SHOWN = {"artifact": "a.pdf", "mime_type": "application/pdf"}
either_executor = pytest.mark.parametrize("is_new", [False, True])


def text(words):
    return types.Part(text=words)


def data(value):
    return ParseDict({"data": value}, types.Part())


@asynccontextmanager
async def listening(app, port):
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=port, log_config=None))
    serving = asyncio.create_task(server.serve())
    while not (server.started or serving.done()):
        await asyncio.sleep(0.01)
    try:
        yield port
    finally:
        server.should_exit = True
        await serving


def stock(agent, is_new=False, tasks=None):
    """ADK has two executors, which put different things on the wire."""
    options = {"task_store": tasks}
    if is_new:
        new = partial(A2aAgentExecutor, force_new_version=True)
        options["agent_executor_factory"] = lambda runner: new(runner=runner)
    port = free_port()
    return listening(to_a2a(agent, host="127.0.0.1", port=port, **options), port)


class Tasks(InMemoryTaskStore):
    state = None

    async def save(self, task, *args, **options):
        self.state = types.TaskState.Name(task.status.state)
        await super().save(task, *args, **options)


class Scripted(AgentExecutor):
    """An agent on a2a-sdk alone. `script` gets the task's updater and the text that came."""

    def __init__(self, script, as_message=False):
        self.script, self.as_message, self.tasks = script, as_message, Tasks()
        #: The body and the Authorization header of each request.
        self.requests = []

    async def execute(self, context, event_queue):
        if not (context.current_task or self.as_message):
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await self.script(task, context.get_user_input())

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()

    def served(self):
        url = f"http://127.0.0.1:{(port := free_port())}/"
        way = types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
        card = types.AgentCard(name="colleague", version="1", supported_interfaces=[way])
        handler = DefaultRequestHandler(self, self.tasks, card)
        app = Starlette(routes=create_agent_card_routes(card) + create_jsonrpc_routes(handler, "/"))

        async def noting(scope, receive, send):
            async def received():
                if body := (message := await receive()).get("body"):
                    token = dict(scope["headers"]).get(b"authorization", b"")
                    self.requests.append((body.decode(), token.decode()))
                return message

            await app(scope, received, send)

        return listening(noting, port)


#: For each request: the artifacts as lists of chunks, the last message, and the job's result.
ANSWERS = {
    "chunks": ([[text("1"), text("2"), text("50 euros")]], [], "1250 euros"),
    "two texts": ([[text("One.")], [text("Two.")]], [text("Done.")], "One.\nTwo."),
    "data": ([[data({"a": "b"})]], [text("Done.")], [{"a": "b"}]),
    "file": ([[PDF]], [text("Here is your PDF")], ["Here is your PDF", PDF_SHOWN]),
    "file in the message": ([[text("Report.")]], [PDF], ["Report.", PDF_SHOWN]),
    "link": (
        [[types.Part(url="https://a.invalid/b")]],
        [text("See")],
        ["See", "https://a.invalid/b"],
    ),
    "message": ([], [text("Only this.")], "Only this."),
    "long": ([[text("x" * (2 << 20)), text("The end.")]], [], None),
}


async def answer_with(task, request):
    artifacts, message, _ = ANSWERS[request]
    for number, chunks in enumerate(artifacts):
        for index, chunk in enumerate(chunks):
            await task.add_artifact([chunk], artifact_id=str(number), append=index > 0)
    await task.complete(task.new_agent_message(message) if message else None)


async def test_each_kind_of_answer_arrives_whole():
    async with Scripted(answer_with).served() as port:
        ask = remote(port)
        results = {each: (await ended(ask, request=each)).get("result") for each in ANSWERS}
    assert results.pop("long").endswith("xThe end.")
    assert results == {each: ANSWERS[each][2] for each in results}


@pytest.mark.parametrize("as_message", [False, True])
async def test_a_file_that_is_too_large_for_a_step_becomes_an_artifact(as_message):
    async def reply(task, request):
        message = types.Message(message_id="1", role="ROLE_AGENT", parts=[PDF])
        await task.event_queue.enqueue_event(message)

    async with Scripted(reply if as_message else answer_with, as_message).served() as port:
        model = MockGemini(call("ask", request="file"), then="ok")
        talk = Talk(agent_with(model, remote(port)))
        assert finals(await talk.say("go"), "ask")[0]["result"][-1] == PDF_SHOWN
    files = talk.runner.artifact_service
    saved = await files.load_artifact(app_name="app", **talk.ids, filename="a.pdf")
    assert saved.inline_data.data == PDF.raw


async def test_a_file_is_fetched_again_by_a_replay(monkeypatch):
    fetch = _remote._Conversation._fetch_result

    async def parks_first(self, task):
        await self._job.ask("Go on?")
        return await fetch(self, task)

    monkeypatch.setattr(_remote._Conversation, "_fetch_result", parks_first)
    async with Scripted(answer_with).served() as port:
        await reaches(job_id := await start(remote(port), request="file"), "pending")
        await Jobs().resolve(job_id, "yes")
        assert (await reaches(job_id, "done"))["result"] == ANSWERS["file"][2]


@either_executor
async def test_an_adk_agents_workings_do_not_pass_for_its_answer(is_new):
    def look_up() -> dict:
        return {"internal": True}

    picture = genai.Part.from_bytes(data=b"\x89PNG....", mime_type="image/png")
    last = [
        genai.Part(text="Let me think.", thought=True),
        genai.Part.from_executable_code(code="print(1250)", language="PYTHON"),
        genai.Part.from_code_execution_result(outcome="OUTCOME_OK", output="1250"),
        "1250 euros",
        picture,
    ]
    model = MockGemini(["I will look it up.", call("look_up")], last)
    async with stock(Agent(name="other", model=model, tools=[look_up]), is_new) as port:
        words, file = (await ended(remote(port), request="How much?"))["result"]
    assert (words, file["mime_type"]) == ("1250 euros", "image/png")


@either_executor
@pytest.mark.parametrize(
    ("given", "result", "notes"), [("yes", "Paid.", PAID), ("no", "Not paid.", NOT_PAID)]
)
async def test_a_refund_runs_once_and_only_after_a_yes(is_new, given, result, notes):
    async with stock(billing(), is_new) as port:
        job_id = await start(remote(port), request="Refund A1.")
        assert (await reaches(job_id, "pending"))["message"] == f"The agent behind ask {QUESTION}"
        assert server_notes() == NOT_PAID
        await Jobs().resolve(job_id, given)
        job = await reaches(job_id, "done", "pending")
    assert (job.get("result"), server_notes()) == (result, notes), job


async def test_a_job_that_is_killed_while_it_asks_pays_once(processes):
    async with stock(billing()) as port:
        job_id = await killed_while_it_asks(processes, port)
        await serve(remote(port))
        await Jobs().resolve(job_id, "yes")
        assert ((await reaches(job_id, "done"))["result"], server_notes()) == ("Paid.", PAID)


async def test_an_adk_agents_request_for_input_gets_a_response():
    ask = call("adk_request_input", message="Which city?")
    model = MockGemini(ask, lambda request: answers(request)["adk_request_input"]["result"])
    async with stock(Agent(name="travel", model=model, tools=[request_input])) as port:
        job_id = await start(remote(port), request="Book.")
        assert 'asks: "Which city?"' in (await reaches(job_id, "pending"))["message"]
        await Jobs().resolve(job_id, "Oslo")
        assert (await reaches(job_id, "done"))["result"] == "Oslo"


async def keep_asking(task, request):
    await task.requires_input(task.new_agent_message([text(f"Why {request}?")]))


async def test_a_declined_question_cancels_the_task():
    async with (agent := Scripted(keep_asking)).served() as port:
        await reaches(job_id := await start(remote(port), request="delete"), "pending")
        await Jobs().resolve(job_id, "No, I decline")
        assert "declined" in (await reaches(job_id, "failed"))["error"]
    assert agent.tasks.state == "TASK_STATE_CANCELED"


async def test_an_answer_whose_reply_is_lost_does_not_also_answer_the_next_question(monkeypatch):
    send, errors = _remote._Conversation._send, [ConnectionError("The reply was lost.")]

    async def _send(self, content, turn, task) -> _remote._Task:
        reply = await send(self, content, turn, task)
        if task and errors:
            raise errors.pop()
        return reply

    monkeypatch.setattr(_remote._Conversation, "_send", _send)
    async with (agent := Scripted(keep_asking)).served() as port:
        await reaches(job_id := await start(remote(port), request="delete"), "pending")
        await Jobs().resolve(job_id, "yes")
        await watch(job_id, lambda job: "Why yes?" in job["message"])
    assert sum('"yes"' in body for body, _ in agent.requests) == 1


async def test_a_question_in_an_older_journal_is_not_asked_again(monkeypatch):
    read = _remote._Conversation._read
    async with Scripted(keep_asking).served() as port:
        with monkeypatch.context() as old:
            without_calls = lambda *args: read(*args).model_copy(update={"calls": None})  # noqa: E731
            old.setattr(_remote._Conversation, "_read", without_calls)
            job_id = await start(remote(port), request="delete")
            assert (await reaches(job_id, "pending"))["message"] == "Why delete?"
        await Jobs().resolve(job_id, "old")
        assert "Why old?" in (await reaches(job_id, "pending"))["message"]


async def test_a_task_that_needs_a_sign_in_is_waited_for():
    signed_in = asyncio.Event()

    async def script(task, request):
        parts = [text("Go to"), data({"scope": "mail"}), types.Part(url="https://a.invalid/in")]
        await task.requires_auth(task.new_agent_message(parts))
        await signed_in.wait()
        await task.complete(task.new_agent_message([text("Your mail.")]))

    async with Scripted(script).served() as port:
        job_id = await start(remote(port), request="Read.")
        job = await watch(
            job_id, lambda job: "sign-in" in job["message"] or job["state"] == "pending"
        )
        signed_in.set()
        assert job["message"].endswith('a sign-in. Go to {"scope": "mail"} https://a.invalid/in')
        assert (await reaches(job_id, "done"))["result"] == "Your mail."


@either_executor
async def test_adks_request_for_a_credential_fails_the_job_and_ends_the_task(is_new, job_store):
    def read_mail(tool_context: ToolContext) -> str:
        secret = AuthCredential(auth_type="apiKey", api_key="k-93f1c07d55")
        scheme = APIKey.model_validate({"in": "header", "name": "X-Mail-Key"})
        tool_context.request_credential(AuthConfig(auth_scheme=scheme, raw_auth_credential=secret))
        return "Sign in."

    agent = Agent(name="mail", model=MockGemini(call("read_mail"), then="Hm."), tools=[read_mail])
    async with stock(agent, is_new, tasks := Tasks()) as port:
        job = await reaches(await start(remote(port), request="Read."), "failed")
    assert "asks for a credential" in job["error"]
    assert tasks.state == "TASK_STATE_CANCELED"
    assert not [each for each in ("k-93f1c07d55", "X-Mail-Key") if each in stored_text(job_store)]


@pytest.mark.parametrize("is_async", [False, True])
async def test_each_request_has_fresh_credentials_of_its_own_user(is_async, job_store):
    serial, ids, may_end = itertools.count(), {}, asyncio.Event()

    def token(ctx):
        who = f"{ctx.session.app_name}-{ctx.user_id}-{ctx.session.id}"
        return {"authorization": f"Bearer tok.{who}.{next(serial)}"}

    async def async_token(ctx):
        return token(ctx)

    async def script(task, user):
        ids[user] = task.task_id
        [used] = [header for body, header in agent.requests if f'"{user}"' in body]
        await task.start_work(task.new_agent_message([text(f"Working with {used}")]))
        await may_end.wait()
        await task.complete(task.new_agent_message([text(f"For {user}.")]))

    async with (agent := Scripted(script)).served() as port:
        provider = async_token if is_async else token
        ask = remote(port, header_provider=provider, headers={"Authorization": "shared"})
        jobs = {user: await start(ask, user=user, session="s", request=user) for user in "ab"}
        for job_id in jobs.values():
            await watch(job_id, lambda job: job["message"].startswith("Working"))
        await asyncio.to_thread(_engine.close)
        may_end.set()
        await serve(ask)
        for user, job_id in jobs.items():
            assert (await reaches(job_id, "done"))["result"] == f"For {user}."
    for user, task_id in ids.items():
        polls = {header.rpartition(".")[0] for body, header in agent.requests if task_id in body}
        assert polls == {f"Bearer tok.app-{user}-s"}
    assert len({header for _, header in agent.requests}) == len(agent.requests)
    assert "tok.app" not in stored_text(job_store)


async def test_a_header_that_cannot_be_sent_fails_the_job_without_showing_it(job_store):
    ask = remote(free_port(), header_provider=lambda ctx: {"X-Pass": "p-93f1c07d55\n"})
    assert "header_provider must" in (await reaches(await start(ask, request="Go.")))["error"]
    assert "p-93f1c07d55" not in stored_text(job_store)


def test_tools_with_other_providers_cannot_share_their_jobs():
    def as_user(ctx): ...

    def as_admin(ctx): ...

    remote(port := free_port(), header_provider=as_user)
    with pytest.raises(ValueError, match="other credentials"):
        remote(port, header_provider=as_admin)
    with pytest.raises(TypeError, match="must be a function"):
        remote(port, header_provider={"Authorization": "x"})


async def test_a_credential_that_the_agents_error_quotes_is_not_stored(job_store):
    async def refuse(task, request):
        raise InvalidParamsError("Who is t-93f1c07d55?")

    async with Scripted(refuse, as_message=True).served() as port:
        ask = remote(port, header_provider=lambda ctx: {"Authorization": "Bearer t-93f1c07d55"})
        assert "Who is ***?" in (await reaches(await start(ask, request="Go.")))["error"]
    assert "t-93f1c07d55" not in stored_text(job_store)


def test_a_question_that_the_server_has_dropped_is_not_a_new_one():
    dropped = _remote._Task(state="input_required", status_id=" 1700")
    assert _remote._Conversation._is_open(dropped, answered="message-1 1700")
    assert not _remote._Conversation._is_open(dropped, answered="message-1 1600")
