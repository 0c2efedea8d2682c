"""The response to one HTTP request: a JSON-RPC reply as plain JSON, or a stream of server-sent events."""

import contextlib
from collections.abc import Mapping
from http import HTTPStatus

import anyio
from starlette.responses import Response
from starlette.types import Receive, Send

# How many messages may wait for a slow client before their sender has to wait too.
_WAITING_MESSAGES = 16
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
        self._sender, self._receiver = anyio.create_memory_object_stream[str](_WAITING_MESSAGES)
        self._reply: str | None = None
        self._status: int = HTTPStatus.OK

    async def add(self, message: str) -> None:
        """Add a message once there is room. It is dropped if the response has ended, or its client has left."""
        with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            await self._sender.send(message)

    def end(self, reply: str | None = None, status: int = HTTPStatus.OK) -> None:
        """Add the last message. `status` counts only if the reply is sent as plain JSON."""
        self._reply = reply
        self._status = status
        self._sender.close()

    def close(self) -> None:
        """Drop what has not been written, and whatever is added later."""
        self._sender.close()
        self._receiver.close()

    async def write(self, send: Send, headers: Mapping[str, str], *, json_within_sec: float) -> None:
        """Send the response, and return when it is complete.

        A reply that comes within `json_within_sec`, with nothing before it, is sent as plain JSON, which costs both
        sides less. Anything else is sent as an event stream.
        """
        try:
            message = await self._next_message(json_within_sec)
        except anyio.EndOfStream:
            if json_within_sec and self._reply:
                whole = Response(self._reply, self._status, headers, "application/json")
                await send({"type": "http.response.start", "status": whole.status_code, "headers": whole.raw_headers})
                await send({"type": "http.response.body", "body": whole.body})
                return
            message = None

        raw_headers = [(name.encode(), value.encode()) for name, value in {**_STREAM_HEADERS, **headers}.items()]
        await send({"type": "http.response.start", "status": HTTPStatus.OK, "headers": raw_headers})
        if message:
            await send({"type": "http.response.body", "body": _event(message), "more_body": True})
        with contextlib.suppress(anyio.EndOfStream):
            while True:
                message = await self._next_message(PING_INTERVAL_SEC)
                body = _event(message) if message else _PING
                await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body", "body": _event(self._reply) if self._reply else b""})

    async def _next_message(self, seconds: float) -> str | None:
        """Return the next message, or None if none comes in time. Raises EndOfStream once only the reply is left."""
        # With asyncio's own timeout, a message that came just as the time ran out would be lost.
        with anyio.move_on_after(seconds):
            return await self._receiver.receive()
        return None


async def until_client_leaves(receive: Receive) -> None:
    """Return when the client hangs up, or the response is complete."""
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(message: str) -> bytes:
    # A line break would end the event's field. In JSON it can only stand between values, where a space means the same.
    line = message.replace("\r", " ").replace("\n", " ")
    return f"event: message\r\ndata: {line}\r\n\r\n".encode()
