"""A thread that calls one function in a loop, and carries on after its errors."""

import logging
import threading
from collections.abc import Callable

from .._core.text import one_line

logger = logging.getLogger("adk_longrun")


class Routine:
    """`step` returns how many seconds may pass before the next one."""

    def __init__(self, name: str, step: Callable[[], float]) -> None:
        self._step = step
        self._is_stopped = False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"longrun-{name}", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        last_problem = None
        while not self._is_stopped:
            self._woken.clear()
            try:
                seconds = self._step()
                last_problem = None
            except Exception as error:
                if type(error) is not last_problem and not self._is_stopped:
                    logger.warning("Still trying: %s", one_line(str(error)))
                seconds = 0.25
                last_problem = type(error)
            if seconds > 0 and not self._is_stopped:
                self._woken.wait(min(seconds, threading.TIMEOUT_MAX))

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._is_stopped = True
        self._woken.set()

    def join(self) -> None:
        self._thread.join()
