"""`Timers`: the model's own reminders and schedules."""

import asyncio
import re
from datetime import UTC, datetime
from itertools import chain
from zoneinfo import ZoneInfo

import pytest
from google.adk.agents import Agent, RunConfig, SequentialAgent
from google.adk.sessions import InMemorySessionService
from google.adk.tools import AgentTool
from google.adk.workflow import Workflow
from support.refunds import answers, asker
from support.story import Story
from support.talk import Talk, agent_with, emitted, now, on_job, responses, runner_of, stored

from adk_longrun import Harness, JobAgent, Jobs, Timers, background
from adk_longrun._core import clock
from adk_longrun.testing import MockGemini, api_error, call, restart, virtual_time

DAY, BERLIN = 86400, ZoneInfo("Europe/Berlin")
in_march = virtual_time(start=datetime(2027, 3, 15, 12, tzinfo=UTC))


def timer(**args):
    return call("set_timer", **{"note": "Stretch."} | args)


def firings(events):
    return list(chain(*emitted(events, "set_timer")))


async def answer_to(timezone=None, **args):
    model = MockGemini(timer(**args), then="ok")
    talk = Talk(agent_with(model, tools=[Timers(timezone)], follow_seconds=0))
    return responses(await talk.say("go"), "set_timer")[0]


@virtual_time
async def test_a_reminder_wakes_the_model_once_with_its_note(way):
    model = MockGemini(timer(seconds=300), "set", "Time to stretch.")
    async with Story(way, model, tools=[Timers()]) as story:
        _, last = responses(await story.finish("go"), "set_timer")
    assert (last["status"], round(last["elapsed_seconds"])) == ("done", 300)
    assert (last["emitted"][0]["note"], "next_firing" in last) == ("Stretch.", False)
    model.verify()


@pytest.mark.parametrize(
    ("start", "cron", "times"),
    [
        ("2027-03-15", "0 9 * * *", {"09:00"}),
        ("2027-03-15", "30 2 * * *", {"02:30", "03:00"}),
        ("2027-10-15", "30 2 * * *", {"02:30"}),
    ],
)
def test_a_month_of_a_daily_timer_keeps_its_local_time_as_the_clocks_change(start, cron, times):
    @virtual_time(start=datetime.fromisoformat(f"{start}T12:00Z"))
    async def test():
        async def on_turn(conversation, turn):
            heard.append(datetime.fromtimestamp(clock.now(), BERLIN))

        model, heard = MockGemini(timer(cron=cron), then="ok"), []
        runner = runner_of(agent_with(model, tools=[Timers("Europe/Berlin")]))
        async with Harness(runner, on_turn=on_turn) as harness:
            await (await harness.open(user_id="u", session_id="s")).send("go")
            await asyncio.sleep(30 * DAY)
        assert ({f"{at:%H:%M}" for at in heard}, len({at.date() for at in heard})) == (times, 30)
        assert (len(heard), len({at.utcoffset() for at in heard})) == (30, 2)
        assert len(model.requests) == 32

    test()


@pytest.mark.parametrize(
    ("args", "firing", "words"),
    [
        ({"seconds": 90.0, "at": "", "cron": None}, "2027-03-15T12:01:30+00:00", "12:01:30 UTC"),
        ({"at": "9:00", "timezone": "Asia/Tokyo"}, "2027-03-16T09:00:00+09:00", "Asia/Tokyo"),
        ({"at": "2027-04-01 09:00-04:00"}, "2027-04-01T09:00:00-04:00", "Thursday 1 April 2027"),
        ({"at": "Tomorrow 15:00", "timezone": "UTC"}, "2027-03-16T15:00:00+00:00", "Tuesday"),
        ({"cron": "*/5 * * * *"}, "2027-03-15T12:05:00+00:00", "Monday 15 March 2027 at 12:05"),
        ({"cron": "0 9 * * SAT", "timezone": "utc"}, "2027-03-20T09:00:00+00:00", "Saturday"),
    ],
)
@in_march
async def test_the_response_gives_the_next_firing_in_full(args, firing, words):
    talk = Talk(agent_with(MockGemini(timer(**args), "ok"), tools=[Timers()], follow_seconds=0))
    [response] = responses(await talk.say("go"), "set_timer")
    assert (response["next_firing"], words in response["message"]) == (firing, True)


