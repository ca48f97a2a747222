"""Runs a target's steps as subprocesses that cannot outlive their job."""

import asyncio
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from adk_longrun import Job, JobError

from .config import Target

TAIL_BYTES = 3000
LINE_CHARS = 1000

_WITHHELD = re.compile(
    r"(GOOGLE|GEMINI|VERTEXAI|OPENAI|ANTHROPIC|AZURE|AWS|LONGRUN)_.*"
    r"|.*(API_KEY|API_TOKEN)|HF_TOKEN|PGPASSWORD|EXPORT_SOURCE"
)
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Its input closes when the agent's process ends, however that happens.
_WATCHDOG = "import os, signal, sys; sys.stdin.read(); os.killpg(0, signal.SIGKILL)"


async def run(target: Target, job: Job) -> dict[str, Any]:
    """After a restart or an answer this runs again from its top, and skips the finished steps."""
    if not hasattr(os, "killpg"):
        raise JobError("Builds need Linux or macOS. On Windows, run this agent in WSL.")
    if not target.folder.is_dir():
        raise JobError(f"{target.config}: the cwd {target.folder} is not a folder.")
    # Stored, so that an edit of the config cannot change a build that is under way.
    steps, confirm = await job.step("read the config", lambda: [target.steps, target.confirm])
    path = Path(".adk", "builds", f"{job.id}.log").absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    result = {"target": target.name, "steps": len(steps), "log": str(path)}
    with path.open("ab", buffering=0) as log, ExitStack() as at_the_end:
        at_the_end.callback(job.attach, path)  # Also after a failure or a cancel.
        await _outwait_earlier_try(log)
        with _process_group(log) as group:
            build = _Build(target, steps, job, log, group)
            for done, step in enumerate(steps):
                guarded = bool(confirm) and done == len(steps) - 1
                if guarded and await job.ask(confirm, choices=["yes", "no"]) == "no":
                    return {**result, "steps": done, "declined": shlex.join(step)}
                # A step that needed a yes may publish, so a crash in it must not run it twice.
                await job.step(f"step {done + 1}", build.run_step, done, repeat=not guarded)
                job.report(done + 1, len(steps))
    return result


@dataclass
class _Build:
    target: Target
    steps: list[list[str]]
    job: Job
    log: BinaryIO
    group: int

    async def run_step(self, done: int) -> None:
        command, total = shlex.join(self.steps[done]), len(self.steps)
        with Path(self.log.name).open("rb") as output:
            output.seek(0, os.SEEK_END)
            self.log.write(f"$ {command}\n".encode())
            process = _start(self.steps[done], self.target, self.log, self.group)
            try:
                self.job.report(done, total, f"Step {done + 1} of {total}: {command}")
                while process.poll() is None:
                    _pass_on(output, self.job, whole_lines=True)
                    await asyncio.sleep(0.1)
            finally:
                process.kill()
                process.wait()
                _pass_on(output, self.job, whole_lines=False)
        if code := process.returncode:
            raise JobError(
                f"Step {done + 1} of {total} ({command}) failed with exit code {code}.",
                {"step": command, "exit_code": code},
            )


async def _outwait_earlier_try(log: BinaryIO) -> None:
    """Every process of a build has the log open, so its lock is free once they are all gone."""
    import fcntl  # Windows lacks it, and must still be able to load this agent.

    for _ in range(100):
        with suppress(BlockingIOError):
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)  # type: ignore[attr-defined, unused-ignore]
            return
        await asyncio.sleep(0.1)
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
            with suppress(ProcessLookupError, PermissionError):  # macOS's, if all have ended.
                os.killpg(watchdog.pid, signal.SIGKILL)  # type: ignore[attr-defined, unused-ignore]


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


def _environment() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not _WITHHELD.fullmatch(name)}
    # A step's "python" is the agent's own, whether or not its environment is activated.
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])
    env["PYTHONUNBUFFERED"] = "1"  # Or a step that hangs would keep its last lines from the log.
    return env


def _pass_on(output: BinaryIO, job: Job, *, whole_lines: bool) -> None:
    """Add the newest output to the job's live log. The file has all of it."""
    start = output.seek(max(output.tell(), os.fstat(output.fileno()).st_size - TAIL_BYTES))
    data = output.read(TAIL_BYTES)
    if whole_lines:
        data = data[: data.rfind(b"\n") + 1]
        output.seek(start + len(data))
    for line in _text(data).splitlines():
        job.log(line[-LINE_CHARS:])


def _text(output: bytes) -> str:
    return _CONTROL.sub("", output.decode(errors="replace"))
