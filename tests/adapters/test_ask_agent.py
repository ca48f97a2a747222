"""`ask_agent`: the inner agent's questions, its stored session, and its files."""

import asyncio

import pytest
from fastapi.openapi.models import APIKey
from google.adk.agents import Agent, SequentialAgent
from google.adk.auth import AuthConfig, AuthCredential
from google.adk.events import RequestInput
from google.adk.tools import LongRunningFunctionTool, ToolContext, request_input
from google.adk.workflow import Workflow
from google.genai import types
from support.jobs import durable, ended, reaches, server_notes, start, stored_text, undone, watch
from support.refunds import (
    QUESTION,
    answers,
    asker,
    billing,
    killed_while_it_asks,
    note,
    rules,
    serve,
)
from support.talk import Talk, agent_with, finals, sleeper

from adk_longrun import Job, JobError, Jobs, _engine, ask_agent, long_running
from adk_longrun._core.record import Scope
from adk_longrun.testing import MockGemini, api_error, call, restart, virtual_time

PAID, NOT_PAID = ["looked up A1", "refunded A1"], ["looked up A1"]
either_kind = pytest.mark.parametrize("restartable", [True, False])


async def answer(job_id, value, after=None):
    """Answers the next question, and gives it."""
    asked = await watch(
        job_id, lambda job: job.get("question_id") not in (None, after) or job["state"] == "failed"
    )
    assert asked["state"] == "pending", asked
    await Jobs().resolve(job_id, value)
    return asked


def picture(size=100):
    return types.Part.from_bytes(data=b"\x89PNG\r\n\x1a\n" + bytes(size), mime_type="image/png")


@either_kind
@pytest.mark.parametrize(
    ("given", "result", "notes"), [("yes", "Paid.", PAID), ("no", "Not paid.", NOT_PAID)]
)
def test_a_refund_runs_once_and_only_after_a_yes(on_each_engine, restartable, given, result, notes):
    async def test():
        job_id = await start(asker(billing(), restartable), request="Refund A1.")
        asked = await reaches(job_id, "pending")
        assert asked["message"] == f"The agent billing {QUESTION}"
        assert server_notes() == NOT_PAID
        with pytest.raises(JobError, match="one of: yes, no"):
            await Jobs().resolve(job_id, "No, I decline")
        await Jobs().resolve(job_id, given)
        assert ((await reaches(job_id, "done"))["result"], server_notes()) == (result, notes)

    on_each_engine(test)


async def test_a_restartable_job_that_is_killed_while_it_asks_repeats_no_tool(processes):
    job_id = await killed_while_it_asks(processes, "restartable")
    await serve(asker(billing()))
    await Jobs().resolve(job_id, "yes")
    assert ((await reaches(job_id, "done"))["result"], server_notes()) == ("Paid.", PAID)


async def test_any_other_job_that_is_killed_while_it_asks_fails_with_nothing_paid(processes):
    job_id = await killed_while_it_asks(processes, "once")
    await serve(asker(billing(), restartable=False))
    assert "interrupted" in (await reaches(job_id, "failed"))["error"]
    assert server_notes() == NOT_PAID


@virtual_time
async def test_a_restart_in_the_middle_of_a_turn_repeats_no_finished_tool():
    thinking = asyncio.Event()

    async def slow(request):
        if "refund" in answers(request):
            thinking.set()
            await asyncio.sleep(60)
        return rules(request)

    job_id = await start(asker(billing(model=slow)), request="Refund A1.")
    await answer(job_id, "yes")
    await thinking.wait()
    await restart()
    assert (await reaches(job_id, "done", seconds=600))["result"] == "Paid."
    assert server_notes() == PAID


@virtual_time
async def test_an_approved_call_that_a_crash_cuts_off_is_not_repeated():
    paying = asyncio.Event()

    async def refund(order: str, euros: int) -> dict:
        note(f"refunded {order}")
        paying.set()
        return await asyncio.sleep(10, {"paid": True})

    job_id = await start(asker(billing(refund)), request="Refund A1.")
    await answer(job_id, "yes")
    await paying.wait()
    await restart()
    assert "approved call of refund" in (await reaches(job_id, "failed"))["error"]
    assert server_notes() == PAID


