"""The byte streams that the backend protocol speaks of, and their implementations on asyncio's streams."""

import asyncio
import contextlib
import socket
import ssl
import struct
from typing import Protocol

from boxd.streams import limit_unsent, send, send_end

_CHUNK_BYTES = 64 * 1024
_HALF_CLOSED_SEC = 5
# With this value of SO_LINGER, closing a socket resets its connection.
_LINGER_FOR_NO_TIME = struct.pack("ii", 1, 0)


class ByteReader(Protocol):
    """A process's output. An asyncio.StreamReader is one as it stands."""

    async def read(self, max_bytes: int, /) -> bytes:
        """Wait for some bytes, and return at most `max_bytes`. The result is empty at the end of the stream."""

    def at_eof(self) -> bool:
        """Tell whether the stream has ended, and all of it has been read."""


class ByteWriter(Protocol):
    """A process's input. Writing never waits, so that a message costs no turn of the event loop while there is room."""

    def write(self, data: bytes) -> None:
        """Send the bytes, or queue them if they cannot be sent now. If the stream is closed, they are dropped."""

    def has_backlog(self) -> bool:
        """Tell whether bytes are queued. If so, await `drain` before writing more, or the queue has no bound."""

    async def drain(self) -> None:
        """Wait until the queue has room for more, or until the stream is closed."""

    def is_closed(self) -> bool:
        """Tell whether either end has closed the stream."""

    def close(self) -> None:
        """End the stream after the bytes that are queued. It may be called more than once."""


class ByteStream(Protocol):
    """A connection that carries bytes both ways. Its methods raise OSError once the connection has broken."""

    async def read(self, max_bytes: int) -> bytes:
        """Wait for some bytes, and return at most `max_bytes`. The result is empty once the other end has finished."""

    async def write(self, data: bytes) -> None:
        """Send the bytes, and wait until none of them is queued. Closing the stream then loses nothing."""

    async def write_eof(self) -> None:
        """Tell the other end that nothing more will be written. Reading may go on."""

    def reset(self) -> None:
        """Break the connection off, so that the other end gets an error and not the end of the stream."""


class OwnedStream(ByteStream, Protocol):
    """A ByteStream that whoever has got it must close."""

    def close(self) -> None:
        """Close the connection at once. It may be called more than once, and after `reset`."""


class AsyncioWriter:
    """A ByteWriter that writes to one of asyncio's streams."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._transport = writer.transport

    def write(self, data: bytes) -> None:
        # uvloop raises RuntimeError at a write to a transport that has closed.
        if not self._transport.is_closing():
            self._transport.write(data)

    def has_backlog(self) -> bool:
        return not self._transport.is_closing() and self._transport.get_write_buffer_size() > 0

    async def drain(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self._writer.drain()

    def is_closed(self) -> bool:
        return self._transport.is_closing()

    def close(self) -> None:
        self._writer.close()


class SocketStream:
    """A ByteStream on a TCP connection. Its owner must close it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        limit_unsent(writer.transport, 0)

    async def read(self, max_bytes: int) -> bytes:
        return await self._reader.read(max_bytes)

    async def write(self, data: bytes) -> None:
        if not send(self._writer, data):
            raise ConnectionResetError
        await self._writer.drain()

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        """Go on with TLS, as a client of `host`."""
        await self._writer.start_tls(context, server_hostname=host)

    async def write_eof(self) -> None:
        if self._writer.can_write_eof():
            send_end(self._writer)
        else:
            # TLS to a proxy cannot pass the end on, and a database may never hang up. So the wait is bounded.
            await asyncio.wait_for(self._writer.wait_closed(), _HALF_CLOSED_SEC)

    def reset(self) -> None:
        self._set_option(socket.SO_LINGER, _LINGER_FOR_NO_TIME)
        self.close()

    def keep_alive(self) -> None:
        """Have the kernel probe an idle connection, so that it breaks if the other end has vanished."""
        self._set_option(socket.SO_KEEPALIVE, 1)

    def close(self) -> None:
        """Close the connection at once."""
        self._writer.transport.abort()

    def _set_option(self, option: int, value: int | bytes) -> None:
        with contextlib.suppress(OSError):
            if not self._writer.is_closing():
                self._writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, option, value)


async def copy_both_ways(first: ByteStream, second: ByteStream) -> bool:
    """Pass each stream's bytes and end on to the other. Return True once both have ended, or False if one breaks."""
    is_complete = True
    try:
        async with asyncio.TaskGroup() as directions:
            directions.create_task(_copy(first, second))
            directions.create_task(_copy(second, first))
    except* OSError:
        is_complete = False
    return is_complete


async def _copy(source: ByteStream, destination: ByteStream) -> None:
    while chunk := await source.read(_CHUNK_BYTES):
        await destination.write(chunk)
    await destination.write_eof()
