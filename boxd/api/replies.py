"""Errors, and streams of JSON lines."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from boxd.diagnostics import Event
from boxd.errors import BoxdError, ShuttingDownError
from boxd.protocol.messages import dump
from boxd.telemetry.progress import Listener

_MAX_WAITING_EVENTS = 1000
STREAMS_EVENTS: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "One JSON object a line. `event` is `progress` or `warning`, and lastly `done` or `error`.",
        "content": {"application/x-ndjson": {}},
    }
}


def error_response(error: BoxdError, status: int | None = None) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else None
    return Response(json.dumps({"error": error.as_json()}), status or error.status, headers, "application/json")


def as_json(value: object) -> Response:
    """For what has a server's words, which may not be valid Unicode or finite numbers."""
    return Response(dump(value), media_type="application/json")


class JsonLines(StreamingResponse):
    """Its generator is closed as soon as the client leaves, even while it has nothing to say."""

    def __init__(self, objects: AsyncGenerator[Mapping[str, object]]) -> None:
        super().__init__((json.dumps(value) + "\n" async for value in objects), media_type="application/x-ndjson")
        self._objects = objects

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sides = (
            asyncio.create_task(self.stream_response(send)),
            asyncio.create_task(self.listen_for_disconnect(receive)),
        )
        try:
            done, _ = await asyncio.wait(sides, return_when=asyncio.FIRST_COMPLETED)
            with contextlib.suppress(OSError):
                done.pop().result()
        finally:
            for side in sides:
                side.cancel()
            await asyncio.wait(sides)
            await self._objects.aclose()


class Events:
    """Carries progress to one client. If the client falls behind it misses some; the server's log has it all."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[Event | None] = asyncio.Queue()

    def add(self, event: Event) -> None:
        if self._queue.qsize() < _MAX_WAITING_EVENTS:
            self._queue.put_nowait(event)

    async def during(self, work: Awaitable[object]) -> AsyncGenerator[dict[str, Any]]:
        """The events as JSON until `work` ends, and then how it ended. Closing this cancels the work."""
        task = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: self._queue.put_nowait(None))
        try:
            while event := await self._queue.get():
                yield event.as_json()
        finally:
            task.cancel()
            await asyncio.wait([task])
        error = ShuttingDownError() if task.cancelled() else task.exception()
        if error is None:
            yield {"event": "done"}
        elif isinstance(error, BoxdError):
            yield {"event": "error", "error": error.as_json()}
        else:
            raise error


def progress_of(work: Callable[[Listener], Awaitable[object]]) -> JsonLines:
    events = Events()
    return JsonLines(events.during(work(events.add)))
