"""What a silent job costs on default options, before and after its usual time is known."""

import asyncio
import random

from google.adk.runners import InMemoryRunner

from adk_longrun import JobAgent, long_running
from adk_longrun.offline import Situation
from adk_longrun.testing import call, virtual_time

from .common import Forgetful, drain, message, new_session, row

LENGTHS = (20, 600, 7200)


@long_running
async def quiet(seconds: float) -> None:
    await asyncio.sleep(seconds)


@virtual_time
async def last_runs(lengths):
    """Run a job of each length in turn. Gives each one's model calls, and its check-ins' ages."""
    loop = asyncio.get_running_loop()
    requests = []

    def decide(request):
        now = Situation.of(request)
        requests.append((loop.time(), any("check_in" in each.response for each in now.news)))
        return "Noted." if requests[1:] else call("quiet", seconds=float(now.said))

    runner = InMemoryRunner(JobAgent(name="agent", model=Forgetful(decide), tools=[quiet]))
    runs = []
    for seconds in lengths:
        requests.clear()
        await drain(runner, (await new_session(runner)).id, message(str(seconds)))
        ages = [at - requests[0][0] for at, is_check_in in requests if is_check_in]
        runs.append((len(requests), ages))
    return runs


def run():
    series = [last_runs([seconds] * 4) for seconds in LENGTHS]
    first = [runs[0][0] for runs in series]
    fourth = [runs[-1][0] for runs in series]
    noticed = last_runs([5, 5, 5, 60])[-1][1][0]
    chance = random.Random(1)
    varied = last_runs([chance.uniform(40, 120) for _ in range(1000)])
    checked = sum(bool(ages) for _, ages in varied)
    measure = "Model calls for a silent job of 20 s; 10 min; 2 h, "
    return [
        row(measure + "at its usual time", "; ".join(map(str, fourth)), "3", max(fourth) <= 3),
        row(
            measure + "on its first ever run",
            "; ".join(map(str, first)),
            "3; 5; 7",
            all(calls <= most for calls, most in zip(first, (3, 5, 7), strict=True)),
        ),
        row("A 5-second job that hangs is noticed", f"at {noticed:.0f} s", "15 s", noticed <= 15),
        row(
            "Of 1,000 healthy runs of 40 to 120 s, those with a check-in",
            str(checked),
            "under 50",
            checked < 50,
        ),
    ]
