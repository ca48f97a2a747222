"""The toolset, and the one job function that serves all of a server's tools."""

import logging
from contextlib import suppress
from functools import partial
from typing import Any, Self

from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.tools import BaseTool, ToolContext
from google.adk.tools.base_toolset import BaseToolset, ToolPredicate
from google.adk.tools.mcp_tool import McpTool, McpToolset, StdioConnectionParams
from google.adk.tools.mcp_tool.mcp_session_manager import MCPSessionManager
from google.adk.tools.tool_configs import ToolArgsConfig
from mcp import StdioServerParameters, types

from .. import CheckIns, Job, long_running
from .._core.identity import fingerprint, is_closure, qualified_name
from .._core.ids import digest
from .._core.text import one_line
from .._tools import starting
from .._tools.headers import HeaderProvider, context_of, headers_for
from ._call import Call, list_tools
from ._connection import Connection, Params

_INLINE_SECONDS = 2

logger = logging.getLogger("adk_longrun")


class McpJobs(BaseToolset):
    """An MCP server's tools. A quick one answers at once, and a slow one or a task is a job.

    Args:
        connection_params: ADK's own, as for `McpToolset`.
        tool_filter: The names of the tools to offer, or a predicate.
        header_provider: As for `McpToolset`: gives each user's own headers, for every request.
        options: Those of `long_running`, such as `deadline_seconds`. With a `name`, open jobs
            outlast a change of credentials.
    """

    def __init__(
        self,
        connection_params: Params | StdioServerParameters,
        tool_filter: ToolPredicate | list[str] | None = None,
        *,
        header_provider: HeaderProvider | None = None,
        **options: Any,
    ) -> None:
        super().__init__(tool_filter=tool_filter)
        if isinstance(connection_params, StdioServerParameters):
            connection_params = StdioConnectionParams(server_params=connection_params)
        if not isinstance(connection_params, Params):
            raise TypeError("connection_params must be one of ADK's MCP connection parameters.")
        if header_provider and isinstance(connection_params, StdioConnectionParams):
            raise TypeError("A stdio server takes no headers. Serve it over HTTP.")
        self._header_provider = header_provider
        self._connection = connection = Connection.shared(connection_params)

        async def call_tool(tool: str, arguments: dict[str, Any], job: Job) -> Any:
            own = _for_user(connection, context_of(job), header_provider)
            return await Call(own, job, tool, arguments).run()

        credentials = _credentials(connection_params)
        if header_provider:
            credentials["provider"] = header_provider
        vars(call_tool)["remote"] = (_address(connection_params), credentials)
        options = {"inline_seconds": _INLINE_SECONDS, **options}
        options["name"] = options.get("name") or _name_in_store(connection_params, credentials)
        #: As on a function tool, where it shows that the tool starts jobs.
        self.func: Any = long_running(restartable=True, **options)(call_tool)
        # ADK's McpTool requires a session manager. We never connect through it.
        self._manager = MCPSessionManager(connection_params)
        #: The last list, if it is the same for all users.
        self._tools: list[BaseTool] | None = None

    @classmethod
    def from_config(cls, config: ToolArgsConfig, config_abs_path: str) -> Self:
        """The connection has the same key as for `McpToolset`. The other keys are our own."""
        args = config.model_dump()
        connection = {key: args.pop(key) for key in list(args) if key.endswith("_params")}
        # ADK's loader refuses a stdio command unless the operator has allowed those in YAML.
        checked = McpToolset.from_config(ToolArgsConfig(**connection), config_abs_path)
        if isinstance(args.get("check_ins"), dict):
            args["check_ins"] = CheckIns(**args["check_ins"])
        return cls(checked.connection_params, **args)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tools": None}

    async def get_tools(self, readonly_context: ReadonlyContext | None = None) -> list[BaseTool]:
        """ADK asks once in each run. While the server is down, the last list is used."""
        try:
            tools = await self._list(readonly_context)
        except Exception as error:
            if self._tools is None:
                raise
            logger.warning("Could not list the MCP server's tools: %s", one_line(str(error)))
            tools = self._tools
        self._tools = None if self._header_provider else tools
        return [tool for tool in tools if self._is_tool_selected(tool, readonly_context)]

    async def _list(self, context: ReadonlyContext | None) -> list[BaseTool]:
        connection = _for_user(self._connection, context, self._header_provider)
        tools = list[BaseTool]()
        for each in sorted(await connection.use(list_tools), key=lambda tool: tool.name):
            with suppress(ValueError):  # ADK reserves its name.
                tools.append(_Tool(each, self._manager, self.func))
        return tools

    async def close(self) -> None:
        await self._connection.close_if_idle()


def _for_user(
    connection: Connection, context: ReadonlyContext | None, provider: HeaderProvider | None
) -> Connection:
    if not (context and provider):
        return connection
    return connection.of_one_user(partial(headers_for, context, provider))


def _credentials(params: Params) -> dict[str, Any]:
    """The parameters that may decide whose data the server gives."""
    if isinstance(params, StdioConnectionParams):
        found: dict[str, Any] = {"env": params.server_params.env, "cwd": params.server_params.cwd}
    else:
        found = {"headers": params.headers}
        factory = params.httpx_client_factory
        if factory is not type(params).model_fields["httpx_client_factory"].default:
            found["client"] = factory
    return {key: value for key, value in found.items() if value}


def _address(params: Params) -> list[str]:
    if isinstance(params, StdioConnectionParams):
        return [params.server_params.command, *params.server_params.args]
    return [params.url]


def _name_in_store(params: Params, credentials: dict[str, Any]) -> str:
    """Stored jobs have these names, so the formula must not change."""
    held = [["'address'", list(map(repr, _address(params)))], ["'connection'", None]]
    place = digest([["_Server.call_tool", [], "None", "None"], ["_Server", held]])[:12]
    name = f"{__name__}._Server.call_tool#{place}"
    credentials = dict(credentials)
    for key, option in (("client", "httpx_client_factory"), ("provider", "header_provider")):
        function = credentials.get(key)
        if function:
            if is_closure(function):
                raise TypeError(
                    f"This {option} may hold credentials that nothing else tells apart. Name the "
                    'toolset, with what makes it differ: McpJobs(..., name="crm for acme").'
                )
            credentials[key] = qualified_name(function)
    return f"{name}-{fingerprint(credentials)}" if credentials else name


class _Tool(McpTool):
    """It inherits ADK's declaration, which marks the server's descriptions as untrusted text."""

    def __init__(self, tool: types.Tool, manager: MCPSessionManager, func: Any) -> None:
        # A call's response describes its job, so the server's schema of the result would mislead.
        declared = tool.model_copy(update={"output_schema": None})
        super().__init__(mcp_tool=declared, mcp_session_manager=manager)
        self.is_long_running = True
        self.func = func

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> Any:
        relayed = {"tool": self.raw_mcp_tool.name, "arguments": args}
        call = starting.ModelCall(self.name, args)
        return await starting.start(self.func.job_function, relayed, tool_context, call)
