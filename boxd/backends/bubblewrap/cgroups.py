"""Enforces limits with a cgroup for each sandbox.

The cgroups are made below the daemon's own, so whatever limits the daemon also limits its sandboxes. Version 2 has one
directory for each cgroup. Version 1 has a separate hierarchy, and so a separate directory, for each controller.
"""

import contextlib
import os
import re
import secrets
import time
from collections.abc import Mapping
from pathlib import Path

from boxd.backends import LimitsHit
from boxd.backends.local.process_tree import ProcessTree
from boxd.model.config import MEGABYTE
from boxd.policy.plan import Limits

_ROOT = Path("/sys/fs/cgroup")
_CONTROLLERS = ("memory", "pids", "cpu")
# /proc/self/cgroup names no controller on the line for version 2.
_V2_HIERARCHY = ""
# The CPU limit is a quota of time in each period of this length.
_CPU_PERIOD_USEC = 100_000
_TRIAL_LIMITS = Limits(cpus=1, memory_mb=16, pids_limit=16)
_REMOVAL_ATTEMPTS = 200
_REMOVAL_PAUSE_SEC = 0.01


class Cgroups:
    """The `Enforcer` that has the kernel enforce limits. Making one raises OSError if the daemon may not make cgroups.

    `home_id` goes into each cgroup's name, which tells this daemon's cgroups from those of other daemons.
    """

    def __init__(self, home_id: str) -> None:
        self._is_v2 = (_ROOT / "cgroup.controllers").exists()
        self.name = "cgroups v2" if self._is_v2 else "cgroups v1"
        self._name_prefix = f"boxd-{home_id}-"
        self._parents = self._prepare_parents()
        self._remove_leftovers()

        # Only making a cgroup shows whether the daemon may.
        trial = self._make_cgroup(_TRIAL_LIMITS)
        trial.end()

    def confine(self, sandbox: ProcessTree, limits: Limits, *, own_user: bool) -> "_SandboxCgroup":
        """Move a sandbox into a new cgroup. A sandbox that cannot be moved is killed."""
        cgroup = self._make_cgroup(limits)
        try:
            cgroup.add_process(sandbox.pid)
        except OSError:
            sandbox.kill_head()
            cgroup.end()
            raise
        return cgroup

    def close(self) -> None:
        """Do nothing, because each cgroup was removed with its sandbox."""

    def _prepare_parents(self) -> dict[str, Path]:
        """Return, for each controller, the directory in which to make the sandboxes' cgroups."""
        own_paths = _daemons_cgroup_paths()
        if not self._is_v2:
            return {controller: _ROOT / controller / own_paths.get(controller, "") for controller in _CONTROLLERS}

        parent = _ROOT / own_paths[_V2_HIERARCHY]
        _enable_limits_for_children(parent)
        return dict.fromkeys(_CONTROLLERS, parent)

    def _remove_leftovers(self) -> None:
        """Remove the cgroups that a daemon with the same home left behind when it crashed."""
        for parent in self._parents.values():
            for leftover in parent.glob(f"{self._name_prefix}*"):
                with contextlib.suppress(OSError):
                    leftover.rmdir()

    def _make_cgroup(self, limits: Limits) -> "_SandboxCgroup":
        name = self._name_prefix + secrets.token_hex(4)
        cgroup = _SandboxCgroup({controller: parent / name for controller, parent in self._parents.items()})
        try:
            cgroup.create()
            self._set_limits(cgroup, limits)
        except OSError:
            cgroup.end()
            raise
        return cgroup

    def _set_limits(self, cgroup: "_SandboxCgroup", limits: Limits) -> None:
        memory_bytes = limits.memory_mb * MEGABYTE
        cpus = min(limits.cpus, os.cpu_count() or 1)
        quota_usec = int(cpus * _CPU_PERIOD_USEC)

        cgroup.write("pids.max", limits.pids_limit)
        if self._is_v2:
            cgroup.write("cpu.max", f"{quota_usec} {_CPU_PERIOD_USEC}")
            cgroup.write("memory.max", memory_bytes)
        else:
            cgroup.write("cpu.cfs_period_us", _CPU_PERIOD_USEC)
            cgroup.write("cpu.cfs_quota_us", quota_usec)
            cgroup.write("memory.limit_in_bytes", memory_bytes)

        # A sandbox gets no swap on top of its memory. A kernel that does not count swap has neither of these files.
        with contextlib.suppress(FileNotFoundError):
            if self._is_v2:
                cgroup.write("memory.swap.max", 0)
            else:
                cgroup.write("memory.memsw.limit_in_bytes", memory_bytes)