@pytest.mark.parametrize(
    ("args", "error"),
    [
        ({}, "exactly one"),
        ({"seconds": 5, "cron": "* * * * *"}, "exactly one"),
        ({"seconds": -5}, "above zero"),
        ({"seconds": "soon"}, "above zero"),
        ({"seconds": 1e300}, "366 days"),
        ({"seconds": 5, "note": " "}, "note"),
        ({"at": "09:00"}, "needs a timezone"),
        ({"at": "2027-04-01T09:00"}, "needs a timezone"),
        ({"cron": "0 9 * * *"}, "needs a timezone"),
        ({"at": "tomorrow"}, "It is now Monday 15 March 2027 at 12:00:00 UTC"),
        ({"at": "2027-04-01"}, "must be like"),
        ({"at": "25:00"}, "must be like"),
        ({"at": "2025-01-01T09:00Z"}, "has passed. It is now"),
        ({"at": "9999-12-31T23:59-12:00"}, "366 days"),
        ({"cron": "* * * * * *"}, "once a minute"),
        ({"cron": "61 * * * *"}, "Bad minute"),
        ({"cron": "every day"}, "five fields"),
        ({"cron": "*/90 * * * *"}, "does not mean every 90 minutes in cron. Use a step"),
        ({"cron": "*/45 * * * *"}, "does not mean every 45 minutes"),
        ({"cron": "0 */36 * * *"}, "does not mean every 36 hours"),
        ({"cron": "0 9 */3 * *"}, "does not mean every 3 days"),
        ({"cron": "0 9 1 */5 *"}, "does not mean every 5 months"),
        ({"cron": "0 9 * * MON/2"}, "does not mean every 2 weeks in cron. Use 1#1,1#3"),
        ({"cron": "0 9 * * 1-5/14"}, "does not mean every 14 weeks"),
        ({"cron": "0 9 1-7 * 1"}, "The first Monday of a month is 0 9 * * 1#1"),
    ],
)
@in_march
async def test_a_bad_time_is_an_error_that_the_model_can_act_on(args, error):
    assert error in (await answer_to(**args))["error"]
    assert await Jobs().list() == []


@pytest.mark.parametrize(
    ("cron", "days"),
    [
        ("0 9 * * 1#1", ["5 April", "3 May", "7 June"]),
        ("0 9 * * 1#1,1#3", ["5 April", "19 April", "3 May"]),
        ("0 9 * * 5L", ["26 March", "30 April", "28 May"]),
        ("0 9 1-31/10 */3 *", ["1 April", "11 April", "21 April"]),
    ],
)
@in_march
async def test_a_crons_response_has_its_next_three_firings(cron, days):
    response = await answer_to("Europe/Berlin", cron=cron)
    assert re.findall(r"(\d+ \w+) 2027 at 09:00", response["message"]) == days


@pytest.mark.parametrize(
    ("day", "cron", "times"),
    [
        ("2027-03-28", "*/30 2 * * *", ["03:00", "02:00", "02:30"]),
        ("2027-10-31", "*/30 2 * * *", ["02:00", "02:30", "02:00"]),
        ("2027-03-28", "0 */2 * * *", ["03:00", "04:00", "06:00"]),
        ("2027-10-31", "0 */2 * * *", ["02:00", "04:00", "06:00"]),
        ("2027-10-31", "0 * * * *", ["02:00", "02:00", "03:00"]),
    ],
)
def test_a_local_time_fires_once_on_the_day_that_the_clocks_change(day, cron, times):
    @virtual_time(start=datetime.fromisoformat(f"{day}T01:30").replace(tzinfo=BERLIN))
    async def test():
        response = await answer_to("Europe/Berlin", cron=cron)
        assert re.findall(r"at (\d\d:\d\d)", response["message"]) == times

    test()


