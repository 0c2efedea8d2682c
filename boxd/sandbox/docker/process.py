"""A server process in a container. Its stdio travels over FIFOs, not through the engine."""

import asyncio
import contextlib
import fcntl
import io
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from boxd.sandbox import Exit, Usage
from boxd.sandbox.docker.execs import Exec
from boxd.tasks import in_thread

_PIPE_BYTES = 1024 * 1024
_PENDING_INPUT_BYTES = 4 * 1024 * 1024


class Fifos:
    """The daemon's ends of a process's stdio. They are opened first, so that the process's own opens do not block."""

    def __init__(self, directory: Path) -> None:
        def open_end(name: str, flags: int) -> int:
            descriptor = os.open(directory / name, flags | os.O_NONBLOCK)
            self._opened.append(descriptor)
            return descriptor

        self._opened: list[int] = []
        self._reading: list[asyncio.ReadTransport] = []
        self._writing: asyncio.WriteTransport | None = None
        try:
            open_end("stdin", os.O_RDONLY)  # A FIFO cannot be opened for writing until it has a reader.
            self._stdin = open_end("stdin", os.O_WRONLY)
            self._outputs = open_end("stdout", os.O_RDONLY), open_end("stderr", os.O_RDONLY)
        except OSError:
            self.close()
            raise
        for descriptor in (self._stdin, self._outputs[0]):
            with contextlib.suppress(PermissionError):  # Past the user's quota a pipe keeps its usual size.
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    async def connect(self) -> tuple[asyncio.StreamWriter, asyncio.StreamReader, asyncio.StreamReader]:
        """Call once the process holds its ends. Until then a read would find an end of file."""
        loop = asyncio.get_running_loop()
        readers = asyncio.StreamReader(_PIPE_BYTES // 4), asyncio.StreamReader()
        for reader, descriptor in zip(readers, self._outputs, strict=True):
            pipe = _for_the_loop(descriptor, "rb")
            reading, _ = await loop.connect_read_pipe(partial(asyncio.StreamReaderProtocol, reader), pipe)
            self._reading.append(reading)
        self._writing, flow = await loop.connect_write_pipe(
            partial(asyncio.StreamReaderProtocol, asyncio.StreamReader()), _for_the_loop(self._stdin, "wb")
        )
        self._writing.set_write_buffer_limits(_PENDING_INPUT_BYTES)
        self._close_descriptors()
        return asyncio.StreamWriter(self._writing, flow, None, loop), *readers

    def close(self) -> None:
        self._close_descriptors()
        while self._reading:
            self._reading.pop().close()
        if self._writing:
            self._writing.abort()

    def _close_descriptors(self) -> None:
        while self._opened:
            os.close(self._opened.pop())


def _for_the_loop(descriptor: int, mode: str) -> io.FileIO:
    # uvloop closes a pipe's descriptor and then its file too, which would close whatever another thread had
    # opened under that number in between.
    return io.FileIO(os.dup(descriptor), mode, closefd=False)


class DockerProcess:
    def __init__(
        self,
        command: Exec,
        fifos: Fifos,
        streams: tuple[asyncio.StreamWriter, asyncio.StreamReader, asyncio.StreamReader],
        terminate: Callable[[], Awaitable[object]],
        reap: Callable[[], Awaitable[Exit]],
    ) -> None:
        self.stdin, self.stdout, self.stderr = streams
        self._command = command
        self._fifos = fifos
        self._terminate = terminate
        self._reap = reap
        self._exited = False

    async def wait(self) -> None:
        # The launcher gave up the exec's own streams, so they carry nothing more, and end when the process does.
        await self._command.read()
        self._exited = True

    async def stop(self, grace_sec: float) -> Exit:
        self.stdin.close()
        if grace_sec and not await self._exits_within(grace_sec):
            await self._terminate()
            await self._exits_within(grace_sec)
        status = await self._command.status() if self._exited else None
        limits = await self._reap()
        self._command.output.close()
        return replace(limits, status=status)

    def close(self) -> None:
        self._command.output.close()
        self._fifos.close()

    async def usage(self) -> Usage | None:
        pid = (await self._command.inspect()).get("Pid")
        return await in_thread(_measure, pid) if pid and not self._exited else None

    async def _exits_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.wait(), seconds)
        return self._exited


def _measure(pid: int) -> Usage | None:
    try:
        first = psutil.Process(pid)
        family = [first, *first.children(recursive=True)]
    except psutil.Error:
        return None
    cpu, memory = 0.0, 0
    for process in family:
        with contextlib.suppress(psutil.Error):
            cpu += sum(process.cpu_times()[:4])
            memory += process.memory_info().rss
    return Usage(cpu, memory)
