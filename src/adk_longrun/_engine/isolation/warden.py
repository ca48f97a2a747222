"""Starts a command, and kills it with its descendants on SIGTERM or when our parent dies.

It is a process of its own because a stuck body cannot be trusted to notice either. It is run as a
script, so that it starts without importing the library: `warden.py PARENT_ID SOCKET COMMAND...`.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

assert sys.platform != "win32"

_PR_SET_CHILD_SUBREAPER = 36


def main(parent: int, socket: int, command: list[str]) -> int:
    stops: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: stops.append(number))
    if sys.platform == "linux":  # A descendant that makes itself a daemon becomes our child.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = subprocess.Popen(command, pass_fds=[socket], start_new_session=True)
    os.close(socket)
    code = -int(signal.SIGKILL)
    while not stops and os.getppid() == parent:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == child.pid:
            code = os.waitstatus_to_exitcode(status)
            break
        time.sleep(0 if ended else 0.03)
    _kill_descendants(child.pid)
    return code if code >= 0 else 128 - code


def _kill_descendants(group: int) -> None:
    """It makes several passes, to catch the processes that were started during the first."""
    for _ in range(3):
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
