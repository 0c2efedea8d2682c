"""A session with the merged server, for a client before MCP 2026-07-28. The SDK's server answers its messages.

A daemon has hundreds of idle sessions, so a session has no task or queue of its own beside the SDK's loop.
"""

import contextlib
from typing import Any, Self

import anyio
from mcp.server import NotificationOptions, Server
from mcp.server.runner import serve_loop
from mcp.shared.message import ServerMessageMetadata, SessionMessage
from mcp.types import JSONRPCError, JSONRPCResponse

from boxd.api.streamable.transport import SessionTransport
from boxd.catalog.catalog import Catalog, Selection
from boxd.catalog.pacing import Pace
from boxd.errors import NotFoundError
from boxd.protocol.messages import dump, notification
from boxd.tasks import Tasks


async def serve_merged_session(
    server: Server[Any], catalog: Catalog, selection: Selection, transport: SessionTransport
) -> None:
    """Serve the session until it ends."""
    transport.bounds_the_work = True
    changes = NotificationOptions(prompts_changed=True, resources_changed=True, tools_changed=True)
    options = server.create_initialization_options(changes)
    # The agent may be removed during the wait, which each of the session's requests is then told.
    with contextlib.suppress(NotFoundError):
        options.instructions = await catalog.instructions(selection)

    stream = _SdkStream(transport)
    announcer = _ChangeAnnouncer(transport)
    stop_watching = catalog.watch(selection, announcer.note)
    try:
        await serve_loop(server, stream, stream, lifespan_state={}, init_options=options)
    finally:
        stop_watching()
        # The SDK's objects refer to each other, so all that they still have waits for a full garbage collection.
        options.instructions = None
        await announcer.close()


class _SdkStream:
    """A transport as the stream that the SDK's server reads from and writes to. Closing it lets go of the transport."""

    def __init__(self, transport: SessionTransport) -> None:
        self._transport: SessionTransport | None = transport

    async def receive(self) -> SessionMessage:
        post = await self._transport.receive() if self._transport else None
        if post is None:
            raise anyio.ClosedResourceError
        return SessionMessage(post.message, ServerMessageMetadata(request_context=post.request))

    async def send(self, item: SessionMessage) -> None:
        if self._transport is None:
            raise anyio.ClosedResourceError
        message = item.message
        text = message.model_dump_json(by_alias=True, exclude_unset=True)
        if not isinstance(message, JSONRPCResponse | JSONRPCError):
            related = item.metadata.related_request_id if isinstance(item.metadata, ServerMessageMetadata) else None
            await self._transport.send(text, related)
        elif message.id is not None:
            self._transport.send_reply(message.id, text, is_error=isinstance(message, JSONRPCError))

    async def aclose(self) -> None:
        self._transport = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SessionMessage:
        try:
            return await self.receive()
        except anyio.ClosedResourceError:
            raise StopAsyncIteration from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        await self.aclose()


class _ChangeAnnouncer:
    """Tells the client of each list that changes. Changes that come while it is slow to read are told once."""

    def __init__(self, transport: SessionTransport) -> None:
        self._transport = transport
        self._changed: set[str] = set()
        self._is_announcing = False
        self._tasks = Tasks()

    def note(self, capability: str) -> None:
        self._changed.add(capability)
        if not self._is_announcing:
            self._is_announcing = True
            self._tasks.spawn(self._announce(Pace()))

    async def close(self) -> None:
        await self._tasks.close()

    async def _announce(self, pace: Pace) -> None:
        while self._changed:
            # One edit can wake hundreds of sessions at once.
            await pace.step()
            await self._transport.send(dump(notification(f"notifications/{self._changed.pop()}/list_changed")), None)
        self._is_announcing = False