class _SandboxCgroup:
    """The cgroup of one sandbox, which is its `Confinement`. It is given its directory for each controller."""

    def __init__(self, directory_by_controller: Mapping[str, Path]) -> None:
        self._directory_by_controller = directory_by_controller
        self._directories = set(directory_by_controller.values())

    def create(self) -> None:
        """Make the cgroup, with no limits and no processes yet."""
        for directory in self._directories:
            directory.mkdir()

    def write(self, file_name: str, value: int | str) -> None:
        """Change one of its settings, such as `pids.max`."""
        _write_setting(self._path_of(file_name), value)

    def add_process(self, pid: int) -> None:
        """Move a process into the cgroup. Whatever that process starts afterwards is in it too."""
        for directory in self._directories:
            _write_setting(directory / "cgroup.procs", pid)

    def end(self) -> LimitsHit:
        """Remove the cgroup, and return the limits that its processes ran into."""
        # The first file is that of version 2, and the second that of version 1.
        hit_memory = any(self._has_counted(name, "oom_kill") for name in ("memory.events", "memory.oom_control"))
        hit_pids = self._has_counted("pids.events", "max")

        for directory in self._directories:
            _remove_when_idle(directory)
        return LimitsHit(memory=hit_memory, pids=hit_pids)

    def _has_counted(self, file_name: str, event: str) -> bool:
        """Return whether a file of counters says that an event has happened at least once."""
        try:
            counters = self._path_of(file_name).read_text()
        except OSError:
            return False
        return re.search(rf"^{event} [1-9]", counters, re.MULTILINE) is not None

    def _path_of(self, file_name: str) -> Path:
        # The name of each file begins with that of its controller.
        controller = file_name.partition(".")[0]
        return self._directory_by_controller[controller] / file_name


def _daemons_cgroup_paths() -> dict[str, str]:
    """Return the path of the daemon's own cgroup for each controller, relative to the top of its hierarchy."""
    paths = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in controllers.split(","):
            paths[controller] = path.lstrip("/")
    return paths


def _enable_limits_for_children(cgroup: Path) -> None:
    """Let the children of the daemon's cgroup have limits, under version 2.

    A cgroup may have either processes or children with limits. So the daemon must be alone in its cgroup, and first
    moves into a child of it. Only the root cgroup is exempt from that rule.
    """
    is_root_cgroup = not (cgroup / "cgroup.type").exists()
    if not is_root_cgroup:
        pids = (cgroup / "cgroup.procs").read_text().split()
        if pids != [str(os.getpid())]:
            raise PermissionError("the daemon shares its cgroup")
        (cgroup / "daemon").mkdir(exist_ok=True)
        _write_setting(cgroup / "daemon/cgroup.procs", os.getpid())

    _write_setting(cgroup / "cgroup.subtree_control", " ".join(f"+{controller}" for controller in _CONTROLLERS))


def _remove_when_idle(directory: Path) -> None:
    """Remove a cgroup's directory. It stays busy for a moment after its last process has died, so this tries again."""
    for _ in range(_REMOVAL_ATTEMPTS):
        with contextlib.suppress(OSError):
            directory.rmdir()
        if not directory.exists():
            return
        time.sleep(_REMOVAL_PAUSE_SEC)


def _write_setting(path: Path, value: int | str) -> None:
    # If a controller is missing, so is its file, and that must be an error. This mode never creates a file.
    with path.open("r+b", buffering=0) as file:
        file.write(str(value).encode())
