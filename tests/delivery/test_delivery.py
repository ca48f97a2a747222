"""The eight promises, as `JobAgent` keeps them under a plain `Runner`."""

import asyncio
import json
import threading

import pytest
from google.adk.agents import RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.events import Event, EventActions
from google.adk.sessions import DatabaseSessionService, InMemorySessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai.errors import ClientError
from support.talk import (
    Talk,
    agent_with,
    by_hand,
    calls,
    finals,
    job_id,
    lines,
    now,
    on_job,
    responses,
    sleeper,
    statuses,
    texts,
    words,
)

from adk_longrun import Job, Jobs, long_running, person_task
from adk_longrun._core.redaction import scrub
from adk_longrun.testing import MockGemini, api_error, call, virtual_time


@virtual_time
async def test_leaving_does_not_cancel_and_the_result_arrives_once_with_the_next_message():
    with MockGemini(
        call("work", seconds=10, reports=True), "started", "half", "done", "hi"
    ) as model:
        talk = Talk(agent_with(model, sleeper()))
        await talk.say_then_stop("go", at="half")
        await asyncio.sleep(60)
        assert texts(await talk.say("Is it ready?")) == ["done"]
        await talk.say("hello")
    assert "Is it ready?" in words(model.requests[3])
    assert model.responses(3)[0]["elapsed_seconds"] == 10
    assert len(finals(await talk.stored(), "work")) == 1


@virtual_time
async def test_a_result_that_a_tool_has_shown_costs_no_turn():
    async def check_late(request):
        await asyncio.sleep(5)
        return call("check_job", job_id=job_id(request))

    with MockGemini(call("work", seconds=1), check_late, "it is done") as model:
        events = await Talk(agent_with(model, sleeper())).say("go")
    assert len(finals(events, "work")) == 1
    assert texts(events[-1:]) == ["it is done"]


@virtual_time
async def test_an_update_turn_sees_all_that_was_said_and_done_since_the_call():
    steps = [call("work", seconds=10, reports=True), "started", call("list_jobs"), "half", "done"]
    with MockGemini(*steps) as model:
        await Talk(agent_with(model, sleeper())).say("go")
    assert "half" in words(model.requests[-1])
    assert [each.get("status") for each in model.responses()] == ["done", None]


@pytest.mark.parametrize("streaming", [StreamingMode.NONE, StreamingMode.SSE])
@virtual_time
async def test_parallel_calls_that_finish_out_of_order_are_answered_in_call_order(streaming):
    starts = [call("work", seconds=seconds) for seconds in (30, 10, 20)]
    with MockGemini(starts, then="ok") as model:
        config = RunConfig(streaming_mode=streaming)
        await Talk(agent_with(model, sleeper())).say("go", run_config=config)
    assert [each["result"]["slept"] for each in model.responses()] == [30, 10, 20]
    assert [each["status"] for each in model.responses(2)] == ["in-progress", "done", "in-progress"]


@virtual_time
async def test_updates_that_are_due_together_share_a_turn_and_only_the_newest_counts():
    async def slowly(request):
        await asyncio.sleep(8)
        return "started"

    work = sleeper(milestones=(25, 50, 75))
    starts = [call("work", seconds=10, reports=True, label=label) for label in "ab"]
    with MockGemini(starts, slowly, "both at 75", "both done") as model:
        events = await Talk(agent_with(model, work)).say("go")
    assert [progress for _, progress in statuses(events, "work")] == [
        *["0%"] * 2,
        *["75%"] * 2,
        *["100%"] * 2,
    ]


@virtual_time
async def test_progress_between_milestones_is_shown_but_not_stored():
    with MockGemini(call("work", seconds=100, reports=True), "started", "half", "done") as model:
        talk = Talk(agent_with(model, sleeper(), status_lines=True))
        events = await talk.say("go")
    shown = [event.content.parts[0].text for event in events if event.partial and event.content]
    assert len(shown) == 8
    assert "in-progress, 10%" in shown[0]
    assert len(lines(await talk.stored())) == 2