@either_kind
@virtual_time
async def test_a_sequence_stops_at_the_question_and_goes_on_from_it(restartable):
    with MockGemini("Checked.") as first, MockGemini("Told the customer.") as last:
        agents = [Agent(name="first", model=first), billing(), Agent(name="last", model=last)]
        steps = SequentialAgent(name="steps", sub_agents=agents)
        job_id = await start(asker(steps, restartable), request="Refund A1.")
        await reaches(job_id, "pending")
        assert not last.requests
        await Jobs().resolve(job_id, "yes")
        assert (await reaches(job_id, "done"))["result"] == "Told the customer."
    assert server_notes() == PAID


@pytest.mark.parametrize("given", ["3", "No, I decline"])
@virtual_time
async def test_a_workflows_request_for_input_is_answered_or_ends_it(given):
    def how_many():
        yield RequestInput(message="How many?", response_schema=int)

    def order(node_input):
        note(f"ordered {node_input!r}")
        return "Ordered."

    flow = Workflow(name="shop", edges=[("START", how_many, order)])
    job_id = await start(asker(flow), request="Buy.")
    assert 'The agent shop asks: "How many?"' in (await answer(job_id, given))["message"]
    job = await reaches(job_id)
    if given == "3":
        assert (job["result"], server_notes()) == ("Ordered.", ["ordered 3"])
    else:
        assert ("declined" in job["error"], server_notes()) == (True, [])


@either_kind
@virtual_time
async def test_a_models_requests_for_input_come_one_after_the_other(restartable):
    ask = call("adk_request_input", message="Which city?")
    model = MockGemini(ask, ask, lambda request: answers(request)["adk_request_input"]["result"])
    agent = Agent(name="travel", model=model, tools=[request_input])
    job_id = await start(asker(agent, restartable), request="Book.")
    first = await answer(job_id, "Rome")
    await answer(job_id, "Oslo", after=first["question_id"])
    assert (await reaches(job_id, "done"))["result"] == "Oslo"


@pytest.mark.parametrize("way", ["parks", "in place", "in steps", "left in a step"])
@virtual_time
async def test_agents_side_by_side_each_get_their_own_answer(way):
    @long_running(restartable=way != "in place", check_ins=None, name="both")
    async def both(job: Job):
        def one(name):
            agent = billing().clone({"name": name})
            if way in ("in steps", f"{name} in a step"):
                return job.step(name, ask_agent, agent, "Refund A1.", job)
            return ask_agent(agent, "Refund A1.", job)

        return await asyncio.gather(one("left"), one("right"))

    job_id, last = await start(both), None
    for _ in range(2):
        asked = await watch(job_id, lambda job, q=last: job.get("question_id") not in (None, q))
        await Jobs().resolve(job_id, "yes" if "agent right" in asked["message"] else "no")
        last = asked["question_id"]
    assert (await reaches(job_id, "done"))["result"] == ["Not paid.", "Paid."]
    assert sorted(server_notes()) == ["looked up A1", *PAID]


@virtual_time
async def test_a_question_in_place_ends_with_a_timeout_or_a_cancel():
    @long_running(check_ins=None)
    async def impatient(job: Job):
        try:
            await asyncio.wait_for(ask_agent(billing(), "Refund A1.", job), 30)
        except TimeoutError:
            await asyncio.sleep(30)

    timed, cancelled = await start(impatient), await start(impatient)
    await reaches(cancelled, "pending")
    await Jobs().cancel(cancelled)
    await reaches(timed, "running")
    await reaches(timed, "done")
    assert server_notes() == NOT_PAID * 2


async def test_a_request_for_a_credential_fails_the_job_and_is_not_stored(job_store):
    def read_mail(tool_context: ToolContext) -> str:
        secret = AuthCredential(auth_type="apiKey", api_key="k-93f1c07d55")
        scheme = APIKey.model_validate({"in": "header", "name": "X-Mail-Key"})
        tool_context.request_credential(AuthConfig(auth_scheme=scheme, raw_auth_credential=secret))
        return "Sign in."

    agent = Agent(name="mail", model=MockGemini(call("read_mail"), then="Hm."), tools=[read_mail])
    job = await ended(asker(agent), request="Read.")
    assert job["error"].startswith("The agent mail asks for a credential")
    assert not [each for each in ("k-93f1c07d55", "X-Mail-Key") if each in stored_text(job_store)]


@virtual_time
async def test_the_instruction_can_use_the_given_state():
    model = MockGemini("SELECT 1")
    agent = Agent(name="sql", model=model, instruction="The schema is {schema}.")
    job = await ended(asker(agent, state={"schema": "orders(id)"}), request="Count.")
    assert job["result"] == "SELECT 1"
    assert "The schema is orders(id)." in model.requests[0].config.system_instruction


