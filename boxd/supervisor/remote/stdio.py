"""The daemon's side of a remote server: JSON-RPC messages, one to a line, as on a process's stdio."""

import asyncio
from collections import deque
from typing import Any

from mcp.types import INVALID_REQUEST, ErrorData, JSONRPCMessage, RequestId, jsonrpc_message_adapter

from boxd.errors import BoxdError
from boxd.protocol.long_text import LongText
from boxd.protocol.mending import mend
from boxd.protocol.messages import Message, Text, boxd_error_reply, parse, pieces_of, write
from boxd.protocol.stdout_lines import StdoutLines
from boxd.streams import send
from boxd.supervisor.buffers import Holding
from boxd.supervisor.output import read_fairly


class RemoteStdio:
    """Reads the messages that are meant for a remote server, and writes those that come from it."""

    def __init__(
        self, stdin: asyncio.StreamReader, stdout: asyncio.StreamWriter, max_line_bytes: int, holding: Holding
    ) -> None:
        self._stdin = stdin
        self._stdout = stdout
        self._holding = holding
        self._lines = StdoutLines(max_line_bytes)
        # A line may hold a batch, and HTTP takes one message at a time.
        self._unread: deque[Message] = deque()

    async def read(self) -> JSONRPCMessage | None:
        """The next message for the server, or None at the end of stdin. One that is not valid is answered here."""
        while True:
            while not self._unread:
                data = await read_fairly(self._stdin)
                if not data:
                    return None
                self._take(data)
            unchecked = self._unread.popleft()
            try:
                return jsonrpc_message_adapter.validate_python(unchecked)
            except ValueError:
                await self._write_error(unchecked.get("id"), {"code": INVALID_REQUEST, "message": "Invalid Request"})

    async def write(self, message: JSONRPCMessage) -> None:
        """Pass on a message of the server's."""
        await self._write_line(as_json(message))

    async def fail_request(self, request_id: RequestId, error: BoxdError) -> None:
        """Answer a request that the server will not."""
        await self._write_line(write(boxd_error_reply(request_id, error)))

    def _take(self, data: bytes) -> None:
        held_before = self._lines.held_bytes
        for line in self._lines.feed(data):
            if isinstance(line, bytes):
                self._unread += parse(line.decode()) or ()
            elif isinstance(line, LongText):
                self._unread += line.messages or ()
        self._holding.add(self._lines.held_bytes - held_before)

    async def _write_error(self, request_id: object, error: dict[str, Any]) -> None:
        await self._write_line(write({"jsonrpc": "2.0", "id": request_id, "error": error}))

    async def _write_line(self, text: Text) -> None:
        # All is queued at once, since a request that is cancelled must not leave half a line.
        for piece in [*pieces_of(text), b"\n"]:
            if not send(self._stdout, piece):
                return
        with self._holding.counting(len(text)):
            await self._stdout.drain()


def as_json(message: JSONRPCMessage) -> Text:
    """The message on one line. Unlike pydantic's own methods, this neither copies nor parses what is in it."""
    return write(_given_fields(message))


def parse_message(text: Text) -> JSONRPCMessage | None:
    """A server's message, mended if its JSON is lax. None if the text is no message, or has too much of something."""
    try:
        if isinstance(text, str):
            return jsonrpc_message_adapter.validate_json(mend(text))
        if text.messages and not text.is_batch and not text.excess:
            return jsonrpc_message_adapter.validate_python(text.messages[0])
    except ValueError:
        pass
    return None


def _given_fields(model: JSONRPCMessage | ErrorData) -> Message:
    given = {name: value for name, value in model if name in model.model_fields_set}
    return {name: _given_fields(value) if isinstance(value, ErrorData) else value for name, value in given.items()}
