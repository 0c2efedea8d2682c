"""The two ways for a process's stdio to travel between the daemon and a container.

`FifoStdio` is the default, and keeps the engine off the path of a message. `EngineStdio` uses the stream that the
engine attaches to the exec. The setting `docker_stdio` chooses between them.
"""

import asyncio
import contextlib
import os
from pathlib import Path
from typing import Protocol

from boxd.backends import ByteReader, ByteWriter
from boxd.backends.docker import scripts
from boxd.backends.docker.attached_stream import OutputChunk
from boxd.backends.docker.execs import Exec
from boxd.backends.local.pipes import Pipes
from boxd.backends.streams import AsyncioWriter
from boxd.streams import limit_unsent, open_pipe, send, send_end

# This much is read at a time. Once more output than this is queued, the engine is made to wait for the reader.
_CHUNK_BYTES = 256 * 1024
# Once this much is queued on a stream, its writer must wait if it is input, and the rest is dropped if it is output.
_MAX_QUEUED_BYTES = 4 * 1024 * 1024
_MAX_LAUNCH_OUTPUT_BYTES = 64 * 1024
# How long the engine may take to deliver the last output of a process that has been killed.
_LAST_OUTPUT_SEC = 3
# While a reader is behind, the engine is asked this often whether the process still runs.
_EXIT_CHECK_INTERVAL_SEC = 0.5


class Stdio(Protocol):
    """The stdio of one process, whose exec runs the script `scripts.LAUNCH`.

    The methods are called in the order in which they stand here. The streams exist once `connect` has returned.
    """

    @property
    def stdin(self) -> ByteWriter:
        """The process's input."""

    @property
    def stdout(self) -> ByteReader:
        """The process's output."""

    @property
    def stderr(self) -> ByteReader:
        """The process's error output."""

    async def read_launch_output(self, command: Exec) -> bytes:
        """Return what the launch script prints. That ends with `scripts.STARTED`, unless the script has failed."""

    async def connect(self, command: Exec) -> None:
        """Connect the streams to the process. Call it once the launch script has printed `scripts.STARTED`."""

    async def wait_for_exit(self, command: Exec) -> None:
        """Wait until the process has exited. It may be cancelled, and called again."""

    def begin_to_stop(self) -> None:
        """Close the process's input, because the process is about to be stopped."""

    async def finish(self, command: Exec) -> None:
        """Close the exec's stream, so that the outputs end. Call it once all that the process started is dead."""

    def close(self) -> None:
        """Drop the streams, with whatever was not read. It may be called at any stage, also after a failed launch."""


class FifoStdio:
    """A `Stdio` that travels over the FIFOs named stdin, stdout and stderr in `directory`.

    It opens the daemon's ends at once. Make it before the process is launched, so that the process does not block
    when it opens its own ends.
    """

    stdin: ByteWriter

    def __init__(self, directory: Path) -> None:
        self._pipes = Pipes()
        self.stdout = self._pipes.stdout
        self.stderr = self._pipes.stderr

        self._open_descriptors: list[int] = []
        try:
            # A FIFO cannot be opened for writing until it has a reader, so the daemon is that reader for now.
            self._open(directory / "stdin", os.O_RDONLY)
            self._stdin_descriptor = self._open(directory / "stdin", os.O_WRONLY)
            self._stdout_descriptor = self._open(directory / "stdout", os.O_RDONLY)
            self._stderr_descriptor = self._open(directory / "stderr", os.O_RDONLY)
        except OSError:
            self.close()
            raise

    async def read_launch_output(self, command: Exec) -> bytes:
        return await command.read_output(until=scripts.STARTED)

    async def connect(self, command: Exec) -> None:
        # This cannot be done earlier: until the process holds its ends, a read would find the end of the file.
        await self._pipes.connect(self._stdin_descriptor, self._stdout_descriptor, self._stderr_descriptor)
        self.stdin = self._pipes.stdin
        # The pipes have their own copies of the descriptors.
        self._close_descriptors()

    async def wait_for_exit(self, command: Exec) -> None:
        # The launch script has switched to the FIFOs. So the exec's stream carries no more, and ends with the process.
        await command.read_output()

    def begin_to_stop(self) -> None:
        self.stdin.close()

    async def finish(self, command: Exec) -> None:
        command.stream.close()

    def close(self) -> None:
        self._close_descriptors()
        self._pipes.close()

    def _open(self, fifo: Path, flags: int) -> int:
        descriptor = os.open(fifo, flags | os.O_NONBLOCK)
        self._open_descriptors.append(descriptor)
        return descriptor

    def _close_descriptors(self) -> None:
        while self._open_descriptors:
            os.close(self._open_descriptors.pop())


