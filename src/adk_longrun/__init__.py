"""Google ADK agents that handle slow work well."""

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
