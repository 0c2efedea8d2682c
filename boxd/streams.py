"""Writing to a stream whose far end may go at any moment. uvloop raises RuntimeError once one has closed."""

import asyncio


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