class EngineStdio:
    """A `Stdio` that travels through the engine, on the exec's own stream.

    The caller's three streams are pipes within the daemon, and two tasks copy between those and the engine. One
    connection carries both outputs, so a reader that is behind on one of them holds up the other.
    """

    stdin: ByteWriter
    stdout: ByteReader
    stderr: ByteReader

    def __init__(self) -> None:
        self._pipe_ends: list[asyncio.StreamWriter] = []
        self._tasks: list[asyncio.Task[None]] = []
        # This is output of the process itself that was read together with the launch script's.
        self._early_output: list[OutputChunk] = []
        # While this is set, the engine's output is read no faster than the caller reads it.
        self._waits_for_readers = True

    async def read_launch_output(self, command: Exec) -> bytes:
        stdout = b""
        stderr = b""
        async for chunk in command.stream.chunks():
            if chunk.is_stderr:
                stderr = (stderr + chunk.data)[-_MAX_LAUNCH_OUTPUT_BYTES:]
                continue

            stdout = stdout[-_MAX_LAUNCH_OUTPUT_BYTES:] + chunk.data
            script_output, started, process_output = stdout.partition(scripts.STARTED)
            if started:
                # The process's stderr can overtake the script's last line, so what came on stderr is kept for it too.
                self._early_output = [OutputChunk(process_output, is_stderr=False), OutputChunk(stderr, is_stderr=True)]
                return script_output + started
        return stdout + stderr

    async def connect(self, command: Exec) -> None:
        stdin_reader, self._stdin_writer = await open_pipe(_CHUNK_BYTES, self._pipe_ends)
        limit_unsent(self._stdin_writer.transport, _MAX_QUEUED_BYTES)
        self.stdin = AsyncioWriter(self._stdin_writer)
        self.stdout, self._stdout_writer = await open_pipe(_CHUNK_BYTES, self._pipe_ends)
        self.stderr, self._stderr_writer = await open_pipe(_CHUNK_BYTES, self._pipe_ends)

        self._output_task = asyncio.create_task(self._copy_output(command))
        input_task = asyncio.create_task(_copy_input(stdin_reader, command.stream.stdin))
        self._tasks = [self._output_task, input_task]

    async def wait_for_exit(self, command: Exec) -> None:
        # Unlike awaiting the task itself, this leaves the task running if the caller is cancelled.
        await asyncio.wait([self._output_task])

    def begin_to_stop(self) -> None:
        # While an exec's output waits to be read, the engine does little else for its container. That would hold up
        # the kill, so from now on the output never waits.
        self._waits_for_readers = False
        self.stdin.close()

    async def finish(self, command: Exec) -> None:
        await asyncio.wait([self._output_task], timeout=_LAST_OUTPUT_SEC)
        self._cancel_tasks()
        command.stream.close()
        await asyncio.wait(self._tasks)

    def close(self) -> None:
        self._cancel_tasks()
        while self._pipe_ends:
            self._pipe_ends.pop().transport.abort()

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _copy_output(self, command: Exec) -> None:
        """Pass the process's output to the caller until the exec's stream ends, and then end the caller's streams."""
        try:
            while self._early_output:
                await self._deliver(self._early_output.pop(0), command)
            async for chunk in command.stream.chunks():
                await self._deliver(chunk, command)
        finally:
            self._stdin_writer.transport.abort()
            self._stdout_writer.close()
            self._stderr_writer.close()

    async def _deliver(self, chunk: OutputChunk, command: Exec) -> None:
        """Write a chunk to the output that it belongs to, and wait while the reader of that output is behind."""
        writer = self._stderr_writer if chunk.is_stderr else self._stdout_writer
        # The queue can grow this long only once nothing waits for the readers. Further output is then dropped.
        if writer.transport.get_write_buffer_size() >= _MAX_QUEUED_BYTES:
            return

        send(writer, chunk.data)
        while self._waits_for_readers and _is_reader_behind(writer):
            await self._wait_for_reader(writer, command)

    async def _wait_for_reader(self, writer: asyncio.StreamWriter, command: Exec) -> None:
        """Wait a short while for a reader to catch up, and stop waiting for good if the process has exited.

        The exec's stream tells of an exit only after all the output, which is held up here. So the engine is asked.
        """
        try:
            with contextlib.suppress(ConnectionError):
                await asyncio.wait_for(writer.drain(), _EXIT_CHECK_INTERVAL_SEC)
        except TimeoutError:
            if not await command.is_running():
                self._waits_for_readers = False


def _is_reader_behind(writer: asyncio.StreamWriter) -> bool:
    return not writer.is_closing() and writer.transport.get_write_buffer_size() > _CHUNK_BYTES


async def _copy_input(source: asyncio.StreamReader, engine: asyncio.StreamWriter) -> None:
    """Pass the caller's input to the engine until either of them closes, and then end the process's stdin."""
    with contextlib.suppress(ConnectionError):
        while True:
            data = await source.read(_CHUNK_BYTES)
            if not data or not send(engine, data):
                break
            await engine.drain()
        send_end(engine)
