"""Builds the settings of a session's container, in the form that the engine's API takes.

All of the container's hardening is here, except for the seccomp profile. Nothing in this module does I/O.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from boxd.backends import Image
from boxd.backends.docker import host_tools, scripts
from boxd.backends.local.users import KEEPER
from boxd.model.config import MEGABYTE
from boxd.policy.paths import normalize
from boxd.policy.plan import Limits, SessionPlan

# The body of a request to create a container.
ContainerConfig = dict[str, Any]
# One entry in the list of a container's mounts.
BindMount = dict[str, Any]

# A container has this label, whose value is the id of the daemon's home. A daemon finds its own containers by it.
HOME_LABEL = "boxd.home"
# A helper that serves all sessions has this label instead, so that it is not taken for a sandbox.
HELPER_LABEL = "boxd.helper-of"

_NANO_CPUS_PER_CPU = 1e9
# This is an eighth of the usual weight. Under systemd each container competes with the daemon as an equal, so dozens
# of busy ones would leave it too little CPU to serve anyone.
_CPU_SHARES = 128
_READ_ONLY_TMPFS_OPTIONS = "ro,mode=755,size=65536"
_SHARED_MEMORY = "/dev/shm"
# A divided container has this much more than its processes, for its init and for boxd's scripts.
_SCRIPTS_MEMORY_MB = 64
_SCRIPTS_PIDS = 64
# The runtime has about this many threads in a container while it starts a command there.
_PIDS_TO_START_A_COMMAND = 16
_LINUX_MAX_PIDS = 4 * 1024 * 1024
# Even a hard link costs its maker more memory than this. So no process can use up a directory's count of files.
_LEAST_BYTES_FOR_A_FILE = 128


def bind_mount(source: str | Path, target: str, *, writable: bool) -> BindMount:
    """Describe a mount that shows the host's `source` at `target` in a container."""
    return {
        "Type": "bind",
        "Source": str(source),
        "Target": target,
        "ReadOnly": not writable,
        # If another file system is mounted below a read-only source, an older engine would leave it writable. So a
        # read-only mount brings none of them along, and the module `read_only` mounts them one by one.
        "BindOptions": {"NonRecursive": not writable},
    }


def room_for_processes(plan: SessionPlan) -> Limits:
    """Return the limits of a divided container, which fit all of its processes at their own limits.

    They reserve nothing, and a container uses only what its processes do.
    """
    each = plan.limits
    seats = 1 if plan.private else plan.max_processes
    # A shared session has two shares more: one for what dead processes leave, and one for the removal of their files.
    memory_shares = 1 if plan.private else seats + 2
    pids = seats * (each.pids_limit + _PIDS_TO_START_A_COMMAND) + _SCRIPTS_PIDS
    return Limits(seats * each.cpus, memory_shares * each.memory_mb + _SCRIPTS_MEMORY_MB, min(pids, _LINUX_MAX_PIDS))


def scratch_directories(config: ContainerConfig) -> list[str]:
    """Return the directories that a container with these settings keeps in memory, and that anyone may write."""
    return [path for path, options in config["HostConfig"]["Tmpfs"].items() if options != _READ_ONLY_TMPFS_OPTIONS]


