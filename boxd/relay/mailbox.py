"""A queue that is measured in bytes."""

import asyncio
from collections import deque
from typing import Generic, TypeVar

from boxd.supervisor.buffers import Holding
from boxd.tasks import Wakeup

T = TypeVar("T")

# A reader that finds this many items in a row lets the daemon's other work have a turn.
_ITEMS_FOR_A_TURN = 64


class Mailbox(Generic[T]):
    """Items that wait for one reader, each with a size.

    Putting an item never waits. A writer goes by `size` instead, and either waits for room or gives up on the reader.
    The items count in `holding` for as long as they wait.
    """

    def __init__(self, holding: Holding | None = None) -> None:
        # The sum of the sizes of the items that wait.
        self.size = 0
        self.is_closed = False
        self._items: deque[tuple[T, int]] = deque()
        self._holding = holding
        self._taken_in_a_row = 0
        self._arrived = Wakeup()
        self._taken = Wakeup()

    def put(self, item: T, size: int) -> None:
        """Add an item. If the mailbox is closed, it is dropped."""
        if not self.is_closed:
            self._items.append((item, size))
            self._grow(size)
            self._arrived.notify()

    async def get(self) -> T | None:
        """Wait for the next item. Return None once the mailbox is closed and empty."""
        self._taken_in_a_row += 1
        if self._taken_in_a_row % _ITEMS_FOR_A_TURN == 0:
            await asyncio.sleep(0)
        while not self._items:
            if self.is_closed:
                return None
            self._taken_in_a_row = 0
            await self._arrived.wait()

        item, size = self._items.popleft()
        self._grow(-size)
        self._taken.notify()
        return item

    async def until_below(self, size: int) -> None:
        """Wait until less than that much waits, or until the mailbox is closed."""
        while self.size >= size and not self.is_closed:
            await self._taken.wait()

    def close(self, *, discard: bool = False) -> None:
        """Take no more items. The reader still gets those that wait, unless `discard` is set."""
        self.is_closed = True
        if discard:
            self._items.clear()
            self._grow(-self.size)
        self._arrived.notify()
        self._taken.notify()

    def _grow(self, size: int) -> None:
        self.size += size
        if self._holding:
            self._holding.add(size)