@in_march
async def test_a_zone_must_follow_summer_time_and_have_the_time_that_is_asked_for():
    for name in ("EST", "Mars/Base", "../etc/passwd", "Europe/"):
        with pytest.raises(ValueError, match="not a timezone's name"):
            Timers(name)
    assert "does not exist" in (await answer_to("Europe/Berlin", at="2027-03-28T02:30"))["error"]


@in_march
async def test_firings_that_are_missed_in_an_outage_become_one():
    model = MockGemini(timer(cron="0 * * * *"), then="ok")
    async with Story("pushed", model, tools=[Timers()]) as story:
        await story.say("go")
        await asyncio.sleep(60)
        await restart(down_seconds=5.5 * 3600)
        await asyncio.sleep(3600)
        found = firings(await story.stored())
    assert [(each["due"][-12:-7], "late" in each) for each in found] == [
        ("13:00", True),
        ("18:00", False),
    ]


@in_march
async def test_a_run_hands_back_and_unread_firings_become_one_and_at_last_end_the_timer():
    model = MockGemini(timer(cron="0 9 * * *"), then="ok")
    talk = Talk(agent_with(model, tools=[Timers("UTC")]))
    await talk.say("go")
    assert now() < 1
    await asyncio.sleep(5 * DAY)
    [update] = responses(await talk.say("hello"), "set_timer")
    assert (len(update["emitted"]), update["next_firing"]) == (1, "2027-03-21T09:00:00+00:00")
    await asyncio.sleep(40 * DAY)
    assert "nobody read" in responses(await talk.say("hello"), "set_timer")[0]["result"]


@in_march
async def test_a_firing_that_the_model_fails_on_does_not_hold_back_the_next():
    model = MockGemini(timer(cron="0 * * * *"), "set", api_error(400), then="ok")
    async with Story("pushed", model, tools=[Timers()]) as story:
        assert len(firings(await story.finish("go", 3.5 * 3600))) == 3


@in_march
async def test_a_schedule_ends_after_a_year():
    model = MockGemini(timer(cron="0 9 1 */6 *"), then="ok")
    async with Story("pushed", model, tools=[Timers("UTC")]) as story:
        events = await story.finish("go", 900 * DAY)
    assert (len(firings(events)), "366" in responses(events, "set_timer")[-1]["result"]) == (3, 1)


@in_march
async def test_firings_count_towards_the_budget():
    model, config = MockGemini(timer(cron="* * * * *"), then="ok"), RunConfig(max_llm_calls=6)
    async with Story("pushed", model, tools=[Timers()], config=config) as story:
        events = await story.finish("go", 3600)
    assert (len(model.requests), len(firings(events))) == (6, 5)


@in_march
async def test_a_conversation_has_twenty_timers_and_an_equal_schedule_is_one_of_them():
    many = [timer(seconds=DAY + number) for number in range(20)]
    hourly = timer(cron="0 * * * *")
    model = MockGemini(hourly, hourly, many, call("list_jobs"), on_job("cancel_job"), then="ok")
    events = await Talk(agent_with(model, tools=[Timers()])).say("go")
    errors = [each["error"] for each in responses(events, "set_timer") if "error" in each]
    assert (len(errors), "20 timers" in errors[0]) == (1, True)
    listed = responses(events, "list_jobs")[0]["jobs"]
    [first] = (job for job in listed if job["args"] == {"note": "Stretch.", "cron": "0 * * * *"})
    assert (len(listed), first["next_firing"]) == (20, "2027-03-15T13:00:00+00:00")
    assert responses(events, "cancel_job")[0]["cancelled"]


@in_march
async def test_a_schedule_that_is_set_again_after_it_has_fired_is_the_same_timer():
    daily = timer(cron="0 9 * * *")
    talk = Talk(agent_with(MockGemini(daily, "ok", daily, "ok"), tools=[Timers("UTC")]))
    await talk.say("go")
    await asyncio.sleep(2 * DAY)
    await talk.say("again")
    assert len(await Jobs().list()) == 1


