"""The connection on which the engine carries the stdio of a container or an exec.

Input is sent as plain bytes. The two outputs come back together, in chunks. Each chunk has a header that tells which
output it belongs to and how long it is.
"""

import asyncio
import struct
from collections.abc import AsyncIterator
from typing import NamedTuple

# The header has the number of the output's descriptor, three unused bytes, and the size of the chunk.
_HEADER = struct.Struct(">B3xI")
_STDERR_DESCRIPTOR = 2


class OutputChunk(NamedTuple):
    """Some bytes that a command wrote to its stdout or to its stderr."""

    data: bytes
    is_stderr: bool


class AttachedStream:
    """A connection to the stdio of a container or an exec. Its owner must close it.

    Iterating over it gives the bytes of both outputs, mixed. `chunks` tells them apart.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        # What is written here reaches the command, if the stream was attached to its stdin.
        self.stdin = writer

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self.chunks():
            yield chunk.data

    async def chunks(self) -> AsyncIterator[OutputChunk]:
        """Yield the chunks of output until the stream ends."""
        while True:
            chunk = await self._read_chunk()
            if chunk is None:
                return
            yield chunk

    def close(self) -> None:
        """Drop the connection at once. If it is attached to a container's stdin, that is closed too."""
        self.stdin.transport.abort()

    async def _read_chunk(self) -> OutputChunk | None:
        """Wait for the next chunk. The result is None if the stream has ended or broken."""
        try:
            header = await self._reader.readexactly(_HEADER.size)
            descriptor, size = _HEADER.unpack(header)
            data = await self._reader.readexactly(size)
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        return OutputChunk(data, is_stderr=descriptor == _STDERR_DESCRIPTOR)
