"""Opens sessions or reuses them, and closes the idle ones."""

import asyncio
import logging
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from boxd.backends import Backend, Image, Session, SessionFiles
from boxd.errors import BoxdError, CapacityError
from boxd.gate import Gate, Refusal
from boxd.model.config import Config
from boxd.policy.plan import SessionPlan
from boxd.tasks import Tasks, run_uncancelled

logger = logging.getLogger("boxd")

RefusalListener = Callable[[Refusal], None]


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


class Sessions:
    """The daemon's sessions. Processes whose session plans and images are equal share one, unless it is private."""

    def __init__(self, backend: Backend, config: Callable[[], Config]) -> None:
        # Others may read this, and only this class changes it.
        self.slots: list[Slot] = []
        self._backend = backend
        self._config = config
        self._tasks = Tasks()

    @asynccontextmanager
    async def hold_place(
        self, plan: SessionPlan, image: Image, files: SessionFiles, on_refusal: RefusalListener
    ) -> AsyncIterator[SessionPlace]:
        """Hold a place for one process until the block ends. A new session is opened with `files` if none has room.

        It raises CapacityError if a new one is needed, and all that the limit allows are in use.
        """
        self.close_lost()
        slot = self._find(plan, image) or self._open(plan, image, files)
        slot.listeners.append(on_refusal)
        if slot.idle_timer:
            slot.idle_timer.cancel()

        try:
            yield SessionPlace(slot.id, await asyncio.shield(slot.opening))
        finally:
            slot.listeners.remove(on_refusal)
            if not slot.occupants:
                await self._close_now_or_later(slot)

    def has_room(self, plan: SessionPlan | None = None, image: Image | None = None) -> bool:
        """Tell whether a new process would close no session. Without a plan and an image, none counts as reusable."""
        if len(self.slots) < self._config().limits.max_sessions:
            return True
        return plan is not None and image is not None and self._find(plan, image) is not None

    def close_lost(self) -> None:
        """Close the sessions that went away while they were idle, as when the engine was restarted."""
        for slot in list(self.slots):
            if not slot.occupants and not slot.is_reusable:
                self._retire(slot)

    def expire(self, is_outdated: Callable[[Slot], bool]) -> None:
        """Give these sessions no more processes, and close each with its last.

        An idle one is closed at once, because an image's own code could use its network.
        """
        for slot in filter(is_outdated, self.slots):
            slot.is_expired = True
        self.close_lost()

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

    def _open(self, plan: SessionPlan, image: Image, files: SessionFiles) -> Slot:
        self._make_room()
        listeners: list[RefusalListener] = []

        def tell_listeners(refusal: Refusal) -> None:
            for listener in listeners:
                listener(refusal)

        gate = None if plan.hosts is None else Gate(plan.hosts, self._config().gate, os.environ, tell_listeners)
        opening = self._tasks.spawn(self._backend.open(plan, image, files, gate))
        slot = Slot(plan, image, opening, gate, listeners)
        self.slots.append(slot)
        return slot

    def _make_room(self) -> None:
        limit = self._config().limits.max_sessions
        if len(self.slots) < limit:
            return
        idle = [slot for slot in self.slots if not slot.occupants]
        if not idle:
            raise CapacityError(
                f"All {limit} sessions are in use.", "Close a client, or raise limits.max_sessions in boxd.toml."
            )
        # A shell's session has files to lose, so it is the last to go.
        self._retire(min(idle, key=lambda slot: bool(slot.plan.kept_for)))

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
            if slot.gate:
                slot.gate.close()
