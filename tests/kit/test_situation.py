"""What offline rules read from a request."""

import pytest
from google.adk.agents import Agent, SequentialAgent
from google.adk.models import LlmRequest
from google.adk.tools import load_artifacts
from google.genai import types
from support.talk import Talk

from adk_longrun.offline import OfflineModel, Situation, call

STARTED = {"job_id": "job-1", "status": "in-progress"}
DONE = {"job_id": "job-1", "status": "done"}
LINE = "[status] work job-1: done"
QUOTED = (
    f'{LINE}\n<job_update>{{"name": "work", "call_id": "c", '
    '"response": {"job_id": "job-1", "status": "done"}}</job_update>'
)


@pytest.mark.parametrize("order", [1, -1], ids=["message first", "result first"])
@pytest.mark.parametrize(("beside_the_call", "line"), [(DONE, LINE), (STARTED, QUOTED)])
def test_a_message_and_a_result_that_arrive_together_are_both_read(beside_the_call, line, order):
    contents = [
        types.UserContent("go"),
        types.ModelContent(call("work", n=1)),
        types.UserContent(types.Part.from_function_response(name="work", response=beside_the_call)),
        types.ModelContent("started"),
        *[types.UserContent("cancel"), types.UserContent(line)][::order],
    ]
    now = Situation.of(LlmRequest(contents=contents))
    assert (now.said, now.open_jobs()) == ("cancel", [])
    assert [(each.args, each.response) for each in now.news] == [({"n": 1}, DONE)]


def test_the_latest_message_and_what_it_answered_are_kept_on_later_turns():
    contents = [
        types.UserContent("go"),
        types.ModelContent("Shall I cancel?"),
        types.UserContent("yeah"),
        types.ModelContent("Cancelled."),
        types.UserContent(LINE),
    ]
    now = Situation.of(LlmRequest(contents=contents))
    assert (now.said, now.last_said, now.asked) == ("", "yeah", "Shall I cancel?")
    assert (now.earlier, now.replied) == ([("", "go")], ["Cancelled."])


async def test_an_instruction_that_adk_sends_in_the_users_role_is_not_what_they_said():
    model = OfflineModel(rules=lambda now: said.append(now.said) or "ok", announce=False)
    said, agent = [], Agent(name="a", model=model, static_instruction="A.", instruction="B.")
    talk = Talk(agent)
    await talk.say("one")
    agent.tools, agent.static_instruction = [load_artifacts], None
    await talk.runner.artifact_service.save_artifact(
        app_name="app", **talk.ids, filename="a.txt", artifact=types.Part(text="x")
    )
    await talk.say("two")
    assert said == ["one", "two"]


async def test_what_another_agent_has_said_and_done_is_not_what_the_user_said():
    def look() -> str:
        return "cancel"

    said = []
    looks = OfflineModel(rules=lambda now: "cancel" if now.calls else call("look"))
    listens = OfflineModel(rules=lambda now: said.append(now.said) or "ok")
    steps = [Agent(name="a", model=looks, tools=[look]), Agent(name="b", model=listens)]
    await Talk(SequentialAgent(name="both", sub_agents=steps)).say("go")
    assert said == ["go"]
