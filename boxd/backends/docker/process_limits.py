"""Holds each process of a session to its own limits, and keeps count of what the dead ones have left in memory."""

import contextlib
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

    async def usage(self) -> Usage | None:
        """Measure the cgroup. The result is None if it has gone."""
        try:
            return await self.cgroup.usage()
        except OSError:
            return None


class ProcessLimits:
    """Gives the processes of one session their cgroups. The commands of a shell all get the same one."""

    def __init__(self, divided: DividedCgroup, first: Cgroup, plan: SessionPlan, host_cpus: int) -> None:
        self._divided = divided
        self._plan = plan
        self._host_cpus = host_cpus
        # This was made with the session, to prove that cgroups can be made. It waits for the first process.
        self._ready: Cgroup | None = first
        self._left_behind_bytes = 0

    @property
    def has_room(self) -> bool:
        """Whether the memory that dead processes have left behind still fits in what the container has for it."""
        return self._left_behind_bytes <= self._plan.limits.memory_mb * MEGABYTE

    async def allot(self, number: int) -> Allotment:
        """Return the cgroup for the process with this number, which must be above 0. It raises OSError."""
        ready = self._ready
        if ready is None:
            return Allotment(await self._divided.make_child(number, self._plan.limits, self._host_cpus), Counter())
        if self._plan.kept_for:
            return Allotment(ready, await ready.limit_counts())
        self._ready = None
        return Allotment(ready, Counter())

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
