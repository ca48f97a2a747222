"""A worker: how soon its result reaches the model, and what it costs while idle."""

import os
import random
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import psycopg
from google.adk.agents import Agent
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool

from adk_longrun.testing import call

from . import latency
from .apart import on_each_store, postgres
from .common import drain, median_ms, message, new_session, real_client, row, spread
from .model_calls import blind_wait

WORKERS = Path(__file__).with_name("workers")
SAMPLES = 40
IDLE_SECONDS = 20


@contextmanager
def worker(*options, agents=WORKERS):
    command = [Path(sys.executable).with_name("adk-longrun"), "worker", agents, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert b"is ready" in process.stdout.readline()
            yield psutil.Process(process.pid)
        finally:
            process.terminate()
            process.communicate()


async def lateness():
    sys.path.insert(0, str(WORKERS))
    from timed_agent.agent import root_agent

    chance, stamps, late, floor = random.Random(7), latency.stamps, [], []

    def decide(request):
        reply = latency.decide(request)
        is_job = len(request.contents) == 1 and reply.function_call.name == "work"
        return call("work", seconds=chance.uniform(0.15, 0.3)) if is_job else reply

    os.environ["LONGRUN_ENQUEUE_ONLY"] = "true"
    with worker(), real_client(decide) as model:
        ours = InMemoryRunner(root_agent.clone({"model": model}))
        tools = [LongRunningFunctionTool(latency.ticket)]
        stock = InMemoryRunner(Agent(name="agent", model=model, tools=tools))
        for _ in range(SAMPLES + 1):
            events = await drain(ours, (await new_session(ours)).id, message("go"))
            *_, last = (each for event in events for each in event.get_function_responses())
            late.append(stamps["request"] - last.response["result"])
            await latency.bare(stock, await new_session(stock))
            floor.append(stamps["request"] - stamps["end"])
    return late[1:], floor[1:]


def result():
    chance, rows = random.Random(7), []
    lengths = [chance.uniform(1, 60) for _ in range(100)]
    blind = median_ms([blind_wait(seconds, 5).last_call_at - seconds for seconds in lengths])
    for store, (late, floor) in on_each_store("worker.lateness"):
        ratio, sooner = median_ms(late) / median_ms(floor), blind / median_ms(late)
        measure = f"Job's end on a worker to model request, {store}"
        text = f"{spread(late)}; (c) {spread(floor)}: {ratio:.2f}x; {sooner:.0f}x sooner than (a)"
        if store == "SQLite":  # It has no notifications, so it is polled.
            rows.append(row(measure, text, "25x sooner", sooner >= 25))
        else:
            rows.append(row(measure, text, "2x; 25x sooner", ratio <= 2 and sooner >= 25))
    return rows


def idle():
    with postgres() as server:
        os.environ["LONGRUN_DATABASE_URL"] = server.url
        with psycopg.connect(server.url, autocommit=True) as connection:
            connection.execute("ALTER SYSTEM SET log_statement = 'all'")
            connection.execute("SELECT pg_reload_conf()")

        def totals():
            log = (server.folder / "log").read_text()
            statements = log.count("LOG:  statement: ") + log.count("LOG:  execute ")
            frames = len(re.findall(r": (BEGIN|COMMIT|ROLLBACK)", log))
            return statements - frames, frames, sum(process.cpu_times()[:2])

        with worker() as process:
            time.sleep(5)  # So that its start-up is over.
            before = totals()
            time.sleep(IDLE_SECONDS)
            rate, frames, share = (
                (b - a) / IDLE_SECONDS for a, b in zip(before, totals(), strict=True)
            )
    return [
        row(
            "An idle worker with 30 functions, PostgreSQL",
            f"{rate:.1f} queries/s, plus {frames:.1f} BEGINs and COMMITs; {share:.1%} of a core",
            "10/s, 2%",
            rate <= 10 and share <= 0.02,
        )
    ]