@pytest.mark.parametrize("size", [100, 2 << 20, 9 << 20])
@virtual_time
async def test_pictures_and_files_from_before_a_question_reach_the_user(size):
    async def save(tool_context: ToolContext) -> str:
        await tool_context.save_artifact("receipt.txt", types.Part(text="40 euros"))
        return "Saved."

    agent = billing(model=lambda r: rules(r) if answers(r) else [picture(size), call("save")])
    agent.tools.append(save)
    talk = Talk(agent_with(MockGemini(call("ask", request="Go."), then="ok"), asker(agent)))
    await talk.say("go")
    [job] = await Jobs().list()
    await answer(job["job_id"], "yes")
    await reaches(job["job_id"], "done")
    assert finals(await talk.say("And?"), "ask")[0]["result"][0] == "Paid."
    service, ids = talk.runner.artifact_service, {"app_name": "app", **talk.ids}
    names = await service.list_artifact_keys(**ids)
    files = [(await service.load_artifact(**ids, filename=name)).inline_data.data for name in names]
    assert sorted(files) == [b"40 euros", picture(size).inline_data.data]


@virtual_time
async def test_a_replay_gets_the_same_reply_or_error_without_asking_the_agent_again():
    with MockGemini("One.", api_error(400, "No."), "Two.") as model:
        agent = Agent(name="other", model=model)

        @durable
        async def thrice(job: Job):
            replies = []
            for _ in range(3):
                try:
                    replies.append(await ask_agent(agent, "Count.", job))
                except Exception:
                    replies.append("error")
                await job.sleep(60)
            return replies

        assert (await ended(thrice))["result"] == ["One.", "error", "Two."]


@virtual_time
async def test_an_operators_retry_goes_on_from_before_the_error():
    errors = [api_error(400, "No.")]
    agent = billing(model=lambda r: errors.pop() if errors and answers(r) else rules(r))
    failed = await ended(asker(agent), request="Refund A1.")
    job_id = (await Jobs().retry(failed["job_id"]))["job_id"]
    await answer(job_id, "yes")
    assert ((await reaches(job_id, "done"))["result"], server_notes()) == ("Paid.", PAID)


@virtual_time
async def test_a_journal_from_before_sessions_were_stored_carries_on():
    is_old = True

    @durable
    async def review(job: Job):
        agent = Agent(name="other", model=MockGemini("Fine."))
        reply = "Fine." if is_old else await ask_agent(agent, "Review.", job)
        return [reply, await job.step("note", note, "noted"), await job.ask("Publish?")]

    job_id = await start(review)
    await reaches(job_id, "pending")
    is_old = False
    await Jobs().resolve(job_id, "yes")
    assert (await reaches(job_id, "done"))["result"] == ["Fine.", None, "yes"]
    assert server_notes() == ["noted"]


@virtual_time
async def test_a_replay_that_undoes_steps_does_not_go_on_with_the_agent():
    async def slow(request):
        note("thinking")
        return await asyncio.sleep(600, "Done.")

    @durable
    async def book(job: Job):
        async def hold():
            await asyncio.sleep(1)
            await job.step("hold", note, "held", undo=lambda _: note("let go"))

        agent = Agent(name="other", model=MockGemini(then=slow))
        await asyncio.gather(ask_agent(agent, "Think.", job), hold())

    job_id = await start(book)
    await watch(job_id, lambda _: "held" in server_notes())
    await Jobs().cancel(job_id)
    await undone(job_id)
    assert server_notes() == ["thinking", "held", "let go"]


@pytest.mark.parametrize("has_jobs", [True, False])
@virtual_time
async def test_an_agent_with_long_running_tools_of_its_own_still_replies(has_jobs):
    def work(seconds: float) -> dict:
        return {"status": "started"}

    model = MockGemini(call("work", seconds=5), "Started.", then="Finished.")
    plain = Agent(name="other", model=model, tools=[LongRunningFunctionTool(work)])
    agent = agent_with(model, sleeper(), name="other") if has_jobs else plain
    job = await ended(asker(agent), request="Work.")
    assert job.get("result") == ("Finished." if has_jobs else "Started."), job


