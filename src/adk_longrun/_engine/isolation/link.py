"""The socket between an attempt and its child. Each message is a line of JSON."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

_LONGEST_LINE = 1 << 28


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @staticmethod
    async def over(end: socket.socket) -> "Link":
        return Link(*await asyncio.open_connection(sock=end, limit=_LONGEST_LINE))

    def send(self, kind: str, **fields: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps([kind, fields]).encode() + b"\n")

    async def messages(self) -> AsyncIterator[tuple[str, dict[str, Any]]]:
        """Ends when the other side has gone."""
        with suppress(ConnectionError):
            while (line := await self._reader.readline()).endswith(b"\n"):
                yield json.loads(line)

    async def close(self) -> None:
        self._writer.close()
        with suppress(ConnectionError):
            await self._writer.wait_closed()
