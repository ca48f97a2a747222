"""Runs a target's steps as subprocesses that cannot outlive their job."""

import fcntl
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from adk_longrun import Job, JobError

from .config import Target

TAIL_BYTES = 3000

_WITHHELD = re.compile(
    r"(GOOGLE|GEMINI|VERTEXAI|OPENAI|ANTHROPIC|AZURE|AWS|LONGRUN)_.*"
    r"|.*(API_KEY|API_TOKEN)|HF_TOKEN|PGPASSWORD|EXPORT_SOURCE"
)
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Its input closes when the agent's process ends, however that happens.
_WATCHDOG = "import os, signal, sys; sys.stdin.read(); os.killpg(0, signal.SIGKILL)"


def run(target: Target, job: Job) -> dict[str, Any]:
    if not target.folder.is_dir():
        raise JobError(f"{target.config}: the cwd {target.folder} is not a folder.")
    path = Path(".adk", "builds", f"{job.id}.log").absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    total = len(target.steps)
    with path.open("ab", buffering=0) as log:
        job.attach(path)
        _outwait_earlier_try(log)
        with _process_group(log) as group:
            for done, step in enumerate(target.steps):
                command = shlex.join(step)
                log.write(f"$ {command}\n".encode())
                process = _start(step, target, log, group)
                try:
                    while not _has_ended(process):
                        job.report(done, total, f"Step {done + 1} of {total}: {command}")
                finally:
                    process.kill()
                    process.wait()
                if code := process.returncode:
                    raise JobError(
                        f"Step {done + 1} of {total} ({command}) failed with exit code {code}.",
                        {"step": command, "exit_code": code, "log_tail": _tail(path)},
                    )
                job.report(done + 1, total)
    return {"target": target.name, "steps": total, "log": str(path)}


def _outwait_earlier_try(log: BinaryIO) -> None:
    """Every process of a build has the log open, so its lock is free once they are all gone."""
    for _ in range(100):
        with suppress(BlockingIOError):
            return fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.1)
    raise JobError("A process of this build's interrupted first try is still running.")


@contextmanager
def _process_group(log: BinaryIO) -> Iterator[int]:
    command = [sys.executable, "-I", "-S", "-c", _WATCHDOG]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=_environment(), process_group=0
    ) as watchdog:
        try:
            yield watchdog.pid
        finally:
            with suppress(ProcessLookupError):
                os.killpg(watchdog.pid, signal.SIGKILL)


def _start(step: list[str], target: Target, log: BinaryIO, group: int) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            step,
            cwd=target.folder,
            env=_environment(),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=group,
        )
    except OSError as error:
        raise JobError(f"{target.config}: cannot run {step[0]!r}: {error.strerror}.") from error


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(0.1)
    return process.returncode is not None


def _environment() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not _WITHHELD.fullmatch(name)}
    # A step's "python" is the agent's own, whether or not its environment is activated.
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])
    return env


def _tail(path: Path) -> str:
    with path.open("rb") as log:
        start = log.seek(max(0, path.stat().st_size - TAIL_BYTES))
        text = _CONTROL.sub("", log.read(TAIL_BYTES).decode(errors="replace"))
    return f"[{start:,} earlier bytes cut]\n{text}" if start else text
