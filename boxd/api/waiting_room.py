"""Bounds the connections that count against no other limit."""

import asyncio
from collections.abc import Hashable


class WaitingRoom:
    """The connections that have shown no token yet, or that wait for their next request.

    Each is in a group, which is its tenant or else its address. When there are too many, the oldest of the largest
    group is hung up on. So a flood of connections uses up neither the daemon's open files nor a newcomer's chance.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._group_of: dict[asyncio.Transport, Hashable] = {}
        # The inner dicts are sets that keep their order.
        self._groups: dict[Hashable, dict[asyncio.Transport, None]] = {}

    def enter(self, transport: asyncio.Transport, group: Hashable) -> None:
        self.leave(transport)
        if len(self._group_of) >= self._size:
            largest = max(self._groups.values(), key=len)
            oldest = next(iter(largest))
            self.leave(oldest)
            oldest.abort()
        self._group_of[transport] = group
        self._groups.setdefault(group, {})[transport] = None

    def leave(self, transport: asyncio.Transport) -> None:
        """Take a connection out, if it is in."""
        if transport not in self._group_of:
            return
        group = self._group_of.pop(transport)
        del self._groups[group][transport]
        if not self._groups[group]:
            del self._groups[group]
