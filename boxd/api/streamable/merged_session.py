"""A session with the merged server, for a client before MCP 2026-07-28. The SDK's server answers its messages."""

import asyncio
import contextlib
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.server import NotificationOptions, Server
from mcp.server.runner import serve_loop
from mcp.shared.message import ServerMessageMetadata, SessionMessage
from mcp.types import JSONRPCError, JSONRPCResponse
from starlette.requests import Request

from boxd.api.streamable.transport import SessionTransport
from boxd.catalog.catalog import Catalog, Selection
from boxd.catalog.pacing import Pace
from boxd.errors import NotFoundError
from boxd.protocol.messages import dump, notification
from boxd.tasks import first_of


async def serve_session(
    server: Server[Any], catalog: Catalog, selection: Selection, opening: Request, transport: SessionTransport
) -> None:
    """Serve the session until it ends."""
    to_server, server_input = anyio.create_memory_object_stream[SessionMessage | Exception]()
    server_output, from_server = anyio.create_memory_object_stream[SessionMessage]()
    changes = NotificationOptions(prompts_changed=True, resources_changed=True, tools_changed=True)
    options = server.create_initialization_options(changes)
    # The agent may be removed during the wait, which each of the session's requests is then told.
    with contextlib.suppress(NotFoundError):
        options.instructions = await catalog.instructions(selection)
    with to_server, server_input, server_output, from_server:
        await first_of(
            serve_loop(server, server_input, server_output, lifespan_state={}, init_options=options),
            _pass_to_server(transport, to_server),
            _pass_to_client(from_server, transport),
            _announce_changes(catalog, selection, transport),
        )


async def _pass_to_server(
    transport: SessionTransport, to_server: MemoryObjectSendStream[SessionMessage | Exception]
) -> None:
    while post := await transport.receive():
        await to_server.send(SessionMessage(post.message, ServerMessageMetadata(request_context=post.request)))


async def _pass_to_client(from_server: MemoryObjectReceiveStream[SessionMessage], transport: SessionTransport) -> None:
    async for item in from_server:
        message = item.message
        text = message.model_dump_json(by_alias=True, exclude_unset=True)
        if not isinstance(message, JSONRPCResponse | JSONRPCError):
            related = item.metadata.related_request_id if isinstance(item.metadata, ServerMessageMetadata) else None
            await transport.send(text, related)
        elif message.id is not None:
            transport.send_reply(message.id, text, is_error=isinstance(message, JSONRPCError))


async def _announce_changes(catalog: Catalog, selection: Selection, transport: SessionTransport) -> None:
    """Tell the client of each list that changes. Changes that come while it is slow to read are told once."""
    changed: set[str] = set()
    any_changed = asyncio.Event()

    def note(capability: str) -> None:
        changed.add(capability)
        any_changed.set()

    stop_watching = catalog.watch(selection, note)
    pace = Pace()
    try:
        while True:
            await any_changed.wait()
            any_changed.clear()
            while changed:
                # One edit can wake hundreds of sessions at once.
                await pace.step()
                await transport.send(dump(notification(f"notifications/{changed.pop()}/list_changed")), None)
    finally:
        stop_watching()
