"""A server process in a container. Its stdio travels over FIFOs, not through the engine."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from boxd.sandbox import Exit, Usage
from boxd.sandbox.docker.execs import Exec
from boxd.sandbox.family import Family
from boxd.sandbox.pipes import Pipes
from boxd.tasks import in_thread


class Fifos:
    """The daemon's ends of a process's stdio. They are opened first, so that the process's own opens do not block."""

    def __init__(self, directory: Path) -> None:
        def open_end(name: str, flags: int) -> int:
            descriptor = os.open(directory / name, flags | os.O_NONBLOCK)
            self._opened.append(descriptor)
            return descriptor

        self._opened: list[int] = []
        self._pipes: Pipes | None = None
        try:
            open_end("stdin", os.O_RDONLY)  # A FIFO cannot be opened for writing until it has a reader.
            self._stdin = open_end("stdin", os.O_WRONLY)
            self._outputs = open_end("stdout", os.O_RDONLY), open_end("stderr", os.O_RDONLY)
        except OSError:
            self.close()
            raise

    async def connect(self) -> Pipes:
        """Call once the process holds its ends. Until then a read would find an end of file."""
        self._pipes = Pipes()
        await self._pipes.connect(self._stdin, *self._outputs)
        self._close_descriptors()
        return self._pipes

    def close(self) -> None:
        self._close_descriptors()
        if self._pipes:
            self._pipes.close()

    def _close_descriptors(self) -> None:
        while self._opened:
            os.close(self._opened.pop())


class DockerProcess:
    def __init__(
        self,
        command: Exec,
        pid: int,
        everyone: int,
        pipes: Pipes,
        send_signal: Callable[[int, int], Awaitable[object]],
        reap: Callable[[], Awaitable[Exit]],
        is_session_lost: Callable[[], bool],
    ) -> None:
        """`everyone` is how `kill` names the process and all that it started."""
        self._everyone = everyone
        self.stdin, self.stdout, self.stderr = pipes.stdin, pipes.stdout, pipes.stderr
        self._command = command
        self._pid = pid
        self._pipes = pipes
        self._send_signal = send_signal
        self._reap = reap
        self._is_session_lost = is_session_lost
        self._exited = False

    async def signal(self, number: int) -> None:
        await self._send_signal(number, self._pid)

    async def wait(self) -> None:
        # The launcher gave up the exec's own streams, so they carry nothing more, and end when the process does.
        await self._command.read()
        self._exited = True

    async def stop(self, grace_sec: float) -> Exit:
        self.stdin.close()
        if grace_sec and not await self._exits_within(grace_sec):
            await self._send_signal(int(signal.SIGTERM), self._everyone)
            await self._exits_within(grace_sec)
        status = await self._command.status() if self._exited else None
        limits = await self._reap()
        self._command.output.close()
        # The engine records a status for a process that it killed with its container, too.
        return replace(limits, status=None if self._is_session_lost() else status)

    def close(self) -> None:
        self._command.output.close()
        self._pipes.close()

    async def usage(self) -> Usage | None:
        pid = (await self._command.inspect()).get("Pid")
        return await in_thread(Family(pid).usage) if pid and not self._exited else None

    async def _exits_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.wait(), seconds)
        return self._exited
