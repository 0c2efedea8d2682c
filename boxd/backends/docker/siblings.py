"""Counts the processes that share a uid in a session, as those with the same kept HOME do."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class Siblings:
    """The processes of one uid in a session. Each is counted from before it starts until it is killed.

    While others still run, a process can be killed only by searching for its gid. But only a kill of the whole uid is
    sure to reach a process that keeps forking. So the last of them is ended that way.
    """

    def __init__(self) -> None:
        self._count = 0
        # This is held while one of the processes is being killed.
        self._kill_lock = asyncio.Lock()

    async def join(self) -> None:
        """Count a process that is about to start. It may be started once this has returned."""
        if self._count == 0:
            await self._wait_for_a_kill_of_the_uid()
        self._count += 1

    @contextlib.asynccontextmanager
    async def leave(self) -> AsyncIterator[bool]:
        """Stop counting a process, which the caller must kill inside the block.

        The block is told whether this process is the last. If so, no other can join until the block has ended.
        """
        async with self._kill_lock:
            self._count -= 1
            is_last = self._count == 0
            yield is_last

    async def _wait_for_a_kill_of_the_uid(self) -> None:
        """Wait if the last process is just being killed, because that kill would reach a new process too."""
        async with self._kill_lock:
            pass
