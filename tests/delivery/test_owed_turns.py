"""A result's turn comes though the model, a service or the user gets in its way."""

import asyncio
from itertools import pairwise

import pytest
from google.adk.agents import Agent, SequentialAgent
from google.adk.artifacts import InMemoryArtifactService
from google.adk.plugins import BasePlugin
from google.adk.sessions import InMemorySessionService
from support.story import Story
from support.talk import Talk, agent_with, finals, now, sleeper, texts

from adk_longrun import Job, Jobs, long_running
from adk_longrun.testing import MockGemini, api_error, call, virtual_time

START = call("work", seconds=10)
PUSHED = pytest.mark.parametrize("way", ["pushed", "pushed to a plain agent"])


class Watching(BasePlugin):
    def __init__(self):
        super().__init__("watching")
        self.asked_at, self.errors = [], 0

    async def before_model_callback(self, *, callback_context, llm_request):
        self.asked_at.append(round(now()))

    async def on_model_error_callback(self, *, callback_context, llm_request, error):
        self.errors += 1


@pytest.mark.parametrize(("told", "waited"), [(30, 30), (0.1, 1), (9999, 120)])
@virtual_time
async def test_a_retry_waits_as_the_provider_says_and_takes_the_usual_path(way, told, waited):
    plugin = Watching()
    with MockGemini(START, "started", api_error(429, retry_delay=told), "done") as model:
        async with Story(way, model, sleeper(), app={"plugins": [plugin]}) as story:
            events = await story.finish("go")
    assert (plugin.asked_at, plugin.errors) == ([0, 0, 10, 10 + waited], 1)
    assert texts(events) == ["started", "done"]


@pytest.mark.parametrize("nothing", [[], " \n"])
@virtual_time
async def test_an_empty_answer_to_a_result_is_not_a_reply(way, nothing):
    with MockGemini(START, "started", nothing, "done") as model:
        async with Story(way, model, sleeper()) as story:
            assert texts(await story.finish("go"))[-1] == "done"


@virtual_time
async def test_the_next_step_does_not_run_on_an_empty_answer():
    model = MockGemini(START, "Still running.", [], "done")
    after = MockGemini(lambda request: f"read: {request.contents[-1].parts[-1].text}")
    steps = [agent_with(model, sleeper()), Agent(name="next", model=after)]
    events = await Talk(SequentialAgent(name="both", sub_agents=steps)).say("go")
    assert "done" in texts(events)[-1]


@PUSHED
@virtual_time
async def test_the_harness_outlasts_an_outage_of_the_model(way):
    plugin = Watching()
    with MockGemini(START, "started", *[api_error(503)] * 12, "done") as model:
        async with Story(way, model, sleeper(), app={"plugins": [plugin]}) as story:
            events = await story.finish("go")
    assert (texts(events), len(finals(events, "work"))) == (["started", "done"], 1)
    assert min(after - before for before, after in pairwise(plugin.asked_at[2:])) >= 1


class Flaky(InMemorySessionService):
    """Fails once: at the `nth` use after it has stored a result."""

    def __init__(self, nth):
        super().__init__()
        self.uses_left, self.counting = nth, False

    def use(self):
        self.uses_left -= self.counting
        if self.counting and self.uses_left == 0:
            raise ConnectionError("The database is restarting.")

    async def get_session(self, **ids):
        self.use()
        return await super().get_session(**ids)

    async def append_event(self, session, event):
        self.use()
        self.counting |= bool(finals([event], "work"))
        return await super().append_event(session, event)


@PUSHED
@pytest.mark.parametrize("nth", [1, 2])
@virtual_time
async def test_the_harness_outlasts_a_failure_of_the_session_service(way, nth):
    model = MockGemini(START, "started", then="done")
    async with Story(way, model, sleeper(), sessions=(sessions := Flaky(nth))) as story:
        events = await story.finish("go")
    assert sessions.uses_left <= 0
    assert (texts(events), len(finals(events, "work"))) == (["started", "done"], 1)


@pytest.mark.parametrize(("nth", "status_lines"), [(1, False), (1, True), (2, True)])
@virtual_time
async def test_a_run_that_the_session_service_ends_leaves_the_turn_to_the_next(nth, status_lines):
    model = MockGemini(START, "started", then="done")
    agent = agent_with(model, sleeper(), include_contents="none", status_lines=status_lines)
    talk = Talk(agent, Flaky(nth))
    with pytest.raises(ConnectionError):
        await talk.say("go")
    assert [job["delivered"] for job in await Jobs().list()] == [False]
    await talk.say("and?")
    assert model.responses()[0]["status"] == "done"
    assert [job["delivered"] for job in await Jobs().list()] == [True]
    assert len(finals(await talk.stored(), "work")) == 1


