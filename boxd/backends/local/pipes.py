"""The daemon's ends of a process's stdio, as streams."""

import asyncio
import contextlib
import fcntl
import io
import os
from functools import partial

from boxd.backends.streams import AsyncioWriter
from boxd.streams import limit_unsent

_PIPE_BYTES = 1024 * 1024
_PENDING_INPUT_BYTES = 4 * 1024 * 1024


class Pipes:
    """The streams of one process whose stdio is pipes or FIFOs. `stdin` exists once `connect` has returned."""

    stdin: AsyncioWriter

    def __init__(self) -> None:
        self.stdout = asyncio.StreamReader(_PIPE_BYTES // 4)
        self.stderr = asyncio.StreamReader()
        self._read_transports: list[asyncio.ReadTransport] = []
        self._write_transport: asyncio.WriteTransport | None = None

    async def connect(self, stdin: int, stdout: int, stderr: int) -> None:
        """Connect the streams to copies of these descriptors. The caller still closes its own."""
        for descriptor in (stdin, stdout):
            # Past the user's quota, a pipe keeps its usual size.
            with contextlib.suppress(PermissionError):
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        await self.feed(self.stdout, stdout)
        await self.feed(self.stderr, stderr)

        loop = asyncio.get_running_loop()
        make_protocol = partial(asyncio.StreamReaderProtocol, asyncio.StreamReader())
        self._write_transport, protocol = await loop.connect_write_pipe(make_protocol, _file_for_the_loop(stdin, "wb"))
        limit_unsent(self._write_transport, _PENDING_INPUT_BYTES)
        self.stdin = AsyncioWriter(asyncio.StreamWriter(self._write_transport, protocol, None, loop))

    async def feed(self, reader: asyncio.StreamReader, descriptor: int) -> None:
        """Feed `reader` from a pipe, until `close`."""
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            partial(asyncio.StreamReaderProtocol, reader), _file_for_the_loop(descriptor, "rb")
        )
        self._read_transports.append(transport)

    def close(self) -> None:
        """Close all the pipes, and drop whatever is still to be written."""
        while self._read_transports:
            self._read_transports.pop().close()
        if self._write_transport:
            self._write_transport.abort()


def _file_for_the_loop(descriptor: int, mode: str) -> io.FileIO:
    # uvloop closes a pipe's descriptor and then its file too, which would close whatever another thread had
    # opened under that number in between.
    return io.FileIO(os.dup(descriptor), mode, closefd=False)
