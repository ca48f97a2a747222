"""Facts about ADK's own tools that it does not export."""

from typing import Any

from google.adk.agents import BaseAgent
from google.adk.tools import BaseTool

from .lookup import internal
from .names import TRANSFER

#: These tools only direct the run, and have no effect outside it.
_STEERING_TOOLS = (TRANSFER, "exit_loop", "finish_task", "set_model_response")


def schemas_of(agent: BaseAgent) -> tuple[Any, Any]:
    """The input and output schemas that an `AgentTool` of this agent has, each or None."""
    takes = internal("tools.agent_tool:_get_input_schema", "agent")
    gives = internal("tools.agent_tool:_get_output_schema", "agent")
    return takes(agent), gives(agent)


def parse_reply(schema: Any, text: str) -> Any:
    return internal("tools.agent_tool:validate_schema")(schema, text)


def is_safe_to_resume(tool: BaseTool) -> bool:
    """Whether running a call of this tool again repeats no work.

    That holds for a tool that only directs the run, and for one whose agent or node stores its
    events in the same session, and so resumes where it stopped.
    """
    kinds = ("agent_tool:_SingleTurnAgentTool", "agent_tool:_TaskAgentTool", "_node_tool:NodeTool")
    in_session = tuple(internal(f"tools.{kind}") for kind in kinds)
    return tool.name in _STEERING_TOOLS or isinstance(tool, in_session)
