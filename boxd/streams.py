"""Streams whose far end may go at any moment. uvloop raises RuntimeError at a write to one that has closed."""

import asyncio
import contextlib
import socket


def send(writer: asyncio.StreamWriter, data: bytes) -> bool:
    """Tells whether the stream was still open. If not, the data is dropped, and a read finds the stream's end."""
    if writer.is_closing():
        return False
    writer.write(data)
    return True


def send_end(writer: asyncio.StreamWriter) -> None:
    if not writer.is_closing():
        writer.write_eof()


def limit_unsent(transport: asyncio.WriteTransport, most_bytes: int) -> None:
    if not transport.is_closing():
        transport.set_write_buffer_limits(most_bytes)


async def one_way(limit: int, ends: list[asyncio.StreamWriter]) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """A pipe within this process. What must be closed is added to `ends`, even if this fails."""
    near, far = socket.socketpair()
    with contextlib.ExitStack() as unconnected:
        unconnected.callback(far.close)
        reader, unused = await asyncio.open_connection(sock=near, limit=limit)
        ends.append(unused)
        unconnected.pop_all()
    _, writer = await asyncio.open_connection(sock=far)
    ends.append(writer)
    return reader, writer
