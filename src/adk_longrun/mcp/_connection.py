"""One connection to an MCP server, which a toolset and all of its jobs share.

Over stdio the server's tasks live in its process, so the connection must outlast a parked job. It
lives on the loop of the async bodies, and is made again when it breaks.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import PurePath
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx2
from google.adk.tools.mcp_tool import (
    SseConnectionParams,
    StdioConnectionParams,
    StreamableHTTPConnectionParams,
)
from mcp import Client, MCPError, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from .._core.address import Address
from .._execution.threads import SeparateThreads
from ._tasks import Tasks

Params = StdioConnectionParams | SseConnectionParams | StreamableHTTPConnectionParams
T = TypeVar("T")

# A server that a stdio command starts may take a while to import.
_LEAST_CONNECT_SECONDS = 30


class RequestFailed(Exception):
    """Stands for the SDK's `MCPError`, which loses its message when a failed step is stored."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class Connection:
    """With `headers`, it is one user's: each request has fresh ones, and a link of its own."""

    def __init__(
        self, params: Params, headers: Callable[[], Awaitable[dict[str, str]]] | None = None
    ) -> None:
        self._headers = headers
        self.is_stdio = isinstance(params, StdioConnectionParams)
        self.address = Address("" if isinstance(params, StdioConnectionParams) else params.url)
        self.address.add_headers(getattr(params, "headers", None) or {})
        #: The ids of the tasks that were begun over it and have not ended.
        self.open_tasks: set[str] = set()
        self._params = params
        self._link: _Link | None = None

    @property
    def name(self) -> str:
        """What a person may be told of the server, which is no secret."""
        if isinstance(self._params, StdioConnectionParams):
            return PurePath(self._params.server_params.command).name
        return urlsplit(self._params.url).hostname or ""

    def of_one_user(
        self, headers: Callable[[dict[str, str]], Awaitable[dict[str, str]]]
    ) -> "Connection":
        """A connection for one user.

        `headers` is given the fixed headers, and returns all of them.
        """
        return Connection(
            self._params, partial(headers, getattr(self._params, "headers", None) or {})
        )

    @staticmethod
    def shared(params: Params) -> "Connection":
        """Toolsets with equal parameters share a connection."""
        return _connections.setdefault(repr(params), Connection(params))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or unpickled toolset uses its own process's connection."""
        return Connection.shared, (self._params,)

    async def use(self, request: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Call `request(client, *args)`, from any loop."""
        headers = await self._headers() if self._headers else None
        self.address.add_headers(headers or {})
        return await SeparateThreads().on_loop(self._use(headers, request, *args))

    async def _use(
        self, headers: dict[str, str] | None, request: Callable[..., Awaitable[T]], *args: Any
    ) -> T:
        if headers is not None:
            link = _Link(self._params.model_copy(update={"headers": headers}), self.address)
            link.is_retired = True
        elif self._link is None or self._link.is_retired:
            link = self._link = _Link(self._params, self.address)
        else:
            link = self._link
        link.users += 1
        try:
            with self.address.hidden_in_logs():
                return await request(await asyncio.shield(link.client), *args)
        except MCPError as error:
            # Over HTTP the error may be that of a session which a restarted server has lost.
            link.is_retired |= error.code == types.CONNECTION_CLOSED or not self.is_stdio
            why = self.address.hide_in_error(error.message)
            raise RequestFailed(why, error.code) from None
        except Exception:
            with self.address.hidden_in_errors():
                raise
        finally:
            link.users -= 1
            link.close_if_retired()

    async def close_if_idle(self) -> None:
        """A runner closes its toolsets when it ends, and that must cancel no job."""

        async def close() -> None:
            link = self._link
            if link and not link.users and not (self.is_stdio and self.open_tasks):
                link.is_retired = True
                link.close_if_retired()
                await asyncio.wait([link.keeper])

        await SeparateThreads().on_loop(close())


_connections: dict[str, Connection] = {}


class _Link:
    """One open client. The SDK needs it opened and closed by the same task, so a task keeps it."""

    def __init__(self, params: Params, address: Address) -> None:
        self.users = 0
        self.is_retired = False
        self._address = address
        self.client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        self.keeper = asyncio.create_task(self._keep(params), context=contextvars.Context())

    def close_if_retired(self) -> None:
        if self.is_retired and not self.users:
            self._closing.set()

    async def _keep(self, params: Params) -> None:
        try:
            async with asyncio.timeout(max(params.timeout, _LEAST_CONNECT_SECONDS)) as limit:
                async with AsyncExitStack() as stack:
                    stack.enter_context(self._address.hidden_in_logs())
                    client = Client(
                        await _transport(params, stack),
                        extensions=[Tasks()],
                        elicitation_callback=_refuse_in_mid_call,
                        elicitation_capabilities=types.ElicitationCapability(),
                        validate_tool_results=False,
                        cache=None,
                    )
                    self.client.set_result(await stack.enter_async_context(client))
                    limit.reschedule(None)
                    await self._closing.wait()
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            if not self.client.done():
                why = self._address.hide_in_error(str(cause)) or type(cause).__name__
                self.client.set_exception(ConnectionError(f"The MCP server is unreachable: {why}"))
        finally:
            self.is_retired = True


async def _transport(params: Params, stack: AsyncExitStack) -> Any:
    if isinstance(params, StdioConnectionParams):
        return params.server_params
    factory: Any = params.httpx_client_factory
    if isinstance(params, SseConnectionParams):
        return sse_client(
            params.url,
            params.headers,
            params.timeout,
            params.sse_read_timeout,
            httpx_client_factory=factory,
        )
    # A plain call may be silent for hours. Every other request has a limit of its own.
    http = factory(headers=params.headers, timeout=httpx2.Timeout(params.timeout, read=None))
    return streamable_http_client(
        params.url,
        http_client=await stack.enter_async_context(http),
        terminate_on_close=params.terminate_on_close,
        keep_open_on_network_error=True,
    )


async def _refuse_in_mid_call(context: Any, params: Any) -> types.ErrorData:
    """Refuse an older server's question: it holds the call open, so the job cannot park."""
    return types.ErrorData(code=types.INVALID_REQUEST, message="Nobody can answer during a call.")
