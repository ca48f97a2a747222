"""What comes to the session with a job's end: its state, its files, and a retry's result."""

import asyncio
from contextlib import suppress
from pathlib import Path

import pytest
from google.adk.agents import Agent, SequentialAgent
from support.story import Story, assert_only_grows
from support.talk import Talk, agent_with, finals, now, on_job, responses, sleeper, texts

from adk_longrun import Job, JobError, Jobs, long_running
from adk_longrun.testing import MockGemini, call, virtual_time


def maker(**options):
    @long_running(check_ins=None, **options)
    async def make(job: Job, seconds: float = 5, size: int = 3, fails: bool = False) -> str:
        """Make a file."""
        job.set_state("made", "a.csv")
        await asyncio.to_thread(Path("a.csv").write_text, "x" * size)
        job.attach("a.csv")
        job.report(1, 2)
        await asyncio.sleep(seconds)
        if fails:
            raise JobError("No room.")
        return "made"

    return make


def changes(events):
    return [(e.actions.state_delta, finals([e], "make")) for e in events if e.actions.state_delta]


async def artifact(story):
    service = story.runner.artifact_service
    return (await service.load_artifact(app_name="app", **story.ids, filename="a.csv")).inline_data


@pytest.mark.parametrize("after", [[], [call("wait", seconds=60)]])
@virtual_time
async def test_state_arrives_once_with_the_done_response(way, after):
    async with Story(
        way, MockGemini(call("make"), call("make"), *after, then="ok"), maker()
    ) as story:
        await story.finish("go")
        [(delta, [response])] = changes(await story.finish("thanks"))
    assert (delta, response["status"]) == ({"made": "a.csv"}, "done")


@virtual_time
async def test_a_failed_job_sets_no_state(way):
    async with Story(way, MockGemini(call("make", fails=True), then="ok"), maker()) as story:
        assert changes(await story.finish("go")) == []


@virtual_time
async def test_the_next_agent_reads_the_state():
    after = MockGemini("ok")
    first = agent_with(MockGemini(call("make"), then="ok"), maker())
    steps = [first, Agent(name="next", model=after, instruction="Send {made}.")]
    await Talk(SequentialAgent(name="both", sub_agents=steps)).say("go")
    assert "Send a.csv." in after.requests[0].config.system_instruction


@virtual_time
async def test_a_callback_sees_the_jobs_state_and_can_change_it(way):
    def rename(tool, args, tool_context, tool_response):
        if "made" in tool_context.state:
            tool_context.state["made"] = tool_context.state["made"].upper()

    model = MockGemini(call("make"), then="ok")
    async with Story(way, model, maker(), after_tool_callback=rename) as story:
        await story.finish("go")
        assert await story.state() == {"made": "A.CSV"}


@pytest.mark.parametrize(("size", "kind"), [(3, "text/csv"), (200_000, "application/octet-stream")])
@virtual_time
async def test_a_file_comes_from_the_store_and_not_from_the_disk(size, kind):
    story = Story("following", MockGemini(call("make", size=size), then="ok"), maker())
    await story.say("go")
    await asyncio.sleep(60)
    await asyncio.to_thread(Path("a.csv").unlink)
    await story.finish("and?")
    saved = await artifact(story)
    assert (saved.data, saved.mime_type) == (b"x" * size, kind)


@pytest.mark.parametrize("after", ["started", call("wait", seconds=60)])
@virtual_time
async def test_a_stopped_job_that_will_not_let_go_still_brings_its_file(way, after):
    @long_running(check_ins=None, deadline_seconds=5)
    async def make(job: Job):
        await asyncio.to_thread(Path("a.csv").write_text, "so far")
        job.attach("a.csv")
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
        await asyncio.sleep(60)

    with MockGemini(call("make"), after, lambda _: f"failed at {now():.0f}") as model:
        async with Story(way, model, make) as story:
            assert texts(await story.finish("go"))[-1] == "failed at 7"
    assert (await artifact(story)).data == b"so far"


