"""Connects the MCP SDK, 1.x or 2.x, to a server's process through the daemon's WebSocket relay.

`boxd run` imports this module and must start quickly, so the SDK and its dependencies are imported only when used.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from websockets.asyncio.client import ClientConnection, connect, unix_connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.typing import Subprotocol

from . import _http
from ._address import CONNECT_TIMEOUT_SEC, Address, query, route
from ._errors import error_from_close, from_reply, unavailable

if TYPE_CHECKING:
    from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
    from mcp import StdioServerParameters
    from mcp.shared.message import SessionMessage

    Streams = tuple[MemoryObjectReceiveStream[SessionMessage | Exception], MemoryObjectSendStream[SessionMessage]]

_CLOSE_TIMEOUT_SEC = 1


@contextlib.asynccontextmanager
async def box_client(
    server: str | Mapping[str, Any] | StdioServerParameters,
    *,
    url: str | None = None,
    token: str | None = None,
    agent: str | None = None,
    on_progress: _http.ProgressCallback | None = None,
) -> AsyncIterator[Streams]:
    """Run a server in a sandbox, and yield the same pair of streams as the SDK's `stdio_client`. It needs asyncio.

    It waits until the server's process runs, and raises BoxError if that fails.

    Args:
        server: The name of a saved server, a spec, or the SDK's parameters.
        url: The daemon's address. See `Box` for the default.
        token: The token to send to that daemon.
        agent: The agent that the process belongs to, and whose keys it gets.
        on_progress: A function that is called with each step of a pull or an install.
    """
    import anyio
    from mcp.shared.message import SessionMessage
    from mcp.types import JSONRPCMessage
    from pydantic import TypeAdapter, ValidationError

    if not isinstance(server, str | Mapping):
        server = server.model_dump(mode="json", include={"command", "args", "env", "cwd"})

    parser: TypeAdapter[JSONRPCMessage] = TypeAdapter(JSONRPCMessage)
    to_sdk, read_stream = anyio.create_memory_object_stream[SessionMessage | Exception](0)
    write_stream, from_sdk = anyio.create_memory_object_stream[SessionMessage](0)

    async def forward_to_sdk(relay: ClientConnection) -> None:
        with to_sdk, contextlib.suppress(ConnectionClosed, anyio.BrokenResourceError):
            async for frame in relay:
                try:
                    message = parser.validate_json(frame)
                except ValidationError as error:
                    await to_sdk.send(error)
                else:
                    await to_sdk.send(SessionMessage(message))

    async def forward_to_relay(relay: ClientConnection) -> None:
        with from_sdk:
            async for item in from_sdk:
                frame = item.message.model_dump_json(by_alias=True, exclude_unset=True)
                # The SDK learns of a closed connection when `read_stream` ends, so no error is raised here.
                with contextlib.suppress(ConnectionClosed):
                    await relay.send(frame)

    with to_sdk, read_stream, write_stream, from_sdk:
        async with open_relay(Address.find(url, token), server, on_progress, agent=agent) as relay:
            # A task group would wrap the caller's own exceptions in an ExceptionGroup, so these are plain tasks.
            tasks = [asyncio.create_task(forward_to_sdk(relay)), asyncio.create_task(forward_to_relay(relay))]
            try:
                yield read_stream, write_stream
            finally:
                for task in tasks:
                    task.cancel()
                with anyio.CancelScope(shield=True):
                    await asyncio.wait(tasks)


@contextlib.asynccontextmanager
async def open_relay(
    address: Address,
    server: str | Mapping[str, Any],
    on_progress: _http.ProgressCallback | None,
    *,
    label: str | None = None,
    agent: str | None = None,
    subprotocol: str = "mcp",
    headers: Mapping[str, str] | None = None,
) -> AsyncIterator[ClientConnection]:
    """Yield a WebSocket to a process of the server, once that process runs.

    `server` is a name or a spec. A spec is first posted to the daemon, with `label` and `headers`.
    """
    if isinstance(server, str):
        name = server
    else:
        name = await _post_spec(address, server, label, headers)

    path = route("servers", name) + "/ws" + query(events="true", agent=agent)
    relay = await open_websocket(address, path, subprotocol)
    try:
        await _wait_until_running(relay, on_progress)
        yield relay
    finally:
        try:
            await relay.close()
        finally:
            # If the caller is being cancelled, `close` is interrupted. This ends the connection all the same.
            relay.transport.abort()


def working_directory() -> str | None:
    """Return the current directory, or None if it has been removed."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


async def _post_spec(
    address: Address, spec: Mapping[str, Any], label: str | None, headers: Mapping[str, str] | None
) -> str:
    """Give the daemon a spec to run without saving it, and return the name by which to connect to it."""
    path = "/v1/servers" + query(label=label or None, directory=working_directory())
    reply = await _http.request(address, "POST", path, dict(spec), headers)
    return str(reply["name"])


async def _wait_until_running(relay: ClientConnection, on_progress: _http.ProgressCallback | None) -> None:
    """Read the progress events that the daemon sends before the first MCP message."""
    try:
        while True:
            event = json.loads(await relay.recv())
            if event["event"] == "done":
                return
            _http.report_event(event, on_progress)
    except ConnectionClosed as closed:
        message = "The connection to the daemon ended while the server was being prepared."
        raise error_from_close(closed.rcvd, message) from None


async def open_websocket(address: Address, path: str, subprotocol: str | None = None) -> ClientConnection:
    """Open a WebSocket to a route of the daemon. A refusal raises BoxError."""
    # This turns http:// into ws://, and https:// into wss://.
    uri = "ws" + address.base_url.removeprefix("http") + path
    try:
        open_connection: Callable[..., Awaitable[ClientConnection]] = connect
        if address.socket:
            open_connection = partial(unix_connect, sock=await address.open_unix_socket())
        return await open_connection(
            uri=uri,
            subprotocols=[Subprotocol(subprotocol)] if subprotocol else None,
            additional_headers=address.headers,
            compression=None,
            proxy=None,
            # The daemon enforces the limit on a message's size.
            max_size=None,
            # The daemon may rightly leave a ping unread while a server is busy.
            ping_timeout=None,
            open_timeout=CONNECT_TIMEOUT_SEC,
            close_timeout=_CLOSE_TIMEOUT_SEC,
        )
    except InvalidStatus as refusal:
        raise from_reply(refusal.response.status_code, bytes(refusal.response.body)) from None
    except OSError as error:
        raise address.unreachable_error(error) from None
    except WebSocketException as error:
        raise unavailable(f"The relay could not be opened: {error}") from None
