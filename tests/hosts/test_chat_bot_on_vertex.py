"""samples/chat_bot.py with ADK's real Vertex AI session service, on loopback."""

import re

import pytest
from chat_bot import Bot
from stand_ins.slack import APP_TOKEN, serving_slack
from support.talk import agent_with, runner_of, sleeper
from support.vertex import vertex_sessions

from adk_longrun.offline import Situation
from adk_longrun.testing import MockGemini, call


@pytest.fixture
def no_real_models():
    """In place of the kit's guard, which refuses any Vertex client. This one is on loopback."""


def keep_state(backend):
    """Apply each event's change to its session's state, as the real service does."""
    answer = backend.answer

    def answer_and_apply(path, query, body):
        if delta := body.get("actions", {}).get("state_delta"):
            session = backend.sessions[re.search(r"/sessions/([\w-]+)", path)[1]]
            session.setdefault("sessionState", {}).update(delta)
        return answer(path, query, body)

    backend.answer = answer_and_apply


async def test_two_users_in_a_thread_with_a_dot_in_its_id_each_get_their_result():
    def reply(request):
        now = Situation.of(request)
        if now.said:
            return call("work", seconds=1, label=now.said)
        result = now.calls[-1].response.get("result")
        return f"Done: {result['label']}" if result else "Started."

    with vertex_sessions() as (service, backend):
        keep_state(backend)
        runner = runner_of(agent_with(MockGemini(then=reply), sleeper()), service)
        async with serving_slack() as slack, Bot(runner, slack.client()).connected(APP_TOKEN):
            thread = await slack.write("ada", "@bot sales")
            await slack.write("lin", "@bot hiring", thread)
            results = [await slack.shows(f"Done: {topic}") for topic in ("sales", "hiring")]
    assert [post.thread for post in results] == [thread, thread]
    assert len(backend.sessions) == 2
    assert all(re.fullmatch("[a-z][a-z0-9-]{0,61}[a-z0-9]", each) for each in backend.sessions)
