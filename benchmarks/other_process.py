"""From a job's end on a worker to the model's request, beside a blind wait of 5 seconds."""

import asyncio
import logging
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from google.adk.runners import InMemoryRunner

from adk_longrun.testing import call
from tests.support.postgres import Postgres

from .common import drain, median_ms, message, new_session, real_client, row, spread
from .model_calls import blind_wait

WORKERS = Path(__file__).with_name("workers")
SAMPLES = 60


def measure(database):
    sys.path.insert(0, str(WORKERS))
    from timed_agent.agent import root_agent

    chance, late = random.Random(7), []

    def decide(request):
        if len(request.contents) == 1:
            return call("work", seconds=chance.uniform(0.2, 0.7))
        if ended := request.contents[2].parts[0].function_response.response.get("result"):
            late.append(time.time() - ended)
        return "ok"

    async def converse(model):
        runner = InMemoryRunner(root_agent.clone({"model": model}))
        for _ in range(SAMPLES):
            await drain(runner, (await new_session(runner)).id, message("go"))

    command = [Path(sys.executable).with_name("adk-longrun"), "worker", WORKERS]
    os.environ["LONGRUN_ENQUEUE_ONLY"] = "true"
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL) as worker,
        real_client(decide) as model,
    ):
        try:
            asyncio.run(converse(model))
        finally:
            worker.terminate()
    lengths = [chance.uniform(1, 60) for _ in range(SAMPLES * 5)]
    blind = [blind_wait(seconds, 5).last_call_at - seconds for seconds in lengths]
    ratio = median_ms(blind) / median_ms(late)
    result = f"{spread(late)}; (a) at 5 s {median_ms(blind):.0f} ms: {ratio:.0f}x sooner"
    return [row(f"The same from a worker, {database}", result, "25x", ratio >= 25)]


def sqlite():
    return measure("SQLite")


def postgresql():
    if not (initdb := shutil.which("initdb", path=Postgres.search_path())):
        return [row("The same from a worker, PostgreSQL", "not run: no initdb", "25x", False)]
    with Postgres(initdb) as server:
        os.environ["LONGRUN_DATABASE_URL"] = server.url
        logging.getLogger("adk_longrun").disabled = True  # It would report the server's end.
        return measure("PostgreSQL")
