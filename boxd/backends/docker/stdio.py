"""The two ways for a process's stdio to travel: over FIFOs, or through the engine on the exec's own socket."""

import asyncio
import contextlib
import os
from pathlib import Path
from typing import Protocol

from boxd.backends import ByteReader, ByteWriter
from boxd.backends.docker import scripts
from boxd.backends.docker.execs import Exec
from boxd.backends.local.pipes import Pipes
from boxd.backends.streams import AsyncioWriter
from boxd.streams import limit_unsent, open_pipe, send, send_end

_CHUNK_BYTES = 256 * 1024
_PENDING_BYTES = 4 * 1024 * 1024
_MAX_LAUNCH_BYTES = 64 * 1024
_LAST_OUTPUT_SEC = 3
_LOOK_SEC = 0.5


class Stdio(Protocol):
    """The way that one process's stdio travels. The streams exist once `connect` has returned."""

    @property
    def stdin(self) -> ByteWriter:
        """The process's input."""

    @property
    def stdout(self) -> ByteReader:
        """The process's output."""

    @property
    def stderr(self) -> ByteReader:
        """The process's error output."""

    async def launched(self, command: Exec) -> bytes:
        """What the launcher says, up to STARTED or its end."""

    async def connect(self, command: Exec) -> None:
        """Call once the launcher has said STARTED."""

    async def wait(self, command: Exec) -> None:
        """Return once the process has exited."""

    def begin_to_stop(self) -> None: ...

    async def finish(self, command: Exec) -> None:
        """Call once all that the process started is dead. Its output ends after this."""

    def close(self) -> None: ...


class Fifos:
    """The daemon's ends are opened first, so that the process's own opens do not block."""

    def __init__(self, directory: Path) -> None:
        def open_end(name: str, flags: int) -> int:
            descriptor = os.open(directory / name, flags | os.O_NONBLOCK)
            self._opened.append(descriptor)
            return descriptor

        self._opened: list[int] = []
        self._pipes = Pipes()
        self.stdout, self.stderr = self._pipes.stdout, self._pipes.stderr
        try:
            open_end("stdin", os.O_RDONLY)  # A FIFO cannot be opened for writing until it has a reader.
            self._stdin = open_end("stdin", os.O_WRONLY)
            self._outputs = open_end("stdout", os.O_RDONLY), open_end("stderr", os.O_RDONLY)
        except OSError:
            self.close()
            raise

    async def launched(self, command: Exec) -> bytes:
        return await command.read(until=scripts.STARTED)

    async def connect(self, command: Exec) -> None:
        """Until the process holds its ends, a read would find an end of file."""
        await self._pipes.connect(self._stdin, *self._outputs)
        self.stdin = self._pipes.stdin
        self._close_descriptors()

    async def wait(self, command: Exec) -> None:
        # The launcher gave up the exec's own streams, so they carry nothing more, and end when the process does.
        await command.read()

    def begin_to_stop(self) -> None:
        self.stdin.close()

    async def finish(self, command: Exec) -> None:
        command.output.close()

    def close(self) -> None:
        self._close_descriptors()
        self._pipes.close()

    def _close_descriptors(self) -> None:
        while self._opened:
            os.close(self._opened.pop())


class ExecSocket:
    """One socket carries both outputs, so a reader that is behind on one holds up the other."""

    def __init__(self) -> None:
        self._ends: list[asyncio.StreamWriter] = []
        self._is_stopping = False
        self._pumps: list[asyncio.Task[None]] = []
        # What the process itself said before the launcher's last word had been read. stderr can overtake that.
        self._early: list[tuple[bool, bytes]] = []

    async def launched(self, command: Exec) -> bytes:
        said = complaints = b""
        while frame := await command.output.read_frame():
            if frame[0]:
                complaints = (complaints + frame[1])[-_MAX_LAUNCH_BYTES:]
                continue
            said, started, rest = (said[-_MAX_LAUNCH_BYTES:] + frame[1]).partition(scripts.STARTED)
            if started:
                self._early = [(True, complaints), (False, rest)]
                return said + started
        return said + complaints

    async def connect(self, command: Exec) -> None:
        typed, self._input = await open_pipe(_CHUNK_BYTES, self._ends)
        limit_unsent(self._input.transport, _PENDING_BYTES)
        self.stdin = AsyncioWriter(self._input)
        self.stdout, stdout = await open_pipe(_CHUNK_BYTES, self._ends)
        self.stderr, stderr = await open_pipe(_CHUNK_BYTES, self._ends)
        self._outputs = stdout, stderr
        self._pumps = [asyncio.create_task(self._from_engine(command)), asyncio.create_task(_copy(typed, command))]

    async def wait(self, command: Exec) -> None:
        await asyncio.wait(self._pumps[:1])

    def begin_to_stop(self) -> None:
        """The engine does little else for a container while an exec's output waits, so from now on none does."""
        self._is_stopping = True
        self.stdin.close()

    async def finish(self, command: Exec) -> None:
        await asyncio.wait(self._pumps[:1], timeout=_LAST_OUTPUT_SEC)
        for pump in self._pumps:
            pump.cancel()
        command.output.close()
        await asyncio.wait(self._pumps)

    def close(self) -> None:
        for pump in self._pumps:
            pump.cancel()
        while self._ends:
            self._ends.pop().transport.abort()

    async def _from_engine(self, command: Exec) -> None:
        try:
            while frame := self._early.pop() if self._early else await command.output.read_frame():
                unread = (output := self._outputs[frame[0]]).transport.get_write_buffer_size
                if unread() < _PENDING_BYTES and send(output, frame[1]):
                    while unread() > _CHUNK_BYTES and not (self._is_stopping or output.is_closing()):
                        await self._wait_for_the_reader(output, command)
        finally:
            self._input.transport.abort()
            for output in self._outputs:
                output.close()

    async def _wait_for_the_reader(self, output: asyncio.StreamWriter, command: Exec) -> None:
        """For a while. The process may exit meanwhile, and the socket would tell of that last."""
        try:
            with contextlib.suppress(ConnectionError):
                await asyncio.wait_for(output.drain(), _LOOK_SEC)
        except TimeoutError:
            if not (await command.inspect()).get("Running"):
                self._is_stopping = True


async def _copy(typed: asyncio.StreamReader, command: Exec) -> None:
    engine = command.output.writer
    with contextlib.suppress(ConnectionError):
        while (chunk := await typed.read(_CHUNK_BYTES)) and send(engine, chunk):
            await engine.drain()
        send_end(engine)
