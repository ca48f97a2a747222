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


#: A step that records its name, logs it, and goes on for as long as a file `hold-NAME` exists.
_RECORDED = """
import os, sys, time
with open("ran", "a") as file:
    file.write(sys.argv[1] + " ")
print("output of", sys.argv[1], flush=True)
while os.path.exists("hold-" + sys.argv[1]):
    time.sleep(0.05)
"""


def configure_release(monkeypatch):
    """The target `release` runs `compile` and `test`, and asks before `publish`."""
    Path("step.py").write_text(_RECORDED)
    steps = [["python", "-S", "step.py", name] for name in ("compile", "test", "publish")]
    text = f"[targets.release]\nsteps = {json.dumps(steps)}\nconfirm = 'Publish it?'\n"
    Path("builds.toml").write_text(text)
    monkeypatch.setenv("BUILD_CONFIG", str(Path("builds.toml").absolute()))


def steps_run():
    return Path("ran").read_text().split() if Path("ran").exists() else []
