"""`McpJobs`: an MCP server's tools as jobs."""

from importlib.util import find_spec

if not find_spec("mcp") or not find_spec("mcp.client.extension"):
    raise ImportError(
        "adk_longrun.mcp needs the MCP SDK 2: install adk-longrun with its [mcp] extra."
    )

from ._toolset import McpJobs

__all__ = ["McpJobs"]
