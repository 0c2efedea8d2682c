"""The daemon's side of a remote server: JSON-RPC messages, one to a line, as on a process's stdio."""

import asyncio
import json
from collections import deque
from typing import Any

from mcp.types import INVALID_REQUEST, JSONRPCMessage, RequestId, jsonrpc_message_adapter

from boxd.errors import BOXD_ERROR, BoxdError
from boxd.protocol.mending import mend
from boxd.streams import send


class RemoteStdio:
    """Reads the messages that are meant for a remote server, and writes those that come from it."""

    def __init__(self, stdin: asyncio.StreamReader, stdout: asyncio.StreamWriter) -> None:
        self._stdin = stdin
        self._stdout = stdout
        # A line may hold a batch, and HTTP takes one message at a time.
        self._unread: deque[dict[str, Any]] = deque()

    async def read(self) -> JSONRPCMessage | None:
        """The next message for the server, or None at the end of stdin. One that is not valid is answered here."""
        while True:
            while not self._unread:
                line = await self._stdin.readline()
                if not line:
                    return None
                value = json.loads(line)
                self._unread.extend(value if isinstance(value, list) else [value])
            unchecked = self._unread.popleft()
            try:
                return jsonrpc_message_adapter.validate_json(json.dumps(unchecked))
            except ValueError:
                await self._write_error(unchecked.get("id"), {"code": INVALID_REQUEST, "message": "Invalid Request"})

    async def write(self, message: JSONRPCMessage) -> None:
        """Pass on a message of the server's."""
        await self._write_line(as_json(message))

    async def fail_request(self, request_id: RequestId, error: BoxdError) -> None:
        """Answer a request that the server will not."""
        await self._write_error(request_id, {"code": BOXD_ERROR, "message": error.message, "data": error.as_json()})

    async def _write_error(self, request_id: object, error: dict[str, Any]) -> None:
        await self._write_line(json.dumps({"jsonrpc": "2.0", "id": request_id, "error": error}))

    async def _write_line(self, line: str) -> None:
        if send(self._stdout, line.encode() + b"\n"):
            await self._stdout.drain()


def as_json(message: JSONRPCMessage) -> str:
    """The message on one line."""
    return message.model_dump_json(by_alias=True, exclude_unset=True)


def parse_message(text: str) -> JSONRPCMessage | None:
    """A server's message, mended if its JSON is lax. None if the text is no message."""
    try:
        return jsonrpc_message_adapter.validate_json(mend(text))
    except ValueError:
        return None
