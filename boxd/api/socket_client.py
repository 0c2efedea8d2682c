"""A WebSocket as a client of the relay."""

import json
from collections.abc import Awaitable, Callable, Mapping

from fastapi import WebSocket
from websockets.frames import CloseCode

from boxd.api.websocket_asgi import connection_of
from boxd.errors import BoxdError, MessageTooLargeError, StoppedError
from boxd.model.config import MEGABYTE, DaemonLimits
from boxd.protocol.messages import Frame, Text
from boxd.relay.connection import Client

# The subprotocol of `boxd run`, and not public. Beside the messages, its binary frames carry the rest of a process's
# interface: `eof` and the names of signals one way, and its stderr and exit status, as JSON, the other.
STDIO_SUBPROTOCOL = "boxd-stdio"


class SocketClient(Client):
    """The client at the other end of a WebSocket, which sends one JSON-RPC message in each frame.

    Messages go straight to the connection and not through ASGI, which would take them one at a time.
    """

    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._connection = connection_of(socket.scope)
        self.subprotocol = _choose_subprotocol(socket.scope["subprotocols"])
        # If this is set, it is given each binary frame. Otherwise a binary frame is a message like any other.
        self.on_control: Callable[[str], Awaitable[None]] | None = None

    async def accept(self, limits: DaemonLimits) -> None:
        """Open the WebSocket, and tell the client how large a message may be."""
        self._connection.carries_json_rpc = True
        max_bytes = limits.max_message_mb * MEGABYTE
        await self._socket.accept(self.subprotocol, [(b"boxd-max-message-bytes", b"%d" % max_bytes)])

    async def receive(self) -> Text | None:
        while True:
            message = await self._connection.receive_message()
            if not isinstance(message, bytes):
                return message
            text = message.decode(errors="replace")
            if not self.on_control:
                return text
            await self.on_control(text)

    def receive_buffered(self) -> list[Text]:
        return self._connection.take_texts()

    async def send(self, frame: Frame) -> None:
        if isinstance(frame.text, str):
            await self._connection.send_texts([frame.text])
        else:
            await self._connection.send_long_text(frame.text)

    async def send_all(self, frames: list[Frame]) -> None:
        short_texts: list[str] = []
        for frame in frames:
            if isinstance(frame.text, str):
                short_texts.append(frame.text)
                continue
            if short_texts:
                await self._connection.send_texts(short_texts)
                short_texts = []
            await self._connection.send_long_text(frame.text)
        if short_texts:
            await self._connection.send_texts(short_texts)

    async def send_text(self, text: str) -> None:
        """Send text that does not come from the relay, such as a report of progress."""
        await self._connection.send_texts([text])

    async def send_event(self, event: Mapping[str, object]) -> None:
        """Send `boxd run` something that is no message, such as a line of stderr."""
        await self._connection.send_binary(json.dumps(event).encode())

    async def close(self, error: BoxdError) -> None:
        """Close the WebSocket, with the error as the reason."""
        self._connection.close_with(_close_code(error), error)


def _choose_subprotocol(offered: list[str]) -> str | None:
    for known in (STDIO_SUBPROTOCOL, "mcp"):
        if known in offered:
            return known
    return None


def _close_code(error: BoxdError) -> CloseCode:
    if isinstance(error, MessageTooLargeError):
        return CloseCode.MESSAGE_TOO_BIG
    if isinstance(error, StoppedError):
        return CloseCode.GOING_AWAY
    return CloseCode.INTERNAL_ERROR
