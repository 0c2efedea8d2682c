"""Creates sessions or reuses them, and closes the idle ones."""

import asyncio
import logging
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from boxd.backends import Backend, Image, Session, Tree
from boxd.errors import BoxdError, CapacityError
from boxd.gate import Gate, Refusal
from boxd.model.config import Config
from boxd.policy.plan import SessionPlan
from boxd.tasks import Tasks, run_uncancelled

logger = logging.getLogger("boxd")


@dataclass(eq=False)
class Slot:
    """A session from the moment it is asked for, so that starts which arrive together find each other."""

    plan: SessionPlan
    image: Image
    opening: asyncio.Task[Session]
    gate: Gate | None
    # One for each lease. They hear of what the gate refuses.
    listeners: list[Callable[[Refusal], None]]
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    created_at: float = field(default_factory=time.time)
    idle_timer: asyncio.TimerHandle | None = None
    expired: bool = False

    @property
    def leases(self) -> int:
        return len(self.listeners)

    @property
    def session(self) -> Session | None:
        opened = self.opening.done() and not self.opening.cancelled() and not self.opening.exception()
        return self.opening.result() if opened else None

    @property
    def reusable(self) -> bool:
        is_alive = not self.opening.done() or bool(self.session and self.session.accepting)
        return is_alive and self.plan.takes_many and not self.expired


class Sessions:
    def __init__(self, backend: Backend, config: Callable[[], Config]) -> None:
        self._backend = backend
        self._config = config
        self._tasks = Tasks()
        self.slots: list[Slot] = []

    @asynccontextmanager
    async def lease(
        self, plan: SessionPlan, image: Image, trees: Sequence[Tree], on_refusal: Callable[[Refusal], None]
    ) -> AsyncIterator[tuple[str, Session]]:
        """Room for one process, and the id of the session that has it."""
        self.close_lost()
        slot = self._find(plan, image) or self._open(plan, image, trees)
        slot.listeners.append(on_refusal)
        if slot.idle_timer:
            slot.idle_timer.cancel()
        try:
            yield slot.id, await asyncio.shield(slot.opening)
        finally:
            slot.listeners.remove(on_refusal)
            if not slot.leases and not slot.reusable:
                await run_uncancelled(self._retire(slot))
            elif not slot.leases and not plan.kept_for:
                idle_sec = self._config().limits.session_idle_sec
                slot.idle_timer = asyncio.get_running_loop().call_later(idle_sec, self._retire, slot)

    def has_room(self, plan: SessionPlan | None = None, image: Image | None = None) -> bool:
        """Whether a lease would close no other session."""
        return len(self.slots) < self._config().limits.max_sessions or bool(plan and image and self._find(plan, image))

    def close_lost(self) -> None:
        """Those that went away while they were idle, as when the engine was restarted."""
        for slot in [slot for slot in self.slots if not slot.leases and not slot.reusable]:
            self._retire(slot)

    def expire(self, is_outdated: Callable[[Slot], bool]) -> None:
        """These take no more processes, and close with their last. An image's code could use an idle one's network."""
        for slot in filter(is_outdated, self.slots):
            slot.expired = True
        self.close_lost()

    async def close_idle(self, is_chosen: Callable[[Slot], bool] = lambda slot: True) -> int:
        idle = [self._retire(slot) for slot in list(self.slots) if not slot.leases and is_chosen(slot)]
        await run_uncancelled(asyncio.gather(*idle))
        return len(idle)

    async def close(self) -> None:
        await self.close_idle()
        await self._tasks.close()

    def _find(self, plan: SessionPlan, image: Image) -> Slot | None:
        for slot in self.slots:
            if (slot.plan, slot.image.id) == (plan, image.id) and slot.reusable and slot.leases < plan.max_processes:
                return slot
        return None

    def _open(self, plan: SessionPlan, image: Image, trees: Sequence[Tree]) -> Slot:
        limit = self._config().limits.max_sessions
        if len(self.slots) >= limit:
            unused = (slot for slot in self.slots if not slot.leases)
            idle = min(unused, key=lambda slot: bool(slot.plan.kept_for), default=None)  # A shell's has files to lose.
            if idle is None:
                raise CapacityError(
                    f"All {limit} sessions are in use.", "Close a client, or raise limits.max_sessions in boxd.toml."
                )
            self._retire(idle)
        listeners: list[Callable[[Refusal], None]] = []

        def report(refusal: Refusal) -> None:
            for listener in listeners:
                listener(refusal)

        gate = None if plan.hosts is None else Gate(plan.hosts, self._config().gate, os.environ, report)
        opening = self._tasks.spawn(self._backend.open(plan, image, trees, gate))
        self.slots.append(Slot(plan, image, opening, gate, listeners))
        return self.slots[-1]

    def _retire(self, slot: Slot) -> asyncio.Task[None]:
        self.slots.remove(slot)
        if slot.idle_timer:
            slot.idle_timer.cancel()
        return self._tasks.spawn(self._close(slot))

    async def _close(self, slot: Slot) -> None:
        slot.opening.cancel()
        await asyncio.wait([slot.opening])
        try:
            if slot.session:
                await run_uncancelled(slot.session.close())
        except BoxdError as error:
            logger.warning("Closing session %s: %s", slot.id, error.message)
        finally:
            if slot.gate:
                slot.gate.close()
