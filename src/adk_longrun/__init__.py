"""Google ADK agents that handle slow work well."""

import importlib as _importlib
import threading as _threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._agent.agent import JobAgent
    from ._core.errors import InvalidAnswer, JobError, JobNotFound, JobRefused, StoreError
    from ._core.limits import RateLimit
    from ._core.policy import CheckIns
    from ._engine import configure
    from ._execution.job import Job
    from ._harness import Conversation, Harness, Turn
    from ._tools.background import background
    from ._tools.decorators import long_running, person_task
    from ._tools.inner_run import ask_agent
    from ._tools.job_tools import JobTools
    from ._tools.jobs import Jobs
    from ._tools.timers import Timers
    from ._tools.wait import WaitTool

__all__ = [
    "CheckIns",
    "Conversation",
    "Harness",
    "InvalidAnswer",
    "Job",
    "JobAgent",
    "JobError",
    "JobNotFound",
    "JobRefused",
    "JobTools",
    "Jobs",
    "RateLimit",
    "StoreError",
    "Timers",
    "Turn",
    "WaitTool",
    "ask_agent",
    "background",
    "configure",
    "long_running",
    "person_task",
]

if not TYPE_CHECKING:
    # A name is imported when it is first used, so that a program loads only what it needs.
    _HOMES = {
        "._agent.agent": ["JobAgent"],
        "._tools.inner_run": ["ask_agent"],
        "._tools.background": ["background"],
        "._tools.decorators": ["long_running", "person_task"],
        "._harness": ["Conversation", "Harness", "Turn"],
        "._tools.jobs": ["Jobs"],
        "._tools.timers": ["Timers"],
        "._tools.job_tools": ["JobTools"],
        "._tools.wait": ["WaitTool"],
        "._core.errors": ["InvalidAnswer", "JobError", "JobNotFound", "JobRefused", "StoreError"],
        "._core.limits": ["RateLimit"],
        "._core.policy": ["CheckIns"],
        "._engine": ["configure"],
        "._execution.job": ["Job"],
    }
    # ADK's modules import each other in circles, which two threads cannot enter at once.
    _importing = _threading.RLock()

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                try:
                    with _importing:
                        globals()[name] = getattr(_importlib.import_module(module, __name__), name)
                except AttributeError as error:  # `from ... import` would drop it, and its cause.
                    raise ImportError(f"{name} cannot be imported: {error}") from error
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
