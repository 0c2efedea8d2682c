"""Spreads a burst of clients over many passes of the event loop."""

import asyncio
from collections.abc import Hashable

from boxd.turns import Turns

_FOR_ONE_PASS = 4


class Crowd:
    """Counts the clients that come, or go, in one pass of the event loop.

    The loop serves all that is ready before it looks at its sockets again. So a thousand requests that arrive together
    would hold up every other client, though each is quick.
    """

    def __init__(self) -> None:
        self._in_this_pass = 0
        self._turns = Turns(_FOR_ONE_PASS)

    def lets_through(self) -> bool:
        """Count one more client, and tell whether it may be served now. If not, it must `wait`."""
        if not self._in_this_pass:
            asyncio.get_running_loop().call_soon(self._begin_a_pass)
        self._in_this_pass += 1
        return self._in_this_pass <= _FOR_ONE_PASS

    async def wait(self, tenant: Hashable) -> None:
        """Return in a later pass. Tenants take turns, so a quiet one does not wait for another's burst."""
        async with self._turns.take(tenant):
            await asyncio.sleep(0)

    def _begin_a_pass(self) -> None:
        self._in_this_pass = 0