@in_march
async def test_a_timer_ends_with_its_session():
    talk = Talk(agent_with(MockGemini(timer(cron="0 * * * *"), "ok"), tools=[Timers()]))
    await talk.say("go")
    await talk.runner.session_service.delete_session(app_name="app", **talk.ids)
    assert [job["state"] for job in await Jobs().list()] == ["cancelled"]


async def test_a_reminder_reaches_one_of_two_replicas_with_nobody_connected():
    async def on_turn(conversation, turn):
        heard.put_nowait(turn.text)

    model, heard = MockGemini(timer(seconds=1), "set", "Time to stretch."), asyncio.Queue()
    sessions = InMemorySessionService()
    first, *others = (runner_of(agent_with(model, tools=[Timers()]), sessions) for _ in range(3))
    await Talk(agent_with(model, tools=[Timers()], follow_seconds=0), sessions).say("go")
    async with Harness(others[0], on_turn=on_turn), Harness(others[1], on_turn=on_turn):
        assert await heard.get() == "Time to stretch."
    assert (heard.empty(), len(firings(await stored(first)))) == (True, 1)


@pytest.mark.parametrize("apart", [0.05, 0.15, 0.3])
@virtual_time
async def test_a_firing_just_after_another_sessions_does_not_wait_twice_as_long(apart):
    async def on_turn(conversation, turn):
        heard.append(clock.now())

    model, heard = MockGemini(timer(seconds=5), "set", timer(seconds=5 + apart), then="ok"), []
    began = clock.now()
    async with Harness(runner_of(agent_with(model, tools=[Timers()])), on_turn=on_turn) as harness:
        for _ in range(2):
            conversation = await harness.open(user_id="u")
            await conversation.send("go")
            await conversation.close()
        await asyncio.sleep(10)
    first, second = heard
    assert max(first - 5, second - 5 - apart) - began < 0.7


def with_a_step(place, step):
    """An agent that passes the user's message to `step`, and must wait for its reply."""
    if place == "pipeline":
        return SequentialAgent(name="steps", sub_agents=[step])
    if place == "graph":
        return Workflow(name="graph", edges=[("START", step)])
    tool = {"AgentTool": AgentTool, "background": background, "ask_agent": asker}[place](step)
    name = "ask" if place == "ask_agent" else step.name
    return agent_with(MockGemini(call(name, request="Go."), then="ok"), tools=[tool])


@pytest.mark.parametrize(
    ("place", "kind"),
    [
        *((place, JobAgent) for place in ("AgentTool", "background", "ask_agent")),
        *(("pipeline", JobAgent), ("graph", JobAgent), ("AgentTool", Agent), ("ask_agent", Agent)),
    ],
)
@virtual_time
async def test_a_step_is_refused_a_timer_that_never_ends(place, kind):
    model = MockGemini(timer(cron="0 9 * * *"), then="I cannot.")
    step = kind(name="step", model=model, tools=[Timers("UTC")])
    async with asyncio.timeout(60):
        await Talk(with_a_step(place, step)).say("Remind me daily.")
    assert "talks to the user must set it" in answers(model.requests[-1])["set_timer"]["error"]
    assert not await Jobs().list(function="set_timer")


@pytest.mark.parametrize(
    ("place", "seconds", "is_set"),
    [("AgentTool", 600, True), ("AgentTool", 601, False), ("ask_agent", DAY, True)],
)
@virtual_time
async def test_a_step_waits_for_a_timer_unless_that_holds_up_the_chat(place, seconds, is_set):
    step = JobAgent(
        name="step", model=MockGemini(timer(seconds=seconds), then="ok"), tools=[Timers()]
    )
    await Talk(with_a_step(place, step)).say("Look again later.")
    assert [job["state"] for job in await Jobs().list(function="set_timer")] == ["done"] * is_set
