"""Starts `fault_agent` in real processes, and reads the evidence that it leaves."""

import json
import os
import shutil
import signal
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

ENQUEUE_ONLY = {"LONGRUN_ENQUEUE_ONLY": "true"}


def install(name="faulty", parent="fleet"):
    folder = Path(parent, name).absolute()
    if not folder.exists():
        folder.mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("fault_agent.py"), folder / "agent.py")
    return folder


def ask(processes, *jobs, session="s", folder=None, **settings):
    """`adk run`, starting these jobs, or with none just following those of the session."""
    message = json.dumps(jobs) if jobs else "What happened?"
    return processes.start(
        "adk", "run", folder or install(), message, "--session_id", session, **settings
    )


def worker(processes, *options, cold=False):
    return processes.start("adk-longrun", "worker", install().parent, *options, cold=cold)


def freeze(process, database):
    """On SQLite, between two writes: a process that freezes inside one blocks all the others."""
    if database != "sqlite":
        return process.send_signal(signal.SIGSTOP)
    while True:
        process.send_signal(signal.SIGSTOP)
        store = sqlite3.connect(os.environ["LONGRUN_DATABASE_URL"], timeout=2)
        with closing(store), suppress(sqlite3.OperationalError):
            return store.execute("BEGIN IMMEDIATE")
        process.send_signal(signal.SIGCONT)


def runs(what="began"):
    """(label, process id, time) for each time that a body began, or ended."""
    rows = Path("runs.log").read_text().splitlines() if Path("runs.log").exists() else []
    notes = [row.split() for row in rows]
    return [(label, int(pid), float(at)) for did, label, pid, at in notes if did == what]
