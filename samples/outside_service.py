"""A job that a vendor runs: submit once, poll, and let a signed webhook make the poll check now.

It needs the `standardwebhooks` package. The vendor is a stand-in on loopback.
"""

import asyncio
from contextlib import suppress

import httpx
from fastapi import FastAPI, HTTPException, Request
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool
from stand_ins import serving, vendor
from standardwebhooks import Webhook, WebhookVerificationError

from adk_longrun import Job, JobAgent, JobError, JobNotFound, Jobs, long_running
from adk_longrun.offline import Reply, Situation, call, choose_model

api = httpx.AsyncClient()
app = FastAPI()


async def submit(prompt: str, key: str) -> str:
    """The key makes a repeat harmless, should a crash cut this step off."""
    order = {"prompt": prompt, "webhook": f"{app.state.url}/webhooks/video"}
    return str((await api.put(f"/videos/{key}", json=order)).raise_for_status().json()["id"])


async def cancel(video_id: str) -> None:
    (await api.delete(f"/videos/{video_id}")).raise_for_status()


async def file_if_ready(video_id: str) -> str | None:
    video = (await api.get(f"/videos/{video_id}")).raise_for_status().json()
    if video["state"] not in ("rendering", "ready"):
        raise JobError(f"The vendor says that the video is {video['state']}.")
    return str(video["file"]) if video["state"] == "ready" else None


@long_running(restartable=True, check_ins=None)
async def make_video(prompt: str, job: Job) -> dict[str, str]:
    """Have a video made from a prompt."""
    video_id = await job.step("submit", submit, prompt, job.id, retries=3, undo=cancel)
    return {"file": await job.poll(file_if_ready, video_id, every=600)}


@app.post("/webhooks/video", status_code=204)
async def on_webhook(request: Request) -> None:
    try:
        event = Webhook(vendor.SECRET).verify(await request.body(), dict(request.headers))
    except (WebhookVerificationError, ValueError):
        raise HTTPException(401, "The signature is wrong.") from None
    print("A signed webhook has come.")
    with suppress(JobNotFound):
        await Jobs().signal(event["id"])


def rules(now: Situation) -> Reply:
    if now.said:
        return call("make_video", prompt=now.said)
    job = now.news[-1].response
    return f"The video is {job['status']}. {job.get('result') or job.get('error') or ''}"


async def main() -> None:
    tool = LongRunningFunctionTool(func=make_video)
    agent = JobAgent(name="studio", model=choose_model(rules), tools=[tool])
    async with serving(vendor.app) as api.base_url, serving(app) as app.state.url:
        await InMemoryRunner(agent).run_debug("Make a video of a sunrise")


if __name__ == "__main__":
    asyncio.run(main())
