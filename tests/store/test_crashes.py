"""Real processes, killed."""

import os
import signal
import sys
from pathlib import Path

from support.builds import LINGERING, configure, lingering_pids
from support.faults import ENQUEUE_ONLY, ask, freeze, install, runs, worker
from support.postgres import PASSWORD
from support.processes import is_running, until


def test_after_a_kill_at_50_percent_a_question_is_seen_and_one_file_and_one_result_arrive(
    processes,
):
    command = ["adk", "run", processes.agents() / "export_agent", "--session_id", "s"]
    processes.start(*command, "Export my data to CSV").shows("is at 50%").kill()
    assert not list(Path("exports").glob("*.csv"))
    output = processes.run(*command, "How is it going?", "--jsonl", EXPORT_ROWS_PER_SECOND="9000")
    assert '"name": "check_job"' in output
    assert output.count('"message": "Finished."') == 1
    [file] = Path("exports").iterdir()
    assert len(file.read_bytes().splitlines()) == processes.jobs()[0]["result"]["rows"] + 1
    assert '"status": "done"' not in processes.run(*command, "Thanks", "--jsonl")


def test_only_a_restartable_job_runs_again_even_after_an_edit(processes, each_database):
    first = ask(processes, ["again", "a", -1], ["once", "b", -1])
    until(lambda: len(runs()) == 2)
    first.kill()
    source = install() / "agent.py"
    source.write_text(source.read_text().replace("return label", "return label.upper()"))
    Path("release").touch()
    output = ask(processes).finish()
    assert sorted(label for label, *_ in runs()) == ["a", "a", "b"]
    assert ('"result": "A"' in output, "was interrupted" in output) == (True, True)


def test_a_job_that_kills_its_process_is_run_three_times(processes):
    ask(processes, ["fatal", "x", 0]).finish(9)
    for _ in range(2):
        ask(processes).finish(9)
    assert "interrupted 3 times" in ask(processes).finish()
    assert len(runs()) == 3


def test_processes_on_one_store_leave_each_others_live_and_queued_jobs_alone(processes):
    first = ask(processes, *(["limited", label, -1] for label in "abc"))
    until(lambda: len(runs()) == 2)
    second = ask(processes, ["limited", "d", 0], ["again", "e", 0], session="other")
    second.shows('"state": "queued"')
    Path("release").touch()
    for process in (first, second):
        process.finish()
    owners = {label: pid for label, pid, _ in runs()}
    assert sorted(label for label, *_ in runs()) == list("abcde")
    assert [owners[label] for label in "abe"] == [first.pid, first.pid, second.pid]


def test_a_job_whose_function_is_gone_is_not_claimed_and_can_be_seen_and_cancelled(processes):
    first = ask(processes, ["again", "a", -1])
    until(runs)
    first.kill()
    # Another agent, with functions of the same names.
    ask(processes, ["again", "b", 0], folder=install("namesake", "elsewhere")).finish()
    stuck = processes.jobs()[0]
    assert stuck["state"] == "orphaned"
    assert "no running process has the function faulty.agent.again" in stuck["message"]
    processes.run("adk-longrun", "cancel", stuck["job_id"])
    assert '"status": "cancelled"' in ask(processes).finish()
    assert [label for label, *_ in runs()] == ["a", "b"]


def test_a_dead_builds_processes_are_gone_before_its_rerun(processes, monkeypatch):
    configure(monkeypatch, app=LINGERING)
    command = ["adk", "run", processes.agents() / "build_agent", "--session_id", "s"]
    first = processes.start(*command, "Build the app")
    old = until(lingering_pids)
    first.kill()
    second = processes.start(*command, "What is the status?")
    until(lambda: len(lingering_pids()) == 4)
    assert not any(map(is_running, old))
    second.send_signal(signal.SIGINT)
    until(lambda: not any(map(is_running, lingering_pids())))
    assert "Traceback" not in second.finish(1)


def test_concurrency_holds_across_workers(processes, each_database):
    for started in [worker(processes), worker(processes)]:
        started.shows("is ready")
    agent = ask(processes, *(["limited", label, 0.5] for label in "abcdefgh"), **ENQUEUE_ONLY)
    agent.finish()
    steps = sorted([(at, 1) for *_, at in runs()] + [(at, -1) for *_, at in runs("ended")])
    assert max(sum(step for _, step in steps[: n + 1]) for n in range(len(steps))) == 2
    assert len(runs()) == 8
    assert agent.pid not in [pid for _, pid, _ in runs()]


def test_sigterm_drains_and_takes_no_more(processes):
    leaving = worker(processes).shows("is ready")
    agent = ask(processes, *(["limited", label, -1] for label in "abc"), **ENQUEUE_ONLY)
    until(lambda: len(runs()) == 2)
    agent.shows('"state": "queued"')
    leaving.terminate()
    leaving.shows("Draining: 2 running")
    Path("release").touch()
    leaving.finish()
    assert sorted(job["state"] for job in processes.jobs()) == ["done", "done", "queued"]
    worker(processes)
    agent.finish()
    assert len(runs()) == 3


