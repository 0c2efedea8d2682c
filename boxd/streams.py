"""Helpers for asyncio streams whose other end may close at any moment.

uvloop raises RuntimeError on a write to a stream that has closed, so each helper checks first.
"""

import asyncio
import contextlib
import socket


def send(writer: asyncio.StreamWriter, data: bytes) -> bool:
    """Write `data` if the stream is open, and return whether it was.

    If it was not, the data is dropped. The caller finds out at its next read, which meets the end of the stream.
    """
    if writer.is_closing():
        return False
    writer.write(data)
    return True


def send_end(writer: asyncio.StreamWriter) -> None:
    """Close the writing half of the stream, if the stream is still open."""
    if not writer.is_closing():
        writer.write_eof()


def limit_unsent(transport: asyncio.WriteTransport, most_bytes: int) -> None:
    """Make `drain()` wait while more than `most_bytes` are buffered, if the transport is still open."""
    if not transport.is_closing():
        transport.set_write_buffer_limits(most_bytes)


async def open_pipe(limit: int, ends: list[asyncio.StreamWriter]) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Open a pipe within this process, and return its reader and its writer.

    `limit` is the reader's buffer limit. The caller must close every writer that this appends to `ends`, even if the
    call fails halfway.
    """
    read_socket, write_socket = socket.socketpair()

    # No stream owns the second socket yet, so it has to be closed here if connecting the first one fails.
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(write_socket.close)
        reader, unused_writer = await asyncio.open_connection(sock=read_socket, limit=limit)
        ends.append(unused_writer)
        on_failure.pop_all()

    _, writer = await asyncio.open_connection(sock=write_socket)
    ends.append(writer)
    return reader, writer
