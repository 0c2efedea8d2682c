"""A server process in a container."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable
from dataclasses import replace

from boxd.backends import Exit, Usage
from boxd.backends.docker.execs import Exec
from boxd.backends.docker.stdio import Stdio
from boxd.backends.local.process_tree import ProcessTree
from boxd.tasks import in_thread


class DockerProcess:
    def __init__(
        self,
        command: Exec,
        stdio: Stdio,
        signal_one: Callable[[int], Awaitable[object]],
        signal_all: Callable[[int], Awaitable[object]],
        reap: Callable[[], Awaitable[Exit]],
        is_session_lost: Callable[[], bool],
    ) -> None:
        """`signal_one` reaches the process itself, and `signal_all` also all that it started."""
        self.stdin, self.stdout, self.stderr = stdio.stdin, stdio.stdout, stdio.stderr
        self._command = command
        self._stdio = stdio
        self._signal_one = signal_one
        self._signal_all = signal_all
        self._reap = reap
        self._is_session_lost = is_session_lost
        self._exited = False

    async def signal(self, number: int) -> None:
        await self._signal_one(number)

    async def wait(self) -> None:
        await self._stdio.wait(self._command)
        self._exited = True

    async def stop(self, grace_sec: float) -> Exit:
        self._stdio.begin_to_stop()
        if grace_sec and not await self._exits_within(grace_sec):
            await self._signal_all(int(signal.SIGTERM))
            await self._exits_within(grace_sec)
        status = await self._command.status() if self._exited else None
        limits = await self._reap()
        await self._stdio.finish(self._command)
        # The engine records a status for a process that it killed with its container, too.
        return replace(limits, status=None if self._is_session_lost() else status)

    def close(self) -> None:
        self._command.output.close()
        self._stdio.close()

    async def usage(self) -> Usage | None:
        pid = (await self._command.inspect()).get("Pid")
        return await in_thread(ProcessTree(pid).usage) if pid and not self._exited else None

    async def _exits_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.wait(), seconds)
        return self._exited