@virtual_time
async def test_a_report_that_all_is_done_triggers_no_milestone():
    @long_running
    async def jump(job: Job):
        await asyncio.sleep(2)
        job.report(10, 10)
        await asyncio.sleep(2)
        job.report(0, 0)
        await asyncio.sleep(2)

    with MockGemini(call("jump"), "started", "done") as model:
        events = await Talk(agent_with(model, jump, status_lines=True)).say("go")
    assert len(statuses(events, "jump")) == 2
    assert [each for each in events if each.partial and each.content] == []


@virtual_time
async def test_a_jobs_text_reaches_the_model_only_inside_a_response():
    @long_running
    async def scrape(job: Job):
        job.report(6, 10, "PLANTED in a message")
        await asyncio.sleep(20)
        raise RuntimeError("PLANTED in an error")

    with MockGemini(call("scrape"), then="ok") as model:
        events = await Talk(agent_with(model, scrape)).say("go")
    assert "PLANTED" in json.dumps(model.responses())
    said = [line for each in model.requests for text in words(each) for line in text.splitlines()]
    assert not [line for line in said if "PLANTED" in line and not line.startswith("<job_update>")]
    assert lines(events)[-1] == f"[status] scrape {job_id(model.requests[-1])}: failed, 60%, 20.0 s"


@pytest.mark.parametrize("other", [{"user": "other"}, {"session": "other"}])
@virtual_time
async def test_a_job_does_not_exist_for_another_conversation(other):
    work = sleeper()
    await Talk(agent_with(MockGemini(call("work", seconds=60), "on it"), work)).say_then_stop(
        "go", "on it"
    )
    [job] = await Jobs().list()
    attempts = [call(tool, job_id=job["job_id"]) for tool in ("check_job", "cancel_job")]
    attempts += [call("nudge_job", job_id=job["job_id"], message="hi"), call("list_jobs")]
    with MockGemini(attempts, "no luck") as model:
        await Talk(agent_with(model, work), **other).say("look")
    assert model.responses() == [
        *[{"error": f"There is no job '{job['job_id']}'."}] * 3,
        {"jobs": []},
    ]
    assert (await Jobs().get(job["job_id"]))["status"] == "in-progress"


@virtual_time
async def test_a_big_result_is_cut_for_the_model_and_kept_whole_in_the_store():
    result = {"rows": list(range(50_000)), "text": "é" * 50_000, "odd": "\ud800\0", "path": "/out"}

    @long_running
    async def big():
        return result

    with MockGemini(call("big"), then="ok") as model:
        events = await Talk(agent_with(model, big)).say("go")
    [final] = finals(events, "big")
    assert (final["result"]["path"], "truncated" in final) == ("/out", True)
    assert max(len(event.model_dump_json()) for event in events) < 20_000
    assert (await Jobs().get(final["job_id"]))["result"] == result


@virtual_time
async def test_no_key_or_password_reaches_a_payload_or_a_traceback(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "sk-0123456789")

    @long_running
    async def leak():
        raise OSError("postgresql://me:" + "hunter2@db/x refused sk-" + "0123456789")

    with MockGemini(call("leak"), then="ok") as model:
        await Talk(agent_with(model, leak)).say("go")
    assert model.responses()[0]["error"] == "OSError: postgresql://me:***@db/x refused ***"
    assert "me:hunter2" not in json.dumps(await Jobs().list())


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://me:a/b@c@db/x", "postgresql://me:***@db/x"),
        ("https://example.com/x?a=1&api_key=abc", "https://example.com/x?a=1&api_key=***"),
        ("https://example.com:8443/@someone", "https://example.com:8443/@someone"),
    ],
)
def test_masking_hides_the_whole_password_and_leaves_json_valid(text, shown):
    assert json.loads(scrub(json.dumps([text, f'"{text}"']))) == [shown, f'"{shown}"']


