"""Opens sessions or reuses them, and closes the idle ones."""

import asyncio
import logging
import os
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from boxd import clock, shares
from boxd.backends import Backend, Image, Session, SessionFiles
from boxd.errors import BoxdError
from boxd.gate import Gate, Refusal
from boxd.model.config import Config
from boxd.policy.plan import SessionPlan
from boxd.shares import Stake, Use
from boxd.supervisor.occupant import Occupant, current_occupant
from boxd.tasks import Tasks, is_done_within, run_uncancelled
from boxd.tenants import Tenant, current_tenant
from boxd.turns import Turns

logger = logging.getLogger("boxd")

RefusalListener = Callable[[Refusal], None]

# When every session has a call running, a small tenant waits for one to end. It gives up after the longest wait, or
# once no session has been given work for a while, since the calls that are left are then long ones.
_LONGEST_WAIT_SEC = 30
_STANDSTILL_SEC = 3
# The relay tells nobody of the end of a call, since that would slow every call. So the first in line looks this often.
_LOOK_AGAIN_SEC = 0.05


@dataclass(frozen=True)
class SessionPlace:
    """A session in which one process has a place, and the id that people see for it."""

    id: str
    session: Session


@dataclass(eq=False)
class Slot:
    """A session from the moment it is asked for, so that starts which arrive together find each other."""

    plan: SessionPlan
    image: Image
    opening: asyncio.Task[Session]
    gate: Gate | None
    # There is one for each process that has a place. They are told of what the gate refuses.
    listeners: list[RefusalListener]
    # The tenant that has used it last, and since when it has had no process.
    tenant: Tenant
    empty_since: float
    # The sessions whose place under `limits.max_sessions` it has taken. It opens once they have closed.
    replaces: list["Slot"]
    # Who has the places. None stands for a preparation that starts no process.
    holders: list[Occupant | None] = field(default_factory=list)
    closed: asyncio.Event = field(default_factory=asyncio.Event)
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    created_at: float = field(default_factory=time.time)
    idle_timer: asyncio.TimerHandle | None = None
    is_expired: bool = False

    @property
    def occupants(self) -> int:
        """How many processes have a place in it."""
        return len(self.listeners)

    @property
    def session(self) -> Session | None:
        """The session, or None while it is opening and if that has failed."""
        if not self.opening.done() or self.opening.cancelled() or self.opening.exception():
            return None
        return self.opening.result()

    @property
    def is_reusable(self) -> bool:
        """Whether it may be given to another process than its first."""
        if self.is_expired or not self.plan.takes_many:
            return False
        if not self.opening.done():
            return True
        return self.session is not None and self.session.accepting

    def tenants(self) -> list[Tenant]:
        """The tenants of its processes, apart from warm ones. Only callers without an agent can meet in a session."""
        used = [holder.tenant for holder in self.holders if holder and holder.use.stake > Stake.HEAD_START]
        return list(dict.fromkeys(used)) or [self.tenant]

    def use(self) -> Use:
        """What would be lost if it gave way."""
        if not self.holders:
            # A shell's session has files to lose.
            return Use(Stake.STATE if self.plan.kept_for else Stake.NOTHING, self.empty_since)
        uses = [holder.use if holder else Use(Stake.OTHERS_CALLS, clock.now()) for holder in self.holders]
        stake = max(use.stake for use in uses)
        if stake >= Stake.CLIENT and len(self.tenants()) > 1:
            stake = Stake.OTHERS_CALLS
        return Use(stake, max(use.since for use in uses))


@dataclass(frozen=True)
class _Room:
    """A session in which a process can have a place, once the warm process that has that place now has ended."""

    slot: Slot
    warm: Occupant | None = None


