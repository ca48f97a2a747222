"""Build targets for tests."""

import json
from pathlib import Path

#: A step that starts a grandchild, records both ids, ignores SIGTERM and never ends.
LINGERING = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(150)"])
with open("pids", "a") as file:
    file.write(f"{os.getpid()} {child.pid} ")
time.sleep(150)
"""


def configure(monkeypatch, **scripts):
    tables = [
        f"[targets.{name}]\nsteps = {json.dumps([['python', '-c', script]])}\n"
        for name, script in scripts.items()
    ]
    Path("builds.toml").write_text("".join(tables))
    monkeypatch.setenv("BUILD_CONFIG", str(Path("builds.toml").absolute()))


def lingering_pids():
    return Path("pids").read_text().split() if Path("pids").exists() else []
