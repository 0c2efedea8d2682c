"""Keeps what sandboxes write within bounds, on a disk that has no quotas.

Measuring a directory is slow, and asking how full the disk is costs next to nothing. No directory can have grown by
more than the whole disk has. So the watch asks that often, and measures a directory only once it could be past a bound.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from boxd import clock
from boxd.backends import MeasuredSize, Room, Storage
from boxd.errors import BoxdError, DiskFullError
from boxd.model.config import MEGABYTE, Config
from boxd.tasks import Tasks, Wakeup, in_background, is_done_within
from boxd.tenants import current_tenant
from boxd.turns import Turns

logger = logging.getLogger("boxd")

# The watch looks again before a writer of this speed could reach a bound, but within the times below.
_FASTEST_BYTES_PER_SEC = 4096 * MEGABYTE
_LONGEST_TICK_SEC = 0.5
_SHORTEST_TICK_SEC = 0.1
_SHORTEST_TICK_WHILE_GROWING_SEC = 0.02
_MEASUREMENTS_AT_ONCE = 6
# An area that has not grown rests this long for each area that is watched, so a busy disk cannot keep the daemon busy.
_REST_PER_AREA_SEC = 0.01
_REST_AFTER_A_FAILURE_SEC = 1
# A sweep pauses for at least this long after each area, and for this many times as long as the area took.
_SWEEP_PAUSE_SEC = 2
_SWEEP_PAUSE_FACTOR = 1000
# Nothing else notices growth on another disk.
_LONGEST_SWEEP_PAUSE_ELSEWHERE_SEC = 15
# The reserve is at most this part of the disk, and installs may use all but this part of the reserve.
_RESERVE_OF_THE_DISK = 1 / 10
_LAST_OF_THE_RESERVE = 1 / 4


class Measure(Protocol):
    """A function that measures an area as `Storage.measure` does."""

    def __call__(self, stop_at: float, *, thorough: bool) -> Awaitable[MeasuredSize | None]:
        """Return the size, or None if it cannot be told just now."""


class Breach(Enum):
    """Why a writer must stop."""

    # Its files take more than its bound allows.
    OVER_ITS_LIMIT = auto()
    # It has gone on writing although the disk is down to its reserve.
    INTO_THE_RESERVE = auto()


@dataclass(eq=False)
class Bound:
    """How much one writer may keep in an area. `stop` is called whenever a measurement finds more."""

    limit_bytes: int
    stop: Callable[[Breach], Awaitable[None]]
    # An install gives its room back if it fails, and another tenant may need one in order to start at all.
    may_use_the_reserve: bool = False
    # By how much the area has grown, since the disk has had less room than this writer must leave.
    grown_while_short: float = 0


class Area:
    """Some directories that sandboxes write, and what the watch knows about them. Only the watch changes it.

    An area that `may_be_elsewhere` need not be on the storage's disk, so it is also measured while that stays the same.
    """

    def __init__(self, measure: Measure, *, may_be_elsewhere: bool = False) -> None:
        self.measure = measure
        self.may_be_elsewhere = may_be_elsewhere
        self.tenant = current_tenant.get()
        self.bounds: list[Bound] = []
        # None until it has been measured. A measurement ends early, so this may be too low if it is above a limit.
        self.size_bytes: int | None = None
        # Whether a measurement has ever seen all of it. A quick one leaves out what the daemon may not read.
        self.was_seen_whole = False
        # How much the disk had grown, and how much of it was free, when the last measurement began.
        self.growth_then = 0
        self.free_bytes_then = math.inf
        self.measured_at = -math.inf
        self.rests_until = -math.inf
        self.measuring: asyncio.Task[None] | None = None


class DiskWatch:
    """Measures the areas that have writers, and stops those that pass a bound. Keep `run` going as a task."""

    def __init__(self, storage: Storage, config: Callable[[], Config]) -> None:
        self._storage = storage
        self._config = config
        self._watched: set[Area] = set()
        self._room: Room | None = None
        # This is the sum of all the rises in the disk's use. What is freed does not count against it.
        self._growth = 0
        # No area needs measuring until the growth has reached this.
        self._safe_growth = 0.0
        self._has_news = Wakeup()
        self._turns = Turns(_MEASUREMENTS_AT_ONCE)
        self._tasks = Tasks()

    @property
    def reserve_bytes(self) -> int:
        """How much of the disk servers must leave free, so that the daemon and the other tenants still work."""
        if self._room is None:
            return 0
        wanted = self._config().limits.min_free_mb * MEGABYTE
        return min(wanted, int(self._room.total_bytes * _RESERVE_OF_THE_DISK))

    def is_down_to_the_reserve(self) -> bool:
        """Tell whether servers may no longer add much to the disk."""
        room = self._read_room()
        return room is not None and room.free_bytes < self.reserve_bytes

    def require_room(self) -> None:
        """Raise DiskFullError if so little is left that not even an install may add much."""
        room = self._read_room()
        if room and room.free_bytes < self.reserve_bytes * _LAST_OF_THE_RESERVE:
            raise DiskFullError()

    def may_be_over(self, area: Area, limit_bytes: int) -> bool:
        """Tell whether it would take a measurement to be sure that an area is within a limit."""
        self._read_room()
        return area.size_bytes is None or area.size_bytes + self._growth - area.growth_then > limit_bytes

    async def measure(self, area: Area, stop_at: float, *, thorough: bool) -> None:
        """Bring an area's size up to date. If this is cancelled, the measurement goes on."""
        while area.measuring:
            await asyncio.wait([area.measuring])
        await asyncio.wait([self._begin_to_measure(area, stop_at, thorough=thorough)])

    @contextlib.contextmanager
    def bounding(self, area: Area, bound: Bound) -> Iterator[None]:
        """Hold a writer of an area to a bound while the block runs."""
        self._read_room()
        area.bounds.append(bound)
        self._watched.add(area)
        self._look_again()
        try:
            yield
        finally:
            area.bounds.remove(bound)
            if not area.bounds:
                self._watched.discard(area)

    async def run(self) -> None:
        """Watch until this is cancelled. It sleeps while no sandbox can write."""
        try:
            async with in_background(self._sweep(elsewhere=False), self._sweep(elsewhere=True)):
                while True:
                    await self._has_news.wait_until(lambda: self._watched)
                    await is_done_within(self._tick(), self._has_news.wait())
        finally:
            await self._tasks.close()

    def _tick(self) -> float | None:
        """Begin to measure the areas that could be past a bound, and return how soon to look again."""
        growth_before = self._growth
        if self._read_room() is None:
            return None
        if self._growth >= self._safe_growth:
            self._safe_growth = self._growth + min(map(self._attend_to, self._watched))

        shortest_sec = _SHORTEST_TICK_WHILE_GROWING_SEC if self._growth > growth_before else _SHORTEST_TICK_SEC
        seconds = (self._safe_growth - self._growth) / _FASTEST_BYTES_PER_SEC
        return min(max(seconds, shortest_sec), _LONGEST_TICK_SEC)

    def _attend_to(self, area: Area) -> float:
        """Begin to measure an area if that is due. Return how much the disk may grow before it needs another look."""
        if area.measuring:
            return math.inf
        headroom = min(self._step(area, bound) for bound in area.bounds) - (self._growth - area.growth_then)
        if headroom > 0:
            return headroom
        if clock.now() < area.rests_until:
            return 0
        self._begin_to_measure(area, _highest_limit(area), thorough=True)
        return math.inf

    def _step(self, area: Area, bound: Bound) -> float:
        """Return by how much the disk may grow from one measurement of an area to the next."""
        if area.size_bytes is None or area.size_bytes > bound.limit_bytes:
            return 0
        known_room = bound.limit_bytes - area.size_bytes if area.was_seen_whole else 0
        # Without a least step, an area that is just under its bound would be measured at each write to the disk.
        to_the_limit = max(known_room, slack_above(bound.limit_bytes))
        # Half of the way is taken, so that what an area has gained since its last measurement is recent at the end.
        to_the_reserve = max(area.free_bytes_then - self._must_leave(bound), self._allowance_while_short()) / 2
        return min(to_the_limit, to_the_reserve)

    async def _sweep(self, *, elsewhere: bool) -> None:
        """Measure one area after another, slowly. An area can grow unseen while something else is deleted."""

        def areas() -> list[Area]:
            if not elsewhere and self._room is None:
                return []
            return [area for area in self._watched if area.may_be_elsewhere == elsewhere]

        pause_sec: float = _SWEEP_PAUSE_SEC
        while True:
            await self._has_news.wait_until(areas)
            await asyncio.sleep(pause_sec)
            area = min(areas(), key=lambda area: area.measured_at, default=None)
            if area and not area.measuring:
                began_at = clock.now()
                await self.measure(area, _highest_limit(area), thorough=False)
                pause_sec = max(_SWEEP_PAUSE_SEC, (clock.now() - began_at) * _SWEEP_PAUSE_FACTOR)
                if elsewhere:
                    pause_sec = min(pause_sec, _LONGEST_SWEEP_PAUSE_ELSEWHERE_SEC)

    def _begin_to_measure(self, area: Area, stop_at: float, *, thorough: bool) -> asyncio.Task[None]:
        area.measuring = self._tasks.spawn(self._measure(area, stop_at, thorough=thorough))
        return area.measuring

    async def _measure(self, area: Area, stop_at: float, *, thorough: bool) -> None:
        try:
            async with self._turns.take(area.tenant):
                await self._measure_now(area, stop_at, thorough=thorough)
        finally:
            area.measuring = None
            self._look_again()

    async def _measure_now(self, area: Area, stop_at: float, *, thorough: bool) -> None:
        room = self._read_room()
        growth = self._growth
        area.measured_at = clock.now()
        try:
            measured = await area.measure(stop_at, thorough=thorough)
        except (OSError, BoxdError) as error:
            logger.warning("Cannot measure what a sandbox has written: %s", error)
            measured = None
        if measured is None or (thorough and not measured.is_complete):
            area.rests_until = clock.now() + _REST_AFTER_A_FAILURE_SEC
        if measured is None:
            return

        is_first = area.size_bytes is None
        gain = 0 if area.size_bytes is None else measured.size_bytes - area.size_bytes
        # What was there unseen is not new, and neither is more than the whole disk has gained.
        self._read_room()
        gain_on_the_disk = min(gain, self._growth - area.growth_then) if area.was_seen_whole else 0
        free_bytes_before = area.free_bytes_then

        if measured.is_complete or is_first:
            area.was_seen_whole = measured.is_complete
            area.growth_then = growth
            area.free_bytes_then = room.free_bytes if room else math.inf
            area.rests_until = max(area.rests_until, clock.now() + self._rest_sec(area, has_grown=is_first or gain > 0))
        elif gain <= 0:
            # A part of it says nothing new.
            return
        area.size_bytes = measured.size_bytes
        for bound in list(area.bounds):
            # A writer may have ended while another was being stopped.
            if bound in area.bounds:
                self._note_gain(bound, gain_on_the_disk, free_bytes_before)
                await self._judge(bound, measured.size_bytes)

    def _rest_sec(self, area: Area, *, has_grown: bool) -> float:
        took_sec = clock.now() - area.measured_at
        return took_sec if has_grown else max(4 * took_sec, _REST_PER_AREA_SEC * len(self._watched))

    def _note_gain(self, bound: Bound, gain: int, free_bytes_before: float) -> None:
        """Count the part of an area's gain that must have come from the room that its writer has to leave."""
        must_leave = self._must_leave(bound)
        if self._room is None or self._room.free_bytes >= must_leave:
            bound.grown_while_short = 0
        elif free_bytes_before <= must_leave:
            bound.grown_while_short += gain
        else:
            # It may have written first, while there was room, and another may have taken the rest.
            bound.grown_while_short = max(gain - (free_bytes_before - must_leave), 0)

    async def _judge(self, bound: Bound, size_bytes: int) -> None:
        if size_bytes > bound.limit_bytes:
            await bound.stop(Breach.OVER_ITS_LIMIT)
        elif bound.grown_while_short > self._allowance_while_short():
            await bound.stop(Breach.INTO_THE_RESERVE)

    def _must_leave(self, bound: Bound) -> float:
        return self.reserve_bytes * (_LAST_OF_THE_RESERVE if bound.may_use_the_reserve else 1)

    def _allowance_while_short(self) -> int:
        """Return how much a writer may still add in the reserve. A server that only keeps notes is not to blame."""
        return slack_above(self.reserve_bytes)

    def _read_room(self) -> Room | None:
        room = self._storage.room()
        if room and self._room:
            self._growth += max(room.used_bytes - self._room.used_bytes, self._room.free_bytes - room.free_bytes, 0)
        # While someone has deleted the state, the last figures serve.
        self._room = room or self._room
        return self._room

    def _look_again(self) -> None:
        self._safe_growth = 0
        self._has_news.notify()


def slack_above(limit_bytes: int) -> int:
    """Return an amount that is small beside a limit."""
    return max(limit_bytes // 64, MEGABYTE)


def _highest_limit(area: Area) -> int:
    return max(bound.limit_bytes for bound in area.bounds)
