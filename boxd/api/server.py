"""The listening sockets, and the web server on them."""

import asyncio
import contextlib
import grp
import os
import socket
import ssl
import struct
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.http11 import Request
from websockets.protocol import State

from boxd.api.frames import Splitter, text_frames
from boxd.errors import InvalidConfigError
from boxd.sandbox.files import short_path
from boxd.spec.config import MEGABYTE, DaemonLimits, split_address

_HEADERS_TIMEOUT_SEC = 10


def _peer(transport: asyncio.BaseTransport) -> tuple[str, int] | None:
    """For a Unix socket, the user and the process at its other end."""
    connection = transport.get_extra_info("socket")
    if connection.family != socket.AF_UNIX:
        return None
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return f"uid {uid}", pid


class _Http(H11Protocol):
    """Hangs up on a client that is slow to ask. It has shown no token yet, and is counted against no limit."""

    _patience: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.client = _peer(transport) or self.client
        self._patience = self.loop.call_later(_HEADERS_TIMEOUT_SEC, self._hang_up_if_idle)

    def on_response_complete(self) -> None:
        self._patience.cancel()
        self._patience = self.loop.call_later(_HEADERS_TIMEOUT_SEC, self._hang_up_if_idle)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._patience.cancel()
        super().connection_lost(exc)

    def _hang_up_if_idle(self) -> None:
        if self in self.connections and (self.cycle is None or self.cycle.response_complete):
            self.transport.close()


class _Inbox(asyncio.Queue[Any]):
    _queue: deque[Any]

    def take_texts(self) -> list[str]:
        texts = []
        while self._queue and "text" in self._queue[0]:
            texts.append(self._queue.popleft()["text"])
        return texts


class WebSockets(WebSocketsSansIOProtocol):
    """A route finds it in its scope's extensions, and can move many frames for the price of one system call."""

    queue: _Inbox

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.client = _peer(transport) or self.client
        self.queue = _Inbox()
        self._splitter = Splitter()

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if hasattr(self, "scope"):
            self.scope["extensions"][__name__] = {"connection": self}

    def data_received(self, data: bytes) -> None:
        if not self.handshake_initiated:
            super().data_received(data)
            return
        is_behind = not self.queue.empty()
        for piece in self._splitter.feed(data):
            if self.transport.is_closing():
                return
            if isinstance(piece, bytes):
                super().data_received(piece)
            elif not self.close_sent:
                self.queue.put_nowait({"type": "websocket.receive", "text": piece})
        # uvicorn stops reading at each message until that is taken, which costs two system calls.
        if is_behind and not (self.read_paused or self.close_sent or self.transport.is_closing()):
            self.read_paused = True
            self.transport.pause_reading()

    def take_texts(self) -> list[str]:
        """The text frames that are next, and have arrived already."""
        texts = self.queue.take_texts()
        if self.read_paused and self.queue.empty() and not self.transport.is_closing():
            self.read_paused = False
            self.transport.resume_reading()
        return texts

    async def send_texts(self, texts: list[str]) -> None:
        """Does nothing once the connection has closed."""
        await self.writable.wait()
        if self.conn.state is State.OPEN and not self.transport.is_closing():
            self.transport.write(text_frames(texts))

    def keepalive_timeout(self) -> None:
        if self.read_paused and self.writable.is_set() and self.ping_timeout:
            # The answer may be among what the relay has left unread while it waits, for a bounded time, on the server.
            self.pong_timer = self.loop.call_later(self.ping_timeout, self.keepalive_timeout)
            return
        super().keepalive_timeout()
        # uvicorn's close waits for unsent data to leave, which it never does once a client has vanished.
        self.transport.abort()


class WebServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, limits: DaemonLimits, tls: ssl.SSLContext | None = None) -> None:
        config = uvicorn.Config(
            app,
            http=_Http,
            ws=WebSockets,
            ssl_context_factory=(lambda *_: tls) if tls else None,
            ws_max_size=2 * limits.max_message_mb * MEGABYTE,
            ws_per_message_deflate=False,
            ws_ping_interval=limits.client_timeout_sec / 3,
            ws_ping_timeout=limits.client_timeout_sec * 2 / 3,
            # At its default of 5 s it would hang up just as httpx, which keeps a connection as long, uses one again.
            timeout_keep_alive=_HEADERS_TIMEOUT_SEC,
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            # At the level below, uvicorn logs each WebSocket's address, and so its ?token=.
            log_level="warning",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)

    @property
    def has_unsent_data(self) -> bool:
        return any(each.transport.get_write_buffer_size() for each in self.server_state.connections)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The daemon handles signals, so that it can stop the processes while their clients still hear why."""
        yield


def unix_listener(path: Path, group: str | None) -> socket.socket:
    """Only the daemon's user and `group` can open it, from the moment that it exists."""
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
    host, port = split_address(address)
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InvalidConfigError(
            f"listen: cannot listen on {address}: {error.strerror}.", "Stop what uses that address, or choose another."
        ) from None
