"""Google ADK agents that handle slow work well."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._agents.agent import JobAgent
    from ._agents.ask_agent import ask_agent
    from ._agents.decorators import long_running, person_task
    from ._agents.harness import Conversation, Harness, Turn
    from ._agents.jobs import Jobs
    from ._agents.tools import JobTools
    from ._agents.wait import WaitTool
    from ._model.errors import InvalidAnswer, JobError, JobNotFound, JobRefused, StoreError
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
    "StoreError",
    "Turn",
    "WaitTool",
    "ask_agent",
    "configure",
    "long_running",
    "person_task",
]

if not TYPE_CHECKING:
    # A name is imported when it is first used, so that a program loads only what it needs.
    _HOMES = {
        "._agents.agent": ["JobAgent"],
        "._agents.ask_agent": ["ask_agent"],
        "._agents.decorators": ["long_running", "person_task"],
        "._agents.harness": ["Conversation", "Harness", "Turn"],
        "._agents.jobs": ["Jobs"],
        "._agents.tools": ["JobTools"],
        "._agents.wait": ["WaitTool"],
        "._model.errors": ["InvalidAnswer", "JobError", "JobNotFound", "JobRefused", "StoreError"],
        "._model.policy": ["CheckIns"],
        "._runtime": ["configure"],
        "._runtime.body.job": ["Job"],
    }

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(module, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
