"""From `kill -9` of a worker to the first line of the job's rerun."""

import time
from pathlib import Path

from tests.support.faults import ENQUEUE_ONLY, ask, runs, worker
from tests.support.processes import Processes, until

from .apart import on_each_store
from .common import row

SAMPLES = 2


def takeover(has_survivor):
    Path("release").unlink(missing_ok=True)
    before = len(runs())
    with Processes(Path.cwd()) as processes:
        doomed = worker(processes).shows("is ready")
        agent = ask(processes, ["again", "job", -1], session=f"s{before}", **ENQUEUE_ONLY)
        until(lambda: len(runs()) == before + 1)
        if has_survivor:
            worker(processes).shows("is ready")
        killed_at = time.time()
        doomed.kill()
        if not has_survivor:
            worker(processes, cold=True)  # Its imports are part of the wait.
        until(lambda: len(runs()) == before + 2)
        Path("release").touch()
        agent.finish()
    return runs()[-1][2] - killed_at


def measure():
    return [max(takeover(has) for _ in range(SAMPLES)) for has in (True, False)]


def run():
    return [
        row(
            f"Takeover after `kill -9`, {store}",
            f"{survivor:.1f} s to a survivor; {fresh:.1f} s to a worker started then",
            "5 s",
            max(survivor, fresh) <= 5,
        )
        for store, (survivor, fresh) in on_each_store("takeover.measure")
    ]
