"""Runs a body in a child process, and relays its channel."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..._core.function import JobFunction
from ..._core.identity import is_closure
from ..._core.journal import RunOutcome, Snapshot, decode_entry, steps_among
from ..._core.limits import RateRequest
from ..._execution.channel import Channel, Control, RunInput
from ..._execution.cleanup import CLEANUP_SECONDS
from ..settings import configured
from .link import Link

#: How long a stopped body has for its `finally` before it is killed.
_GRACE_SECONDS = 0.4
_WARDEN = Path(__file__).with_name("warden.py")
_CHILD = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    f"from {__package__}.child import main; main(int(sys.argv[1]))"
)
_NEEDS_POSIX = (
    'isolation="process" needs Linux or macOS, so the job did not run. '
    "Remove that option, or run the job in WSL or on a Linux worker."
)


def is_importable(body: Callable[..., Any]) -> bool:
    """Whether a child, with the same `sys.path`, would find it by its name."""
    if is_closure(body):
        return False
    if body.__module__ in ("__main__", "__mp_main__"):
        return Path(getattr(sys.modules.get(body.__module__), "__file__", "")).is_file()
    package = str(body.__module__).partition(".")[0]
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


class ProcessExecutor:
    def __init__(self, function: JobFunction, run_input: RunInput, channel: Channel) -> None:
        self._function = function
        self._run_input = run_input
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._snapshot = run_input.snapshot
        self._control = run_input.control
        self._link: Link | None = None
        self._warden: subprocess.Popen[bytes] | None = None
        self._killing: asyncio.TimerHandle | None = None
        self._answers: set[asyncio.Task[None]] = set()

    def snapshot(self) -> Snapshot:
        return self._snapshot

    def tell(self, control: Control) -> None:
        self._control = control
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._send_control)

    def _send_control(self) -> None:
        if self._link and self._warden:
            self._link.send("control", **self._control.model_dump())
            if self._control.stop:
                self._kill_after(_GRACE_SECONDS)

    def _kill_after(self, seconds: float) -> None:
        """Kill the child after this long. A later deadline replaces an earlier one."""
        assert self._warden is not None
        if self._killing and self._killing.when() > self._loop.time() + seconds:
            return
        if self._killing:
            self._killing.cancel()
        self._killing = self._loop.call_later(seconds, self._warden.terminate)

    async def run(self) -> RunOutcome:
        # Not checked on import, since an agent on Windows may leave its jobs to workers elsewhere.
        if not hasattr(os, "killpg"):
            return RunOutcome(kind="failed", error=_NEEDS_POSIX)
        ours, theirs = socket.socketpair()
        self._link = link = await Link.over(ours)
        try:
            with theirs:
                self._warden = warden = self._spawn(theirs.fileno())
        except OSError as error:
            await link.close()
            return RunOutcome(kind="failed", error=f"The job's process could not start: {error}")
        try:
            link.send("run_input", **self._where_to_import(), run_input=self._run_input.encode())
            self._send_control()
            outcome = await self._relay(link)
            self._loop.call_later(_GRACE_SECONDS, warden.terminate)
            await link.close()
            while warden.poll() is None:
                await asyncio.sleep(0.01)
            await asyncio.gather(*self._answers)
        finally:
            warden.terminate()
            await link.close()
        if not outcome:
            outcome = RunOutcome(kind="failed", error=_death(warden.returncode), owes_cleanup=True)
        if self._control.stop and outcome.kind != "done":
            return outcome.but(kind="stopped", wait=None)
        return outcome

    def _spawn(self, descriptor: int) -> "subprocess.Popen[bytes]":
        child = [sys.executable, "-P", "-c", _CHILD, str(descriptor), *map(str, sys.path)]
        return subprocess.Popen(
            [sys.executable, "-P", _WARDEN, str(os.getpid()), str(descriptor), *child],
            stdin=subprocess.DEVNULL,
            pass_fds=[descriptor],
            start_new_session=True,  # Ctrl-C is for the parent, which then stops its jobs in order.
        )

    def _where_to_import(self) -> dict[str, Any]:
        body = self._function.body
        module = body.__module__
        script = None
        main = sys.modules["__main__"]
        if module == "__main__":  # It has a spec if it was run with `python -m`.
            module, script = (
                (main.__spec__.name, None) if main.__spec__ else (module, main.__file__)
            )
        return {
            "module": module,
            "script": script,
            "name": body.__qualname__,
            "configured": configured,
        }

    async def _relay(self, link: Link) -> RunOutcome | None:
        async for kind, fields in link.messages():
            if fields["snapshot"]:
                self._snapshot = Snapshot.decode(fields["snapshot"])
            if kind == "note_activity":
                self._channel.note_activity(fields["urgent"])
            elif kind in ("save", "rate"):
                task = asyncio.create_task(self._answer(link, kind, fields))
                self._answers.add(task)
                task.add_done_callback(self._answers.discard)
            else:
                return RunOutcome.decode(fields["outcome"])
        return None

    async def _answer(self, link: Link, kind: str, fields: dict[str, Any]) -> None:
        value: Any
        if kind == "save":
            value = await self._save(fields["entries"])
        else:
            value = (await self._channel.ask_rate(RateRequest.decode(fields["request"]))).encode()
        link.send("reply", number=fields["number"], value=value)

    async def _save(self, entries: list[str]) -> dict[str, Any] | None:
        decoded = list(map(decode_entry, entries))
        is_cancelled = self._control.stop in ("cancelled", "deadline")
        if is_cancelled and any(each.cleanup and not each.ended for each in steps_among(decoded)):
            self._kill_after(CLEANUP_SECONDS)
        return await self._channel.save(decoded)


def _death(code: int) -> str:
    how = f"exited with code {code}"
    with suppress(ValueError):
        how = f"was killed by {signal.Signals(-code if code < 0 else code - 128).name}"
    return f"The job's process {how}. It may have partly run."
