"""Every private name, patch and string that a release of ADK can break.

`tests/delivery/test_adk.py` tries each one on stock ADK.
"""

from .agent import Events, HookedAgent
from .events import call_tools, emit, for_client, through_plugins
from .lookup import WORKS_WITH
from .names import (
    ABORTED,
    CLIENT_REQUESTS,
    CONFIRMATION,
    CREDENTIAL,
    INPUT,
    NO_CONTENT,
    TRANSFER,
    call_behind,
)
from .resuming import ResumeCutNodes, hide_new_checkpoint, marks_of_cut_nodes
from .runs import (
    first_answer,
    inside_agent_tool,
    is_closing_early,
    is_developer_host,
    outermost_run,
    run_of,
    shield_from_abort,
    sync_tools_run_by,
)
from .sessions import copy_revision, is_vertex, means_no_session, wrap
from .tools import is_safe_to_resume, parse_reply, schemas_of

__all__ = [
    "ABORTED",
    "CLIENT_REQUESTS",
    "CONFIRMATION",
    "CREDENTIAL",
    "INPUT",
    "NO_CONTENT",
    "TRANSFER",
    "WORKS_WITH",
    "Events",
    "HookedAgent",
    "ResumeCutNodes",
    "call_behind",
    "call_tools",
    "copy_revision",
    "emit",
    "first_answer",
    "for_client",
    "hide_new_checkpoint",
    "inside_agent_tool",
    "is_closing_early",
    "is_developer_host",
    "is_safe_to_resume",
    "is_vertex",
    "marks_of_cut_nodes",
    "means_no_session",
    "outermost_run",
    "parse_reply",
    "run_of",
    "schemas_of",
    "shield_from_abort",
    "sync_tools_run_by",
    "through_plugins",
    "wrap",
]
