"""The SDK's transport, but a call whose reply comes at once gets it as plain JSON.

Opening an event stream is a third of the cost of such a call. The SDK's own JSON mode would lose progress, logs and
the server's questions, so here any of those, or a slow reply, still makes the response a stream.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream
from mcp.server import streamable_http
from mcp.server.streamable_http import EventMessage, StreamableHTTPServerTransport
from mcp.types import DEFAULT_NEGOTIATED_VERSION, JSONRPCError, JSONRPCRequest, JSONRPCResponse
from pydantic import ValidationError
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

_PROMPT_SEC = 1
_ENDED = (anyio.EndOfStream, anyio.ClosedResourceError, anyio.BrokenResourceError)


class Transport(StreamableHTTPServerTransport):
    async def _handle_post_request(self, scope: Scope, request: Request, receive: Receive, send: Send) -> None:
        if not (call := await self._plain_call(request)) or not self._read_stream_writer:
            await super()._handle_post_request(scope, request, receive, send)
            return
        key, first = str(call.id), None
        ends = anyio.create_memory_object_stream[EventMessage](streamable_http.REQUEST_STREAM_BUFFER_SIZE)
        self._request_streams[key] = ends
        with ends[0], ends[1]:
            try:
                with contextlib.suppress(TimeoutError, *_ENDED):
                    await self._read_stream_writer.send(
                        self._create_session_message(call, request, key, DEFAULT_NEGOTIATED_VERSION)
                    )
                    async with asyncio.timeout(_PROMPT_SEC):
                        first = await ends[1].receive()
                await self._response(first, ends[1])(scope, receive, send)
            finally:
                if self._request_streams.get(key) is ends:
                    del self._request_streams[key]

    async def _plain_call(self, request: Request) -> JSONRPCRequest | None:
        """None for any other request, and for one that the SDK would refuse."""
        is_ours = request.headers.get(streamable_http.MCP_SESSION_ID_HEADER) == self.mcp_session_id
        if is_ours and all(streamable_http.check_accept_headers(request)) and self._check_content_type(request):
            with contextlib.suppress(ValidationError):
                call = JSONRPCRequest.model_validate_json(await request.body(), by_name=False)
                return call if call.method == "tools/call" else None
        return None

    def _response(self, first: EventMessage | None, rest: MemoryObjectReceiveStream[EventMessage]) -> Response:
        if first and _is_a_reply(first):
            return self._create_json_response(first.message)

        async def events(event: EventMessage | None) -> AsyncIterator[dict[str, Any]]:
            with contextlib.suppress(*_ENDED):
                while event := event or await rest.receive():
                    yield self._create_event_data(event)
                    if _is_a_reply(event):
                        return
                    event = None

        headers = {
            "Cache-Control": "no-cache, no-transform",
            streamable_http.MCP_SESSION_ID_HEADER: self.mcp_session_id or "",
        }
        return EventSourceResponse(events(first), headers=headers)


def _is_a_reply(event: EventMessage) -> bool:
    return isinstance(event.message, JSONRPCResponse | JSONRPCError)
