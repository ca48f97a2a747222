"""Start, wait, check, wait: a plain agent, and a process that the library knows nothing about."""

import asyncio
import subprocess
import sys

from google.adk.agents import Agent
from google.adk.runners import InMemoryRunner

from adk_longrun import WaitTool
from adk_longrun.offline import Reply, Situation, call, choose_model

rollouts: list[subprocess.Popen[bytes]] = []


def start_rollout() -> dict[str, str]:
    """Start rolling out the new release. It takes a few seconds."""
    rollouts.append(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(3)"]))
    return {"state": "running"}


def check_rollout() -> dict[str, str]:
    """Say whether the rollout is running or finished."""
    return {"state": "running" if any(each.poll() is None for each in rollouts) else "finished"}


def rules(now: Situation) -> Reply:
    if now.said:
        return call("start_rollout")
    if now.news[0].name == "wait":
        return [now.news[0].response["message"], call("check_rollout")]
    if now.news[0].response["state"] == "running":
        return call("wait", seconds=2, reason="the rollout is still running")
    return "The rollout has finished."


async def main() -> None:
    agent = Agent(
        name="release_agent",
        model=choose_model(rules),
        instruction="Start the rollout, then wait and check until it has finished.",
        tools=[start_rollout, check_rollout, WaitTool(max_seconds=10)],
    )
    await InMemoryRunner(agent).run_debug("Roll out the release", verbose=True)


if __name__ == "__main__":
    asyncio.run(main())
