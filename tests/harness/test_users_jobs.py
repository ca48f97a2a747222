"""What a conversation lets its user see of their jobs, and do to them."""

import asyncio
from contextlib import aclosing

import pytest
from support.talk import agent_with, runner_of, sleeper

from adk_longrun import Harness, InvalidAnswer, Job, JobNotFound, JobRefused, long_running
from adk_longrun.testing import MockGemini, call, virtual_time


async def first_question(conversation):
    async with aclosing(conversation.events()) as items:
        async for item in items:
            if isinstance(item, dict) and "question_id" in item:
                return item["job_id"], item["question_id"]
    raise AssertionError("The stream has ended.")


def asking(operator_only):
    @long_running(restartable=True, check_ins=None, name=f"publish-{operator_only}")
    async def publish(job: Job) -> str:
        return await job.ask("Publish?", choices=["yes", "no"], operator_only=operator_only)

    return runner_of(agent_with(MockGemini(call("publish"), then="ok"), publish))


@virtual_time
async def test_only_a_jobs_own_conversation_answers_or_cancels_it():
    async with Harness(asking(operator_only=False)) as harness:
        ada = await harness.open(user_id="ada")
        lin = await harness.open(user_id="lin")
        await ada.send("go")
        job_id, question_id = await first_question(ada)
        with pytest.raises(JobNotFound):
            await lin.resolve(job_id, "yes", question_id)
        with pytest.raises(JobNotFound):
            await lin.cancel(job_id)
        with pytest.raises(InvalidAnswer):
            await ada.resolve(job_id, "perhaps", question_id)
        await ada.resolve(job_id, "yes", question_id)
        await asyncio.sleep(5)
        job = await ada.cancel(job_id)
        assert (job["status"], job["result"]) == ("done", "yes")


@virtual_time
async def test_a_user_cannot_answer_for_an_operator_but_can_cancel():
    async with Harness(asking(operator_only=True)) as harness:
        ada = await harness.open(user_id="ada")
        await ada.send("go")
        job_id, question_id = await first_question(ada)
        with pytest.raises(JobRefused):
            await ada.resolve(job_id, "yes", question_id)
        assert (await ada.cancel(job_id))["cancelled_by"] == "user"


@virtual_time
async def test_a_busy_job_does_not_hide_another_from_a_slow_reader():
    calls = [call("work", seconds=100, reports=True, label=label) for label in "ab"]
    agent = agent_with(MockGemini(calls, then="ok"), sleeper(milestones=()))
    labels = []
    async with Harness(runner_of(agent)) as harness:
        conversation = await harness.open(user_id="ada")
        await conversation.send("go")
        async with aclosing(conversation.events()) as items:
            while len(labels) < 6:
                if isinstance(item := await anext(items), dict):
                    labels.append(item["args"]["label"])
                    await asyncio.sleep(3)
    assert sorted(labels) == list("aaabbb")
