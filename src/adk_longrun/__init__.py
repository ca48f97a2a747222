"""Google ADK agents that handle slow work well."""

from ._agent import JobAgent
from ._ask_agent import ask_agent
from ._decorators import long_running, person_task
from ._errors import JobError, StoreError
from ._harness import Conversation, Harness, Turn
from ._job import Job
from ._jobs import Jobs
from ._policy import CheckIns
from ._tools import JobTools
from ._wait import WaitTool

__all__ = [
    "CheckIns",
    "Conversation",
    "Harness",
    "Job",
    "JobAgent",
    "JobError",
    "JobTools",
    "Jobs",
    "StoreError",
    "Turn",
    "WaitTool",
    "ask_agent",
    "long_running",
    "person_task",
]
