"""The responses that routes return: JSON, streams of JSON lines, and errors.

Each class takes the shape of its JSON as a type argument, as in `JsonReply[TokensReply]`. From a route's return
annotation, mypy checks what the route builds, and `openapi.Router` describes it.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import Any, Generic, TypeVar, cast

from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from boxd.api.schemas.diagnostics import ErrorReply, EventJson, error_json
from boxd.diagnostics import Event
from boxd.errors import BoxdError, RateLimitedError, ShuttingDownError
from boxd.protocol.messages import dump
from boxd.tasks import first_of
from boxd.telemetry.progress import Listener

Shape = TypeVar("Shape")

_MAX_WAITING_EVENTS = 1000
# A close frame holds at most 125 bytes.
_MAX_REASON_BYTES = 120


class JsonReply(Response, Generic[Shape]):
    """A response with one JSON value, all of which boxd has written or validated."""

    media_type = "application/json"

    def __init__(self, value: Shape, status: int = HTTPStatus.OK, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(value, status, headers)

    def render(self, content: object) -> bytes:
        return to_json(content, inf_nan_mode="null")


class MendedJsonReply(JsonReply[Shape]):
    """A response with one JSON value that holds a server's own words, which may be invalid Unicode or infinity."""

    def render(self, content: object) -> bytes:
        return dump(content).encode()


class RenderedJsonReply(Response, Generic[Shape]):
    """A response that is made from JSON text, for a reply that is too large to encode each time."""

    media_type = "application/json"


class ClosingStream(StreamingResponse):
    """A streamed response whose generator is closed as soon as the client leaves, even while it has nothing to send."""

    def __init__(
        self,
        source: AsyncGenerator[Any],
        encode: Callable[[Any], bytes] = bytes,
        *,
        headers: Mapping[str, str] | None = None,
        media_type: str | None = None,
    ) -> None:
        super().__init__((encode(value) async for value in source), headers=headers, media_type=media_type)
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._source):
            with contextlib.suppress(OSError):  # The client has left in the middle of a write.
                await first_of(self.stream_response(send), self.listen_for_disconnect(receive))


class JsonLines(ClosingStream, Generic[Shape]):
    """A response that streams one JSON object a line."""

    media_type = "application/x-ndjson"

    def __init__(self, objects: AsyncGenerator[Shape]) -> None:
        super().__init__(objects, lambda value: json.dumps(value).encode() + b"\n")


def error_response(error: BoxdError, status: int | None = None) -> Response:
    """Return the response for a failed request. It has the error's own status, unless `status` is given."""
    reply: ErrorReply = {"error": error_json(error)}
    headers = {"WWW-Authenticate": "Bearer"} if error.status == HTTPStatus.UNAUTHORIZED else None
    if isinstance(error, RateLimitedError):
        headers = {"Retry-After": str(error.retry_after_sec)}
    return Response(json.dumps(reply), status or error.status, headers, "application/json")


def close_reason(error: BoxdError) -> str:
    """Return as much of an error as fits in the frame that closes a WebSocket."""
    reason = f"{error.code}: {error.message}"
    # The cut may fall inside a character, whose first bytes are then dropped.
    return reason.encode()[:_MAX_REASON_BYTES].decode(errors="ignore")


class EventQueue:
    """Carries the events of some work to one client.

    A client that falls far behind misses some, so that it cannot hold up the work. The server's log has them all.
    """

    def __init__(self) -> None:
        # None marks the end of the work.
        self._queue: asyncio.Queue[Event | None] = asyncio.Queue()

    def add(self, event: Event) -> None:
        """Queue an event. This is the `Listener` to give the work."""
        if self._queue.qsize() < _MAX_WAITING_EVENTS:
            self._queue.put_nowait(event)

    async def during(self, work: Awaitable[object]) -> AsyncGenerator[EventJson]:
        """Run `work`, and yield its events and lastly how it ended. Closing the generator cancels the work."""
        task = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: self._queue.put_nowait(None))
        try:
            while event := await self._queue.get():
                # `boxd run` also gets `output` events this way. They are not public, and so have no shape.
                yield cast(EventJson, event.as_json())
        finally:
            task.cancel()
            await asyncio.wait([task])

        error = ShuttingDownError() if task.cancelled() else task.exception()
        if error is None:
            yield {"event": "done"}
        elif isinstance(error, BoxdError):
            yield {"event": "error", "error": error_json(error)}
        else:
            raise error


def stream_progress(work: Callable[[Listener], Awaitable[object]]) -> JsonLines[EventJson]:
    """Return a response that runs `work`, and streams the events that it gives its listener."""
    events = EventQueue()
    return JsonLines(events.during(work(events.add)))
