"""What someone on call does: the commands, workers, and telemetry."""

import asyncio
import json
import os
import re
import sys
import threading
from pathlib import Path

import pytest
from support.commands import command
from support.faults import ENQUEUE_ONLY, ask, install, runs, worker
from support.jobs import durable, ended, reaches, start
from support.postgres import pgbouncer
from support.processes import until
from support.serving import eventually

from adk_longrun import Job, JobError, Jobs, _engine, long_running


async def test_a_stuck_job_is_found_explained_and_retried_from_the_command_line():
    outages = ["The vendor is down.\x1b[2J"]

    async def upload():
        if outages:
            raise JobError(outages.pop())

    @long_running(restartable=True, name="publish")
    async def publish(title: str, job: Job):
        job.log("rendering")
        await job.step("render", str)
        await job.step("upload", upload)
        return {"url": "here"}

    @long_running(concurrency=1)
    async def hog():
        await asyncio.Future()

    failed = (await ended(publish, user="alice", title="[red]Cats"))["job_id"]
    await reaches(holder := await start(hog, user="bob"), "running")
    await start(hog, user="carol")
    [_, row] = (await command("jobs", "--state", "failed", "--newer-than", "1h")).splitlines()
    assert re.match(
        rf"{failed} +publish +failed.*alice +title=\[red\]Cats +The vendor is down", row
    )
    assert f"Behind {holder}." in await command("jobs", "--user", "carol")
    assert failed not in await command("jobs", "--older-than", "1h")
    assert "give an age" in await command("jobs", "--older-than", "old", code=2)

    shown = await command("show", failed)
    assert re.search(
        r"(?s)worker +\w+ \(agent on.*render: done.*upload: failed.*log +rendering", shown
    )
    assert "\x1b" not in row + shown
    [process] = json.loads(await command("workers", "--json"))
    assert (process["pid"], process["jobs"]) == (os.getpid(), [holder])

    again = (await command("retry", failed)).split()[0]
    await reaches(again, "done")
    assert '{"url": "here"}' in await command("jobs", "--function", "publish")
    assert "Only a failed job" in await command("retry", holder, code=1)
    assert "Deleted 0 jobs" in await command("prune", "--older-than", "0")
    assert "Deleted 2 jobs" in await command("prune", "--older-than", "0", "--abandoned")
    assert "Deleted 1 job." in await command("erase", "--app", "app", "--user", "bob")
    [left] = await Jobs().list()
    await reaches(left["job_id"], "running")


async def test_a_cut_off_step_that_must_not_repeat_is_retried_only_by_force():
    charges = []

    async def charge():
        charges.append("card")
        if len(charges) == 1:
            await asyncio.Future()

    @durable
    async def pay(job: Job):
        await job.step("charge", charge, repeat=False)

    job_id = await start(pay)
    await eventually(lambda: charges)
    await asyncio.to_thread(_engine.close)
    await (await _engine.get()).serve()
    await reaches(job_id, "failed")
    refusal = await command("retry", job_id, code=1)
    assert re.search(r"'charge' was cut off.*--force", refusal)
    assert (len(charges), "retried_as" in await Jobs().get(job_id)) == (1, False)
    await reaches((await command("retry", job_id, "--force")).split()[0], "done")
    assert len(charges) == 2


@pytest.mark.parametrize("depth", [201, 30_000])
async def test_an_answer_that_is_nested_too_deeply_is_a_plain_error(depth):
    @durable
    async def asks(job: Job):
        return await job.ask("What?")

    await reaches(job_id := await start(asks), "pending")
    nested, code = "[" * depth + "]" * depth, 2 if depth == 30_000 else 1
    output = await command("resolve", job_id, "--json", nested, code=code)
    assert output.splitlines()[-1].startswith("Error:")
    assert len(output) < 500
    await command("resolve", job_id, "--json", deepest := "[" * 200 + "]" * 200)
    assert (await reaches(job_id, "done"))["result"] == json.loads(deepest)


async def test_a_body_that_ignores_a_cancel_is_named_with_the_process_to_restart(
    monkeypatch, caplog
):
    released = threading.Event()

    @long_running(concurrency=1)
    def crunch_the_numbers():
        released.wait()

    try:
        await reaches(hung := await start(crunch_the_numbers, user="bob"), "running")
        behind = [await start(crunch_the_numbers, user=user) for user in ("carol", "dan")]
        assert "Quiet" not in await command("jobs")
        monkeypatch.setattr("adk_longrun._cli.look._QUIET_SECONDS", 0.1)
        await asyncio.sleep(0.2)
        monkeypatch.setenv("TTY_COMPATIBLE", "1")
        monkeypatch.setenv("COLUMNS", "80")
        narrow = await command("jobs", "--state", "queued", "--state", "running", "--app", "app")
        assert re.search(rf"{hung} +crunch_the_numbers, running, 0%.*\n +Quiet for \d+ s", narrow)
        assert " ".join(narrow.split()).count(f"1 at once (concurrency). Behind {hung}.") == 2

        assert "job-x" in await command("cancel", behind[0], "job-x", code=1)
        assert (await Jobs().get(behind[0]))["state"] == "queued"
        said = await command("cancel", hung, behind[0])
        assert (said.count("is cancelled."), said.count("has not stopped")) == (2, 1)
        assert f"pid {os.getpid()})" in said
        assert "Deleted 1 job." in await command("erase", "--app", "app", "--user", "bob")
        assert f"The body of {hung} has not stopped" in caplog.text
    finally:
        released.set()
    await reaches(behind[1], "done")