class Sessions:
    """The daemon's sessions. Processes whose session plans and images are equal share one, unless it is private."""

    def __init__(self, backend: Backend, config: Callable[[], Config]) -> None:
        # Others may read this, and only this class changes it.
        self.slots: list[Slot] = []
        self._backend = backend
        self._config = config
        self._tasks = Tasks()
        self._waiting_for_room = Turns(1)

    @asynccontextmanager
    async def hold_place(
        self, plan: SessionPlan, image: Image, files: SessionFiles, on_refusal: RefusalListener
    ) -> AsyncIterator[SessionPlace]:
        """Hold a place for one process until the block ends. A new session is opened with `files` if none has room.

        At the limit another session gives way, as `boxd.shares` says. If none must, this raises CapacityError.
        """
        holder = current_occupant()
        room = self._find_room(plan, image, files, holder) or await self._wait_for_room(plan, image, files, holder)
        slot = room.slot
        slot.tenant = _tenant_of(holder)
        slot.holders.append(holder)
        slot.listeners.append(on_refusal)
        if slot.idle_timer:
            slot.idle_timer.cancel()

        try:
            if room.warm:
                await room.warm.ended()
            yield SessionPlace(slot.id, await asyncio.shield(slot.opening))
        finally:
            slot.holders.remove(holder)
            slot.listeners.remove(on_refusal)
            if not slot.occupants:
                slot.empty_since = clock.now()
                await self._close_now_or_later(slot)

    def has_room(self, plan: SessionPlan | None = None, image: Image | None = None) -> bool:
        """Tell whether a new process would close no session. Without a plan and an image, none counts as reusable."""
        if len(self.slots) < self._config().limits.max_sessions:
            return True
        return plan is not None and image is not None and self._find(plan, image) is not None

    def close_if_lost(self, slot: Slot) -> None:
        """Close a session that went away while it was idle, as when the engine was restarted.

        A backend may look at the disk to tell, so do not ask this of every session in one step.
        """
        if slot in self.slots and not slot.occupants and not slot.is_reusable:
            self._retire(slot)

    def expire(self, is_outdated: Callable[[Slot], bool]) -> None:
        """Give these sessions no more processes, and close each with its last.

        An idle one is closed at once, because an image's own code could use its network.
        """
        for slot in list(filter(is_outdated, self.slots)):
            slot.is_expired = True
            self.close_if_lost(slot)

    async def close_idle(self, is_chosen: Callable[[Slot], bool] = lambda slot: True) -> int:
        """Close the chosen sessions that have no process, and return how many they were."""
        idle = [slot for slot in self.slots if not slot.occupants and is_chosen(slot)]
        closing = [self._retire(slot) for slot in idle]
        await run_uncancelled(asyncio.gather(*closing))
        return len(idle)

    async def close(self) -> None:
        """Close all the sessions. Call it once every process has ended."""
        await self.close_idle()
        await self._tasks.close()

    def _find(self, plan: SessionPlan, image: Image) -> Slot | None:
        for slot in self.slots:
            is_alike = slot.plan == plan and slot.image.id == image.id
            if is_alike and slot.is_reusable and slot.occupants < plan.max_processes:
                return slot
        return None

    def _find_room(self, plan: SessionPlan, image: Image, files: SessionFiles, holder: Occupant | None) -> _Room | None:
        """Find a session with room, or open one, if need be in the place of one that gives way."""
        for slot in [slot for slot in self.slots if slot.plan == plan]:
            self.close_if_lost(slot)
        found = self._find(plan, image)
        if found:
            return _Room(found)
        holdings = self._holdings()
        if sum(map(len, holdings.values())) < self._config().limits.max_sessions:
            return _Room(self._open(plan, image, files, []))

        tenant = _tenant_of(holder)
        chosen = shares.choose_unused(holdings, tenant, Slot.use)
        if chosen is None or chosen.occupants:
            if _is_warm(holder):
                return None
            room = self._take_a_warm_place(plan, image)
            if room:
                return room
        chosen = chosen or shares.choose_in_use(holdings, tenant, Slot.use)
        if chosen is None:
            return None

        replaces = [slot for slot in chosen.replaces if not slot.closed.is_set()]
        if chosen.occupants:
            self._evacuate(chosen, len(holdings[chosen.tenants()[0]]))
            replaces.append(chosen)
        else:
            self._retire(chosen)
        return _Room(self._open(plan, image, files, replaces))

    async def _wait_for_room(
        self, plan: SessionPlan, image: Image, files: SessionFiles, holder: Occupant | None
    ) -> _Room:
        tenant = _tenant_of(holder)
        limit = self._config().limits.max_sessions
        room = None

        def held() -> int:
            return len(self._holdings().get(tenant, ()))

        async def keep_looking() -> None:
            nonlocal room
            async with self._waiting_for_room.take(tenant):
                while True:
                    room = self._find_room(plan, image, files, holder)
                    if room or not shares.is_small(held(), limit) or self._is_at_a_standstill():
                        return
                    await asyncio.sleep(_LOOK_AGAIN_SEC)

        if shares.is_small(held(), limit) and not _is_warm(holder):
            await is_done_within(_LONGEST_WAIT_SEC, keep_looking())
        if room is None:
            raise shares.full_error("sessions", "max_sessions", limit, tenant, held())
        return room

    def _is_at_a_standstill(self) -> bool:
        long_ago = clock.now() - _STANDSTILL_SEC
        return all(slot.opening.done() and slot.use().since < long_ago for slot in self.slots)

    def _holdings(self) -> dict[Tenant, list[Slot]]:
        """The sessions that count against `limits.max_sessions`, by their tenants."""
        replaced = {old for slot in self.slots for old in slot.replaces}
        holdings = defaultdict(list)
        for slot in self.slots:
            if slot not in replaced:
                holdings[slot.tenants()[0]].append(slot)
        return holdings

    def _take_a_warm_place(self, plan: SessionPlan, image: Image) -> _Room | None:
        """Stop a warm process in a full session of this plan, which costs less than a whole session."""
        for slot in self.slots:
            if slot.is_reusable and slot.plan == plan and slot.image.id == image.id:
                for holder in slot.holders:
                    if holder and _is_warm(holder):
                        holder.give_way(None)
                        return _Room(slot, holder)
        return None

    def _evacuate(self, slot: Slot, tenant_holds: int) -> None:
        """Stop a session's processes. It closes with the last of them."""
        slot.is_expired = True
        reason = shares.gave_way_error("sessions", "max_sessions", slot.tenants()[0], tenant_holds)
        for holder in filter(None, slot.holders):
            holder.give_way(reason)

    def _open(self, plan: SessionPlan, image: Image, files: SessionFiles, replaces: list[Slot]) -> Slot:
        listeners: list[RefusalListener] = []

        def tell_listeners(refusal: Refusal) -> None:
            for listener in listeners:
                listener(refusal)

        async def open_in_its_turn() -> Session:
            for old in replaces:
                await old.closed.wait()
            replaces.clear()
            return await self._backend.open(plan, image, files, gate)

        gate = None
        if plan.hosts is not None:
            gate = Gate(plan.hosts, self._config().gate, os.environ, tell_listeners, plan.ports)
        opening = self._tasks.spawn(open_in_its_turn())
        slot = Slot(plan, image, opening, gate, listeners, current_tenant.get(), clock.now(), replaces)
        self.slots.append(slot)
        return slot

    async def _close_now_or_later(self, slot: Slot) -> None:
        """Act on a session whose last process has left. A shell's stays until the shell closes it."""
        if not slot.is_reusable:
            await run_uncancelled(self._retire(slot))
        elif not slot.plan.kept_for:
            idle_sec = self._config().limits.session_idle_sec
            slot.idle_timer = asyncio.get_running_loop().call_later(idle_sec, self._retire, slot)

    def _retire(self, slot: Slot) -> asyncio.Task[None]:
        """Take a session off the list, and return the task that closes it."""
        self.slots.remove(slot)
        if slot.idle_timer:
            slot.idle_timer.cancel()
        return self._tasks.spawn(self._close(slot))

    async def _close(self, slot: Slot) -> None:
        slot.opening.cancel()
        await asyncio.wait([slot.opening])
        try:
            if slot.session:
                await run_uncancelled(slot.session.aclose())
        except BoxdError as error:
            logger.warning("Closing session %s: %s", slot.id, error.message)
        finally:
            slot.closed.set()
            if slot.gate:
                slot.gate.close()


def _tenant_of(holder: Occupant | None) -> Tenant:
    return holder.tenant if holder else current_tenant.get()


def _is_warm(holder: Occupant | None) -> bool:
    return holder is not None and holder.use.stake is Stake.HEAD_START