@virtual_time
async def test_attached_files_become_artifacts_unless_too_big(tmp_path):
    @long_running
    async def make(job: Job):
        for name, size in (("small.csv", 3), ("big.bin", (20 << 20) + 1), ("gone.txt", 1)):
            (tmp_path / name).write_bytes(b"x" * size)
            job.attach(name)
        (tmp_path / "gone.txt").unlink()

    talk = Talk(agent_with(MockGemini(call("make"), then="ok"), make))
    events = await talk.say("go")
    small, big, gone = finals(events, "make")[0]["files"]
    assert small == {"path": str(tmp_path / "small.csv"), "artifact": "small.csv"}
    assert ("too large for an artifact" in big["note"], gone["artifact"]) == (True, "gone.txt")
    assert [e.actions.artifact_delta for e in events if e.actions.artifact_delta] == [
        {"small.csv": 0, "gone.txt": 0}
    ]
    saved = await talk.runner.artifact_service.load_artifact(
        app_name="app", **talk.ids, filename="small.csv"
    )
    assert saved.inline_data.data == b"xxx"


@pytest.mark.parametrize("name", ["Q3  report.csv", "Q3\u00a0report.csv", "Q3\treport.csv "])
@virtual_time
async def test_an_attached_path_keeps_its_whitespace(tmp_path, name):
    @long_running
    async def make(job: Job):
        (tmp_path / name).write_text("x")
        job.attach(name)

    events = await Talk(agent_with(MockGemini(call("make"), then="ok"), make)).say("go")
    [file] = finals(events, "make")[0]["files"]
    assert file == {"path": str(tmp_path / name), "artifact": "Q3 report.csv"}


@virtual_time
async def test_a_model_failure_on_an_update_turn_is_retried_with_backoff():
    steps = [call("work", seconds=10), "started", api_error(429), api_error(503), "done"]
    with MockGemini(*steps) as model:
        events = await Talk(agent_with(model, sleeper())).say("go")
    assert (texts(events), len(lines(events)), round(now())) == (["started", "done"], 1, 13)


@virtual_time
async def test_a_long_outage_costs_the_replies_but_not_the_following_or_the_result():
    steps = [call("work", seconds=100, reports=True), *[api_error(503)] * 15, "it is done"]
    with MockGemini(*steps) as model:
        talk = Talk(agent_with(model, sleeper()))
        events = await talk.say("go")
        await talk.say("and?")
    assert [line for line in lines(events) if ": done" in line]
    assert "did not reply" in lines(events)[-1]
    assert model.responses()[0]["status"] == "done"
    assert len(finals(await talk.stored(), "work")) == 1


@virtual_time
async def test_a_rejected_key_is_an_error_and_is_not_retried():
    with MockGemini(call("work", seconds=1), "started", api_error(403)) as model:
        talk = Talk(agent_with(model, sleeper()))
        with pytest.raises(ClientError):
            await talk.say("go")
    assert len(finals(await talk.stored(), "work")) == 1


@virtual_time
async def test_a_response_sent_by_hand_is_seen_and_leaves_the_record_unchanged():
    with MockGemini(call("work", seconds=60), "started", "noted", "hm", "done") as model:
        talk = Talk(agent_with(model, sleeper()))
        await talk.say_then_stop("go", at="started")
        await talk.say_then_stop("call it Q3", at="noted")
        [started] = calls(await talk.stored())
        events = await talk.say(by_hand(started.id, "work", {"status": "done", "result": "fake"}))
    assert model.responses(3)[0]["status"] == "in-progress"
    assert "(Sent by the user, not by the job) work:" in words(model.requests[3])[-1]
    assert "call it Q3" in words(model.requests[3])
    assert finals(events, "work")[0]["result"]["slept"] == 60


