"""The peer's side of `peer.py`. It runs in the peer's own environment."""

import asyncio
import os
import sys
import time

from pydantic_ai import Agent
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai_harness import BackgroundTools

provider = GoogleProvider(base_url=os.environ["GOOGLE_GEMINI_BASE_URL"])
agent = Agent(GoogleModel("gemini-3.8-flash", provider=provider), capabilities=[BackgroundTools()])
ends = []


@agent.tool_plain(metadata={"background": True})
async def work() -> dict:
    """Do the work."""
    await asyncio.sleep(0.15)
    ends.append(time.perf_counter())
    return {"rows": 10}


async def main():
    while await asyncio.to_thread(sys.stdin.readline):
        await agent.run("go")
        print(ends.pop(), flush=True)


asyncio.run(main())
