"""Counts what an HTTP request keeps in memory against `limits.max_buffer_mb`, and sends large bodies bit by bit."""

import asyncio
import contextlib
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from http import HTTPStatus

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from boxd.api.served_requests import current_request
from boxd.protocol.long_text import WRITE_BYTES, in_writes
from boxd.protocol.messages import Text, pieces_of
from boxd.supervisor.buffers import Holding

_current_holding: ContextVar[Holding | None] = ContextVar("current_holding", default=None)


def request_holding() -> Holding:
    """Return the holding of the HTTP request that is being served. Outside of one, it counts nothing."""
    holding = _current_holding.get()
    if holding is None:
        holding = Holding(lambda _: None)
        holding.close()
    return holding


class BufferedHttp:
    """ASGI middleware that gives each HTTP request a `Holding`, and ends the request if that is cut off."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        # The ids of the large bodies that are being sent. One from a cache is counted for only one of its receivers.
        self._counted_bodies: set[int] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        request = current_request()
        assert request
        with contextlib.closing(Holding(request.end)) as holding:
            _current_holding.set(holding)
            await self._app(scope, receive, partial(self._send_bit_by_bit, holding, send))

    async def _send_bit_by_bit(self, holding: Holding, send: Send, message: Message) -> None:
        body = message.get("body", b"")
        if len(body) <= 2 * WRITE_BYTES:
            await send(message)
            return

        size = 0 if id(body) in self._counted_bodies else len(body)
        self._counted_bodies.add(id(body))
        holding.add(size)
        try:
            slices = (body[start : start + WRITE_BYTES] for start in range(0, len(body), WRITE_BYTES))
            await send_pieces(send, slices, is_last=not message.get("more_body"))
        finally:
            holding.add(-size)
            if size:
                self._counted_bodies.discard(id(body))


class TextResponse(Response):
    """A response with the JSON that `messages.write` has given, which may be in pieces."""

    media_type = "application/json"

    def __init__(self, text: Text, status: int = HTTPStatus.OK, headers: Mapping[str, str] | None = None) -> None:
        self._pieces = pieces_of(text)
        self._size = sum(map(len, self._pieces))
        super().__init__(None, status, {**(headers or {}), "content-length": str(self._size)})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_holding().add(self._size)
        await self.write(send)

    async def write(self, send: Send) -> None:
        """Send the response, for a caller that has counted its size already."""
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        if len(self._pieces) == 1:
            await send({"type": "http.response.body", "body": self._pieces[0]})
        else:
            await send_pieces(send, self._pieces, is_last=True)


async def send_pieces(send: Send, pieces: Iterable[bytes], *, is_last: bool) -> None:
    """Send a stretch of a response's body, and let the daemon's other work go on between its writes."""
    for write in in_writes(pieces):
        await send({"type": "http.response.body", "body": write.data, "more_body": not (is_last and write.is_last)})
        if not write.is_last:
            await asyncio.sleep(0)
