"""The listening sockets, and the web server on them."""

import asyncio
import contextlib
import grp
import math
import os
import socket
import ssl
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from boxd.api.crowds import Crowd
from boxd.api.http_connection import HTTP_CONNECTION, HttpConnection
from boxd.api.waiting_room import WaitingRoom
from boxd.api.websocket_asgi import AsgiWebSocket
from boxd.api.websocket_connection import WebSocketConnection
from boxd.errors import InvalidConfigError
from boxd.files import short_path
from boxd.model.config import MEGABYTE, DaemonLimits, split_address
from boxd.shares import within_open_files
from boxd.tasks import Tasks
from boxd.tenants import STRANGER

HEADERS_TIMEOUT_SEC = 10
# How long the requests that are still open have to end, once the server closes.
_CLOSING_SEC = 1
# The connections that wait for a request may have an eighth of the daemon's open files.
_MAX_WAITING_CONNECTIONS = 2048
_FILES_FOR_A_WAITING_CONNECTION = 8


class WebServer:
    """Serves an ASGI app on one listening socket.

    uvicorn speaks HTTP. It makes each connection's protocol by calling its `http` option, and calls its `ws` option
    when a request asks for a WebSocket. Those two options are where boxd's own protocols come in.
    """

    def __init__(
        self,
        app: ASGIApp,
        limits: DaemonLimits,
        tls: ssl.SSLContext | None = None,
        headers_timeout_sec: float = HEADERS_TIMEOUT_SEC,
    ) -> None:
        self._app = app
        self._limits = limits
        self._headers_timeout_sec = headers_timeout_sec
        self._http_connections: set[HttpConnection] = set()
        self._waiting_room = WaitingRoom(within_open_files(_MAX_WAITING_CONNECTIONS, _FILES_FOR_A_WAITING_CONNECTION))
        self._websockets: dict[WebSocketConnection, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        self._arrivals = Crowd()
        self._departures = Crowd()
        self._make_uvicorn_protocol = _uvicorn_http_protocol(app)
        config = uvicorn.Config(
            self._serve_request,
            interface="asgi3",
            # These are typed as classes, and are only ever called.
            http=cast(type[asyncio.Protocol], self._make_http_connection),
            ws=cast(type[asyncio.Protocol], self._make_websocket),
            ssl_context_factory=(lambda *_: tls) if tls else None,
            # At its default of 5 s it would hang up just as httpx, which keeps a connection as long, uses one again.
            timeout_keep_alive=math.ceil(headers_timeout_sec),
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            log_level="warning",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_CLOSING_SEC,
        )
        self._uvicorn = _UvicornWithoutSignals(config)

    async def serve(self, listener: socket.socket) -> None:
        """Serve until `close` is called."""
        try:
            await self._uvicorn.serve([listener])
        finally:
            await self._tasks.close()

    async def close(self) -> None:
        """Close every connection, and make `serve` return."""
        # The routes get a moment to close their WebSockets themselves, since only they can tell a client why.
        if self._websockets:
            await asyncio.wait(self._websockets.values(), timeout=_CLOSING_SEC)
        for websocket in self._websockets:
            websocket.shut_down()
        self._uvicorn.should_exit = True

    @property
    def has_unsent_data(self) -> bool:
        """Whether some client has yet to be sent what a route wrote for it."""
        connections: list[HttpConnection | WebSocketConnection] = [*self._http_connections, *self._websockets]
        return any(connection.has_unsent_data for connection in connections)

    def _make_http_connection(self, *, app_state: dict[str, Any], **arguments: Any) -> HttpConnection:
        # uvicorn copies this state into the scope of each request, which is how a request finds its connection.
        state = dict(app_state)
        inner = self._make_uvicorn_protocol(app_state=state, **arguments)
        connection = HttpConnection(
            inner, self._headers_timeout_sec, self._http_connections, self._waiting_room, self._arrivals, self._tasks
        )
        state[HTTP_CONNECTION] = connection
        return connection

    async def _serve_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: HttpConnection = scope["state"][HTTP_CONNECTION]
        scope["client"] = connection.peer
        with connection.serving_request():
            await self._app(scope, receive, send)

    def _make_websocket(self, *, app_state: dict[str, Any], **_: Any) -> WebSocketConnection:
        connection: HttpConnection = app_state[HTTP_CONNECTION]
        connection.release()

        # A message over the limit fails alone, in the relay. Only one of twice that size closes the connection.
        max_bytes = 2 * self._limits.max_message_mb * MEGABYTE
        websocket = _WebSocketInACrowd(max_bytes, self._limits.client_timeout_sec, self._departures, self._tasks)
        task = self._tasks.spawn(AsgiWebSocket(websocket, connection.peer).serve(self._app))
        self._websockets[websocket] = task
        task.add_done_callback(lambda _: self._websockets.pop(websocket))
        return websocket


class _WebSocketInACrowd(WebSocketConnection):
    """A WebSocket whose route hears of its end a little later if many end at once, as when their program exits."""

    def __init__(self, max_message_bytes: int, client_timeout_sec: float, departures: Crowd, tasks: Tasks) -> None:
        super().__init__(max_message_bytes, client_timeout_sec)
        self._departures = departures
        self._servers_tasks = tasks

    def connection_lost(self, exc: Exception | None) -> None:
        if self._departures.lets_through():
            super().connection_lost(exc)
        else:
            self._servers_tasks.spawn(self._end_in_its_turn(exc))

    async def _end_in_its_turn(self, error: Exception | None) -> None:
        await self._departures.wait(STRANGER)
        super().connection_lost(error)


class _UvicornWithoutSignals(uvicorn.Server):
    """A uvicorn server that leaves signals alone.

    The daemon handles them, so that it can stop the processes while their clients still hear why.
    """

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _uvicorn_http_protocol(app: ASGIApp) -> Callable[..., asyncio.Protocol]:
    """The protocol class that uvicorn itself uses with the option `http="h11"`."""
    config = uvicorn.Config(app, http="h11", ws="none", lifespan="off", log_config=None)
    config.load()
    return config.http_protocol_class


def unix_listener(path: Path, group: str | None) -> socket.socket:
    """Listen on a Unix socket that only the daemon's user and `group` can open, from the moment that it exists."""
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    os.fchmod(listener.fileno(), 0o600)  # Linux gives the new file this mode.
    with short_path(path) as address:
        listener.bind(address)
    if group:
        try:
            os.chown(path, -1, grp.getgrnam(group).gr_gid)
        except (KeyError, PermissionError):
            listener.close()
            raise InvalidConfigError(
                f"socket_group: {group!r} is not a group that the daemon's user is in.",
                "Create the group and add that user to it, or correct boxd.toml.",
            ) from None
        path.chmod(0o660)
    listener.listen()
    return listener


def tcp_listener(address: str) -> socket.socket:
    """Listen on an address that is written as HOST:PORT."""
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise InvalidConfigError(
            f"listen: cannot listen on {address}: {error.strerror}.", "Stop what uses that address, or choose another."
        ) from None
