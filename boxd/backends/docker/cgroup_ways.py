"""Remembers which way to the containers' cgroups works on this engine."""

import logging
import os
from pathlib import Path

from boxd import clock
from boxd.backends import cgroup_files
from boxd.backends.docker.cgroup_access import CgroupAccess, DirectAccess, HelperAccess
from boxd.backends.docker.one_shot import OneShotRunner

logger = logging.getLogger("boxd")

# A way that has failed is tried again after this long, since the cause may have passed.
_RETRY_SEC = 300


class CgroupWays:
    """The ways to a container's cgroup, from the cheapest. The helper keeps its files in `directory`."""

    def __init__(self, runner: OneShotRunner, directory: Path) -> None:
        self._ways: list[CgroupAccess] = [HelperAccess(runner, directory)]
        if _is_root_with_cgroups():
            self._ways.insert(0, DirectAccess())
        self._not_before: dict[CgroupAccess, float] = {}

    def to_try(self) -> list[CgroupAccess]:
        """Return those that have not failed lately. With none, each process needs a container of its own."""
        return [way for way in self._ways if self._not_before.get(way, 0) <= clock.now()]

    def note_failure(self, way: CgroupAccess, cause: str) -> None:
        """Leave a way out for a while."""
        self._not_before[way] = clock.now() + _RETRY_SEC
        if not self.to_try():
            logger.warning("A container's cgroup cannot be divided (%s), so each process gets its own container", cause)


def _is_root_with_cgroups() -> bool:
    return os.geteuid() == 0 and os.path.isdir(cgroup_files.ROOT)
