"""The daemon's ends of a process's stdio, as streams."""

import asyncio
import contextlib
import fcntl
import io
import os
from functools import partial

from boxd.streams import limit_unsent

_PIPE_BYTES = 1024 * 1024
_PENDING_INPUT_BYTES = 4 * 1024 * 1024


class Pipes:
    stdin: asyncio.StreamWriter

    def __init__(self) -> None:
        self.stdout, self.stderr = asyncio.StreamReader(_PIPE_BYTES // 4), asyncio.StreamReader()
        self._reading: list[asyncio.ReadTransport] = []
        self._writing: asyncio.WriteTransport | None = None

    async def connect(self, stdin: int, stdout: int, stderr: int) -> None:
        """The caller still closes its descriptors."""
        for descriptor in (stdin, stdout):
            with contextlib.suppress(PermissionError):  # Past the user's quota a pipe keeps its usual size.
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        await self.read(stdout, self.stdout)
        await self.read(stderr, self.stderr)
        loop = asyncio.get_running_loop()
        self._writing, flow = await loop.connect_write_pipe(
            partial(asyncio.StreamReaderProtocol, asyncio.StreamReader()), _for_the_loop(stdin, "wb")
        )
        limit_unsent(self._writing, _PENDING_INPUT_BYTES)
        self.stdin = asyncio.StreamWriter(self._writing, flow, None, loop)

    async def read(self, descriptor: int, reader: asyncio.StreamReader) -> None:
        """Feed `reader` from a pipe, until `close`."""
        reading, _ = await asyncio.get_running_loop().connect_read_pipe(
            partial(asyncio.StreamReaderProtocol, reader), _for_the_loop(descriptor, "rb")
        )
        self._reading.append(reading)

    def close(self) -> None:
        while self._reading:
            self._reading.pop().close()
        if self._writing:
            self._writing.abort()


def _for_the_loop(descriptor: int, mode: str) -> io.FileIO:
    # uvloop closes a pipe's descriptor and then its file too, which would close whatever another thread had
    # opened under that number in between.
    return io.FileIO(os.dup(descriptor), mode, closefd=False)
