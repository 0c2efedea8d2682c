"""Keeps track of the processes that have one uid in a session, as those with the same kept HOME do."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class Siblings:
    """The processes of one uid, counted from before each starts until it has been killed.

    Only a kill of the whole uid is sure to reach a process that keeps forking, so the last of them is ended that way.
    """

    def __init__(self) -> None:
        self._count = 0
        self._leaving = asyncio.Lock()

    async def join(self) -> None:
        if self._count == 0:
            async with self._leaving:  # The kill of the last one would take this one too.
                pass
        self._count += 1

    @contextlib.asynccontextmanager
    async def leave(self) -> AsyncIterator[bool]:
        """Kill the process inside this block. It tells whether that is the last."""
        async with self._leaving:
            self._count -= 1
            yield self._count == 0