def session_config(
    plan: SessionPlan,
    image: Image,
    own_mounts: Sequence[BindMount],
    *,
    home_id: str,
    network: str,
    host_cpus: int,
    seccomp_profile: str,
    is_divided: bool = False,
    has_ipv6: bool = False,
) -> ContainerConfig:
    """Build the settings of a container that enforces a session plan.

    `own_mounts` are those that boxd needs besides the plan's. `network` is the id of a Docker network, or "none".
    With `is_divided`, the caller must give each process a cgroup, since the container's limits are then wider.
    `has_ipv6` tells whether the kernel has it.
    """
    planned_mounts = [bind_mount(mount.source.resolved, mount.target, writable=mount.writable) for mount in plan.mounts]
    mounts = [*own_mounts, *planned_mounts]
    mount_targets = [mount["Target"] for mount in mounts]

    limits = room_for_processes(plan) if is_divided else plan.limits
    memory_bytes = limits.memory_mb * MEGABYTE
    # The engine refuses a limit of more CPUs than the machine has.
    cpus = min(limits.cpus, host_cpus)
    # An older engine takes ::1 off a container's loopback, and a server may want to wait for its callback there.
    sysctls = {"net.ipv6.conf.lo.disable_ipv6": "0"} if plan.ports and has_ipv6 else {}

    return {
        "Image": image.base_id or image.id,
        # The main process only waits for the end of its stdin, which the daemon holds.
        # However the daemon dies, the container then ends and removes itself.
        "Entrypoint": host_tools.script_argv(plan, scripts.KEEP_ALIVE),
        "Cmd": [],
        "OpenStdin": True,
        "StdinOnce": True,
        "User": f"{KEEPER.uid}:{KEEPER.gid}",
        "WorkingDir": "/",
        "Healthcheck": {"Test": ["NONE"]},
        "Labels": {HOME_LABEL: home_id},
        "HostConfig": {
            "AutoRemove": True,
            # The engine's init collects the orphans of servers, which would otherwise count against the pids limit.
            "Init": True,
            "CapDrop": ["ALL"],
            "SecurityOpt": ["no-new-privileges", f"seccomp={seccomp_profile}"],
            "ReadonlyRootfs": plan.read_only_root,
            "IpcMode": "private",
            "NetworkMode": network,
            "Sysctls": sysctls,
            "Memory": memory_bytes,
            # This limits memory and swap together, so the same figure allows no swap.
            "MemorySwap": memory_bytes,
            # If this were rounded down, cgroups v1 would refuse a process's own limit as higher than the container's.
            "NanoCpus": round(cpus * _NANO_CPUS_PER_CPU),
            "CpuShares": _CPU_SHARES,
            "PidsLimit": limits.pids_limit,
            "Ulimits": [{"Name": "core", "Soft": 0, "Hard": 0}],
            "LogConfig": {"Type": "none"},
            "Mounts": mounts,
            "Tmpfs": _tmpfs_mounts(image, mount_targets, _scratch_options(plan, is_divided=is_divided)),
        },
    }


def _scratch_options(plan: SessionPlan, *, is_divided: bool) -> dict[str, str]:
    """Return the mount options of /tmp, and those of /dev/shm if the engine's own will not do."""
    options = "rw,nosuid,nodev,mode=1777"
    if plan.private or not is_divided:
        return {"/tmp": f"{options},exec,size={plan.limits.memory_mb * MEGABYTE // 2}"}

    # A file in memory counts against the limit of the process that wrote it. The directories are so large that this
    # limit always comes first, and so nobody can fill them for a neighbour.
    size = room_for_processes(plan).memory_mb * MEGABYTE
    options += f",size={size},nr_inodes={size // _LEAST_BYTES_FOR_A_FILE}"
    return {"/tmp": f"{options},exec", _SHARED_MEMORY: f"{options},noexec"}


def _tmpfs_mounts(image: Image, mount_targets: Sequence[str], scratch_options: Mapping[str, str]) -> dict[str, str]:
    """Return the directories that are kept in memory, each with its mount options."""
    # Without a tmpfs in its place, each VOLUME of the image would be unbounded space on the host's disk.
    writable = {"/tmp", *map(normalize, image.volumes)}
    options_by_path = {**dict.fromkeys(writable, scratch_options["/tmp"]), **scratch_options}

    # With a mount at /tmp/a/b, a write to /tmp/a would seem to succeed, and would vanish with the container. So the
    # directory that leads from a writable one to a mount is made read-only.
    for target in mount_targets:
        for ancestor in PurePosixPath(target).parents:
            if str(ancestor.parent) in writable and str(ancestor) not in writable:
                options_by_path[str(ancestor)] = _READ_ONLY_TMPFS_OPTIONS

    # Where a bind mount has the same path, it takes the place of the tmpfs.
    for target in mount_targets:
        options_by_path.pop(target, None)
    return options_by_path
