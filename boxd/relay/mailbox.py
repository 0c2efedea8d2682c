"""A queue that is measured in bytes."""

from collections import deque
from typing import Generic, TypeVar

from boxd.tasks import Wakeup

T = TypeVar("T")


class Mailbox(Generic[T]):
    """Items that wait for one reader, each with a size.

    Putting an item never waits. A writer goes by `size` instead, and either waits for room or gives up on the reader.
    """

    def __init__(self) -> None:
        # The sum of the sizes of the items that wait.
        self.size = 0
        self.is_closed = False
        self._items: deque[tuple[T, int]] = deque()
        self._arrived = Wakeup()
        self._taken = Wakeup()

    def put(self, item: T, size: int) -> None:
        """Add an item. If the mailbox is closed, it is dropped."""
        if not self.is_closed:
            self._items.append((item, size))
            self.size += size
            self._arrived.notify()

    async def get(self) -> T | None:
        """Wait for the next item. Return None once the mailbox is closed and empty."""
        while not self._items:
            if self.is_closed:
                return None
            await self._arrived.wait()

        item, size = self._items.popleft()
        self.size -= size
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
            self.size = 0
        self._arrived.notify()
        self._taken.notify()
