"""Says when a server may be started for its lists, so that no tenant's first listing holds up another's.

This is not a `Turns`, since one start can be wanted by several tenants, and must come at the earliest of their turns.
"""

import asyncio
import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from boxd.model.config import Config
from boxd.relay.shared_process import SharedKey
from boxd.supervisor.process import ServerProcess
from boxd.tasks import Tasks
from boxd.tenants import Tenant

# A server that is slow gives up its turn after this long, and goes on starting without one.
_TURN_SEC = 5


@dataclass(eq=False)
class ListStart:
    """One start of a server, which the fetches of all its lists share."""

    key: SharedKey
    may_begin: asyncio.Event = field(default_factory=asyncio.Event)
    fetch_count: int = 0
    # Whose turn it has got.
    tenant: Tenant | None = None
    turn_timer: asyncio.TimerHandle | None = None
    process: ServerProcess | None = None


@dataclass
class _WaitingLine:
    """The starts that one tenant wants, in order. It may have some that no longer wait."""

    # The most places that the tenant may have.
    max_places: float
    starts: OrderedDict[ListStart, None] = field(default_factory=OrderedDict)

    def take_first(self) -> ListStart | None:
        while self.starts:
            start, _ = self.starts.popitem(last=False)
            if start.fetch_count and not start.may_begin.is_set():
                return start
        return None


class ListStarts:
    """The starts that wait, in one line for each tenant, and those that have begun.

    A start needs a turn, of which there are few, so that starts do not slow each other. It also has a place until its
    process is gone. There are half as many places as sessions, so that listing leaves room for the servers in use.
    A tenant that has no place needs no turn, and the last quarter of the places is for such tenants.
    """

    def __init__(self, config: Callable[[], Config], turns: int, tasks: Tasks) -> None:
        self._config = config
        self._free_turns = turns
        self._tasks = tasks
        self._starts: dict[SharedKey, ListStart] = {}
        # The tenant that has gone longest without a turn comes first.
        self._lines: dict[Tenant, _WaitingLine] = {}
        self._places: Counter[Tenant] = Counter()

    def join(self, key: SharedKey) -> ListStart:
        """Count a fetch among those that need that server started. It must `leave` in the end."""
        if key not in self._starts:
            self._starts[key] = ListStart(key)
        start = self._starts[key]
        start.fetch_count += 1
        return start

    def want(self, start: ListStart, tenant: Tenant, max_processes: int | None) -> None:
        """Put a start into a tenant's line, unless it has begun."""
        if start.may_begin.is_set():
            return
        if tenant in self._lines:
            self._lines[tenant].starts[start] = None
            return
        self._lines[tenant] = _WaitingLine(max_processes or math.inf, OrderedDict({start: None}))
        self._begin_what_may()

    def leave(self, start: ListStart) -> None:
        start.fetch_count -= 1
        if start.fetch_count:
            return
        del self._starts[start.key]
        if start.tenant is None:
            return

        self._end_turn(start)
        if start.process and start.process.state == "stopping":
            self._tasks.spawn(self._free_place_after(start.process, start.tenant))
        else:
            self._free_place(start.tenant)

    async def _free_place_after(self, process: ServerProcess, tenant: Tenant) -> None:
        await process.ended()
        self._free_place(tenant)

    def _free_place(self, tenant: Tenant) -> None:
        self._places[tenant] -= 1
        if not self._places[tenant]:
            del self._places[tenant]
        self._begin_what_may()

    def _end_turn(self, start: ListStart) -> None:
        if start.turn_timer:
            start.turn_timer.cancel()
            start.turn_timer = None
            self._free_turns += 1
            self._begin_what_may()

    def _begin_what_may(self) -> None:
        while tenant := self._next_tenant():
            line = self._lines.pop(tenant)
            start = line.take_first()
            if line.starts:
                self._lines[tenant] = line
            if start:
                self._begin(start, tenant)

    def _next_tenant(self) -> Tenant | None:
        limits = self._config().limits
        places = max(1, min(limits.max_sessions, limits.max_processes) // 2)
        free_places = places - self._places.total()
        if not self._lines or free_places <= 0:
            return None

        for tenant in self._lines:
            if tenant not in self._places:
                return tenant
        if self._free_turns <= 0 or free_places <= places // 4:
            return None
        with_room = [tenant for tenant, line in self._lines.items() if self._places[tenant] < line.max_places]
        return min(with_room, key=self._places.__getitem__, default=None)

    def _begin(self, start: ListStart, tenant: Tenant) -> None:
        self._places[tenant] += 1
        self._free_turns -= 1
        start.tenant = tenant
        start.turn_timer = asyncio.get_running_loop().call_later(_TURN_SEC, self._end_turn, start)
        start.may_begin.set()
