"""Divides the cgroup of a session's container, so that each process has limits of its own.

The engine starts every command in the *lobby*, which is where the container's main process is. A launch script waits
there until it has been moved to a cgroup of its own. It cannot leave or change that, because the container has
/sys/fs/cgroup read-only. Only boxd's scripts stay in the lobby, so there is always room to start one.

Every pid here is one of the engine's host. A step that fails raises OSError.
"""

import asyncio
import contextlib
import re
import signal
from collections import Counter
from collections.abc import Mapping
from typing import Self

from boxd.backends import Usage, cgroup_files
from boxd.backends.docker.cgroup_access import CgroupAccess
from boxd.backends.local.users import KEEPER
from boxd.policy.plan import Limits

# Version 1 counts CPU time with a controller of its own.
_V1_CONTROLLERS = (*cgroup_files.CONTROLLERS, "cpuacct")
_MOVE_ATTEMPTS = 20
_KILL_TIMEOUT_SEC = 10
_FIRST_PAUSE_SEC = 0.002
_LONGEST_PAUSE_SEC = 0.1
_UID = re.compile(r"^Uid:\t(\d+)", re.MULTILINE)
_INNERMOST_PID = re.compile(r"^NSpid:.*\t(\d+)$", re.MULTILINE)


class Cgroup:
    """One cgroup of a container. Version 1 has a directory for each controller, and version 2 has one for all."""

    def __init__(self, access: CgroupAccess, directory_by_controller: Mapping[str, str], *, is_v2: bool) -> None:
        self._access = access
        self._directory_by_controller = directory_by_controller
        self._directories = sorted(set(directory_by_controller.values()))
        self._is_v2 = is_v2

    def child(self, name: str) -> "Cgroup":
        """Name a cgroup below this one, which need not exist yet."""
        directories = {controller: f"{path}/{name}" for controller, path in self._directory_by_controller.items()}
        return Cgroup(self._access, directories, is_v2=self._is_v2)

    async def create(self) -> None:
        """Make it, with no limits and no processes yet."""
        for directory in self._directories:
            await self._access.make_directory(directory)

    async def set_limits(self, limits: Limits, host_cpus: int) -> None:
        """Have the kernel hold all of its processes together to these limits."""
        for setting in cgroup_files.settings_for(limits, host_cpus, is_v2=self._is_v2):
            try:
                await self._write(setting.file_name, setting.value)
            except OSError:
                if not setting.is_optional:
                    raise

    async def add(self, pid: int) -> None:
        """Move a process into it. Whatever that process starts afterwards is in it too."""
        for directory in self._directories:
            await self._access.write(f"{directory}/cgroup.procs", pid)

    async def pids(self) -> list[int]:
        """List its processes."""
        listing = await self._access.read(f"{self._directory_by_controller['pids']}/cgroup.procs")
        # A process that the reader cannot see is listed as 0, which as the target of a signal means something else.
        return [pid for pid in map(int, listing.split()) if pid > 0]

    async def count_threads(self) -> int:
        """Return the number that `pids_limit` bounds."""
        return int(await self._read("pids.current"))

    async def signal(self, number: signal.Signals, *, only: int | None = None) -> None:
        """Send a signal to all of its processes, or only to the one with this pid. It raises nothing."""
        with contextlib.suppress(OSError):
            pids = [pid for pid in await self.pids() if only in (None, pid)]
            if pids:
                await self._access.signal(pids, number)

    async def kill(self) -> None:
        """Kill all of its processes, and wait until they are gone. It raises TimeoutError if some will not die."""
        # Once nothing in it can fork, no process can outrun the kill.
        await self._write("pids.max", 0)
        pause_sec = _FIRST_PAUSE_SEC
        async with asyncio.timeout(_KILL_TIMEOUT_SEC):
            while await self.pids():
                await self.signal(signal.SIGKILL)
                if pause_sec == _FIRST_PAUSE_SEC:
                    await self._lift_cpu_limit()
                await asyncio.sleep(pause_sec)
                pause_sec = min(2 * pause_sec, _LONGEST_PAUSE_SEC)

    async def limit_counts(self) -> Counter[str]:
        """Return how often it has run into its "memory" and its "pids" limit."""
        memory_events = await self._read(cgroup_files.memory_events_file(is_v2=self._is_v2))
        return cgroup_files.count_limits_hit(memory_events, await self._read("pids.events"))

    async def usage(self) -> Usage | None:
        """Measure it, or return None if it has gone. Its temporary files count as its memory."""
        try:
            return Usage(await self._cpu_seconds(), await self.memory_bytes())
        except OSError:
            return None

    async def memory_bytes(self) -> int:
        """Return how much of its memory the kernel cannot take back."""
        statistics = cgroup_files.parse_counters(await self._read("memory.stat"))
        total = int(await self._read("memory.current" if self._is_v2 else "memory.usage_in_bytes"))
        # Version 1 counts its children only under names of their own.
        prefix = "" if self._is_v2 else "total_"
        cached = statistics[f"{prefix}active_file"] + statistics[f"{prefix}inactive_file"]
        return max(total - cached, 0)

    async def remove(self) -> None:
        """Remove it, if it can be. Whatever stays goes with the container."""
        for directory in self._directories:
            with contextlib.suppress(OSError):
                await self._access.remove_directory(directory)

    async def _cpu_seconds(self) -> float:
        if self._is_v2:
            return cgroup_files.parse_counters(await self._read("cpu.stat"))["usage_usec"] / 1e6
        return int(await self._read("cpuacct.usage")) / 1e9

    async def _lift_cpu_limit(self) -> None:
        # Dying takes CPU time too, and many processes with a small quota would be slow at it.
        if self._is_v2:
            await self._write("cpu.max", "max")
        else:
            await self._write("cpu.cfs_quota_us", -1)

    async def _read(self, file_name: str) -> str:
        return await self._access.read(self._path_of(file_name))

    async def _write(self, file_name: str, value: int | str) -> None:
        await self._access.write(self._path_of(file_name), value)

    def _path_of(self, file_name: str) -> str:
        return f"{self._directory_by_controller[cgroup_files.controller_of(file_name)]}/{file_name}"


