"""Enforces limits with a cgroup for each sandbox.

The cgroups are made below the daemon's own, so whatever limits the daemon also limits its sandboxes. Version 2 has one
directory for each cgroup. Version 1 has a separate hierarchy, and so a separate directory, for each controller.
"""

import contextlib
import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path

from boxd.backends import LimitsHit, cgroup_files
from boxd.backends.cgroup_files import CONTROLLERS, V2_HIERARCHY
from boxd.backends.local.process_tree import ProcessTree
from boxd.policy.plan import Limits

_ROOT = Path(cgroup_files.ROOT)
_TRIAL_LIMITS = Limits(cpus=1, memory_mb=16, pids_limit=16)
# A sandbox has 100. As one among equals, the daemon would get too little CPU beside dozens of busy ones.
_DAEMONS_CPU_WEIGHT = 10_000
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
            return {controller: _ROOT / controller / own_paths.get(controller, "") for controller in CONTROLLERS}

        parent = _ROOT / own_paths[V2_HIERARCHY]
        _enable_limits_for_children(parent)
        return dict.fromkeys(CONTROLLERS, parent)

    def _remove_leftovers(self) -> None:
        """Remove the cgroups that a daemon with the same home left behind when it crashed."""
        for parent in self._parents.values():
            for leftover in parent.glob(f"{self._name_prefix}*"):
                with contextlib.suppress(OSError):
                    leftover.rmdir()

    def _make_cgroup(self, limits: Limits) -> "_SandboxCgroup":
        name = self._name_prefix + secrets.token_hex(4)
        directories = {controller: parent / name for controller, parent in self._parents.items()}
        cgroup = _SandboxCgroup(directories, is_v2=self._is_v2)
        try:
            cgroup.create()
            self._set_limits(cgroup, limits)
        except OSError:
            cgroup.end()
            raise
        return cgroup

    def _set_limits(self, cgroup: "_SandboxCgroup", limits: Limits) -> None:
        for setting in cgroup_files.settings_for(limits, os.cpu_count() or 1, is_v2=self._is_v2):
            try:
                cgroup.write(setting.file_name, setting.value)
            except FileNotFoundError:
                if not setting.is_optional:
                    raise


class _SandboxCgroup:
    """The cgroup of one sandbox, which is its `Confinement`. It is given its directory for each controller."""

    def __init__(self, directory_by_controller: Mapping[str, Path], *, is_v2: bool) -> None:
        self._is_v2 = is_v2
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

    def limits_hit(self) -> LimitsHit:
        """Return the limits that its processes have run into."""
        try:
            memory_events = self._path_of(cgroup_files.memory_events_file(is_v2=self._is_v2)).read_text()
            pids_events = self._path_of("pids.events").read_text()
        except OSError:
            return LimitsHit()
        return cgroup_files.limits_hit_in(cgroup_files.count_limits_hit(memory_events, pids_events))

    def end(self) -> LimitsHit:
        """Remove the cgroup, and return the limits that its processes ran into."""
        limits_hit = self.limits_hit()
        for directory in self._directories:
            _remove_when_idle(directory)
        return limits_hit

    def _path_of(self, file_name: str) -> Path:
        return self._directory_by_controller[cgroup_files.controller_of(file_name)] / file_name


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

    _write_setting(cgroup / "cgroup.subtree_control", " ".join(f"+{controller}" for controller in CONTROLLERS))
    if not is_root_cgroup:
        _write_setting(cgroup / "daemon/cpu.weight", _DAEMONS_CPU_WEIGHT)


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
