"""The relay as a transport for the MCP SDK, 1.x or 2.x."""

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
from ._errors import from_close, from_reply, unavailable

if TYPE_CHECKING:
    from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
    from mcp import StdioServerParameters
    from mcp.shared.message import SessionMessage

    Streams = tuple[MemoryObjectReceiveStream[SessionMessage | Exception], MemoryObjectSendStream[SessionMessage]]


@contextlib.asynccontextmanager
async def box_client(
    server: str | Mapping[str, Any] | StdioServerParameters,
    *,
    url: str | None = None,
    token: str | None = None,
    agent: str | None = None,
    on_progress: _http.Progress | None = None,
) -> AsyncIterator[Streams]:
    """Like the SDK's `stdio_client`, for a saved server's name, a spec or the SDK's parameters. It needs asyncio.

    It waits until the server's process runs, and raises BoxError if that fails.
    With `agent` the process is that agent's, and has its keys.
    `on_progress` is given each step of a pull or an install.
    """
    import anyio
    from mcp.shared.message import SessionMessage
    from mcp.types import JSONRPCMessage
    from pydantic import TypeAdapter, ValidationError

    if not isinstance(server, str | Mapping):
        server = server.model_dump(mode="json", include={"command", "args", "env", "cwd"})
    parser: TypeAdapter[JSONRPCMessage] = TypeAdapter(JSONRPCMessage)
    incoming, read = anyio.create_memory_object_stream[SessionMessage | Exception](0)
    write, outgoing = anyio.create_memory_object_stream[SessionMessage](0)

    async def receive(relay: ClientConnection) -> None:
        with incoming, contextlib.suppress(ConnectionClosed, anyio.BrokenResourceError):
            async for frame in relay:
                try:
                    await incoming.send(SessionMessage(parser.validate_json(frame)))
                except ValidationError as error:
                    await incoming.send(error)

    async def send(relay: ClientConnection) -> None:
        with outgoing:
            async for item in outgoing:
                # The end of `read` is how the SDK learns of a closed connection.
                with contextlib.suppress(ConnectionClosed):
                    await relay.send(item.message.model_dump_json(by_alias=True, exclude_unset=True))

    with incoming, read, write, outgoing:
        async with open_relay(Address.find(url, token), server, on_progress, agent=agent) as relay:
            # Not a task group, which would wrap the caller's own exceptions in a group.
            pumps = asyncio.create_task(receive(relay)), asyncio.create_task(send(relay))
            try:
                yield read, write
            finally:
                for pump in pumps:
                    pump.cancel()
                with anyio.CancelScope(shield=True):
                    await asyncio.wait(pumps)


@contextlib.asynccontextmanager
async def open_relay(
    address: Address,
    server: str | Mapping[str, Any],
    on_progress: _http.Progress | None,
    *,
    label: str | None = None,
    agent: str | None = None,
    subprotocol: str = "mcp",
    headers: Mapping[str, str] | None = None,
) -> AsyncIterator[ClientConnection]:
    """A connection to a process of the server, once that runs. `headers` are sent with a spec."""
    if not isinstance(server, str):
        path = f"/v1/servers{query(label=label or None, directory=working_directory())}"
        server = str((await _http.request(address, "POST", path, dict(server), headers))["name"])
    relay = await _connect(address, f"{route('servers', server)}/ws{query(events='true', agent=agent)}", subprotocol)
    try:
        try:
            while not _http.is_done(json.loads(await relay.recv()), on_progress):
                pass
        except ConnectionClosed as closed:
            raise from_close(
                closed.rcvd, "The connection to the daemon ended while the server was being prepared."
            ) from None
        yield relay
    finally:
        try:
            await relay.close()
        finally:
            relay.transport.abort()  # Even if the caller is being cancelled.


def working_directory() -> str | None:
    """None if it has been removed."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


async def _connect(address: Address, path: str, subprotocol: str) -> ClientConnection:
    try:
        open_websocket: Callable[..., Awaitable[ClientConnection]] = connect
        if address.socket:
            open_websocket = partial(unix_connect, sock=await address.unix_connection())
        return await open_websocket(
            uri=f"ws{address.base.removeprefix('http')}{path}",
            subprotocols=[Subprotocol(subprotocol)],
            additional_headers=address.headers,
            compression=None,
            proxy=None,
            # The daemon enforces the size limit, and may rightly leave a ping unread while a server is busy.
            max_size=None,
            ping_timeout=None,
            open_timeout=CONNECT_TIMEOUT_SEC,
            close_timeout=1,
        )
    except InvalidStatus as refusal:
        raise from_reply(refusal.response.status_code, bytes(refusal.response.body)) from None
    except OSError as error:
        raise address.unreachable(error) from None
    except WebSocketException as error:
        raise unavailable(f"The relay could not be opened: {error}") from None