def hide(tool, args, tool_context, tool_response):
    return {"hidden": True}


@pytest.mark.parametrize("callback", [None, hide])
@virtual_time
async def test_a_quick_job_answers_inline_and_counts_as_delivered(way, callback):
    with MockGemini(call("make", seconds=1), "made", "bye") as model:
        async with Story(
            way, model, maker(inline_seconds=3), after_tool_callback=callback
        ) as story:
            await story.finish("go")
            [response] = responses(await story.finish("thanks"), "make")
            assert await story.state() == {"made": "a.csv"}
    assert response == {"hidden": True} if callback else response["files"][0]["artifact"] == "a.csv"
    assert (await artifact(story)).data == b"xxx"
    assert await Jobs().prune(0) == 1


@virtual_time
async def test_an_inline_failure_reaches_the_tool_error_callbacks(way):
    def soften(tool, args, tool_context, error):
        return {"sorry": f"{tool.name}: {error}"}

    with MockGemini(call("make", seconds=1, fails=True), "sorry") as model:
        async with Story(
            way, model, maker(inline_seconds=3), on_tool_error_callback=soften
        ) as story:
            await story.finish("go")
    assert model.responses() == [{"sorry": "make: No room."}]


@virtual_time
async def test_an_inline_result_that_stop_cut_off_arrives_with_the_next_message():
    model = MockGemini([call("make", seconds=1), call("nap")], then="ok")

    async def nap():
        await asyncio.sleep(300)

    talk = Talk(agent_with(model, maker(inline_seconds=3), tools=[nap]))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(talk.say("go"), 10)
    assert len(finals(await talk.say("hello?"), "make")) == 1


@pytest.mark.parametrize("when", ["after the failure's turn", "before it"])
@virtual_time
async def test_a_retry_reports_to_the_same_conversation(way, when):
    outcomes = [JobError("Not yet."), "made"]

    @long_running(check_ins=None)
    async def make() -> str:
        await asyncio.sleep(5)
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    with MockGemini(call("make"), then="ok") as model:
        async with Story(way, model, make) as story:
            await (story.say if when == "before it" else story.finish)("go")
            await asyncio.sleep(10)
            [failed] = await Jobs().list()
            await Jobs().retry(failed["job_id"])
            await story.finish("and now?")
            events = await story.finish("thanks")
    assert [each["status"] for each in finals(events, "make")] == ["failed", "done"]
    assert [model.responses()[0][key] for key in ("result", "retry_of")] == [
        "made",
        failed["job_id"],
    ]
    assert await Jobs().prune(0) == 2
    assert_only_grows(model.requests)


@virtual_time
async def test_the_result_says_that_a_nudge_went_unread(way):
    steps = [call("work", seconds=9), on_job("nudge_job", message="Hurry."), "sent", "done"]
    with MockGemini(*steps) as model:
        async with Story(way, model, sleeper()) as story:
            await story.finish("go")
    assert model.responses()[0]["unread_nudges"] == 1


@virtual_time
async def test_a_plain_agent_with_no_harness_is_told_that_no_update_will_come(caplog):
    with MockGemini(call("work", seconds=9), "started") as model:
        await Talk(agent_with(model, sleeper(), kind=Agent, name="lonely")).say("go")
    assert "No update will arrive" in model.responses()[0]["message"]
    assert "Make that agent a JobAgent, or run it in a Harness" in caplog.text


@virtual_time
async def test_an_agent_that_gets_updates_is_told_so(way, caplog):
    with MockGemini(call("work", seconds=9), "started", "done") as model:
        async with Story(way, model, sleeper(), name="attended") as story:
            assert texts(await story.finish("go")) == ["started", "done"]
    assert "updates come by themselves" in model.requests[1].config.system_instruction
    assert "JobAgent" not in caplog.text
