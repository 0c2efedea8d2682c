"""Messages that wait for one reader."""

import asyncio
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    """It never makes a writer wait. Its `size` lets the writer do that, or give up on the reader."""

    def __init__(self) -> None:
        self.size = 0
        self.is_closed = False
        self._items: deque[tuple[T, int]] = deque()
        self._arrived, self._taken = asyncio.Event(), asyncio.Event()

    def put(self, item: T, size: int) -> None:
        if not self.is_closed:
            self._items.append((item, size))
            self.size += size
            self._arrived.set()

    async def get(self) -> T | None:
        """None once it is closed and empty."""
        while not self._items:
            if self.is_closed:
                return None
            self._arrived.clear()
            await self._arrived.wait()
        item, size = self._items.popleft()
        self.size -= size
        self._taken.set()
        return item

    async def until_below(self, size: int) -> None:
        while self.size >= size and not self.is_closed:
            self._taken.clear()
            await self._taken.wait()

    def close(self, *, discard: bool = False) -> None:
        self.is_closed = True
        if discard:
            self._items.clear()
            self.size = 0
        self._arrived.set()
        self._taken.set()
