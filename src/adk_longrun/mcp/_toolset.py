"""The toolset, and the one job function that serves all of a server's tools."""

import logging
import time
from contextlib import suppress
from typing import Any

from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.tools import BaseTool, ToolContext
from google.adk.tools.base_toolset import BaseToolset, ToolPredicate
from google.adk.tools.mcp_tool import McpTool, StdioConnectionParams
from google.adk.tools.mcp_tool.mcp_session_manager import MCPSessionManager
from mcp import StdioServerParameters, types

from .. import Job, long_running
from .._agents import starting
from .._model.identity import Unhashed
from .._model.text import one_line
from ._call import Call, list_tools
from ._connection import Connection, Params

_INLINE_SECONDS = 2
_KEEP_LIST_SECONDS = 300

logger = logging.getLogger("adk_longrun")


class McpJobs(BaseToolset):
    """An MCP server's tools. A quick one answers at once, and a slow one or a task is a job.

    Args:
        connection_params: ADK's own, as for `McpToolset`.
        tool_filter: The names of the tools to offer, or a predicate.
        options: Those of `long_running`, such as `deadline_seconds`. Give a `name` where several
            toolsets reach one server with different credentials.
    """

    def __init__(
        self,
        connection_params: Params | StdioServerParameters,
        tool_filter: ToolPredicate | list[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(tool_filter=tool_filter)
        if isinstance(connection_params, StdioServerParameters):
            connection_params = StdioConnectionParams(server_params=connection_params)
        if not isinstance(connection_params, Params):
            raise TypeError("connection_params must be one of ADK's MCP connection parameters.")
        if (key := repr(connection_params)) not in _servers:
            _servers[key] = _Server(connection_params)
        self._server = _servers[key]
        options = {"inline_seconds": _INLINE_SECONDS, **options}
        #: As on a function tool, where it shows that the tool starts jobs.
        self.func: Any = long_running(restartable=True, **options)(self._server.call_tool)
        vars(self.func)["job_function"].retries_afresh = True
        # ADK's McpTool requires a session manager. We never connect through it.
        self._manager = MCPSessionManager(connection_params)
        self._tools: list[BaseTool] = []
        self._listed_at: float | None = None

    async def get_tools(self, readonly_context: ReadonlyContext | None = None) -> list[BaseTool]:
        if self._listed_at is None or time.monotonic() > self._listed_at + _KEEP_LIST_SECONDS:
            await self._list()
        return [tool for tool in self._tools if self._is_tool_selected(tool, readonly_context)]

    async def _list(self) -> None:
        """While the server is away, the last list serves, so that a turn need not fail."""
        try:
            listed, self._tools = await self._server.connection().use(list_tools), []
        except Exception as error:
            if self._listed_at is None:
                raise
            logger.warning("Could not list the MCP server's tools: %s", one_line(str(error)))
            listed = []
        for each in sorted(listed, key=lambda tool: tool.name):
            with suppress(ValueError):  # ADK reserves its name.
                self._tools.append(_Tool(each, self._manager, self.func))
        self._listed_at = time.monotonic()

    async def close(self) -> None:
        await self._server.connection().close_if_idle()


class _Server:
    """Toolsets with equal parameters share one, and so a connection and a job function."""

    def __init__(self, params: Params) -> None:
        # A job finds its function by a hash of the address.
        if isinstance(params, StdioConnectionParams):
            self.address = [params.server_params.command, *params.server_params.args]
        else:
            self.address = [params.url]
        self.connection = Unhashed(Connection(params))

    async def call_tool(self, tool: str, arguments: dict[str, Any], job: Job) -> Any:
        return await Call(self.connection(), job, tool, arguments).run()


_servers: dict[str, _Server] = {}


class _Tool(McpTool):
    """It inherits ADK's declaration, which marks the server's descriptions as untrusted text."""

    def __init__(self, tool: types.Tool, manager: MCPSessionManager, func: Any) -> None:
        super().__init__(mcp_tool=tool, mcp_session_manager=manager, include_output_schema=False)
        self.is_long_running, self.func = True, func

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> Any:
        relayed = {"tool": self.raw_mcp_tool.name, "arguments": args}
        call = starting.Relayed(self.name, args)
        return await starting.start(self.func.job_function, relayed, tool_context, call)
