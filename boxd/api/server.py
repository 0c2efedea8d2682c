"""The listening sockets, and the web server on them."""

import contextlib
import grp
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from boxd.errors import InvalidConfigError
from boxd.spec.config import MEGABYTE, DaemonLimits, split_address


class _WebSockets(WebSocketsSansIOProtocol):
    def keepalive_timeout(self) -> None:
        if self.read_paused and self.writable.is_set() and self.ping_timeout:
            # The answer may be among what the relay has left unread while it waits, for a bounded time, on the server.
            self.pong_timer = self.loop.call_later(self.ping_timeout, self.keepalive_timeout)
            return
        super().keepalive_timeout()
        # uvicorn's close waits for unsent data to leave, which it never does once a client has vanished.
        self.transport.abort()


class WebServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, limits: DaemonLimits) -> None:
        config = uvicorn.Config(
            app,
            ws=_WebSockets,
            ws_max_size=2 * limits.max_message_mb * MEGABYTE,
            ws_per_message_deflate=False,
            ws_ping_interval=limits.client_timeout_sec / 3,
            ws_ping_timeout=limits.client_timeout_sec * 2 / 3,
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

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The daemon handles signals, so that it can stop the processes while their clients still hear why."""
        yield


def unix_listener(path: Path, group: str | None) -> socket.socket:
    """Only the daemon's user and `group` can open it, from the moment that it exists."""
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    os.fchmod(listener.fileno(), 0o600)  # Linux gives the new file this mode.
    # Through its directory's descriptor, because a socket's own path is limited to 107 bytes.
    directory = os.open(path.parent, os.O_PATH)
    try:
        listener.bind(f"/proc/self/fd/{directory}/{path.name}")
    finally:
        os.close(directory)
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
