"""One bound on the memory in which the daemon keeps messages for its clients and servers.

Whatever keeps messages waiting has a `Holding`, and says there how much it keeps. When all of them together pass
`limits.max_buffer_mb`, the tenant that holds most loses its largest holding. One that holds little is never hit.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from boxd.errors import BoxdError, CapacityError
from boxd.model.config import MEGABYTE, DaemonLimits
from boxd.tenants import Tenant, current_tenant

# Sizes are rounded down to this, so that small messages cause no bookkeeping.
STEP_BYTES = 64 * 1024
# The largest message can be counted at both ends of the relay at once, and so can its reply.
_MESSAGES_THAT_MUST_FIT = 4


class BufferBudget:
    """What all tenants hold, and who has to give way when that is too much."""

    def __init__(self) -> None:
        self.total_bytes = 0
        # These give the limits in force, and report a holding that is cut off. The daemon sets them when it starts.
        self.limits: Callable[[], DaemonLimits] = DaemonLimits
        self.on_cut_off: Callable[[BoxdError], object] | None = None
        self._bytes_by_tenant: dict[Tenant, int] = {}
        self._holdings: dict[Tenant, dict[Holding, int]] = {}

    @property
    def limit_mb(self) -> int:
        limits = self.limits()
        return max(limits.max_buffer_mb, _MESSAGES_THAT_MUST_FIT * limits.max_message_mb)

    def record(self, holding: "Holding", tenant: Tenant, size: int) -> None:
        """Note a holding's new size, and cut off as many holdings as it takes to stay within the limit."""
        holdings = self._holdings.setdefault(tenant, {})
        growth = size - holdings.pop(holding, 0)
        self.total_bytes += growth
        self._bytes_by_tenant[tenant] = self._bytes_by_tenant.get(tenant, 0) + growth
        if size:
            holdings[holding] = size
        elif not holdings:
            del self._holdings[tenant]
            del self._bytes_by_tenant[tenant]

        while growth > 0 and self.total_bytes > self.limit_mb * MEGABYTE:
            self._cut_off_the_largest()

    def _cut_off_the_largest(self) -> None:
        tenant = max(self._bytes_by_tenant, key=self._bytes_by_tenant.__getitem__)
        holdings = self._holdings[tenant]
        error = CapacityError(
            f"The buffers are full (limits.max_buffer_mb, {self.limit_mb} MB), and {tenant} held the most.",
            "Read replies as they come, send fewer large messages at once, or raise that limit in boxd.toml.",
            phase="run",
        )
        max(holdings, key=holdings.__getitem__).cut_off(error)
        if self.on_cut_off:
            self.on_cut_off(error)


# Memory belongs to the whole process, so there is one budget.
budget = BufferBudget()


class Holding:
    """What one connection, request or process keeps in memory. Its owner must `close` it.

    `on_cut_off` has to free that memory, and tell whoever waits. It is called from the event loop, and at most once.
    Without a `tenant`, the holding counts for whoever is being served when it first grows.
    """

    def __init__(self, on_cut_off: Callable[[BoxdError], object], tenant: Tenant | None = None) -> None:
        self._on_cut_off: Callable[[BoxdError], object] | None = on_cut_off
        self._tenant = tenant
        self.size = 0
        self._recorded_steps = 0

    def set(self, size: int) -> None:
        """Say how many bytes are held now."""
        self.size = size
        steps = size // STEP_BYTES
        if steps != self._recorded_steps and self._on_cut_off:
            self._recorded_steps = steps
            self._tenant = self._tenant or current_tenant.get()
            budget.record(self, self._tenant, steps * STEP_BYTES)

    def add(self, size: int) -> None:
        """Say that so many bytes more are held, or with a negative size, fewer."""
        self.size += size
        if self.size >= STEP_BYTES or self._recorded_steps:
            self.set(self.size)

    @contextlib.contextmanager
    def counting(self, size: int) -> Iterator[None]:
        """Hold so many bytes more while the block runs."""
        self.add(size)
        try:
            yield
        finally:
            self.add(-size)

    def close(self) -> None:
        """Count nothing from now on. Calling this again does nothing."""
        self.set(0)
        self._on_cut_off = None

    def cut_off(self, error: BoxdError) -> None:
        """Close the holding, and have its owner free what it holds."""
        if self._on_cut_off:
            # The owner may be in the middle of the very step that has filled the buffers.
            asyncio.get_running_loop().call_soon(self._on_cut_off, error)
        self.close()
