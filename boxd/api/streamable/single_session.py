"""One server over Streamable HTTP, for a client before MCP 2026-07-28. Its session is a client of the relay."""

from mcp.types import jsonrpc_message_adapter

from boxd.api.streamable.transport import SessionTransport
from boxd.errors import BoxdError, ProtocolError
from boxd.protocol.messages import Frame, Message, RequestId, Text, boxd_error_reply, dump, get_object, has_id, write
from boxd.registry.agents import Caller
from boxd.relay.connection import Client
from boxd.relay.connector import Connector

_MALFORMED = ProtocolError("The server's reply is not valid JSON-RPC.", "Look at its log.")


async def serve_session(connector: Connector, name: str, caller: Caller, transport: SessionTransport) -> None:
    """Relay between the session and the server, until either ends."""
    opening = await transport.receive()
    if opening is None:
        return
    client = _SessionClient(transport, opening.text)
    # It may be long, and the session may last for hours.
    del opening
    try:
        async with connector.connect(name, caller) as connection:
            await connection.run(client)
    except BoxdError as error:
        for request in transport.open_requests():
            transport.send_reply(request.id, dump(boxd_error_reply(request.id, error)), is_error=True)


class _SessionClient(Client):
    """A session as a client of the relay. `opening` is its first message, which has been received already."""

    def __init__(self, transport: SessionTransport, opening: Text) -> None:
        self._transport = transport
        self._unread = [opening]

    async def receive(self) -> Text | None:
        if self._unread:
            return self._unread.pop()
        post = await self._transport.receive()
        return post.text if post else None

    async def send(self, frame: Frame) -> None:
        for message in frame.messages:
            await self._send_message(message, write(message) if frame.is_batch else frame.text)

    async def _send_message(self, message: Message, text: Text) -> None:
        if "method" in message:
            if _is_valid(message):
                await self._transport.send(text, self._related_request(message))
        elif has_id(message) and _is_valid(message):
            self._transport.send_reply(message["id"], text, is_error="error" in message)
        elif has_id(message):
            # A client's SDK would drop it, and go on waiting.
            self._transport.send_reply(message["id"], dump(boxd_error_reply(message["id"], _MALFORMED)), is_error=True)

    def _related_request(self, message: Message) -> RequestId | None:
        """The request on whose response a server's notification or question is sent.

        On stdio a message does not say which request it is part of. Progress can be told by its token, and a change
        to a list or a resource is part of none. Anything else goes with the latest request that is open.
        """
        if message["method"].endswith(("/list_changed", "/resources/updated")):
            return None
        requests = self._transport.open_requests()
        token = get_object(message, "params").get("progressToken")
        if token is not None:
            for request in requests:
                if get_object(request.params or {}, "_meta").get("progressToken") == token:
                    return request.id
        return requests[-1].id if requests else None


def _is_valid(message: Message) -> bool:
    try:
        jsonrpc_message_adapter.validate_python(message)
    except ValueError:
        return False
    return True