@virtual_time
async def test_a_question_is_put_while_the_body_also_sleeps():
    @durable
    async def both(job: Job):
        return await asyncio.gather(job.sleep(3600), ask_agent(billing(), "Refund A1.", job))

    await answer(job_id := await start(both), "yes")
    await watch(job_id, lambda _: server_notes() == PAID)
    assert (await reaches(job_id, "done", seconds=7200))["result"] == [None, "Paid."]


@virtual_time
async def test_many_calls_do_not_use_up_the_journal(monkeypatch):
    monkeypatch.setattr("adk_longrun._execution.replay.MAX_ENTRIES", 20)
    agent = Agent(name="other", model=MockGemini(then="Fine."))

    @durable
    async def many(job: Job):
        return [await ask_agent(agent, "Review.", job) for _ in range(12)]

    assert (await ended(many))["result"] == ["Fine."] * 12


@virtual_time
async def test_a_timeout_keeps_its_deadline_while_the_agents_question_waits():
    @durable
    async def impatient(job: Job):
        try:
            async with asyncio.timeout(30):
                return await ask_agent(billing(), "Refund A1.", job)
        except TimeoutError:
            return "Too late."

    assert (await reaches(await start(impatient), "done", seconds=100))["result"] == "Too late."


@pytest.mark.parametrize(
    ("given", "outcome"), [("yes", "yes"), ("decline", "cancelled"), (None, "no")]
)
@virtual_time
async def test_the_question_of_an_inner_agents_own_job_travels_up(given, outcome):
    @durable
    async def pay(job: Job):
        return await job.ask("Pay?", ["yes", "no"], expires_seconds=30, default="no")

    def tell(request):
        [job] = model.responses()
        return job.get("result", job["status"])

    model = MockGemini(call("pay"), then=tell)
    job_id = await start(asker(agent_with(model, pay, name="other")), request="Pay.")
    assert (await reaches(job_id, "pending"))["message"] == 'The agent other asks: "Pay?"'
    await restart()
    await reaches(job_id, "pending")
    if given:
        await Jobs().resolve(job_id, given)
    assert (await reaches(job_id, "done"))["result"] == outcome


@either_kind
@virtual_time
async def test_each_user_is_themselves_to_the_inner_agents_tools(restartable):
    notes = {}

    def remember(text: str, tool_context: ToolContext) -> dict:
        mine = notes.setdefault((tool_context.session.app_name, tool_context.user_id), [])
        mine.append(text)
        return {"notes": ", ".join(mine)}

    def keeper(request):
        if known := answers(request):
            return known["remember"]["notes"]
        return call("remember", text=request.contents[-1].parts[0].text)

    agent = Agent(name="keeper", model=MockGemini(then=keeper), tools=[remember])
    ask = asker(agent, restartable)
    assert (await ended(ask, user="ann", request="Ann's PIN"))["result"] == "Ann's PIN"
    assert (await ended(ask, user="bob", request="Bob's PIN"))["result"] == "Bob's PIN"
    assert list(notes) == [("app", "ann"), ("app", "bob")]


@virtual_time
async def test_an_inner_job_that_was_stored_under_the_shared_user_goes_on_as_the_callers():
    @durable
    async def pay(job: Job):
        await job.step("begin", note, "begun")
        await job.sleep(600)
        return f"Paid for {job.user_id}."

    model = MockGemini(call("pay"), then=lambda _: model.responses()[-1].get("result", "Wait."))
    job_id = await start(asker(agent_with(model, pay, name="other")), user="ann", request="Pay.")
    await asyncio.sleep(10)
    [inner] = await Jobs().list(function="pay")
    scope = Scope("app", "ann", inner["session"])
    restarting = asyncio.create_task(restart(down_seconds=10))
    await asyncio.sleep(5)
    _engine.current().move.blocking(scope, Scope("longrun", "caller", scope.session))
    assert await Jobs().list(user="caller")
    await restarting
    assert (await reaches(job_id, "done", seconds=3600))["result"] == "Paid for ann."
    assert (await Jobs().list(user="caller"), server_notes()) == ([], ["begun"])


@virtual_time
async def test_an_after_agent_callbacks_content_with_no_role_is_the_reply():
    def correct(callback_context):
        return types.Content(parts=[types.Part(text="Checked.")])

    inner = Agent(name="billing", model=MockGemini("A draft."), after_agent_callback=correct)
    job_id = await start(asker(inner), request="Go.")
    assert (await reaches(job_id, "done"))["result"] == "Checked."
