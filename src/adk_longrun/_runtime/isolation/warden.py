"""Starts a command, and kills it with its descendants on SIGTERM or when our parent dies.

It is a process of its own because a stuck body cannot be trusted to notice either. It is run as a
script, so that it starts without importing ADK: `warden.py PARENT_ID SOCKET COMMAND...`.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil


def main(parent: int, socket: int, command: list[str]) -> int:
    stops: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: stops.append(number))
    child = subprocess.Popen(command, pass_fds=[socket], start_new_session=True)
    os.close(socket)
    # A descendant may leave the process group and outlive its parent, so they are noted in time.
    family, looked_at = {psutil.Process(child.pid)}, 0.0
    while child.poll() is None and not stops and os.getppid() == parent:
        if time.monotonic() - looked_at > 1:
            family, looked_at = _with_descendants(family), time.monotonic()
        time.sleep(0.03)
    for process in _with_descendants(family):
        with suppress(psutil.Error):
            process.kill()
    with suppress(OSError):
        os.killpg(child.pid, signal.SIGKILL)
    code = child.wait()
    return code if code >= 0 else 128 - code


def _with_descendants(family: set[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in sorted(family, key=lambda each: each.pid):
        with suppress(psutil.Error):
            if process not in found and process.is_running():
                found |= {process, *process.children(recursive=True)}
    return found


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
