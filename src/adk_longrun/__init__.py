"""Google ADK agents that handle slow work well."""

import importlib as _importlib
import threading as _threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._agents.agent import JobAgent
    from ._agents.ask_agent import ask_agent
    from ._agents.background import background
    from ._agents.decorators import long_running, person_task
    from ._agents.harness import Conversation, Harness, Turn
    from ._agents.jobs import Jobs
    from ._agents.timers import Timers
    from ._agents.tools import JobTools
    from ._agents.wait import WaitTool
    from ._model.errors import InvalidAnswer, JobError, JobNotFound, JobRefused, StoreError
    from ._model.limits import RateLimit
    from ._model.policy import CheckIns
    from ._runtime import configure
    from ._runtime.body.job import Job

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
        "._agents.agent": ["JobAgent"],
        "._agents.ask_agent": ["ask_agent"],
        "._agents.background": ["background"],
        "._agents.decorators": ["long_running", "person_task"],
        "._agents.harness": ["Conversation", "Harness", "Turn"],
        "._agents.jobs": ["Jobs"],
        "._agents.timers": ["Timers"],
        "._agents.tools": ["JobTools"],
        "._agents.wait": ["WaitTool"],
        "._model.errors": ["InvalidAnswer", "JobError", "JobNotFound", "JobRefused", "StoreError"],
        "._model.limits": ["RateLimit"],
        "._model.policy": ["CheckIns"],
        "._runtime": ["configure"],
        "._runtime.body.job": ["Job"],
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