class DividedCgroup:
    """The cgroup of a container, once it is ready to have a child for each process. Make one with `divide`."""

    def __init__(self, access: CgroupAccess, whole: Cgroup, lobby: Cgroup) -> None:
        self._access = access
        self._whole = whole
        self._lobby = lobby

    @classmethod
    async def divide(cls, access: CgroupAccess, container_id: str, init_pid: int) -> Self:
        """Find the cgroup of a container that has just started, and make it ready."""
        # A runtime with a kernel of its own shows the host only a stand-in for the container's processes.
        uid = _UID.search(await access.read(f"/proc/{init_pid}/status"))
        if not uid or int(uid[1]) != KEEPER.uid:
            raise OSError("the container's processes are not visible")
        await access.signal([init_pid], 0)

        directories = find_directories(await access.read(f"/proc/{init_pid}/cgroup"), container_id)
        is_v2 = "cpuacct" not in directories
        whole = Cgroup(access, directories, is_v2=is_v2)
        if not is_v2:
            return cls(access, whole, lobby=whole)

        # Under version 2, a cgroup has either processes or children with limits. The runtime then starts commands
        # beside the container's init.
        lobby = whole.child("lobby")
        await lobby.create()
        await _move_all(whole, lobby)
        enabled = " ".join(f"+{controller}" for controller in cgroup_files.CONTROLLERS)
        await access.write(f"{directories['pids']}/cgroup.subtree_control", enabled)
        return cls(access, whole, lobby)

    async def make_child(self, number: int, limits: Limits, host_cpus: int) -> Cgroup:
        """Make a cgroup with these limits. Each needs a number of its own."""
        child = self._whole.child(f"process-{number}")
        await child.create()
        await child.set_limits(limits, host_cpus)
        return child

    async def usage(self) -> Usage | None:
        """Measure the whole container."""
        return await self._whole.usage()

    async def find_in_the_lobby(self, pid_inside: int) -> int:
        """Return the pid of the process in the lobby that the container knows by `pid_inside`."""
        # The newest process is the likeliest.
        for pid in sorted(await self._lobby.pids(), reverse=True):
            with contextlib.suppress(OSError):
                innermost = _INNERMOST_PID.search(await self._access.read(f"/proc/{pid}/status"))
                if innermost and int(innermost[1]) == pid_inside:
                    return pid
        raise ProcessLookupError("the launch script has gone")


def find_directories(memberships: str, container_id: str) -> dict[str, str]:
    """Return a container's directory for each controller, given the text of /proc/PID/cgroup of its init."""
    directories = {}
    for line in memberships.splitlines():
        _, hierarchy, path = line.split(":", 2)
        # A cgroup that is not named after the container may hold other processes, and must be left alone.
        if container_id in path.rpartition("/")[2] and ".." not in path.split("/"):
            mount_point = f"{cgroup_files.ROOT}/{hierarchy}".rstrip("/")
            directories.update(dict.fromkeys(hierarchy.split(","), mount_point + path))

    if all(controller in directories for controller in _V1_CONTROLLERS):
        return {controller: directories[controller] for controller in _V1_CONTROLLERS}
    if cgroup_files.V2_HIERARCHY in directories and "memory" not in directories:
        return dict.fromkeys(cgroup_files.CONTROLLERS, directories[cgroup_files.V2_HIERARCHY])
    raise OSError("the container's cgroup was not found")


async def _move_all(source: Cgroup, destination: Cgroup) -> None:
    """Empty one cgroup into another. The container's init may start its child meanwhile."""
    for _ in range(_MOVE_ATTEMPTS):
        pids = await source.pids()
        if not pids:
            return
        for pid in pids:
            with contextlib.suppress(OSError):
                await destination.add(pid)
    raise OSError("the container's processes could not be moved")
