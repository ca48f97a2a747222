"""Facts about ADK's own tools that it does not export."""

from typing import Any

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.tools import BaseTool

from .lookup import internal
from .names import TRANSFER

#: These tools only direct the run, and have no effect outside it.
_STEERING_TOOLS = (TRANSFER, "exit_loop", "finish_task", "set_model_response")


def schemas_of(agent: BaseAgent) -> tuple[Any, Any]:
    """The input and output schemas that an `AgentTool` of this agent has, each or None.

    A pipeline has its first step's input schema, and its last step's output schema.
    """
    if isinstance(agent, LlmAgent):
        return agent.input_schema, agent.output_schema
    if not agent.sub_agents:
        return None, None
    return schemas_of(agent.sub_agents[0])[0], schemas_of(agent.sub_agents[-1])[1]


def parse_reply(schema: Any, text: str) -> Any:
    """An agent's reply, validated as an `AgentTool` validates it."""
    return internal("tools.agent_tool:validate_schema")(schema, text)


def is_safe_to_resume(tool: BaseTool) -> bool:
    """Whether running a call of this tool again repeats no work.

    That holds for a tool that only directs the run, and for one whose agent or node stores its
    events in the same session, and so resumes where it stopped.
    """
    kinds = ("agent_tool:_SingleTurnAgentTool", "agent_tool:_TaskAgentTool", "_node_tool:NodeTool")
    in_session = tuple(internal(f"tools.{kind}") for kind in kinds)
    return tool.name in _STEERING_TOOLS or isinstance(tool, in_session)
