"""The response to one HTTP request: a JSON-RPC reply as plain JSON, or a stream of server-sent events."""

import contextlib
from collections.abc import Iterator, Mapping
from http import HTTPStatus

import anyio
from starlette.types import Receive, Send

from boxd.api.buffered_http import TextResponse, request_holding, send_pieces
from boxd.model.config import MEGABYTE
from boxd.protocol.messages import Text, line_of
from boxd.tasks import Wakeup

# How many messages may wait for a slow client before their sender has to wait too.
_WAITING_MESSAGES = 16
_WAITING_BYTES = 4 * MEGABYTE
# A proxy may close a stream that stays silent, so a comment is sent this often.
PING_INTERVAL_SEC = 15
_PING = b": ping\r\n\r\n"
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",
}


class ResponseStream:
    """The messages for one HTTP response: any number of notifications and questions, and then at most one reply.

    One task adds them with `add` and `end`, while the request's own task sends them with `write`.
    """

    def __init__(self) -> None:
        self._sender, self._receiver = anyio.create_memory_object_stream[Text](_WAITING_MESSAGES)
        self._holding = request_holding()
        self._waiting_bytes = 0
        self._is_closed = False
        self._written = Wakeup()
        self._reply: Text | None = None
        self._status: int = HTTPStatus.OK

    async def add(self, message: Text) -> None:
        """Add a message once there is room. It is dropped if the response has ended, or its client has left."""
        if self._is_closed:
            return
        self._holding.add(len(message))
        await self._written.wait_until(lambda: self._waiting_bytes < _WAITING_BYTES or self._is_closed)
        self._waiting_bytes += len(message)
        with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            await self._sender.send(message)

    def end(self, reply: Text | None = None, status: int = HTTPStatus.OK) -> None:
        """Add the last message. `status` counts only if the reply is sent as plain JSON."""
        self._holding.add(len(reply or ""))
        self._reply = reply
        self._status = status
        self._sender.close()

    def close(self) -> None:
        """Drop what has not been written, and whatever is added later."""
        self._sender.close()
        self._receiver.close()
        self._is_closed = True
        self._written.notify()

    async def write(self, send: Send, headers: Mapping[str, str], *, json_within_sec: float) -> None:
        """Send the response, and return when it is complete.

        A reply that comes within `json_within_sec`, with nothing before it, is sent as plain JSON, which costs both
        sides less. Anything else is sent as an event stream.
        """
        try:
            message = await self._next_message(json_within_sec)
        except anyio.EndOfStream:
            if json_within_sec and self._reply:
                await TextResponse(self._reply, self._status, headers).write(send)
                return
            message = None

        raw_headers = [(name.encode(), value.encode()) for name, value in {**_STREAM_HEADERS, **headers}.items()]
        await send({"type": "http.response.start", "status": HTTPStatus.OK, "headers": raw_headers})
        with contextlib.suppress(anyio.EndOfStream):
            while True:
                if message:
                    await self._write_event(send, message)
                    # A long message must not stay in memory until the next one comes.
                    del message
                message = await self._next_message(PING_INTERVAL_SEC)
                if message is None:
                    await send({"type": "http.response.body", "body": _PING, "more_body": True})
        await send_pieces(send, _event(self._reply) if self._reply else (), is_last=True)

    async def _write_event(self, send: Send, message: Text) -> None:
        await send_pieces(send, _event(message), is_last=False)
        self._holding.add(-len(message))
        self._waiting_bytes -= len(message)
        self._written.notify()

    async def _next_message(self, seconds: float) -> Text | None:
        """Return the next message, or None if none comes in time. Raises EndOfStream once only the reply is left."""
        # With asyncio's own timeout, a message that came just as the time ran out would be lost.
        with anyio.move_on_after(seconds):
            return await self._receiver.receive()
        return None


async def until_client_leaves(receive: Receive) -> None:
    """Return when the client hangs up, or the response is complete."""
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(message: Text) -> Iterator[bytes]:
    yield b"event: message\r\ndata: "
    # A line break would end the event's field.
    line = line_of(message)
    yield from [line.removesuffix(b"\n")] if isinstance(line, bytes) else line.pieces
    yield b"\r\n\r\n"