@virtual_time
async def test_a_file_outlasts_a_failure_of_the_artifact_service(way, tmp_path):
    failures = [ConnectionError("The bucket is busy.")]

    class Busy(InMemoryArtifactService):
        async def save_artifact(self, **what):
            if failures:
                raise failures.pop()
            return await super().save_artifact(**what)

    @long_running
    async def make(job: Job):
        await asyncio.sleep(1)
        (tmp_path / "a.csv").write_text("a")
        job.attach("a.csv")

    story = Story(way, MockGemini(call("make"), then="ok"), make)
    story.runner.artifact_service = Busy()
    async with story:
        [final] = finals(await story.finish("go"), "make")
    assert (final["files"][0].get("artifact"), failures) == ("a.csv", [])


@virtual_time
async def test_a_result_whose_turn_is_rewound_is_delivered_again(way):
    model = MockGemini(START, "started", then="ok")
    async with Story(way, model, sleeper()) as story:
        await story.say("go")
        [delivery] = [each for each in await story.finish("and?") if finals([each], "work")]
        await story.runner.rewind_async(
            **story.ids, rewind_before_invocation_id=delivery.invocation_id
        )
        await story.finish("once more")
    assert model.responses()[0]["status"] == "done"
    assert [job["delivered"] for job in await Jobs().list()] == [True]


@virtual_time
async def test_a_result_that_ends_during_list_jobs_is_read(way):
    async def list_late(request):
        await asyncio.sleep(20)
        return call("list_jobs")

    with MockGemini(START, list_late, "done") as model:
        async with Story(way, model, sleeper()) as story:
            await story.finish("go")
    assert model.responses()[0]["result"]["slept"] == 10


@pytest.mark.parametrize(
    "steps",
    [["started"], [call("wait", seconds=300)] * 2, [api_error(429, retry_delay=100), "started"]],
    ids=["following", "waiting", "backing off"],
)
@virtual_time
async def test_the_stream_of_a_silent_job_is_never_idle_for_30_seconds(steps):
    talk = Talk(agent_with(MockGemini(call("work", seconds=600), *steps, then="ok"), sleeper()))
    times = [now() async for _ in talk.stream("go")]
    assert times[-1] >= 600
    assert max(after - before for before, after in pairwise(times)) < 30
    assert all(event.content for event in await talk.stored())


@virtual_time
async def test_a_deleted_sessions_jobs_are_given_up_and_can_be_pruned(way, caplog):
    model = MockGemini(call("work", seconds=1000, reports=True), then="ok")
    async with Story(way, model, sleeper(milestones=[1])) as story:
        under_way = asyncio.create_task((story.chat.send if story.chat else story.talk.say)("go"))
        await asyncio.sleep(5)
        await story.runner.session_service.delete_session(app_name="app", **story.ids)
        await asyncio.sleep(100)
        assert under_way.done()
        await under_way
    assert [job["status"] for job in await Jobs().list()] == ["cancelled"]
    assert len([each for each in caplog.records if each.levelname in ("WARNING", "ERROR")]) <= 1
    assert await Jobs().prune(0) == 1


@pytest.mark.parametrize("seconds", [1, 1000], ids=["delivered", "open"])
@virtual_time
async def test_a_new_session_with_a_deleted_ones_id_has_no_jobs(way, seconds):
    work, sessions = sleeper(), InMemorySessionService()
    first = MockGemini(call("work", seconds=seconds), then="ok")
    async with Story(way, first, work, sessions=sessions) as story:
        await (story.finish if seconds == 1 else story.say)("go")
    await sessions.delete_session(app_name="app", **story.ids)
    await asyncio.sleep(5)
    [old] = [job["job_id"] for job in await Jobs().list()]
    with MockGemini([call("list_jobs"), call("check_job", job_id=old)], "none") as model:
        async with Story(way, model, work, sessions=sessions) as story:
            await story.finish("What is running?")
    assert model.responses() == [{"jobs": []}, {"error": f"There is no job {old!r}."}]
    assert await Jobs().prune(0) == 1


@virtual_time
async def test_a_call_that_a_second_rewind_brings_back_gets_its_result(way):
    model = MockGemini(call("work", seconds=60), "started", then="ok")
    async with Story(way, model, sleeper()) as story:
        await story.say("go")
        await story.say("and?")
        first, second = (e.invocation_id for e in await story.stored() if e.author == "user")
        for invocation in (first, second):
            await story.runner.rewind_async(**story.ids, rewind_before_invocation_id=invocation)
        await story.finish("well?")
    assert model.responses()[0]["status"] == "done"


@virtual_time
async def test_a_stream_is_kept_alive_during_inline_seconds():
    model = MockGemini(call("work", seconds=80), "done")
    times = [now() async for _ in Talk(agent_with(model, sleeper(inline_seconds=90))).stream("go")]
    assert (round(times[-1]), round(max(b - a for a, b in pairwise(times)))) == (80, 20)