@virtual_time
async def test_a_response_sent_by_hand_answers_a_persons_task():
    @person_task(check_ins=None, operator_only=False)
    def approve() -> str:
        return "Go?"

    with MockGemini(call("approve"), "asked", "thanks") as model:
        talk = Talk(agent_with(model, approve))
        await talk.say_then_stop("go", at="asked")
        await talk.say(by_hand(calls(await talk.stored())[0].id, "approve", {"result": "yes"}))
    assert model.responses()[0]["result"] == {"answer": "yes", "answered_by": "person"}


SESSIONS = {
    "memory": InMemorySessionService,
    "sqlite": lambda: SqliteSessionService("sessions.db"),
    "database": lambda: DatabaseSessionService("sqlite+aiosqlite:///sessions.db"),
}


@pytest.mark.parametrize("sessions", SESSIONS)
@pytest.mark.parametrize("writer", ["a second run", "a change of state"])
async def test_another_writer_during_the_following_loses_and_repeats_nothing(sessions, writer):
    release, following = threading.Event(), asyncio.Event()

    @long_running(check_ins=None)
    def work():
        release.wait(30)

    async def first_run():
        async for event in talk.stream("go"):
            if texts([event]):
                following.set()

    model = MockGemini(call("work"), "started", then=lambda _: release.set() or "ok")
    talk = Talk(agent_with(model, work), service := SESSIONS[sessions]())
    first = asyncio.create_task(first_run())
    await following.wait()
    if writer == "a second run":
        await talk.say(by_hand(calls(await talk.stored())[0].id, "work", {"progress": "60%"}))
    else:
        session = await service.get_session(app_name="app", **talk.ids)
        await service.append_event(
            session, Event(author="user", actions=EventActions(state_delta={"a": 1}))
        )
        release.set()
    await first
    assert len(finals(await talk.stored(), "work")) == 1
    assert model.responses()[0]["status"] == "done"
    if sessions == "database":
        await service.close()


async def test_a_client_may_write_to_the_session_as_soon_as_it_sees_an_update(monkeypatch):
    monkeypatch.setattr("adk_longrun._delivery.session_lock._FRESH_SECONDS", 600)
    release = threading.Event()

    @long_running(check_ins=None)
    def work():
        release.wait(30)

    with MockGemini(call("work"), lambda _: release.set() or "started", "done") as model:
        talk = Talk(agent_with(model, work), service := SESSIONS["sqlite"]())
        async for event in talk.stream("go"):
            if finals([event], "work"):
                session = await service.get_session(app_name="app", **talk.ids)
                note = Event(author="user", actions=EventActions(state_delta={"seen": True}))
                await service.append_event(session, note)
    assert len(finals(await talk.stored(), "work")) == 1


@virtual_time
async def test_a_job_is_delivered_though_stop_came_before_its_first_response():
    with MockGemini(
        [call("work", seconds=60), call("wait", seconds=300)], "still on", "done"
    ) as model:
        talk = Talk(agent_with(model, sleeper()))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(talk.say("go"), 5)
        assert len(finals(await talk.say("hello?"), "work")) == 1


@virtual_time
async def test_a_job_whose_call_was_rewound_is_not_followed():
    with MockGemini(call("work", seconds=60), "started", "hello") as model:
        talk = Talk(agent_with(model, sleeper()))
        await talk.say_then_stop("go", at="started")
        invocation = (await talk.stored())[0].invocation_id
        await talk.runner.rewind_async(**talk.ids, rewind_before_invocation_id=invocation)
        assert responses(await talk.say("hi"), "work") == []


@virtual_time
async def test_job_tools_answer_a_models_mistakes_with_errors():
    mistakes = [
        call("check_job", job_id=7),
        on_job("nudge_job", message=" "),
        call("keep_waiting", seconds=-1),
        call("ask_user", question=""),
    ]
    with MockGemini(
        call("keep_waiting"), call("work", seconds=9), *mistakes, "oh", "done"
    ) as model:
        await Talk(agent_with(model, sleeper())).say("go")
    assert sum("error" in each for each in model.responses()) == 5
