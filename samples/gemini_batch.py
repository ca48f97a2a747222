"""A Gemini batch as a job, through google-genai.

With no GOOGLE_API_KEY it talks to a mock on loopback. It has never been run against Gemini itself.
"""

import asyncio
import os

from google import genai
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool
from google.genai import types
from stand_ins import gemini, serving

from adk_longrun import Job, JobAgent, JobError, long_running
from adk_longrun.offline import Reply, Situation, call, choose_model

HAS_KEY = bool(os.environ.get("GOOGLE_API_KEY"))
MODEL = os.environ.get("MODEL_NAME") or "gemini-3.8-flash"


def submit(prompts: list[str]) -> str:
    requests = [types.InlinedRequest(contents=prompt) for prompt in prompts]
    with genai.Client() as client:
        return str(client.batches.create(model=MODEL, src=requests).name)


def cancel(name: str) -> None:
    with genai.Client() as client:
        client.batches.cancel(name=name)


def answers_if_ready(name: str) -> list[str | None] | None:
    with genai.Client() as client:
        batch = client.batches.get(name=name)
    if not batch.done:
        return None
    if not batch.dest or not batch.dest.inlined_responses:
        raise JobError(f"The batch ended as {batch.state}, with no answers.")
    return [each.response.text if each.response else None for each in batch.dest.inlined_responses]


@long_running(restartable=True, expected_seconds=3600)
async def answer_in_bulk(prompts: list[str], job: Job) -> list[str | None]:
    """Have many prompts answered cheaply. It can take hours."""
    # Making a batch takes no idempotency key, so a crash must not make a second one.
    name = await job.step("submit", submit, prompts, undo=cancel, repeat=False)
    answers: list[str | None] = await job.poll(answers_if_ready, name, every=60 if HAS_KEY else 1)
    return answers


def rules(now: Situation) -> Reply:
    if now.said:
        return call("answer_in_bulk", prompts=["Name a colour.", "Name a bird."])
    job = now.news[-1].response
    return f"The batch is {job['status']}. {job.get('result') or job.get('error') or ''}"


async def main() -> None:
    tool = LongRunningFunctionTool(func=answer_in_bulk)
    agent = JobAgent(name="batcher", model=choose_model(rules), tools=[tool])
    async with serving(gemini.app) as mock:
        if not HAS_KEY:
            print("There is no GOOGLE_API_KEY, so the batch goes to a mock, not to Gemini.")
            os.environ.update(GOOGLE_API_KEY="mock", GOOGLE_GEMINI_BASE_URL=mock)
            os.environ.update(GOOGLE_GENAI_USE_ENTERPRISE="false")
        await InMemoryRunner(agent).run_debug("In bulk, name a colour and name a bird.")


if __name__ == "__main__":
    asyncio.run(main())
