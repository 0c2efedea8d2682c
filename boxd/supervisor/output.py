"""Reads what a program prints."""

import asyncio
from collections.abc import AsyncIterator

from boxd import backends
from boxd.telemetry.lines import OutputLines

_READ_BYTES = 16 * 1024


async def read_fairly(stream: backends.ByteReader) -> bytes:
    """Read the next piece of a process's output. It is empty at the end."""
    chunk = await stream.read(_READ_BYTES)
    # A read of buffered data never yields, so a flood would keep every other server's traffic waiting.
    if len(chunk) == _READ_BYTES:
        await asyncio.sleep(0)
    return chunk


async def read_lines(stream: backends.ByteReader) -> AsyncIterator[list[str]]:
    """Give the lines for a log as they come, until the stream ends."""
    lines = OutputLines()
    while chunk := await read_fairly(stream):
        yield lines.feed(chunk)
    yield lines.finish()
