"""What boxd adds to each HTTP connection: a deadline for a request's headers, and the user behind a Unix socket."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple, cast

from boxd.api.crowds import Crowd
from boxd.api.waiting_room import WaitingRoom
from boxd.tasks import Tasks
from boxd.tenants import Tenant

# Linux's `struct ucred`: a pid, a uid and a gid.
_CREDENTIALS = struct.Struct("iII")
# The key of a request's HttpConnection in the state of its ASGI scope.
HTTP_CONNECTION = "http_connection"


class Peer(NamedTuple):
    """The other end of a connection, as the `client` of an ASGI scope.

    On a Unix socket `host` names a user, as in "uid 1000", and `port` is the id of that user's process.
    """

    host: str
    port: int


class HttpConnection(asyncio.Protocol):
    """One client's connection. It passes every event on to `inner`, the protocol that speaks HTTP.

    A client that has not sent a request's headers has shown no token, and is in no tenant's share. So whenever no
    request is being served, the client has `headers_timeout_sec` to send the next one's, or is hung up on. It is in
    `waiting_room` except while a tenant's request is served.

    It is a member of `open_connections` for as long as it is open and speaks HTTP. If many requests arrive at
    once, `arrivals` has them parsed over several passes of the event loop, by tasks that `tasks` owns.
    """

    _transport: asyncio.Transport

    def __init__(
        self,
        inner: asyncio.Protocol,
        headers_timeout_sec: float,
        open_connections: set["HttpConnection"],
        waiting_room: WaitingRoom,
        arrivals: Crowd,
        tasks: Tasks,
    ) -> None:
        self.peer: Peer | None = None
        self._inner = inner
        self._headers_timeout_sec = headers_timeout_sec
        self._open_connections = open_connections
        self._waiting_room = waiting_room
        self._arrivals = arrivals
        self._tasks = tasks
        # What has been read, and waits for its turn to be parsed.
        self._unparsed = b""
        self._tenant: Tenant | None = None
        self._open_requests = 0
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def has_unsent_data(self) -> bool:
        return self._transport.get_write_buffer_size() > 0

    @contextlib.contextmanager
    def serving_request(self) -> Iterator[None]:
        """Lift the deadline while a request is served. With pipelining, one may begin before the last has ended."""
        self._open_requests += 1
        self._cancel_deadline()
        try:
            yield
        finally:
            self._open_requests -= 1
            if not self._open_requests and self in self._open_connections:
                self._wait_for_a_request()

    def note_tenant(self, tenant: Tenant) -> None:
        """Take note that the request which is being served counts in that tenant's share."""
        self._tenant = tenant
        self._waiting_room.leave(self._transport)

    def release(self) -> None:
        """Stop watching the connection, because it has closed or become a WebSocket."""
        self._open_connections.discard(self)
        self._waiting_room.leave(self._transport)
        self._cancel_deadline()
        # The two refer to each other, and would both stay until a garbage collection.
        self._inner = asyncio.Protocol()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.peer = _peer_of(transport)
        self._open_connections.add(self)
        self._wait_for_a_request()
        self._inner.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        inner = self._inner
        self.release()
        inner.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._unparsed:
            self._unparsed += data
        elif self._open_requests or self._arrivals.lets_through():
            self._inner.data_received(data)
        else:
            self._unparsed = data
            self._transport.pause_reading()
            self._tasks.spawn(self._parse_in_its_turn())

    def eof_received(self) -> bool | None:
        self._parse_what_waits()
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    @property
    def _owner(self) -> Tenant | str | None:
        """The tenant of its last request, or else its address."""
        address = self.peer.host if self.peer else None
        return self._tenant or address

    async def _parse_in_its_turn(self) -> None:
        await self._arrivals.wait(self._owner)
        self._parse_what_waits()

    def _parse_what_waits(self) -> None:
        data = self._unparsed
        self._unparsed = b""
        if data and not self._transport.is_closing():
            self._transport.resume_reading()
            self._inner.data_received(data)

    def _wait_for_a_request(self) -> None:
        self._waiting_room.enter(self._transport, self._owner)
        self._deadline = asyncio.get_running_loop().call_later(self._headers_timeout_sec, self._transport.close)

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None


def _peer_of(transport: asyncio.BaseTransport) -> Peer | None:
    """Return the other end, or None for a TCP connection that was reset before its address could be read."""
    connection = transport.get_extra_info("socket")
    if connection.family == socket.AF_UNIX:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, _ = _CREDENTIALS.unpack(credentials)
        return Peer(f"uid {uid}", pid)
    address = transport.get_extra_info("peername")
    return Peer(address[0], address[1]) if address else None
