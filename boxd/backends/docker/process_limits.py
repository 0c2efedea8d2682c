"""Holds each process of a session to its own limits, and keeps count of what the dead ones have left in memory."""

import asyncio
import contextlib
import itertools
from collections import Counter
from dataclasses import dataclass

from boxd.backends import LimitsHit, Usage, cgroup_files
from boxd.backends.docker.cgroups import Cgroup, DividedCgroup
from boxd.model.config import MEGABYTE
from boxd.policy.plan import SessionPlan


@dataclass(frozen=True)
class Allotment:
    """The cgroup that one process is given, and how often that had run into its limits before."""

    cgroup: Cgroup
    counts_before: Counter[str]

    async def limits_hit(self) -> LimitsHit:
        """Tell which limits the process has run into. It raises nothing."""
        try:
            return cgroup_files.limits_hit_in(await self.cgroup.limit_counts() - self.counts_before)
        except OSError:
            return LimitsHit()


class ProcessLimits:
    """Gives the processes of one session their cgroups. The commands of a shell all get the same one.

    Call `prepare` first, and `close` last.
    """

    def __init__(self, divided: DividedCgroup, plan: SessionPlan, host_cpus: int) -> None:
        self._divided = divided
        self._plan = plan
        self._host_cpus = host_cpus
        self._numbers = itertools.count()
        # This makes the cgroup of the next process ahead of time, so that its start need not wait for that.
        self._next: asyncio.Task[Cgroup] | None = None
        self._left_behind_bytes = 0

    @property
    def has_room(self) -> bool:
        """Whether the memory that dead processes have left behind still fits in what the container has for it."""
        return self._left_behind_bytes <= self._plan.limits.memory_mb * MEGABYTE

    async def prepare(self) -> None:
        """Make the cgroup of the first process, which proves that cgroups can be made. It raises OSError."""
        self._next = asyncio.create_task(self._make_cgroup())
        await self._next

    async def allot(self) -> Allotment:
        """Return the cgroup for a new process. It raises OSError."""
        making = self._next
        if making and self._plan.kept_for:
            cgroup = making.result()
            return Allotment(cgroup, await cgroup.limit_counts())

        self._next = None if self._plan.private else asyncio.create_task(self._make_cgroup())
        return Allotment(await (making or self._make_cgroup()), Counter())

    async def place(self, pid_inside: int, allotment: Allotment) -> int:
        """Move a waiting launch script to its cgroup, and return its pid on the host. It raises OSError."""
        pid = await self._divided.find_in_the_lobby(pid_inside)
        await allotment.cgroup.add(pid)
        return pid

    async def take_back(self, allotment: Allotment) -> None:
        """Remove the cgroup of a process that is dead, and whose temporary files have been removed.

        Some memory may still be its, such as a segment of shared memory, or a file in a neighbour's directory.
        """
        with contextlib.suppress(OSError):
            left_bytes = await allotment.cgroup.memory_bytes()
            self._left_behind_bytes += left_bytes
        await allotment.cgroup.remove()

    async def usage(self) -> Usage | None:
        """Measure all of the session's processes together. The result is None if its container has gone."""
        return await self._divided.usage()

    async def close(self) -> None:
        """Wait until no cgroup is being made. Those that are left go with the container."""
        if self._next:
            await asyncio.gather(self._next, return_exceptions=True)

    async def _make_cgroup(self) -> Cgroup:
        return await self._divided.make_child(next(self._numbers), self._plan.limits, self._host_cpus)
