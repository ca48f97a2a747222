"""One job beside Temporal's ADK plugin, the durable peer. Both store their work in SQLite."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.postgres import free_port

from .apart import command
from .common import median_ms, row, spread
from .peer import SAMPLES, converse, python_with, side_by_side

PACKAGES = ["temporalio-google-adk==0.0.1", "temporalio==1.38.0", "google-adk==2.17.1"]


@contextmanager
def temporal_server():
    port = str(free_port())
    os.environ["TEMPORAL_ADDRESS"] = f"127.0.0.1:{port}"
    start = ["temporal", "server", "start-dev", "--headless", "--db-filename", "temporal.db"]
    quietly = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*start, "--ip", "127.0.0.1", "--port", port], **quietly) as server:
        try:
            while subprocess.call(["temporal", "operator", "cluster", "health"], **quietly):
                if server.poll() is not None:
                    raise RuntimeError("Temporal's server has not started.")
                time.sleep(0.2)
            yield server
        finally:
            server.terminate()


def cpu_seconds(*processes):
    return sum(sum(psutil.Process(each.pid).cpu_times()[:2]) for each in processes)


def run():
    measure = "One job beside Temporal: "
    if not shutil.which("temporal"):
        return [row(measure + "skipped", "`temporal` is not on the PATH")]
    peer = [python_with("temporal", PACKAGES), Path(__file__).with_name("temporal_agent.py")]
    with temporal_server() as server, side_by_side(command("peer.our_agent"), peer) as agents:
        sides = [[agents[0]], [agents[1], server]]
        samples = [[], []]
        cpu = [0, 0]
        for number in range(SAMPLES + 2):
            for index, side in enumerate(sides):
                before = cpu_seconds(*side)  # So neither pays for its idle time.
                sample = converse(side[0])
                if number >= 2:
                    samples[index].append(sample)
                    cpu[index] += (cpu_seconds(*side) - before) * 1000 / SAMPLES
    late, peers_late = ([sample[2] for sample in side] for side in samples)
    sooner = median_ms(peers_late) / median_ms(late)
    return [
        row(measure + "model calls", f"{samples[0][-1][0]}; Temporal {samples[1][-1][0]}"),
        row(
            measure + "job's end to model request",
            f"{spread(late)}; Temporal {spread(peers_late)}: {sooner:.1f}x sooner",
            "5x",
            sooner >= 5,
        ),
        row(
            measure + "CPU for the conversation",
            f"{cpu[0]:.0f} ms; Temporal {cpu[1]:.0f} ms with its server: {cpu[0] / cpu[1]:.2f}x",
            "0.25x",
            cpu[0] <= cpu[1] / 4,
        ),
    ]
