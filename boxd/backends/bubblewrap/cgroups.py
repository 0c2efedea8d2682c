"""A cgroup for each sandbox, below the daemon's own, so that whatever bounds the daemon bounds them too."""

import contextlib
import os
import re
import secrets
import time
from pathlib import Path

from boxd.backends import LimitsHit
from boxd.backends.local.process_tree import ProcessTree
from boxd.model.config import MEGABYTE
from boxd.policy.plan import Limits

_ROOT = Path("/sys/fs/cgroup")
_CONTROLLERS = ("memory", "pids", "cpu")
_PERIOD_USEC = 100_000


class Cgroups:
    def __init__(self, home_id: str) -> None:
        """Raises OSError where the daemon may not make cgroups."""
        own: dict[str, str] = {}
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own |= dict.fromkeys(controllers.split(","), path.lstrip("/"))
        self._unified = (_ROOT / "cgroup.controllers").exists()
        self.name = f"cgroups v{2 if self._unified else 1}"
        self._prefix = f"boxd-{home_id}-"
        if self._unified:
            self._parents = dict.fromkeys(_CONTROLLERS, _take_over(_ROOT / own[""]))
        else:
            self._parents = {name: _ROOT / name / own.get(name, "") for name in _CONTROLLERS}
        for parent in self._parents.values():
            for left_by_a_crash in parent.glob(f"{self._prefix}*"):
                with contextlib.suppress(OSError):
                    left_by_a_crash.rmdir()
        self._make(Limits(1, 16, 16)).end()

    def confine(self, sandbox: ProcessTree, limits: Limits, *, own_user: bool) -> "_Group":
        group = self._make(limits)
        try:
            for directory in set(group.directories.values()):
                _write(directory / "cgroup.procs", sandbox.pid)
        except OSError:
            sandbox.kill_head()
            group.end()
            raise
        return group

    def close(self) -> None:
        """Each group has gone with its sandbox."""

    def _make(self, limits: Limits) -> "_Group":
        name = self._prefix + secrets.token_hex(4)
        group = _Group({controller: parent / name for controller, parent in self._parents.items()})
        memory, quota = limits.memory_mb * MEGABYTE, int(min(limits.cpus, os.cpu_count() or 1) * _PERIOD_USEC)
        settings: dict[str, object] = {"pids.max": limits.pids_limit}
        if self._unified:
            settings |= {"cpu.max": f"{quota} {_PERIOD_USEC}", "memory.max": memory}
            swap, allowed = "memory.swap.max", 0
        else:
            settings |= {"cpu.cfs_period_us": _PERIOD_USEC, "cpu.cfs_quota_us": quota, "memory.limit_in_bytes": memory}
            swap, allowed = "memory.memsw.limit_in_bytes", memory
        try:
            for directory in set(group.directories.values()):
                directory.mkdir()
            for file, value in settings.items():
                _write(group.directories[file.partition(".")[0]] / file, value)
            with contextlib.suppress(FileNotFoundError):  # The kernel does not count swap.
                _write(group.directories["memory"] / swap, allowed)
        except OSError:
            group.end()
            raise
        return group


class _Group:
    def __init__(self, directories: dict[str, Path]) -> None:
        self.directories = directories

    def end(self) -> LimitsHit:
        memory = any(self._counted("memory", file, "oom_kill") for file in ("memory.events", "memory.oom_control"))
        pids = self._counted("pids", "pids.events", "max")
        for directory in set(self.directories.values()):
            for _ in range(200):  # A group is busy for a moment after its last process has died.
                with contextlib.suppress(OSError):
                    directory.rmdir()
                if not directory.exists():
                    break
                time.sleep(0.01)
        return LimitsHit(memory, pids)

    def _counted(self, controller: str, file: str, event: str) -> bool:
        with contextlib.suppress(OSError):
            return bool(re.search(rf"^{event} [1-9]", (self.directories[controller] / file).read_text(), re.MULTILINE))
        return False


def _take_over(group: Path) -> Path:
    """A v2 group has either processes or limited children, so the daemon must be alone in its own, and move down."""
    if (group / "cgroup.type").exists():  # The root is exempt, and has no such file.
        if (group / "cgroup.procs").read_text().split() != [str(os.getpid())]:
            raise PermissionError("the daemon shares its cgroup")
        (group / "daemon").mkdir(exist_ok=True)
        _write(group / "daemon/cgroup.procs", os.getpid())
    _write(group / "cgroup.subtree_control", " ".join(f"+{name}" for name in _CONTROLLERS))
    return group


def _write(file: Path, value: object) -> None:
    with file.open("r+b", buffering=0) as setting:  # Never created: a missing controller must be an error.
        setting.write(str(value).encode())