async def test_a_command_creates_no_database_for_a_mistyped_name(postgres, monkeypatch):
    monkeypatch.setenv("LONGRUN_DATABASE_URL", postgres.url.rpartition("/")[0] + "/jbos")
    for args, code in ((["jobs"], 0), (["prune"], 1), (["jobs"], 0)):
        said = await command(*args, code=code)
        assert (
            f"There is no job store at postgresql://longrun:***@127.0.0.1:{postgres.port}" in said
        )


def test_a_worker_takes_no_more_than_its_max_jobs_and_prints_its_transitions(processes):
    small = worker(processes, "--max-jobs", "2").shows("is ready")
    agent = ask(processes, *(["again", label, 0.3] for label in "abcdef"), **ENQUEUE_ONLY)
    assert "faulty.agent.again" not in agent.finish()
    steps = sorted([(at, 1) for *_, at in runs()] + [(at, -1) for *_, at in runs("ended")])
    assert max(sum(step for _, step in steps[: n + 1]) for n in range(len(steps))) == 2
    assert len(runs()) == 6
    small.shows("faulty.agent.again done", 6)


def test_a_job_moves_between_workers_behind_pgbouncer(processes, postgres_server, monkeypatch):
    with pgbouncer(postgres_server) as url:
        monkeypatch.setenv("LONGRUN_DATABASE_URL", url)
        doomed = worker(processes)
        agent = ask(processes, ["again", "a", -1], **ENQUEUE_ONLY)
        until(runs)
        doomed.kill()
        Path("release").touch()
        worker(processes)
        assert '"result": "a"' in agent.finish()


TRACED = """
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

def to(name):
    return {"out": open(name, "a"), "formatter": lambda each: each.to_json(indent=None) + "\\n"}

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(**to("spans"))))
reader = PeriodicExportingMetricReader(ConsoleMetricExporter(**to("metrics")), 100)
metrics.set_meter_provider(MeterProvider([reader]))
"""


def open_jobs():
    """The gauge's last value for each state."""
    text = Path("metrics").read_text() if Path("metrics").exists() else ""
    found = re.findall(r'"longrun.job.state": "(queued|running|pending)"}[^{]*"value": (\d+)', text)
    return {state: int(count) for state, count in found}


async def test_a_workers_spans_join_the_calls_trace_and_hold_no_arguments(processes):
    source = install() / "agent.py"
    source.write_text(source.read_text().replace("def note(", f"{TRACED}\ndef note(", 1))
    follow = "from google.adk.runners import InMemoryRunner as R; from faulty.agent import *\n"
    follow += """asyncio.run(R(root_agent).run_debug('[["staged", "classified", 0.2]]'))"""
    agent = processes.start(
        sys.executable, "-c", follow, PYTHONPATH=str(source.parents[1]), **ENQUEUE_ONLY
    )
    until(lambda: open_jobs() == {"queued": 1}, 30)  # No worker is up yet.
    assert "No running process has it." in await command("jobs")
    worker(processes)
    until(lambda: runs("step") and open_jobs().get("queued") == 0)
    [job] = await Jobs().list()
    await reaches(job["job_id"], "pending")
    await Jobs().resolve(job["job_id"], "yes")
    agent.finish()

    spans = [json.loads(line) for line in Path("spans").read_text().splitlines()]
    [call] = [each for each in spans if each["name"] == "execute_tool staged"]
    ours = [each for each in spans if re.match("job |step ", each["name"])]
    assert [each["name"] for each in ours] == [
        "step first",
        "job staged",
        "step second",
        "job staged",
    ]
    assert {each["context"]["trace_id"] for each in ours} == {call["context"]["trace_id"]}
    assert [each["parent_id"] for each in ours[:2]] == [
        each["context"]["span_id"] for each in (ours[1], call)
    ]
    links = [link["context"]["span_id"] for each in spans for link in each["links"]]
    assert set(links) == {call["context"]["span_id"]}
    names = ("jobs.open", "jobs.ended", "job.queue_time", "job.run_time", "job.delivery_lag")
    until(lambda: all(f"longrun.{name}" in Path("metrics").read_text() for name in names), 20)
    assert "classified" not in str(ours) + Path("metrics").read_text()
