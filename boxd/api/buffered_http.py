"""Counts what an HTTP request keeps in memory against `limits.max_buffer_mb`, and sends large bodies bit by bit."""

import asyncio
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from http import HTTPStatus

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from boxd.api.replies import error_response
from boxd.errors import BoxdError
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

        request = _BufferedRequest(send, self._counted_bodies)
        await request.serve(self._app, scope, receive)
        # A response that has begun can only be broken off, which the web server does.
        if request.cut_off_with and not request.has_begun_its_response:
            await error_response(request.cut_off_with)(scope, receive, send)


class _BufferedRequest:
    """One HTTP request, while it is served."""

    def __init__(self, send: Send, counted_bodies: set[int]) -> None:
        self.cut_off_with: BoxdError | None = None
        self.has_begun_its_response = False
        self._send = send
        self._counted_bodies = counted_bodies
        self._holding = Holding(self._cut_off)
        # This never runs out by itself. Making it run out is how the request is cancelled.
        self._deadline: asyncio.Timeout | None = None

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive) -> None:
        _current_holding.set(self._holding)
        try:
            async with asyncio.timeout(None) as self._deadline:
                await app(scope, receive, self._send_bit_by_bit)
        except TimeoutError:
            if self.cut_off_with is None:
                raise
        finally:
            self._deadline = None
            self._holding.close()

    def _cut_off(self, error: BoxdError) -> None:
        if self._deadline:
            self.cut_off_with = error
            self._deadline.reschedule(0)

    async def _send_bit_by_bit(self, message: Message) -> None:
        self.has_begun_its_response = True
        body = message.get("body", b"")
        if len(body) <= 2 * WRITE_BYTES:
            await self._send(message)
            return

        size = 0 if id(body) in self._counted_bodies else len(body)
        self._counted_bodies.add(id(body))
        self._holding.add(size)
        try:
            slices = (body[start : start + WRITE_BYTES] for start in range(0, len(body), WRITE_BYTES))
            await send_pieces(self._send, slices, is_last=not message.get("more_body"))
        finally:
            self._holding.add(-size)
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