def test_a_job_that_outlasts_the_drain_is_reported_as_without_a_worker_and_then_moves(processes):
    leaving = worker(processes, "--drain-seconds", "0")
    agent = ask(processes, ["limited", "a", -1], **ENQUEUE_ONLY)
    until(runs)
    leaving.terminate()
    assert "Traceback" not in leaving.finish()
    agent.shows('"state": "worker_gone"')
    Path("release").touch()
    worker(processes)
    assert '"result": "a"' in agent.finish()


def test_a_frozen_worker_cannot_undo_a_cancel(processes):
    frozen = worker(processes).shows("is ready")
    agent = ask(processes, ["limited", "a", -1], **ENQUEUE_ONLY).shows('"progress": "10%"')
    freeze(frozen, "sqlite")
    [job] = processes.jobs()
    processes.run("adk-longrun", "cancel", job["job_id"])
    Path("release").touch()
    frozen.send_signal(signal.SIGCONT)
    agent.finish()
    assert (job["state"], len(runs()), processes.jobs()[0]["state"]) == ("running", 1, "cancelled")


def test_a_frozen_workers_restartable_job_moves_and_it_can_write_nothing_when_it_thaws(
    processes, each_database, short_timing
):
    frozen = worker(processes).shows("is ready")
    agent = ask(processes, ["limited", "moves", -1], ["once", "stays", -1], **ENQUEUE_ONLY)
    until(lambda: len(runs()) == 2)
    other = worker(processes).shows("is ready")
    freeze(frozen, each_database)
    until(lambda: len(runs()) == 3)
    Path("release").touch()
    other.shows("limited done")
    frozen.send_signal(signal.SIGCONT)
    agent.finish()
    jobs = {job["args"]["label"]: job for job in processes.jobs()}
    assert [(job["state"], job["attempts"]) for job in map(jobs.get, ["moves", "stays"])] == [
        ("done", 2),
        ("done", 1),
    ]
    assert (runs()[2][:2], "limited done" in frozen.output) == (("moves", other.pid), False)


def test_on_postgresql_a_worker_frozen_inside_a_dequeue_does_not_block_the_queue(
    processes, postgres, monkeypatch
):
    monkeypatch.setenv("LONGRUN_DATABASE_URL", postgres.url)
    dequeue = {"FAULT_FREEZE_AFTER": "(?s)workflow_status.*FOR UPDATE"}
    frozen = processes.start("adk-longrun", "worker", install().parent, **dequeue)
    agent = ask(processes, ["limited", "a", 0], **ENQUEUE_ONLY)
    until(lambda: runs("froze"))
    other = worker(processes).shows("is ready")
    until(runs, 25)  # Before the 30 s that would count it as frozen.
    frozen.send_signal(signal.SIGCONT)
    agent.finish()
    assert [pid for _, pid, _ in runs()] == [other.pid]


def test_orderly_stops_use_up_no_attempt(processes):
    agent = ask(processes, ["again", "a", -1], **ENQUEUE_ONLY)
    for count in range(1, 4):
        leaving = worker(processes, "--drain-seconds", "0")
        until(lambda count=count: len(runs()) == count)
        leaving.terminate()
        leaving.finish()
    Path("release").touch()
    worker(processes)
    assert '"result": "a"' in agent.finish()


def test_on_postgresql_every_job_ends_after_a_kill_and_a_database_restart(
    processes, postgres_server, monkeypatch
):
    monkeypatch.setenv("LONGRUN_DATABASE_URL", f"{postgres_server.url}_not_made_yet")
    doomed = worker(processes).shows("is ready")
    agent = ask(processes, ["again", "moves", -1], ["once", "fails", -1], **ENQUEUE_ONLY)
    until(lambda: len(runs()) == 2)
    survivor = worker(processes).shows("is ready")
    doomed.kill()
    until(lambda: len(runs()) == 3)
    later = ask(processes, ["once", "survives", -1], session="later", **ENQUEUE_ONLY)
    later.shows("Started")
    until(lambda: len(runs()) == 4)

    postgres_server.stop()
    Path("release").touch()
    until(lambda: len(runs("ended")) == 2)
    survivor.shows("unavailable")
    postgres_server.start()
    agent.finish()
    later.finish()
    states = {job["args"]["label"]: job["state"] for job in processes.jobs()}
    assert (states, len(runs())) == ({"moves": "done", "fails": "failed", "survives": "done"}, 4)
    logs = "".join(path.read_text() for path in Path().rglob("*.log"))
    assert PASSWORD not in logs


HOST = """
import asyncio, json
from dbos import DBOS
from google.adk.runners import InMemoryRunner
from faulty.agent import root_agent

@DBOS.workflow()
def theirs():
    return "the host's workflow ran"

DBOS(config={"name": "host", "system_database_url": "sqlite:///host.db"})
DBOS.launch()
asyncio.run(InMemoryRunner(root_agent).run_debug(json.dumps([["once", "a", 0]])))
print(theirs())
DBOS.destroy()
"""


def test_an_app_can_run_a_dbos_of_its_own(processes):
    path = {"PYTHONPATH": os.fspath(install().parent)}
    output = processes.run(sys.executable, "-c", HOST, **path)
    assert ('"result": "a"' in output, "the host's workflow ran" in output) == (True, True)
