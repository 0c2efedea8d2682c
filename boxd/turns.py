"""A fair queue, for work of which only so much may run at once."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Hashable

# A dict keeps its order, and lets go of a waiter that is cancelled without a search.
_Line = dict[asyncio.Future[None], None]


class Turns:
    """A number of slots that tenants take and give back. A free slot goes to the waiting tenant that holds fewest.

    The last `reserved` slots are only for tenants that hold none, so a newcomer need not wait for another's slow work.
    A lone tenant gets all the others. By default a quarter of the slots is reserved.
    """

    def __init__(self, slots: int, reserved: int | None = None) -> None:
        self._slots = slots
        self._reserved = max(1, slots // 4) if reserved is None else reserved
        self._taken = 0
        self._held: Counter[Hashable] = Counter()
        # The tenant that has gone longest without a turn comes first.
        self._lines: dict[Hashable, _Line] = {}

    def must_wait(self, tenant: Hashable) -> bool:
        """Tell whether the tenant would have to wait for a slot now."""
        free = self._slots - self._taken
        return free <= (self._reserved if tenant in self._held else 0)

    @contextlib.asynccontextmanager
    async def take(self, tenant: Hashable) -> AsyncIterator[None]:
        """Wait for a slot, and hold it until the block ends. One tenant's turns come in the order of asking."""
        if self.must_wait(tenant):
            await self._wait_in_line(tenant)
        else:
            self._hold(tenant)
        try:
            yield
        finally:
            self._give_back(tenant)

    async def _wait_in_line(self, tenant: Hashable) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._lines.setdefault(tenant, {})[turn] = None
        try:
            # With the shield, a cancellation leaves `turn` as it is. So it is done only if a slot was given.
            await asyncio.shield(turn)
        except asyncio.CancelledError:
            if turn.done():
                self._give_back(tenant)
            else:
                self._leave_line(tenant, turn)
            raise

    def _leave_line(self, tenant: Hashable, turn: asyncio.Future[None]) -> None:
        del self._lines[tenant][turn]
        if not self._lines[tenant]:
            del self._lines[tenant]

    def _hold(self, tenant: Hashable) -> None:
        self._taken += 1
        self._held[tenant] += 1

    def _give_back(self, tenant: Hashable) -> None:
        self._taken -= 1
        self._held[tenant] -= 1
        if not self._held[tenant]:
            del self._held[tenant]
        if tenant in self._lines:
            self._lines[tenant] = self._lines.pop(tenant)

        while self._lines:
            neediest = self._neediest()
            if self.must_wait(neediest):
                return
            turn = next(iter(self._lines[neediest]))
            self._leave_line(neediest, turn)
            self._hold(neediest)
            turn.set_result(None)

    def _neediest(self) -> Hashable:
        """The waiting tenant that holds fewest. No more tenants are looked at than there are slots, and one."""
        for tenant in self._lines:
            if tenant not in self._held:
                return tenant
        return min(self._lines, key=self._held.__getitem__)
