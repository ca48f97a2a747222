"""What a rewind takes out of a conversation comes again."""

import asyncio
from itertools import chain

import pytest
from google.adk.events import get_active_events
from support.story import Story
from support.talk import Talk, agent_with, emitted, finals

from adk_longrun import Job, Timers, long_running
from adk_longrun.testing import MockGemini, call, virtual_time


async def rewind_to(talk, message):
    [event] = [e for e in await talk.stored() if e.content and e.content.parts[0].text == message]
    await talk.runner.rewind_async(**talk.ids, rewind_before_invocation_id=event.invocation_id)


async def found(talk, name):
    return list(chain(*emitted(get_active_events(await talk.stored()), name)))


@virtual_time
async def test_a_reminder_comes_again_with_its_note(way):
    model = MockGemini(call("set_timer", note="Stretch.", seconds=60), "set", then="ok")
    async with Story(way, model, tools=[Timers()]) as story:
        await story.say("go")
        await story.say("hello")
        await story.finish("and?")
        [delivery] = [each for each in await story.stored() if finals([each], "set_timer")]
        await story.runner.rewind_async(
            **story.ids, rewind_before_invocation_id=delivery.invocation_id
        )
        await story.finish("once more")
        assert [each["note"] for each in await found(story, "set_timer")] == ["Stretch."]
    assert model.responses()[0]["emitted"][0]["note"] == "Stretch."


@pytest.mark.parametrize("lasts", [0, 3600], ids=["ended", "open"])
@pytest.mark.parametrize("rewinds", [1, 2])
@virtual_time
async def test_each_rewound_finding_comes_again_once(lasts, rewinds):
    @long_running(check_ins=None)
    async def watch(job: Job):
        for number in range(4):
            await asyncio.sleep(100)
            job.emit(number)
        await asyncio.sleep(lasts)

    talk = Talk(agent_with(MockGemini(call("watch"), then="ok"), watch, follow_seconds=0))
    await talk.say("go")
    await asyncio.sleep(10)
    for number in range(4):
        await asyncio.sleep(100)
        await talk.say(f"look {number}")
    for message, again in [("look 1", "again"), ("again", "once more")][:rewinds]:
        await rewind_to(talk, message)
        await talk.say(again)
    await talk.say("anything else?")
    assert await found(talk, "watch") == [0, 1, 2, 3]


@virtual_time
async def test_only_the_last_of_a_schedules_rewound_firings_comes_again():
    model = MockGemini(call("set_timer", note="Stretch.", cron="0 * * * *"), then="ok")
    talk = Talk(agent_with(model, tools=[Timers()], follow_seconds=0))
    await talk.say("go")
    for number in range(3):
        await asyncio.sleep(3600)
        await talk.say(f"look {number}")
    before = await found(talk, "set_timer")
    await rewind_to(talk, "look 0")
    await talk.say("again")
    assert (len(before), await found(talk, "set_timer")) == (3, before[-1:])
